//! Moving messages from the receive chains to the spool, and acting on what the spool reports.
//!
//! A source always gives up its oldest messages. What it keeps becomes its tail, which takes no turns until the last
//! batch with a message of its bucket has been delivered. That alone keeps each flow in order.

use super::Engine;
use crate::account::Reason;
use crate::class::Class;
use crate::direction::Direction;
use crate::pool::{FrameCache, Memory};
use crate::set::PrioritySet;
use crate::sweep::batch::{BatchSummary, Record, SpoolReport, SpoolRequest};
use crate::sweep::{LostBatches, PlannedSweep};

/// The most frames that one call of [`Engine::sweep`] copies.
const STEP: usize = 256;

impl Engine {
    /// Takes over what the spool held at start: its batches in order, the next free id, and the messages lost to damage.
    pub fn adopt(&mut self, priority: usize, batches: &[BatchSummary], next_id: u64, damaged: u64) {
        let account = &mut self.directions.receive.accounts[priority];
        account.offered += batches.iter().map(|batch| u64::from(batch.messages - batch.taken)).sum::<u64>();
        account.add_lost(Reason::SpoolDamaged, damaged);
        self.spool.adopt(priority, batches, next_id);
    }

    /// The next thing to ask of the spool, with the priority that it concerns.
    #[inline]
    pub fn next_request(&mut self) -> Option<(usize, SpoolRequest)> {
        self.spool.requests.pop_front()
    }

    /// Takes the spool's report on a priority.
    pub fn report(&mut self, priority: usize, report: SpoolReport) {
        match self.spool.report(priority, report) {
            Some(LostBatches { ids, reason }) => self.drop_swept(priority, reason, |batch| ids.contains(&batch.id)),
            None => self.retire_batches(priority),
        }
    }

    /// The set of priorities that have messages in the spool.
    pub fn swept_priorities(&self) -> PrioritySet {
        self.spool.swept()
    }

    /// Carries out some of the sweeping and expiry that is due, and says whether more could be done at once.
    #[inline]
    pub fn sweep<M: Memory>(&mut self, frames: &mut FrameCache<M>) -> bool {
        let more_to_expire = self.expire(frames);
        let more_to_sweep = !self.spool.sweeping().is_empty() && self.sweep_step(frames);
        more_to_expire || more_to_sweep
    }

    fn sweep_step<M: Memory>(&mut self, frames: &mut FrameCache<M>) -> bool {
        // Starting well before the first inhibit leaves the rest of the pool to ride out a slow sync.
        let first_inhibit = self.thresholds.of(self.priorities() - 1, Direction::Receive).start;
        let under_pressure = self.thresholds.idle() <= first_inhibit.midpoint(self.frames);
        let keep = self.spool.policy.keep;
        let mut left = STEP;
        for priority in self.spool.sweeping().iter() {
            let held = self.directions.receive.counts[priority].held;
            if self.spool.plan(priority).is_empty() && under_pressure && held > 4 * u64::from(keep) + 2 * self.floor {
                self.plan_all_but_keep(priority);
            }
            while left > 0
                && self.spool.has_room(priority)
                && let Some(PlannedSweep { class, messages: wanted }) = self.spool.plan(priority).pop()
            {
                let mut swept = 0;
                while swept < wanted && left > 0 {
                    let continuations = self.continuations;
                    if !self.sweep_oldest_of(class, frames) {
                        break;
                    }
                    swept += 1;
                    left = left.saturating_sub(1 + (continuations - self.continuations) as usize);
                }
                if swept < wanted && self.directions.receive.chains.find(class).is_some() {
                    self.spool.plan(priority).push(PlannedSweep { class, messages: wanted - swept });
                } else if self.spool.plan(priority).is_empty() && !under_pressure {
                    self.spool.seal(priority);
                }
            }
        }
        left == 0
    }

    fn sweep_oldest_of<M: Memory>(&mut self, class: Class, frames: &mut FrameCache<M>) -> bool {
        self.sort();
        self.directions.receive.chains.find(class).is_some_and(|queue| self.sweep_oldest(queue, frames))
    }

    /// Copies a receive queue's oldest message into the open batch and frees its frame, if the spool takes it.
    pub(super) fn sweep_oldest<M: Memory>(&mut self, queue: u32, frames: &mut FrameCache<M>) -> bool {
        let state = &mut self.directions.receive;
        let queue = state.chains.first_to_sweep(queue);
        let class = state.chains.queue(queue).class;
        if !self.spool.has_room(class.priority()) {
            return false;
        }
        state.chains.set_tail(queue, true);
        let frame = state.chains.pop(queue).expect("a queue in use holds a message");
        let meta = self.metadata.view().of(&frame);
        let mut message = meta.message(frame);
        let bytes = frames.contiguous(&mut message, &mut self.scratch);
        self.spool.append(class, Record { arrived: meta.arrived(), bytes });
        state.counts[class.priority()].held -= 1;
        self.release_continuations(&message.frame, frames);
        self.thresholds.release(1);
        frames.free(message.frame);
        true
    }

    /// Forgets the batches that are done, which may let tails take turns again.
    pub(super) fn retire_batches(&mut self, priority: usize) {
        if self.spool.retire_batches(priority) {
            self.release_tails(priority);
        }
    }

    pub(super) fn release_tails(&mut self, priority: usize) {
        self.directions.receive.chains.release_tails(priority, |key| !self.spool.has_earlier(key));
    }

    /// Drops what has not yet returned of the batches that `is_dropped` picks.
    pub(super) fn drop_swept(&mut self, priority: usize, reason: Reason, is_dropped: impl Fn(&BatchSummary) -> bool) {
        if self.spool.sweeping().contains(priority) {
            self.directions.receive.accounts[priority].dropped[reason as usize] +=
                self.spool.drop_batches(priority, is_dropped);
            self.retire_batches(priority);
        }
    }
}
