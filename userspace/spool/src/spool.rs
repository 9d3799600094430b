//! Opening and closing a spool, and the way to its threads.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use floodway_engine::batch::{Batch, Report, Request, Summary};

use crate::catalog::Catalog;
use crate::folder::{self, Folder, Slot};
use crate::health::Health;
use crate::hold::{Hold, Lock};
use crate::inventory::Inventory;
use crate::ledger::Ledger;
use crate::panics::{Panics, lock};
use crate::survey::Survey;
use crate::threads::{self, Threads};
use crate::writer::Tail;
use crate::{Damage, Error, Listing};

/// The least `max_size`: room for a few full batches.
pub const MIN_SIZE: u64 = 1 << 20;
/// How long dropping a spool waits for the disk.
const DROP_PATIENCE: Duration = Duration::from_secs(5);
/// How long a close waits for the other threads after a panic.
const PANIC_PATIENCE: Duration = Duration::from_secs(1);
/// How often a close looks for a panic.
const PANIC_CHECK: Duration = Duration::from_millis(50);

/// A configured queue. Requests and reports know it by its position among those given to [`Spool::open`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Queue {
    pub backend: String,
    pub priority: String,
    /// 0 is the most urgent.
    pub rank: usize,
}

/// What a configured queue had on disk at the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// In order of id. Only the first can have messages taken.
    pub batches: Vec<Summary>,
    pub next_id: u64,
    /// Undelivered messages that damage has cost since the last run. Damage within a batch shows when it is read.
    pub lost: u64,
}

/// What was on disk at the start. None of it has been logged.
#[derive(Default)]
pub struct Found {
    /// One for each configured queue.
    pub backlogs: Vec<Backlog>,
    pub damage: Vec<Damage>,
    /// Queues that hold segments and are not configured. They stay as they are, and count toward `max_size`.
    pub unconfigured: Vec<Listing>,
}

pub(crate) struct Inboxes {
    pub writer: ArrayQueue<(usize, Batch)>,
    pub reader: ArrayQueue<(usize, Request)>,
    pub closed: AtomicBool,
    pub panics: Panics,
}

/// What the spool's threads have in common.
pub(crate) struct Shared {
    pub queues: Vec<(Folder, Mutex<Catalog>)>,
    pub inboxes: Arc<Inboxes>,
    pub hold: Hold,
    pub max_size: u64,
    pub ledger: Ledger,
    pub reader_done: AtomicBool,
    pub health: Health,
    pub report: Box<dyn Fn(usize, Report) + Send + Sync>,
}

impl Shared {
    /// Writes a queue's cursor as it is now, without a sync. A failure is only logged.
    pub fn save_cursor(&self, queue: usize, slot: Slot) {
        let (folder, catalog) = &self.queues[queue];
        let cursor = lock(catalog).snapshot();
        let save = |held| if held { folder.save(slot, cursor).map(drop) } else { Ok(()) };
        match self.hold.is_held().and_then(save) {
            // Without a folder nothing is on disk. The writer saves the cursor when it makes one.
            Err(error) if !folder::is_gone(&error) => self.health.failing(&error),
            _ => {}
        }
    }

    /// Whether it is the writer's turn to end. A reader that has panicked is done before the close.
    pub fn is_closing(&self) -> bool {
        self.inboxes.closed.load(Acquire) && self.reader_done.load(Acquire)
    }
}

/// A worker's way to the spool.
#[derive(Clone)]
pub struct Handle {
    inboxes: Arc<Inboxes>,
    queues: usize,
    writer: Thread,
    reader: Thread,
}

impl Handle {
    /// Never blocks, locks or allocates. Gives the request back if the spool is closed or too many are waiting: there
    /// is room for 256 buffers a queue, up to 16,384 in all, and 16 advances a queue.
    pub fn submit(&self, queue: usize, request: Request) -> Result<(), Request> {
        assert!(queue < self.queues, "the spool has no queue {queue}");
        if self.inboxes.closed.load(Acquire) {
            return Err(request);
        }
        let (pushed, thread) = match request {
            Request::Write(batch) => {
                (self.inboxes.writer.push((queue, batch)).map_err(|(_, batch)| Request::Write(batch)), &self.writer)
            }
            other => (self.inboxes.reader.push((queue, other)).map_err(|(_, request)| request), &self.reader),
        };
        thread.unpark();
        pushed
    }

    /// Whether one of the spool's threads has panicked, after which requests may go unanswered. One atomic load.
    pub fn has_panicked(&self) -> bool {
        self.inboxes.panics.any()
    }
}

/// An open spool: the hold on its folder, and its threads.
pub struct Spool {
    directory: PathBuf,
    shared: Arc<Shared>,
    handle: Handle,
    finished: Receiver<io::Result<()>>,
}

