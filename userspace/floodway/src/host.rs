//! The host: its interfaces, and whether it can run a config.

mod capabilities;
mod ethtool;
mod fdb;
mod features;
mod links;
mod lookup;
mod nat;
mod neighbours;
mod netlink;
mod sockets;
mod tap;
mod udp;

pub use capabilities::keep_needed_capabilities;
pub(crate) use capabilities::{keep_no_capabilities, privileges};
pub(crate) use fdb::{Changes, Egress};
pub(crate) use features::xdp_features;
pub(crate) use links::{Link, Links};
pub(crate) use lookup::{Level, Lookup, Route};
pub(crate) use nat::Nat;
pub(crate) use neighbours::{Heard, Mac, Neighbours, Unreachable};
pub(crate) use sockets::{DatagramsRead, Listener, Sockets};
pub(crate) use tap::Tap;
pub(crate) use udp::UdpSocket;

use crate::config::{Config, Outlet};
use crate::{Error, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::net::IpAddr;

/// Something that keeps the gateway from running here.
#[derive(Debug)]
pub(crate) struct Problem {
    pub cause: String,
    pub remedy: String,
}

impl From<Problem> for Error {
    fn from(Problem { cause, remedy }: Problem) -> Self {
        Self::Failure(format!("{cause}; {remedy}"))
    }
}

fn problem<T>(cause: impl Into<String>, remedy: impl Into<String>) -> Result<T, Problem> {
    Err(Problem { cause: cause.into(), remedy: remedy.into() })
}

/// A name as one word of a shell command.
pub(crate) fn word(name: &str) -> String {
    shlex::try_quote(name).map_or_else(|_| format!("{name:?}"), Into::into)
}

/// The interfaces of a config, each once, the terminals' first.
pub(crate) fn interface_names(config: &Config) -> Vec<&str> {
    let mut names = Vec::from_iter(config.inlet.interface());
    for name in config.outlets.iter().filter_map(Outlet::interface) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// The interfaces with these names, and their bridge. Several must be all the ports of a plain one; one alone needs none.
pub(crate) fn bridged<'a>(links: &'a [Link], names: &[&str]) -> Result<(Vec<&'a Link>, Option<&'a Link>), Problem> {
    let find = |name: &&str| match links.iter().find(|link| link.name == *name) {
        Some(link) => Ok(link),
        None => {
            let known: Vec<_> = links.iter().map(|link| &link.name).take(32).collect();
            problem(format!("there is no interface named {name:?}"), format!("name one of {known:?} in the config"))
        }
    };
    let ports = names.iter().map(find).collect::<Result<Vec<_>, _>>()?;
    if ports.len() < 2 {
        return Ok((ports, None));
    }
    let bridge_of =
        |port: &&Link| links.iter().find(|link| Some(link.index) == port.controller && link.bridge.is_some());
    let join = |bridge: &str, port: &Link| format!("ip link set {} master {} up", word(&port.name), word(bridge));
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
        return problem(cause, format!("take it out with: ip link set {} nomaster", word(&other.name)));
    }
    for (on, feature, option) in
        [(settings.stp, "STP", "stp_state"), (settings.vlan_filtering, "VLAN filtering", "vlan_filtering")]
    {
        if on {
            let remedy = format!("turn it off with: ip link set {} type bridge {option} 0", word(name));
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

/// The kernel locks the whole pool in memory. Raises the soft limit if that helps.
pub(crate) fn memlock(bytes: u64) -> Result<(), Problem> {
    let (_, hard) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or_default();
    if capabilities::has(caps::Capability::CAP_IPC_LOCK)
        || (hard >= bytes && setrlimit(Resource::RLIMIT_MEMLOCK, hard, hard).is_ok())
    {
        return Ok(());
    }
    let cause = format!(
        "the pool needs {} KiB of locked memory, and the memlock limit is {} KiB",
        bytes.div_ceil(1024),
        hard / 1024
    );
    problem(
        cause,
        "raise it with `ulimit -l unlimited` or LimitMEMLOCK=infinity, grant CAP_IPC_LOCK, or lower `pool.frames`",
    )
}

/// A CPU for each of up to `queues` workers: those that the config lists, or else the last ones, leaving the first to
/// interrupts and the rest of the host.
pub(crate) fn cpus(chosen: Option<&[usize]>, queues: usize) -> Result<Vec<usize>, Problem> {
    let allowed: Vec<usize> =
        core_affinity::get_core_ids().unwrap_or_default().into_iter().map(|core| core.id).collect();
    let Some(chosen) = chosen else {
        let workers = allowed.len().saturating_sub(1).clamp(1, queues.min(floodway_engine::MAX_WORKERS));
        return Ok(allowed[allowed.len() - workers..].to_vec());
    };
    match chosen.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => {
            problem(format!("this process cannot run on CPU {cpu}"), format!("choose `workers.cpus` from {allowed:?}"))
        }
        None => Ok(chosen.iter().copied().take(queues).collect()),
    }
}
