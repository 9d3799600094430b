//! A worker's loop, on a clock that goes from one event straight to the next.

use super::spool::TemporarySpool;
use crate::capture::Writer;
use floodway::memory::{self, Core};
use floodway::stats::Stats;
use floodway::{Config, Result};
use floodway_engine::{BATCH, Direction, Layout, Memory, Message, Passed, Router, finish_checksum};
use std::sync::Arc;

/// Nanoseconds between ticks, as in a gateway.
const TICK: u64 = 10_000_000;
/// Within this long and two of the monitor's intervals, a queue that nobody reads has been swept whole.
const SETTLING: u64 = 2_000_000_000;

pub(super) struct Simulation<'a> {
    config: &'a Config,
    core: Core,
    spool: TemporarySpool<'a>,
    output: Option<Writer>,
    now: u64,
    next_tick: u64,
    /// When a message last arrived or left.
    last_event: u64,
    /// How long after that ticks can only expire messages, which a single one at the next event does as well.
    settling: u64,
    /// Messages that have arrived since the last chance to send.
    arrived: usize,
    batch: Vec<Message>,
}

impl<'a> Simulation<'a> {
    pub(super) fn new(config: &'a Config, output: Option<Writer>) -> Result<Self> {
        let layout = Layout::single(&config.settings, BATCH as u32);
        // SAFETY: a replay has no other pool.
        #[allow(unsafe_code)]
        let (_, mut cores) = unsafe { memory::cores(&config.settings, &layout, &Arc::new(config.rules.compile())) }?;
        Ok(Self {
            config,
            core: cores.remove(0),
            spool: TemporarySpool::new(config),
            output,
            now: 0,
            next_tick: 0,
            last_event: 0,
            settling: u64::try_from(2 * config.settings.sweep.interval.as_nanos())
                .map_or(u64::MAX, |intervals| intervals.saturating_add(SETTLING)),
            arrived: 0,
            batch: Vec::with_capacity(BATCH),
        })
    }

    pub(super) fn router(&self) -> Arc<Router> {
        self.core.router().clone()
    }

    /// Takes a frame that was steered. Those of one instant are ranked together, a batch at a time.
    pub(super) fn arrive(&mut self, bytes: &[u8], direction: Direction, time: u64) -> Result<()> {
        if time > self.now || self.arrived == BATCH {
            self.run_until(Some(time))?;
        }
        let frame = self.core.frames.take().expect("the layout keeps frames for arrivals");
        self.batch.push(self.core.frames.memory.write(frame, bytes));
        self.core.receive(direction, &mut self.batch, self.now);
        self.arrived = self.arrived + 1;
        self.last_event = self.now;
        Ok(())
    }

    /// Runs until the chains and the spool are empty. Returns the account, and each rule's hits.
    pub(super) fn finish(mut self, passed: impl Fn(Passed) -> u64) -> Result<(Stats, Vec<u64>)> {
        self.run_until(None)?;
        self.output.map(Writer::finish).transpose()?;
        let stats = Stats::new(&self.config.settings, &self.core.snapshots(), passed, self.now);
        Ok((stats, self.core.hits().to_vec()))
    }

    /// Does all that falls due before the next arrival, if there is one.
    fn run_until(&mut self, arrival: Option<u64>) -> Result<()> {
        self.arrived = 0;
        loop {
            self.work()?;
            let Some(time) = self.next_event().into_iter().chain(arrival).min() else { return Ok(()) };
            self.now = time;
            if time >= self.next_tick {
                self.next_tick = time + TICK;
                self.core.tick(time);
            }
            if arrival == Some(time) {
                return Ok(());
            }
        }
    }

    /// When there is next something to do, if any message waits.
    fn next_event(&mut self) -> Option<u64> {
        let mut due = None::<u64>;
        let mut swept = false;
        self.core.each_engine(|engine, _| {
            due = Direction::BOTH.into_iter().filter_map(|direction| engine.due(direction)).chain(due).min();
            swept |= engine.swept_priorities() != 0;
        });
        match due {
            Some(due) if due > self.now && self.now - self.last_event > self.settling => Some(due),
            Some(due) if due > self.now => Some(due.min(self.next_tick)),
            _ => (due.is_some() || swept).then_some(self.next_tick),
        }
    }

    /// Sends and sweeps all that can be at this instant.
    fn work(&mut self) -> Result<()> {
        loop {
            let mut more = false;
            for backend in 0..self.config.settings.backends.len() {
                for direction in Direction::BOTH {
                    more |= self.send(backend, direction)? == BATCH;
                }
                let (engine, frames) = self.core.engine(backend).expect("the only worker has every engine");
                // Mostly nothing waits, and asking each priority would be a good part of a replay's time.
                if engine.due(Direction::Receive).is_some() || engine.swept_priorities() != 0 {
                    more |= engine.sweep(frames);
                }
                more |= self.spool.answer(engine)?;
            }
            if !more {
                return Ok(());
            }
        }
    }

    fn send(&mut self, backend: usize, direction: Direction) -> Result<usize> {
        self.core.dequeue(backend, direction, BATCH, self.now, &mut self.batch);
        let sent = self.batch.len();
        for mut message in self.batch.drain(..) {
            if let Some(output) = &mut self.output {
                let bytes = self.core.frames.memory.message_mut(&mut message);
                finish_checksum(bytes);
                output.write(self.now, bytes)?;
            }
            self.core.complete(message.frame, Ok(()));
            self.last_event = self.now;
        }
        Ok(sent)
    }
}
