//! The testbed's layout: terminals, a veth pair, the gateway's bridge, a veth pair, the backend.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::load::Sequences;
use crate::namespace::Namespace;
use crate::process::output_of;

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

    /// A neighbour with a MAC that no interface has. The receiving stack drops such frames at its first check, just
    /// after a sink has seen them, so the forwarder's core pays for no routing, socket or ICMP error. Its addresses are
    /// its own, or a gateway would learn from ARP that they have another MAC.
    pub fn sink(self) -> Self {
        let mut mac = self.mac;
        mac[4] = 1;
        Self { mac, ..Self::numbered(self.mac[5] + 1) }
    }

    pub fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }

    /// Reads what [`Self::mac_text`] writes.
    pub fn parse_mac(text: &str) -> Result<[u8; 6]> {
        Ok(text.parse::<macaddr::MacAddr6>().context("write six pairs of hex digits with colons between")?.into_array())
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

/// One of the two outer namespaces, or an interface of the user's.
#[derive(Clone)]
pub struct End {
    pub namespace: Namespace,
    pub interface: &'static str,
    pub host: Host,
    pub link: Link,
    /// The testbed made it, so its settings may be changed.
    pub(crate) is_ours: bool,
    pub(crate) sequences: Sequences,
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
        Self { namespace, interface, host, link, is_ours: true, sequences: Sequences::default() }
    }

    /// An interface in this process's own namespace, whose settings are left as they are.
    pub fn existing(interface: &str) -> Result<Self> {
        ensure!(nix::net::if_::if_nametoindex(interface).is_ok(), "there is no interface {interface:?}; see `ip link`");
        let end = Self::new(Namespace::CURRENT, interface.to_owned().leak(), TERMINAL, Link::default());
        let state = end.describe()?;
        ensure!(state["link_type"] == "ether", "{interface:?} is no Ethernet interface");
        let has_carrier = state["flags"].as_array().is_some_and(|flags| flags.contains(&"LOWER_UP".into()));
        ensure!(has_carrier, "{interface:?} is down or has no carrier; see `ip link show`");
        let (mac, mtu) = state["address"].as_str().zip(state["mtu"].as_u64()).context("`ip link` printed no MTU")?;
        let host = Host { mac: Host::parse_mac(mac)?, ..TERMINAL };
        let link = Link { queues: 1, mtu: mtu as u32 };
        Ok(Self { host, link, is_ours: false, ..end })
    }

    /// What `ip link` knows of its interface.
    pub(crate) fn describe(&self) -> Result<Value> {
        let show = ["-json", "-details", "-stats", "link", "show", "dev", self.interface];
        Ok(serde_json::from_str::<Value>(&output_of(self.namespace.command("ip").args(show))?)?[0].take())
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

    /// A host with one interface: the gateway's addresses are on the terminals' port itself.
    pub fn without_bridge() -> Result<Self> {
        let testbed = Self::new()?;
        testbed.gateway.ip(&format!("link delete {BRIDGE}"))?;
        GATEWAY.settle(&testbed.gateway, TO_TERMINALS)?;
        testbed.gateway.ip(&format!("route delete default dev {TO_TERMINALS}"))?;
        Ok(testbed)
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
