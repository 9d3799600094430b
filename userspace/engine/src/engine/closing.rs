//! How an engine stops.

use super::Engine;
use crate::account::Reason;
use crate::class::{Direction, members};
use crate::frame::Memory;
use crate::pool::Frames;

impl Engine {
    /// From now on the sweeping priorities send nothing, and all that they hold goes to the spool.
    pub fn close(&mut self) {
        self.spooled.close();
    }

    /// Whether a closed engine has delivered all that it ever will.
    pub fn has_delivered(&self) -> bool {
        let [receive, transmit] = &self.sides;
        let sending = if self.paused { 0 } else { !self.spooled.closing() };
        let is_empty =
            |priority: usize| receive.counts[priority].held == 0 && self.spooled.backlog() >> priority & 1 == 0;
        let will_reopen = self.spooled.disk_failed() && self.spooled.closing() != 0 && !self.paused;
        members(sending).all(is_empty) && !will_reopen && transmit.counts.iter().all(|counts| counts.held == 0)
    }

    /// Whether a closed engine still waits for the disk to take a batch.
    pub fn is_writing(&self) -> bool {
        members(self.spooled.sweeping()).any(|priority| self.spooled.is_writing(priority))
    }

    /// Whether messages that the disk would take still wait in a closed engine's chains.
    pub fn has_more_to_sweep(&self) -> bool {
        let chains = &self.sides[Direction::Receive as usize].chains;
        let is_waiting =
            |priority: usize| chains.ready() >> priority & 1 != 0 || chains.queues_at(priority).next().is_some();
        members(self.spooled.closing() & !self.spooled.refusing()).any(is_waiting)
    }

    /// Whether the disk refuses what a closed engine gives it.
    pub fn is_refused(&self) -> bool {
        self.spooled.refusing() != 0
    }

    /// A closed engine writes no more. Once the spool has answered every write, it sends what is not on disk.
    pub fn give_up_on_disk(&mut self) {
        self.spooled.give_up_on_disk();
    }

    /// Whether a closed engine has put all on disk that the spool will take.
    pub fn has_swept(&self) -> bool {
        let held = |priority: usize| self.sides[Direction::Receive as usize].counts[priority].held;
        members(self.spooled.sweeping()).all(|priority| self.spooled.is_settled(priority, held(priority)))
    }

    /// Drops whatever is still only in memory.
    pub fn abandon<M: Memory>(&mut self, frames: &mut Frames<M>) {
        self.drop_waiting(Reason::Shutdown, 0, frames);
        for priority in 0..self.max_age.len() {
            let unsynced = self.spooled.unsynced(priority);
            self.drop_swept(priority, Reason::Shutdown, |batch| unsynced.contains(&batch.id));
        }
    }
}
