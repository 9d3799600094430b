//! Sends a UDP datagram from any address and port, by the kernel's routes, and in fragments if it is long.

use floodway_engine::Envelope;
use nix::sys::socket::{ControlMessage, MsgFlags, SockaddrStorage, sendmsg};
use socket2::{Domain, Protocol, SockFilter, Socket, Type};
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

/// The kernel allows four times this: some 110 full fragments, or two of the longest datagrams. So the socket refuses
/// before a qdisc would drop, which it does not report.
const SEND_BUFFER: usize = 64 << 10;

pub(crate) struct RawUdpSocket(Socket);

impl RawUdpSocket {
    pub(crate) fn open(server: IpAddr) -> io::Result<Self> {
        let server = SocketAddr::new(server, 0);
        let socket = Socket::new(Domain::for_address(server), Type::RAW.nonblocking(), Some(Protocol::UDP))?;
        // It would get a copy of every datagram that the host receives.
        socket.attach_filter(&[SockFilter::new(libc::BPF_RET as u16, 0, 0, 0)])?;
        match server {
            SocketAddr::V4(_) => socket.set_ip_transparent_v4(true)?,
            SocketAddr::V6(_) => socket.set_ip_transparent_v6(true)?,
        }
        socket.set_send_buffer_size(SEND_BUFFER)?;
        Ok(Self(socket))
    }

    /// `datagram` starts with the UDP header.
    pub(crate) fn send(&self, envelope: &Envelope, datagram: &[u8]) -> io::Result<()> {
        let to = SockaddrStorage::from(SocketAddr::new(envelope.to.ip(), 0));
        let send = |control: &[ControlMessage<'_>]| {
            sendmsg(self.0.as_raw_fd(), &[IoSlice::new(datagram)], control, MsgFlags::empty(), Some(&to))
        };
        let class = envelope.dscp << 2;
        match envelope.from.ip() {
            IpAddr::V4(from) => {
                let from = libc::in_addr { s_addr: u32::from_ne_bytes(from.octets()) };
                let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: from, ipi_addr: from };
                send(&[ControlMessage::Ipv4PacketInfo(&info), ControlMessage::Ipv4Tos(&class)])?
            }
            IpAddr::V6(from) => {
                let info = libc::in6_pktinfo { ipi6_addr: libc::in6_addr { s6_addr: from.octets() }, ipi6_ifindex: 0 };
                send(&[ControlMessage::Ipv6PacketInfo(&info), ControlMessage::Ipv6TClass(&class.into())])?
            }
        };
        Ok(())
    }
}
