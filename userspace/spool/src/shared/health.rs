//! Logging a disk's faults: one line when each begins, and one when it is over.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::disk::folder::DiskThread;
use crate::mutex::lock;

/// One step of a disk thread that takes this long is a stall.
const STALL_LIMIT: Duration = Duration::from_secs(2);
/// A fault is over after this long without it, so that a disk on the edge does not fill the log.
const QUIET_PERIOD: Duration = Duration::from_secs(3);
const IDLE: u64 = u64::MAX;

#[derive(Clone, Copy)]
enum DiskFault {
    Full,
    Failing,
    Stalled,
}

#[derive(Default)]
struct FaultTimes {
    /// When each fault that is not yet over was last seen.
    last_seen: [Option<Instant>; 3],
    last_sync: Option<Instant>,
}

impl FaultTimes {
    fn clear_if_over(&mut self, fault: DiskFault) -> bool {
        let last_seen = &mut self.last_seen[fault as usize];
        // A disk that is full or failing looks well while nothing is written, so only a sync proves that it is.
        let has_recovered = matches!(fault, DiskFault::Stalled) || self.last_sync > *last_seen;
        last_seen.take_if(|seen| has_recovered && seen.elapsed() > QUIET_PERIOD).is_some()
    }
}

pub struct DiskHealth {
    directory: PathBuf,
    start: Instant,
    /// When each disk thread began its present step, in milliseconds from `start`.
    busy_since: [AtomicU64; 2],
    times: Mutex<FaultTimes>,
}

impl DiskHealth {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, start: Instant::now(), busy_since: [IDLE, IDLE].map(AtomicU64::new), times: Mutex::default() }
    }

    pub fn begin_step(&self, thread: DiskThread) {
        self.busy_since[thread as usize].store(self.start.elapsed().as_millis() as u64, Relaxed);
    }

    pub fn end_step(&self, thread: DiskThread) {
        self.busy_since[thread as usize].store(IDLE, Relaxed);
    }

    /// How long the longest present step has taken.
    pub fn stalled_for(&self) -> Duration {
        let since = self.busy_since[0].load(Relaxed).min(self.busy_since[1].load(Relaxed));
        self.start.elapsed().saturating_sub(Duration::from_millis(since))
    }

    /// Returns whether the fault is new.
    fn record(&self, fault: DiskFault) -> bool {
        lock(&self.times).last_seen[fault as usize].replace(Instant::now()).is_none()
    }

    pub fn record_full(&self) {
        if self.record(DiskFault::Full) {
            tracing::warn!("the spool {:?} has reached sweep.max_size; sweeping waits for room", self.directory);
        }
    }

    pub fn record_failing(&self, error: &io::Error) {
        if self.record(DiskFault::Failing) {
            tracing::error!("cannot write to the spool {:?}: {error}; sweeping waits for the disk", self.directory);
        }
    }

    pub fn record_synced(&self) {
        lock(&self.times).last_sync = Some(Instant::now());
    }

    /// Notices stalls and recoveries. A stalled thread cannot, so this runs on one that never touches the disk.
    pub fn check(&self) {
        let directory = &self.directory;
        if self.stalled_for() > STALL_LIMIT && self.record(DiskFault::Stalled) {
            tracing::error!("the disk under the spool {directory:?} has stalled; sweeping waits for it");
        }
        for (fault, recovery) in [
            (DiskFault::Full, "has room again"),
            (DiskFault::Failing, "can be written again"),
            (DiskFault::Stalled, "is answering again"),
        ] {
            let is_over = lock(&self.times).clear_if_over(fault);
            if is_over {
                tracing::info!("the spool {directory:?} {recovery}");
            }
        }
    }
}
