//! rsyslog as a relay from UDP into TCP, on the forwarder's core, with all that it can be spared switched off.

use anyhow::{Context, Result};
use floodway_testbed::{BACKEND, Process, Testbed, output_of};
use tempfile::TempDir;

use super::Forwarder;

pub struct RsyslogRelay {
    process: Process,
    _directory: TempDir,
}

impl RsyslogRelay {
    pub fn start(testbed: &Testbed, cpu: usize) -> Result<Self> {
        let config = format!(
            r#"global(net.enableDNS="off" parser.escapeControlCharactersOnReceive="off" parser.parseHostnameAndTag="off")
            module(load="imudp" batchSize="128" timeRequery="128")
            template(name="raw" type="string" string="%rawmsg%")
            ruleset(name="relay" queue.type="FixedArray" queue.size="65536" queue.dequeueBatchSize="2048" queue.workerThreads="1") {{
                action(type="omfwd" target="{}" port="514" protocol="tcp" tcp_framing="octet-counted" template="raw")
            }}
            input(type="imudp" address="0.0.0.0" port="514" rcvbufSize="8m" ruleset="relay")"#,
            BACKEND.v4
        );
        let directory = TempDir::new()?;
        let path = directory.path().join("rsyslog.conf");
        std::fs::write(&path, config)?;
        let mut command = testbed.gateway.command("taskset");
        command.args(["--cpu-list", &cpu.to_string(), "rsyslogd", "-n", "-iNONE", "-f"]);
        let mut process = Process::spawn(command.arg(path))?;
        let sockets = || output_of(testbed.gateway.command("ss").arg("-Hlun"));
        process
            .wait_until_ready(|_| sockets().is_ok_and(|sockets| sockets.contains(":514")))
            .context("rsyslog did not start: is it installed (apt-get install rsyslog)?")?;
        Ok(Self { process, _directory: directory })
    }
}

impl Forwarder for RsyslogRelay {
    fn stop(mut self: Box<Self>) -> Result<()> {
        self.process.ensure_running()
    }
}
