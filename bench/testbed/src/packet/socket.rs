//! Opening and binding packet sockets.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};

/// It receives nothing until it is bound.
pub fn packet_socket() -> Result<Socket> {
    Socket::new(Domain::PACKET, Type::RAW, None).context("cannot open a packet socket: run as root")
}

pub fn set_packet_option<T>(socket: &Socket, option: i32, value: &T) -> Result<()> {
    let value = std::ptr::from_ref(value).cast();
    let size = size_of::<T>() as libc::socklen_t;
    // SAFETY: the kernel reads `size` bytes at `value`.
    let result = unsafe { libc::setsockopt(socket.as_raw_fd(), libc::SOL_PACKET, option, value, size) };
    Errno::result(result).map(drop).with_context(|| format!("cannot set packet socket option {option}"))
}

pub fn bind(socket: &Socket, interface: &str, protocol: u16) -> Result<()> {
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: protocol.to_be(),
        sll_ifindex: if_nametoindex(interface)?.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    // SAFETY: the length is that of `address`.
    let result = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as _) };
    Errno::result(result).map(drop).with_context(|| format!("cannot bind a packet socket to {interface}"))
}
