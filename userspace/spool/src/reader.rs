//! The thread that answers `Read` and `Advance`. It never syncs, and never waits for the writer.

use std::io::ErrorKind;
use std::sync::atomic::Ordering::Acquire;

use floodway_engine::batch::Request::{Advance, Read, Write};
use floodway_engine::batch::{Batch, Report};

use crate::folder::{self, Slot};
use crate::panics::lock;
use crate::segment::{self, Name};
use crate::spool::Shared;
use crate::{Damage, loss};

pub struct Reader<'a> {
    shared: &'a Shared,
    /// The last segment that failed as a whole, which gets one line and not one for each batch.
    failed: Option<Name>,
}

impl<'a> Reader<'a> {
    pub fn run(shared: &'a Shared) {
        let mut reader = Self { shared, failed: None };
        loop {
            let closing = shared.inboxes.closed.load(Acquire);
            while let Some((queue, request)) = shared.inboxes.reader.pop() {
                shared.health.step(Slot::Reader);
                let report = match request {
                    Read(batch) => reader.read(queue, batch),
                    Advance { id, taken } => reader.advance(queue, id, taken),
                    Write(_) => unreachable!("writes go to the writer"),
                };
                (shared.report)(queue, report);
            }
            shared.health.rest(Slot::Reader);
            if closing {
                return;
            }
            // Checked again, as the callback may have used up the wake-up.
            if !shared.inboxes.closed.load(Acquire) {
                std::thread::park();
            }
        }
    }

    fn read(&mut self, queue: usize, mut batch: Batch) -> Report {
        let (folder, catalog) = &self.shared.queues[queue];
        let id = batch.summary.id;
        let place = lock(catalog).find(id);
        if let Some(place) = place {
            let Err(error) = segment::read(folder, place.segment, place.offset, &mut batch) else {
                return Report::Read(batch);
            };
            if folder::is_gone(&error) {
                loss::audit(self.shared, queue, Slot::Reader);
            }
            let dropped = lock(catalog).find(id).is_none();
            let one_batch = error.kind() == ErrorKind::InvalidData;
            if !dropped && (one_batch || self.failed.replace(place.segment) != Some(place.segment)) {
                tracing::error!("cannot read {}", Damage::new(&place.segment.path(folder), Some(id), error));
            }
        }
        batch.body.clear();
        Report::Unreadable(batch)
    }

    fn advance(&self, queue: usize, id: u64, taken: u32) -> Report {
        lock(&self.shared.queues[queue].1).advance(id, taken);
        self.shared.save_cursor(queue, Slot::Reader);
        Report::Advanced { id, taken }
    }
}
