//! Checks that a config's interfaces are the ports of a plain bridge, and says how to make them so.

use super::stacking::check_stacking;
use super::{HostProblem, Link, problem, shell_quote};
use std::net::IpAddr;

/// The interfaces with these names, in order. The `bridged` ones must pass [`find_bridge`] together.
pub(crate) fn find_links<'a>(
    links: &'a [Link],
    bridged: &[&str],
    others: &[&str],
) -> Result<Vec<&'a Link>, HostProblem> {
    let mut found = Vec::new();
    for names in [bridged].into_iter().chain(others.chunks(1)) {
        found.extend(find_bridge(links, names)?.0);
    }
    Ok(found)
}

/// The interfaces with these names, and their bridge. Several must be all the ports of a plain one; one alone needs none.
pub(crate) fn find_bridge<'a>(
    links: &'a [Link],
    names: &[&str],
) -> Result<(Vec<&'a Link>, Option<&'a Link>), HostProblem> {
    let find = |name: &&str| match links.iter().find(|link| link.name == *name) {
        Some(link) => Ok(link),
        None => {
            let known: Vec<_> = links.iter().map(|link| &link.name).take(32).collect();
            problem(format!("there is no interface named {name:?}"), format!("name one of {known:?} in the config"))
        }
    };
    let ports = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    ports.iter().try_for_each(|port| check_stacking(links, port))?;
    if ports.len() < 2 {
        return Ok((ports, None));
    }
    let bridge_of =
        |port: &&Link| links.iter().find(|link| Some(link.index) == port.controller && link.bridge.is_some());
    let join = |bridge: &str, port: &Link| {
        format!("ip link set {} master {} up", shell_quote(&port.name), shell_quote(bridge))
    };
    let Some(bridge) = ports.iter().find_map(bridge_of) else {
        let joins: Vec<_> = ports.iter().map(|port| join("br0", port)).collect();
        let command = || format!("bridge them with: ip link add br0 up type bridge && {}", joins.join(" && "));
        let remedy = risk_of_bridging(&ports).unwrap_or_else(command);
        return problem(format!("the interfaces {names:?} are not ports of a bridge"), remedy);
    };
    let name = &bridge.name;
    let settings = bridge.bridge.unwrap_or_default();
    if let Some(port) = ports.iter().find(|port| port.controller != Some(bridge.index)) {
        return problem(
            format!("{:?} is not a port of the bridge {name:?}", port.name),
            risk_of_bridging(&[port]).unwrap_or_else(|| format!("add it with: {}", join(name, port))),
        );
    }
    if let Some(other) =
        links.iter().find(|link| link.controller == Some(bridge.index) && !names.contains(&link.name.as_str()))
    {
        let cause =
            format!("the bridge {name:?} also has the port {:?}, which steered messages would never reach", other.name);
        return problem(cause, format!("take it out with: ip link set {} nomaster", shell_quote(&other.name)));
    }
    for (on, feature, option) in
        [(settings.stp, "STP", "stp_state"), (settings.vlan_filtering, "VLAN filtering", "vlan_filtering")]
    {
        if on {
            let remedy = format!("turn it off with: ip link set {} type bridge {option} 0", shell_quote(name));
            return problem(format!("the bridge {name:?} has {feature} on, which steered messages would skip"), remedy);
        }
    }
    Ok((ports, Some(bridge)))
}

/// A bridge's port no longer answers at its own addresses, so a command that makes one could cut the host off.
fn risk_of_bridging(ports: &[&Link]) -> Option<String> {
    nix::ifaddrs::getifaddrs().ok()?.find_map(|found| {
        // An alias is named like "eth0:1".
        let port = ports.iter().find(|port| found.interface_name.split(':').next() == Some(&port.name))?;
        let address = found.address?;
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip()).filter(|v6| !v6.is_unicast_link_local());
        let address = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip())).or(v6.map(IpAddr::from))?;
        Some(format!(
            "{:?} has the address {address}, and bridging it would cut off what this host receives or routes there; \
             name two interfaces without addresses, or run floodway on the service's host with `local = true`",
            port.name
        ))
    })
}
