//! The thread that answers `Read` and `Advance`. It never syncs, and never waits for the writer.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Acquire;

use floodway_engine::batch::SpoolRequest::{Advance, Read, Write};
use floodway_engine::batch::{Batch, SpoolReport};

use super::deletion;
use crate::Damage;
use crate::disk::files;
use crate::disk::folder::DiskThread;
use crate::disk::segment::{self, SegmentName};
use crate::mutex::lock;
use crate::shared::channels::QueuedRequest;
use crate::shared::{SpoolQueueState, SpoolState};

pub struct DiskReader<'a> {
    shared: &'a SpoolState,
    /// The last segment that failed as a whole, which gets one line and not one for each batch.
    failed: Option<SegmentName>,
}

impl<'a> DiskReader<'a> {
    pub fn run(shared: &'a SpoolState) {
        let mut reader = Self { shared, failed: None };
        loop {
            let closing = shared.channels.closed.load(Acquire);
            while let Some(QueuedRequest { queue, request }) = shared.channels.reader.pop() {
                shared.health.begin_step(DiskThread::Reader);
                let report = match request {
                    Read(batch) => reader.read(queue, batch),
                    Advance { id, taken } => reader.advance(queue, id, taken),
                    Write(_) => unreachable!("writes go to the writer"),
                };
                (shared.report)(queue, report);
            }
            shared.health.end_step(DiskThread::Reader);
            if closing {
                return;
            }
            // Checked again, as the callback may have used up the wake-up.
            if !shared.channels.closed.load(Acquire) {
                std::thread::park();
            }
        }
    }

    fn read(&mut self, queue: usize, mut batch: Batch) -> SpoolReport {
        let SpoolQueueState { folder, catalog } = &self.shared.queues[queue];
        let id = batch.summary.id;
        let location = lock(catalog).find(id);
        if let Some(location) = location {
            let Err(error) = segment::read(folder, location.segment, location.offset, &mut batch) else {
                return SpoolReport::Read(batch);
            };
            if files::is_gone(&error) {
                deletion::report_deleted_segments(self.shared, queue, DiskThread::Reader);
            }
            let dropped = lock(catalog).find(id).is_none();
            let one_batch = error.kind() == ErrorKind::InvalidData;
            if !dropped && (one_batch || self.failed.replace(location.segment) != Some(location.segment)) {
                tracing::error!("cannot read {}", Damage::new(&location.segment.path(folder), Some(id), error));
            }
        }
        batch.body.clear();
        SpoolReport::Unreadable(batch)
    }

    fn advance(&self, queue: usize, id: u64, taken: u32) -> SpoolReport {
        lock(&self.shared.queues[queue].catalog).advance(id, taken);
        self.shared.save_cursor(queue, DiskThread::Reader);
        SpoolReport::Advanced { id, taken }
    }
}
