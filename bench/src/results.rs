//! The results of one load, as reports show them.

use std::time::{Duration, SystemTime};

use floodway_testbed::{ArrivalStats, Latencies, SendReport, SinkReport};
use serde::Serialize;

/// Rates leave out this much of a load's start, or a quarter of a shorter one.
const WARM_UP: Duration = Duration::from_millis(200);

#[derive(Serialize)]
pub struct LoadResult {
    /// None for flat out.
    pub target_per_second: Option<u64>,
    pub offered_per_second: f64,
    /// While the load lasted.
    pub delivered_per_second: f64,
    pub generator_was_the_limit: bool,
    /// Lost by the generator's own interface, and by the sink's own socket. Both count as lost in `classes`.
    pub link_dropped: u64,
    pub sink_dropped: u64,
    pub classes: Vec<ClassResult>,
    #[serde(flatten)]
    pub observations: Observations,
}

/// What became of the messages of one name.
#[derive(Serialize)]
pub struct ClassResult {
    pub name: String,
    pub sent: u64,
    pub delivered: u64,
    pub lost: u64,
    pub out_of_order: u64,
    pub duplicates: u64,
    pub damaged: u64,
    /// None if nothing arrived.
    pub latency_us: Option<Percentiles>,
    #[serde(skip)]
    pub latencies: Latencies,
}

#[derive(Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// What was seen while a load ran and drained.
#[derive(Default, Serialize)]
pub struct Observations {
    /// Of each of the gateway's backends, if its control socket is known.
    pub pools: Vec<IdleFrameHistory>,
    #[serde(skip)]
    pub intervals: Vec<LatencyInterval>,
}

#[derive(Serialize)]
pub struct IdleFrameHistory {
    pub backend: String,
    pub frames: u32,
    pub thresholds: Vec<InhibitLevels>,
    /// Seconds since the load began, and idle frames.
    pub idle: Vec<(f64, u32)>,
}

/// Where a priority's reception stops and resumes.
#[derive(Serialize)]
pub struct InhibitLevels {
    pub priority: String,
    pub start: u32,
    pub release: u32,
}

/// One class's latencies in about a second, compressed as a histogram log has them.
pub struct LatencyInterval {
    pub class: u8,
    pub start: SystemTime,
    pub length: Duration,
    pub compressed: Vec<u8>,
}

impl ClassResult {
    pub fn new(name: &str, sent: u64, delivered: u64, arrivals: &ArrivalStats) -> Self {
        let [p50, p99, p999, max] = [0.5, 0.99, 0.999, 1.0].map(|at| arrivals.latency_at(at).as_secs_f64() * 1e6);
        let &ArrivalStats { out_of_order, duplicates, damaged, .. } = arrivals;
        Self {
            name: name.into(),
            sent,
            delivered,
            lost: sent.saturating_sub(delivered),
            out_of_order,
            duplicates,
            damaged,
            latency_us: (delivered > 0).then_some(Percentiles { p50, p99, p999, max }),
            latencies: arrivals.latency.clone(),
        }
    }

    /// None if none was sent.
    pub fn percent(&self) -> Option<f64> {
        (self.sent > 0).then(|| 100.0 * (self.sent - self.lost) as f64 / self.sent as f64)
    }
}

impl LoadResult {
    pub fn new(
        names: &[String],
        target: Option<u64>,
        sent: &SendReport,
        received: &SinkReport,
        observations: Observations,
    ) -> Self {
        let all = received.all();
        let length = sent.elapsed.max(Duration::from_millis(4));
        let outcome = |(id, name): (u8, &String)| {
            ClassResult::new(name, sent.class(id), received.class(id).received, received.class(id))
        };
        Self {
            target_per_second: target,
            offered_per_second: sent.rate(),
            delivered_per_second: all.rate_between(WARM_UP.min(length / 4), length),
            generator_was_the_limit: sent.was_the_limit(all.received),
            link_dropped: sent.link_dropped,
            sink_dropped: received.overflowed,
            classes: (0..).zip(names).map(outcome).collect(),
            observations,
        }
    }

    pub fn sum(&self, count: impl Fn(&ClassResult) -> u64) -> u64 {
        self.classes.iter().map(count).sum()
    }

    /// What a reader must know before trusting the figures.
    pub fn caveats(&self) -> Vec<String> {
        let offered = self.offered_per_second;
        let link = self.link_dropped;
        let sink = self.sink_dropped;
        let out_of_order = self.sum(|class| class.out_of_order);
        let duplicates = self.sum(|class| class.duplicates);
        let damaged = self.sum(|class| class.damaged);
        let caveats = [
            (self.generator_was_the_limit, format!("The generator was the limit: it sent {offered:.0} a second.")),
            (link > 0, format!("The generator's own interface dropped {link} messages, which count as lost.")),
            (sink > 0, format!("The sink's own socket dropped {sink} messages; raise net.core.rmem_max.")),
            (out_of_order > 0, format!("{out_of_order} messages came out of order within their flow.")),
            (duplicates > 0, format!("{duplicates} messages came more than once.")),
            (damaged > 0, format!("{damaged} messages came with a wrong checksum, and count as lost.")),
        ];
        caveats.into_iter().filter_map(|(applies, caveat)| applies.then_some(caveat)).collect()
    }
}
