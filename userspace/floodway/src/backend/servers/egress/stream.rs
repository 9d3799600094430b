//! A worker's end of one TCP connection, which the backend's thread writes.

use crate::memory::Pipeline;
use crate::transport::{ThreadedTransport, Transport};
use floodway_engine::{BATCH, Message};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// What a message is reckoned to take of a TCP window. The worker and the thread must agree on it.
pub(in crate::backend::servers) fn window_cost(payload_len: usize) -> u64 {
    payload_len as u64 + 8
}

pub(in crate::backend::servers) struct StreamConnection {
    pub(super) transport: ThreadedTransport,
    /// The cost of all that it was ever given, and how far that may go. So nothing is given that would have to wait in
    /// the socket, where an urgent message could not overtake.
    given: u64,
    limit: Arc<AtomicU64>,
    /// How many messages the gate has let through in this round, and those messages.
    cleared: usize,
    batch: Vec<Message>,
}

impl StreamConnection {
    pub(in crate::backend::servers) fn new(transport: ThreadedTransport, limit: Arc<AtomicU64>) -> Self {
        Self { transport, given: 0, limit, cleared: 0, batch: Vec::with_capacity(BATCH) }
    }

    /// One message may go beyond the limit. It is what makes TCP probe a window that is closed.
    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.given <= self.limit.load(Relaxed) && self.cleared < self.transport.room()
    }

    #[inline]
    pub(super) fn reserve(&mut self, payload_len: usize) {
        self.given += window_cost(payload_len);
        self.cleared += 1;
    }

    #[inline]
    pub(super) fn add(&mut self, message: Message) {
        self.batch.push(message);
    }

    pub(super) fn flush(&mut self, pipeline: &mut Pipeline) {
        self.cleared = 0;
        if !self.batch.is_empty() {
            self.transport.send(pipeline, &mut self.batch);
        }
        self.transport.flush(pipeline);
    }
}
