//! The addresses of the testbed's hosts.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result};

use super::namespace::Namespace;

/// The terminals' namespace.
pub const TERMINAL: Host = Host::numbered(1);
/// The backend's namespace.
pub const BACKEND: Host = Host::numbered(200);
/// The gateway itself, on its bridge.
pub const GATEWAY: Host = Host::numbered(254);

/// The gateway of a [routed](crate::Testbed::routed) testbed, on the servers' side.
pub const SERVERS_ROUTER: Host = Host::server(254);

/// A host on 192.0.2.0/24 and 2001:db8::/64, or else a [server](Self::server).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    pub mac: [u8; 6],
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Host {
    pub const fn numbered(number: u8) -> Self {
        Self {
            mac: [2, 0, 0, 0, 0, number],
            v4: Ipv4Addr::new(192, 0, 2, number),
            v6: Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, number as u16),
        }
    }

    /// A host on 198.51.100.0/24 and 2001:db8:1::/64.
    pub const fn server(number: u8) -> Self {
        Self {
            mac: [2, 0, 0, 1, 0, number],
            v4: Ipv4Addr::new(198, 51, 100, number),
            v6: Ipv6Addr::new(0x2001, 0xdb8, 1, 0, 0, 0, 0, number as u16),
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

    /// A frame with a whole UDP datagram from this host, however long that is. `ports` has the source first.
    pub fn udp_frame(&self, to: &Self, v6: bool, ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
        let ethernet = etherparse::PacketBuilder::ethernet2(self.mac, to.mac);
        let ip = match v6 {
            false => ethernet.ipv4(self.v4.octets(), to.v4.octets(), 64),
            true => ethernet.ipv6(self.v6.octets(), to.v6.octets(), 64),
        };
        let mut frame = Vec::new();
        ip.udp(ports[0], ports[1]).write(&mut frame, payload).expect("the payload fits a datagram");
        frame
    }

    pub fn mac_text(&self) -> String {
        self.mac.map(|byte| format!("{byte:02x}")).join(":")
    }

    /// Reads what [`Self::mac_text`] writes.
    pub fn parse_mac(text: &str) -> Result<[u8; 6]> {
        Ok(text.parse::<macaddr::MacAddr6>().context("write six pairs of hex digits with colons between")?.into_array())
    }

    pub fn add_addresses(&self, namespace: &Namespace, interface: &str) -> Result<()> {
        namespace.ip(&format!("address add {}/24 dev {interface}", self.v4))?;
        namespace.ip(&format!("address add {}/64 dev {interface} nodad", self.v6)).map(drop)
    }

    /// Gives an interface this host's addresses, and brings it up.
    pub(crate) fn configure(&self, namespace: &Namespace, interface: &str) -> Result<()> {
        namespace.ip(&format!("link set {interface} address {} up", self.mac_text()))?;
        self.add_addresses(namespace, interface)?;
        // Terminals may have any address, and reverse-path filters want a route to each.
        namespace.ip(&format!("route add default dev {interface}"))?;
        Ok(())
    }
}
