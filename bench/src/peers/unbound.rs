//! unbound as a caching forwarder, whose limit is how many queries may wait for the upstream.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use floodway_testbed::Namespace;

use super::daemon::Daemon;

/// Few enough that they run out long before a core does.
pub const WAITING_QUERIES: u32 = 128;

pub fn start(namespace: &Namespace, address: Ipv4Addr, upstream: SocketAddr) -> Result<Daemon> {
    // The least timeout is raised so that a busy machine does not make it give up on the upstream.
    let config = format!(
        "server:
            interface: {address}
            access-control: 0.0.0.0/0 allow
            username: ''
            chroot: ''
            directory: ''
            pidfile: ''
            use-syslog: no
            module-config: iterator
            do-not-query-localhost: no
            num-threads: 1
            num-queries-per-thread: {WAITING_QUERIES}
            outgoing-range: {ports}
            so-rcvbuf: 4m
            infra-cache-min-rtt: 1000
        forward-zone:
            name: .
            forward-addr: {upstream_address}@{upstream_port}
        ",
        ports = 2 * WAITING_QUERIES,
        upstream_address = upstream.ip(),
        upstream_port = upstream.port(),
    );
    Daemon::start(namespace, "unbound -d -c unbound.conf", &[("unbound.conf", &config)], &format!("{address}:53"))
}
