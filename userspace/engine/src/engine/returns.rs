//! Swept messages on their way back from the spool into frames.

use super::Engine;
use crate::account::Reason;
use crate::class::{Class, RETURNED};
use crate::direction::Direction;
use crate::limits::BATCH;
use crate::packet::Packet;
use crate::pool::{FrameCache, Memory, Message};
use crate::sweep::batch::{MAX_RECORD, Record};

impl Engine {
    pub(super) fn returned_class(&self, priority: usize) -> Class {
        Class::new(self.backend, Direction::Receive, priority, RETURNED, 0)
    }

    /// Copies the oldest batch's next messages into frames. They take their turns together, in the order of the batch.
    pub(super) fn load_returned<M: Memory>(&mut self, priority: usize, frames: &mut FrameCache<M>) {
        let class = self.returned_class(priority);
        let chains = &self.directions.receive.chains;
        let waiting = chains.find(class).map_or(0, |queue| chains.queue(queue).chain.len());
        for _ in waiting as usize..BATCH {
            // Long messages would take a floor's worth far beyond the share.
            let floor = if self.holds_long() { 1 } else { self.floor };
            let under_pressure = self.thresholds.inhibits(priority, Direction::Receive);
            if under_pressure && u64::from(self.spool.in_frames(priority)) >= floor {
                return;
            }
            // A record is taken only when there is a frame for it.
            let Some(frame) = frames.take() else { return };
            frames.free(frame);
            let Some(Record { arrived, bytes }) = self.spool.next_record(priority) else { return };
            if let Some(message) = (bytes.len() <= MAX_RECORD).then(|| frames.store(bytes)).flatten() {
                if frames.is_long(&message) {
                    self.hold_continuations(self.metadata.view().size(&message));
                }
                self.hold(self.metadata.view().label(message, class, arrived), class);
            } else {
                self.directions.receive.accounts[priority].dropped[Reason::SendFailed as usize] += 1;
                self.complete_returned(priority);
            }
        }
    }

    /// Frees the frames of returned messages that still wait. Their batch has them.
    pub(super) fn unload_returned<M: Memory>(&mut self, priority: usize, frames: &mut FrameCache<M>) {
        let class = self.returned_class(priority);
        let mut count = 0;
        // Those whose batch is gone have nowhere to go, and would keep a closing engine waiting.
        while self.spool.closing().contains(priority)
            && self.spool.is_first_dropped(priority)
            && let Some(queue) = self.directions.receive.chains.find(class)
            && let Some(frame) = self.directions.receive.chains.pop(queue)
        {
            self.drop_held(frame, Reason::Shutdown, frames);
        }
        while self.spool.can_take_back(priority)
            && let state = &mut self.directions.receive
            && let Some(frame) = state.chains.find(class).and_then(|queue| state.chains.pop(queue))
        {
            state.counts[priority].held -= 1;
            self.release_continuations(&frame, frames);
            self.thresholds.release(1);
            frames.free(frame);
            count += 1;
        }
        self.spool.take_back(priority, count);
    }

    /// A returned message was delivered or dropped.
    #[cold]
    pub(super) fn complete_returned(&mut self, priority: usize) {
        if self.spool.note_completed(priority) {
            self.retire_batches(priority);
        }
    }

    /// Counts the messages that came from the disk as served to their own sources.
    pub(super) fn count_returned<M: Memory>(&mut self, priority: usize, frames: &FrameCache<M>, served: &[Message]) {
        for message in served {
            if self.metadata.view().of(&message.frame).class().group() == RETURNED {
                self.spool.note_dequeued(priority);
                let group = self.source_of(message, frames).group();
                self.directions.receive.chains.count_served(priority, group, 1);
            }
        }
    }

    /// The class that a request had on arrival, which one from the disk has lost.
    pub(super) fn source_of<M: Memory>(&self, message: &Message, frames: &FrameCache<M>) -> Class {
        let class = self.metadata.view().of(&message.frame).class();
        match (class.group() == RETURNED).then(|| Packet::parse_start(frames.memory.message(message)).ok()).flatten() {
            Some(packet) => {
                self.router.class_at(self.backend, Direction::Receive, packet.source()).with_priority(class.priority())
            }
            None => class,
        }
    }
}
