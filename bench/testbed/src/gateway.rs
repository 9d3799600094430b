//! A `floodway run` for the length of a test or benchmark.

mod stats;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::network::Namespace;
use crate::process::{Process, output_of};
use crate::task::TIMEOUT;

pub use stats::{FlowCounts, StatsSnapshot};

const CONFIG: &str = "floodway.toml";
const SOCKET: &str = "control.sock";

pub struct GatewayProcess {
    /// For signals, the log and the exit status.
    pub process: Process,
    binary: PathBuf,
    directory: TempDir,
}

impl GatewayProcess {
    /// Starts `binary` in `namespace` and returns once it answers. `config` must name no control socket: a private
    /// one is added. A failure to start quotes what floodway printed.
    pub fn start(binary: impl AsRef<Path>, namespace: &Namespace, config: &str) -> Result<Self> {
        Self::start_within(TIMEOUT, binary.as_ref(), namespace, config)
    }

    /// Like [`Self::start`], for NICs that may take longer than veths to set their queues up.
    pub fn start_within(timeout: Duration, binary: &Path, namespace: &Namespace, config: &str) -> Result<Self> {
        let binary = binary.to_owned();
        let directory = TempDir::new()?;
        let path = write_config(directory.path(), config)?;
        let mut process = Process::spawn(namespace.command(&binary).arg("run").arg(path))?;
        let listens = || directory.path().join(SOCKET).exists();
        let answers = || output_of(command(&binary, directory.path()).args(["stats", "--json"])).is_ok();
        process.ready_within(timeout, |_| listens() && answers()).context("floodway did not start")?;
        Ok(Self { process, binary, directory })
    }

    pub fn config_path(&self) -> PathBuf {
        self.directory.path().join(CONFIG)
    }

    pub fn socket_path(&self) -> PathBuf {
        self.directory.path().join(SOCKET)
    }

    /// Replaces the config file, for a reload.
    pub fn rewrite_config(&self, config: &str) -> Result<()> {
        write_config(self.directory.path(), config).map(drop)
    }

    /// `floodway`, aimed at this gateway, without arguments yet.
    pub fn command(&self) -> Command {
        command(&self.binary, self.directory.path())
    }

    /// Runs `floodway ARGUMENTS` against this gateway and returns its stdout, or an error with its stderr.
    pub fn run(&self, arguments: &[&str]) -> Result<String> {
        output_of(self.command().args(arguments))
    }

    pub fn stats(&self) -> Result<serde_json::Value> {
        Ok(serde_json::from_str(&self.run(&["stats", "--json"])?)?)
    }
}

fn command(binary: &Path, directory: &Path) -> Command {
    let mut command = Command::new(binary);
    command.env("FLOODWAY_SOCKET", directory.join(SOCKET));
    command
}

fn write_config(directory: &Path, config: &str) -> Result<PathBuf> {
    // A JSON string is also a TOML string.
    let socket = serde_json::to_string(&directory.join(SOCKET))?;
    let path = directory.join(CONFIG);
    let (before, after) = config.split_once("[control]\n").unwrap_or((config, ""));
    std::fs::write(&path, format!("{before}\n[control]\nsocket = {socket}\n{after}"))?;
    Ok(path)
}
