//! What arrived, by class.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;
use rustc_hash::FxHashMap;

use crate::stamp::Stamp;

const NANOS_PER_MILLI: u64 = 1_000_000;

/// Nanoseconds from the scheduled send time to arrival.
pub type Latencies = Histogram<u64>;

/// The arrivals of one class, or of several together.
#[derive(Clone, Debug)]
pub struct Arrivals {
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
    /// The first and the last arrival, in nanoseconds since the Unix epoch.
    span: Option<(u64, u64)>,
    /// Messages received in each millisecond since the Unix epoch that had any.
    timeline: BTreeMap<u64, u64>,
}

impl Default for Arrivals {
    fn default() -> Self {
        Self {
            received: 0,
            duplicates: 0,
            out_of_order: 0,
            damaged: 0,
            numbered: 0,
            latency: Histogram::new(3).expect("three digits are a valid precision"),
            terminals: BTreeMap::new(),
            span: None,
            timeline: BTreeMap::new(),
        }
    }
}

impl Arrivals {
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
        let (start, length) = (start.as_millis() as usize, (end.as_millis() - start.as_millis()) as usize);
        self.per_millisecond().iter().skip(start).take(length).sum::<u64>() as f64 * 1000.0 / length as f64
    }

    /// The most messages in any run of milliseconds as long as `window`.
    pub fn largest_burst(&self, window: Duration) -> u64 {
        let counts = self.per_millisecond();
        let length = (window.as_millis() as usize).min(counts.len()).max(1);
        counts.windows(length).map(|run| run.iter().sum()).max().unwrap_or(0)
    }

    fn widen(&mut self, (first, last): (u64, u64)) {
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
        for (&millisecond, count) in &other.timeline {
            *self.timeline.entry(millisecond).or_default() += count;
        }
        if let Some(span) = other.span {
            self.widen(span);
        }
    }
}

/// All that a sink received.
#[derive(Clone, Debug)]
pub struct Received {
    classes: BTreeMap<u8, Arrivals>,
    /// By id, the classes that the sink found out for itself.
    pub names: Vec<String>,
    /// Messages that were lost because the sink itself fell behind.
    pub overflowed: u64,
}

impl Received {
    pub fn class(&self, id: u8) -> &Arrivals {
        static NONE: LazyLock<Arrivals> = LazyLock::new(Arrivals::default);
        self.classes.get(&id).unwrap_or(&NONE)
    }

    /// Every class together.
    pub fn all(&self) -> Arrivals {
        let mut all = Arrivals::default();
        self.classes.values().for_each(|class| all.add(class));
        all
    }
}

/// The terminal's address and port, the backend's port, and the size, as a load sends each size in batches of its own.
pub type Flow = (SocketAddr, u16, usize);

#[derive(Default)]
struct FlowTally {
    latest_sequence: u64,
    received: u64,
}

struct Recent(Latencies);

impl Default for Recent {
    fn default() -> Self {
        Self(Arrivals::default().latency)
    }
}

#[derive(Default)]
struct ClassTally {
    arrivals: Arrivals,
    /// A bit for each sequence number.
    seen: FxHashMap<u64, u64>,
    /// Latencies that are not in `arrivals` yet.
    recent: Recent,
    flows: FxHashMap<Flow, FlowTally>,
    /// Runs of arrivals within one millisecond: cheaper to extend than the finished timeline.
    runs: Vec<(u64, u64)>,
}

#[derive(Default)]
pub struct Tally {
    classes: BTreeMap<u8, ClassTally>,
    names: Vec<String>,
    /// Messages that were due before this time are stragglers of an earlier load.
    pub since: Option<u64>,
    pub overflowed: u64,
}

