//! Serving one message at a time, so that a gate can look at it first, and diverting it to a lane.

use super::{COMPARE_EVERY, Chains, NONE, QUANTUM, RingLocation, SourceGroup, SourceQueue};
use crate::class::{Class, RETURNED};
use crate::limits::MAX_PRIORITIES;
use crate::pool::{Chain, Frame};
use crate::queue::gate::{LANES, MAIN_LANE};
use crate::queue::round_robin::{RingNode, RoundRobin, Turn};
use crate::set::{LaneSet, PrioritySet};

impl Chains {
    /// The lanes, other than the main one, in which messages wait.
    #[inline]
    pub(crate) fn occupied(&self) -> LaneSet {
        self.occupied
    }

    /// The main lane, then the occupied ones.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = usize> + use<> {
        std::iter::once(MAIN_LANE).chain(self.occupied.iter())
    }

    /// The priorities that have a message to send in a lane. The main lane must be sorted.
    #[inline]
    pub(crate) fn ready_in(&self, lane: usize) -> PrioritySet {
        self.ready[lane]
    }

    /// The queue whose turn it is, at a priority that is ready in the lane. Asking does not use the turn.
    pub(crate) fn next_in_turn(&mut self, lane: usize, priority: usize) -> u32 {
        let ring = lane * MAX_PRIORITIES + priority;
        loop {
            let groups = &mut self.rings[ring].groups;
            let is_new_turn = groups.is_between_turns();
            let is_alone = groups.len() == 1;
            let Turn { node: group, left: turn } =
                groups.turn(&mut self.picker, |group| self.groups[group as usize].value.weight * QUANTUM);
            if is_new_turn && !is_alone && self.skips_turn(priority, group) {
                self.rings[ring].groups.charge(&self.groups, turn);
            } else {
                return self.groups[group as usize].value.ready.turn(&mut self.picker, |_| QUANTUM).node;
            }
        }
    }

    /// Takes the oldest message of the queue that [has the turn](Self::next_in_turn).
    pub(crate) fn pop_in_turn(&mut self, queue: u32) -> Frame {
        let RingLocation { lane, group } = self.ring_of(queue);
        let ring = lane * MAX_PRIORITIES + self.queue(queue).class.priority();
        self.groups[group as usize].value.ready.charge(&self.queues, 1);
        self.rings[ring].groups.charge(&self.groups, 1);
        self.pop(queue).expect("a queue in use holds a message")
    }

    /// Passes on the turns of the queue that [has the turn](Self::next_in_turn), and of its group.
    pub(crate) fn skip_turn(&mut self, queue: u32) {
        let RingLocation { lane, group } = self.ring_of(queue);
        let ring = lane * MAX_PRIORITIES + self.queue(queue).class.priority();
        self.groups[group as usize].value.ready.end_turn(&self.queues);
        self.rings[ring].groups.end_turn(&self.groups);
    }

    /// Appends a message to the queue with this key. If it starts the queue, `is_tail` says whether that is a tail.
    #[inline(never)]
    pub(crate) fn push_to(&mut self, frame: Frame, key: Class, is_tail: bool) {
        let queue = self.prepare_push(&frame, key, is_tail);
        let chain = &mut self.queues[queue as usize].value.chain;
        chain.push(frame, self.metadata.view());
        if chain.len().is_multiple_of(COMPARE_EVERY) || self.continuations[queue as usize] > 0 {
            self.update_fullest(queue);
        }
    }

    /// Puts a message that was dequeued ahead of all in the queue with this key.
    pub(crate) fn push_front(&mut self, frame: Frame, key: Class) {
        let queue = self.prepare_push(&frame, key, false);
        self.queues[queue as usize].value.chain.push_front(frame, self.metadata.view());
    }

    /// Counts one more message for the queue with this key, and starts it if need be.
    fn prepare_push(&mut self, frame: &Frame, key: Class, is_tail: bool) -> u32 {
        let group = self.group_of(key);
        self.groups[group as usize].value.waiting += 1;
        self.count_diverted(key, 1);
        while self.groups.len() <= key.lane(self.backend) * self.groups_per_lane {
            self.add_lane();
        }
        let queue = self.find(key).unwrap_or_else(|| self.start_queue(key, is_tail));
        self.count_continuations(queue, key, frame, 1);
        queue
    }

    fn start_queue(&mut self, key: Class, is_tail: bool) -> u32 {
        if self.index.is_exhausted() {
            self.grow();
        }
        let new = SourceQueue { class: key, chain: Chain::default(), next: NONE, is_tail };
        let queue = self.index.insert(&mut self.queues, new);
        self.join_ring(queue);
        queue
    }

    #[cold]
    fn add_lane(&mut self) {
        for in_main_lane in 0..self.groups_per_lane {
            let mut group = RingNode::<SourceGroup>::default();
            group.value.ready = RoundRobin::new(LANES * MAX_PRIORITIES + self.groups.len());
            group.value.weight = self.groups[in_main_lane].value.weight;
            self.groups.push(group);
        }
    }

    #[inline]
    pub(super) fn count_diverted(&mut self, key: Class, change: i32) {
        let lane = key.lane(self.backend);
        if lane != MAIN_LANE {
            self.diverted[lane] = self.diverted[lane].wrapping_add_signed(change);
            self.occupied.set(lane, self.diverted[lane] != 0);
        }
    }

    /// A source's queues in the occupied lanes. Their messages are older than those in its main queue.
    pub(super) fn diverted_queues(&self, class: Class) -> impl Iterator<Item = u32> {
        self.occupied.iter().filter_map(move |lane| self.find(class.in_lane(lane)))
    }

    /// The queue that must be swept before this one to keep its source in order, or else this one.
    #[inline]
    pub(crate) fn first_to_sweep(&self, queue: u32) -> u32 {
        let key = self.queue(queue).class;
        if self.occupied.is_empty() || key.lane(self.backend) != MAIN_LANE || key.group() == RETURNED {
            return queue;
        }
        self.diverted_queues(key).next().unwrap_or(queue)
    }
}
