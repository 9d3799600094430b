//! What arrived at a sink, by class: counts, latencies and rates.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;

pub const NANOS_PER_MILLI: u64 = 1_000_000;

/// Nanoseconds from the scheduled send time to arrival.
pub type Latencies = Histogram<u64>;

/// The arrivals of one class, or of several together.
#[derive(Clone, Debug)]
pub struct ArrivalStats {
    /// Intact messages, each counted once.
    pub received: u64,
    pub duplicates: u64,
    /// Messages that came after a later one of their class and flow.
    pub out_of_order: u64,
    /// Messages with a wrong or unfinished UDP checksum, under the class that their stamp names.
    pub damaged: u64,
    /// How many were sent, going by the highest number from each sender. It misses a loss at the very end.
    pub numbered: u64,
    pub latency: Latencies,
    /// Messages received by terminal: the sender of a request, the addressee of a reply.
    pub terminals: BTreeMap<IpAddr, u64>,
    /// The sizes of payload that arrived intact.
    pub sizes: BTreeSet<usize>,
    /// The first and the last arrival, in nanoseconds since the Unix epoch.
    span: Option<(u64, u64)>,
    /// Messages received in each millisecond since the Unix epoch that had any.
    pub(super) timeline: BTreeMap<u64, u64>,
}

impl Default for ArrivalStats {
    fn default() -> Self {
        Self {
            received: 0,
            duplicates: 0,
            out_of_order: 0,
            damaged: 0,
            numbered: 0,
            latency: Histogram::new(3).expect("three digits are a valid precision"),
            terminals: BTreeMap::new(),
            sizes: BTreeSet::new(),
            span: None,
            timeline: BTreeMap::new(),
        }
    }
}

impl ArrivalStats {
    /// The latency that this share of the messages (0.5, 0.99) stayed within; zero if none arrived.
    pub fn latency_at(&self, quantile: f64) -> Duration {
        Duration::from_nanos(self.latency.value_at_quantile(quantile))
    }

    /// Duplicates, messages out of order and damaged ones together.
    pub fn faults(&self) -> u64 {
        self.duplicates + self.out_of_order + self.damaged
    }

    pub fn first(&self) -> Option<SystemTime> {
        self.span.map(|(first, _)| SystemTime::UNIX_EPOCH + Duration::from_nanos(first))
    }

    pub fn last(&self) -> Option<SystemTime> {
        self.span.map(|(_, last)| SystemTime::UNIX_EPOCH + Duration::from_nanos(last))
    }

    /// Messages received in each millisecond, from that of the first arrival to that of the last.
    pub fn per_millisecond(&self) -> Vec<u64> {
        let milliseconds = self.span.iter().flat_map(|(first, last)| first / NANOS_PER_MILLI..=last / NANOS_PER_MILLI);
        milliseconds.map(|millisecond| self.timeline.get(&millisecond).copied().unwrap_or(0)).collect()
    }

    /// Messages a second between two times after the first arrival, which are cut to whole milliseconds.
    pub fn rate_between(&self, start: Duration, end: Duration) -> f64 {
        let length = (end.as_millis() - start.as_millis()) as usize;
        let messages: u64 = self.per_millisecond().iter().skip(start.as_millis() as usize).take(length).sum();
        messages as f64 * 1000.0 / length as f64
    }

    /// The most messages in any run of milliseconds as long as `window`.
    pub fn largest_burst(&self, window: Duration) -> u64 {
        let counts = self.per_millisecond();
        let length = (window.as_millis() as usize).min(counts.len()).max(1);
        counts.windows(length).map(|run| run.iter().sum()).max().unwrap_or(0)
    }

    pub(super) fn extend_span(&mut self, first: u64, last: u64) {
        self.span = Some(self.span.map_or((first, last), |span| (span.0.min(first), span.1.max(last))));
    }

    fn add(&mut self, other: &Self) {
        self.received += other.received;
        self.duplicates += other.duplicates;
        self.out_of_order += other.out_of_order;
        self.damaged += other.damaged;
        self.numbered += other.numbered;
        self.latency += &other.latency;
        for (&terminal, count) in &other.terminals {
            *self.terminals.entry(terminal).or_default() += count;
        }
        self.sizes.extend(&other.sizes);
        for (&millisecond, count) in &other.timeline {
            *self.timeline.entry(millisecond).or_default() += count;
        }
        if let Some((first, last)) = other.span {
            self.extend_span(first, last);
        }
    }
}

/// All that a sink received.
#[derive(Clone, Debug)]
pub struct SinkReport {
    pub(super) classes: BTreeMap<u8, ArrivalStats>,
    /// By id, the classes that the sink found out for itself.
    pub names: Vec<String>,
    /// Messages that were lost because the sink itself fell behind.
    pub overflowed: u64,
}

impl SinkReport {
    pub fn class(&self, id: u8) -> &ArrivalStats {
        static NONE: LazyLock<ArrivalStats> = LazyLock::new(ArrivalStats::default);
        self.classes.get(&id).unwrap_or(&NONE)
    }

    /// Every class together.
    pub fn all(&self) -> ArrivalStats {
        let mut all = ArrivalStats::default();
        for class in self.classes.values() {
            all.add(class);
        }
        all
    }
}
