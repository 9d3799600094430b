//! Keeping the spool within its size: deleting delivered segments, and evicting those of less urgent queues.

use std::cmp::Reverse;
use std::io;

use floodway_engine::batch::SpoolReport;

use super::DiskWriter;
use crate::disk::files;
use crate::disk::folder::DiskThread;
use crate::disk::segment::SegmentName;
use crate::mutex::lock;
use crate::shared::SpoolQueueState;

/// When a checkpoint syncs a queue's cursor.
#[derive(Clone, Copy, PartialEq)]
pub enum CursorSync {
    BeforeDeleting,
    /// Also when there is nothing to delete.
    IfChanged,
}

/// A segment that could be evicted. The least goes first: that of the least urgent queue, and then the oldest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EvictionCandidate {
    rank: Reverse<usize>,
    oldest: u64,
    queue: usize,
    segment: SegmentName,
}

impl DiskWriter<'_> {
    /// Checkpoints every queue, even after a failure, and returns the first error.
    pub(super) fn checkpoint_all(&mut self, sync: CursorSync) -> io::Result<()> {
        let results: Vec<_> = (0..self.queues.len()).map(|queue| self.checkpoint(queue, sync)).collect();
        results.into_iter().collect()
    }

    /// Syncs a queue's cursor, and deletes its segments that hold nothing undelivered.
    fn checkpoint(&mut self, queue: usize, sync: CursorSync) -> io::Result<()> {
        let queue_files = &mut self.queues[queue];
        let SpoolQueueState { folder, catalog } = &self.shared.queues[queue];
        let awaited = queue_files.open.as_ref().filter(|_| !queue_files.pending.is_empty()).map(|open| open.name);
        let mut catalog = lock(catalog);
        let names = queue_files.segments.keys().copied();
        let dead: Vec<_> = names.filter(|&name| !catalog.is_live(name) && Some(name) != awaited).collect();
        let cursor_is_due = sync == CursorSync::IfChanged && catalog.generation() != queue_files.synced;
        if dead.is_empty() && !cursor_is_due {
            return Ok(());
        }
        let cursor = catalog.snapshot();
        drop(catalog);
        self.shared.health.begin_step(DiskThread::Writer);
        if !self.shared.directory.is_locked()? {
            return Ok(());
        }
        // The cursor goes first, or a power cut would make the deleted segments look lost. If it fails they go all
        // the same: that may be what frees the disk.
        let saved = unless_gone(folder.save_cursor(DiskThread::Writer, cursor).and_then(|file| file.sync_data()));
        for name in dead {
            self.shared.health.begin_step(DiskThread::Writer);
            queue_files.open.take_if(|open| open.name == name);
            unless_gone(std::fs::remove_file(name.path(folder)))?;
            self.used -= queue_files.segments.remove(&name).map_or(0, |usage| usage.bytes);
        }
        saved?;
        queue_files.synced = cursor.generation.get();
        Ok(())
    }

    /// Whether `bytes` more fit, if need be at the cost of less urgent queues. Nothing is evicted in vain.
    pub(super) fn make_room(&mut self, queue: usize, bytes: u64) -> io::Result<bool> {
        if self.used + bytes > self.capacity {
            self.report_deleted_segments();
            self.checkpoint_all(CursorSync::BeforeDeleting)?;
        }
        while self.used + bytes > self.capacity {
            let Some(victim) = self.choose_eviction(queue, bytes) else {
                self.shared.health.record_full();
                return Ok(false);
            };
            self.commit(victim.queue);
            if self.shared.in_flight.is_recalled() {
                return Ok(false);
            }
            let evicted = lock(&self.shared.queues[victim.queue].catalog).evict(&[victim.segment]);
            let deleted = self.checkpoint(victim.queue, CursorSync::BeforeDeleting);
            for ids in evicted {
                (self.shared.report)(victim.queue, SpoolReport::Evicted { first: *ids.start(), last: *ids.end() });
            }
            deleted?;
            // The segment is still there if the folder has just changed hands.
            if self.queues[victim.queue].segments.contains_key(&victim.segment) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The next segment to evict for a queue's sake. `None` if evicting all that may go would not make `bytes` fit.
    fn choose_eviction(&self, queue: usize, bytes: u64) -> Option<EvictionCandidate> {
        let rank = self.queues[queue].rank;
        let less_urgent = self.queues.iter().enumerate().filter(|(_, other)| other.rank > rank);
        let evictable: u64 = less_urgent.clone().map(|(_, other)| other.bytes()).sum();
        let candidates = less_urgent.filter_map(|(queue, other)| {
            let (&segment, usage) = other.segments.first_key_value()?;
            Some(EvictionCandidate { rank: Reverse(other.rank), oldest: usage.oldest, queue, segment })
        });
        candidates.min().filter(|_| self.used - evictable + bytes <= self.capacity)
    }
}

/// A file that is not there needs neither deleting nor a cursor.
fn unless_gone(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if files::is_gone(&error) { Ok(()) } else { Err(error) })
}
