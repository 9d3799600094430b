//! An ordinary UDP socket that knows which of the host's addresses each datagram uses.

use floodway_engine::Envelope;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType, SockaddrStorage,
    setsockopt, sockopt,
};
use std::io::{IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// Enough to ride out a stall of the worker.
const BUFFER: usize = 8 << 20;

pub(crate) struct UdpSocket {
    fd: OwnedFd,
    pub address: SocketAddr,
    /// The interface on which link-local terminals were last seen.
    scope: u32,
}

impl UdpSocket {
    /// It never blocks. `[::]` serves IPv4 too.
    pub(crate) fn bind(address: SocketAddr, scope: u32) -> nix::Result<Self> {
        let family = if address.is_ipv6() { AddressFamily::Inet6 } else { AddressFamily::Inet };
        let fd = socket::socket(family, SockType::Datagram, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK, None)?;
        if address.is_ipv6() {
            setsockopt(&fd, sockopt::Ipv6V6Only, &false)?;
            setsockopt(&fd, sockopt::Ipv6RecvPacketInfo, &true)?;
            setsockopt(&fd, sockopt::Ipv6RecvTClass, &true)?;
        } else {
            setsockopt(&fd, sockopt::Ipv4PacketInfo, &true)?;
        }
        setsockopt(&fd, sockopt::IpRecvTos, &true)?;
        // Without privileges, as much as net.core.rmem_max and wmem_max allow.
        setsockopt(&fd, sockopt::RcvBufForce, &BUFFER).or_else(|_| setsockopt(&fd, sockopt::RcvBuf, &BUFFER))?;
        setsockopt(&fd, sockopt::SndBufForce, &BUFFER).or_else(|_| setsockopt(&fd, sockopt::SndBuf, &BUFFER))?;
        socket::bind(fd.as_raw_fd(), &SockaddrStorage::from(address))?;
        Ok(Self { fd, address, scope })
    }

    /// From now on the kernel treats its port as closed. What has arrived can still be read.
    pub(crate) fn stop_receiving(&self) {
        // A connected socket hears only its peer. If there is no route to itself, it goes on until it is closed.
        let _ = socket::connect(self.fd.as_raw_fd(), &SockaddrStorage::from(self.address));
    }

    /// Datagrams that found its buffer full.
    #[allow(unsafe_code)]
    pub(crate) fn overflowed(&self) -> u32 {
        let mut counts = [0u32; libc::SK_MEMINFO_DROPS as usize + 1];
        let mut len = size_of_val(&counts) as libc::socklen_t;
        // SAFETY: the pointer and length describe `counts`. It cannot fail on an open socket.
        unsafe {
            libc::getsockopt(
                self.fd.as_raw_fd(),
                libc::SOL_SOCKET,
                libc::SO_MEMINFO,
                counts.as_mut_ptr().cast(),
                &raw mut len,
            )
        };
        counts[libc::SK_MEMINFO_DROPS as usize]
    }

    /// The next datagram's addresses and length, if one waits.
    pub(crate) fn receive(&mut self, payload: &mut [u8]) -> Option<(Envelope, usize)> {
        #[repr(align(8))]
        struct CmsgBuffer([u8; 128]);
        let mut parts = [IoSliceMut::new(payload)];
        let mut control = CmsgBuffer([0; 128]);
        let datagram = socket::recvmsg::<SockaddrStorage>(
            self.fd.as_raw_fd(),
            &mut parts,
            Some(&mut control.0),
            MsgFlags::empty(),
        );
        let datagram = datagram.ok()?;
        let mut to = self.address;
        let mut class = 0;
        for message in datagram.cmsgs().ok()? {
            match message {
                ControlMessageOwned::Ipv4PacketInfo(info) => to.set_ip(info.ipi_addr.s_addr.to_ne_bytes().into()),
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    to.set_ip(IpAddr::from(info.ipi6_addr.s6_addr).to_canonical())
                }
                ControlMessageOwned::Ipv4Tos(tos) => class = tos,
                ControlMessageOwned::Ipv6TClass(tclass) => class = tclass as u8,
                _ => {}
            }
        }
        let from = datagram.address?;
        let from = match from.as_sockaddr_in6() {
            Some(from) => {
                self.scope = if from.scope_id() == 0 { self.scope } else { from.scope_id() };
                SocketAddr::new(from.ip().to_canonical(), from.port())
            }
            None => SocketAddr::from(*from.as_sockaddr_in()?),
        };
        Some((Envelope { from, to, dscp: class >> 2 }, datagram.bytes))
    }

    /// Sends from `from` if the host can, which rules out a broadcast address, or else from an address of its choice.
    pub(crate) fn send(&self, from: IpAddr, to: SocketAddr, payload: &[u8]) -> nix::Result<()> {
        let mapped = |address| match address {
            IpAddr::V4(address) => Ipv4Addr::to_ipv6_mapped(&address),
            IpAddr::V6(address) => address,
        };
        let to = SockaddrStorage::from(match self.address {
            SocketAddr::V4(_) => to,
            SocketAddr::V6(_) => SocketAddrV6::new(mapped(to.ip()), to.port(), 0, self.scope).into(),
        });
        let send = |control: &[ControlMessage<'_>]| {
            socket::sendmsg(self.fd.as_raw_fd(), &[IoSlice::new(payload)], control, MsgFlags::empty(), Some(&to))
                .map(drop)
        };
        match (self.address.ip(), from) {
            (bound, _) if !bound.is_unspecified() || from.is_unspecified() => return send(&[]),
            (IpAddr::V4(_), IpAddr::V4(from)) => {
                let from = libc::in_addr { s_addr: u32::from_ne_bytes(from.octets()) };
                let info = libc::in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: from, ipi_addr: from };
                send(&[ControlMessage::Ipv4PacketInfo(&info)])
            }
            _ => {
                let ipi6_addr = libc::in6_addr { s6_addr: mapped(from).octets() };
                send(&[ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: 0 })])
            }
        }
        .or_else(|error| if error == nix::Error::EAGAIN { Err(error) } else { send(&[]) })
    }
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
