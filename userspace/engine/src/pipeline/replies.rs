//! Forwarding to servers: giving a datagram new addresses, and turning a server's reply into one for its terminal.
//!
//! A reply can come in by any port, so XDP marks it with the destination [`REPLY_MAC`]. It is translated before it is
//! ranked, so that rules and turns see the terminal.

use super::Pipeline;
use crate::direction::Direction;
use crate::forward::ReplySource;
use crate::limits::{BATCH, REPLY_MAC};
use crate::packet::{Envelope, LinkHeader, Packet};
use crate::pool::{Memory, Message};

pub(super) struct ReplyState {
    sources: Vec<ReplySource>,
    batch: Vec<Message>,
    /// A long reply, with its new headers.
    frame: Vec<u8>,
    next_ip_id: u16,
}

impl ReplyState {
    pub(super) fn new() -> Self {
        Self { sources: Vec::new(), batch: Vec::with_capacity(BATCH), frame: Vec::new(), next_ip_id: 0 }
    }

    #[inline]
    pub(super) fn are_expected(&self) -> bool {
        !self.sources.is_empty()
    }

    /// Whether a frame is a reply, or the start of one.
    #[inline]
    pub(super) fn is_reply(&self, frame: &[u8]) -> bool {
        self.are_expected() && frame.starts_with(&REPLY_MAC.to_be_bytes()[2..])
    }

    #[inline]
    pub(super) fn source_of(&self, reply: &Packet<'_>) -> Option<&ReplySource> {
        self.sources.iter().find(|source| source.has_sent(reply))
    }

    #[inline]
    fn take_ip_id(&mut self) -> u16 {
        self.next_ip_id = self.next_ip_id.wrapping_add(1);
        self.next_ip_id
    }
}

impl<M: Memory> Pipeline<M> {
    /// Replaces the servers whose replies are a backend's.
    pub fn set_reply_sources(&mut self, backend: usize, sources: &[ReplySource]) {
        self.replies.sources.retain(|source| source.backend != backend);
        self.replies.sources.extend_from_slice(sources);
    }

    /// Gives a datagram of one frame new headers. Its payload stays where it is.
    #[inline]
    pub fn readdress(&mut self, message: &mut Message, envelope: &Envelope, link: &LinkHeader) {
        let packet = Packet::parse(self.frames.memory.message(message)).expect("it is a whole datagram");
        let payload_start = usize::from(message.start) + packet.payload_start();
        let payload_len = packet.payload().len();
        self.scratch.clear();
        envelope.push_headers(link, self.replies.take_ip_id(), packet.payload(), &mut self.scratch);
        // Longer headers reach into the frame's headroom.
        message.start = (payload_start - self.scratch.len()) as u16;
        message.len = (self.scratch.len() + payload_len) as u16;
        self.frames.memory.message_mut(message)[..self.scratch.len()].copy_from_slice(&self.scratch);
    }

    /// Takes the replies of one frame out of a batch, and ranks them.
    #[inline(never)]
    pub(super) fn receive_replies(&mut self, batch: &mut Vec<Message>, now: u64) {
        let mut replies = std::mem::take(&mut self.replies.batch);
        let is_short_reply = |message: &mut Message| {
            let frame = self.frames.memory.message(message);
            self.replies.is_reply(frame) && Packet::parse(frame).is_ok()
        };
        replies.extend(batch.extract_if(.., is_short_reply));
        let mut at = 0;
        while let Some(message) = replies.get_mut(at) {
            let frame = self.frames.memory.message(message);
            let source = Packet::parse(frame).ok().and_then(|packet| self.replies.source_of(&packet));
            match source.map(|source| source.translate(frame)) {
                Some(Some((envelope, link))) => {
                    self.readdress(message, &envelope, &link);
                    at += 1;
                }
                Some(None) => self.frames.free_message(replies.remove(at).frame),
                None => self.drop_stray(replies.remove(at)),
            }
        }
        self.rank_batch(Direction::Transmit, &mut replies, now);
        self.replies.batch = replies;
    }

    /// Takes a whole reply that came in fragments or in a jumbo frame.
    pub(super) fn receive_long_reply(&mut self, message: Message, now: u64) {
        self.scratch.clear();
        self.frames.copy_datagram(&message, &mut self.scratch);
        let packet = Packet::parse(&self.scratch).ok();
        let Some((packet, source)) = packet.and_then(|packet| Some((packet, self.replies.source_of(&packet)?))) else {
            return self.drop_stray(message);
        };
        self.frames.free_message(message.frame);
        let backend = source.backend;
        let Some((envelope, link)) = source.translate(&self.scratch) else { return };
        let mut frame = std::mem::take(&mut self.replies.frame);
        frame.clear();
        envelope.wrap(&link, self.replies.take_ip_id(), packet.payload(), &mut frame);
        self.offer(backend, Direction::Transmit, &frame, None, now);
        self.replies.frame = frame;
    }
}
