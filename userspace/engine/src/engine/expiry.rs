//! Dropping what has outlived `max_age`, a few queues at a time. A message that is due to leave is always checked.

use super::Engine;
use crate::account::Reason;
use crate::direction::Direction;
use crate::pool::{FrameCache, Memory};

/// Nanoseconds from the start of one round of the queues to the next.
const INTERVAL: u64 = 50_000_000;
/// The most queues looked at, and messages dropped, in one step.
const STEP: u32 = 1024;

#[derive(Default)]
pub(super) struct ExpiryScan {
    /// When the last round began.
    began: u64,
    /// Set during a round.
    cursor: Option<ScanCursor>,
}

/// The queue that a round has come to.
#[derive(Clone, Copy)]
struct ScanCursor {
    direction: Direction,
    queue: u32,
}

impl Engine {
    /// Starts a round if one is due, and takes a step.
    pub(super) fn start_expiry<M: Memory>(&mut self, now: u64, frames: &mut FrameCache<M>) {
        let is_due = self.expiry.cursor.is_none() && now >= self.expiry.began + INTERVAL;
        if is_due && self.max_age.iter().any(|&age| age != u64::MAX) {
            self.expiry =
                ExpiryScan { began: now, cursor: Some(ScanCursor { direction: Direction::Receive, queue: 0 }) };
            self.expire_swept(now);
        }
        self.expire(frames);
    }

    /// Takes the next step of a round, and says whether there is more to do.
    #[inline]
    pub(super) fn expire<M: Memory>(&mut self, frames: &mut FrameCache<M>) -> bool {
        self.expiry.cursor.is_some() && self.expiry_step(frames)
    }

    fn expiry_step<M: Memory>(&mut self, frames: &mut FrameCache<M>) -> bool {
        self.sort();
        for _ in 0..STEP {
            let Some(ScanCursor { direction, queue }) = self.expiry.cursor else { break };
            let chains = &mut self.directions[direction].chains;
            let is_expired = chains.queue(queue).chain.peek(self.metadata.view(), |_, meta| {
                meta.arrived() < self.expiry.began.saturating_sub(self.max_age[meta.class().priority()])
            });
            if is_expired == Some(true) {
                let frame = chains.pop(queue).expect("it holds a message");
                self.drop_held(frame, Reason::Expired, frames);
            } else if chains.queue_ids().contains(&(queue + 1)) {
                self.expiry.cursor = Some(ScanCursor { direction, queue: queue + 1 });
            } else if direction == Direction::Receive {
                self.expiry.cursor = Some(ScanCursor { direction: Direction::Transmit, queue: 0 });
            } else {
                self.expiry.cursor = None;
            }
        }
        self.expiry.cursor.is_some()
    }

    /// A batch goes once its newest message is too old. Older ones in a batch that stays are dropped as they return.
    fn expire_swept(&mut self, now: u64) {
        for priority in self.spool.swept().iter() {
            let oldest = now.saturating_sub(self.max_age[priority]);
            if self.spool.first(priority).is_some_and(|batch| batch.newest < oldest) {
                self.drop_swept(priority, Reason::Expired, |batch| batch.newest < oldest);
            }
        }
    }
}
