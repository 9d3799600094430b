//! The thread that appends batches, syncs them in groups and reports them.

mod space;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use floodway_engine::batch::{BATCH_BYTES, Batch, SpoolReport};

use super::deletion;
use super::relock::relock_directory;
use crate::Error;
use crate::disk::files;
use crate::disk::folder::DiskThread;
use crate::disk::segment::{OpenSegment, SegmentName};
use crate::format::{HEADER_SIZE, PREAMBLE_SIZE};
use crate::mutex::lock;
use crate::scan::queue::QueueScan;
use crate::shared::in_flight::{WriteId, WriteJob};
use crate::shared::{SpoolQueueState, SpoolState};
use space::CursorSync;

/// The most batches that wait for one sync.
const MAX_GROUP_COMMIT: usize = 128;
/// How often losses are looked for, cursors synced and delivered segments deleted.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

struct SegmentUsage {
    /// With room for the index.
    bytes: u64,
    /// The earliest arrival in its first undelivered batch, which decides what is evicted first.
    oldest: u64,
}

/// The writer's side of one queue.
pub struct QueueFiles {
    rank: usize,
    segments: BTreeMap<SegmentName, SegmentUsage>,
    open: Option<OpenSegment>,
    /// Appended to `open` and not yet reported.
    pending: Vec<WriteId>,
    next_serial: u64,
    /// The generation of the last cursor that was synced.
    synced: u64,
}

impl QueueFiles {
    pub fn new(rank: usize, scan: &QueueScan) -> Self {
        let mut segments = BTreeMap::new();
        for segment in &scan.segments {
            let oldest = segment.first.map_or(0, |first| first.oldest);
            segments.insert(segment.name, SegmentUsage { bytes: segment.bytes, oldest });
        }
        let next_serial = scan.cursor.next_serial.get();
        let synced = scan.cursor.generation.get();
        Self { rank, segments, open: None, pending: Vec::new(), next_serial, synced }
    }

    fn bytes(&self) -> u64 {
        self.segments.values().map(|usage| usage.bytes).sum()
    }
}

pub struct DiskWriter<'a> {
    shared: &'a SpoolState,
    queues: Vec<QueueFiles>,
    /// The bytes that all queues' segments may take, and those that they do.
    capacity: u64,
    used: u64,
    segment_size: u64,
    /// The locked folder has been found writable, and made private.
    prepared: bool,
}

impl<'a> DiskWriter<'a> {
    pub fn new(shared: &'a SpoolState, queues: Vec<QueueFiles>, capacity: u64, prepared: bool) -> Self {
        let used = queues.iter().map(QueueFiles::bytes).sum();
        let segment_size = (capacity / 64).clamp(64 << 10, 64 << 20);
        Self { shared, queues, capacity, used, segment_size, prepared }
    }

    /// Runs until the reader is done and nothing is left. Fails if the cursors could not be synced at the end.
    pub fn run(&mut self) -> io::Result<()> {
        let shared = self.shared;
        let mut next_maintenance = Instant::now();
        loop {
            let closing = shared.is_closing();
            let jobs = std::iter::from_fn(|| shared.in_flight.begin_next(&shared.channels.writer));
            for job in jobs.take(MAX_GROUP_COMMIT) {
                shared.health.begin_step(DiskThread::Writer);
                self.write(job);
            }
            for queue in 0..self.queues.len() {
                self.commit(queue);
            }
            if closing && shared.channels.writer.is_empty() {
                for queue in 0..self.queues.len() {
                    self.seal(queue);
                }
                self.report_deleted_segments();
                return self.checkpoint_all(CursorSync::IfChanged);
            }
            if Instant::now() >= next_maintenance {
                self.report_deleted_segments();
                self.log_failure(Self::ensure_directory);
                self.log_failure(|writer| writer.checkpoint_all(CursorSync::IfChanged));
                next_maintenance = Instant::now() + MAINTENANCE_INTERVAL;
            }
            shared.health.end_step(DiskThread::Writer);
            if shared.channels.writer.is_empty() {
                std::thread::park_timeout(next_maintenance.saturating_duration_since(Instant::now()));
            }
        }
    }

