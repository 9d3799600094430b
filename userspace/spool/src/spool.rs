//! Opening and closing a spool, and the way to its threads.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_queue::ArrayQueue;
use floodway_engine::batch::{Batch, Report, Request, Summary};

use crate::catalog::Catalog;
use crate::folder::{self, Folder, Lock, Slot};
use crate::format::SLOT;
use crate::health::Health;
use crate::reader::Reader;
use crate::survey::Survey;
use crate::writer::{Tail, Writer};
use crate::{Damage, Error, Listing};

/// The least `max_size`: room for a few full batches.
pub const MIN_SIZE: u64 = 1 << 20;
/// How long dropping a spool waits for the disk.
const DROP_PATIENCE: Duration = Duration::from_secs(5);
const HEALTH_CHECK: Duration = Duration::from_millis(250);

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
}

/// What the spool's threads have in common.
pub(crate) struct Shared {
    pub queues: Vec<(Folder, Mutex<Catalog>)>,
    pub inboxes: Arc<Inboxes>,
    pub reader_done: AtomicBool,
    pub health: Health,
    pub report: Box<dyn Fn(usize, Report) + Send + Sync>,
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("another of the spool's threads panicked")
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
}

/// An open spool: the hold on its folder, and its threads.
pub struct Spool {
    directory: PathBuf,
    handle: Handle,
    finished: Receiver<io::Result<()>>,
}

impl Spool {
    /// Takes the folder, finds what it holds and starts the threads, which call `report` with a queue's position.
    /// They inherit the caller's CPU affinity and signal mask.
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
        let hold = Lock::take(directory)?;

        // Everything is read before anything is written, so a spool that is refused stays as it was.
        let present = Folder::all(directory)?;
        let mut found = Found::default();
        for folder in present.iter().filter(|folder| !configured.contains(folder)) {
            found.unconfigured.push(Listing::of(folder.clone())?);
        }
        let cursors = (2 * SLOT * (queues.len() + found.unconfigured.len())) as u64;
        found.unconfigured.retain(|listing| listing.bytes > 0);
        let room = max_size.saturating_sub(cursors + found.unconfigured.iter().map(|it| it.bytes).sum::<u64>());
        let survey = |it: Folder| if present.contains(&it) { Survey::of(it) } else { Ok(Survey::empty(it)) };
        let mut surveys = folders.into_iter().map(survey).collect::<Result<Vec<_>, _>>()?;
        let catalogs = surveys.iter_mut().map(|survey| recover(survey, &mut found));
        let mut catalogs = catalogs.collect::<Result<Vec<_>, _>>()?;

        folder::make_private(directory)?;
        let health = Health::new(directory.into());
        for (survey, catalog) in surveys.iter().zip(&mut catalogs).filter(|(it, _)| present.contains(&it.folder)) {
            settle(directory, survey, catalog).unwrap_or_else(|error| health.failing(&error));
        }
        let tails = queues.iter().zip(&surveys).map(|(queue, survey)| Tail::new(queue.rank, survey)).collect();
        let capacity = (256 * queues.len()).clamp(1024, 16_384) + 16 * queues.len();
        let (writer, reader) = (ArrayQueue::new(capacity), ArrayQueue::new(capacity));
        let shared = Shared {
            queues: surveys.into_iter().map(|it| it.folder).zip(catalogs.into_iter().map(Mutex::new)).collect(),
            inboxes: Arc::new(Inboxes { writer, reader, closed: AtomicBool::new(false) }),
            reader_done: AtomicBool::new(false),
            health,
            report: Box::new(report),
        };
        let (handle, finished) = start(shared, tails, room, hold);
        Ok((Self { directory: directory.into(), handle, finished }, found))
    }

    pub fn handle(&self) -> Handle {
        self.handle.clone()
    }

    /// Answers all that was submitted before this call, syncs, and lets go of the folder. If the disk has not finished
    /// by the deadline, the threads carry on alone and hold the folder until they are done.
    pub fn close(self, deadline: Instant) -> Result<(), Error> {
        self.finish(deadline)
    }

    fn finish(&self, deadline: Instant) -> Result<(), Error> {
        self.handle.inboxes.closed.store(true, Release);
        self.handle.reader.unpark();
        match self.finished.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(result) => result.map_err(Error::at(&self.directory)),
            Err(_) => Err(Error::Stalled(self.directory.clone())),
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
    let (mut catalog, mut batches) = (Catalog::new(survey.cursor), Vec::new());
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

/// At the close the reader ends first, so that the writer syncs its last cursor; then the folder is let go.
fn start(shared: Shared, tails: Vec<Tail>, room: u64, hold: Lock) -> (Handle, Receiver<io::Result<()>>) {
    fn spawn(name: &str, shared: &Arc<Shared>, work: impl FnOnce(&Shared) + Send + 'static) -> Thread {
        let shared = Arc::clone(shared);
        let thread = thread::Builder::new().name(name.into()).spawn(move || work(&shared));
        thread.expect("cannot start a thread for the spool").thread().clone()
    }
    let shared = Arc::new(shared);
    let ((finish, finished), (alive, writer_gone)) = (mpsc::channel(), mpsc::channel::<()>());
    let writer = spawn("spool-write", &shared, move |shared| {
        let result = Writer::new(shared, tails, room).run();
        drop((hold, alive));
        let _ = finish.send(result);
    });
    let last = writer.clone();
    let reader = spawn("spool-read", &shared, move |shared| {
        Reader::run(shared);
        last.unpark();
    });
    spawn("spool-health", &shared, move |shared| {
        while writer_gone.recv_timeout(HEALTH_CHECK) == Err(RecvTimeoutError::Timeout) {
            shared.health.check();
        }
    });
    (Handle { inboxes: Arc::clone(&shared.inboxes), queues: shared.queues.len(), writer, reader }, finished)
}
