//! Runs the gateway's worker on a clock that goes from one event straight to the next.

use super::spool::TemporarySpool;
use crate::capture::CaptureWriter;
use floodway::offline::OfflineGateway;
use floodway::stats::{Stats, Unranked};
use floodway::{Config, Result};
use floodway_engine::{BATCH, Direction, MAX_MESSAGE, PassReason, PerDirection, Router};
use std::sync::Arc;

/// A fill ring is restocked a batch at a time, so this always leaves frames for a batch of arrivals.
const RING: u32 = 2 * BATCH as u32;
/// Within this many nanoseconds and two of the monitor's intervals, a queue that nobody reads has been swept whole.
const SETTLING: u64 = 2_000_000_000;

pub(super) struct Simulation<'a> {
    config: &'a Config,
    gateway: OfflineGateway,
    spool: TemporarySpool<'a>,
    output: Option<CaptureWriter>,
    now: u64,
    /// When a message last arrived or left.
    last_event: u64,
    /// How long after that ticks can only expire messages, which a single one at the next event does as well.
    settling: u64,
    /// Frames in the RX rings.
    unread: usize,
}

impl<'a> Simulation<'a> {
    pub(super) fn new(config: &'a Config, output: Option<CaptureWriter>) -> Result<Self> {
        let intervals = u64::try_from(2 * config.settings.sweep.interval.as_nanos()).unwrap_or(u64::MAX);
        // SAFETY: a replay has no other pool.
        #[allow(unsafe_code)]
        let gateway = unsafe { OfflineGateway::new(config, PerDirection { receive: RING, transmit: RING }) }?;
        Ok(Self {
            config,
            gateway,
            spool: TemporarySpool::new(config),
            output,
            now: 0,
            last_event: 0,
            settling: intervals.saturating_add(SETTLING),
            unread: 0,
        })
    }

    pub(super) fn router(&self) -> Arc<Router> {
        self.gateway.worker.pipeline.router().clone()
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    /// Moves the clock on to the time of the next frame.
    pub(super) fn advance(&mut self, time: u64) -> Result<()> {
        if time > self.now { self.run_until(Some(time)) } else { Ok(()) }
    }

    /// Takes a frame that was steered. Those of one instant are ranked together, a batch at a time.
    pub(super) fn arrive(&mut self, bytes: &[u8], direction: Direction) -> Result<()> {
        let buffers = bytes.len().div_ceil(MAX_MESSAGE);
        if self.unread + buffers > BATCH {
            self.run_until(Some(self.now))?;
        }
        assert!(self.gateway.nic(direction).receive(bytes), "the layout keeps frames for arrivals");
        self.unread += buffers;
        self.last_event = self.now;
        Ok(())
    }

    /// Whether XDP would let a message of `len` bytes go to a backend unranked.
    pub(super) fn admit_unranked(&mut self, backend: usize, len: usize) -> Result<bool> {
        if self.unread > 0 {
            self.run_until(Some(self.now))?;
        }
        let (engine, _) = self.gateway.worker.pipeline.engine(backend).expect("the only worker has every engine");
        Ok(engine.admit_unranked(len, self.now))
    }

    /// Runs until the chains and the spool are empty. Returns the account, and each rule's hits.
    pub(super) fn finish(mut self, unranked: impl Fn(PassReason) -> Unranked) -> Result<(Stats, Vec<u64>)> {
        self.run_until(None)?;
        self.gateway.worker.pipeline.close_reassembly(self.now);
        self.output.map(CaptureWriter::finish).transpose()?;
        let pipeline = &mut self.gateway.worker.pipeline;
        let stats = Stats::new(&self.config.settings, &pipeline.snapshots(), unranked, self.now);
        Ok((Stats { ignored_fragments: pipeline.ignored_fragments(), ..stats }, pipeline.hits().to_vec()))
    }

    /// Does all that falls due before the next arrival, if there is one.
    fn run_until(&mut self, arrival: Option<u64>) -> Result<()> {
        self.unread = 0;
        loop {
            self.run_until_idle()?;
            let Some(time) = self.next_event().into_iter().chain(arrival).min() else { return Ok(()) };
            self.now = time;
            if arrival == Some(time) {
                return Ok(());
            }
        }
    }

    /// When there is next something to do, if any message waits.
    fn next_event(&mut self) -> Option<u64> {
        let mut due = None::<u64>;
        let mut has_swept = false;
        self.gateway.worker.pipeline.each_engine(|engine, _| {
            due = Direction::BOTH.into_iter().filter_map(|direction| engine.due(direction)).chain(due).min();
            has_swept |= !engine.swept_priorities().is_empty();
        });
        let next_tick = self.gateway.worker.next_tick();
        match due {
            Some(due) if due > self.now && self.now - self.last_event > self.settling => Some(due),
            Some(due) if due > self.now => Some(due.min(next_tick)),
            _ => (due.is_some() || has_swept).then_some(next_tick),
        }
    }

    /// Receives, sends and sweeps all that can be at this instant.
    fn run_until_idle(&mut self) -> Result<()> {
        let now = self.now;
        loop {
            let progress = self.gateway.worker.poll(now, || now);
            if progress.sent > 0 {
                self.last_event = now;
                self.transmit()?;
            }
            let has_answered = self.answer_spool_requests()?;
            if progress.sent == 0 && !progress.has_more_to_sweep && !has_answered {
                return Ok(());
            }
        }
    }

    /// Empties both NICs' TX rings into the output.
    fn transmit(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        for nic in [&mut self.gateway.backends, &mut self.gateway.terminals] {
            nic.transmit(u32::MAX, |_, frame| {
                if let Some(output) = self.output.as_mut().filter(|_| outcome.is_ok()) {
                    outcome = output.write(self.now, frame);
                }
            });
            nic.complete();
        }
        outcome
    }

    /// Says whether there were any.
    fn answer_spool_requests(&mut self) -> Result<bool> {
        let mut any = false;
        for backend in 0..self.config.settings.backends.len() {
            let (engine, _) = self.gateway.worker.pipeline.engine(backend).expect("the only worker has every engine");
            any |= self.spool.answer(engine)?;
        }
        Ok(any)
    }
}