    /// Takes every unreported batch off the disk, and reports nothing.
    pub fn abandon(&mut self) {
        for queue in 0..self.queues.len() {
            self.end_segment(queue);
        }
    }

    /// Logs the failure of a step that nothing waits for.
    fn log_failure(&mut self, step: impl FnOnce(&mut Self) -> io::Result<()>) {
        if let Err(error) = step(self) {
            self.shared.health.record_failing(&error);
        }
    }

    fn report_deleted_segments(&self) {
        for queue in 0..self.queues.len() {
            deletion::report_deleted_segments(self.shared, queue, DiskThread::Writer);
        }
    }

    /// Makes sure that the folder at the spool's path is ours, and fit for new batches.
    fn ensure_directory(&mut self) -> io::Result<()> {
        let shared = self.shared;
        shared.health.begin_step(DiskThread::Writer);
        if !shared.directory.is_locked()? {
            self.prepared = false;
            let is_ours = |queue: usize, name| self.queues[queue].segments.contains_key(&name);
            self.capacity = relock_directory(shared, is_ours).map_err(Error::into_cause)?;
        }
        if !self.prepared {
            files::prepare_directory(&shared.directory.path).map_err(Error::into_cause)?;
            self.prepared = true;
        }
        Ok(())
    }

    /// Ends an open segment that is no longer at its path, so that the next batch starts a new one.
    fn seal_if_deleted(&mut self, queue: usize) -> io::Result<()> {
        let Some(open) = &self.queues[queue].open else { return Ok(()) };
        if !open.is_in(&self.shared.queues[queue].folder)? {
            self.seal(queue);
            self.report_deleted_segments();
        }
        Ok(())
    }

    fn write(&mut self, WriteJob { write_id, queue, batch }: WriteJob) {
        let appended = self.store(queue, &batch);
        // While this share lasts, a report would have to copy the batch.
        drop(batch);
        match appended {
            Ok(true) => return self.queues[queue].pending.push(write_id),
            Ok(false) => {}
            Err(error) => {
                self.shared.health.record_failing(&error);
                self.seal(queue);
                self.log_failure(|writer| writer.checkpoint_all(CursorSync::BeforeDeleting));
            }
        }
        self.refuse(queue, write_id);
    }

    fn refuse(&self, queue: usize, write_id: WriteId) {
        if let Some((batch, _reporting)) = self.shared.in_flight.claim(write_id) {
            (self.shared.report)(queue, SpoolReport::Refused(batch));
        }
    }

    /// Returns whether the batch was appended.
    fn store(&mut self, queue: usize, batch: &Batch) -> io::Result<bool> {
        if self.shared.in_flight.is_recalled() {
            return Ok(false);
        }
        self.seal_if_deleted(queue)?;
        self.ensure_directory()?;
        // The header is stored twice: before the body, and in the index.
        let bytes = (2 * HEADER_SIZE + batch.body.len()) as u64;
        if !self.make_room(queue, bytes + PREAMBLE_SIZE as u64)? {
            return Ok(false);
        }
        self.append(queue, batch, bytes)
    }

