//! The loop that interleaves a load's classes by weight and sends each message when it is due.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::Load;
use super::batch::{BatchSender, GsoBatch};
use super::class::TrafficClass;
use crate::stamp::{self, SequenceCounters, Stamp};

/// The last stretch before a message is due is spun, because a sleep overshoots.
const SPIN: Duration = Duration::from_micros(150);

struct WeightedClass {
    class: TrafficClass,
    /// An index into the generator's batches.
    batch: usize,
    /// How far the class is behind its weight. The one furthest behind goes next.
    credit: i64,
}

pub struct LoadGenerator {
    pub sender: Box<dyn BatchSender>,
    sequences: SequenceCounters,
    classes: Vec<WeightedClass>,
    total_weight: i64,
    batches: Vec<GsoBatch>,
    /// Messages sent, by class id.
    pub counts: Vec<u64>,
}

impl LoadGenerator {
    pub fn new(load: &Load, sender: Box<dyn BatchSender>, sequences: SequenceCounters) -> Result<Self> {
        let total_weight = load.classes.iter().map(|class| i64::from(class.weight)).sum();
        ensure!(total_weight > 0, "a load needs a class with a weight above zero");
        let mut batches = Vec::<GsoBatch>::new();
        let mut classes = Vec::new();
        for class in &load.classes {
            let batch = batches.iter().position(|batch| batch.accepts(class)).unwrap_or_else(|| {
                batches.push(GsoBatch::new(class));
                batches.len() - 1
            });
            classes.push(WeightedClass { class: class.clone(), batch, credit: 0 });
        }
        Ok(Self { sender, sequences, classes, total_weight, batches, counts: vec![0; 256] })
    }

    pub fn run(&mut self, load: &Load, stop: &AtomicBool) -> Result<Duration> {
        let start = Instant::now();
        let epoch = stamp::now();
        let mut sent = 0;
        loop {
            let elapsed = start.elapsed();
            if sent == load.count || elapsed >= load.duration || stop.load(Ordering::Relaxed) {
                return Ok(elapsed);
            }
            let due = |message: u64| {
                let first_of_burst = message - message % load.burst;
                let at = |rate| Duration::from_nanos(first_of_burst * 1_000_000_000 / rate);
                load.rate.map_or(elapsed, at)
            };
            let last = load.count.min(sent + load.batch as u64);
            while sent < last && due(sent) <= elapsed {
                self.add(epoch + due(sent).as_nanos() as u64)?;
                sent += 1;
            }
            for batch in &mut self.batches {
                batch.flush(&mut *self.sender)?;
            }
            if sent < load.count && due(sent) > elapsed + SPIN {
                std::thread::sleep(due(sent).min(load.duration).saturating_sub(start.elapsed() + SPIN));
            }
        }
    }

    fn add(&mut self, scheduled: u64) -> Result<()> {
        for weighted in &mut self.classes {
            weighted.credit += i64::from(weighted.class.weight);
        }
        let weighted = self.classes.iter_mut().max_by_key(|weighted| weighted.credit).expect("a load has a class");
        weighted.credit -= self.total_weight;
        let class = weighted.class.id;
        let sequence = self.sequences.next(class);
        self.counts[usize::from(class)] += 1;
        let batch = &mut self.batches[weighted.batch];
        batch.push(&weighted.class.prefix, &Stamp { class, sequence, scheduled });
        if batch.is_full() { batch.flush(&mut *self.sender) } else { Ok(()) }
    }
}
