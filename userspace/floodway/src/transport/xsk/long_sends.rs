//! Long messages in a TX ring. Each takes several descriptors, and has left once the kernel has completed them all.

use crate::memory::Pipeline;
use af_xdp::Descriptor;
use fixedbitset::FixedBitSet;
use floodway_engine::{Frame, Message, MessagePart, Reason};
use std::collections::VecDeque;

const MAC_LEN: usize = 6;

struct LongSend {
    /// The kernel only reads the frames, so they stay ours.
    first: Frame,
    /// How many of the first entries of [`LongSends::parts`] are this one's, and not known to be completed.
    parts_left: u32,
    is_dropped: bool,
}

pub(super) struct LongSends {
    /// Oldest first.
    messages: VecDeque<LongSend>,
    /// The indices of their frames, in the same order.
    parts: VecDeque<u32>,
    /// The frames that the kernel has yet to complete.
    in_flight: FixedBitSet,
}

/// What a socket can send.
#[derive(Clone, Copy)]
pub(super) struct FrameLimits {
    pub longest: usize,
    pub takes_jumbo: bool,
}

impl LongSends {
    /// `frames` is the size of the UMEM, and `most` that of the TX ring.
    pub(super) fn new(frames: usize, most: usize) -> Self {
        Self {
            messages: VecDeque::with_capacity(most),
            parts: VecDeque::with_capacity(most),
            in_flight: FixedBitSet::with_capacity(frames),
        }
    }

    /// No fewer than the descriptors that are in flight.
    #[inline]
    pub(super) fn frames(&self) -> u32 {
        self.parts.len() as u32
    }

    /// Appends a message's descriptors to `out`. One that the link cannot carry is dropped instead, as the kernel
    /// checks no MTU, and never completes a descriptor that it finds invalid.
    pub(super) fn add(
        &mut self,
        mut message: Message,
        limits: FrameLimits,
        pipeline: &mut Pipeline,
        out: &mut Vec<Descriptor>,
    ) {
        let chunk_size = pipeline.frames.memory.umem().chunk_size();
        let before = out.len();
        let mut destination = None;
        let mut frame_len = 0;
        let mut fits = true;
        pipeline.frames.each_part(&mut message, |MessagePart { frame, start, bytes, is_continued }| {
            // A gate readdresses only the first fragment.
            if let (0, Some(mac)) = (frame_len, bytes.first_chunk_mut::<MAC_LEN>()) {
                *mac = *destination.get_or_insert(*mac);
            }
            frame_len += bytes.len();
            fits &= frame_len <= limits.longest && (limits.takes_jumbo || !is_continued);
            if !is_continued {
                frame_len = 0;
            }
            let address = chunk_size.address(frame) + u64::from(start);
            out.push(Descriptor { address, len: bytes.len() as u32, is_continued });
        });
        if !fits {
            out.truncate(before);
            return pipeline.complete(message.frame, Err(Reason::SendFailed));
        }
        for frame in out[before..].iter().map(|part| chunk_size.index(part.address)) {
            self.in_flight.insert(frame as usize);
            self.parts.push_back(frame);
        }
        let parts_left = (out.len() - before) as u32;
        self.messages.push_back(LongSend { first: message.frame, parts_left, is_dropped: false });
    }

    /// Takes the completion of a frame, and says whether that was part of a long message.
    #[inline]
    pub(super) fn take_completion(&mut self, frame: u32, is_dropped: bool) -> bool {
        if !self.in_flight.contains(frame as usize) {
            return false;
        }
        self.in_flight.remove(frame as usize);
        if is_dropped {
            self.note_dropped(frame);
        }
        true
    }

    #[cold]
    fn note_dropped(&mut self, frame: u32) {
        let mut parts = self.parts.iter();
        for message in &mut self.messages {
            message.is_dropped |=
                parts.by_ref().take(message.parts_left as usize).filter(|&&part| part == frame).count() > 0;
        }
    }

    /// Ends the account of the oldest messages, as far as all their frames are completed.
    #[inline]
    pub(super) fn complete(&mut self, pipeline: &mut Pipeline) {
        while self.parts.pop_front_if(|part| !self.in_flight.contains(*part as usize)).is_some() {
            self.messages[0].parts_left -= 1;
            if let Some(LongSend { first, is_dropped, .. }) =
                self.messages.pop_front_if(|oldest| oldest.parts_left == 0)
            {
                pipeline.complete(first, if is_dropped { Err(Reason::SendFailed) } else { Ok(()) });
            }
        }
    }

    /// Drops all that is in flight on a socket that has closed.
    pub(super) fn abandon(&mut self, pipeline: &mut Pipeline) {
        self.parts.clear();
        self.in_flight.clear();
        self.messages.drain(..).for_each(|message| pipeline.complete(message.first, Err(Reason::SendFailed)));
    }
}
