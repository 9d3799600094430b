//! rsyslog on the backend's host, with a disk-assisted queue on an action whose target is away.
//!
//! It may use every core, holds as many messages in memory as floodway's default pool, and syncs nothing.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{Endpoint, Namespace, Process, output_of, wait_until};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::disk::DiskOptions;

/// Low watermarks start the writing early, and leave the rest of the queue for riding out stalls. Nothing listens on
/// the target's port in a private namespace.
const CONFIG: &str = r#"
global(workDirectory="." net.enableDNS="off")
main_queue(queue.type="Direct")
module(load="imudp" batchSize="128" timeRequery="128")
input(type="imudp" address="0.0.0.0" port="514" rcvbufSize="8m")
action(type="omfwd" target="127.0.0.1" port="10514" protocol="tcp"
    action.resumeRetryCount="-1" action.resumeInterval="3600"
    queue.type="FixedArray" queue.size="65536" queue.highWatermark="4096" queue.lowWatermark="256"
    queue.dequeueBatchSize="2048" queue.filename="queue" queue.maxFileSize="256m"
    queue.checkpointInterval="0" queue.syncQueueFiles="off"
    queue.saveOnShutdown="on" queue.timeoutShutdown="1" queue.timeoutActionCompletion="1")
"#;

pub struct Rsyslog {
    process: Process,
    namespace: Namespace,
    folder: TempDir,
}

impl Rsyslog {
    pub fn start(end: &Endpoint, disk: &DiskOptions) -> Result<Self> {
        let namespace = end.namespace.clone();
        let folder = disk.folder()?;
        fs::write(folder.path().join("rsyslog.conf"), CONFIG)?;
        let mut command = namespace.command("rsyslogd");
        command.current_dir(&folder).args(["-n", "-C", "-iNONE", "-f", "rsyslog.conf"]);
        let mut process = Process::spawn(&mut command).context("rsyslog is missing: apt-get install rsyslog")?;
        process.wait_until_ready(|_| unread(&namespace).is_some()).context("rsyslog did not start")?;
        Ok(Self { process, namespace, folder })
    }

    pub fn bytes_on_disk(&self) -> Result<u64> {
        self.queue_files()?.iter().map(|file| Ok(file.metadata()?.len())).sum()
    }

    /// Has it save what is still in memory and stop. Returns the different messages in its files.
    pub fn finish(&mut self) -> Result<u64> {
        wait_until("rsyslog to empty its socket", || unread(&self.namespace) == Some(0))?;
        self.process.signal(Signal::SIGTERM)?;
        ensure!(self.process.wait()?.success(), "rsyslog did not stop cleanly:\n{}", self.process.log());
        let mut messages = HashSet::new();
        for file in self.queue_files()? {
            let mut file = BufReader::new(File::open(file)?);
            let mut line = Vec::new();
            while file.read_until(b'\n', &mut line)? > 0 {
                // rsyslog's own messages have another PRI.
                if line.starts_with(b"+pszRawMsg:") && line.windows(5).any(|part| part == b":<14>") {
                    messages.insert(line.clone());
                }
                line.clear();
            }
        }
        Ok(messages.len() as u64)
    }

    fn queue_files(&self) -> Result<Vec<PathBuf>> {
        let mut files = fs::read_dir(&self.folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        files.retain(|file| file.extension().is_some_and(|number| number.as_encoded_bytes().starts_with(b"0")));
        Ok(files)
    }
}

/// The bytes that wait in the namespace's one listening UDP socket, once there is one.
fn unread(namespace: &Namespace) -> Option<u64> {
    let sockets = output_of(namespace.command("ss").args(["--udp", "--listening", "--numeric", "--no-header"])).ok()?;
    sockets.split_whitespace().nth(1)?.parse().ok()
}
