//! Copies of the messages that a server may not have read when its connection broke.
//!
//! They are ranked like new messages, so they hold up nothing more urgent, and can be swept. Most are duplicates, so
//! they wait here rather than take the place of a message that was never sent.

use crate::memory::Pipeline;
use floodway_engine::{BATCH, Direction};
use std::collections::VecDeque;

/// Nanoseconds between two batches, so that the spool can keep up.
const GAP: u64 = 1_000_000;
/// Beyond so many bytes they are offered whatever that costs.
const MAX_BYTES: usize = 64 << 20;

/// A frame, with the priority that it had.
pub(in crate::backend::servers) type FrameCopy = (usize, Vec<u8>);

#[derive(Default)]
pub(super) struct Resends {
    /// By priority.
    frames: Vec<VecDeque<Vec<u8>>>,
    bytes: usize,
    next_batch: u64,
}

impl Resends {
    pub(super) fn add(&mut self, copies: Vec<FrameCopy>) {
        for (priority, frame) in copies {
            self.frames.resize_with(self.frames.len().max(priority + 1), VecDeque::new);
            self.bytes += frame.len();
            self.frames[priority].push_back(frame);
        }
    }

    /// When to call [`offer_some`](Self::offer_some), if there are any.
    pub(super) fn next_batch(&self) -> Option<u64> {
        (self.bytes > 0).then_some(self.next_batch)
    }

    /// `can_leave` is whether any server takes messages.
    pub(super) fn offer_some(&mut self, backend: usize, can_leave: bool, pipeline: &mut Pipeline, now: u64) {
        if self.next_batch().is_none_or(|due| now < due) {
            return;
        }
        self.next_batch = now + GAP;
        for priority in 0..self.frames.len() {
            let (engine, _) = pipeline.engine(backend).expect("only an owner has an egress");
            if engine.would_sweep(priority) || (can_leave && !engine.inhibits(priority)) || self.bytes > MAX_BYTES {
                self.offer(priority, BATCH, backend, pipeline, now);
            }
        }
    }

    /// For a stop.
    pub(super) fn offer_all(&mut self, backend: usize, pipeline: &mut Pipeline, now: u64) {
        (0..self.frames.len()).for_each(|priority| self.offer(priority, usize::MAX, backend, pipeline, now));
    }

    fn offer(&mut self, priority: usize, most: usize, backend: usize, pipeline: &mut Pipeline, now: u64) {
        let frames = &mut self.frames[priority];
        for frame in frames.drain(..most.min(frames.len())) {
            self.bytes -= frame.len();
            pipeline.offer(backend, Direction::Receive, &frame, None, now);
        }
    }
}
