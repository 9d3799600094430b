//! Writing batches: filling them, sending them to the spool, and taking its reports.

use super::backlog::{Checkpoint, SweptBatch};
use super::batch::{Batch, BatchSummary, Record, SpoolReport, SpoolRequest};
use super::{OWN_BUFFERS, RETRY_INTERVAL, SpoolClient};
use crate::account::Reason;
use crate::class::Class;
use crate::limits::BUCKETS;
use crate::queue::MAIN_LANE;
use std::ops::RangeInclusive;

/// Batches that the spool no longer has, and why.
pub(crate) struct LostBatches {
    pub ids: RangeInclusive<u64>,
    pub reason: Reason,
}

impl SpoolClient {
    pub(crate) fn adopt(&mut self, priority: usize, batches: &[BatchSummary], next_id: u64) {
        let backlog = &mut self.backlogs[priority];
        backlog.batches =
            batches.iter().map(|&summary| SweptBatch { synced: true, ..SweptBatch::new(summary) }).collect();
        // Whose messages they are is not known without reading them, so every source waits for them all.
        backlog.last_batch[..BUCKETS].fill(next_id - 1);
        backlog.last_of_lane[MAIN_LANE] = next_id - 1;
        backlog.next_id = next_id;
        backlog.requested =
            Checkpoint { id: backlog.first_id(), taken: batches.first().map_or(0, |batch| batch.taken) };
        backlog.confirmed = backlog.requested;
        self.retire_batches(priority);
    }

    /// Whether [`append`](Self::append) has room for a message.
    #[inline]
    pub(crate) fn has_room(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        let has_buffer = || {
            let borrowed = |priority: usize| self.backlogs[priority].buffers.writing.saturating_sub(OWN_BUFFERS);
            backlog.buffers.writing < OWN_BUFFERS
                || self.sweeping.iter().map(borrowed).sum::<usize>() < self.shared_buffers
        };
        self.sweeping.contains(priority)
            && (backlog.open.is_some() || (!backlog.refusing && !self.disk_failed && has_buffer()))
    }

    /// From now on a message of `len` bytes may be appended.
    pub(crate) fn expect_len(&mut self, len: usize) {
        if len <= self.max_message_len {
            return;
        }
        self.max_message_len = len;
        for priority in self.sweeping.iter() {
            if self.backlogs[priority].open.as_ref().is_some_and(|batch| !batch.fits(len)) {
                self.seal(priority);
            }
        }
    }

    /// Adds a message to the open batch, under the key of its queue.
    pub(crate) fn append(&mut self, class: Class, record: Record<'_>) {
        let backlog = &mut self.backlogs[class.priority()];
        backlog.note_swept(class.lane(self.backend), class.bucket(), record.bytes);
        let batch = backlog.open.get_or_insert_with(|| {
            let mut batch = self.free_buffers.pop().expect("there is a buffer for every allowed use");
            batch.reset(backlog.next_id);
            backlog.buffers.writing += 1;
            batch
        });
        batch.push(record);
        self.swept.insert(class.priority());
        if !batch.fits(self.max_message_len) {
            self.seal(class.priority());
        }
    }

    /// Links the open batch into the swept list, and sends it to the disk.
    pub(crate) fn seal(&mut self, priority: usize) {
        let backlog = &mut self.backlogs[priority];
        if let Some(batch) = backlog.open.take() {
            backlog.batches.push_back(SweptBatch { io_pending: true, ..SweptBatch::new(batch.summary) });
            backlog.next_id += 1;
            self.requests.push_back((priority, SpoolRequest::Write(batch)));
        }
    }

    /// Each tick: seals a batch that has stopped growing, and offers refused ones again.
    pub(crate) fn flush_and_retry(&mut self, priority: usize, now: u64) {
        // While the disk is busy a batch can go on filling, which makes fewer and larger ones.
        if self.backlogs[priority].buffers.writing == 1 || !self.closing.is_empty() {
            self.seal(priority);
        }
        let backlog = &mut self.backlogs[priority];
        if self.disk_failed || backlog.retry_at.is_none_or(|retry_at| now < retry_at) {
            return;
        }
        let was_read_lately = || backlog.last_read.is_none_or(|read| now - read < RETRY_INTERVAL);
        let mut any_unsynced = false;
        for (at, batch) in backlog.batches.iter_mut().enumerate().filter(|(_, batch)| !batch.synced) {
            any_unsynced = true;
            // The first may be on its way out of memory, and then needs its body.
            let is_returning = at == 0 && self.closing.is_empty() && was_read_lately();
            if !is_returning && let Some(body) = batch.body.take() {
                batch.io_pending = true;
                self.requests.push_back((priority, SpoolRequest::Write(body)));
            }
        }
        // With nothing to offer again, only a new batch can show that the disk has recovered.
        backlog.refusing &= backlog.batches.iter().any(SweptBatch::is_being_written);
        backlog.retry_at = any_unsynced.then_some(now + RETRY_INTERVAL);
        self.retire_batches(priority);
    }

    /// Takes a report, which may tell of a loss.
    pub(crate) fn report(&mut self, priority: usize, report: SpoolReport) -> Option<LostBatches> {
        let backlog = &mut self.backlogs[priority];
        match report {
            SpoolReport::Advanced { id, taken } => {
                backlog.confirmed = Checkpoint { id, taken };
                None
            }
            SpoolReport::Evicted { first, last } => Some(LostBatches { ids: first..=last, reason: Reason::SpoolFull }),
            SpoolReport::Lost { first, last } => Some(LostBatches { ids: first..=last, reason: Reason::SpoolDamaged }),
            SpoolReport::Synced(batch) => {
                backlog.buffers.writing -= 1;
                backlog.refusing = false;
                if let Some(swept) = backlog.find(batch.summary.id) {
                    swept.synced = true;
                    swept.io_pending = false;
                }
                self.free_buffers.push(batch);
                None
            }
            SpoolReport::Refused(batch) => {
                backlog.refusing = true;
                backlog.retry_at.get_or_insert(0);
                let unwanted = backlog.keep_body(batch).err()?;
                backlog.buffers.writing -= 1;
                Some(self.discard_body(unwanted))
            }
            SpoolReport::Read(batch) => {
                let unwanted = backlog.keep_body(batch).err()?;
                backlog.buffers.reading -= 1;
                Some(self.discard_body(unwanted))
            }
            SpoolReport::Unreadable(batch) => {
                backlog.buffers.reading -= 1;
                Some(self.discard_body(batch))
            }
        }
    }

    /// Frees a buffer that came back without a usable batch.
    fn discard_body(&mut self, batch: Batch) -> LostBatches {
        let id = batch.summary.id;
        self.free_buffers.push(batch);
        LostBatches { ids: id..=id, reason: Reason::SpoolDamaged }
    }
}
