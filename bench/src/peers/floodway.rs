//! floodway itself, as users run it.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{Gateway, TO_BACKEND, TO_TERMINALS, Testbed, output_of};
use toml::Table;

use super::{Forwarder, Setting};

/// Where the priorities and rules come from. Interfaces, backends, workers and control there are ignored.
pub enum Rules {
    /// A name for `floodway init`.
    Preset(&'static str),
    Config(String),
}

pub(super) fn start(testbed: &Testbed, setting: &Setting) -> Result<Gateway> {
    let binary = std::env::current_exe()?.with_file_name("floodway");
    ensure!(binary.exists(), "{} is missing: run `cargo build --release`", binary.display());
    Gateway::start(&binary, &testbed.gateway, &config(&binary, setting)?)
}

impl Forwarder for Gateway {
    fn stop(mut self: Box<Self>) -> Result<()> {
        self.process.ensure_running()
    }
}

fn config(binary: &Path, &Setting { cpu, pace, port, ref rules }: &Setting) -> Result<String> {
    let rules = match rules {
        Rules::Preset(name) => &output_of(Command::new(binary).args(["init", name]))?,
        Rules::Config(text) => text,
    };
    let mut config: Table = rules.parse().context("the config is not valid TOML")?;
    let rate = pace.map_or("unlimited".into(), |pace| format!("{pace}/s"));
    let cpu = u32::try_from(cpu)?;
    config.remove("control");
    config.extend(toml::toml! {
        terminals = { interface = TO_TERMINALS, from = ["any"] }
        backend = [{ name = "backend", interface = TO_BACKEND, udp_ports = [port], rate = rate }]
        workers = { cpus = [cpu] }
    });
    Ok(config.to_string())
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
            priority = [{ name = "first" }, { name = "last" }]
        "#;
        let setting = Setting { cpu: 3, pace: Some(500), port: 5060, rules: Rules::Config(theirs.into()) };
        let expected = toml::toml! {
            terminals = { interface = "to-terminals", from = ["any"] }
            backend = [{ name = "backend", interface = "to-backend", udp_ports = [5060], rate = "500/s" }]
            workers = { cpus = [3] }
            priority = [{ name = "first" }, { name = "last" }]
        };
        assert_eq!(config(Path::new("floodway"), &setting)?.parse::<Table>()?, expected);
        Ok(())
    }
}
