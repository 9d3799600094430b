//! A load from an ordinary UDP socket, which takes no privileges.

use std::io::IoSlice;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};

use crate::batch::{Batch, Sender};
use crate::load::Sequences;

/// A class's `first_terminal` is the source address: one of this host's, or unspecified to let the kernel choose.
pub struct Client {
    socket: UdpSocket,
    server: IpAddr,
    pub(crate) sequences: Sequences,
}

impl Client {
    pub fn new(server: IpAddr) -> Result<Self> {
        let socket = UdpSocket::bind(if server.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        Ok(Self { socket, server, sequences: Sequences::default() })
    }

    /// Where answers arrive.
    pub fn socket(&self) -> Result<UdpSocket> {
        Ok(self.socket.try_clone()?)
    }

    pub(crate) fn sender(&self) -> Result<Box<dyn Sender>> {
        Ok(Box::new(Self { socket: self.socket()?, server: self.server, sequences: self.sequences.clone() }))
    }
}

impl Sender for Client {
    fn send(&mut self, batch: &Batch) -> Result<()> {
        let size = batch.shape.size as u16;
        let tos = batch.shape.dscp << 2;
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
        let to = SocketAddr::new(self.server, batch.shape.port);
        let payloads = [IoSlice::new(&batch.payloads)];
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
