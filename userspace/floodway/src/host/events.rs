//! Notice of changes to this host's network settings.

use netlink_sys::{Socket, SocketAddr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// Readable when something has changed.
pub(crate) struct ChangeEvents(Socket);

impl ChangeEvents {
    /// Of interfaces, neighbours and forwarding databases.
    pub(crate) fn of_links() -> io::Result<Self> {
        Self::open(libc::RTMGRP_LINK | libc::RTMGRP_NEIGH)
    }

    pub(crate) fn of_addresses() -> io::Result<Self> {
        Self::open(libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR)
    }

    fn open(groups: i32) -> io::Result<Self> {
        let socket = Socket::new(libc::NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, groups as u32))?;
        Ok(Self(socket))
    }

    /// Whether there has been any since the last call.
    pub(crate) fn take(&self) -> bool {
        let is_event = |received: io::Result<usize>| !received.is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
        (0..4096).take_while(|_| is_event(self.0.recv(&mut [0; 1], libc::MSG_DONTWAIT))).count() > 0
    }
}

impl AsFd for ChangeEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
