//! The testbed's layout: terminals, a veth pair, the gateway's bridge, a veth pair, the backend.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use anyhow::{Context, Result};

use crate::namespace::Namespace;

/// The gateway's bridge.
pub const BRIDGE: &str = "bridge0";
/// The bridge's port toward the terminals.
pub const TO_TERMINALS: &str = "to-terminals";
/// The bridge's port toward the backend.
pub const TO_BACKEND: &str = "to-backend";

/// The terminals' namespace.
pub const TERMINAL: Host = Host::numbered(1);
/// The backend's namespace.
pub const BACKEND: Host = Host::numbered(200);
/// The gateway itself, on its bridge.
pub const GATEWAY: Host = Host::numbered(254);

/// A host on 192.0.2.0/24 and 2001:db8::/64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    pub mac: [u8; 6],
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Host {
    const fn numbered(number: u8) -> Self {
        Self {
            mac: [2, 0, 0, 0, 0, number],
            v4: Ipv4Addr::new(192, 0, 2, number),
            v6: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16),
        }
    }

    /// The same addresses behind a MAC that no interface has. The receiving stack drops such frames at its first
    /// check, just after a sink has seen them, so the forwarder's core pays for no routing, socket or ICMP error.
    pub(crate) fn sink(mut self) -> Self {
        self.mac[4] = 1;
        self
    }

    fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }

    pub(crate) fn settle(&self, namespace: &Namespace, interface: &str) -> Result<()> {
        namespace.ip(&format!("link set {interface} address {} up", self.mac_text()))?;
        namespace.ip(&format!("address add {}/24 dev {interface}", self.v4))?;
        namespace.ip(&format!("address add {}/64 dev {interface} nodad", self.v6))?;
        // Terminals may have any address, and reverse-path filters want a route to each.
        namespace.ip(&format!("route add default dev {interface}"))?;
        Ok(())
    }
}

/// The settings of one veth pair.
#[derive(Clone, Copy, Debug)]
pub struct Link {
    pub queues: u32,
    pub mtu: u32,
}

impl Default for Link {
    fn default() -> Self {
        Self { queues: 1, mtu: 1500 }
    }
}

/// One of the two outer namespaces.
#[derive(Clone)]
pub struct End {
    pub namespace: Namespace,
    pub interface: &'static str,
    pub host: Host,
    pub link: Link,
    /// Each class's next sequence number. It outlives a load, so that one sink can follow several.
    pub(crate) sequences: Arc<[AtomicU32; 256]>,
}

impl End {
    /// The indices of a pair's ends differ, or the kernel may take a second to announce their carrier.
    fn attach(gateway: &Namespace, port: &str, interface: &'static str, host: Host, link: Link) -> Result<Self> {
        let namespace = Namespace::new()?;
        let Link { queues, mtu } = link;
        let settings = format!("numtxqueues {queues} numrxqueues {queues} mtu {mtu}");
        let peer = format!("name {interface} index 1000 {settings} netns {}", namespace.path());
        gateway.ip(&format!("link add name {port} up master {BRIDGE} {settings} type veth peer {peer}"))?;
        host.settle(&namespace, interface)?;
        // Asking for a link makes the kernel finish bringing it up.
        namespace.ip(&format!("link show dev {interface}"))?;
        gateway.ip(&format!("link show dev {port}"))?;
        Ok(Self::new(namespace, interface, host, link))
    }

    pub(crate) fn new(namespace: Namespace, interface: &'static str, host: Host, link: Link) -> Self {
        Self { namespace, interface, host, link, sequences: Arc::new([const { AtomicU32::new(0) }; 256]) }
    }

    /// Frames that this end's interface could not hand to the gateway's.
    pub(crate) fn transmit_drops(&self) -> Result<u64> {
        let json = self.namespace.ip(&format!("-json -stats link show dev {}", self.interface))?;
        let links: serde_json::Value = serde_json::from_str(&json)?;
        links[0]["stats64"]["tx"]["dropped"].as_u64().context("`ip -json -stats link` printed no drop count")
    }
}

/// Three private namespaces. Every offload is at its default until a [`crate::Load`] runs.
pub struct Testbed {
    pub terminals: End,
    pub gateway: Namespace,
    pub backend: End,
}

impl Testbed {
    pub fn new() -> Result<Self> {
        Self::with_links(Link::default(), Link::default())
    }

    pub fn with_links(terminals: Link, backend: Link) -> Result<Self> {
        Self::around_bridge([terminals, backend], End::attach)
    }

    /// Makes the backend's veth pair anew, after a test has deleted it.
    pub fn replace_backend(&mut self, link: Link) -> Result<()> {
        self.backend = End::attach(&self.gateway, TO_BACKEND, self.backend.interface, BACKEND, link)?;
        Ok(())
    }

    /// `attach` adds a port to the gateway's bridge, and makes the end behind it.
    pub(crate) fn around_bridge<L>(
        [terminals, backend]: [L; 2],
        attach: impl Fn(&Namespace, &str, &'static str, Host, L) -> Result<End>,
    ) -> Result<Self> {
        let gateway = Namespace::new()?;
        // With snooping, neighbour discovery would have to wait for multicast reports.
        gateway.ip(&format!("link add name {BRIDGE} type bridge stp_state 0 mcast_snooping 0"))?;
        GATEWAY.settle(&gateway, BRIDGE)?;
        let terminals = attach(&gateway, TO_TERMINALS, "terminals0", TERMINAL, terminals)?;
        let backend = attach(&gateway, TO_BACKEND, "backend0", BACKEND, backend)?;
        gateway.ip(&format!("link show dev {BRIDGE}"))?;
        Ok(Self { terminals, gateway, backend })
    }
}
