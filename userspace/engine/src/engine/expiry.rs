//! Dropping what has outlived `max_age`, a few queues at a time. A message that is due to leave is always checked.

use super::Engine;
use crate::account::Reason;
use crate::frame::Memory;
use crate::pool::Frames;

/// Nanoseconds from the start of one round of the queues to the next.
const INTERVAL: u64 = 50_000_000;
/// The most queues looked at, and messages dropped, in one step.
const STEP: u32 = 1024;

#[derive(Default)]
pub(super) struct Expiry {
    /// When the last round began.
    began: u64,
    /// During a round, the side and the queue that it has come to.
    place: Option<(usize, u32)>,
}

impl Engine {
    /// Starts a round if one is due, and takes a step.
    pub(super) fn start_expiry<M: Memory>(&mut self, now: u64, frames: &mut Frames<M>) {
        let is_due = self.expiry.place.is_none() && now >= self.expiry.began + INTERVAL;
        if is_due && self.max_age.iter().any(|&age| age != u64::MAX) {
            self.expiry = Expiry { began: now, place: Some((0, 0)) };
            self.expire_swept(now);
        }
        self.expire(frames);
    }

    /// Takes the next step of a round, and says whether there is more to do.
    #[inline]
    pub(super) fn expire<M: Memory>(&mut self, frames: &mut Frames<M>) -> bool {
        self.expiry.place.is_some() && self.expiry_step(frames)
    }

    fn expiry_step<M: Memory>(&mut self, frames: &mut Frames<M>) -> bool {
        self.sort();
        for _ in 0..STEP {
            let Some((side, queue)) = self.expiry.place else { break };
            let chains = &mut self.sides[side].chains;
            let is_expired = chains.queue(queue).chain.peek(self.links.view(), |_, link| {
                link.arrived() < self.expiry.began.saturating_sub(self.max_age[link.class().priority()])
            });
            if is_expired == Some(true) {
                let frame = chains.pop(queue).expect("it holds a message");
                self.drop_held(frame, Reason::Expired, frames);
            } else if chains.numbers().contains(&(queue + 1)) {
                self.expiry.place = Some((side, queue + 1));
            } else {
                self.expiry.place = (side + 1 < self.sides.len()).then_some((side + 1, 0));
            }
        }
        self.expiry.place.is_some()
    }
}
