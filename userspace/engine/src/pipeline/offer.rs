//! Messages that come and go as copies, for a backend such as NATS or a handler that terminates UDP in floodway.

use super::Pipeline;
use crate::direction::Direction;
use crate::packet::Packet;
use crate::pool::{Frame, Memory};

impl<M: Memory> Pipeline<M> {
    /// Classifies a whole Ethernet frame for one of this worker's own engines, and admits a copy of it.
    /// `unmatched` is its priority if no rule matches, in place of the usual one.
    pub fn offer(&mut self, backend: usize, direction: Direction, bytes: &[u8], unmatched: Option<usize>, now: u64) {
        let stored = Packet::parse(bytes).ok().and_then(|packet| Some((packet, self.frames.store(bytes)?)));
        let Some((packet, message)) = stored else {
            self.strays += 1;
            return;
        };
        let (class, action) = self.classifier.classify_one(backend, direction, &packet, unmatched);
        self.dispatch_one(message, class, action, now);
    }

    /// A dequeued message's priority.
    #[inline]
    pub fn priority_of(&self, frame: &Frame) -> usize {
        self.metadata.view().of(frame).class().priority()
    }

    /// When a dequeued message arrived.
    #[inline]
    pub fn arrival_of(&self, frame: &Frame) -> u64 {
        self.metadata.view().of(frame).arrived()
    }

    /// Returns a dequeued message to its chain, so that a closing engine sweeps it or counts it.
    pub fn put_back(&mut self, frame: Frame) {
        let backend = self.metadata.view().of(&frame).class().backend();
        let (engine, frames) = self.engine(backend).expect("only owners dequeue");
        engine.put_back(frame, frames);
    }
}
