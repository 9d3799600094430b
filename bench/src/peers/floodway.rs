//! floodway itself, as users run it.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use floodway::Config;
use floodway_testbed::{BACKEND, GatewayProcess, TO_BACKEND, TO_TERMINALS, Testbed, output_of};
use nix::sys::signal::Signal;
use tempfile::TempDir;
use toml::{Table, Value};

use super::router::remove_bridge;
use super::{Forwarder, ForwarderConfig};

/// Where the priorities and rules come from. Interfaces, backends, workers, control and the spool's
/// folder there are ignored.
pub enum RuleSource {
    /// A name for `floodway init`.
    Preset(&'static str),
    Config(String),
}

/// Stands in for "unlimited", which a config that sweeps may not have. No veth comes near it.
const OUT_OF_REACH: u64 = 100_000_000;

pub struct Floodway {
    pub gateway: GatewayProcess,
    config: String,
    _spool: Option<TempDir>,
}

impl Floodway {
    pub fn start(testbed: &Testbed, forwarder_config: &ForwarderConfig) -> Result<Self> {
        Self::start_with(testbed, forwarder_config, Table::new())
    }

    /// The keys of `overrides` replace those of the usual config.
    pub fn start_with(testbed: &Testbed, forwarder_config: &ForwarderConfig, overrides: Table) -> Result<Self> {
        let (mut config, spool) = config(&binary()?, forwarder_config)?;
        config.extend(overrides);
        Self::run(testbed, &config, spool)
    }

    /// A preset as it is shipped, but for its terminals and these `keys`, which replace its backend's interface.
    pub fn with_preset(testbed: &Testbed, name: &str, keys: Table) -> Result<Self> {
        let mut config: Table = preset(&binary()?, name)?.parse()?;
        leave_bridge(&mut config, keys);
        config.extend(toml::toml! { terminals = { interface = TO_TERMINALS, from = ["any"] } });
        Self::run(testbed, &config, None)
    }

    fn run(testbed: &Testbed, config: &Table, spool: Option<TempDir>) -> Result<Self> {
        let config = config.to_string();
        Ok(Self { gateway: GatewayProcess::start(binary()?, &testbed.gateway, &config)?, config, _spool: spool })
    }

    /// Forwards by UDP to the backend's address, in place of the bridge. `source` is as in the config.
    pub fn to_server(testbed: &Testbed, forwarder_config: &ForwarderConfig, source: &str) -> Result<Self> {
        remove_bridge(testbed)?;
        let url = format!("udp://{}", BACKEND.v4);
        let rate = format!("{}/s", forwarder_config.pace.unwrap_or(OUT_OF_REACH));
        Self::with_servers(testbed, forwarder_config, toml::toml! { servers = [url] source = source rate = rate })
    }

    /// Its one backend has these `keys`. Returns once that is up, with all threads on the forwarder's core.
    pub fn with_servers(testbed: &Testbed, forwarder_config: &ForwarderConfig, keys: Table) -> Result<Self> {
        let (mut config, spool) = config(&binary()?, forwarder_config)?;
        config["backend"][0].as_table_mut().expect("it is a table").remove("rate");
        leave_bridge(&mut config, keys);
        let floodway = Self::run(testbed, &config, spool)?;
        let [cpu, process] = [forwarder_config.cpu.to_string(), floodway.gateway.process.id().to_string()];
        output_of(Command::new("taskset").args(["--all-tasks", "--cpu-list", "--pid", &cpu, &process]))?;
        floodway.gateway.account_when(|account| account.0["backends"][0]["up"] == true)?;
        Ok(floodway)
    }

    /// Stops it with SIGTERM, and starts it again on the same spool.
    pub fn restart(&mut self, testbed: &Testbed) -> Result<()> {
        let process = &mut self.gateway.process;
        process.signal(Signal::SIGTERM)?;
        ensure!(process.wait()?.success(), "floodway did not stop cleanly:\n{}", process.log());
        self.gateway = GatewayProcess::start(binary()?, &testbed.gateway, &self.config)?;
        Ok(())
    }
}

impl Forwarder for Floodway {
    fn socket(&self) -> Option<PathBuf> {
        Some(self.gateway.socket_path())
    }

