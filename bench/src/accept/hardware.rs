//! What `ethtool` says of a NIC. Drivers leave out what they please, so every figure is optional.

use std::collections::BTreeSet;
use std::process::Command;

use floodway_testbed::{Namespace, output_of};
use serde::Serialize;

use super::link::Link;

#[derive(Clone, Serialize)]
pub struct Hardware {
    pub name: String,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    pub bus: Option<String>,
    pub mtu: usize,
    pub rx_queues: Option<usize>,
    pub tx_queues: Option<usize>,
    pub rx_ring: Option<usize>,
    pub tx_ring: Option<usize>,
}

impl Hardware {
    pub fn of(link: &Link) -> Self {
        let ask = |option| output_of(Command::new("ethtool").args([option, link.name.as_str()])).unwrap_or_default();
        let driver = ask("--driver");
        let channels = ask("--show-channels");
        let rings = ask("--show-ring");
        let queues = |kind| [kind, "Combined"].iter().filter_map(|key| current(&channels, key)).reduce(|a, b| a + b);
        Self {
            name: link.name.clone(),
            driver: field(&driver, "driver").map(String::from),
            firmware: field(&driver, "firmware-version").map(String::from),
            bus: field(&driver, "bus-info").map(String::from),
            mtu: link.mtu,
            rx_queues: queues("RX"),
            tx_queues: queues("TX"),
            rx_ring: current(&rings, "RX"),
            tx_ring: current(&rings, "TX"),
        }
    }
}

/// The queues that a NIC spreads flows over right now. None if it shows no RSS table.
pub fn rss_queues(namespace: &Namespace, name: &str) -> Option<BTreeSet<usize>> {
    table_entries(&output_of(namespace.command("ethtool").args(["--show-rxfh", name])).ok()?)
}

fn table_entries(printed: &str) -> Option<BTreeSet<usize>> {
    // The hash key follows, and its bytes have colons between them too.
    let lines = printed.lines().skip(1).take_while(|line| !line.starts_with("RSS"));
    let rows = lines.filter_map(|line| line.split_once(':'));
    let entries = rows.flat_map(|(_, row)| row.split_whitespace());
    Some(entries.flat_map(str::parse).collect()).filter(|queues: &BTreeSet<_>| !queues.is_empty())
}

fn field<'a>(printed: &'a str, key: &str) -> Option<&'a str> {
    let value = printed.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.trim()).filter(|value| !value.is_empty())
}

/// The maximums come first, under the same keys.
fn current(printed: &str, key: &str) -> Option<usize> {
    field(printed.split_once("Current hardware settings")?.1, key)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_s_size_is_the_current_one() {
        let printed = "Ring parameters for eth1:\nPre-set maximums:\nRX:\t\t4096\nTX:\t\t4096\n\
                       Current hardware settings:\nRX Mini:\t0\nRX:\t\t256\nTX:\t\tn/a\n";
        assert_eq!([current(printed, "RX"), current(printed, "TX")], [Some(256), None]);
    }

    #[test]
    fn the_rss_table_is_read_without_its_row_numbers_or_the_key() {
        let heading = "RX flow hash indirection table for eth1 with 8 RX ring(s):\n";
        let key = "RSS hash key:\n12:34\nRSS hash function:\n    toeplitz: on\n";
        let rows = "    0:      0     0     1     1\n    8:      3     3     1     0\n";
        assert_eq!(table_entries(&[heading, rows, key].concat()), Some([0, 1, 3].into()));
        assert_eq!(table_entries(&[heading, "Operation not supported\n", key].concat()), None);
    }
}
