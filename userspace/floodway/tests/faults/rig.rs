//! One gateway on a testbed, and the traffic that the tests put through it.

use anyhow::{Result, ensure};
use floodway_testbed::*;
use nix::sys::signal::Signal;
use serde_json::Value;
use std::time::Duration;
use tempfile::TempDir;

pub const URGENT: u8 = 0;
pub const LOGS: u8 = 1;
pub const BULK: u8 = 2;

pub fn class(id: u8, weight: u32) -> TrafficClass {
    TrafficClass { weight, ..TrafficClass::new(id, ["ALARM", "log", "bulk"][usize::from(id)]) }
}

/// So many messages, a tenth of them urgent and the rest bulk.
pub fn mix(count: u64, rate: u64) -> Load {
    Load { count, rate: Some(rate), ..Load::new([class(URGENT, 1), class(BULK, 9)]) }
}

/// What differs between the tests' configs.
#[derive(Clone, Copy)]
pub struct Setup {
    /// Toward the backend, and toward the terminals.
    pub rates: [&'static str; 2],
    pub frames: u32,
    pub ring: u32,
    pub xdp_mode: &'static str,
    pub zero_copy: Option<bool>,
    pub busy_poll: bool,
    /// The workers' CPUs, if floodway is not to choose.
    pub cpus: Option<&'static [usize]>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            rates: ["100000/s", "unlimited"],
            frames: 8192,
            ring: 8192,
            xdp_mode: "auto",
            zero_copy: None,
            busy_poll: true,
            cpus: None,
        }
    }
}

impl Setup {
    pub fn config(self, spool: &TempDir) -> String {
        let Self { rates: [rate, terminals_rate], frames, ring, xdp_mode, zero_copy, busy_poll, cpus } = self;
        let zero_copy = zero_copy.map(|chosen| format!(", zero_copy = {chosen}")).unwrap_or_default();
        let cpus = cpus.map(|cpus| format!(", cpus = {cpus:?}")).unwrap_or_default();
        format!(
            r#"
            terminals = {{ interface = "{TO_TERMINALS}", from = ["any"], rate = "{terminals_rate}", xdp_mode = "{xdp_mode}"{zero_copy} }}
            backend = [{{ name = "collector", udp_ports = [514], interface = "{TO_BACKEND}", rate = "{rate}" }}]
            pool = {{ frames = {frames}, ring = {ring} }}
            workers = {{ busy_poll = {busy_poll}{cpus} }}
            sweep = {{ directory = {:?}, limit = 512, keep = 64 }}
            priority = [{{ name = "urgent" }}, {{ name = "logs", sweep = true }}, {{ name = "bulk" }}]
            rule = [
                {{ name = "alarm", priority = "urgent", match = [{{ offset = 0, text = "ALARM" }}] }},
                {{ name = "log", priority = "logs", match = [{{ contains = "log", within = 3 }}] }},
                {{ name = "vlan", priority = "urgent", match = [{{ vlan = 9 }}] }},
                {{ name = "bulk", priority = "bulk", match = [{{ offset = 0, text = "bulk" }}] }},
            ]"#,
            spool.path()
        )
    }

    pub fn start(self, testbed: Testbed) -> Result<Rig> {
        let spool = TempDir::new()?;
        Ok(Rig { gateway: launch(&testbed, &self.config(&spool))?, testbed, setup: self, spool })
    }
}

pub fn launch(testbed: &Testbed, config: &str) -> Result<GatewayProcess> {
    // Under emulation, the verifier takes seconds for each device.
    GatewayProcess::start_within(
        Duration::from_secs(60),
        env!("CARGO_BIN_EXE_floodway").as_ref(),
        &testbed.gateway,
        config,
    )
}

pub struct Rig {
    pub gateway: GatewayProcess,
    pub testbed: Testbed,
    pub setup: Setup,
    spool: TempDir,
}

/// Runs a command of space-separated words.
pub fn run(namespace: &Namespace, command: &str) -> Result<String> {
    let mut words = command.split(' ');
    output_of(namespace.command(words.next().unwrap_or_default()).args(words))
}

pub fn details(testbed: &Testbed, port: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Value>(&testbed.gateway.ip(&format!("-json -details link show dev {port}"))?)?[0].take())
}

/// All that floodway may change on its ports.
pub fn port_settings(testbed: &Testbed) -> Result<String> {
    let mut settings = String::new();
    for port in [TO_TERMINALS, TO_BACKEND] {
        let details = details(testbed, port)?;
        let sys = format!("/sys/class/net/{port}");
        settings += &format!("{} {} {}\n", details["xdp"], details["promiscuity"], details["mtu"]);
        settings += &run(&testbed.gateway, &format!("cat {sys}/napi_defer_hard_irqs {sys}/gro_flush_timeout"))?;
        settings.extend(
            run(&testbed.gateway, &format!("ethtool -k {port}"))?.lines().filter(|line| line.contains("rx-vlan")),
        );
    }
    Ok(settings)
}

impl Rig {
    pub fn ip(&self, arguments: &str) -> Result<()> {
        self.testbed.gateway.ip(arguments).map(drop)
    }

    /// Ends the gateway by SIGTERM, which it must take well.
    pub fn stop(&mut self) -> Result<()> {
        self.gateway.process.signal(Signal::SIGTERM)?;
        ensure!(self.gateway.process.wait()?.success(), "{}", self.gateway.process.log());
        Ok(())
    }

    pub fn restart(&mut self) -> Result<()> {
        self.gateway = launch(&self.testbed, &self.setup.config(&self.spool))?;
        Ok(())
    }

    /// Waits until a field of a port's statistics has a value. Port 0 faces the terminals.
    pub fn port_when(&self, port: usize, field: &str, value: impl Into<Value>) -> Result<StatsSnapshot> {
        let value = value.into();
        self.gateway.account_when(|account| account.0["interfaces"][port][field] == value)
    }

    /// Waits until both ports have their carrier, and nothing is in memory or on disk.
    pub fn at_rest(&self) -> Result<StatsSnapshot> {
        self.gateway.account_when(|account| {
            let is_up = |port: usize| account.0["interfaces"][port]["carrier"] == true;
            is_up(0) && is_up(1) && account.is_at_rest() && account.sum(|flow| flow.swept) == 0
        })
    }

    /// Takes a port out of the namespace for a while. It comes back with the same index.
    pub fn take_away(&self, port: &str, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
        let away = Namespace::new()?;
        self.ip(&format!("link set {port} netns {}", away.path()))?;
        meanwhile()?;
        away.ip(&format!("link set {port} netns {}", self.testbed.gateway.path()))?;
        self.ip(&format!("link set {port} master {BRIDGE} up"))
    }

    /// Checks that messages of many flows are steered in both directions, and that every one arrives.
    pub fn assert_steers(&self, count: u64) -> Result<()> {
        let before = self.at_rest()?.sum(|flow| flow.delivered);
        let Testbed { terminals, backend, .. } = &self.testbed;
        for (from, to) in [(terminals, backend), (backend, terminals)] {
            let sink = Sink::start(to)?;
            let class = TrafficClass { terminals: 50, ..class(URGENT, 1) };
            Load { count, rate: Some(20_000), batch: 1, ..Load::new([class]) }.run(from)?;
            sink.wait_for(count)?;
            assert_eq!(sink.finish()?.all().faults(), 0);
        }
        assert_eq!(self.at_rest()?.sum(|flow| flow.delivered) - before, 2 * count);
        Ok(())
    }
}

pub fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}
