//! Reading swept batches back: reading ahead, returning messages, and moving the spool's checkpoint.

use super::backlog::{Checkpoint, SweptBatch};
use super::batch::{BatchSummary, Record, SpoolRequest};
use super::{OWN_BUFFERS, SpoolClient};

impl SpoolClient {
    /// How many returned messages are in frames.
    pub(crate) fn in_frames(&self, priority: usize) -> u32 {
        self.backlogs[priority].in_frames
    }

    /// The first batch's next message, which from now on counts as being in a frame.
    pub(crate) fn next_record(&mut self, priority: usize) -> Option<Record<'_>> {
        if !self.returnable.contains(priority) {
            return None;
        }
        let backlog = &mut self.backlogs[priority];
        let SweptBatch { summary, body, .. } = backlog.batches.front()?;
        let body = body.as_ref()?;
        let index = summary.taken + backlog.in_frames;
        let at = backlog.cursor.or_else(|| body.offset_of(index))?;
        let (record, next) = body.record(at)?;
        backlog.cursor = Some(next);
        backlog.in_frames += 1;
        self.returnable.remove_if(priority, index + 1 == summary.messages);
        Some(record)
    }

    /// Whether the first batch still has the messages that are in frames.
    pub(crate) fn can_take_back(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        // Those that were put back may not be its last. At a stop the checkpoint allows for that.
        let in_order = backlog.put_back == 0 || self.closing.contains(priority);
        in_order && backlog.batches.front().is_some_and(|batch| batch.body.is_some())
    }

    /// Whether the first batch's messages in frames are all that is left of it.
    pub(crate) fn is_first_dropped(&self, priority: usize) -> bool {
        self.backlogs[priority].batches.front().is_some_and(|batch| batch.dropped)
    }

    /// The last `count` records are no longer in frames. Delivery has paused, so the spool is told how far it came.
    pub(crate) fn take_back(&mut self, priority: usize, count: u32) {
        let backlog = &mut self.backlogs[priority];
        backlog.in_frames -= count;
        backlog.cursor = None;
        let taken = backlog.surely_taken();
        self.request_checkpoint(priority, taken);
        self.retire_batches(priority);
    }

    /// A message of the first batch was dequeued and not finished, though later ones may have been.
    pub(crate) fn note_unfinished(&mut self, priority: usize, record: Record<'_>) {
        let backlog = &mut self.backlogs[priority];
        let body = backlog.batches.front().and_then(|batch| batch.body.as_ref());
        let index = body.and_then(|body| body.records().position(|other| other == record)).unwrap_or(0) as u32;
        backlog.unfinished = Some(backlog.unfinished.map_or(index, |earlier| earlier.min(index)));
    }

    /// An [unfinished](Self::note_unfinished) message is at the front of its queue, to be sent again.
    pub(crate) fn note_put_back(&mut self, priority: usize) {
        self.backlogs[priority].put_back += 1;
    }

    /// The first returned message has been taken from its queue.
    pub(crate) fn note_dequeued(&mut self, priority: usize) {
        let backlog = &mut self.backlogs[priority];
        if backlog.put_back == 1 {
            backlog.unfinished = None;
        }
        backlog.put_back = backlog.put_back.saturating_sub(1);
    }

    /// A returned message has left. Says whether it was its batch's last.
    pub(crate) fn note_completed(&mut self, priority: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let summary = &mut backlog.batches.front_mut().expect("a batch stays while its messages are in frames").summary;
        summary.taken += 1;
        backlog.in_frames -= 1;
        summary.taken == summary.messages
    }

    /// Drops the batches that `is_dropped` picks, except for what is in frames. Says how many messages that was.
    pub(crate) fn drop_batches(&mut self, priority: usize, is_dropped: impl Fn(&BatchSummary) -> bool) -> u64 {
        if self.backlogs[priority].open.as_ref().is_some_and(|open| is_dropped(&open.summary)) {
            self.seal(priority);
        }
        let backlog = &mut self.backlogs[priority];
        let mut messages = 0;
        for (at, batch) in backlog.batches.iter_mut().enumerate().filter(|(_, batch)| is_dropped(&batch.summary)) {
            let kept = batch.summary.taken + if at == 0 { backlog.in_frames } else { 0 };
            batch.dropped = true;
            messages += u64::from(batch.summary.messages - kept);
            batch.summary.messages = kept;
            if let Some(body) = batch.body.take() {
                backlog.buffers.release(batch.synced);
                self.free_buffers.push(body);
            }
        }
        // The first stays for `retire_batches`, which moves the spool's checkpoint past it.
        let first = backlog.first_id();
        backlog.batches.retain(|SweptBatch { summary, .. }| summary.id == first || summary.taken < summary.messages);
        messages
    }

    /// Forgets the batches that are done and reads ahead. Says whether any was done.
    pub(crate) fn retire_batches(&mut self, priority: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let first = backlog.first_id();
        while let Some(done) = backlog.batches.pop_front_if(|batch| batch.is_done()) {
            backlog.cursor = None;
            backlog.unfinished = None;
            backlog.put_back = 0;
            if let Some(body) = done.body {
                backlog.buffers.release(done.synced);
                self.free_buffers.push(body);
            }
        }
        let any_done = backlog.first_id() != first;
        self.swept.set(priority, !backlog.is_empty());
        self.returnable.set(priority, backlog.is_returnable());
        self.read_ahead(priority);
        self.request_checkpoint(priority, 0);
        any_done
    }

    fn read_ahead(&mut self, priority: usize) {
        let backlog = &mut self.backlogs[priority];
        // In order, or a later batch could take the buffer that the first one needs.
        for batch in backlog.batches.iter_mut().take(OWN_BUFFERS).take_while(|batch| batch.synced) {
            if !batch.io_pending
                && !batch.dropped
                && batch.body.is_none()
                && batch.summary.taken < batch.summary.messages
                && backlog.buffers.reading < OWN_BUFFERS
            {
                let mut buffer = self.free_buffers.pop().expect("there is a buffer for every allowed use");
                buffer.summary = batch.summary;
                batch.io_pending = true;
                backlog.buffers.reading += 1;
                self.requests.push_back((priority, SpoolRequest::Read(buffer)));
            }
        }
    }

    /// Moves the spool's checkpoint forward, one request at a time.
    fn request_checkpoint(&mut self, priority: usize, taken: u32) {
        let backlog = &mut self.backlogs[priority];
        let reached = Checkpoint { id: backlog.first_id(), taken };
        let checkpoint = backlog.left_on_disk.map_or(reached, |left| left.checkpoint);
        if backlog.requested != backlog.confirmed || checkpoint <= backlog.requested {
            return;
        }
        if backlog.awaits_copy() {
            self.seal(priority);
        } else {
            backlog.requested = checkpoint;
            let Checkpoint { id, taken } = checkpoint;
            self.requests.push_back((priority, SpoolRequest::Advance { id, taken }));
        }
    }
}
