//! A server in a namespace, with a folder of its own for its config.

use anyhow::{Context, Result};
use floodway_testbed::{Namespace, Process, output_of};
use tempfile::TempDir;

/// Dropping it stops it.
pub struct Daemon {
    pub process: Process,
    _directory: TempDir,
}

impl Daemon {
    /// Runs `command` among `files`, which are names and contents. Returns once it has bound the UDP `address`.
    pub fn start(namespace: &Namespace, command: &str, files: &[(&str, &str)], address: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        for (name, text) in files {
            std::fs::write(directory.path().join(name), text)?;
        }
        // The end of a PID namespace takes with it the workers that a server has forked.
        let mut unshare = namespace.command("unshare");
        unshare.args(["--pid", "--kill-child"]).args(command.split(' ')).current_dir(&directory);
        let mut process = Process::spawn(&mut unshare)?;
        let sockets = || output_of(namespace.command("ss").args(["-Hlun", "src", address]));
        process
            .wait_until_ready(|_| sockets().is_ok_and(|sockets| !sockets.is_empty()))
            .with_context(|| format!("`{command}` did not start: is it installed (see scripts/test-packages)?"))?;
        Ok(Self { process, _directory: directory })
    }
}
