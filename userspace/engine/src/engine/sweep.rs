//! The monitor, and the way of messages between the receive chains and the spool.
//!
//! A source always gives up its oldest messages. What it keeps becomes its tail, which takes no turns until the last
//! batch with a message of its bucket has been delivered. That alone keeps each flow in order.

use super::Engine;
use crate::account::Reason;
use crate::batch::{Record, Report, Request, Summary};
use crate::class::{Class, Direction, RETURNED, members};
use crate::frame::{MAX_MESSAGE, Memory};
use crate::pool::Frames;
use crate::settings::nanos;

const RECEIVE: usize = Direction::Receive as usize;
/// A queue that nobody has read from for this long is swept whole.
const UNREAD: u64 = 1_000_000_000;
/// The most messages that one call of [`Engine::sweep`] copies.
const STEP: usize = 256;

impl Engine {
    /// Takes over what the spool held at start: its batches in order, the next free id, and the messages lost to damage.
    pub fn adopt(&mut self, priority: usize, batches: &[Summary], next_id: u64, damaged: u64) {
        let account = &mut self.sides[RECEIVE].accounts[priority];
        account.offered += batches.iter().map(|batch| u64::from(batch.messages - batch.taken)).sum::<u64>();
        account.add_lost(Reason::SpoolDamaged, damaged);
        self.spooled.adopt(priority, batches, next_id);
    }

    /// The next thing to ask of the spool, with the priority that it concerns.
    #[inline]
    pub fn next_request(&mut self) -> Option<(usize, Request)> {
        self.spooled.requests.pop_front()
    }

    /// Takes the spool's word on a priority.
    pub fn report(&mut self, priority: usize, report: Report) {
        match self.spooled.report(priority, report) {
            Some((ids, reason)) => self.drop_swept(priority, reason, |batch| ids.contains(&batch.id)),
            None => self.settle(priority),
        }
    }

    /// The set of priorities that have messages in the spool.
    pub fn swept_priorities(&self) -> u64 {
        self.spooled.backlog()
    }

    /// Carries out some of the sweeping and expiry that is due, and says whether more could be done at once.
    #[inline]
    pub fn sweep<M: Memory>(&mut self, frames: &mut Frames<M>) -> bool {
        self.expire(frames) | (self.spooled.sweeping() != 0 && self.sweep_step(frames))
    }

    fn sweep_step<M: Memory>(&mut self, frames: &mut Frames<M>) -> bool {
        // Starting well before the first inhibit leaves the rest of the pool to ride out a slow sync.
        let first_inhibit = self.thresholds.of(self.max_age.len() - 1, Direction::Receive).start;
        let pressed = self.thresholds.idle() <= first_inhibit.midpoint(self.frames);
        let keep = self.spooled.policy.keep;
        let mut left = STEP;
        for priority in members(self.spooled.sweeping()) {
            let held = self.sides[RECEIVE].counts[priority].held;
            if self.spooled.plan(priority).is_empty() && pressed && held > 4 * u64::from(keep) + 2 * self.floor {
                self.sort();
                let [head, tail] = self.lengths(priority);
                self.plan(priority, [head.saturating_sub(keep), tail.saturating_sub(keep)]);
            }
            while left > 0
                && self.spooled.takes(priority)
                && let Some((class, wanted)) = self.spooled.plan(priority).pop()
            {
                let mut swept = 0;
                while swept < wanted && left > 0 && self.sweep_oldest_of(class, frames) {
                    swept = swept + 1;
                    left = left - 1;
                }
                if swept < wanted && self.sides[RECEIVE].chains.find(class).is_some() {
                    self.spooled.plan(priority).push((class, wanted - swept));
                } else if self.spooled.plan(priority).is_empty() && !pressed {
                    self.spooled.seal(priority);
                }
            }
        }
        left == 0
    }

    fn sweep_oldest_of<M: Memory>(&mut self, class: Class, frames: &mut Frames<M>) -> bool {
        self.sort();
        self.sides[RECEIVE].chains.find(class).is_some_and(|queue| self.sweep_oldest(queue, frames))
    }

