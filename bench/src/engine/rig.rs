//! Times one worker, and checks that it has ranked and counted rightly.

use std::sync::Barrier;
use std::time::Instant;

use anyhow::{Result, ensure};
use floodway::memory::Pipeline;
use floodway::offline::{self, OfflineGateway, SimulatedNic, Worker};
use floodway_engine::{Account, BATCH, MAX_PRIORITIES, PerDirection};

use super::contents::{FrameContents, number_dns_message};
use super::loopback::Loopback;
use super::{FRAMES, Options, REPLY_RING};

/// The rounds before timing starts, in which every batch is checked.
const CHECKED_ROUNDS: usize = 4 * FRAMES / BATCH;

pub(super) struct Rig<'a> {
    worker: Worker,
    /// The terminals' NIC and the backend's. Without them the worker has a [`Loopback`].
    nics: Option<(SimulatedNic, SimulatedNic)>,
    contents: &'a FrameContents<'a>,
    epoch: Instant,
}

impl<'a> Rig<'a> {
    pub(super) fn new(mut pipeline: Pipeline, contents: &'a FrameContents<'a>, options: &Options) -> Result<Self> {
        let epoch = Instant::now();
        if !options.rings {
            let mut frames = contents.write(&mut pipeline, FRAMES);
            if options.replies {
                frames.iter_mut().for_each(|frame| number_dns_message(&mut pipeline, frame));
            }
            let loopback = Loopback::new(frames, contents.lengths.clone(), options.replies);
            return Ok(Self { worker: offline::worker_with_egress(pipeline, loopback), nics: None, contents, epoch });
        }
        // A fill ring may get any frame of the pool.
        contents.write(&mut pipeline, usize::MAX).into_iter().for_each(|frame| pipeline.frames.free(frame));
        let rings = PerDirection { receive: FRAMES as u32, transmit: REPLY_RING };
        let OfflineGateway { worker, terminals, backends, .. } = OfflineGateway::around(pipeline, 1, rings)?;
        Ok(Self { worker, nics: Some((terminals, backends)), contents, epoch })
    }

    /// Messages a second. `is_strict` says that no priority has a `min_share`.
    pub(super) fn time(mut self, options: &Options, is_strict: bool, start: &Barrier) -> Result<f64> {
        self.check_ranking(is_strict)?;
        self.set_paused(true);
        for _ in 0..options.backlog as usize / BATCH {
            self.round(self.now(), |_| {});
        }
        self.set_paused(false);

        start.wait();
        let began = self.now();
        let mut now = began;
        let mut messages = 0;
        while now - began < options.duration.as_nanos() as u64 {
            messages += self.round(now, |_| {}) as u64;
            now = self.now();
        }

        let accounts = self.settled_accounts();
        let delivered: u64 = accounts.iter().map(|account| account.delivered).sum();
        let timed: u64 = accounts.iter().map(|account| account.waited.len()).sum();
        ensure!(delivered == messages + (CHECKED_ROUNDS * BATCH) as u64 && timed == delivered, "the account is wrong");
        let is_whole = |account: &Account| account.offered == account.delivered + account.queued;
        ensure!(accounts.iter().all(is_whole), "messages were lost");
        Ok(messages as f64 * 1e9 / (now - began) as f64)
    }

    #[inline]
    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }

    /// One batch comes in, and one leaves. `on_sent` gets the frames that a NIC sends. Says how many left.
    #[inline(always)]
    fn round(&mut self, now: u64, mut on_sent: impl FnMut(u32)) -> usize {
        if let Some((terminals, _)) = &mut self.nics {
            terminals.receive_in_place(BATCH as u32, |frame| self.contents.lengths[frame as usize].into());
        }
        let epoch = self.epoch;
        let progress = self.worker.poll(now, || epoch.elapsed().as_nanos() as u64);
        if let Some((_, backend)) = &mut self.nics {
            backend.transmit(u32::MAX, |frame, _| on_sent(frame));
            backend.complete();
        }
        progress.sent
    }

    /// The same, and gives the frames that left, in order.
    fn recorded_round(&mut self) -> Vec<u32> {
        if let Some(loopback) = self.worker.egress::<Loopback>(0) {
            loopback.sent = Some(Vec::new());
        }
        let mut sent = Vec::new();
        self.round(self.now(), |frame| sent.push(frame));
        self.worker.egress::<Loopback>(0).and_then(|loopback| loopback.sent.take()).unwrap_or(sent)
    }

    fn check_ranking(&mut self, is_strict: bool) -> Result<()> {
        let mut expected = [0; MAX_PRIORITIES];
        for _ in 0..CHECKED_ROUNDS {
            let priorities: Vec<usize> =
                self.recorded_round().into_iter().map(|frame| self.contents.priority(frame)).collect();
            ensure!(priorities.is_sorted() || !is_strict, "messages did not leave in the order of their priorities");
            priorities.into_iter().for_each(|priority| expected[priority] += 1);
        }
        let delivered = self.settled_accounts().into_iter().map(|account| account.delivered);
        let is_right = delivered.zip(expected).all(|(delivered, expected)| delivered == expected);
        ensure!(is_right, "messages were given the wrong priorities");
        Ok(())
    }

    fn set_paused(&mut self, is_paused: bool) {
        self.worker.pipeline.each_engine(|engine, _| engine.set_paused(is_paused));
    }

    /// By priority, once the last completions have been taken from the ring.
    fn settled_accounts(&mut self) -> Vec<Account> {
        if self.nics.is_some() {
            self.set_paused(true);
            let now = self.now();
            self.worker.poll(now, || now);
            self.set_paused(false);
        }
        let snapshot = self.worker.pipeline.snapshots().remove(0);
        snapshot.accounts.into_iter().map(|accounts| accounts.receive).collect()
    }
}
