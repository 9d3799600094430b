//! Finds the queue of a class, and keeps the queues that are not in use.

use super::{NONE, Queue};
use crate::class::Class;
use crate::turns::Seat;

pub(super) struct Index {
    /// Each slot starts a list of queues.
    slots: Box<[u32]>,
    /// The slots of one source, which lie side by side so that its priorities share a cache line.
    stride: usize,
    unused: u32,
}

impl Index {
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
    pub(super) fn find(&self, queues: &[Seat<Queue>], class: Class) -> Option<u32> {
        let mut queue = self.slots[self.slot(class)];
        while queue != NONE {
            let found = &queues[queue as usize].holder;
            if found.class == class {
                return Some(queue);
            }
            queue = found.next;
        }
        None
    }

    /// Puts a new queue in an unused place, and says which.
    #[inline(always)]
    pub(super) fn enter(&mut self, queues: &mut [Seat<Queue>], new: Queue) -> u32 {
        let queue = self.unused;
        let slot = self.slot(new.class);
        let next = std::mem::replace(&mut self.slots[slot], queue);
        self.unused = std::mem::replace(&mut queues[queue as usize].holder, Queue { next, ..new }).next;
        queue
    }

    /// Forgets a queue that has emptied and left its ring.
    #[inline(always)]
    pub(super) fn retire(&mut self, queues: &mut [Seat<Queue>], queue: u32) {
        let retired = &mut queues[queue as usize].holder;
        let slot = self.slot(retired.class);
        let next = std::mem::replace(&mut retired.next, self.unused);
        self.unused = queue;
        let mut link = &mut self.slots[slot];
        while *link != queue {
            std::hint::cold_path();
            let before = *link;
            link = &mut queues[before as usize].holder.next;
        }
        *link = next;
    }
}
