//! The plain bridge, with HTB on its way out and a u32 filter that puts the urgent key first.

use std::fmt::Write;

use anyhow::Result;
use floodway_testbed::{BACKEND, TO_BACKEND, Testbed, output_of};

use super::softirq::forward_in_softirq;
use super::{Forwarder, ForwarderConfig};

/// 100 Gbit/s, in bytes: HTB has no "unlimited".
const OUT_OF_REACH: u64 = 12_500_000_000;
/// Each class may hold half of what floodway's default pool does.
const QUEUE: u32 = 32_768;
/// From the start of an IPv4 header without options.
const PAYLOAD_OFFSET: usize = 28;

/// All of it is in the testbed's kernel objects, and ends with them.
pub struct Htb;

impl Htb {
    pub fn start(testbed: &Testbed, forwarder_config: &ForwarderConfig) -> Result<Self> {
        forward_in_softirq(testbed, forwarder_config.cpu)?;
        // Where br_netfilter is loaded, it would take every frame through the IP hooks.
        output_of(testbed.gateway.command("sysctl").args(["--ignore", "net.bridge.bridge-nf-call-iptables=0"]))?;
        // The sink never sends, so the bridge would not learn its address, and would flood every frame.
        let entry = format!("fdb add {} dev {TO_BACKEND} master static", BACKEND.sink().mac_text());
        output_of(testbed.gateway.command("bridge").args(entry.split(' ')))?;

        let rate =
            forwarder_config.pace.map_or(OUT_OF_REACH, |pace| pace.saturating_mul(forwarder_config.frame_size as u64));
        // Ten milliseconds' worth, so that a late timer costs no throughput.
        let burst = (rate / 100).max(1600);
        let ceiling = format!("ceil {rate}bps burst {burst} cburst {burst} quantum 60000");
        let mut filter = format!("match ip protocol 17 0xff match ip dport {} 0xffff", forwarder_config.only_port()?);
        for (offset, byte) in (PAYLOAD_OFFSET..).zip(&forwarder_config.key) {
            // tc joins these into words.
            write!(filter, " match u8 {byte:#x} 0xff at {offset}")?;
        }
        let class = |parent, id, rate, prio| {
            format!("class add dev {TO_BACKEND} parent {parent} classid {id} htb rate {rate}bps {ceiling} prio {prio}")
        };
        // A class's own rate is served before any priority, so with a pace bulk has next to none, and borrows.
        let bulk_rate = forwarder_config.pace.map_or(rate, |_| (rate / 100).max(1000).min(rate));
        for command in [
            format!("qdisc add dev {TO_BACKEND} root handle 1: htb default 20"),
            class("1:", "1:1", rate, 0),
            class("1:1", "1:10", rate, 0),
            class("1:1", "1:20", bulk_rate, 1),
            format!("qdisc add dev {TO_BACKEND} parent 1:10 pfifo limit {QUEUE}"),
            format!("qdisc add dev {TO_BACKEND} parent 1:20 pfifo limit {QUEUE}"),
            format!("filter add dev {TO_BACKEND} parent 1: protocol ip u32 {filter} flowid 1:10"),
        ] {
            output_of(testbed.gateway.command("tc").args(command.split(' ')))?;
        }
        Ok(Self)
    }
}

impl Forwarder for Htb {
    fn stop(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
