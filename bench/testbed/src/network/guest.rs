//! The testbed on the emulated NICs of a guest that `scripts/vm` has booted.

use std::fs::DirEntry;
use std::process::Command;

use anyhow::{Result, ensure};

use super::{BRIDGE, Endpoint, Host, LinkOptions, Namespace, Testbed};
use crate::process::output_of;
use crate::task::wait_until;

/// Two NICs that are joined, named after the gateway's. The far one is virtio-net, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NicPair {
    /// Zero-copy, where the kernel has it.
    Virtio,
    OtherVirtio,
    CopyOnlyVirtio,
    /// It has no XDP, and strips VLAN tags.
    E1000,
    /// Up to 8 queues with RSS, and zero-copy where the kernel has it.
    Igb,
    OtherIgb,
    /// Both are igb.
    IgbToIgb,
}

impl NicPair {
    /// Moves the gateway's NIC (`function` 0) or the far one (1) into a namespace.
    pub fn move_nic(self, function: u8, namespace: &Namespace, name: &str, mtu: u32) -> Result<()> {
        ensure!(
            std::fs::read_to_string("/proc/cmdline")?.split_whitespace().any(|word| word == "floodway.guest"),
            "this takes the machine's NICs, so it runs only under scripts/vm"
        );
        let slot = format!("/0000:00:1{}.{function}/", self as u8);
        let is_in_slot =
            |entry: &DirEntry| entry.path().read_link().is_ok_and(|to| to.to_string_lossy().contains(&slot));
        let mut found = None;
        wait_until("a NIC to come back from the last test's namespace", || {
            let mut interfaces = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
            found = interfaces.find(is_in_slot);
            found.is_some()
        })?;
        let settings = format!("netns {} name {name} mtu {mtu} txqueuelen 10000", namespace.path());
        let found = found.expect("it was waited for");
        // A gateway that an earlier test killed has left them set.
        for setting in ["napi_defer_hard_irqs", "gro_flush_timeout"] {
            std::fs::write(found.path().join(setting), "0")?;
        }
        let interface = found.file_name();
        output_of(Command::new("ip").args(["link", "set", "dev"]).arg(interface).args(settings.split(' '))).map(drop)
    }
}

impl Testbed {
    /// With these pairs toward the terminals and the backend. A load on Linux 6.1 needs `batch: 1`.
    pub fn on_nic_pairs(pairs: [NicPair; 2], mtu: u32) -> Result<Self> {
        Self::around_bridge(pairs, |gateway, port, interface, host: Host, pair| {
            let namespace = Namespace::new()?;
            pair.move_nic(0, gateway, port, mtu)?;
            pair.move_nic(1, &namespace, interface, mtu)?;
            gateway.ip(&format!("link set {port} master {BRIDGE} up"))?;
            // A sink's address is not the NIC's.
            namespace.ip(&format!("link set {interface} promisc on"))?;
            host.configure(&namespace, interface)?;
            let forwards = |state: String| state.contains("state forwarding");
            wait_until("a link", || gateway.ip(&format!("-details link show dev {port}")).is_ok_and(forwards))?;
            Ok(Endpoint::new(namespace, interface, host, LinkOptions { queues: 1, mtu }))
        })
    }
}
