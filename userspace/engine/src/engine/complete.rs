//! How a held message ends: delivered, dropped, or put back to be sent again.

use super::Engine;
use crate::account::Reason;
use crate::class::{Class, RETURNED};
use crate::direction::Direction;
use crate::pool::{Frame, FrameCache, Memory};
use crate::queue::MAIN_LANE;
use crate::sweep::batch::Record;

impl Engine {
    /// Ends the account of `count` messages that were held: delivered, or dropped for a reason. They are of one kind.
    #[inline]
    pub(crate) fn complete(&mut self, class: Class, count: u32, outcome: Result<(), Reason>) {
        let state = &mut self.directions[class.direction()];
        state.counts[class.priority()].held -= u64::from(count);
        match outcome {
            Ok(()) => state.counts[class.priority()].delivered += u64::from(count),
            Err(reason) => state.accounts[class.priority()].dropped[reason as usize] += u64::from(count),
        }
        self.thresholds.release(count);
        if class.group() == RETURNED {
            for _ in 0..count {
                self.complete_returned(class.priority());
            }
        }
    }

    pub(super) fn drop_held<M: Memory>(&mut self, frame: Frame, reason: Reason, frames: &mut FrameCache<M>) {
        let frame = self.note_loss(frame, reason, frames);
        self.release_continuations(&frame, frames);
        self.complete(self.metadata.view().of(&frame).class(), 1, Err(reason));
        frames.free(frame);
    }

    /// Drops what waits in memory at `first` and every less urgent priority.
    pub(super) fn drop_waiting<M: Memory>(&mut self, reason: Reason, first: usize, frames: &mut FrameCache<M>) {
        self.sort();
        for direction in Direction::BOTH {
            for queue in self.directions[direction].chains.queue_ids() {
                while self.directions[direction].chains.queue(queue).class.priority() >= first
                    && let Some(frame) = self.directions[direction].chains.pop(queue)
                {
                    self.drop_held(frame, reason, frames);
                }
            }
        }
    }

    /// Drops what waits at `first` and every less urgent priority, in memory and on disk. Says how many that was.
    pub fn discard<M: Memory>(&mut self, first: usize, frames: &mut FrameCache<M>) -> u64 {
        let before = self.discarded();
        self.drop_waiting(Reason::Discarded, first, frames);
        for priority in first..self.priorities() {
            self.drop_swept(priority, Reason::Discarded, |_| true);
        }
        self.discarded() - before
    }

    fn discarded(&self) -> u64 {
        let accounts = self.directions.iter().flat_map(|state| &state.accounts);
        accounts.map(|account| account.dropped[Reason::Discarded as usize]).sum()
    }

    /// Takes back a message that was dequeued, behind those that its source has waiting.
    pub(crate) fn put_back<M: Memory>(&mut self, frame: Frame, frames: &mut FrameCache<M>) {
        let meta = self.metadata.view().of(&frame);
        let class = meta.class();
        let mut message = meta.message(frame);
        let group = self.source_of(&message, frames).group();
        if class.group() == RETURNED {
            let bytes = frames.contiguous(&mut message, &mut self.scratch);
            self.spool.note_unfinished(class.priority(), Record { arrived: meta.arrived(), bytes });
        }
        let chains = &mut self.directions[class.direction()].chains;
        chains.sort();
        chains.count_served(class.priority(), group, -1);
        chains.push(message.frame, class, || self.spool.has_earlier(class));
    }

    /// Takes back a request that did not arrive, ahead of all that its source has waiting in `lane`.
    pub(crate) fn retry<M: Memory>(&mut self, frame: Frame, lane: usize, frames: &mut FrameCache<M>) {
        let meta = self.metadata.view().of(&frame);
        let class = meta.class();
        let mut message = meta.message(frame);
        let source = self.source_of(&message, frames);
        let is_returned = class.group() == RETURNED;
        if is_returned {
            let bytes = frames.contiguous(&mut message, &mut self.scratch);
            self.spool.note_unfinished(class.priority(), Record { arrived: meta.arrived(), bytes });
            self.spool.note_put_back(class.priority());
        }
        let chains = &mut self.directions.receive.chains;
        chains.sort();
        chains.count_served(class.priority(), source.group(), -1);
        chains.push_front(message.frame, class.in_lane(if is_returned { MAIN_LANE } else { lane }));
    }
}
