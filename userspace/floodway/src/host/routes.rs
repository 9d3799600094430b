//! How this host reaches an address: its route, and the neighbour that the route leads to.

use super::netlink::{self, RawMessage};
use super::stacking::check_stacking;
use super::{Interfaces, Link, Mac};
use netlink_packet_core::{NLM_F_CREATE, NlasIterator};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage, NeighbourState,
};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use std::io;
use std::net::IpAddr;

#[derive(Clone, Debug)]
pub(crate) struct HostRoute {
    /// The address is this host's own.
    pub is_local: bool,
    pub link: Link,
    /// A router, or the address itself.
    pub next_hop: IpAddr,
    /// The address that this host would send from.
    pub source: IpAddr,
    /// Of the whole path, as far as the kernel has learned it.
    pub mtu: u32,
    /// The kernel may wrap or encrypt what takes this route.
    is_tunnelled: bool,
}

impl HostRoute {
    /// Whether a frame that is put on the link is all that the kernel would send.
    pub(crate) fn is_plain_ethernet(&self) -> bool {
        !self.is_local && !self.is_tunnelled && self.link.has_arp
    }

    /// Whether XDP should be attached to its interface. On a bridge, it would see some frames twice.
    pub(crate) fn suits_xdp(&self, all: &[Link]) -> bool {
        self.is_plain_ethernet() && self.link.bridge.is_none() && check_stacking(all, &self.link).is_ok()
    }
}

fn family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

fn ip(address: &RouteAddress) -> Option<IpAddr> {
    match *address {
        RouteAddress::Inet(address) => Some(address.into()),
        RouteAddress::Inet6(address) => Some(address.into()),
        _ => None,
    }
}

/// IPsec leaves no trace in a route, so any policy for what leaves counts.
fn has_ipsec_policy() -> bool {
    const GET_POLICY_COUNTS: u16 = 0x25;
    const COUNTS: u16 = 1;
    let request = RawMessage { kind: GET_POLICY_COUNTS, bytes: vec![0; 4] };
    // An error means that this kernel has no IPsec, or that this process sends by the kernel anyway.
    let answers = netlink::open(libc::NETLINK_XFRM).and_then(|socket| netlink::ask(&socket, request, 0));
    answers.unwrap_or_default().iter().any(|answer| {
        let mut attributes =
            answer.bytes.get(4..).and_then(|bytes| NlasIterator::new(bytes).ok()).into_iter().flatten();
        // The count for arriving packets comes first.
        attributes.any(|it| it.kind_bare() == COUNTS && it.value().get(4..8) != Some(&[0; 4]))
    })
}

impl Interfaces {
    pub(crate) fn route_to(&self, address: IpAddr) -> io::Result<HostRoute> {
        let mut request = RouteMessage::default();
        request.header.address_family = family(address);
        request.header.destination_prefix_length = if address.is_ipv4() { 32 } else { 128 };
        request.attributes.push(RouteAttribute::Destination(address.into()));
        let answer = netlink::ask(self.socket(), RouteNetlinkMessage::GetRoute(request), 0)?.pop();
        let Some(RouteNetlinkMessage::NewRoute(route)) = answer else { return Err(io::ErrorKind::InvalidData.into()) };
        let is_local = route.header.kind == RouteType::Local;
        let mut interface = 0;
        let mut next_hop = None;
        let mut source = None;
        let mut mtu = u32::MAX;
        let mut is_tunnelled = has_ipsec_policy();
        for attribute in route.attributes {
            match attribute {
                RouteAttribute::Oif(index) => interface = index,
                RouteAttribute::Gateway(router) => next_hop = ip(&router),
                RouteAttribute::Via(RouteVia::Inet6(router)) => next_hop = Some(router.into()),
                RouteAttribute::PrefSource(address) => source = ip(&address),
                RouteAttribute::EncapType(_) => is_tunnelled = true,
                RouteAttribute::Metrics(metrics) => {
                    let of_path = |metric| if let RouteMetric::Mtu(mtu @ 1..) = metric { Some(mtu) } else { None };
                    mtu = metrics.into_iter().find_map(of_path).unwrap_or(mtu);
                }
                _ => {}
            }
        }
        if !is_local && route.header.kind != RouteType::Unicast {
            return Err(io::Error::other("it is a broadcast address"));
        }
        let source = source.ok_or_else(|| io::Error::other("this host has no address to send from"))?;
        let link = self.numbered(interface)?;
        let next_hop = next_hop.unwrap_or(address);
        Ok(HostRoute { is_local, next_hop, source, mtu: mtu.min(link.mtu), is_tunnelled, link })
    }

    /// The MAC address of a route's next hop. If the kernel has none, it is asked to find out.
    pub(crate) fn resolve(&self, route: &HostRoute) -> Option<Mac> {
        let mut request = NeighbourMessage::default();
        request.header.family = family(route.next_hop);
        request.header.ifindex = route.link.index;
        request.attributes.push(NeighbourAttribute::Destination(match route.next_hop {
            IpAddr::V4(address) => NeighbourAddress::Inet(address),
            IpAddr::V6(address) => NeighbourAddress::Inet6(address),
        }));
        let answer = netlink::ask(self.socket(), RouteNetlinkMessage::GetNeighbour(request.clone()), 0);
        if let Ok([RouteNetlinkMessage::NewNeighbour(neighbour)]) = answer.as_deref()
            && !neighbour.header.state.intersects(NeighbourState::Failed | NeighbourState::Incomplete)
            && let Some(mac) = neighbour.attributes.iter().find_map(mac_of)
        {
            return Some(mac);
        }
        request.header.flags = NeighbourFlags::Use;
        // Without privileges it fails, and the probes that are sent have the same effect.
        let _ = self.change(RouteNetlinkMessage::NewNeighbour(request), NLM_F_CREATE);
        None
    }
}

pub(super) fn mac_of(attribute: &NeighbourAttribute) -> Option<Mac> {
    if let NeighbourAttribute::LinkLayerAddress(mac) = attribute { mac[..].try_into().ok() } else { None }
}
