//! The way back: reading ahead, returning messages, and moving the spool's mark.

use super::{OWN_BUFFERS, Spooled, Swept};
use crate::batch::{Record, Request, Summary};

impl Spooled {
    pub(crate) fn out(&self, priority: usize) -> u32 {
        self.backlogs[priority].out
    }

    /// The first batch's next message, which from now on counts as being in a frame.
    pub(crate) fn next_record(&mut self, priority: usize) -> Option<Record<'_>> {
        let backlog = &mut self.backlogs[priority];
        let Swept { summary, body, .. } = backlog.list.front().filter(|_| self.returnable >> priority & 1 != 0)?;
        let body = body.as_ref()?;
        let index = summary.taken + backlog.out;
        let at = backlog.cursor.or_else(|| (0..index).try_fold(0, |at, _| Some(body.record(at)?.1)))?;
        let (record, next) = body.record(at)?;
        backlog.cursor = Some(next);
        backlog.out = backlog.out + 1;
        self.returnable &= !(u64::from(index + 1 == summary.messages) << priority);
        Some(record)
    }

    /// Whether the first batch still has the messages that are in frames.
    pub(crate) fn can_take_back(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        // Those that were put back may not be its last. At a stop the mark allows for that.
        let in_order = backlog.put_back == 0 || self.closing >> priority & 1 != 0;
        in_order && backlog.list.front().is_some_and(|batch| batch.body.is_some())
    }

    /// Whether the first batch's messages in frames are all that is left of it.
    pub(crate) fn is_cut(&self, priority: usize) -> bool {
        self.backlogs[priority].list.front().is_some_and(|batch| batch.cut)
    }

    /// The last `count` records are no longer in frames. Delivery has paused, so the spool is told how far it came.
    pub(crate) fn take_back(&mut self, priority: usize, count: u32) {
        let backlog = &mut self.backlogs[priority];
        backlog.out = backlog.out - count;
        backlog.cursor = None;
        let taken = backlog.surely_taken();
        self.tell(priority, taken);
        self.settle(priority);
    }

    /// A message of the first batch was dequeued and not finished, though later ones may have been.
    pub(crate) fn note_unfinished(&mut self, priority: usize, record: Record<'_>) {
        let backlog = &mut self.backlogs[priority];
        let body = backlog.list.front().and_then(|batch| batch.body.as_ref());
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
    pub(crate) fn note_left(&mut self, priority: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let summary = &mut backlog.list.front_mut().expect("a batch stays while its messages are in frames").summary;
        summary.taken = summary.taken + 1;
        backlog.out = backlog.out - 1;
        summary.taken == summary.messages
    }

    /// Ends the `doomed` batches after the messages that are in frames, and says how many messages that drops.
    pub(crate) fn cut(&mut self, priority: usize, doomed: impl Fn(&Summary) -> bool) -> u64 {
        if self.backlogs[priority].open.as_ref().is_some_and(|open| doomed(&open.summary)) {
            self.seal(priority);
        }
        let backlog = &mut self.backlogs[priority];
        let mut dropped = 0;
        for (at, batch) in backlog.list.iter_mut().enumerate().filter(|(_, batch)| doomed(&batch.summary)) {
            let kept = batch.summary.taken + if at == 0 { backlog.out } else { 0 };
            batch.cut = true;
            dropped += u64::from(std::mem::replace(&mut batch.summary.messages, kept) - kept);
            if let Some(body) = batch.body.take() {
                *(if batch.synced { &mut backlog.reading } else { &mut backlog.writing }) -= 1;
                self.buffers.push(body);
            }
        }
        // The first stays for `settle`, which moves the spool's mark past it.
        let first = backlog.first_id();
        backlog.list.retain(|Swept { summary, .. }| summary.id == first || summary.taken < summary.messages);
        dropped
    }

    /// Forgets the batches that are done and reads ahead. Says whether any was done.
    pub(crate) fn settle(&mut self, priority: usize) -> bool {
        let backlog = &mut self.backlogs[priority];
        let first = backlog.first_id();
        while let Some(done) = backlog.list.pop_front_if(|batch| batch.summary.taken == batch.summary.messages) {
            backlog.cursor = None;
            backlog.unfinished = None;
            backlog.put_back = 0;
            if let Some(body) = done.body {
                *(if done.synced { &mut backlog.reading } else { &mut backlog.writing }) -= 1;
                self.buffers.push(body);
            }
        }
        // In order, or a later batch could take the buffer that the first one needs.
        for batch in backlog.list.iter_mut().take(OWN_BUFFERS).take_while(|batch| batch.synced) {
            if !batch.lent
                && !batch.cut
                && batch.body.is_none()
                && batch.summary.taken < batch.summary.messages
                && backlog.reading < OWN_BUFFERS
            {
                let mut buffer = self.buffers.pop().expect("there is a buffer for every allowed use");
                buffer.summary = batch.summary;
                batch.lent = true;
                backlog.reading = backlog.reading + 1;
                self.requests.push_back((priority, Request::Read(buffer)));
            }
        }
        let bit = 1 << priority;
        let moved = backlog.first_id() != first;
        self.backlog = self.backlog & !bit | if backlog.list.is_empty() && backlog.open.is_none() { 0 } else { bit };
        self.returnable = self.returnable & !bit | if backlog.is_returnable() { bit } else { 0 };
        self.tell(priority, 0);
        moved
    }

    /// Moves the spool's mark forward, one request at a time.
    fn tell(&mut self, priority: usize, taken: u32) {
        let backlog = &mut self.backlogs[priority];
        let (id, taken) = backlog.left_on_disk.map_or((backlog.first_id(), taken), |left| left.mark);
        if backlog.told != backlog.confirmed || (id, taken) <= backlog.told {
            return;
        }
        if backlog.awaits_copy() {
            self.seal(priority);
        } else {
            backlog.told = (id, taken);
            self.requests.push_back((priority, Request::Advance { id, taken }));
        }
    }
}
