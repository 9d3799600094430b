//! dpdk-testpmd, forwarding frames unread between the bridge's ports through DPDK's af_xdp driver.

use anyhow::{Context, Result};
use floodway_testbed::{Process, TO_BACKEND, TO_TERMINALS, Testbed};
use tempfile::TempDir;

use super::Forwarder;

pub struct Testpmd {
    process: Process,
    _runtime_directory: TempDir,
}

impl Testpmd {
    pub fn start(testbed: &Testbed, cpu: usize) -> Result<Self> {
        let runtime_directory = TempDir::new()?;
        let mut command = testbed.gateway.command("stdbuf");
        command
            .env("RUNTIME_DIRECTORY", runtime_directory.path())
            // libxdp's dispatcher would cost a call for each frame, and pin itself in the host's BPF file system.
            .env("LIBXDP_SKIP_DISPATCHER", "1")
            .args(["--output=L", "dpdk-testpmd"])
            // The main lcore only waits for stdin, so it can share the forwarding core.
            .arg(format!("--lcores=(0,1)@{cpu}"))
            .args(["--no-huge", "-m", "512", "--no-pci", "--no-shconf", "--no-telemetry"])
            // veth cannot be busy polled, so trying would only add system calls.
            .arg(format!("--vdev=net_af_xdp0,iface={TO_TERMINALS},busy_budget=0"))
            .arg(format!("--vdev=net_af_xdp1,iface={TO_BACKEND},busy_budget=0"))
            .args(["--", "--forward-mode=io", "--burst=64", "--total-num-mbufs=32768"]);
        let mut process = Process::spawn(&mut command)?;
        process
            .wait_until_ready(|process| process.log().contains("Press enter to exit"))
            .context("dpdk-testpmd did not start: is it installed (apt-get install dpdk-dev)?")?;
        Ok(Self { process, _runtime_directory: runtime_directory })
    }
}

impl Forwarder for Testpmd {
    fn stop(mut self: Box<Self>) -> Result<()> {
        self.process.ensure_running()
    }
}
