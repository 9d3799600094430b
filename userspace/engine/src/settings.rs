//! What an engine needs to know of the configuration. Whoever builds it has checked it.

mod inhibit;

pub use inhibit::Inhibit;

use crate::direction::PerDirection;
use ipnet::IpNet;
use std::time::Duration;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The terminals that are served.
    pub from: Vec<IpNet>,
    /// The pace toward terminals, for all backends together.
    pub terminals_rate: Rate,
    pub backends: Vec<Backend>,
    pub sources: Vec<Source>,
    pub tie_break: TieBreak,
    /// Keys the hash of terminal addresses, and seeds random ties.
    pub hash_key: u64,
    pub sweep: SweepPolicy,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub name: String,
    pub ports: Vec<u16>,
    pub to: Vec<IpNet>,
    /// It is on a bridge's other port, where frames leave as they came.
    pub bridged: bool,
    pub rate: Rate,
    /// It cannot fall behind, so every worker that can reach it has an engine for it.
    pub spread: bool,
    /// Its share of the pool.
    pub frames: u32,
    /// Most urgent first.
    pub priorities: Vec<Priority>,
    /// By priority, in frames of its share.
    pub inhibit: Vec<PerDirection<Inhibit>>,
    pub features: EngineFeatures,
}

impl Backend {
    pub fn sweeps(&self) -> bool {
        self.priorities.iter().any(|priority| priority.sweep)
    }
}

/// What only some kinds of backend need. It is fixed when the engines are made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EngineFeatures {
    /// `Engine::losses` gets a copy of what is dropped from a chain, and of a refused transmission.
    pub reports_losses: bool,
    /// No two messages get the same arrival time, so it can name them. If one backend asks, that holds for all.
    pub unique_arrival_times: bool,
    /// The backend's rate is that of each of its servers, so its gate keeps the pace and the engine has none.
    pub is_paced_by_gate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Unlimited,
    /// Messages a second.
    Messages(f64),
    /// Bits a second, counting Ethernet frames without preamble, gap and FCS.
    Bits(f64),
    /// It is learned from the replies.
    Auto(RateRange),
}

/// The floor and the ceiling of a learned rate, in messages a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RateRange {
    pub min: Option<f64>,
    pub max: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Priority {
    pub name: String,
    pub max_age: Option<Duration>,
    /// A fraction of what is sent; 0 is strict priority.
    pub min_share: f64,
    pub sweep: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub name: String,
    pub from: Vec<IpNet>,
    pub weight: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TieBreak {
    #[default]
    Weighted,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SweepPolicy {
    pub interval: Duration,
    pub limit: u32,
    pub keep: u32,
}

impl Default for SweepPolicy {
    fn default() -> Self {
        Self { interval: Duration::from_millis(100), limit: 4096, keep: 256 }
    }
}

/// Every address of both families.
pub fn any_address() -> Vec<IpNet> {
    vec![IpNet::V4(ipnet::Ipv4Net::default()), IpNet::V6(ipnet::Ipv6Net::default())]
}

pub(crate) fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}
