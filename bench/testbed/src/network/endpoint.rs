//! An interface that loads leave through and sinks listen on.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::BRIDGE;
use super::host::{Host, TERMINAL};
use super::namespace::Namespace;
use crate::process::output_of;
use crate::stamp::SequenceCounters;

/// The settings of one veth pair.
#[derive(Clone, Copy, Debug)]
pub struct LinkOptions {
    pub queues: u32,
    pub mtu: u32,
}

impl Default for LinkOptions {
    fn default() -> Self {
        Self { queues: 1, mtu: 1500 }
    }
}

/// One of the two outer namespaces, or an interface of the user's.
#[derive(Clone)]
pub struct Endpoint {
    pub namespace: Namespace,
    pub interface: &'static str,
    pub host: Host,
    pub link: LinkOptions,
    /// The testbed made it, so its settings may be changed.
    pub(crate) is_ours: bool,
    pub(crate) sequences: SequenceCounters,
}

impl Endpoint {
    /// The indices of a pair's ends differ, or the kernel may take a second to announce their carrier.
    pub(super) fn attach(
        gateway: &Namespace,
        port: &str,
        interface: &'static str,
        host: Host,
        link: LinkOptions,
    ) -> Result<Self> {
        let namespace = Namespace::new()?;
        let LinkOptions { queues, mtu } = link;
        let settings = format!("numtxqueues {queues} numrxqueues {queues} mtu {mtu}");
        let peer = format!("name {interface} index 1000 {settings} netns {}", namespace.path());
        gateway.ip(&format!("link add name {port} up master {BRIDGE} {settings} type veth peer {peer}"))?;
        host.configure(&namespace, interface)?;
        // Asking for a link makes the kernel finish bringing it up.
        namespace.ip(&format!("link show dev {interface}"))?;
        gateway.ip(&format!("link show dev {port}"))?;
        Ok(Self::new(namespace, interface, host, link))
    }

    pub(crate) fn new(namespace: Namespace, interface: &'static str, host: Host, link: LinkOptions) -> Self {
        Self { namespace, interface, host, link, is_ours: true, sequences: SequenceCounters::default() }
    }

    /// An interface in this process's own namespace, whose settings are left as they are.
    pub fn existing(interface: &str) -> Result<Self> {
        ensure!(nix::net::if_::if_nametoindex(interface).is_ok(), "there is no interface {interface:?}; see `ip link`");
        let end = Self::new(Namespace::CURRENT, interface.to_owned().leak(), TERMINAL, LinkOptions::default());
        let state = end.describe()?;
        ensure!(state["link_type"] == "ether", "{interface:?} is no Ethernet interface");
        let has_carrier = state["flags"].as_array().is_some_and(|flags| flags.contains(&"LOWER_UP".into()));
        ensure!(has_carrier, "{interface:?} is down or has no carrier; see `ip link show`");
        let (mac, mtu) = state["address"].as_str().zip(state["mtu"].as_u64()).context("`ip link` printed no MTU")?;
        let host = Host { mac: Host::parse_mac(mac)?, ..TERMINAL };
        let link = LinkOptions { queues: 1, mtu: mtu as u32 };
        Ok(Self { host, link, is_ours: false, ..end })
    }

    /// What `ip link` knows of its interface.
    pub fn describe(&self) -> Result<Value> {
        let show = ["-json", "-details", "-stats", "link", "show", "dev", self.interface];
        Ok(serde_json::from_str::<Value>(&output_of(self.namespace.command("ip").args(show))?)?[0].take())
    }
}
