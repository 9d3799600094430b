//! A bridge's forwarding database.

use super::routes::mac_of;
use super::{Interfaces, Mac, netlink};
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use std::io;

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
            let mac = attributes.iter().find_map(mac_of).filter(|mac| mac[0] & 1 == 0)?;
            let is_ours = header.ifindex == bridge || attributes.contains(&NeighbourAttribute::Controller(bridge));
            let is_local = header.ifindex == bridge || header.state.contains(NeighbourState::Permanent);
            is_ours.then_some((mac, if is_local { FdbTarget::Host } else { FdbTarget::Port(header.ifindex) }))
        };
        let answers = netlink::ask(self.socket(), RouteNetlinkMessage::GetNeighbour(request), NLM_F_DUMP)?;
        Ok(answers.into_iter().filter_map(entry).collect())
    }
}
