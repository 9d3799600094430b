//! Testbeds whose terminals' end stands for many clients, each with an address of its own.

use std::net::Ipv4Addr;

use anyhow::Result;
use floodway_testbed::{Namespace, TERMINAL, TO_TERMINALS, Testbed, output_of};

const CLIENTS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

pub fn client_address(number: u16) -> Ipv4Addr {
    Ipv4Addr::from_bits(CLIENTS.to_bits() + 1 + u32::from(number))
}

/// For a server on the gateway's own host.
pub fn local() -> Result<Testbed> {
    let testbed = Testbed::without_bridge()?;
    connect(&testbed, &testbed.gateway, TO_TERMINALS)?;
    Ok(testbed)
}

/// For a server at the backend's end.
pub fn bridged() -> Result<Testbed> {
    let testbed = Testbed::new()?;
    connect(&testbed, &testbed.backend.namespace, testbed.backend.interface)?;
    Ok(testbed)
}

fn connect(testbed: &Testbed, server: &Namespace, interface: &str) -> Result<()> {
    let terminals = &testbed.terminals;
    terminals.namespace.ip(&format!("route add local {CLIENTS}/16 dev lo"))?;
    // All namespaces share one limit on neighbours, so the clients are behind a router.
    server.ip(&format!("route add {CLIENTS}/16 via {}", TERMINAL.v4))?;
    behave_like_nic(&terminals.namespace, terminals.interface)?;
    behave_like_nic(server, interface)
}

fn behave_like_nic(namespace: &Namespace, interface: &str) -> Result<()> {
    // A veth would leave checksums unfinished.
    output_of(namespace.command("ethtool").args(["--features", interface, "tx", "off"]))?;
    // Without a qdisc, it drops what is sent while its softirq is held up.
    output_of(namespace.command("tc").args(["qdisc", "add", "dev", interface, "root", "pfifo", "limit", "10000"]))?;
    Ok(())
}
