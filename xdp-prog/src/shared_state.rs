//! Access to the memory that XDP and the workers both use.

use crate::layout::{FRAGMENT_BUCKETS, FragmentBucket, GlobalState, QueueState};
use crate::mapped_array::MappedArray;
use floodway_engine::PassReason;
use libbpf_rs::{MapCore, MapHandle};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// What workers tell XDP as they run, and what XDP counts. No system call is involved.
#[derive(Clone)]
pub struct SharedState {
    global: Arc<MappedArray<GlobalState>>,
    queues: Arc<MappedArray<QueueState>>,
    pub(crate) fragments: Arc<MappedArray<FragmentBucket>>,
}

impl SharedState {
    pub(crate) fn new(
        global_map: &MapHandle,
        queue_map: &MapHandle,
        fragment_map: &MapHandle,
        queues: usize,
    ) -> io::Result<Self> {
        assert_eq!(global_map.value_size() as usize, size_of::<GlobalState>());
        assert_eq!(queue_map.value_size() as usize, size_of::<QueueState>());
        assert_eq!(fragment_map.value_size() as usize, size_of::<FragmentBucket>());
        Ok(Self {
            global: Arc::new(MappedArray::new(global_map, 1)?),
            queues: Arc::new(MappedArray::new(queue_map, queues)?),
            fragments: Arc::new(MappedArray::new(fragment_map, FRAGMENT_BUCKETS)?),
        })
    }

    #[inline]
    pub(crate) fn global(&self) -> &GlobalState {
        &self.global[0]
    }

    pub(crate) fn queue(&self, queue: usize) -> &QueueState {
        &self.queues[queue]
    }

    /// Shows that a worker is alive at `monotonic` nanoseconds.
    /// After a second without, its traffic passes to the kernel.
    pub fn heartbeat(&self, worker: usize, monotonic: u64) {
        self.global().heartbeats[worker].store(monotonic, Relaxed);
    }

    /// Lets XDP steer `packets` more into a queue: one for each frame lent, and for each packet that the kernel lost.
    #[inline]
    pub fn grant(&self, queue: usize, packets: u32) {
        let limit = &self.queues[queue].limit;
        limit.store(limit.load(Relaxed).wrapping_add(packets), Release);
    }

    /// How many messages XDP has dropped for want of room in a queue.
    pub fn shed(&self, queue: usize, backend: usize, priority: usize) -> u64 {
        self.queues[queue].shed[backend][priority].load(Relaxed)
    }

    /// How many it has dropped there by a rule.
    pub fn blocked(&self, queue: usize, backend: usize) -> u64 {
        self.queues[queue].blocked[backend].load(Relaxed)
    }

    /// How many of a queue's frames XDP has steered messages into. It wraps.
    pub fn steered(&self, queue: usize) -> u32 {
        self.queues[queue].steered.load(Relaxed)
    }

    /// How many messages for a backend XDP has left to the kernel, on one queue.
    pub fn passed_on(&self, queue: usize, why: PassReason) -> u64 {
        self.queues[queue].passed.counter(why).load(Relaxed)
    }

    /// How many messages for a backend XDP has left to the kernel, on all queues.
    pub fn passed(&self, why: PassReason) -> u64 {
        self.queues.iter().map(|queue| queue.passed.counter(why).load(Relaxed)).sum()
    }

    /// How many it has dropped instead, as they were beyond their backend's pace.
    pub fn policed(&self, why: PassReason) -> u64 {
        self.queues.iter().map(|queue| queue.policed.counter(why).load(Relaxed)).sum()
    }

    /// How many frames it has dropped unranked, as their ring was full or nearly so.
    pub fn dropped_for_lack_of_room(&self) -> u64 {
        self.queues.iter().map(|queue| queue.no_room.load(Relaxed)).sum()
    }
}
