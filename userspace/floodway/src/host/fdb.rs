//! A bridge's forwarding database, and notice of changes to it.

use super::{Interfaces, Mac, netlink};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::{Socket, SocketAddr};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

/// Where a bridge sends the frames for a MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FdbTarget {
    /// Up, to the host itself or to a device on top of the bridge, like a macvlan.
    Host,
    /// Out of the interface with this index.
    Port(u32),
}

impl Interfaces {
    /// The unicast addresses that a bridge knows.
    pub(crate) fn fdb(&self, bridge: u32) -> io::Result<Vec<(Mac, FdbTarget)>> {
        let mut request = NeighbourMessage::default();
        request.header.family = AddressFamily::Bridge;
        let entry = |answer: RouteNetlinkMessage| {
            let RouteNetlinkMessage::NewNeighbour(NeighbourMessage { header, attributes, .. }) = answer else {
                return None;
            };
            let mac = attributes.iter().find_map(|attribute| match attribute {
                NeighbourAttribute::LinkLayerAddress(mac) => Mac::try_from(&mac[..]).ok().filter(|mac| mac[0] & 1 == 0),
                _ => None,
            })?;
            let is_ours = header.ifindex == bridge || attributes.contains(&NeighbourAttribute::Controller(bridge));
            let is_local = header.ifindex == bridge || header.state.contains(NeighbourState::Permanent);
            is_ours.then_some((mac, if is_local { FdbTarget::Host } else { FdbTarget::Port(header.ifindex) }))
        };
        let answers = netlink::ask(self.socket(), RouteNetlinkMessage::GetNeighbour(request), NLM_F_DUMP)?;
        Ok(answers.into_iter().filter_map(entry).collect())
    }
}

/// Readable when an interface, a neighbour or a forwarding database has changed.
pub(crate) struct LinkEvents(Socket);

impl LinkEvents {
    pub(crate) fn open() -> io::Result<Self> {
        let socket = Socket::new(libc::NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, (libc::RTMGRP_LINK | libc::RTMGRP_NEIGH) as u32))?;
        Ok(Self(socket))
    }

    /// Whether there has been any since the last call.
    pub(crate) fn take(&self) -> bool {
        let is_event = |received: io::Result<usize>| !received.is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock);
        (0..4096).take_while(|_| is_event(self.0.recv(&mut [0; 1], libc::MSG_DONTWAIT))).count() > 0
    }
}

impl AsFd for LinkEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
