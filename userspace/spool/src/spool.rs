//! Opening and closing a spool.

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use floodway_engine::batch::SpoolReport;

use crate::disk::directory::{DirectoryLock, SpoolDirectory};
use crate::disk::files;
use crate::disk::folder::QueueFolder;
use crate::recovery::{self, RecoveredSpool};
use crate::scan::spool::SpoolScan;
use crate::shared::channels::{QueuedWrite, RequestChannels};
use crate::shared::health::DiskHealth;
use crate::shared::in_flight::InFlightWrites;
use crate::shared::{SpoolQueueState, SpoolState};
use crate::threads::{self, QueueFiles, SpoolThreads};
use crate::{Error, Handle, MIN_SIZE};

/// How long dropping a spool waits for the disk.
const DROP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a close waits for the other threads after a panic.
const PANIC_TIMEOUT: Duration = Duration::from_secs(1);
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

/// An open spool: the lock on its folder, and its threads.
pub struct Spool {
    directory: PathBuf,
    shared: Arc<SpoolState>,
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
        report: impl Fn(usize, SpoolReport) + Send + Sync + 'static,
    ) -> Result<(Self, RecoveredSpool), Error> {
        if max_size < MIN_SIZE {
            return Err(Error::TooSmall(max_size));
        }
        let folders = queue_folders(directory, queues)?;
        let health = DiskHealth::new(directory.into());
        let lock = DirectoryLock::take_if_possible(directory)?.inspect_err(|cause| health.record_failing(cause)).ok();

        // Everything is read before anything is written, so a spool that is refused stays as it was.
        let present = if lock.is_some() { QueueFolder::all(directory)? } else { Vec::new() };
        let SpoolScan { queues: mut scans, unconfigured, capacity } = SpoolScan::among(&present, max_size, &folders)?;
        let mut found = RecoveredSpool { unconfigured, ..RecoveredSpool::default() };
        let mut catalogs = Vec::new();
        for scan in &mut scans {
            catalogs.push(recovery::recover(scan, &mut found)?);
        }

        let prepare =
            || files::prepare_directory(directory).map_err(|error| health.record_failing(&error.into_cause()));
        let prepared = lock.is_some() && prepare().is_ok();
        let mut states = Vec::new();
        let mut queue_files = Vec::new();
        for (queue, (scan, mut catalog)) in scans.into_iter().zip(catalogs).enumerate() {
            // A cursor that fails is tried again until the close, which only a loss is worth on a read-only disk.
            let is_worth_saving = present.contains(&scan.folder) && (prepared || found.backlogs[queue].lost > 0);
            if is_worth_saving && let Err(error) = recovery::persist(directory, &scan, &mut catalog) {
                health.record_failing(&error);
            }
            queue_files.push(QueueFiles::new(queues[queue].rank, &scan));
            states.push(SpoolQueueState { folder: scan.folder, catalog: Mutex::new(catalog) });
        }

        let shared = Arc::new(SpoolState {
            queues: states,
            channels: Arc::new(RequestChannels::new(queues.len())),
            directory: SpoolDirectory::new(directory, lock),
            max_size,
            in_flight: InFlightWrites::default(),
            reader_done: AtomicBool::new(false),
            health,
            report: Box::new(report),
        });
        let SpoolThreads { writer, reader, finished } = threads::start(&shared, queue_files, capacity, prepared);
        let handle = Handle { channels: Arc::clone(&shared.channels), queues: queues.len(), writer, reader };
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
        let SpoolState { channels, in_flight, report, .. } = &*self.shared;
        for QueuedWrite { queue, batch } in in_flight.recall(&channels.writer) {
            // A callback that panics on one batch must not cost the others.
            channels.first_panic.catch(|| report(queue, SpoolReport::Refused(batch)));
        }
    }

    /// Answers all that was submitted before this call, syncs, and lets go of the folder. If the disk has not finished
    /// by the deadline, the threads carry on alone and hold the folder until they are done. After a panic it waits a
    /// second at most, and fails.
    pub fn close(self, deadline: Instant) -> Result<(), Error> {
        self.finish(deadline)
    }

    fn finish(&self, deadline: Instant) -> Result<(), Error> {
        self.handle.channels.closed.store(true, Release);
        self.handle.reader.unpark();
        self.handle.writer.unpark();
        let finished = self.wait(deadline);
        if let Some(panic) = self.shared.channels.first_panic.error(&self.directory) {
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
                deadline = deadline.min(Instant::now() + PANIC_TIMEOUT);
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
        if !self.handle.channels.closed.load(Acquire) {
            self.finish(Instant::now() + DROP_TIMEOUT).unwrap_or_else(|error| tracing::error!("{error}"));
        }
    }
}

/// Fails if two queues would share a folder.
fn queue_folders(directory: &Path, queues: &[Queue]) -> Result<Vec<QueueFolder>, Error> {
    let folders: Vec<_> = queues.iter().map(|it| QueueFolder::new(directory, &it.backend, &it.priority)).collect();
    let mut distinct = HashSet::new();
    if let Some(duplicate) = folders.iter().find(|&folder| !distinct.insert(folder)) {
        return Err(Error::Duplicate(duplicate.path.clone()));
    }
    Ok(folders)
}
