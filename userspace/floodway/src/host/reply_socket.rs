//! Reads the start of each UDP datagram that this host sends from some ports, by one interface.

use super::packet_socket;
use super::udp_filter::reply_filter;
use nix::sys::socket::{setsockopt, sockopt};
use socket2::Socket;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};

/// Enough for a frame's headers, and for what names a transaction.
const SNAP_LEN: usize = 1024;
/// Some thousands of replies, as one that finds no room looks like a request that was lost.
const BUFFER: usize = 4 << 20;

pub(crate) struct ReplySocket {
    socket: Socket,
    interface: Option<u32>,
    frame: [u8; SNAP_LEN],
}

impl ReplySocket {
    /// It gets nothing, and costs nothing, until it [listens](Self::listen_on), which takes no privileges.
    pub(crate) fn open(ports: &[u16]) -> io::Result<Self> {
        let socket = packet_socket::open()?;
        socket.attach_filter(&reply_filter(ports, SNAP_LEN as u32))?;
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER)?;
        Ok(Self { socket, interface: None, frame: [0; _] })
    }

    /// Call it again and again, as an interface that has gone comes back with another index.
    pub(crate) fn listen_on(&mut self, interface: u32) {
        if interface != 0 && self.interface != Some(interface) {
            self.interface = packet_socket::bind(&self.socket, interface).ok().map(|()| interface);
        }
    }

    /// The kernel goes on offering it replies, but drops them once its buffer is full.
    pub(crate) fn stop_reading(&mut self) {
        self.interface = None;
    }

    /// None unless it listens.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.interface.map(|_| self.socket.as_fd())
    }

    pub(crate) fn receive(&mut self) -> Option<&[u8]> {
        self.interface?;
        let len = (&self.socket).read(&mut self.frame).ok()?;
        Some(&self.frame[..len])
    }
}
