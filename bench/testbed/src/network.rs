//! The testbed's layout: terminals, a veth pair, the gateway's bridge, a veth pair, the backend.

mod endpoint;
mod guest;
mod host;
mod namespace;

use anyhow::Result;

pub use endpoint::{Endpoint, LinkOptions};
pub use guest::NicPair;
pub use host::{BACKEND, GATEWAY, Host, SERVERS_ROUTER, TERMINAL};
pub use namespace::Namespace;

/// The gateway's bridge.
pub const BRIDGE: &str = "bridge0";
/// The bridge's port toward the terminals.
pub const TO_TERMINALS: &str = "to-terminals";
/// The bridge's port toward the backend.
pub const TO_BACKEND: &str = "to-backend";

/// Three private namespaces. Every offload is at its default until a [`crate::Load`] runs.
pub struct Testbed {
    pub terminals: Endpoint,
    pub gateway: Namespace,
    pub backend: Endpoint,
}

impl Testbed {
    pub fn new() -> Result<Self> {
        Self::with_links(LinkOptions::default(), LinkOptions::default())
    }

    pub fn with_links(terminals: LinkOptions, backend: LinkOptions) -> Result<Self> {
        Self::around_bridge([terminals, backend], Endpoint::attach)
    }

    /// A host with one interface: the gateway's addresses are on the terminals' port itself.
    pub fn without_bridge() -> Result<Self> {
        let testbed = Self::new()?;
        testbed.gateway.ip(&format!("link delete {BRIDGE}"))?;
        GATEWAY.configure(&testbed.gateway, TO_TERMINALS)?;
        testbed.gateway.ip(&format!("route delete default dev {TO_TERMINALS}"))?;
        Ok(testbed)
    }

    /// A router in place of the bridge. The backend's end has the first four of [`Host::server`], and routes back
    /// through [`SERVERS_ROUTER`].
    pub fn routed(link: LinkOptions) -> Result<Self> {
        let testbed = Self::with_links(link, link)?;
        let Self { gateway, backend, .. } = &testbed;
        gateway.ip(&format!("link delete {BRIDGE}"))?;
        GATEWAY.configure(gateway, TO_TERMINALS)?;
        gateway.ip(&format!("link set {TO_BACKEND} address {}", SERVERS_ROUTER.mac_text()))?;
        SERVERS_ROUTER.add_addresses(gateway, TO_BACKEND)?;
        backend.namespace.ip(&format!("address flush dev {} scope global", backend.interface))?;
        (1..=4).try_for_each(|number| Host::server(number).add_addresses(&backend.namespace, backend.interface))?;
        backend.namespace.ip(&format!("route replace default via {}", SERVERS_ROUTER.v4))?;
        backend.namespace.ip(&format!("-6 route replace default via {}", SERVERS_ROUTER.v6))?;
        Ok(testbed)
    }

    /// Adds a host on a new `port` of the bridge, which then serves as a plain switch.
    pub fn add_host(&self, port: &str, host: Host) -> Result<Endpoint> {
        Endpoint::attach(&self.gateway, port, "eth0", host, LinkOptions::default())
    }

    /// Makes the backend's veth pair anew, after a test has deleted it.
    pub fn replace_backend(&mut self, link: LinkOptions) -> Result<()> {
        self.backend = Endpoint::attach(&self.gateway, TO_BACKEND, self.backend.interface, BACKEND, link)?;
        Ok(())
    }

    /// `attach` adds a port to the gateway's bridge, and makes the end behind it.
    pub(crate) fn around_bridge<L>(
        [terminals, backend]: [L; 2],
        attach: impl Fn(&Namespace, &str, &'static str, Host, L) -> Result<Endpoint>,
    ) -> Result<Self> {
        let gateway = Namespace::new()?;
        // With snooping, neighbour discovery would have to wait for multicast reports.
        gateway.ip(&format!("link add name {BRIDGE} type bridge stp_state 0 mcast_snooping 0"))?;
        GATEWAY.configure(&gateway, BRIDGE)?;
        let terminals = attach(&gateway, TO_TERMINALS, "terminals0", TERMINAL, terminals)?;
        let backend = attach(&gateway, TO_BACKEND, "backend0", BACKEND, backend)?;
        gateway.ip(&format!("link show dev {BRIDGE}"))?;
        Ok(Self { terminals, gateway, backend })
    }
}
