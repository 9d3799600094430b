//! The testbed's gateway as a host that terminals send to, and the kernel's own way to forward from there: DNAT.

use anyhow::Result;
use floodway_testbed::{BACKEND, BRIDGE, GATEWAY, TO_BACKEND, TO_TERMINALS, Testbed, output_of};

use super::softirq::forward_in_softirq;
use super::{Forwarder, ForwarderConfig};

/// Takes the bridge away. What is sent to the backend's address goes to a sink's MAC address.
pub fn remove_bridge(testbed: &Testbed) -> Result<()> {
    let host = GATEWAY.v4;
    let backend = BACKEND.v4;
    for command in [
        format!("link delete {BRIDGE}"),
        format!("link set {TO_TERMINALS} address {}", GATEWAY.mac_text()),
        format!("address add {host}/32 dev {TO_TERMINALS}"),
        format!("route add default dev {TO_TERMINALS}"),
        format!("route add {backend} dev {TO_BACKEND}"),
        format!("neighbour add {backend} lladdr {} dev {TO_BACKEND}", BACKEND.sink().mac_text()),
    ] {
        testbed.gateway.ip(&command)?;
    }
    // A veth would leave checksums unfinished.
    output_of(testbed.gateway.command("ethtool").args(["--features", TO_BACKEND, "tx", "off"])).map(drop)
}

/// One nftables rule. All of it is in the testbed's kernel objects, and ends with them.
pub struct Dnat;

impl Dnat {
    pub fn start(testbed: &Testbed, forwarder_config: &ForwarderConfig) -> Result<Self> {
        remove_bridge(testbed)?;
        forward_in_softirq(testbed, forwarder_config.cpu)?;
        let settings = ["net.ipv4.ip_forward=1", "net.ipv4.ip_early_demux=0", "net.netfilter.nf_conntrack_checksum=0"];
        let rules = format!(
            "add table ip gateway; add chain ip gateway in {{ type nat hook prerouting priority dstnat; }}; \
             add rule ip gateway in udp dport {} dnat to {}",
            forwarder_config.only_port()?,
            BACKEND.v4
        );
        output_of(testbed.gateway.command("nft").arg(rules))?;
        output_of(testbed.gateway.command("sysctl").args(settings))?;
        Ok(Self)
    }
}

impl Forwarder for Dnat {
    fn stop(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
