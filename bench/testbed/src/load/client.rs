//! A load from an ordinary UDP socket, which takes no privileges.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};

use super::batch::{BatchSender, GsoBatch};
use crate::stamp::SequenceCounters;

/// A class's `first_terminal` is the source address: one of this host's, or unspecified to let the kernel choose.
pub struct UdpClient {
    socket: UdpSocket,
    server: IpAddr,
    pub(crate) sequences: SequenceCounters,
}

impl UdpClient {
    pub fn new(server: IpAddr) -> Result<Self> {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        Ok(Self::on(socket, server))
    }

    /// Sends from this socket, and so from its namespace and port.
    pub fn on(socket: UdpSocket, server: IpAddr) -> Self {
        Self { socket, server, sequences: SequenceCounters::default() }
    }

    /// Where answers arrive.
    pub fn socket(&self) -> Result<UdpSocket> {
        Ok(self.socket.try_clone()?)
    }

    pub(crate) fn sender(&self) -> Result<Box<dyn BatchSender>> {
        Ok(Box::new(Self { socket: self.socket()?, server: self.server, sequences: self.sequences.clone() }))
    }
}

impl BatchSender for UdpClient {
    fn send(&mut self, batch: &GsoBatch) -> Result<()> {
        let size = batch.template.size as u16;
        let tos = batch.template.dscp << 2;
        let v4 = &mut None;
        let v6 = &mut None;
        let class = tos.into();
        let [source, marking] = match batch.terminal() {
            IpAddr::V4(from) => {
                let from = libc::in_addr { s_addr: from.to_bits().to_be() };
                let source = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: from, ipi_addr: from };
                [ControlMessage::Ipv4PacketInfo(v4.insert(source)), ControlMessage::Ipv4Tos(&tos)]
            }
            IpAddr::V6(from) => {
                let source =
                    libc::in6_pktinfo { ipi6_ifindex: 0, ipi6_addr: libc::in6_addr { s6_addr: from.octets() } };
                [ControlMessage::Ipv6PacketInfo(v6.insert(source)), ControlMessage::Ipv6TClass(&class)]
            }
        };
        let options = [source, marking, ControlMessage::UdpGsoSegments(&size)];
        let to = SocketAddr::new(self.server, batch.template.port);
        let payloads = [IoSlice::new(&batch.payloads)];
        // A single datagram needs no segmentation.
        let options = &options[..2 + usize::from(batch.len() > 1)];
        let address = SockaddrStorage::from(to);
        sendmsg(self.socket.as_raw_fd(), &payloads, options, MsgFlags::empty(), Some(&address)).with_context(|| {
            format!(
                "cannot send {size} bytes from {} to {to}; that takes a route, a source address of this host's, and a \
                 size within the path's MTU",
                batch.terminal()
            )
        })?;
        Ok(())
    }

    /// The socket's buffer holds the sender back before a qdisc overflows.
    fn dropped(&self) -> Result<u64> {
        Ok(0)
    }
}
