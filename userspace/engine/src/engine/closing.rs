//! How an engine stops.

use super::Engine;
use crate::account::Reason;
use crate::direction::PerDirection;
use crate::pool::{FrameCache, Memory};
use crate::set::PrioritySet;

impl Engine {
    /// From now on the sweeping priorities send nothing, and all that they hold goes to the spool.
    pub fn close(&mut self) {
        self.spool.close();
    }

    /// Whether a closed engine has delivered all that it ever will.
    pub fn has_delivered(&self) -> bool {
        let PerDirection { receive, transmit } = &self.directions;
        let sending = if self.paused { PrioritySet::EMPTY } else { !self.spool.closing() };
        let is_empty = |priority: usize| receive.counts[priority].held == 0 && !self.spool.swept().contains(priority);
        let will_reopen = self.spool.disk_failed() && !self.spool.closing().is_empty() && !self.paused;
        sending.iter().all(is_empty) && !will_reopen && transmit.counts.iter().all(|counts| counts.held == 0)
    }

    /// Whether a closed engine still waits for the disk to take a batch.
    pub fn is_writing(&self) -> bool {
        self.spool.sweeping().iter().any(|priority| self.spool.is_writing(priority))
    }

    /// Whether messages that the disk would take still wait in a closed engine's chains.
    pub fn has_more_to_sweep(&self) -> bool {
        let chains = &self.directions.receive.chains;
        let is_waiting =
            |priority: usize| chains.ready().contains(priority) || chains.queues_at(priority).next().is_some();
        (self.spool.closing() - self.spool.refusing()).iter().any(is_waiting)
    }

    /// Whether the disk refuses what a closed engine gives it.
    pub fn is_refused(&self) -> bool {
        !self.spool.refusing().is_empty()
    }

    /// A closed engine writes no more. Once the spool has answered every write, it sends what is not on disk.
    pub fn give_up_on_disk(&mut self) {
        self.spool.give_up_on_disk();
    }

    /// Whether a closed engine has put all on disk that the spool will take.
    pub fn has_swept(&self) -> bool {
        let held = |priority: usize| self.directions.receive.counts[priority].held;
        self.spool.sweeping().iter().all(|priority| self.spool.is_flushed(priority, held(priority)))
    }

    /// Drops whatever is still only in memory.
    pub fn abandon<M: Memory>(&mut self, frames: &mut FrameCache<M>) {
        self.drop_waiting(Reason::Shutdown, 0, frames);
        for priority in 0..self.priorities() {
            let unsynced = self.spool.unsynced(priority);
            self.drop_swept(priority, Reason::Shutdown, |batch| unsynced.contains(&batch.id));
        }
    }
}
