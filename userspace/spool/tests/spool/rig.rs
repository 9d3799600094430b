//! An engine's side of the conversation, one request at a time.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use floodway_engine::batch::{Batch, BatchSummary, Record, SpoolReport, SpoolRequest};
use floodway_spool::{Error, Handle, Queue, RecoveredSpool, Spool, StoredMessage};

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// The sizes that the format gives to a segment's preamble and a batch's header.
pub const PREAMBLE: u64 = 16;
pub const HEADER: u64 = 64;

pub fn queue(backend: &str, priority: &str, rank: usize) -> Queue {
    Queue { backend: backend.into(), priority: priority.into(), rank }
}

/// Queues `p0`, `p1` and so on of one backend, most urgent first.
pub fn queues(count: usize) -> Vec<Queue> {
    (0..count).map(|rank| queue("b", &format!("p{rank}"), rank)).collect()
}

/// The same arguments always give the same bytes.
pub fn batch(id: u64, messages: u64, len: usize) -> Batch {
    let mut batch = Batch::default();
    batch.reset(id);
    for arrived in id * 1000..id * 1000 + messages {
        let bytes: Vec<_> = (0..len as u64).map(|at| (arrived * 7 + at * at) as u8).collect();
        batch.push(Record { arrived, bytes: &bytes });
    }
    batch
}

pub fn messages(batch: &Batch) -> impl Iterator<Item = StoredMessage> {
    batch.records().map(|record| StoredMessage { arrived: record.arrived, bytes: record.bytes.into() })
}

pub fn ids(found: &RecoveredSpool, queue: usize) -> Vec<u64> {
    found.backlogs[queue].batches.iter().map(|summary| summary.id).collect()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The files in a spool's queues, in order of name.
pub fn files(directory: &Path) -> Vec<PathBuf> {
    let inside = |path: &Path| fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = inside(directory).filter(|it| it.is_dir()).flat_map(|it| inside(&it)).collect();
    files.sort();
    files
}

pub fn segments(directory: &Path) -> Vec<PathBuf> {
    files(directory).into_iter().filter(|path| path.extension().is_some_and(|it| it == "seg")).collect()
}

pub fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o7777
}

pub fn size(directory: &Path) -> u64 {
    files(directory).iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

/// Every file's bytes, by its path within the spool.
pub type Image = BTreeMap<PathBuf, Vec<u8>>;

pub fn image(directory: &Path) -> Image {
    let entry = |path: PathBuf| (path.strip_prefix(directory).unwrap().into(), fs::read(&path).unwrap());
    files(directory).into_iter().map(entry).collect()
}

pub fn restore(image: &Image) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (path, bytes) in image {
        let path = directory.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    directory
}

pub fn edit(path: &Path) -> fs::File {
    fs::File::options().read(true).write(true).open(path).unwrap()
}

pub fn flip(path: &Path, at: u64) {
    let file = edit(path);
    let mut byte = [0];
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[!byte[0]], at).unwrap();
}

pub struct Rig {
    pub spool: Spool,
    pub handle: Handle,
    pub reports: Receiver<(usize, SpoolReport)>,
    /// The queue and id of each batch evicted so far.
    pub evicted: Vec<(usize, u64)>,
    /// Those of each batch reported lost so far.
    pub lost: Vec<(usize, u64)>,
}

impl Rig {
    pub fn try_open(directory: &Path, max_size: u64, queues: &[Queue]) -> Result<(Self, RecoveredSpool), Error> {
        let (sender, reports) = channel();
        let (spool, found) = Spool::open(directory, max_size, queues, move |queue, it| drop(sender.send((queue, it))))?;
        Ok((Self { handle: spool.handle(), spool, reports, evicted: Vec::new(), lost: Vec::new() }, found))
    }

    /// `after` runs in the callback, once the report is on its way, with the count of reports so far.
    pub fn with_hook(directory: &Path, queue_count: usize, after: impl Fn(usize) + Send + Sync + 'static) -> Self {
        let (sender, reports) = channel();
        let count = AtomicUsize::new(0);
        let report = move |queue, report| {
            let count = count.fetch_add(1, Relaxed) + 1;
            drop(sender.send((queue, report)));
            after(count);
        };
        let (spool, _) = Spool::open(directory, 64 << 20, &queues(queue_count), report).unwrap();
        Self { handle: spool.handle(), spool, reports, evicted: Vec::new(), lost: Vec::new() }
    }

    /// The reports that have arrived, without waiting for more.
    pub fn arrived(&self) -> Vec<SpoolReport> {
        self.reports.try_iter().map(|(_, report)| report).collect()
    }

    pub fn open(directory: &Path, max_size: u64, count: usize) -> (Self, RecoveredSpool) {
        Self::try_open(directory, max_size, &queues(count)).unwrap()
    }

    pub fn answer(&mut self) -> (usize, SpoolReport) {
        loop {
            match self.reports.recv_timeout(PATIENCE).unwrap() {
                (queue, SpoolReport::Evicted { first, last }) => {
                    self.evicted.extend((first..=last).map(|id| (queue, id)))
                }
                (queue, SpoolReport::Lost { first, last }) => self.lost.extend((first..=last).map(|id| (queue, id))),
                answer => return answer,
            }
        }
    }

    /// Waits, without asking for anything, until this many batches were reported lost. Gives them in order.
    pub fn await_lost(&mut self, count: usize) -> Vec<(usize, u64)> {
        while self.lost.len() < count {
            match self.reports.recv_timeout(PATIENCE).unwrap() {
                (queue, SpoolReport::Lost { first, last }) => self.lost.extend((first..=last).map(|id| (queue, id))),
                other => panic!("{other:?} came unasked"),
            }
        }
        self.lost.sort();
        std::mem::take(&mut self.lost)
    }

    fn ask(&mut self, queue: usize, request: SpoolRequest) -> SpoolReport {
        self.handle.submit(queue, request).unwrap();
        let (answered, report) = self.answer();
        assert_eq!(answered, queue);
        report
    }

    /// Whether the batch was synced.
    #[must_use]
    pub fn write(&mut self, queue: usize, batch: Batch) -> bool {
        let sent = (batch.summary, batch.body.clone());
        let (synced, batch) = match self.ask(queue, SpoolRequest::Write(batch)) {
            SpoolReport::Synced(batch) => (true, batch),
            SpoolReport::Refused(batch) => (false, batch),
            other => panic!("a write was answered with {other:?}"),
        };
        assert!((batch.summary, batch.body) == sent, "the buffer came back changed");
        synced
    }

    pub fn read(&mut self, queue: usize, id: u64) -> Option<Batch> {
        let buffer = Batch { summary: BatchSummary { id, ..BatchSummary::default() }, body: vec![0xee; 100] };
        match self.ask(queue, SpoolRequest::Read(buffer)) {
            SpoolReport::Read(batch) => Some(batch),
            SpoolReport::Unreadable(batch) if batch.summary.id == id => None,
            other => panic!("a read was answered with {other:?}"),
        }
    }

    pub fn advance(&mut self, queue: usize, id: u64, taken: u32) {
        assert_eq!(self.ask(queue, SpoolRequest::Advance { id, taken }), SpoolReport::Advanced { id, taken });
    }

    pub fn close(self) {
        self.spool.close(Instant::now() + PATIENCE).unwrap();
    }
}
