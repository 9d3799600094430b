//! A gateway with a real service behind it, on its own host or across a bridge.

use anyhow::{Context, Result, ensure};
use floodway_engine::BATCH;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tempfile::TempDir;

pub const FLOODWAY: &str = env!("CARGO_BIN_EXE_floodway");
/// The class of urgent messages. All others are bulk.
pub const URGENT: u8 = 0;
/// A second address of the gateway's host, as VRRP would give it.
pub const VIRTUAL: Host = Host { v4: Ipv4Addr::new(192, 0, 2, 250), ..GATEWAY };
pub const LARGE_BUFFER: usize = 16 << 20;

pub fn class(id: u8) -> TrafficClass {
    TrafficClass::new(id, if id == URGENT { "ALARM" } else { "quiet" })
}

pub fn load(classes: impl Into<Vec<TrafficClass>>, to: Host, rate: u64, count: u64) -> Load {
    Load { rate: Some(rate), count, to: Some(to), ..Load::new(classes) }
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

pub fn shell(namespace: &Namespace, script: &str) -> Result<String> {
    output_of(namespace.command("sh").args(["-ec", script]))
}

/// `backend` has the backend's keys, and `more` may add tables. Bulk sweeps if there is a `spool`.
pub fn config(backend: &str, spool: Option<&Path>, more: &str) -> String {
    let sweep = spool.map_or(String::new(), |spool| format!("sweep = true\n[sweep]\ndirectory = {spool:?}"));
    let pool = if more.contains("[pool]") { "" } else { "[pool]\nframes = 8192" };
    format!(
        r#"terminals = {{ interface = "{TO_TERMINALS}", from = ["any"] }}
        rule = [
            {{ name = "alarm", priority = "urgent", match = [{{ offset = 0, text = "ALARM" }}] }},
            {{ name = "quiet", priority = "bulk", match = [{{ offset = 0, text = "quiet" }}] }},
        ]
        [[backend]]
        name = "collector"
        udp_ports = [514, 515]
        {backend}
        [[priority]]
        name = "urgent"
        [[priority]]
        name = "bulk"
        {sweep}
        {pool}
        {more}"#
    )
}

pub fn local(rate: &str) -> String {
    format!("local = true\nrate = {rate:?}")
}

pub fn bridged(rate: &str) -> String {
    format!("interface = {TO_BACKEND:?}\nrate = {rate:?}")
}

/// Without a qdisc, a veth drops what is sent while its softirq is held up, before XDP can see it.
pub fn lossless(testbed: Testbed) -> Result<Testbed> {
    for end in [&testbed.terminals, &testbed.backend] {
        shell(&end.namespace, &format!("tc qdisc add dev {} root pfifo limit 1000000", end.interface))?;
    }
    Ok(testbed)
}

pub struct Rig {
    pub gateway: GatewayProcess,
    pub service: UdpService,
    pub testbed: Testbed,
    pub spool: PathBuf,
    config: String,
    _folder: TempDir,
}

impl Rig {
    /// A host with one interface, and a local backend whose bulk sweeps.
    pub fn local(rate: &str) -> Result<Self> {
        Self::start(Testbed::without_bridge()?, |spool| config(&local(rate), Some(spool), ""))
    }

    pub fn bridged(rate: &str) -> Result<Self> {
        Self::start(Testbed::new()?, |spool| config(&bridged(rate), Some(spool), ""))
    }

    /// `config` takes a path for the spool.
    pub fn start(testbed: Testbed, config: impl FnOnce(&Path) -> String) -> Result<Self> {
        let testbed = lossless(testbed)?;
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR"))?;
        let spool = folder.path().join("spool");
        let config = config(&spool);
        let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?;
        Ok(Self { gateway, service: UdpService::default(), testbed, spool, config, _folder: folder })
    }

    /// Where the service runs.
    pub fn host(&self) -> &Namespace {
        if self.config.contains("local = true") { &self.testbed.gateway } else { &self.testbed.backend.namespace }
    }

    pub fn listen(&self, port: u16) -> Result<ListeningSocket> {
        self.service.listen(self.host(), (Ipv6Addr::UNSPECIFIED, port).into(), LARGE_BUFFER, ReadPattern::Prompt)
    }

    pub fn ip(&self, arguments: &str) -> Result<()> {
        self.testbed.gateway.ip(arguments).map(drop)
    }

    /// `action` is `add` or `delete`.
    pub fn virtual_address(&self, action: &str) -> Result<()> {
        self.ip(&format!("address {action} {}/32 dev {TO_TERMINALS}", VIRTUAL.v4))
    }

    pub fn send(&self, id: u8, to: Host, count: u64) -> Result<()> {
        load([class(id)], to, 40_000, count).run(&self.testbed.terminals).map(drop)
    }

    pub fn wait_until_swept(&self, count: u64) -> Result<()> {
        self.gateway.account_when(|account| account.receive("bulk").swept == count).map(drop)
    }

    /// Pauses the gateway, and puts so many messages on its disk.
    pub fn pile_up(&self, id: u8, to: Host, count: u64) -> Result<()> {
        self.gateway.run(&["pause"])?;
        self.send(id, to, count)?;
        self.wait_until_swept(count)
    }

    pub fn resume(&self) -> Result<()> {
        self.gateway.run(&["resume"]).map(drop)
    }

    /// Ends the gateway by SIGTERM, which it must take well.
    pub fn stop(&mut self) -> Result<()> {
        self.gateway.process.signal(Signal::SIGTERM)?;
        ensure!(self.gateway.process.wait()?.success(), "{}", self.gateway.process.log());
        Ok(())
    }

    pub fn restart(&mut self) -> Result<()> {
        self.gateway = GatewayProcess::start(FLOODWAY, &self.testbed.gateway, &self.config)?;
        Ok(())
    }

    pub fn wait_for(&self, id: u8, count: u64) -> Result<()> {
        let state = || format!("{}\n{}", self.gateway.run(&["stats"]).unwrap_or_default(), self.gateway.process.log());
        self.service.wait_for(id, count).with_context(state)
    }

    /// Checks that the service gets every message of a class, once and in order.
    pub fn assert_whole(&self, id: u8, count: u64) -> Result<()> {
        self.assert_arrive(id, count, 0)
    }

    /// The same, where a fault in the middle of a batch may have that batch sent again.
    pub fn assert_whole_after_fault(&self, id: u8, count: u64) -> Result<()> {
        self.assert_arrive(id, count, BATCH as u64)
    }

    fn assert_arrive(&self, id: u8, count: u64, repeats: u64) -> Result<()> {
        self.wait_for(id, count)?;
        let report = self.service.report();
        let arrived = report.class(id);
        assert_eq!((arrived.received, arrived.out_of_order, arrived.damaged), (count, 0, 0));
        assert!(arrived.duplicates <= repeats, "{} came twice", arrived.duplicates);
        Ok(())
    }

    /// Waits until the backend is down for a reason with these words.
    pub fn wait_until_down(&self, words: &str) -> Result<()> {
        let is_down = |account: &StatsSnapshot| {
            let backend = &account.0["backends"][0];
            backend["up"] == false && backend["down_reason"].as_str().is_some_and(|reason| reason.contains(words))
        };
        self.gateway.account_when(is_down).map(drop)
    }

    pub fn wait_for_log(&self, words: &str) -> Result<()> {
        wait_until(words, || self.gateway.process.log().contains(words)).with_context(|| self.gateway.process.log())
    }
}

/// Runs `test` with a small ext4, in a mount namespace that ends with its thread and that thread's children.
pub fn with_disk(test: impl FnOnce(&Path) -> Result<()> + Send) -> Result<()> {
    let folder = TempDir::new()?;
    let mounted = || {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNS)?;
        let script = "mount --make-rprivate /; truncate -s 24M image; mkfs.ext4 -qm0 image; mkdir disk; mount -o loop image disk";
        on_disk(folder.path(), script)?;
        test(&folder.path().join("disk"))
    };
    std::thread::scope(|scope| scope.spawn(mounted).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

pub fn on_disk(disk: &Path, script: &str) -> Result<()> {
    output_of(std::process::Command::new("sh").args(["-ec", script]).current_dir(disk)).map(drop)
}

/// A frozen disk. It thaws when this is dropped, and by itself if the test is killed.
pub struct Frozen<'a>(&'a Path);

impl<'a> Frozen<'a> {
    pub fn new(disk: &'a Path) -> Result<Self> {
        on_disk(disk, "fsfreeze -f .; (sleep 40; fsfreeze -u .) >/dev/null 2>&1 &").map(|()| Self(disk))
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        let _ = on_disk(self.0, "fsfreeze -u .");
    }
}
