//! This host's own addresses and ports.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::ops::RangeInclusive;

/// Those that other hosts can send to.
pub(crate) fn host_addresses() -> io::Result<BTreeSet<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|found| {
        let address = found.address?;
        address.as_sockaddr_in().map(|v4| v4.ip().into()).or_else(|| Some(address.as_sockaddr_in6()?.ip().into()))
    });
    Ok(addresses.filter(|address: &IpAddr| !address.is_loopback()).collect())
}

/// A setting under `/proc/sys/net`.
pub(crate) fn sysctl(path: &str) -> Option<String> {
    std::fs::read_to_string(format!("/proc/sys/net/{path}")).ok().map(|text| text.trim().to_owned())
}

/// The ports that the kernel gives to sockets that ask for none.
pub(crate) fn ephemeral_ports() -> Option<RangeInclusive<u16>> {
    let range = sysctl("ipv4/ip_local_port_range")?;
    let (first, last) = range.split_once(char::is_whitespace)?;
    Some(first.parse().ok()?..=last.trim().parse().ok()?)
}
