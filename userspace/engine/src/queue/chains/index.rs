//! Finds the queue of a class, and keeps the queues that are not in use.

use super::{NONE, SourceQueue};
use crate::class::Class;
use crate::queue::round_robin::RingNode;

/// A hash table with chaining, whose lists run through the queues themselves.
pub(super) struct QueueIndex {
    /// Each slot starts a list of queues.
    slots: Box<[u32]>,
    /// The slots of one source, which lie side by side so that its priorities share a cache line.
    stride: usize,
    /// Starts the list of unused queues.
    unused: u32,
}

impl QueueIndex {
    pub(super) fn new(most_queues: usize, priorities: usize) -> Self {
        Self { slots: vec![NONE; most_queues.next_power_of_two()].into(), stride: priorities, unused: NONE }
    }

    #[inline(always)]
    fn slot(&self, class: Class) -> usize {
        (class.source() * self.stride + class.priority()) & (self.slots.len() - 1)
    }

    #[inline(always)]
    pub(super) fn is_exhausted(&self) -> bool {
        self.unused == NONE
    }

    /// For when it is exhausted.
    pub(super) fn add_unused(&mut self, queue: u32) {
        self.unused = queue;
    }

    #[inline(always)]
    pub(super) fn find(&self, queues: &[RingNode<SourceQueue>], class: Class) -> Option<u32> {
        let mut queue = self.slots[self.slot(class)];
        while queue != NONE {
            let found = &queues[queue as usize].value;
            if found.class == class {
                return Some(queue);
            }
            queue = found.next;
        }
        None
    }

    /// Puts a new queue in an unused place, and says which.
    #[inline(always)]
    pub(super) fn insert(&mut self, queues: &mut [RingNode<SourceQueue>], new: SourceQueue) -> u32 {
        let queue = self.unused;
        let slot = self.slot(new.class);
        let next = std::mem::replace(&mut self.slots[slot], queue);
        let unused = std::mem::replace(&mut queues[queue as usize].value, SourceQueue { next, ..new });
        self.unused = unused.next;
        queue
    }

    /// Forgets a queue that has emptied and left its ring.
    #[inline(always)]
    pub(super) fn remove(&mut self, queues: &mut [RingNode<SourceQueue>], queue: u32) {
        let removed = &mut queues[queue as usize].value;
        let slot = self.slot(removed.class);
        let next = std::mem::replace(&mut removed.next, self.unused);
        self.unused = queue;
        let mut link = &mut self.slots[slot];
        while *link != queue {
            std::hint::cold_path();
            let before = *link;
            link = &mut queues[before as usize].value.next;
        }
        *link = next;
    }
}
