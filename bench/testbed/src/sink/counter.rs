//! Counting messages as they arrive, and noticing duplicates and reordering.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use rustc_hash::FxHashMap;

use super::report::{ArrivalStats, Latencies, NANOS_PER_MILLI, SinkReport};
use crate::stamp::Stamp;

/// Messages that must keep their order.
#[derive(PartialEq, Eq, Hash)]
pub struct FlowKey {
    pub terminal: SocketAddr,
    pub backend_port: u16,
    /// A load sends each size in batches of its own.
    pub size: usize,
}

#[derive(Default)]
struct FlowCounter {
    latest_sequence: u64,
    received: u64,
}

struct RecentLatencies(Latencies);

impl Default for RecentLatencies {
    fn default() -> Self {
        Self(ArrivalStats::default().latency)
    }
}

#[derive(Default)]
struct ClassCounter {
    arrivals: ArrivalStats,
    /// A bit for each sequence number.
    seen: FxHashMap<u64, u64>,
    /// Latencies that are not in `arrivals` yet.
    recent: RecentLatencies,
    flows: FxHashMap<FlowKey, FlowCounter>,
    /// Runs of arrivals within one millisecond: cheaper to extend than the finished timeline.
    runs: Vec<(u64, u64)>,
}

impl ClassCounter {
    fn report(&self) -> ArrivalStats {
        let mut arrivals = self.arrivals.clone();
        arrivals.latency += &self.recent.0;
        let mut highest_by_sender = BTreeMap::<u64, u64>::new();
        for (key, flow) in &self.flows {
            let sender = flow.latest_sequence >> 32;
            let number = flow.latest_sequence & 0xffff_ffff;
            let highest = highest_by_sender.entry(sender).or_default();
            *highest = number.max(*highest);
            *arrivals.terminals.entry(key.terminal.ip()).or_default() += flow.received;
            arrivals.sizes.insert(key.size);
        }
        arrivals.numbered = highest_by_sender.values().map(|highest| highest + 1).sum();
        for &(millisecond, count) in &self.runs {
            *arrivals.timeline.entry(millisecond).or_default() += count;
        }
        arrivals
    }
}

#[derive(Default)]
pub struct ArrivalCounter {
    classes: BTreeMap<u8, ClassCounter>,
    names: Vec<String>,
    /// Messages that were due before this time are stragglers of an earlier load.
    pub since: Option<u64>,
    pub overflowed: u64,
}

impl ArrivalCounter {
    pub fn class_named(&mut self, name: String) -> u8 {
        self.names.iter().position(|known| *known == name).unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        }) as u8
    }

    pub fn record(&mut self, stamp: &Stamp, flow: FlowKey, time: u64) {
        let age = stamp.age(time).as_nanos() as u64;
        if self.since.is_some_and(|since| time - age < since) {
            return;
        }
        let ClassCounter { arrivals, seen, recent, flows, runs } = self.classes.entry(stamp.class).or_default();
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
        arrivals.extend_span(time, time);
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
        let take = |(&id, class): (&u8, &mut ClassCounter)| {
            class.arrivals.latency += &class.recent.0;
            (id, std::mem::take(&mut class.recent).0)
        };
        self.classes.iter_mut().map(take).collect()
    }

    pub fn report(&self) -> SinkReport {
        let classes = self.classes.iter().map(|(&id, class)| (id, class.report())).collect();
        SinkReport { classes, names: self.names.clone(), overflowed: self.overflowed }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn flow(terminal: u8) -> FlowKey {
        FlowKey { terminal: ([192, 0, 2, terminal], 40_000).into(), backend_port: 514, size: 18 }
    }

    #[test]
    fn order_is_judged_within_a_flow_and_duplicates_count_once() {
        let mut counter = ArrivalCounter::default();
        for (sequence, terminal) in [(1, 1), (0, 2), (300, 1), (2, 1), (300, 1)] {
            counter.record(&Stamp { class: 7, sequence, scheduled: 0 }, flow(terminal), 0);
        }
        let all = counter.report().all();
        assert_eq!((all.received, all.out_of_order, all.duplicates), (4, 1, 1));
        assert_eq!(all.terminals.into_values().collect::<Vec<_>>(), [3, 1]);
    }

    #[test]
    fn rates_and_bursts_come_from_all_classes_arrival_times() {
        let mut counter = ArrivalCounter::default();
        for (sequence, millisecond) in (0..).zip([10, 10, 11, 14, 14, 14, 15]) {
            let stamp = Stamp { class: sequence as u8 % 2, sequence, scheduled: 0 };
            counter.record(&stamp, flow(1), millisecond * NANOS_PER_MILLI);
        }
        let all = counter.report().all();
        assert_eq!(all.per_millisecond(), [2, 1, 0, 0, 3, 1]);
        assert_eq!(all.rate_between(Duration::from_millis(1), Duration::from_millis(5)), 1000.0);
        assert_eq!(all.largest_burst(Duration::from_millis(2)), 4);
    }
}