    fn append(&mut self, queue: usize, batch: &Batch, mut bytes: u64) -> io::Result<bool> {
        if batch.body.len() > BATCH_BYTES {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the batch is too large"));
        }
        if self.queues[queue].open.as_ref().is_some_and(|open| open.is_full(self.segment_size)) {
            self.seal(queue);
        }
        let queue_files = &mut self.queues[queue];
        let SpoolQueueState { folder, catalog } = &self.shared.queues[queue];
        let serial = queue_files.next_serial;
        queue_files.next_serial = serial.saturating_add(1);
        let open = match &mut queue_files.open {
            Some(open) => open,
            None => {
                // The cursor gets its place on the disk before any batch can fill it.
                files::create_directory(&folder.path)?;
                let is_first = queue_files.segments.is_empty() || !folder.cursor_path().exists();
                let cursor = lock(catalog).snapshot();
                let file = folder.save_cursor(DiskThread::Writer, cursor)?;
                if is_first {
                    file.sync_data()?;
                }
                let name = SegmentName { serial, marker: getrandom::u64()? };
                // Entered first, so that a file left by a failure is deleted like a delivered one.
                queue_files.segments.insert(name, SegmentUsage { bytes: 0, oldest: batch.summary.oldest });
                bytes += PREAMBLE_SIZE as u64;
                queue_files.open.insert(OpenSegment::create(folder, name)?)
            }
        };
        // The steps above may have outlasted a recall.
        if self.shared.in_flight.is_recalled() {
            return Ok(false);
        }
        open.append(serial, batch)?;
        queue_files.segments.entry(open.name).and_modify(|usage| usage.bytes += bytes);
        self.used += bytes;
        Ok(true)
    }

    /// Syncs a queue's pending batches and reports them.
    fn commit(&mut self, queue: usize) {
        if self.queues[queue].pending.is_empty() {
            return;
        }
        self.shared.health.begin_step(DiskThread::Writer);
        let mut pending = std::mem::take(&mut self.queues[queue].pending).into_iter().peekable();
        match self.sync(queue) {
            Ok(true) => while pending.next_if(|&write_id| self.confirm(queue, write_id)).is_some() {},
            Ok(false) => {}
            Err(error) => self.shared.health.record_failing(&error),
        }
        if pending.peek().is_some() {
            // The file is gone, or holds recalled batches, or failed a sync and cannot be trusted.
            self.end_segment(queue);
            for write_id in pending {
                self.refuse(queue, write_id);
            }
        }
    }

    /// Syncs the unconfirmed batches and enters them in the catalog. Returns whether they may be reported as synced.
    fn sync(&self, queue: usize) -> io::Result<bool> {
        let shared = self.shared;
        let Some(open) = &self.queues[queue].open else { return Ok(false) };
        if shared.in_flight.is_recalled() {
            return Ok(false);
        }
        open.sync()?;
        let SpoolQueueState { folder, catalog } = &shared.queues[queue];
        if !(open.is_in(folder)? && shared.directory.is_locked()?) {
            return Ok(false);
        }
        let mut catalog = lock(catalog);
        for header in open.unconfirmed() {
            catalog.insert(open.name, header);
        }
        drop(catalog);
        shared.health.record_synced();
        shared.save_cursor(queue, DiskThread::Writer);
        Ok(true)
    }

    /// Reports the first unconfirmed batch as synced, unless it was recalled.
    fn confirm(&mut self, queue: usize, write_id: WriteId) -> bool {
        let Some(open) = &mut self.queues[queue].open else { return false };
        let Some((batch, _reporting)) = self.shared.in_flight.claim(write_id) else { return false };
        open.confirm_next();
        (self.shared.report)(queue, SpoolReport::Synced(batch));
        true
    }

    /// Ends a queue's open segment, with its pending batches if they can be synced.
    fn seal(&mut self, queue: usize) {
        self.commit(queue);
        self.end_segment(queue);
    }

    /// Ends a queue's open segment after the last batch that was reported as synced.
    fn end_segment(&mut self, queue: usize) {
        let Some(open) = self.queues[queue].open.take() else { return };
        self.shared.health.begin_step(DiskThread::Writer);
        let mut catalog = lock(&self.shared.queues[queue].catalog);
        let removed = open.unconfirmed().iter().filter(|header| catalog.remove(open.name, header)).count();
        drop(catalog);
        // The cursor goes first, or a crash would make the batches that are cut off look lost.
        if removed > 0 {
            self.shared.save_cursor(queue, DiskThread::Writer);
        }
        self.log_failure(|_| open.seal());
    }
}
