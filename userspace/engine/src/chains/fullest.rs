//! Who holds most. The answer is kept up as queues grow, and mended by a hand that goes round as they drain.

use super::{Chains, NONE, Queue};
use crate::class::{Class, RETURNED, UNNAMED};

/// How many of the longest queues are remembered.
pub(super) const LONGEST: usize = 16;
/// Up to this many queues are looked through at once.
const FEW: usize = 1024;

impl Chains {
    /// Whether `group` holds more than `times` what `other` does, for their weights.
    #[inline]
    fn outweighs(&self, group: u32, times: u64, other: u32) -> bool {
        let group = &self.groups[group as usize].holder;
        let other = &self.groups[other as usize].holder;
        u64::from(group.waiting) * u64::from(other.weight) > times * u64::from(other.waiting) * u64::from(group.weight)
    }

    #[inline]
    fn fullest_in(&self, group: u32) -> u32 {
        let seated = &self.groups[group as usize].holder;
        let known = self.queue(seated.fullest);
        if known.chain.len() > 0 && self.group_of(known.class) == group {
            return seated.fullest;
        }
        let in_lane = |lane: usize| self.groups[lane * self.groups_per_lane + group as usize].holder.ready.first();
        seated.behind.first().or_else(|| self.lanes().find_map(in_lane)).unwrap_or(NONE)
    }

    #[inline(never)]
    pub(super) fn compare(&mut self, queue: u32) {
        let class = self.queue(queue).class;
        let len = self.queue(queue).chain.len();
        if len == 0 || class.group() == RETURNED {
            return;
        }
        let group = self.group_of(class);
        let fullest = self.fullest_in(group);
        self.groups[group as usize].holder.fullest =
            if len > self.queue(fullest).chain.len() { queue } else { fullest };
        if self.group_count > UNNAMED + 1 && self.outweighs(group, 1, self.levels[class.priority()].fullest) {
            self.levels[class.priority()].fullest = group;
        }
    }

    /// Moves the hand over `steps` queues.
    pub(crate) fn refresh(&mut self, steps: usize) {
        for _ in 0..steps.min(self.queues.len()) {
            self.hand = if self.hand + 1 < self.queues.len() { self.hand + 1 } else { 0 };
            self.compare(self.hand as u32);
        }
    }

    /// The same, and remembers the longest queues among them.
    pub(crate) fn survey(&mut self, steps: usize) {
        for _ in 0..steps.min(self.queues.len()) {
            self.refresh(1);
            let queue = self.hand as u32;
            let len = |queue: u32| self.queue(queue).chain.len();
            if len(queue) > 0 && !self.longest.contains(&queue) {
                let shortest = (0..LONGEST).min_by_key(|&at| len(self.longest[at])).expect("it is not empty");
                if len(queue) > len(self.longest[shortest]) {
                    self.longest[shortest] = queue;
                }
            }
        }
    }

    /// Terminals' queues, the longest first. Among very many, only those that are known to be long.
    pub(crate) fn longest(&self) -> Vec<&Queue> {
        let mut known: Vec<u32> = if self.queues.len() <= FEW {
            self.numbers().collect()
        } else {
            let groups = self.groups[..self.groups_per_lane].iter();
            groups.map(|group| group.holder.fullest).chain(self.longest).collect()
        };
        known.sort_unstable();
        known.dedup();
        let is_terminals = |queue: &&Queue| queue.chain.len() > 0 && queue.class.group() != RETURNED;
        let mut queues: Vec<&Queue> = known.into_iter().map(|queue| self.queue(queue)).filter(is_terminals).collect();
        queues.sort_by_key(|queue| (std::cmp::Reverse(queue.chain.len()), queue.class.priority()));
        queues
    }

    /// The queue that holds most at a priority, if any terminal's message waits there.
    pub(crate) fn fullest(&mut self, priority: usize) -> Option<u32> {
        self.refresh(1);
        let waits = |group: &usize| self.groups[*group].holder.waiting > 0;
        let group =
            [self.levels[priority].fullest as usize].into_iter().chain(self.groups_at(priority)).find(waits)? as u32;
        self.levels[priority].fullest = group;
        Some(self.fullest_in(group))
    }

    /// The queue that should give way to a new message of `class`: one whose group, or failing that whose bucket,
    /// holds more than twice as much. The margin keeps equal sources from displacing each other for nothing.
    pub(crate) fn rival(&mut self, class: Class) -> Option<u32> {
        let mut own = self.find(class).unwrap_or(NONE);
        let group = self.group_of(class);
        if !self.occupied.is_empty() {
            own = self.diverted_queues(class).chain([own]).max_by_key(|&own| self.queue(own).chain.len())?;
        }
        let own_len = self.queue(own).chain.len();
        let mut neighbour = self.fullest_in(group);
        // Most refusals are of a flood's own messages, so the hand need not move for each.
        if own_len > self.queue(neighbour).chain.len()
            || self.groups[group as usize].holder.refused.is_multiple_of(16)
            || own == NONE
        {
            self.compare(own);
            self.refresh(1);
            neighbour = self.fullest_in(group);
        }
        if self.group_count > UNNAMED + 1 {
            self.compare(own);
            let fullest = self.fullest(class.priority())?;
            let other = self.group_of(self.queue(fullest).class);
            if self.groups[other as usize].holder.waiting > 1 && self.outweighs(other, 2, group) {
                return Some(fullest);
            }
        }
        (self.queue(neighbour).chain.len() > (2 * own_len).max(1)).then_some(neighbour)
    }
}