impl Tally {
    pub fn class_named(&mut self, name: String) -> u8 {
        self.names.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        }) as u8
    }

    pub fn record(&mut self, stamp: &Stamp, flow: Flow, time: u64) {
        let age = stamp.age(time).as_nanos() as u64;
        if self.since.is_some_and(|since| time - age < since) {
            return;
        }
        let ClassTally { arrivals, seen, recent, flows, runs } = self.classes.entry(stamp.class).or_default();
        let word = seen.entry(stamp.sequence / 64).or_default();
        let bit = 1 << (stamp.sequence % 64);
        if *word & bit != 0 {
            arrivals.duplicates += 1;
            return;
        }
        *word |= bit;

        let flow = flows.entry(flow).or_default();
        arrivals.out_of_order += u64::from(stamp.sequence < flow.latest_sequence);
        flow.latest_sequence = flow.latest_sequence.max(stamp.sequence);
        flow.received += 1;

        arrivals.received += 1;
        recent.0 += age;
        arrivals.widen((time, time));
        match runs.last_mut() {
            Some((millisecond, count)) if *millisecond == time / NANOS_PER_MILLI => *count += 1,
            _ => runs.push((time / NANOS_PER_MILLI, 1)),
        }
    }

    pub fn record_damaged(&mut self, class: u8) {
        self.classes.entry(class).or_default().arrivals.damaged += 1;
    }

    pub fn received(&self, class: u8) -> u64 {
        self.classes.get(&class).map_or(0, |class| class.arrivals.received)
    }

    pub fn total(&self) -> u64 {
        self.classes.values().map(|class| class.arrivals.received).sum()
    }

    /// Each class's latencies since the last call.
    pub fn take_recent(&mut self) -> Vec<(u8, Latencies)> {
        let take = |(&id, class): (&u8, &mut ClassTally)| {
            class.arrivals.latency += &class.recent.0;
            (id, std::mem::take(&mut class.recent).0)
        };
        self.classes.iter_mut().map(take).collect()
    }

    pub fn report(&self) -> Received {
        let report = |class: &ClassTally| {
            let mut arrivals = class.arrivals.clone();
            arrivals.latency += &class.recent.0;
            let mut highest = BTreeMap::<u64, u64>::new();
            for ((terminal, ..), flow) in &class.flows {
                let highest = highest.entry(flow.latest_sequence >> 32).or_default();
                *highest = (flow.latest_sequence & 0xffff_ffff).max(*highest);
                *arrivals.terminals.entry(terminal.ip()).or_default() += flow.received;
            }
            arrivals.numbered = highest.values().map(|highest| highest + 1).sum();
            for &(millisecond, count) in &class.runs {
                *arrivals.timeline.entry(millisecond).or_default() += count;
            }
            arrivals
        };
        let classes = self.classes.iter().map(|(&id, class)| (id, report(class))).collect();
        Received { classes, names: self.names.clone(), overflowed: self.overflowed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(terminal: u8) -> Flow {
        (([192, 0, 2, terminal], 40_000).into(), 514, 18)
    }

    #[test]
    fn order_is_judged_within_a_flow_and_duplicates_count_once() {
        let mut tally = Tally::default();
        for (sequence, terminal) in [(1, 1), (0, 2), (300, 1), (2, 1), (300, 1)] {
            tally.record(&Stamp { class: 7, sequence, scheduled: 0 }, flow(terminal), 0);
        }
        let all = tally.report().all();
        assert_eq!((all.received, all.out_of_order, all.duplicates), (4, 1, 1));
        assert_eq!(all.terminals.into_values().collect::<Vec<_>>(), [3, 1]);
    }

    #[test]
    fn rates_and_bursts_come_from_all_classes_arrival_times() {
        let mut tally = Tally::default();
        for (sequence, millisecond) in (0..).zip([10, 10, 11, 14, 14, 14, 15]) {
            let stamp = Stamp { class: sequence as u8 % 2, sequence, scheduled: 0 };
            tally.record(&stamp, flow(1), millisecond * NANOS_PER_MILLI);
        }
        let all = tally.report().all();
        assert_eq!(all.per_millisecond(), [2, 1, 0, 0, 3, 1]);
        assert_eq!(all.rate_between(Duration::from_millis(1), Duration::from_millis(5)), 1000.0);
        assert_eq!(all.largest_burst(Duration::from_millis(2)), 4);
    }
}
