//! The account, as `floodway stats --json` and `floodway replay --json` print it. `docs/account.md` explains each field.

mod pace;

pub use pace::{Pace, PaceState};

use crate::parse::units::{parse_rate, show_rate};
use floodway_engine::settings::Settings;
use floodway_engine::{Account, Inhibit, PassReason, PerDirection, Rate, Reason, Snapshot, SourceAccount};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

/// How many of the terminals that hold most are named.
const TOP_TERMINALS: usize = 10;

/// Counts by reason. A reason that never applied is left out.
pub type Reasons = BTreeMap<String, u64>;

/// What became of the messages that could not be ranked for one reason.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unranked {
    pub passed: u64,
    pub policed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// Whether the terminals' messages are being taken in.
    pub steering: bool,
    pub backends: Vec<Backend>,
    /// Traffic for a backend that went to the kernel unranked.
    pub passed: Reasons,
    /// Traffic that would have passed, but was beyond its backend's pace.
    pub policed: Reasons,
    /// IP fragments that were duplicates, or had a damaged header.
    pub ignored_fragments: u64,
    /// Lost by the kernel before anyone could classify it.
    pub kernel_dropped: u64,
    pub workers: Vec<WorkerStats>,
    pub interfaces: Vec<Interface>,
    pub pool: Pool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Backend {
    pub name: String,
    pub rate: String,
    /// None unless its rate is `auto`. Servers each have their own.
    pub pace: Option<Pace>,
    pub paused: bool,
    /// While it is down, nothing leaves for it.
    pub up: bool,
    pub down_reason: Option<String>,
    pub down_seconds: Option<f64>,
    /// Its addresses whose messages wait, while those for others may go on.
    pub unreachable: Vec<Unreachable>,
    /// Empty unless it forwards to servers. An older gateway that answers has none.
    #[serde(default)]
    pub servers: Vec<Server>,
    /// Its share of the pool, and how much of that is idle.
    pub frames: u32,
    pub idle: u32,
    pub priorities: Vec<Priority>,
    pub sources: Vec<Source>,
    pub top_terminals: Vec<Terminal>,
    /// How long all that waits for it would take at its rate, if that is in messages.
    pub drain_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Server {
    /// Its URL.
    pub address: String,
    pub up: bool,
    pub down_reason: Option<String>,
    pub down_seconds: Option<f64>,
    pub paused: bool,
    pub rate: String,
    /// None unless that is `auto`.
    pub pace: Option<Pace>,
    /// The messages that have left for it.
    pub sent: u64,
    /// Those that were sent again, to any server, because its connection broke.
    pub resent: u64,
    /// Replies that were damaged, or for no known flow.
    pub discarded_replies: u64,
}

impl Server {
    /// Why a server is down before anything is known of it.
    pub(crate) const UNCHECKED: &str = "it has not been checked yet";
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unreachable {
    pub address: SocketAddr,
    pub reason: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Priority {
    pub name: String,
    pub receive: Flow,
    pub transmit: Flow,
}

/// One priority in one direction: `offered = delivered + queued + swept + dropped`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flow {
    pub offered: u64,
    pub delivered: u64,
    pub queued: u64,
    pub swept: u64,
    pub dropped: Reasons,
    pub inhibited: bool,
    /// Idle frames at which inhibit starts and is released.
    pub inhibit_start: u32,
    pub inhibit_release: u32,
    pub wait: Wait,
    /// The age of the oldest message in the spool.
    pub swept_age_seconds: Option<f64>,
}

/// Time spent waiting in the gateway, since it started.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Wait {
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
    pub max_us: f64,
    pub sum_us: f64,
    /// For each of [`Wait::bounds`], the waits up to it and above the one before. Empty buckets are left out.
    pub buckets: BTreeMap<u64, u64>,
}

/// A group of terminals, in the receive direction.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Source {
    /// None for the terminals that no `[[source]]` names.
    pub name: Option<String>,
    pub weight: u32,
    pub waiting: u64,
    pub served: u64,
    pub refused: u64,
    pub indicator: Option<Indicator>,
}

