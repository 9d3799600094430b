//! The log of a disk's troubles: one line when each begins, and one when it is over.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::folder::Slot;
use crate::panics::lock;

/// One step of a disk thread that takes this long is a stall.
const STALL: Duration = Duration::from_secs(2);
/// A trouble is over after this long without it, so that a disk on the edge does not fill the log.
const CALM: Duration = Duration::from_secs(3);
const IDLE: u64 = u64::MAX;

#[derive(Clone, Copy)]
enum Trouble {
    Full,
    Failing,
    Stalled,
}

#[derive(Default)]
struct Episodes {
    /// When each trouble that is not yet over was last seen.
    seen: [Option<Instant>; 3],
    synced: Option<Instant>,
}

pub struct Health {
    directory: PathBuf,
    start: Instant,
    /// When each disk thread began its present step, in milliseconds from `start`.
    busy: [AtomicU64; 2],
    episodes: Mutex<Episodes>,
}

impl Health {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory, start: Instant::now(), busy: [IDLE, IDLE].map(AtomicU64::new), episodes: Mutex::default() }
    }

    pub fn step(&self, thread: Slot) {
        self.busy[thread as usize].store(self.start.elapsed().as_millis() as u64, Relaxed);
    }

    pub fn rest(&self, thread: Slot) {
        self.busy[thread as usize].store(IDLE, Relaxed);
    }

    /// How long the longest present step has taken.
    pub fn stalled_for(&self) -> Duration {
        let since = self.busy[0].load(Relaxed).min(self.busy[1].load(Relaxed));
        self.start.elapsed().saturating_sub(Duration::from_millis(since))
    }

    fn begins(&self, trouble: Trouble) -> bool {
        lock(&self.episodes).seen[trouble as usize].replace(Instant::now()).is_none()
    }

    pub fn full(&self) {
        if self.begins(Trouble::Full) {
            tracing::warn!("the spool {:?} has reached sweep.max_size; sweeping waits for room", self.directory);
        }
    }

    pub fn failing(&self, error: &io::Error) {
        if self.begins(Trouble::Failing) {
            tracing::error!("cannot write to the spool {:?}: {error}; sweeping waits for the disk", self.directory);
        }
    }

    pub fn synced(&self) {
        lock(&self.episodes).synced = Some(Instant::now());
    }

    /// Notices stalls and recoveries. A stalled thread cannot, so this runs on one that never touches the disk.
    pub fn check(&self) {
        let directory = &self.directory;
        if self.stalled_for() > STALL && self.begins(Trouble::Stalled) {
            tracing::error!("the disk under the spool {directory:?} has stalled; sweeping waits for it");
        }
        for (trouble, news) in [
            (Trouble::Full, "has room again"),
            (Trouble::Failing, "can be written again"),
            (Trouble::Stalled, "is answering again"),
        ] {
            let mut episodes = lock(&self.episodes);
            let proven = matches!(trouble, Trouble::Stalled) || episodes.synced > episodes.seen[trouble as usize];
            let over = episodes.seen[trouble as usize].take_if(|seen| proven && seen.elapsed() > CALM);
            drop(episodes);
            if over.is_some() {
                tracing::info!("the spool {directory:?} {news}");
            }
        }
    }
}