impl Spool {
    /// Takes the folder, finds what it holds and starts the threads, which call `report` with a queue's position.
    /// They inherit the caller's CPU affinity and signal mask.
    ///
    /// A folder that cannot be written or made is no error: that is logged, and writes are refused until it can be.
    pub fn open(
        directory: &Path,
        max_size: u64,
        queues: &[Queue],
        report: impl Fn(usize, Report) + Send + Sync + 'static,
    ) -> Result<(Self, Found), Error> {
        if max_size < MIN_SIZE {
            return Err(Error::TooSmall(max_size));
        }
        let folders: Vec<_> = queues.iter().map(|it| Folder::new(directory, &it.backend, &it.priority)).collect();
        let mut configured = HashSet::new();
        if let Some(twice) = folders.iter().find(|&folder| !configured.insert(folder)) {
            return Err(Error::Duplicate(twice.0.clone()));
        }
        let health = Health::new(directory.into());
        let taken = Lock::take_if_possible(directory)?.inspect_err(|cause| health.failing(cause)).ok();

        // Everything is read before anything is written, so a spool that is refused stays as it was.
        let present = if taken.is_some() { Folder::all(directory)? } else { Vec::new() };
        let Inventory { mut surveys, unconfigured, room } = Inventory::among(&present, max_size, &folders)?;
        let mut found = Found { unconfigured, ..Found::default() };
        let catalogs = surveys.iter_mut().map(|survey| recover(survey, &mut found));
        let mut catalogs = catalogs.collect::<Result<Vec<_>, _>>()?;

        let prepare = || folder::prepare(directory).map_err(|error| health.failing(&error.into_cause())).is_ok();
        let prepared = taken.is_some() && prepare();
        for ((survey, catalog), backlog) in surveys.iter().zip(&mut catalogs).zip(&found.backlogs) {
            // A cursor that fails is tried again until the close, which only a loss is worth on a read-only disk.
            if present.contains(&survey.folder) && (prepared || backlog.lost > 0) {
                settle(directory, survey, catalog).unwrap_or_else(|error| health.failing(&error));
            }
        }
        let tails = queues.iter().zip(&surveys).map(|(queue, survey)| Tail::new(queue.rank, survey)).collect();
        let capacity = (256 * queues.len()).clamp(1024, 16_384) + 16 * queues.len();
        let writer = ArrayQueue::new(capacity);
        let reader = ArrayQueue::new(capacity);
        let shared = Shared {
            queues: surveys.into_iter().map(|it| it.folder).zip(catalogs.into_iter().map(Mutex::new)).collect(),
            inboxes: Arc::new(Inboxes { writer, reader, closed: AtomicBool::new(false), panics: Panics::default() }),
            hold: Hold::new(directory, taken),
            max_size,
            ledger: Ledger::default(),
            reader_done: AtomicBool::new(false),
            health,
            report: Box::new(report),
        };
        let shared = Arc::new(shared);
        let Threads { writer, reader, finished } = threads::start(&shared, tails, room, prepared);
        let handle = Handle { inboxes: Arc::clone(&shared.inboxes), queues: queues.len(), writer, reader };
        Ok((Self { directory: directory.into(), shared, handle, finished }, found))
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// How long the longest present step of a disk thread has taken: zero when idle, `Duration::MAX` after a panic.
    pub fn stalled_for(&self) -> Duration {
        if self.handle.has_panicked() { Duration::MAX } else { self.shared.health.stalled_for() }
    }

    /// Refuses every unanswered write, in order and on this thread, without waiting for the disk.
    ///
    /// This ends writing for good. The writer removes what it wrote of these batches as soon as it can. Later writes
    /// are refused by the writer or by the next recall. Reads and advances go on as before.
    pub fn recall(&self) {
        let Shared { inboxes, ledger, report, .. } = &*self.shared;
        for (queue, batch) in ledger.recall(&inboxes.writer) {
            // A callback that panics on one batch must not cost the others.
            inboxes.panics.catch(|| report(queue, Report::Refused(batch)));
        }
    }

    /// Answers all that was submitted before this call, syncs, and lets go of the folder. If the disk has not finished
    /// by the deadline, the threads carry on alone and hold the folder until they are done. After a panic it waits a
    /// second at most, and fails.
    pub fn close(self, deadline: Instant) -> Result<(), Error> {
        self.finish(deadline)
    }

    fn finish(&self, deadline: Instant) -> Result<(), Error> {
        self.handle.inboxes.closed.store(true, Release);
        self.handle.reader.unpark();
        self.handle.writer.unpark();
        let finished = self.wait(deadline);
        if let Some(panic) = self.shared.inboxes.panics.error(&self.directory) {
            return Err(panic);
        }
        match finished {
            Some(result) => result.map_err(Error::at(&self.directory)),
            None => Err(Error::Stalled(self.directory.clone())),
        }
    }

    fn wait(&self, mut deadline: Instant) -> Option<io::Result<()>> {
        loop {
            if self.handle.has_panicked() {
                deadline = deadline.min(Instant::now() + PANIC_PATIENCE);
            }
            let left = deadline.saturating_duration_since(Instant::now());
            match self.finished.recv_timeout(left.min(PANIC_CHECK)) {
                Err(RecvTimeoutError::Timeout) if !left.is_zero() => {}
                result => return result.ok(),
            }
        }
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if !self.handle.inboxes.closed.load(Acquire) {
            self.finish(Instant::now() + DROP_PATIENCE).unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }
}

fn recover(survey: &mut Survey, found: &mut Found) -> Result<Catalog, Error> {
    let mut catalog = Catalog::new(survey.cursor);
    let mut batches = Vec::new();
    let lost = survey.tally(|stored| {
        catalog.insert(stored.segment, &stored.header);
        batches.push(stored.summary);
    })?;
    found.backlogs.push(Backlog { batches, next_id: survey.cursor.next_id.get(), lost });
    found.damage.append(&mut survey.damage);
    Ok(catalog)
}

/// Records what was found, so that a loss is counted once, and syncs what a killed gateway left in the page cache.
fn settle(directory: &Path, survey: &Survey, catalog: &mut Catalog) -> io::Result<()> {
    let unsealed = survey.segments.iter().filter(|it| !it.sealed).map(|it| it.name.path(&survey.folder));
    unsealed.chain([directory.into()]).try_for_each(|path| folder::sync(&path))?;
    [Slot::Writer, Slot::Reader].into_iter().try_for_each(|slot| survey.folder.save(slot, catalog.snapshot()).map(drop))
}