/// A source's highest waiting priority, and how many messages have it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Indicator {
    pub priority: String,
    pub waiting: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    pub address: IpAddr,
    pub priority: String,
    pub waiting: u32,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WorkerStats {
    pub cpu: usize,
    /// The backends that it has an engine for.
    pub backends: Vec<String>,
    /// Messages from its own queues, from other workers, and sent.
    pub received: u64,
    pub collected: u64,
    pub sent: u64,
    /// Time spent on messages, without spinning and sleeping.
    pub busy_seconds: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
// A gateway that runs on through an upgrade answers the newer command.
#[serde(default)]
pub struct Interface {
    pub name: String,
    /// The bond that it is a member of, and whether that does not use it now.
    pub bond: Option<String>,
    pub standby: bool,
    pub driver: String,
    pub carrier: bool,
    /// The RX queues that have a socket.
    pub queues: u32,
    /// `native` or `generic`; None while floodway is not attached.
    pub xdp_mode: Option<String>,
    pub zero_copy: bool,
    pub busy_polling: bool,
    /// Frames of any kind that the NIC has lost for lack of buffers, since floodway started on this device.
    pub nic_dropped: u64,
    /// The commonest reason, while all of its traffic for the backends passes unranked.
    pub all_passed: Option<String>,
    /// Whether traffic for the backends reaches the kernel here without XDP seeing it.
    pub unseen: bool,
}

/// Where the UMEM's frames are. Each figure is counted on its own; at rest the last three add up to the first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pool {
    pub frames: u32,
    pub idle: u32,
    pub in_rings: u32,
    pub holding_messages: u32,
}

impl Wait {
    /// Where buckets end, in microseconds: nine to a decade, from 10 µs to beyond the longest wait that is recorded.
    pub fn bounds() -> impl Iterator<Item = u64> {
        (0..11).flat_map(|decade| [10, 15, 20, 25, 30, 40, 50, 60, 80].map(|step| step * 10_u64.pow(decade)))
    }

    fn new(Account { waited, .. }: &Account) -> Self {
        let mut sum_us = 0.0;
        let mut buckets = BTreeMap::new();
        let mut bounds = Self::bounds().peekable();
        for step in waited.iter_recorded() {
            let micros = waited.median_equivalent(step.value_iterated_to()) as f64 / 1e3;
            while bounds.next_if(|&bound| (bound as f64) < micros).is_some() {}
            *buckets.entry(*bounds.peek().unwrap_or(&u64::MAX)).or_default() += step.count_at_value();
            sum_us += micros * step.count_at_value() as f64;
        }
        let [p50_us, p99_us, p999_us, max_us] =
            [0.5, 0.99, 0.999, 1.0].map(|at| waited.value_at_quantile(at) as f64 / 1e3);
        Self { p50_us, p99_us, p999_us, max_us, sum_us, buckets }
    }
}

impl Flow {
    pub fn dropped_in_all(&self) -> u64 {
        self.dropped.values().sum()
    }

    fn new(account: &Account, inhibit: Inhibit, now: u64) -> Self {
        Self {
            offered: account.offered,
            delivered: account.delivered,
            queued: account.queued,
            swept: account.swept,
            dropped: reasons(Reason::ALL.map(|reason| (reason.name(), account.dropped[reason as usize]))),
            inhibited: account.inhibited,
            inhibit_start: inhibit.start,
            inhibit_release: inhibit.release,
            wait: Wait::new(account),
            swept_age_seconds: account.oldest_swept.map(|oldest| now.saturating_sub(oldest) as f64 / 1e9),
        }
    }
}

