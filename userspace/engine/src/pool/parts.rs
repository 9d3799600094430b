//! Long messages, which have a part in each of several frames: IP fragments, and the buffers of a jumbo frame.
//!
//! The parts stay as they came, in a list that starts at the first one's metadata. Whoever has the first owns them all.

use super::cache::FrameCache;
use super::frame::{Frame, Memory, Message};
use super::metadata::MessageSize;
use crate::limits::{MAX_MESSAGE, MAX_PARTS};
use crate::packet::{ethernet_frames, join_fragments};

/// One frame of a message, while it is visited.
pub struct MessagePart<'a> {
    /// The frame's index in the pool, and where the bytes start in it.
    pub frame: u32,
    pub start: u16,
    pub bytes: &'a mut [u8],
    /// The next part goes on with the same Ethernet frame.
    pub is_continued: bool,
}

/// A message to which parts are being added.
pub struct PartList {
    first: Message,
    last: u32,
    size: MessageSize,
}

impl<M: Memory> FrameCache<M> {
    /// Whether a message has more than one frame.
    #[inline]
    pub fn is_long(&self, message: &Message) -> bool {
        self.pool.metadata.view().of(&message.frame).is_long()
    }

    /// Adds the next buffer of a jumbo frame to a list, or starts one.
    pub fn add_buffer(&self, list: Option<PartList>, buffer: Message) -> PartList {
        self.add(list, buffer, true)
    }

    /// The same for the next fragment, which may have several parts itself.
    pub(crate) fn add_fragment(&self, list: Option<PartList>, fragment: Message) -> PartList {
        self.add(list, fragment, false)
    }

    fn add(&self, list: Option<PartList>, message: Message, is_same_ethernet_frame: bool) -> PartList {
        let metadata = self.pool.metadata.view();
        let size = metadata.size(&message);
        let mut last = message.frame.index();
        while let Some(next) = metadata.of(&Frame::owned(last)).continuation() {
            last = next.lend();
        }
        let Some(mut list) = list else { return PartList { first: message, last, size } };
        metadata.of(&message.frame).set_extent(&message);
        metadata.of(&Frame::owned(list.last)).set_continuation(message.frame, is_same_ethernet_frame);
        list.last = last;
        list.size += size;
        list
    }

    /// Gives the first part of a list that is complete, which from now on stands for the whole message.
    pub fn finish(&self, list: PartList) -> Message {
        let metadata = self.pool.metadata.view();
        if let Some(second) = metadata.of(&list.first.frame).continuation() {
            metadata.of(&second).set_size(list.size);
        }
        list.first
    }

    /// Cuts a single Ethernet frame down to `len` bytes.
    pub(crate) fn truncate(&mut self, message: Message, len: usize) -> Message {
        if self.pool.metadata.view().size(&message).bytes as usize <= len {
            return message;
        }
        let mut list = None;
        let mut left = len;
        let mut next = Some(message);
        while let Some(mut part) = next {
            next = self.detach_rest(&part.frame);
            if left == 0 {
                self.free(part.frame);
            } else {
                part.len = left.min(part.len.into()) as u16;
                left -= usize::from(part.len);
                list = Some(self.add_buffer(list, part));
            }
        }
        self.finish(list.expect("no frame is cut to nothing"))
    }

    fn detach_rest(&self, part: &Frame) -> Option<Message> {
        let metadata = self.pool.metadata.view();
        metadata.of(part).take_continuation().map(|next| metadata.of(&next).message(next))
    }

    /// Frees all of a message's frames.
    pub fn free_message(&mut self, first: Frame) {
        self.free_continuations(&first);
        self.free(first);
    }

    /// Frees the frames that follow a message's first, and says how many.
    pub(crate) fn free_continuations(&mut self, first: &Frame) -> u32 {
        let mut freed = 0;
        let mut next = self.detach_rest(first);
        while let Some(part) = next {
            next = self.detach_rest(&part.frame);
            self.free(part.frame);
            freed += 1;
        }
        freed
    }

    /// Copies a message, in the form that [`copy_frames`](Self::copy_frames) gives, into idle frames.
    #[inline]
    pub(crate) fn store(&mut self, bytes: &[u8]) -> Option<Message> {
        let mut list: Option<PartList> = None;
        for frame in ethernet_frames(bytes) {
            for (index, part) in frame.chunks(MAX_MESSAGE).enumerate() {
                let has_room = list.as_ref().is_none_or(|list| list.size.frames < MAX_PARTS);
                let Some(frame) = has_room.then(|| self.take()).flatten() else {
                    self.free_message(list?.first.frame);
                    return None;
                };
                let part = self.memory.write(frame, part);
                list = Some(self.add(list, part, index > 0));
            }
        }
        list.map(|list| self.finish(list))
    }

    /// Appends a message's Ethernet frames as they came, one after the other.
    #[inline]
    pub fn copy_frames(&self, message: &Message, out: &mut Vec<u8>) {
        let metadata = self.pool.metadata.view();
        out.extend_from_slice(self.memory.message(message));
        let mut next = metadata.of(&message.frame).continuation();
        while let Some(frame) = next {
            let meta = metadata.of(&frame);
            out.extend_from_slice(self.memory.message(&meta.message(frame)));
            next = meta.continuation();
        }
    }

    /// Appends one Ethernet frame with a message's whole datagram, however it came.
    #[inline]
    pub fn copy_datagram(&self, message: &Message, out: &mut Vec<u8>) {
        let start = out.len();
        self.copy_frames(message, out);
        if self.is_long(message) {
            join_fragments(out, start);
        }
    }

    /// A message's Ethernet frames in one piece. Only a long one is copied for that.
    #[inline]
    pub(crate) fn contiguous<'a>(&'a mut self, message: &'a mut Message, scratch: &'a mut Vec<u8>) -> &'a mut [u8] {
        if !self.is_long(message) {
            return self.memory.message_mut(message);
        }
        scratch.clear();
        self.copy_frames(message, scratch);
        scratch
    }

    /// Visits a message's parts in order.
    pub fn each_part(&mut self, message: &mut Message, mut visit: impl FnMut(MessagePart<'_>)) {
        let metadata = self.pool.metadata.view();
        let mut next = Some(Message { frame: Frame::owned(message.frame.index()), ..*message });
        while let Some(mut part) = next {
            let meta = metadata.of(&part.frame);
            next = meta.continuation().map(|frame| metadata.of(&frame).message(frame));
            visit(MessagePart {
                frame: part.frame.index(),
                start: part.start,
                is_continued: meta.continues_ethernet_frame(),
                bytes: self.memory.message_mut(&mut part),
            });
        }
    }
}
