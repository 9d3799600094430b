//! The lock-free channels that carry requests from workers to the disk threads.

use std::sync::atomic::AtomicBool;

use crossbeam_queue::ArrayQueue;
use floodway_engine::batch::{Batch, SpoolRequest};

use super::panic::FirstPanic;

pub struct QueuedWrite {
    pub queue: usize,
    pub batch: Batch,
}

/// A read or an advance.
pub struct QueuedRequest {
    pub queue: usize,
    pub request: SpoolRequest,
}

/// All that a worker's handle shares with the spool.
pub struct RequestChannels {
    pub writer: ArrayQueue<QueuedWrite>,
    pub reader: ArrayQueue<QueuedRequest>,
    pub closed: AtomicBool,
    pub first_panic: FirstPanic,
}

impl RequestChannels {
    pub fn new(queues: usize) -> Self {
        let buffers = (256 * queues).clamp(1024, 16_384);
        let advances = 16 * queues;
        Self {
            writer: ArrayQueue::new(buffers + advances),
            reader: ArrayQueue::new(buffers + advances),
            closed: AtomicBool::new(false),
            first_panic: FirstPanic::default(),
        }
    }
}
