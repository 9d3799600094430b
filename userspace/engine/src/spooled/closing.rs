//! A stop: everything goes to the disk or, if the disk fails, to the backend after all.

use super::{Spooled, Swept};
use crate::class::{members, set_of};

/// What a stop leaves of a priority on a disk that has failed.
#[derive(Clone, Copy)]
pub(super) struct LeftOnDisk {
    pub messages: u64,
    /// Where the spool's mark belongs.
    pub mark: (u64, u32),
}

impl Spooled {
    /// The priorities that send nothing, as all that they hold goes to the disk.
    #[inline]
    pub(crate) fn closing(&self) -> u64 {
        self.closing
    }

    pub(crate) fn close(&mut self) {
        self.closing = self.sweeping;
        // The disk gets a last chance, however lately it refused.
        for backlog in &mut self.backlogs {
            backlog.refusing = false;
            backlog.retry = backlog.retry.map(|_| 0);
        }
    }

    /// The priorities on which the spool's last word was a refusal.
    pub(crate) fn refusing(&self) -> u64 {
        set_of(self.backlogs.iter().map(|backlog| backlog.refusing))
    }

    /// Whether a batch is on its way to the disk.
    pub(crate) fn is_writing(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        backlog.open.is_some() || backlog.list.iter().any(|batch| batch.lent && !batch.synced)
    }

    /// Whether the spool knows how far delivery came, and has or refuses everything else, `held` frames included.
    pub(crate) fn is_settled(&self, priority: usize, held: u64) -> bool {
        let backlog = &self.backlogs[priority];
        if let Some(left) = backlog.left_on_disk {
            return backlog.confirmed >= left.mark;
        }
        let position = (backlog.first_id(), backlog.surely_taken());
        let written = held == 0 && backlog.list.iter().all(|batch| batch.synced);
        let given_up = backlog.refusing || self.disk_failed;
        let is_marked = backlog.confirmed >= position || backlog.is_mark_held();
        is_marked && backlog.out == 0 && !self.is_writing(priority) && (written || given_up)
    }

    /// The ids of the batches that are not on disk.
    pub(crate) fn unsynced(&self, priority: usize) -> Vec<u64> {
        let backlog = &self.backlogs[priority];
        let listed = backlog.list.iter().filter(|batch| !batch.synced).map(|batch| batch.summary.id);
        listed.chain([backlog.next_id]).collect()
    }

    pub(crate) fn disk_failed(&self) -> bool {
        self.disk_failed
    }

    /// Writes nothing more. Each priority is [reopened](Self::reopen) once the spool has given its batches back.
    pub(crate) fn give_up_on_disk(&mut self) {
        self.disk_failed = true;
        for priority in members(self.sweeping) {
            let backlog = &mut self.backlogs[priority];
            backlog.retry = None;
            if let Some(open) = backlog.open.take() {
                let summary = open.summary;
                backlog.list.push_back(Swept { summary, synced: false, lent: false, cut: false, body: Some(open) });
                backlog.next_id += 1;
            }
        }
    }

    /// Lets a closing priority send what is not on disk. What is on disk stays there, and is overtaken.
    /// Says whether that has happened now.
    pub(crate) fn reopen(&mut self, priority: usize) -> bool {
        let is_ready = self.disk_failed && self.backlogs[priority].out == 0 && !self.is_writing(priority);
        if self.closing >> priority & 1 == 0 || !is_ready {
            return false;
        }
        let backlog = &mut self.backlogs[priority];
        let mut left = LeftOnDisk { messages: 0, mark: (backlog.first_id(), backlog.surely_taken()) };
        if backlog.awaits_copy() {
            left.mark = backlog.told;
        }
        backlog.list.retain_mut(|batch| {
            if batch.synced {
                left.messages += u64::from(batch.summary.messages - batch.summary.taken);
                backlog.reading -= usize::from(batch.body.is_some());
                self.buffers.extend(batch.body.take());
            }
            !batch.synced
        });
        backlog.left_on_disk = Some(left);
        backlog.cursor = None;
        backlog.unfinished = None;
        self.closing &= !(1 << priority);
        self.settle(priority);
        true
    }
}
