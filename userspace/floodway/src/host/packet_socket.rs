//! Packet sockets that see every frame of one interface, as far as their filter takes it.

use socket2::{Domain, Protocol, SockAddr, SockAddrStorage, Socket, Type};
use std::io;

/// It never blocks. Without a protocol it gets nothing until it has its filter and is [bound](bind).
pub(super) fn open() -> io::Result<Socket> {
    Socket::new(Domain::PACKET, Type::RAW.nonblocking(), Some(Protocol::from(0)))
}

#[allow(unsafe_code)]
pub(super) fn bind(socket: &Socket, interface: u32) -> io::Result<()> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address, and the length and family are its own.
    let address = unsafe {
        let link = storage.view_as::<libc::sockaddr_ll>();
        link.sll_family = libc::AF_PACKET as u16;
        // A handler for one protocol sees nothing that leaves, or that a bridge takes.
        link.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
        link.sll_ifindex = interface as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32)
    };
    socket.bind(&address)
}
