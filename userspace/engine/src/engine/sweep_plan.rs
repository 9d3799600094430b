//! Deciding which priorities to sweep, and how much of each queue.

use super::Engine;
use crate::pool::{FrameCache, Memory};
use crate::settings::nanos;
use crate::sweep::PlannedSweep;

/// A priority that nobody has read from for this long is swept whole.
const UNREAD: u64 = 1_000_000_000;

/// Numbers of one priority's messages in memory.
#[derive(Clone, Copy, Default)]
struct HeadAndTail {
    /// Those that take turns.
    head: u32,
    /// Those that wait for earlier ones in the spool.
    tail: u32,
}

impl HeadAndTail {
    const ALL: Self = Self { head: u32::MAX, tail: u32::MAX };
}

impl Engine {
    /// Asks of each sweeping priority whether it is served well enough.
    pub(super) fn monitor<M: Memory>(&mut self, now: u64, frames: &mut FrameCache<M>) {
        let policy = self.spool.policy;
        let due = now >= self.spool.next_check;
        if due {
            self.spool.next_check = now.saturating_add(nanos(policy.interval));
        }
        for priority in self.spool.sweeping().iter() {
            self.spool.flush_and_retry(priority, now);
            let closing = self.spool.closing().contains(priority);
            // What is swept during a move lands among older messages, so it waits unless the pool is under pressure.
            if !closing && !self.spool.moving(priority).is_empty() {
                self.spool.plan(priority).clear();
                continue;
            }
            let idle = self.directions.receive.counts[priority].held == 0 && !self.spool.swept().contains(priority);
            let unread = self.spool.unread_for(priority, idle, now) >= UNREAD;
            if unread {
                self.spool.note_unread(priority);
            }
            if closing || (unread && due) {
                self.unload_returned(priority, frames);
                self.plan_sweep(priority, HeadAndTail::ALL);
            }
            if self.spool.reopen(priority) {
                self.release_tails(priority);
            }
            if !due {
                continue;
            }
            let dequeued = self.spool.take_dequeued_count(priority);
            if !closing && !unread {
                self.plan_if_starved(priority, dequeued);
            }
        }
    }

    /// Plans a sweep of the head or the tail if it is long, and little was `dequeued` in the last interval.
    fn plan_if_starved(&mut self, priority: usize, dequeued: u32) {
        let policy = self.spool.policy;
        let HeadAndTail { head, tail } = self.lengths(priority);
        let is_starved = |length: u32| length > policy.limit && dequeued / 2 < length;
        if !is_starved(head) && !is_starved(tail) {
            return;
        }
        let mut most = HeadAndTail::default();
        if is_starved(head) {
            most.head = if dequeued > 0 { dequeued.div_ceil(2) } else { head.saturating_sub(policy.keep) };
        }
        if is_starved(tail) {
            most.tail = tail.saturating_sub(policy.keep);
        }
        self.plan_sweep(priority, most);
    }

    /// Plans to leave only `keep` messages in the head, and as many in the tail.
    pub(super) fn plan_all_but_keep(&mut self, priority: usize) {
        self.sort();
        let keep = self.spool.policy.keep;
        let HeadAndTail { head, tail } = self.lengths(priority);
        self.plan_sweep(priority, HeadAndTail { head: head.saturating_sub(keep), tail: tail.saturating_sub(keep) });
    }

    fn lengths(&self, priority: usize) -> HeadAndTail {
        let mut lengths = HeadAndTail::default();
        for queue in self.directions.receive.chains.queues_at(priority) {
            if queue.is_tail {
                lengths.tail += queue.chain.len();
            } else {
                lengths.head += queue.chain.len();
            }
        }
        lengths
    }

    /// Plans to sweep up to so many messages from the head and from the tail, the longest queues first.
    fn plan_sweep(&mut self, priority: usize, most: HeadAndTail) {
        let plan = self.spool.plan(priority);
        plan.clear();
        for (is_tail, most) in [(false, most.head), (true, most.tail)] {
            if most == 0 {
                continue;
            }
            let first = plan.len();
            let room = plan.capacity() - plan.len();
            let queues = self.directions.receive.chains.queues_at(priority).filter(|queue| queue.is_tail == is_tail);
            plan.extend(
                queues.take(room).map(|queue| PlannedSweep { class: queue.class, messages: queue.chain.len() }),
            );
            let kept = length_to_keep(&plan[first..], most);
            for sweep in &mut plan[first..] {
                sweep.messages = sweep.messages.saturating_sub(kept);
            }
        }
        plan.retain(|sweep| sweep.messages > 0);
    }
}

/// The least length that `queues` can be cut down to by taking no more than `most` messages, found by bisection.
fn length_to_keep(queues: &[PlannedSweep], most: u32) -> u32 {
    let excess = |length: u32| queues.iter().map(|queue| queue.messages.saturating_sub(length)).sum::<u32>();
    let mut length = 0;
    let mut step = excess(0).next_power_of_two();
    while step > 0 {
        if excess(length + step - 1) > most {
            length += step;
        }
        step /= 2;
    }
    // When every queue is as long as the others, they all give up one more.
    if excess(length) == 0 { length.saturating_sub(1) } else { length }
}
