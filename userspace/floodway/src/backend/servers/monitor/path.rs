//! The way to a UDP server, from the host's routes and neighbours.

use super::context::BackendContext;
use crate::backend::servers::config::{Protocol, ServerOptions};
use crate::backend::servers::egress::{UdpPath, XskLink};
use crate::backend::servers::url::ServerUrl;
use crate::host::{HostRoute, Interfaces};
use floodway_engine::LinkHeader;
use floodway_engine::forward::SourceAddress;
use std::net::IpAddr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct ServerPath {
    pub udp: UdpPath,
    /// The set of XDP's ports that its replies may come in by.
    pub reply_ports: u64,
}

pub(super) enum PathFault {
    /// This next hop has not answered yet.
    Unresolved(IpAddr),
    Other(String),
}

/// Why a server on this very host cannot be forwarded to, if that is so.
pub(in crate::backend::servers) fn loop_fault(
    url: &ServerUrl,
    route: &HostRoute,
    options: &ServerOptions,
) -> Option<&'static str> {
    let is_listened_on =
        options.listen.is_none_or(|listen| listen.is_unspecified() || Some(listen) == url.udp_address());
    let is_own_port = url.ports(&options.udp_ports).iter().any(|port| options.udp_ports.contains(port));
    if !route.is_local {
        None
    } else if is_listened_on && is_own_port {
        Some("it is this gateway itself, so messages would go round in circles; name another host, or another port")
    } else if options.protocol == Protocol::Udp(SourceAddress::Terminal) {
        Some(
            "it is on this host, where its replies would not pass floodway; use `local = true`, or `source = \"gateway\"`",
        )
    } else {
        None
    }
}

/// The route to a UDP server, or why nothing can be sent by it.
pub(in crate::backend::servers) fn usable_route(
    interfaces: &Interfaces,
    url: &ServerUrl,
    options: &ServerOptions,
) -> Result<HostRoute, String> {
    let address = url.udp_address().expect("it is a UDP server");
    let route = interfaces.route_to(address).map_err(|error| format!("there is no route to it: {error}"))?;
    match loop_fault(url, &route, options) {
        Some(fault) => Err(fault.into()),
        None if !route.link.carrier => Err(format!("{:?}, which its route takes, has no carrier", route.link.name)),
        None => Ok(route),
    }
}

pub(super) fn find(
    interfaces: &Interfaces,
    url: &ServerUrl,
    context: &BackendContext,
) -> Result<ServerPath, PathFault> {
    let route = usable_route(interfaces, url, &context.options).map_err(PathFault::Other)?;
    let mut served = context.xdp.iter().flat_map(|xdp| xdp.interfaces.iter().enumerate());
    let served = served.find(|(_, (name, _))| *name == route.link.name);
    let mut link = None;
    if route.is_plain_ethernet() {
        let mac = interfaces.resolve(&route).ok_or(PathFault::Unresolved(route.next_hop))?;
        link = served.map(|(interface, _)| XskLink { interface, header: LinkHeader::new(mac, route.link.mac) });
    }
    // A bridge may have any of floodway's interfaces under it.
    let elsewhere = if route.link.bridge.is_some() { u64::MAX } else { 0 };
    let reply_ports = served.map_or(elsewhere, |(_, &(_, ports))| ports);
    Ok(ServerPath { udp: UdpPath { source: route.source, mtu: route.mtu, link }, reply_ports })
}
