//! Which queue holds most. The answer is updated as queues grow, and corrected by a slow scan as they drain.

use super::{Chains, NONE, SourceGroup, SourceQueue};
use crate::class::{Class, RETURNED, UNNAMED};

/// How many of the longest queues are remembered.
pub(super) const LONGEST: usize = 16;
/// Up to this many queues are looked through at once.
const MAX_FULL_SCAN: usize = 1024;

impl Chains {
    #[inline]
    fn frames_in(&self, queue: u32) -> u32 {
        self.queue(queue).chain.len() + if self.has_long { self.continuations[queue as usize] } else { 0 }
    }

    /// Whether `group` holds more than `times` what `other` does, for their weights.
    #[inline]
    fn outweighs(&self, group: u32, times: u64, other: u32) -> bool {
        let group = &self.groups[group as usize].value;
        let other = &self.groups[other as usize].value;
        let frames = |group: &SourceGroup| u64::from(group.waiting + group.continuations);
        frames(group) * u64::from(other.weight) > times * frames(other) * u64::from(group.weight)
    }

    #[inline]
    fn fullest_in(&self, group: u32) -> u32 {
        let state = &self.groups[group as usize].value;
        let known = self.queue(state.fullest);
        if !known.chain.is_empty() && self.group_of(known.class) == group {
            return state.fullest;
        }
        let in_lane = |lane: usize| self.groups[lane * self.groups_per_lane + group as usize].value.ready.first();
        state.tails.first().or_else(|| self.lanes().find_map(in_lane)).unwrap_or(NONE)
    }

    #[inline(never)]
    pub(super) fn update_fullest(&mut self, queue: u32) {
        let class = self.queue(queue).class;
        let len = self.frames_in(queue);
        if len == 0 || class.group() == RETURNED {
            return;
        }
        let group = self.group_of(class);
        let fullest = self.fullest_in(group);
        self.groups[group as usize].value.fullest = if len > self.frames_in(fullest) { queue } else { fullest };
        if self.group_count > UNNAMED + 1 && self.outweighs(group, 1, self.rings[class.priority()].fullest) {
            self.rings[class.priority()].fullest = group;
        }
    }

    /// Moves the scan on by `steps` queues.
    fn scan(&mut self, steps: usize) {
        for _ in 0..steps.min(self.queues.len()) {
            self.scan_cursor = if self.scan_cursor + 1 < self.queues.len() { self.scan_cursor + 1 } else { 0 };
            self.update_fullest(self.scan_cursor as u32);
        }
    }

    /// The same, and remembers the longest queues among them.
    pub(crate) fn scan_for_longest(&mut self, steps: usize) {
        for _ in 0..steps.min(self.queues.len()) {
            self.scan(1);
            let queue = self.scan_cursor as u32;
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
    pub(crate) fn longest(&self) -> Vec<&SourceQueue> {
        let mut known: Vec<u32> = if self.queues.len() <= MAX_FULL_SCAN {
            self.queue_ids().collect()
        } else {
            let groups = self.groups[..self.groups_per_lane].iter();
            groups.map(|group| group.value.fullest).chain(self.longest).collect()
        };
        known.sort_unstable();
        known.dedup();
        let is_terminals = |queue: &&SourceQueue| !queue.chain.is_empty() && queue.class.group() != RETURNED;
        let mut queues: Vec<&SourceQueue> =
            known.into_iter().map(|queue| self.queue(queue)).filter(is_terminals).collect();
        queues.sort_by_key(|queue| (std::cmp::Reverse(queue.chain.len()), queue.class.priority()));
        queues
    }

    /// The queue that holds most at a priority, if any terminal's message waits there.
    pub(crate) fn fullest(&mut self, priority: usize) -> Option<u32> {
        self.scan(1);
        let waits = |group: &usize| self.groups[*group].value.waiting > 0;
        let known = self.rings[priority].fullest as usize;
        let group = std::iter::once(known).chain(self.groups_at(priority)).find(waits)? as u32;
        self.rings[priority].fullest = group;
        Some(self.fullest_in(group))
    }

    /// The queue that should give way to a new message of `class`: one whose group, or failing that whose bucket,
    /// holds more than twice as much. The margin keeps equal sources from displacing each other for nothing.
    pub(crate) fn victim_for(&mut self, class: Class) -> Option<u32> {
        let mut own = self.find(class).unwrap_or(NONE);
        let group = self.group_of(class);
        if !self.occupied.is_empty() {
            own = self.diverted_queues(class).chain([own]).max_by_key(|&own| self.frames_in(own))?;
        }
        let own_len = self.frames_in(own);
        let mut neighbour = self.fullest_in(group);
        // Most refusals are of a flood's own messages, so the scan need not move for each.
        let is_scan_due = self.groups[group as usize].value.refused.is_multiple_of(16);
        if own_len > self.frames_in(neighbour) || is_scan_due || own == NONE {
            self.update_fullest(own);
            self.scan(1);
            neighbour = self.fullest_in(group);
        }
        if self.group_count > UNNAMED + 1 {
            self.update_fullest(own);
            let fullest = self.fullest(class.priority())?;
            let other = self.group_of(self.queue(fullest).class);
            if self.groups[other as usize].value.waiting > 1 && self.outweighs(other, 2, group) {
                return Some(fullest);
            }
        }
        (self.frames_in(neighbour) > 2 * own_len && self.queue(neighbour).chain.len() > 1).then_some(neighbour)
    }
}
