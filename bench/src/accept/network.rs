//! Three private namespaces: the terminals on the peer, the cable, the gateway's bridge, a veth pair, the backend.

use std::net::Ipv4Addr;

use anyhow::Result;
use floodway_testbed::{BACKEND, BRIDGE, Namespace, TERMINAL, TO_BACKEND};

use super::link::Link;
use super::loan::Loan;
use crate::traffic::FIRST_TERMINAL;

/// The terminals may also send from all of the range that is set aside for benchmarks.
const TERMINALS_PREFIX: u32 = 15;
const BACKEND_INTERFACE: &str = "backend0";

pub struct Network {
    pub terminals: Namespace,
    pub gateway: Namespace,
    pub backend: Namespace,
    loans: [Loan; 2],
}

impl Network {
    pub fn new(nic: &Link, peer: &Link) -> Result<Self> {
        let terminals = Namespace::new()?;
        let gateway = Namespace::new()?;
        let backend = Namespace::new()?;
        // Before any other interface can take their indices, which they would then lose.
        let loans = [Loan::take(nic, &gateway)?, Loan::take(peer, &terminals)?];

        let mtu = nic.mtu;
        let far_end = format!("name {BACKEND_INTERFACE} index 1000 mtu {mtu} netns {}", backend.path());
        gateway.ip(&format!("link add name {BRIDGE} up type bridge stp_state 0 mcast_snooping 0"))?;
        gateway.ip(&format!("link add name {TO_BACKEND} up master {BRIDGE} mtu {mtu} type veth peer {far_end}"))?;
        gateway.ip(&format!("link set dev {} master {BRIDGE} up", nic.name))?;
        configure(&backend, BACKEND_INTERFACE, BACKEND.v4)?;
        configure(&terminals, &peer.name, TERMINAL.v4)?;
        terminals.ip(&format!("route add local {FIRST_TERMINAL}/{TERMINALS_PREFIX} dev lo"))?;
        Ok(Self { terminals, gateway, backend, loans })
    }

    /// Returns both interfaces to the host.
    pub fn put_back(self) -> Result<()> {
        let [mut nic, mut peer] = self.loans;
        nic.put_back()?;
        peer.put_back()
    }
}

fn configure(namespace: &Namespace, interface: &str, address: Ipv4Addr) -> Result<()> {
    namespace.ip(&format!("link set dev {interface} up"))?;
    namespace.ip(&format!("address add {address}/24 dev {interface}"))?;
    // Reverse-path filters want a route to each terminal.
    namespace.ip(&format!("route add default dev {interface}"))?;
    Ok(())
}

/// Scattered addresses, the same in every run. Consecutive ones can miss a queue, as a NIC's hash is linear.
pub fn terminal_addresses() -> impl Iterator<Item = Ipv4Addr> {
    let mut random = fastrand::Rng::with_seed(1);
    let last = u32::MAX >> TERMINALS_PREFIX;
    std::iter::repeat_with(move || Ipv4Addr::from_bits(FIRST_TERMINAL.to_bits() + random.u32(1..last)))
}
