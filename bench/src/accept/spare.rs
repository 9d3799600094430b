//! Finds the two interfaces, and refuses any that the host may depend on.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::link::{Link, ask_ip};

#[derive(Deserialize)]
struct Addresses {
    addr_info: Vec<Address>,
}

#[derive(Deserialize)]
struct Address {
    local: IpAddr,
}

#[derive(Deserialize)]
struct Route {
    dst: String,
    protocol: Option<String>,
    dev: Option<String>,
    #[serde(default)]
    nexthops: Vec<NextHop>,
}

#[derive(Deserialize)]
struct NextHop {
    dev: Option<String>,
}

/// The gateway's interface and its peer. Nothing is changed here.
pub fn pair(gateway: &str, peer: &str) -> Result<(Link, Link)> {
    let all = Link::all()?;
    let gateway = find_spare(&all, gateway)?;
    let peer = find_spare(&all, peer)?;
    ensure!(gateway.name != peer.name, "name two interfaces, one at each end of the cable");
    ensure!(
        peer.mtu >= gateway.mtu,
        "{:?} has an MTU of {}, too low to send full frames to {:?}; raise it with: ip link set {} mtu {}",
        peer.name,
        peer.mtu,
        gateway.name,
        peer.name,
        gateway.mtu
    );
    Ok((gateway, peer))
}

fn find_spare(all: &[Link], name: &str) -> Result<Link> {
    let is_named = |link: &&Link| link.name == name || link.altnames.iter().any(|other| other == name);
    let link = all.iter().find(is_named).with_context(|| format!("there is no interface {name:?}; see `ip link`"))?;
    ensure!(link.link_type == "ether", "{name:?} is no Ethernet interface");
    if let Some(usage) = usage(link, all)? {
        bail!("{name:?} {usage}, so this host may depend on it; name a spare interface");
    }
    Ok(link.clone())
}

/// The first sign that an interface is in use.
fn usage(link: &Link, all: &[Link]) -> Result<Option<String>> {
    Ok(if let Some(address) = address(link)? {
        Some(format!("has the address {address}"))
    } else if let Some(destination) = route(link)? {
        Some(format!("has a route to {destination}"))
    } else if let Some(master) = &link.master {
        Some(format!("is a port of {master:?}"))
    } else if link.xdp.is_some() {
        Some("has an XDP program".into())
    } else if !link.vfinfo_list.is_empty() {
        Some("has SR-IOV virtual functions".into())
    } else {
        all.iter().find(|other| depends_on(other, link)).map(|other| format!("carries the traffic of {:?}", other.name))
    })
}

/// Every interface that is up has a link-local IPv6 address, which says nothing of its use.
fn address(link: &Link) -> Result<Option<IpAddr>> {
    let found: Vec<Addresses> = ask_ip(&["address", "show", "dev", &link.name])?;
    let mut addresses = found.iter().flat_map(|found| &found.addr_info).map(|address| address.local);
    Ok(addresses.find(|address| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())))
}

/// The kernel's own routes follow from the addresses, which are judged by themselves.
fn route(link: &Link) -> Result<Option<String>> {
    let routes: Vec<Route> = ask_ip(&["route", "show", "table", "all"])?;
    let leaves_by_link = |route: &Route| {
        let hops = route.nexthops.iter().flat_map(|hop| &hop.dev);
        route.dev.iter().chain(hops).any(|name| *name == link.name)
    };
    let mut added = routes.into_iter().filter(|route| route.protocol.as_deref() != Some("kernel"));
    Ok(added.find(leaves_by_link).map(|route| route.dst))
}

/// Whether `other` is a port of `link`, or stacked on it as a VLAN device is.
fn depends_on(other: &Link, link: &Link) -> bool {
    let is_veth = other.linkinfo.info_kind.as_deref() == Some("veth");
    let lower = other.link.as_ref().filter(|_| !is_veth);
    [lower, other.master.as_ref()].contains(&Some(&link.name))
}
