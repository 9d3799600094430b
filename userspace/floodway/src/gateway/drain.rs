//! How a gateway that no longer steers gets rid of what it holds, and logs its final account.

use crate::stats::{Flow, Stats};
use crate::worker::{Worker, Workers};
use floodway_engine::Engine;
use floodway_spool::Spool;
use std::time::{Duration, Instant};

/// How long it goes on delivering what does not sweep.
const DELIVERY: Duration = Duration::from_secs(3);
/// The same after a failure, which may have left nobody to deliver to.
const FAILED_DELIVERY: Duration = Duration::from_millis(250);
/// How long it waits for the disk, and how long for one step of the disk's if the backend could have the messages.
const DISK: Duration = Duration::from_secs(15);
const STALL: Duration = Duration::from_secs(4);
/// When it stops delivering what the disk did not take, and how long it waits there for the next message to leave.
const LAST_DELIVERY: Duration = Duration::from_secs(22);
const NO_PROGRESS: Duration = Duration::from_secs(2);
/// How long the disk gets for what is left at the end.
const LAST_SYNC: Duration = Duration::from_secs(2);
/// How long a worker may take to answer. One that hangs must not keep the others from sweeping.
pub(super) const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct ShutdownDrain<'a> {
    pub workers: &'a Workers,
    pub spool: Option<&'a Spool>,
    pub started: Instant,
    pub has_failed: bool,
}

impl ShutdownDrain<'_> {
    /// Returns when every message has been delivered, swept or dropped. Says until when the spool may take to close.
    pub(super) fn run(&self) -> Instant {
        self.on_engines(|engine| engine.close());
        let delivery = if self.has_failed { FAILED_DELIVERY } else { DELIVERY };
        self.wait_for(Worker::has_delivered, |elapsed| elapsed >= delivery);

        // The disk is given up early only if that loses nothing.
        let could_deliver = || self.ask(Worker::could_deliver_unswept).concat();
        let stall = || self.spool.map_or(Duration::ZERO, Spool::stalled_for);
        let is_stalled = || stall() >= DISK || (stall() >= STALL && !could_deliver().contains(&false));
        // What a backend still holds keeps an engine from finishing, so an idle disk is enough.
        let is_written = |engine: &Engine| engine.has_swept() || !(engine.is_writing() || engine.has_more_to_sweep());
        self.wait_for(move |worker| worker.all_engines(is_written), |elapsed| elapsed >= DISK || is_stalled());
        let is_refused = self.ask(|worker| worker.all_engines(|engine| !engine.is_refused())).contains(&false);
        let is_stuck = is_stalled() || self.started.elapsed() >= DISK;
        if is_stuck || (is_refused && could_deliver().contains(&true)) {
            self.deliver_unswept();
        }

        self.ask(Worker::recall);
        let deadline = (self.started.elapsed() + LAST_SYNC).max(if is_stuck { Duration::ZERO } else { DISK });
        let has_swept = |worker: &mut Worker| worker.is_quiet() && worker.all_engines(Engine::has_swept);
        self.wait_for(has_swept, |elapsed| elapsed >= deadline || (is_stuck && stall() >= STALL));
        self.ask(|worker| worker.pipeline.each_engine(|engine, frames| engine.abandon(frames)));
        self.started + deadline
    }

    /// The disk is full or frozen, so the backend gets what it did not take.
    fn deliver_unswept(&self) {
        tracing::warn!("the disk does not take all that waits, so the rest is delivered, ahead of what is on disk");
        self.on_engines(Engine::give_up_on_disk);
        self.spool.inspect(|spool| spool.recall());
        let sent = || self.ask(|worker| worker.counters.sent).iter().sum::<u64>();
        let mut progress = (sent(), Instant::now());
        self.wait_for(Worker::has_delivered, |elapsed| {
            let sent = sent();
            if sent != progress.0 {
                progress = (sent, Instant::now());
            }
            elapsed >= LAST_DELIVERY || progress.1.elapsed() >= NO_PROGRESS
        });
    }

    /// The answers of the workers that give one.
    fn ask<T: Send + 'static>(&self, query: impl FnOnce(&mut Worker) -> T + Clone + Send + 'static) -> Vec<T> {
        self.workers.try_all(ANSWER_TIMEOUT, query).into_iter().flatten().collect()
    }

    fn on_engines(&self, command: fn(&mut Engine)) {
        self.ask(move |worker| worker.pipeline.each_engine(|engine, _| command(engine)));
    }

    /// `is_late` takes the time since the stop began.
    fn wait_for(
        &self,
        done: impl Fn(&mut Worker) -> bool + Clone + Send + 'static,
        mut is_late: impl FnMut(Duration) -> bool,
    ) {
        // Twice in a row, as a message may pass between two workers while they are asked.
        let mut times = 0;
        while times < 2 && !is_late(self.started.elapsed()) {
            std::thread::sleep(Duration::from_millis(2));
            times = if self.ask(done.clone()).contains(&false) { 0 } else { times + 1 };
        }
    }
}

/// Logs what became of every message.
pub(super) fn log_account(stats: &Stats) {
    for backend in &stats.backends {
        let flows = || backend.priorities.iter().flat_map(|priority| [&priority.receive, &priority.transmit]);
        let sum = |count: fn(&Flow) -> u64| flows().map(count).sum::<u64>();
        let left = sum(|flow| flow.queued + flow.dropped.get("shutdown").unwrap_or(&0));
        let dropped = sum(|flow| flow.dropped_in_all() + flow.queued) - left;
        let offered = sum(|flow| flow.offered);
        let delivered = sum(|flow| flow.delivered);
        let swept = sum(|flow| flow.swept);
        tracing::info!(
            "stopped: {:?} was offered {offered}: {delivered} delivered, {swept} in the spool, {dropped} dropped, {left} left undelivered",
            backend.name
        );
    }
    if stats.kernel_dropped > 0 {
        tracing::info!("stopped: the kernel dropped {} before they were ranked", stats.kernel_dropped);
    }
}
