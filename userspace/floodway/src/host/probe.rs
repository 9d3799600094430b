//! Sockets that probe a UDP server, and hear what it and the routers on the way say.

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type, Ipv4HeaderSlice};
use etherparse::{LaxSlicedPacket, TransportSlice};
use floodway_engine::forward::{Evidence, WATCHED_PORTS};
use nix::sys::socket::{MsgFlags, recv, setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;

/// The most packets that one call reads from a socket.
const MAX_READS: usize = 64;
const ICMP_HEADER: usize = 8;

pub(crate) struct ProbeSockets {
    server: IpAddr,
    /// Each with the port that it is connected to.
    udp: Vec<(u16, Socket)>,
    /// None where this user may not ping.
    icmp: Option<Socket>,
    /// It then also gets the server's errors about what left by AF_XDP.
    is_raw: bool,
}

fn meaning_of(error: &io::Error, socket: &Socket, port: u16) -> Option<Evidence> {
    // The details are not needed, but would fill the socket's buffer.
    while recv(socket.as_raw_fd(), &mut [], MsgFlags::MSG_ERRQUEUE).is_ok() {}
    match error.raw_os_error()? {
        libc::ECONNREFUSED => Some(Evidence::PortUnreachable(port)),
        libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EHOSTDOWN | libc::EACCES => Some(Evidence::HostUnreachable),
        _ => None,
    }
}

impl ProbeSockets {
    pub(crate) fn open(server: IpAddr, ports: &[u16], is_privileged: bool) -> io::Result<Self> {
        let connect = |kind: Type, protocol, port| {
            let address = SocketAddr::new(server, port);
            let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), Some(protocol))?;
            socket.connect(&address.into()).map(|()| socket)
        };
        let connect_udp = |&port: &u16| {
            let socket = connect(Type::DGRAM, Protocol::UDP, port)?;
            // Or only a closed port would be reported, and no missing host.
            match server {
                IpAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4RecvErr, &true)?,
                IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvErr, &true)?,
            }
            Ok((port, socket))
        };
        let udp = ports.iter().take(WATCHED_PORTS).map(connect_udp).collect::<io::Result<_>>()?;
        let protocol = if server.is_ipv4() { Protocol::ICMPV4 } else { Protocol::ICMPV6 };
        let icmp = connect(if is_privileged { Type::RAW } else { Type::DGRAM }, protocol, 0).ok();
        Ok(Self { server, udp, icmp, is_raw: is_privileged })
    }

    /// Sends a datagram to one of the ports. A failure may be the error that an earlier one has met.
    pub(crate) fn probe(&self, port: u16, payload: &[u8]) -> Option<Evidence> {
        let (_, socket) = self.udp.iter().find(|(own, _)| *own == port)?;
        socket.send(payload).err().and_then(|error| meaning_of(&error, socket, port))
    }

    /// Sends an echo request that is `len` bytes long with its IP header, or else as short as can be.
    pub(crate) fn ping(&self, len: Option<usize>) {
        let Some(icmp) = &self.icmp else { return };
        let headers = ICMP_HEADER + if self.server.is_ipv4() { 20 } else { 40 };
        let padding = vec![0; len.map_or(0, |len| len.saturating_sub(headers))];
        let echo = IcmpEchoHeader { id: std::process::id() as u16, seq: fastrand::u16(..) };
        let header = match self.server {
            IpAddr::V4(_) => Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &padding).to_bytes().to_vec(),
            // The kernel fills in the checksum.
            IpAddr::V6(_) => Icmpv6Header::new(Icmpv6Type::EchoRequest(echo)).to_bytes().to_vec(),
        };
        // One that cannot be sent is like one that gets no answer.
        let _ = icmp.send(&[header, padding].concat());
    }

    /// What has come since the last call.
    pub(crate) fn receive(&self) -> Vec<Evidence> {
        let mut evidence = Vec::new();
        let mut bytes = [0; 256];
        for (port, socket) in &self.udp {
            for _ in 0..MAX_READS {
                match (&*socket).read(&mut bytes) {
                    Ok(_) => evidence.push(Evidence::Answer(*port)),
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    Err(error) => evidence.extend(meaning_of(&error, socket, *port)),
                }
            }
        }
        let Some(mut icmp) = self.icmp.as_ref() else { return evidence };
        for _ in 0..MAX_READS {
            match icmp.read(&mut bytes) {
                Ok(len) => evidence.extend(self.parse_icmp(&bytes[..len])),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => {}
            }
        }
        evidence
    }

    /// The socket is connected, so the packet is the server's own.
    fn parse_icmp(&self, mut packet: &[u8]) -> Option<Evidence> {
        if self.is_raw && self.server.is_ipv4() {
            packet = &packet[Ipv4HeaderSlice::from_slice(packet).ok()?.slice().len()..];
        }
        let (&[kind, ..], quoted) = packet.split_first_chunk::<ICMP_HEADER>()?;
        let (echo_reply, unreachable) = if self.server.is_ipv4() { (0, 3) } else { (129, 1) };
        if kind == echo_reply {
            return Some(Evidence::EchoReply);
        }
        let Some(TransportSlice::Udp(udp)) = LaxSlicedPacket::from_ip(quoted).ok()?.transport else { return None };
        (kind == unreachable).then_some(Evidence::PortUnreachable(udp.destination_port()))
    }
}