    /// Copies a receive queue's oldest message into the open batch and frees its frame, if the spool takes it.
    pub(super) fn sweep_oldest<M: Memory>(&mut self, queue: u32, frames: &mut Frames<M>) -> bool {
        let side = &mut self.sides[RECEIVE];
        let queue = side.chains.first_to_sweep(queue);
        let class = side.chains.queue(queue).class;
        if !self.spooled.takes(class.priority()) {
            return false;
        }
        side.chains.set_behind(queue, true);
        let frame = side.chains.pop(queue).expect("a queue in use holds a message");
        let link = self.links.view().of(&frame);
        let message = link.message(frame);
        let bytes = if link.further().is_none() {
            frames.memory.message(&message)
        } else {
            self.whole.clear();
            frames.copy(&message, &mut self.whole);
            &self.whole
        };
        self.spooled.append(class, Record { arrived: link.arrived(), bytes });
        side.counts[class.priority()].held -= 1;
        self.release_further(&message.frame, frames);
        self.thresholds.release(1);
        frames.free(message.frame);
        true
    }

    /// How many messages of a priority take turns, and how many wait behind the spool.
    fn lengths(&self, priority: usize) -> [u32; 2] {
        let mut lengths = [0; 2];
        self.sides[RECEIVE]
            .chains
            .queues_at(priority)
            .for_each(|queue| lengths[usize::from(queue.behind)] += queue.chain.len());
        lengths
    }

    /// Plans to sweep up to so many messages from the head and from the tail, by levelling the longest queues.
    fn plan(&mut self, priority: usize, most: [u32; 2]) {
        let plan = self.spooled.plan(priority);
        plan.clear();
        for (behind, most) in [false, true].into_iter().zip(most).filter(|&(_, most)| most > 0) {
            let first = plan.len();
            let room = plan.capacity() - plan.len();
            let queues = self.sides[RECEIVE].chains.queues_at(priority).filter(|queue| queue.behind == behind);
            plan.extend(queues.take(room).map(|queue| (queue.class, queue.chain.len())));
            let above = |level: u32| plan[first..].iter().map(|(_, len)| len.saturating_sub(level)).sum::<u32>();
            let mut level = 0;
            let mut step = above(0).next_power_of_two();
            while step > 0 {
                level += if above(level + step - 1) > most { step } else { 0 };
                step /= 2;
            }
            // When every queue is as long as the others, they all give up one more.
            let level = if above(level) == 0 { level.saturating_sub(1) } else { level };
            plan[first..].iter_mut().for_each(|(_, len)| *len = len.saturating_sub(level));
        }
        plan.retain(|&(_, wanted)| wanted > 0);
    }

    /// Asks of each sweeping priority whether it is served well enough.
    pub(super) fn monitor<M: Memory>(&mut self, now: u64, frames: &mut Frames<M>) {
        let policy = self.spooled.policy;
        let due = now >= self.spooled.next_look;
        if due {
            self.spooled.next_look = now.saturating_add(nanos(policy.interval));
        }
        for priority in members(self.spooled.sweeping()) {
            self.spooled.tend(priority, now);
            let closing = self.spooled.closing() >> priority & 1 != 0;
            // What is swept during a move lands among older messages, so it waits unless the pool is pressed.
            if !closing && !self.spooled.moving(priority).is_empty() {
                self.spooled.plan(priority).clear();
                continue;
            }
            let idle = self.sides[RECEIVE].counts[priority].held == 0 && self.spooled.backlog() >> priority & 1 == 0;
            let unread = self.spooled.unread_for(priority, idle, now) >= UNREAD;
            if unread {
                self.spooled.note_unread(priority);
            }
            if closing || (unread && due) {
                self.send_back(priority, frames);
                self.plan(priority, [u32::MAX; 2]);
            }
            if self.spooled.reopen(priority) {
                self.release_tails(priority);
            }
            if !due {
                continue;
            }
            let [head, tail] = self.lengths(priority);
            let taken = self.spooled.interval_taken(priority);
            let starved = |length: u32| length > policy.limit && taken / 2 < length;
            if !(closing || unread) && (starved(head) || starved(tail)) {
                let from_head = if taken > 0 { taken.div_ceil(2) } else { head.saturating_sub(policy.keep) };
                let from_tail = tail.saturating_sub(policy.keep);
                self.plan(priority, [from_head * u32::from(starved(head)), from_tail * u32::from(starved(tail))]);
            }
        }
    }

