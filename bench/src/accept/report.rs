//! The report, as text to paste into a bug or as JSON.

use std::fmt::Display;

use anyhow::Result;
use serde::Serialize;

use super::gateway::Mode;
use super::hardware::Hardware;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    NotRun,
}

#[derive(Serialize)]
pub struct CheckResult {
    pub name: &'static str,
    pub result: Verdict,
    pub figures: String,
}

#[derive(Serialize)]
pub struct Report {
    floodway: String,
    kernel: String,
    gateway: Hardware,
    peer: Hardware,
    /// None if floodway never ran.
    pub mode: Option<Mode>,
    pub checks: Vec<CheckResult>,
    /// floodway's, and empty unless a check failed.
    pub log: String,
}

impl Report {
    pub fn new(floodway: String, gateway: Hardware, peer: Hardware) -> Result<Self> {
        let system = nix::sys::utsname::uname()?;
        let kernel = format!("{} {}", system.release().display(), system.machine().display());
        Ok(Self { floodway, kernel, gateway, peer, mode: None, checks: Vec::new(), log: String::new() })
    }

    pub fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.result == Verdict::Pass)
    }

    pub fn json(&self) -> Result<String> {
        let mut json = serde_json::to_value(self)?;
        json["passed"] = self.passed().into();
        Ok(json.to_string())
    }

    pub fn text(&self) -> String {
        let mut lines = vec![format!("floodway  {}", self.floodway), format!("kernel    {}", self.kernel)];
        lines.extend(hardware_lines("gateway", &self.gateway));
        lines.extend(hardware_lines("peer", &self.peer));
        lines.extend(self.mode.as_ref().map(mode_line));
        lines.push(String::new());
        lines.extend(self.checks.iter().map(check_line));
        lines.push(String::new());
        lines.push(format!("result    {}", if self.passed() { "pass" } else { "FAIL" }));
        if !self.log.is_empty() {
            lines.push(format!("\nfloodway's log:\n{}", self.log.trim_end()));
        }
        lines.join("\n")
    }
}

fn hardware_lines(role: &str, nic: &Hardware) -> [String; 2] {
    let [driver, firmware, bus] = [&nic.driver, &nic.firmware, &nic.bus].map(known);
    let [rx_queues, tx_queues] = [&nic.rx_queues, &nic.tx_queues].map(known);
    let [rx_ring, tx_ring] = [&nic.rx_ring, &nic.tx_ring].map(known);
    [
        format!("{role:10}{}: driver {driver}, firmware {firmware}, bus {bus}", nic.name),
        format!("{:10}MTU {}, queues RX {rx_queues} TX {tx_queues}, rings RX {rx_ring} TX {tx_ring}", "", nic.mtu),
    ]
}

fn known(value: &Option<impl Display>) -> String {
    value.as_ref().map_or("n/a".into(), ToString::to_string)
}

fn mode_line(mode: &Mode) -> String {
    let Mode { xdp_mode, queues, workers, .. } = mode;
    let copy = if mode.zero_copy { "zero-copy" } else { "copy" };
    let polling = if mode.busy_polling { "busy polling" } else { "no busy polling" };
    format!("mode      {xdp_mode} XDP, {copy}, {polling}, queues {queues}, workers {workers}")
}

fn check_line(check: &CheckResult) -> String {
    let verdict = match check.result {
        Verdict::Pass => "pass",
        Verdict::Fail => "FAIL",
        Verdict::NotRun => "not run",
    };
    format!("{:10}{verdict}  {}", check.name, check.figures).trim_end().into()
}
