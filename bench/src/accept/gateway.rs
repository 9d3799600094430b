//! The floodway that is under test, and its config.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{GatewayProcess, Namespace, StatsSnapshot, TO_BACKEND, output_of};
use nix::sys::signal::Signal;
use serde::Serialize;
use toml::Table;

use super::way::{BACKEND_PORT, URGENT_KEY};
use crate::peers::floodway::binary;

/// Messages a second: far below what any NIC carries, yet a full pool drains in about two seconds.
const RATE: u64 = 20_000;
/// Some drivers reset the NIC for each queue that is bound.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// All that differs from floodway's defaults.
#[derive(Clone)]
pub struct Setup {
    binary: PathBuf,
    interface: String,
    cpus: Option<Vec<u32>>,
    zero_copy: Option<bool>,
    pub rate: u64,
    pub ring: Option<u32>,
}

impl Setup {
    pub fn new(interface: &str, workers: Option<NonZeroUsize>, zero_copy: Option<bool>) -> Result<Self> {
        let cpus = workers.map(last_cpus).transpose()?;
        Ok(Self { binary: binary()?, interface: interface.into(), cpus, zero_copy, rate: RATE, ring: None })
    }

    pub fn version(&self) -> Result<String> {
        let printed = output_of(Command::new(&self.binary).arg("--version"))?;
        Ok(printed.trim().trim_start_matches("floodway ").into())
    }

    fn config(&self) -> Table {
        let interface = self.interface.as_str();
        let rate = format!("{}/s", self.rate);
        let mut terminals = toml::toml! {
            interface = interface
            from = ["any"]
        };
        if let Some(zero_copy) = self.zero_copy {
            terminals.insert("zero_copy".into(), zero_copy.into());
        }
        let mut config = toml::toml! {
            terminals = terminals
            backend = [{ name = "receiver", interface = TO_BACKEND, udp_ports = [(u32::from(BACKEND_PORT))], rate = rate }]
            priority = [{ name = "urgent" }, { name = "bulk" }]
            rule = [{ name = "alarm", priority = "urgent", match = [{ offset = 0, text = URGENT_KEY }] }]
        };
        if let Some(cpus) = self.cpus.clone() {
            config.extend(toml::toml! { workers = { cpus = cpus } });
        }
        if let Some(ring) = self.ring {
            config.extend(toml::toml! { pool = { ring = ring } });
        }
        config
    }
}

fn last_cpus(workers: NonZeroUsize) -> Result<Vec<u32>> {
    let usable = core_affinity::get_core_ids().unwrap_or_default();
    let first = usable.len().checked_sub(workers.get());
    let first = first.with_context(|| format!("{workers} workers need a CPU each, and there are {}", usable.len()))?;
    Ok(usable[first..].iter().map(|core| core.id as u32).collect())
}

/// How floodway chose to run on the NIC.
#[derive(Serialize)]
pub struct Mode {
    pub xdp_mode: String,
    pub zero_copy: bool,
    pub busy_polling: bool,
    pub queues: usize,
    pub workers: usize,
}

/// Dropping it stops floodway in order, so that floodway undoes its changes to the NIC.
pub struct Gateway(GatewayProcess);

impl Gateway {
    pub fn start(setup: &Setup, namespace: &Namespace) -> Result<Self> {
        GatewayProcess::start_within(START_TIMEOUT, &setup.binary, namespace, &setup.config().to_string()).map(Self)
    }

    pub fn stats(&self) -> Result<StatsSnapshot> {
        self.0.account().context("cannot read floodway's account")
    }

    pub fn mode(&self) -> Result<Mode> {
        let StatsSnapshot(stats) = self.stats()?;
        let nic = &stats["interfaces"][0];
        Ok(Mode {
            xdp_mode: nic["xdp_mode"].as_str().unwrap_or("no").into(),
            zero_copy: nic["zero_copy"] == true,
            busy_polling: nic["busy_polling"] == true,
            queues: nic["queues"].as_u64().unwrap_or(0) as usize,
            workers: stats["workers"].as_array().map_or(0, Vec::len),
        })
    }

    /// Stops every thread, as a stall would.
    pub fn freeze(&mut self) -> Result<()> {
        self.0.process.signal(Signal::SIGSTOP)
    }

    pub fn thaw(&mut self) -> Result<()> {
        self.0.process.signal(Signal::SIGCONT)
    }

    pub fn stop(&mut self) -> Result<()> {
        self.thaw()?;
        self.0.process.signal(Signal::SIGTERM)?;
        let status = self.0.process.wait()?;
        ensure!(status.success(), "floodway did not stop cleanly ({status})");
        Ok(())
    }

    pub fn answers(&self) -> bool {
        self.0.stats().is_ok()
    }

    /// Waits for it to end by itself, which takes a while if a driver is slow to let go. None if it does not.
    pub fn wait(&mut self) -> Option<ExitStatus> {
        self.0.process.wait().ok()
    }

    pub fn log(&self) -> String {
        self.0.process.log()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        // It may have ended already. If it will not, it is killed next.
        let _ = self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_asked_for_differs_from_the_defaults() {
        let interface = "eth1".into();
        let plain = Setup { binary: PathBuf::new(), interface, cpus: None, zero_copy: None, rate: RATE, ring: None };
        let config = plain.config();
        assert!(config.keys().all(|key| ["terminals", "backend", "priority", "rule"].contains(&key.as_str())));
        assert_eq!(config["terminals"].get("zero_copy"), None);

        let config = Setup { cpus: Some(vec![2, 3]), zero_copy: Some(false), ..plain }.config();
        assert_eq!(config["terminals"]["zero_copy"], false.into());
        assert_eq!(config["workers"]["cpus"], vec![2, 3].into());
    }
}