    pub(super) fn returned_class(&self, priority: usize) -> Class {
        Class::new(self.backend, Direction::Receive, priority, RETURNED, 0)
    }

    /// Copies the oldest batch's next messages into frames. They take their turns together, in the order of the batch.
    pub(super) fn bring_back<M: Memory>(&mut self, priority: usize, frames: &mut Frames<M>) {
        let class = self.returned_class(priority);
        let chains = &self.sides[RECEIVE].chains;
        let waiting = chains.find(class).map_or(0, |queue| chains.queue(queue).chain.len());
        for _ in waiting as usize..crate::BATCH {
            // Long messages would take a floor's worth far beyond the share.
            let floor = if self.further > 0 { 1 } else { self.floor };
            let pressed = self.thresholds.inhibits(priority, Direction::Receive);
            if pressed && u64::from(self.spooled.out(priority)) >= floor {
                return;
            }
            // A record is taken only when there is a frame for it.
            let Some(frame) = frames.take() else { return };
            frames.free(frame);
            let longest = self.spooled.longest;
            let Some(Record { arrived, bytes }) = self.spooled.next_record(priority) else { return };
            if let Some(message) = (bytes.len() <= longest).then(|| frames.store(bytes)).flatten() {
                let further = bytes.len().saturating_sub(1) / MAX_MESSAGE;
                self.hold_further(further as u32);
                self.hold(self.links.view().label(message, class, arrived), class);
            } else {
                self.sides[RECEIVE].accounts[priority].dropped[Reason::SendFailed as usize] += 1;
                self.returned_left(priority);
            }
        }
    }

    /// Frees the frames of returned messages that still wait. Their batch has them.
    fn send_back<M: Memory>(&mut self, priority: usize, frames: &mut Frames<M>) {
        let class = self.returned_class(priority);
        let mut count = 0;
        // Those whose batch is gone have nowhere to go, and would keep a closing engine waiting.
        while self.spooled.closing() >> priority & 1 != 0
            && self.spooled.is_cut(priority)
            && let Some(queue) = self.sides[RECEIVE].chains.find(class)
            && let Some(frame) = self.sides[RECEIVE].chains.pop(queue)
        {
            self.drop_held(frame, Reason::Shutdown, frames);
        }
        while self.spooled.can_take_back(priority)
            && let side = &mut self.sides[RECEIVE]
            && let Some(frame) = side.chains.find(class).and_then(|queue| side.chains.pop(queue))
        {
            side.counts[priority].held -= 1;
            self.release_further(&frame, frames);
            self.thresholds.release(1);
            frames.free(frame);
            count += 1;
        }
        self.spooled.take_back(priority, count);
    }

    /// A returned message was delivered or dropped.
    #[cold]
    pub(super) fn returned_left(&mut self, priority: usize) {
        if self.spooled.note_left(priority) {
            self.settle(priority);
        }
    }

    /// Forgets the batches that are done, which may let tails take turns again.
    fn settle(&mut self, priority: usize) {
        if self.spooled.settle(priority) {
            self.release_tails(priority);
        }
    }

    pub(super) fn release_tails(&mut self, priority: usize) {
        self.sides[RECEIVE].chains.release_tails(priority, |key| !self.spooled.is_ahead_of(key));
    }

    /// Drops what has not yet returned of the batches that are `doomed`.
    pub(super) fn drop_swept(&mut self, priority: usize, reason: Reason, doomed: impl Fn(&Summary) -> bool) {
        if self.spooled.sweeping() >> priority & 1 != 0 {
            self.sides[RECEIVE].accounts[priority].dropped[reason as usize] += self.spooled.cut(priority, doomed);
            self.settle(priority);
        }
    }

    /// A batch goes once its newest message is too old. Older ones in a batch that stays are dropped as they return.
    pub(super) fn expire_swept(&mut self, now: u64) {
        for priority in members(self.spooled.backlog()) {
            let oldest = now.saturating_sub(self.max_age[priority]);
            if self.spooled.first(priority).is_some_and(|batch| batch.newest < oldest) {
                self.drop_swept(priority, Reason::Expired, |batch| batch.newest < oldest);
            }
        }
    }
}
