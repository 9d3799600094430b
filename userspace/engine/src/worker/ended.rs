//! What a worker does only for a backend that ends in floodway, whose messages come and go as copies.

use super::{Way, Worker};
use crate::class::Direction;
use crate::frame::{Frame, MAX_MESSAGE, Memory};
use crate::packet::Packet;

impl<M: Memory> Worker<M> {
    /// From now on no two messages get the same arrival time, which makes it fit to name them by. That holds across
    /// workers, as each uses only every nth nanosecond.
    pub fn stamp_apart(&mut self) {
        self.last_stamp = Some(self.index as u64);
    }

    pub(super) fn stamp(&mut self, now: u64) -> u64 {
        let index = self.index as u64;
        let workers = self.workers as u64;
        self.last_stamp = self.last_stamp.map(|last| (now.max(last + 1) - index).next_multiple_of(workers) + index);
        self.last_stamp.unwrap_or(now)
    }

    /// Classifies a whole Ethernet frame for one of this worker's own engines, and admits a copy of it.
    /// `unmatched` is its priority if no rule matches, in place of the usual one.
    pub fn offer(&mut self, backend: usize, direction: Direction, bytes: &[u8], unmatched: Option<usize>, now: u64) {
        let stored = Packet::parse(bytes).ok().and_then(|packet| Some((packet, self.frames.store(bytes)?)));
        let Some((packet, message)) = stored else { return self.strays += 1 };
        let class = self.classifier.classify_one(backend, direction, &packet, unmatched);
        let now = self.stamp(now);
        let frame = self.links.view().label(message, class, now);
        let Way::Own(engine) = &mut self.ways[backend] else { panic!("only an owner is offered messages") };
        match (bytes.len() - 1) / MAX_MESSAGE {
            0 => engine.admit(direction, [(frame, class)].into_iter(), &mut self.frames),
            further => engine.admit_long(frame, class, further as u32, &mut self.frames),
        }
    }

    /// A dequeued message's priority and arrival time.
    #[inline]
    pub fn label(&self, frame: &Frame) -> (usize, u64) {
        let link = self.links.view().of(frame);
        (link.class().priority(), link.arrived())
    }

    /// Returns a dequeued message to its chain, so that a closing engine sweeps it or counts it.
    pub fn put_back(&mut self, frame: Frame) {
        let backend = self.links.view().of(&frame).class().backend();
        let (engine, frames) = self.engine(backend).expect("only owners dequeue");
        engine.put_back(frame, frames);
    }
}
