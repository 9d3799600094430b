//! Reading a gateway's `stats --json`.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::GatewayProcess;
use crate::task::wait_until;

/// A snapshot in which every account has been seen to balance.
#[derive(Clone, Debug)]
pub struct StatsSnapshot(pub Value);

/// One backend, priority and direction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowCounts {
    pub offered: u64,
    pub delivered: u64,
    pub queued: u64,
    pub swept: u64,
    /// For all reasons together.
    pub dropped: u64,
}

fn items(list: &Value) -> &[Value] {
    list.as_array().expect("stats has this list")
}

fn count(value: &Value) -> u64 {
    value.as_u64().expect("stats has this count")
}

impl FlowCounts {
    fn new(flow: &Value) -> Self {
        Self {
            offered: count(&flow["offered"]),
            delivered: count(&flow["delivered"]),
            queued: count(&flow["queued"]),
            swept: count(&flow["swept"]),
            dropped: flow["dropped"].as_object().expect("drops go by reason").values().map(count).sum(),
        }
    }
}

impl StatsSnapshot {
    pub fn new(stats: Value) -> Result<Self> {
        let account = Self(stats);
        for flow in account.flows() {
            let accounted_for = flow.delivered + flow.queued + flow.swept + flow.dropped;
            ensure!(flow.offered == accounted_for, "out of balance: {flow:?}");
        }
        Ok(account)
    }

    pub fn flows(&self) -> impl Iterator<Item = FlowCounts> {
        let priorities = items(&self.0["backends"]).iter().flat_map(|backend| items(&backend["priorities"]));
        priorities.flat_map(|priority| [FlowCounts::new(&priority["receive"]), FlowCounts::new(&priority["transmit"])])
    }

    /// The sum of one term over all flows.
    pub fn sum(&self, term: impl Fn(FlowCounts) -> u64) -> u64 {
        self.flows().map(term).sum()
    }

    /// The JSON of a priority, for a backend by its position.
    pub fn priority(&self, backend: usize, name: &str) -> &Value {
        let mut priorities = items(&self.0["backends"][backend]["priorities"]).iter();
        priorities.find(|priority| priority["name"] == name).expect("stats has this priority")
    }

    /// Of the first backend.
    pub fn receive(&self, priority: &str) -> FlowCounts {
        self.receive_of(0, priority)
    }

    pub fn receive_of(&self, backend: usize, priority: &str) -> FlowCounts {
        FlowCounts::new(&self.priority(backend, priority)["receive"])
    }

    /// Of the first backend.
    pub fn transmit(&self, priority: &str) -> FlowCounts {
        FlowCounts::new(&self.priority(0, priority)["transmit"])
    }

    /// The first backend's received messages that were dropped for a reason.
    pub fn dropped(&self, priority: &str, reason: &str) -> u64 {
        self.priority(0, priority)["receive"]["dropped"][reason].as_u64().unwrap_or(0)
    }

    pub fn passed(&self, reason: &str) -> u64 {
        self.0["passed"][reason].as_u64().unwrap_or(0)
    }

    pub fn policed(&self, reason: &str) -> u64 {
        self.0["policed"][reason].as_u64().unwrap_or(0)
    }

    /// For each backend, its name and then each of its priorities with the requests delivered: `sip urgent=2 call=0`.
    pub fn delivered_by_name(&self) -> Vec<String> {
        let name = |item: &Value| item["name"].as_str().expect("it has a name").to_owned();
        let priority = |priority: &Value| format!(" {}={}", name(priority), priority["receive"]["delivered"]);
        let backend = |it: &Value| name(it) + &items(&it["priorities"]).iter().map(priority).collect::<String>();
        items(&self.0["backends"]).iter().map(backend).collect()
    }

    pub fn kernel_dropped(&self) -> u64 {
        count(&self.0["kernel_dropped"])
    }

    /// Whether no message is in memory, and every frame is idle or in a ring.
    pub fn is_at_rest(&self) -> bool {
        let [frames, idle, in_rings] = ["frames", "idle", "in_rings"].map(|name| count(&self.0["pool"][name]));
        self.sum(|flow| flow.queued) == 0 && frames == idle + in_rings
    }
}

impl GatewayProcess {
    pub fn account(&self) -> Result<StatsSnapshot> {
        StatsSnapshot::new(self.stats()?)
    }

    /// Waits for a snapshot of which `holds` is true. Every snapshot on the way must balance.
    pub fn account_when(&self, holds: impl Fn(&StatsSnapshot) -> bool) -> Result<StatsSnapshot> {
        let mut last = self.account();
        let waited = wait_until("the account to get there", || {
            last = self.account();
            last.as_ref().map_or(true, &holds)
        });
        let last = last.with_context(|| self.process.log())?;
        waited.with_context(|| format!("last account: {}\nlog:\n{}", last.0, self.process.log()))?;
        Ok(last)
    }

    /// Waits until `offered` messages in all are accounted for, those that the kernel dropped included, and the
    /// gateway [is at rest](Account::is_at_rest).
    pub fn account_at_rest(&self, offered: u64) -> Result<StatsSnapshot> {
        self.account_when(|account| {
            account.sum(|flow| flow.offered) + account.kernel_dropped() == offered && account.is_at_rest()
        })
    }
}
