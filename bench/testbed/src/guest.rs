//! The testbed on the emulated NICs of a guest that `scripts/vm` has booted.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::namespace::Namespace;
use crate::network::{BRIDGE, End, Host, Link, Testbed};
use crate::process::output_of;
use crate::task::wait_until;

/// Two NICs that are joined, named after the gateway's. The far one is always virtio-net.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cable {
    /// Zero-copy, where the kernel has it.
    Virtio,
    OtherVirtio,
    CopyOnlyVirtio,
    /// It has no XDP, and strips VLAN tags.
    E1000,
}

impl Cable {
    /// Moves the gateway's NIC (`function` 0) or the far one (1) into a namespace.
    fn take(self, function: u8, namespace: &Namespace, name: &str, mtu: u32) -> Result<()> {
        let slot = format!("/0000:00:1{}.{function}/", self as u8);
        let mut found = None;
        wait_until("a NIC to come back from the last test's namespace", || {
            let mut interfaces = std::fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
            found =
                interfaces.find(|entry| entry.path().read_link().is_ok_and(|to| to.to_string_lossy().contains(&slot)));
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
    /// With these cables toward the terminals and the backend. A load on Linux 6.1 needs `batch: 1`.
    pub fn on_cables(cables: [Cable; 2], mtu: u32) -> Result<Self> {
        ensure!(
            std::fs::read_to_string("/proc/cmdline")?.split_whitespace().any(|word| word == "floodway.guest"),
            "this takes the machine's NICs, so it runs only under scripts/vm"
        );
        Self::around_bridge(cables, |gateway, port, interface, host: Host, cable| {
            let namespace = Namespace::new()?;
            cable.take(0, gateway, port, mtu)?;
            cable.take(1, &namespace, interface, mtu)?;
            gateway.ip(&format!("link set {port} master {BRIDGE} up"))?;
            // A sink's address is not the NIC's.
            namespace.ip(&format!("link set {interface} promisc on"))?;
            host.settle(&namespace, interface)?;
            let forwards = |state: String| state.contains("state forwarding");
            wait_until("a link", || gateway.ip(&format!("-details link show dev {port}")).is_ok_and(forwards))?;
            Ok(End::new(namespace, interface, host, Link { queues: 1, mtu }))
        })
    }
}
