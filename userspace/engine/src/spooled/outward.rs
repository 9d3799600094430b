//! The way to the disk: filling batches, and what the spool answers.

use super::{OWN_BUFFERS, RETRY, Spooled, Swept};
use crate::account::Reason;
use crate::batch::{Record, Report, Request, Summary};
use crate::class::{BUCKETS, Class, members};
use crate::gate::MAIN_LANE;
use std::ops::RangeInclusive;

impl Spooled {
    pub(crate) fn adopt(&mut self, priority: usize, batches: &[Summary], next_id: u64) {
        let backlog = &mut self.backlogs[priority];
        backlog.list = batches
            .iter()
            .map(|&summary| Swept { summary, synced: true, lent: false, cut: false, body: None })
            .collect();
        // Whose messages they are is not known without reading them, so every source waits for them all.
        backlog.last_batch[..BUCKETS].fill(next_id - 1);
        backlog.last_of_lane[MAIN_LANE] = next_id - 1;
        backlog.next_id = next_id;
        backlog.told = (backlog.first_id(), batches.first().map_or(0, |batch| batch.taken));
        backlog.confirmed = backlog.told;
        self.settle(priority);
    }

    /// Whether [`append`](Self::append) has room for a message.
    #[inline]
    pub(crate) fn takes(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        let has_buffer = || {
            let borrowed = |priority: usize| self.backlogs[priority].writing.saturating_sub(OWN_BUFFERS);
            backlog.writing < OWN_BUFFERS || members(self.sweeping).map(borrowed).sum::<usize>() < self.shared_buffers
        };
        self.sweeping >> priority & 1 != 0
            && (backlog.open.is_some() || (!backlog.refusing && !self.disk_failed && has_buffer()))
    }

    /// Adds a message to the open batch, under the key of its queue.
    pub(crate) fn append(&mut self, class: Class, record: Record<'_>) {
        let backlog = &mut self.backlogs[class.priority()];
        backlog.note_swept(class.lane(self.backend), class.bucket(), record.bytes);
        let batch = backlog.open.get_or_insert_with(|| {
            let mut batch = self.buffers.pop().expect("there is a buffer for every allowed use");
            batch.reset(backlog.next_id);
            backlog.writing += 1;
            batch
        });
        batch.push(record);
        self.backlog |= 1 << class.priority();
        if !batch.fits(self.longest) {
            self.seal(class.priority());
        }
    }

    /// Links the open batch into the swept list, and sends it to the disk.
    pub(crate) fn seal(&mut self, priority: usize) {
        let backlog = &mut self.backlogs[priority];
        if let Some(batch) = backlog.open.take() {
            backlog.list.push_back(Swept { summary: batch.summary, synced: false, lent: true, cut: false, body: None });
            backlog.next_id += 1;
            self.requests.push_back((priority, Request::Write(batch)));
        }
    }

    /// Each tick: seals a batch that has stopped growing, and offers refused ones again.
    pub(crate) fn tend(&mut self, priority: usize, now: u64) {
        // While the disk is busy a batch can go on filling, which makes fewer and larger ones.
        if self.backlogs[priority].writing == 1 || self.closing != 0 {
            self.seal(priority);
        }
        let backlog = &mut self.backlogs[priority];
        if !self.disk_failed && backlog.retry.is_some_and(|retry| now >= retry) {
            let mut any = false;
            for (at, batch) in backlog.list.iter_mut().enumerate().filter(|(_, batch)| !batch.synced) {
                any = true;
                // The first may be on its way out of memory, and then needs its body.
                let returning = at == 0 && self.closing == 0 && backlog.last_read.is_none_or(|read| now - read < RETRY);
                if !returning && let Some(body) = batch.body.take() {
                    batch.lent = true;
                    self.requests.push_back((priority, Request::Write(body)));
                }
            }
            // With nothing to offer again, only a new batch can show that the disk has recovered.
            backlog.refusing &= backlog.list.iter().any(|batch| batch.lent && !batch.synced);
            backlog.retry = any.then_some(now + RETRY);
            self.settle(priority);
        }
    }

    /// Takes a report. If it tells of a loss, says which batches and why.
    pub(crate) fn report(&mut self, priority: usize, report: Report) -> Option<(RangeInclusive<u64>, Reason)> {
        let backlog = &mut self.backlogs[priority];
        let (batch, synced, lost) = match report {
            Report::Advanced { id, taken } => {
                backlog.confirmed = (id, taken);
                return None;
            }
            Report::Evicted { first, last } => return Some((first..=last, Reason::SpoolFull)),
            Report::Lost { first, last } => return Some((first..=last, Reason::SpoolDamaged)),
            Report::Synced(batch) => {
                backlog.writing = backlog.writing - 1;
                backlog.refusing = false;
                if let Some(swept) = backlog.find(batch.summary.id) {
                    swept.synced = true;
                    swept.lent = false;
                }
                self.buffers.push(batch);
                return None;
            }
            Report::Refused(batch) => (batch, false, false),
            Report::Read(batch) => (batch, true, false),
            Report::Unreadable(batch) => (batch, true, true),
        };
        let id = batch.summary.id;
        if !synced {
            backlog.refusing = true;
            backlog.retry.get_or_insert(0);
        }
        match backlog.find(id) {
            Some(swept) if !lost && batch.summary.messages >= swept.summary.messages => {
                (swept.lent, swept.body) = (false, Some(batch))
            }
            _ => {
                *(if synced { &mut backlog.reading } else { &mut backlog.writing }) -= 1;
                self.buffers.push(batch);
                return Some((id..=id, Reason::SpoolDamaged));
            }
        }
        None
    }
}
