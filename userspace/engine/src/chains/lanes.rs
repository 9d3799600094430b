//! Serving one message at a time, so that a [gate](crate::Gate) can look at it first, and diverting it to a lane.

use super::{COMPARE_EVERY, Chains, Group, NONE, QUANTUM, Queue};
use crate::class::{Class, MAX_PRIORITIES, RETURNED};
use crate::frame::{Chain, Frame};
use crate::gate::{LANES, LaneSet, MAIN_LANE};
use crate::turns::{Seat, Turns};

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
    pub(crate) fn ready_in(&self, lane: usize) -> u64 {
        self.ready[lane]
    }

    /// The queue whose turn it is, at a priority that is ready in the lane. Asking does not use the turn.
    pub(crate) fn next_in_turn(&mut self, lane: usize, priority: usize) -> u32 {
        let level = lane * MAX_PRIORITIES + priority;
        loop {
            let groups = &mut self.levels[level].groups;
            let is_new_turn = groups.is_between_turns();
            let is_alone = groups.len() == 1;
            let (group, turn) =
                groups.turn(&mut self.draw, |group| self.groups[group as usize].holder.weight * QUANTUM);
            if is_new_turn && !is_alone && self.passes(priority, group) {
                self.levels[level].groups.used(&self.groups, turn);
            } else {
                return self.groups[group as usize].holder.ready.turn(&mut self.draw, |_| QUANTUM).0;
            }
        }
    }

    /// Takes the oldest message of the queue that [has the turn](Self::next_in_turn).
    pub(crate) fn pop_in_turn(&mut self, queue: u32) -> Frame {
        let (lane, group) = self.ring_of(queue);
        let level = lane * MAX_PRIORITIES + self.queue(queue).class.priority();
        self.groups[group as usize].holder.ready.used(&self.queues, 1);
        self.levels[level].groups.used(&self.groups, 1);
        self.pop(queue).expect("a queue in use holds a message")
    }

    /// Passes on the turns of the queue that [has the turn](Self::next_in_turn), and of its group.
    pub(crate) fn skip_turn(&mut self, queue: u32) {
        let (lane, group) = self.ring_of(queue);
        let level = lane * MAX_PRIORITIES + self.queue(queue).class.priority();
        self.groups[group as usize].holder.ready.pass(&self.queues);
        self.levels[level].groups.pass(&self.groups);
    }

    /// Appends a message to the queue with this key. If it starts the queue, `behind` says whether that is a tail.
    pub(crate) fn divert(&mut self, frame: Frame, key: Class, behind: bool) {
        let queue = self.make_room(key, behind);
        let chain = &mut self.queues[queue as usize].holder.chain;
        chain.push(frame, self.links.view());
        if chain.len().is_multiple_of(COMPARE_EVERY) {
            self.compare(queue);
        }
    }

    /// Puts a message that was dequeued ahead of all in the queue with this key.
    pub(crate) fn push_front(&mut self, frame: Frame, key: Class) {
        let queue = self.make_room(key, false);
        self.queues[queue as usize].holder.chain.push_front(frame, self.links.view());
    }

    /// Counts one more message for the queue with this key, and starts it if need be.
    fn make_room(&mut self, key: Class, behind: bool) -> u32 {
        let group = self.group_of(key);
        self.groups[group as usize].holder.waiting += 1;
        self.count_diverted(key, 1);
        while self.groups.len() <= key.lane(self.backend) * self.groups_per_lane {
            self.add_lane();
        }
        self.find(key).unwrap_or_else(|| {
            if self.index.is_exhausted() {
                self.grow();
            }
            let new = Queue { class: key, chain: Chain::default(), next: NONE, behind };
            let queue = self.index.enter(&mut self.queues, new);
            self.seat(queue);
            queue
        })
    }

    #[cold]
    fn add_lane(&mut self) {
        for like in 0..self.groups_per_lane {
            let mut group = Seat::<Group>::default();
            group.holder.ready = Turns::new(LANES * MAX_PRIORITIES + self.groups.len());
            group.holder.weight = self.groups[like].holder.weight;
            self.groups.push(group);
        }
    }

    #[inline]
    pub(super) fn count_diverted(&mut self, key: Class, change: i32) {
        let lane = key.lane(self.backend);
        if lane != MAIN_LANE {
            self.diverted[lane] = self.diverted[lane].wrapping_add_signed(change);
            if self.diverted[lane] == 0 { self.occupied.remove(lane) } else { self.occupied.insert(lane) }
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
