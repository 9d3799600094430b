//! What workers tell each other of incomplete datagrams.
//!
//! A NIC or a bond may put one datagram's fragments on different queues. So fragments that have waited a while go to
//! the one worker that their terminal's address picks, where they all meet.

use crate::direction::Direction;
use crate::limits::MAX_PRIORITIES;
use crate::pool::Message;
use crossbeam_queue::ArrayQueue;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// The most frames that are on their way to one worker.
pub(super) const RELAY_FRAMES: u32 = 2048;

pub(super) struct RelayedFragment {
    pub direction: Direction,
    pub message: Message,
    pub frames: u32,
}

struct RelayQueue {
    fragments: ArrayQueue<RelayedFragment>,
    /// Those in the queue, and those that room is reserved for.
    frames: AtomicU32,
}

/// One backend's datagrams that stayed incomplete, until a worker that has its engine takes them into the account.
struct IncompleteCounts {
    has_any: AtomicBool,
    /// By direction, then priority.
    counts: [[AtomicU64; MAX_PRIORITIES]; 2],
}

pub(super) struct FragmentExchange {
    /// By worker.
    relays: Vec<RelayQueue>,
    /// By backend.
    incomplete: Vec<IncompleteCounts>,
}

impl FragmentExchange {
    pub(super) fn new(workers: usize, backends: usize) -> Self {
        let relay = |_| RelayQueue { fragments: ArrayQueue::new(RELAY_FRAMES as usize), frames: AtomicU32::new(0) };
        let counts = |_| IncompleteCounts {
            has_any: AtomicBool::new(false),
            counts: [const { [const { AtomicU64::new(0) }; MAX_PRIORITIES] }; 2],
        };
        Self { relays: (0..workers).map(relay).collect(), incomplete: (0..backends).map(counts).collect() }
    }

    /// Says whether so many frames can be [relayed](Self::relay) to a worker now.
    pub(super) fn reserve(&self, worker: usize, frames: u32) -> bool {
        let add = |held: u32| Some(held + frames).filter(|&held| held <= RELAY_FRAMES);
        self.relays[worker].frames.try_update(AcqRel, Acquire, add).is_ok()
    }

    pub(super) fn relay(&self, worker: usize, fragment: RelayedFragment) {
        assert!(self.relays[worker].fragments.push(fragment).is_ok(), "room was reserved");
    }

    pub(super) fn next_relayed(&self, worker: usize) -> Option<RelayedFragment> {
        let relay = &self.relays[worker];
        relay.fragments.pop().inspect(|fragment| _ = relay.frames.fetch_sub(fragment.frames, Release))
    }

    pub(super) fn relayed_frames(&self, worker: usize) -> u32 {
        self.relays[worker].frames.load(Relaxed)
    }

    pub(super) fn count_incomplete(&self, backend: usize, direction: Direction, priority: usize) {
        self.incomplete[backend].counts[direction as usize][priority].fetch_add(1, Relaxed);
        self.incomplete[backend].has_any.store(true, Release);
    }

    /// Visits each direction and priority that has a count, and clears that.
    pub(super) fn take_incomplete(&self, backend: usize, mut visit: impl FnMut(Direction, usize, u64)) {
        let IncompleteCounts { has_any, counts } = &self.incomplete[backend];
        if !has_any.swap(false, Acquire) {
            return;
        }
        for (direction, counts) in Direction::BOTH.into_iter().zip(counts) {
            for (priority, count) in counts.iter().enumerate().filter(|(_, count)| count.load(Relaxed) > 0) {
                visit(direction, priority, count.swap(0, Relaxed));
            }
        }
    }
}