fn reasons(counts: impl IntoIterator<Item = (&'static str, u64)>) -> Reasons {
    counts.into_iter().filter(|&(_, count)| count > 0).map(|(reason, count)| (reason.to_owned(), count)).collect()
}

impl Stats {
    /// Adds up the snapshots of all engines, at `now` nanoseconds since 1970.
    pub fn new(
        settings: &Settings,
        snapshots: &[Snapshot],
        unranked: impl Fn(PassReason) -> Unranked,
        now: u64,
    ) -> Self {
        let backend = |index: usize| {
            let engines: Vec<_> = snapshots.iter().filter(|snapshot| snapshot.backend == index).collect();
            Backend::new(settings, index, &engines, now)
        };
        let passed = reasons(PassReason::ALL.map(|why| (why.name(), unranked(why).passed)));
        let policed = reasons(PassReason::ALL.map(|why| (why.name(), unranked(why).policed)));
        Self { backends: (0..settings.backends.len()).map(backend).collect(), passed, policed, ..Self::default() }
    }
}

/// The requests that wait, in memory and on disk.
fn backlog(priorities: &[Priority]) -> f64 {
    priorities.iter().map(|priority| priority.receive.queued + priority.receive.swept).sum::<u64>() as f64
}

impl Backend {
    /// The age of its oldest message in the spool, in seconds.
    pub fn swept_age(&self) -> Option<f64> {
        self.priorities.iter().filter_map(|priority| priority.receive.swept_age_seconds).reduce(f64::max)
    }

    /// Takes what has been learned of it, which then says how long its backlog takes.
    pub(crate) fn set_pace(&mut self, pace: Option<Pace>) {
        self.pace = pace;
        if let Some(rate) = pace.and_then(|pace| pace.per_second) {
            self.drain_seconds = Some(backlog(&self.priorities) / rate);
        }
    }

    /// Takes its servers, whose rates together then say how long its backlog takes.
    pub(crate) fn set_servers(&mut self, servers: Vec<Server>) {
        if !servers.is_empty() {
            let per_second = |server: &Server| {
                if let Ok(Rate::Messages(rate)) = parse_rate(&server.rate) {
                    Some(rate)
                } else {
                    server.pace?.per_second
                }
            };
            let rate: Option<f64> = servers.iter().filter(|server| server.up && !server.paused).map(per_second).sum();
            self.drain_seconds = rate.filter(|&rate| rate > 0.0).map(|rate| backlog(&self.priorities) / rate);
        }
        self.servers = servers;
    }

    fn new(settings: &Settings, index: usize, engines: &[&Snapshot], now: u64) -> Self {
        let backend = &settings.backends[index];
        let name_of = |priority: usize| backend.priorities[priority].name.clone();
        let priority = |at: usize| {
            let PerDirection { receive, transmit } = PerDirection::from_fn(|direction| {
                let mut account = Account::default();
                engines.iter().for_each(|engine| account.merge(&engine.accounts[at][direction]));
                Flow::new(&account, backend.inhibit[at][direction], now)
            });
            Priority { name: name_of(at), receive, transmit }
        };
        let source = |(at, (name, weight)): (usize, (Option<String>, u32))| {
            let parts = || engines.iter().map(|engine| &engine.sources[at]);
            let sum = |count: fn(&SourceAccount) -> u64| parts().map(count).sum();
            let indicators = || parts().filter_map(|part| part.indicator);
            let indicator = indicators().min().map(|(highest, _)| Indicator {
                priority: name_of(highest),
                waiting: indicators().filter(|&(priority, _)| priority == highest).map(|(_, waiting)| waiting).sum(),
            });
            Source {
                name,
                weight,
                waiting: sum(|part| part.waiting),
                served: sum(|part| part.served),
                refused: sum(|part| part.refused),
                indicator,
            }
        };
        let groups = [(None, 1)]
            .into_iter()
            .chain(settings.sources.iter().map(|source| (Some(source.name.clone()), source.weight)));
        let mut top_terminals: Vec<_> = engines.iter().flat_map(|engine| &engine.top_terminals).collect();
        top_terminals.sort_by_key(|terminal_queue| std::cmp::Reverse(terminal_queue.waiting));
        let top_terminals = top_terminals.into_iter().take(TOP_TERMINALS);
        let priorities: Vec<Priority> = (0..backend.priorities.len()).map(priority).collect();
        let backlog = backlog(&priorities);
        Self {
            name: backend.name.clone(),
            rate: show_rate(backend.rate),
            pace: None,
            paused: engines.iter().any(|engine| engine.paused),
            up: true,
            down_reason: None,
            down_seconds: None,
            unreachable: Vec::new(),
            servers: Vec::new(),
            frames: engines.iter().map(|engine| engine.frames).sum(),
            idle: engines.iter().map(|engine| engine.idle).sum(),
            priorities,
            sources: groups.enumerate().map(source).collect(),
            top_terminals: top_terminals
                .map(|terminal_queue| Terminal {
                    address: terminal_queue.terminal,
                    priority: name_of(terminal_queue.priority),
                    waiting: terminal_queue.waiting,
                })
                .collect(),
            drain_seconds: if let Rate::Messages(rate) = backend.rate { Some(backlog / rate) } else { None },
        }
    }
}
