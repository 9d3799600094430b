//! Asks the kernel where it would put a datagram: whether the address is this host's, and which socket would get it.
//!
//! Workers ask between two sends, so the messages are laid out here, without allocation. The kernel answers during the
//! call, and needs no privilege for either.

use super::netlink;
use libc::{NETLINK_ROUTE, NETLINK_SOCK_DIAG};
use netlink_sys::Socket;
use std::io;
use std::net::{IpAddr, SocketAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SKMEMINFO: u16 = 7;
/// The sizes of `struct inet_diag_msg` and `struct rtmsg`, which the attributes follow.
const DIAG_ANSWER: usize = 72;
const ROUTE_ANSWER: usize = 12;

/// `struct nlmsghdr`.
#[derive(IntoBytes, FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct NetlinkHeader {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// `struct inet_diag_req_v2`. In a look-up of one UDP socket, the source is the datagram's.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct SocketRequest {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    ports: [[u8; 2]; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// `struct rtmsg`, then `RTA_OIF`, then `RTA_DST`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct RouteRequest {
    family: u8,
    prefix_len: u8,
    unused: [u8; 10],
    interface_header: [u16; 2],
    interface: u32,
    address_header: [u16; 2],
    address: [u8; 16],
}

/// A socket's receive buffer, in the bytes that the kernel charges, which include its own overhead.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SocketBuffer {
    /// Tells the socket from all others.
    pub cookie: u64,
    pub unread: u64,
    pub buffer: u64,
    /// Datagrams that it has dropped.
    pub drops: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    Local,
    /// Out of the interface with this index.
    Via(u32),
    None,
}

pub(crate) struct KernelLookup {
    routes: Socket,
    sockets: Socket,
}

fn family_and_bytes(address: IpAddr) -> (u8, [u8; 16], usize) {
    match address {
        IpAddr::V4(address) => (libc::AF_INET as u8, (u128::from(address.to_bits()) << 96).to_be_bytes(), 4),
        IpAddr::V6(address) => (libc::AF_INET6 as u8, address.octets(), 16),
    }
}

/// The body of the answer, unless it is an error.
fn ask<'a>(socket: &Socket, kind: u16, request: &[u8], buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let len = size_of::<NetlinkHeader>() + request.len();
    let header = NetlinkHeader { len: len as u32, kind, flags: libc::NLM_F_REQUEST as u16, sequence: 0, port: 0 };
    header.write_to_prefix(buffer).ok()?;
    buffer[size_of::<NetlinkHeader>()..len].copy_from_slice(request);
    socket.send(&buffer[..len], 0).ok()?;
    let len = socket.recv(&mut *buffer, libc::MSG_DONTWAIT).ok()?;
    let (header, body) = NetlinkHeader::read_from_prefix(buffer.get(..len)?).ok()?;
    (header.kind != libc::NLMSG_ERROR as u16).then_some(body)
}

/// The value of a netlink attribute.
fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([len, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..len.into())?;
        if kind == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..)?;
    }
}

impl KernelLookup {
    pub(crate) fn open() -> io::Result<Self> {
        Ok(Self { routes: netlink::open(NETLINK_ROUTE)?, sockets: netlink::open(NETLINK_SOCK_DIAG)? })
    }

    /// `interface` is tried too, for a link-local address or one in a VRF.
    pub(crate) fn route(&self, address: IpAddr, interface: u32) -> Route {
        if address.is_multicast() {
            return Route::Local;
        }
        match self.route_from(address, 0) {
            route if route == Route::Local || self.route_from(address, interface) != Route::Local => route,
            _ => Route::Local,
        }
    }

    fn route_from(&self, address: IpAddr, interface: u32) -> Route {
        let (family, address, len) = family_and_bytes(address);
        let request = RouteRequest {
            family,
            prefix_len: 8 * len as u8,
            unused: [0; 10],
            interface_header: [8, libc::RTA_OIF],
            interface,
            address_header: [4 + len as u16, libc::RTA_DST],
            address,
        };
        let request = &request.as_bytes()[..size_of::<RouteRequest>() - 16 + len];
        let mut buffer = [0; 512];
        let Some(answer) = ask(&self.routes, libc::RTM_GETROUTE, request, &mut buffer) else { return Route::None };
        let interface = || u32::read_from_bytes(attribute(answer.get(ROUTE_ANSWER..)?, libc::RTA_OIF)?).ok();
        match answer.get(7).copied() {
            Some(libc::RTN_LOCAL | libc::RTN_BROADCAST | libc::RTN_ANYCAST) => Route::Local,
            Some(libc::RTN_UNICAST) => interface().map_or(Route::None, Route::Via),
            _ => Route::None,
        }
    }

    /// The socket that would get a datagram which arrives on `interface`, as `SO_REUSEPORT` would choose it.
    pub(crate) fn socket(&self, from: SocketAddr, to: SocketAddr, interface: u32) -> Option<SocketBuffer> {
        let request = SocketRequest {
            family: family_and_bytes(to.ip()).0,
            protocol: libc::IPPROTO_UDP as u8,
            extensions: 1 << (INET_DIAG_SKMEMINFO - 1),
            padding: 0,
            states: u32::MAX,
            ports: [from, to].map(|end| end.port().to_be_bytes()),
            addresses: [from, to].map(|end| family_and_bytes(end.ip()).1),
            interface,
            cookie: [u32::MAX; 2],
        };
        let mut buffer = [0; 512];
        let answer = ask(&self.sockets, SOCK_DIAG_BY_FAMILY, request.as_bytes(), &mut buffer)?;
        let (cookie, _) = u64::read_from_prefix(answer.get(44..)?).ok()?;
        let (memory, _) =
            <[u32; 9]>::read_from_prefix(attribute(answer.get(DIAG_ANSWER..)?, INET_DIAG_SKMEMINFO)?).ok()?;
        Some(SocketBuffer {
            cookie,
            unread: memory[libc::SK_MEMINFO_RMEM_ALLOC as usize].into(),
            buffer: memory[libc::SK_MEMINFO_RCVBUF as usize].into(),
            drops: memory[libc::SK_MEMINFO_DROPS as usize],
        })
    }
}
