//! dnsdist on the forwarder's core, tuned as its guide says: batched reads, large buffers, and no cache.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use floodway_testbed::{BACKEND, GATEWAY, Process, Testbed};
use tempfile::TempDir;

use super::Forwarder;

pub struct Dnsdist {
    process: Process,
    _directory: TempDir,
}

impl Dnsdist {
    pub fn start(testbed: &Testbed, cpu: usize) -> Result<Self> {
        Self::with_rules(testbed, cpu, BACKEND.v4, "")
    }

    /// Drops what one client sends beyond `limit` queries a second.
    pub fn with_client_limit(testbed: &Testbed, cpu: usize, server: Ipv4Addr, limit: u32) -> Result<Self> {
        Self::with_rules(testbed, cpu, server, &format!("addAction(MaxQPSIPRule({limit}), DropAction())"))
    }

    fn with_rules(testbed: &Testbed, cpu: usize, server: Ipv4Addr, rules: &str) -> Result<Self> {
        // The empty suffix keeps it from asking its makers for security news.
        let config = format!(
            "setSecurityPollSuffix('') setACL({{'0.0.0.0/0'}}) setLocal('{}:53')
            setUDPMultipleMessagesVectorSize(64) setMaxUDPOutstanding(65535) setUDPSocketBufferSizes(4194304, 4194304)
            setRingBuffersSize(64, 1) setServerPolicy(firstAvailable) newServer({{address = '{server}:53'}}):setUp()
            {rules}",
            GATEWAY.v4
        );
        let directory = TempDir::new()?;
        let path = directory.path().join("dnsdist.conf");
        std::fs::write(&path, config)?;
        let mut command = testbed.gateway.command("taskset");
        command.args(["--cpu-list", &cpu.to_string(), "dnsdist", "--supervised", "--disable-syslog", "--config"]);
        let mut process = Process::spawn(command.arg(path))?;
        process
            .wait_until_ready(|process| process.log().contains("comes with ABSOLUTELY NO WARRANTY"))
            .context("dnsdist did not start: is it installed (apt-get install dnsdist)?")?;
        Ok(Self { process, _directory: directory })
    }
}

impl Forwarder for Dnsdist {
    fn stop(mut self: Box<Self>) -> Result<()> {
        self.process.ensure_running()
    }
}
