//! Ranking what the classifier's batches cannot take: jumbo frames, and datagrams that came in fragments.

use super::{EngineLocation, Pipeline};
use crate::class::Class;
use crate::direction::Direction;
use crate::packet::{Fragment, Packet, finish_checksum};
use crate::pool::{Memory, Message, PartList};
use crate::rules::Action;

impl<M: Memory> Pipeline<M> {
    /// Makes one message of a jumbo frame's buffers, for [`receive`](Self::receive), and finishes its checksum.
    pub fn finish_jumbo(&mut self, buffers: PartList) -> Message {
        let mut message = self.frames.finish(buffers);
        let start = self.frames.memory.message(&message);
        if Packet::parse(start).is_ok() {
            // The rest is padding. A batch takes this for a short message, so it must be one.
            let len = start.len();
            return self.frames.truncate(message, len);
        }
        if let Ok(packet) = Packet::parse_start(start)
            && packet.is_unfinished()
        {
            let field = packet.payload_start() - 2..packet.payload_start();
            finish_checksum(self.frames.contiguous(&mut message, &mut self.scratch));
            self.frames.memory.message_mut(&mut message)[field.clone()].copy_from_slice(&self.scratch[field]);
        }
        message
    }

    /// Whether a message is certain not to be a short one.
    pub(super) fn is_fragment_or_jumbo(&self, message: &Message) -> bool {
        self.frames.is_long(message) || Fragment::parse(self.frames.memory.message(message)).is_some()
    }

    /// Takes a message that is not a whole datagram in one frame.
    pub(super) fn receive_unusual(&mut self, direction: Direction, message: Message, now: u64) {
        let start = self.frames.memory.message(&message);
        let len = self.metadata.view().size(&message).bytes as usize;
        if Fragment::parse(start).is_some() {
            self.receive_fragment(direction, message, now);
        } else if Packet::parse_start(start).is_ok_and(|packet| packet.fits_in(len)) {
            self.rank_long(direction, message, now);
        } else {
            self.drop_stray(message);
        }
    }

    /// Takes a message that is known to hold a whole datagram.
    pub(super) fn rank_long(&mut self, direction: Direction, message: Message, now: u64) {
        if self.replies.is_reply(self.frames.memory.message(&message)) {
            return self.receive_long_reply(message, now);
        }
        let start = Packet::parse_start(self.frames.memory.message(&message)).ok();
        let Some((mut packet, class)) = start.and_then(|it| Some((it, self.router().class(&it, direction)?))) else {
            return self.drop_stray(message);
        };
        // Often the first frame has all that the rules look at.
        if packet.payload_len() < packet.declared_len().min(self.classifier.reach(class.backend())) {
            self.scratch.clear();
            self.frames.copy_datagram(&message, &mut self.scratch);
            let Ok(whole) = Packet::parse(&self.scratch) else { return self.drop_stray(message) };
            packet = whole;
        }
        let (class, action) = self.classifier.classify_one(class.backend(), direction, &packet, None);
        self.dispatch_one(message, class, action, now);
    }

    /// Gives a message of any length to its engine or to the outbox for it, or drops it. Its class has no priority yet.
    pub(super) fn dispatch_one(&mut self, message: Message, class: Class, action: Action, now: u64) {
        let Action::Rank(priority) = action else { return self.block(message, class, now) };
        let class = class.with_priority(priority);
        let now = self.arrival_time(now);
        let metadata = self.metadata.view();
        let frames = metadata.size(&message).frames;
        match &mut self.engines[class.backend()] {
            EngineLocation::Local(engine) => engine.admit_any(metadata.label(message, class, now), &mut self.frames),
            EngineLocation::Remote(_) => {
                self.put_in_outbox(class.direction(), std::iter::once(message), &[class], frames, now)
            }
        }
    }

    pub(super) fn drop_stray(&mut self, message: Message) {
        self.strays += 1;
        self.frames.free_message(message.frame);
    }
}