    fn stop(mut self: Box<Self>) -> Result<()> {
        self.gateway.process.ensure_running()?;
        // Tells whether floodway or the kernel lost the urgent messages.
        let stats = self.gateway.stats()?;
        let urgent = &stats["backends"][0]["priorities"][0]["receive"]["dropped"];
        let kernel = &stats["kernel_dropped"];
        if *urgent != serde_json::json!({}) || *kernel != 0 {
            eprintln!("floodway dropped these of its first priority: {urgent}; the kernel dropped {kernel} of any");
        }
        Ok(())
    }
}

/// The `floodway` beside this program.
pub(crate) fn binary() -> Result<PathBuf> {
    let binary = std::env::current_exe()?.with_file_name("floodway");
    ensure!(binary.exists(), "{} is missing: run `cargo build --release`", binary.display());
    Ok(binary)
}

fn preset(binary: &Path, name: &str) -> Result<String> {
    output_of(Command::new(binary).args(["init", name]))
}

/// Puts `keys` in place of the only backend's interface.
fn leave_bridge(config: &mut Table, keys: Table) {
    let backend = config["backend"][0].as_table_mut().expect("it is a table");
    backend.remove("interface");
    backend.extend(keys);
}

/// The config, and a fresh folder for its spool if it sweeps.
fn config(
    binary: &Path,
    &ForwarderConfig { cpu, pace, ref ports, ref rules, ref disk, .. }: &ForwarderConfig,
) -> Result<(Table, Option<TempDir>)> {
    let rules = match rules {
        RuleSource::Preset(name) => &preset(binary, name)?,
        RuleSource::Config(text) => text,
    };
    let mut config: Table = rules.parse().context("the config is not valid TOML")?;
    let first = config.get("backend").and_then(|backends| backends.get(0)?.as_table());
    let mut backend = first.cloned().unwrap_or_default();
    backend.retain(|key, _| ["preset", "priority", "rule", "default_priority"].contains(&key));
    let rate = format!("{}/s", pace.unwrap_or(OUT_OF_REACH));
    backend.extend(toml::toml! { name = "backend" interface = TO_BACKEND udp_ports = (ports.clone()) rate = rate });
    let cpu = u32::try_from(cpu)?;
    config.remove("control");
    config.extend(toml::toml! {
        terminals = { interface = TO_TERMINALS, from = ["any"] }
        backend = [backend]
        workers = { cpus = [cpu] }
    });
    let spool = Config::parse(&config.to_string())?.sweeps().then(|| disk.folder()).transpose()?;
    if let Some(spool) = &spool {
        let sweep = config.entry("sweep").or_insert(Table::new().into());
        let sweep = sweep.as_table_mut().context("`sweep` in the config is not a table")?;
        sweep.insert("directory".into(), Value::try_from(spool.path().join("spool"))?);
    } else {
        config.remove("sweep");
        if pace.is_none() {
            config["backend"][0]["rate"] = "unlimited".into();
        }
    }
    Ok((config, spool))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_config_keeps_its_rules_and_loses_its_interfaces() -> Result<()> {
        let theirs = r#"
            terminals = { interface = "eth1" }
            backend = [{ interface = "eth2" }, { local = true }]
            control = { metrics = "127.0.0.1:9464" }
            sweep = { directory = "/var/lib/floodway" }
            priority = [{ name = "first" }, { name = "last" }]
        "#;
        let forwarder_config = ForwarderConfig {
            pace: Some(500),
            ports: vec![5060],
            ..ForwarderConfig::new(3, RuleSource::Config(theirs.into()))
        };
        let expected = toml::toml! {
            terminals = { interface = "to-terminals", from = ["any"] }
            backend = [{ name = "backend", interface = "to-backend", udp_ports = [5060], rate = "500/s" }]
            workers = { cpus = [3] }
            priority = [{ name = "first" }, { name = "last" }]
        };
        assert_eq!(config(Path::new("floodway"), &forwarder_config)?.0, expected);
        Ok(())
    }
}
