//! A stop: everything goes to the disk or, if the disk fails, to the backend after all.

use super::SpoolClient;
use super::backlog::{LeftOnDisk, SweptBatch};
use crate::set::PrioritySet;

impl SpoolClient {
    /// The priorities that send nothing, as all that they hold goes to the disk.
    #[inline]
    pub(crate) fn closing(&self) -> PrioritySet {
        self.closing
    }

    pub(crate) fn close(&mut self) {
        self.closing = self.sweeping;
        // The disk gets a last chance, however lately it refused.
        for backlog in &mut self.backlogs {
            backlog.refusing = false;
            backlog.retry_at = backlog.retry_at.map(|_| 0);
        }
    }

    /// The priorities on which the spool's last answer was a refusal.
    pub(crate) fn refusing(&self) -> PrioritySet {
        PrioritySet::from_flags(self.backlogs.iter().map(|backlog| backlog.refusing))
    }

    /// Whether a batch is on its way to the disk.
    pub(crate) fn is_writing(&self, priority: usize) -> bool {
        let backlog = &self.backlogs[priority];
        backlog.open.is_some() || backlog.batches.iter().any(SweptBatch::is_being_written)
    }

    /// Whether the spool knows how far delivery came, and has or refuses everything else, `held` frames included.
    pub(crate) fn is_flushed(&self, priority: usize, held: u64) -> bool {
        let backlog = &self.backlogs[priority];
        if let Some(left) = backlog.left_on_disk {
            return backlog.confirmed >= left.checkpoint;
        }
        let written = held == 0 && backlog.batches.iter().all(|batch| batch.synced);
        let given_up = backlog.refusing || self.disk_failed;
        let is_confirmed = backlog.confirmed >= backlog.checkpoint() || backlog.is_checkpoint_held();
        is_confirmed && backlog.in_frames == 0 && !self.is_writing(priority) && (written || given_up)
    }

    /// The ids of the batches that are not on disk.
    pub(crate) fn unsynced(&self, priority: usize) -> Vec<u64> {
        let backlog = &self.backlogs[priority];
        let listed = backlog.batches.iter().filter(|batch| !batch.synced).map(|batch| batch.summary.id);
        listed.chain([backlog.next_id]).collect()
    }

    pub(crate) fn disk_failed(&self) -> bool {
        self.disk_failed
    }

    /// Writes nothing more. Each priority is [reopened](Self::reopen) once the spool has given its batches back.
    pub(crate) fn give_up_on_disk(&mut self) {
        self.disk_failed = true;
        for priority in self.sweeping.iter() {
            let backlog = &mut self.backlogs[priority];
            backlog.retry_at = None;
            if let Some(open) = backlog.open.take() {
                let summary = open.summary;
                backlog.batches.push_back(SweptBatch { body: Some(open), ..SweptBatch::new(summary) });
                backlog.next_id += 1;
            }
        }
    }

    /// Lets a closing priority send what is not on disk. What is on disk stays there, and is overtaken.
    /// Says whether that has happened now.
    pub(crate) fn reopen(&mut self, priority: usize) -> bool {
        let is_ready = self.disk_failed && self.backlogs[priority].in_frames == 0 && !self.is_writing(priority);
        if !self.closing.contains(priority) || !is_ready {
            return false;
        }
        let backlog = &mut self.backlogs[priority];
        let mut left = LeftOnDisk { messages: 0, checkpoint: backlog.checkpoint() };
        if backlog.awaits_copy() {
            left.checkpoint = backlog.requested;
        }
        backlog.batches.retain_mut(|batch| {
            if batch.synced {
                left.messages += u64::from(batch.summary.messages - batch.summary.taken);
                backlog.buffers.reading -= usize::from(batch.body.is_some());
                self.free_buffers.extend(batch.body.take());
            }
            !batch.synced
        });
        backlog.left_on_disk = Some(left);
        backlog.cursor = None;
        backlog.unfinished = None;
        self.closing.remove(priority);
        self.retire_batches(priority);
        true
    }
}
