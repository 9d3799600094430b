//! What is known of the message in each frame, kept in a table beside the frames.

use super::frame::{Frame, Message};
use crate::class::Class;
use prefetch_index::prefetch_index;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// The next part of a message goes on with the same jumbo frame, and is not the next fragment.
const SAME_ETHERNET_FRAME: u32 = 1 << 31;

/// How much a message takes: frames of the pool, and bytes on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MessageSize {
    pub frames: u32,
    pub bytes: u32,
}

impl std::ops::AddAssign for MessageSize {
    fn add_assign(&mut self, other: Self) {
        self.frames += other.frames;
        self.bytes += other.bytes;
    }
}

/// One frame's metadata. Only the frame's owner uses it: the fields are atomic so that workers can share the array,
/// and the queue that hands a frame over orders the accesses.
#[derive(Default)]
pub(crate) struct FrameMeta {
    /// The next frame in its chain.
    pub(super) next: AtomicU32,
    /// In the second frame of a long message, this and `arrived` are its [`MessageSize`] instead.
    class: AtomicU32,
    /// The message's length in the upper half, and its start in the lower.
    extent: AtomicU32,
    /// The frame that a long message goes on in, plus one, with [`SAME_ETHERNET_FRAME`] if that applies. It is 0 in
    /// every other frame, idle ones included.
    continuation: AtomicU32,
    arrived: AtomicU64,
}

impl FrameMeta {
    #[inline]
    pub(crate) fn class(&self) -> Class {
        Class::from_bits(self.class.load(Relaxed))
    }

    #[inline]
    pub(crate) fn arrived(&self) -> u64 {
        self.arrived.load(Relaxed)
    }

    #[inline]
    pub(crate) fn message(&self, frame: Frame) -> Message {
        let extent = self.extent.load(Relaxed);
        Message { frame, start: extent as u16, len: (extent >> 16) as u16 }
    }

    #[inline]
    pub(super) fn set_extent(&self, message: &Message) {
        self.extent.store(u32::from(message.len) << 16 | u32::from(message.start), Relaxed);
    }

    #[inline]
    pub(crate) fn is_long(&self) -> bool {
        self.continuation.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn continuation(&self) -> Option<Frame> {
        (self.continuation.load(Relaxed) & !SAME_ETHERNET_FRAME).checked_sub(1).map(Frame::owned)
    }

    pub(super) fn continues_ethernet_frame(&self) -> bool {
        self.continuation.load(Relaxed) & SAME_ETHERNET_FRAME != 0
    }

    pub(super) fn set_continuation(&self, frame: Frame, is_same_ethernet_frame: bool) {
        let flag = if is_same_ethernet_frame { SAME_ETHERNET_FRAME } else { 0 };
        self.continuation.store((frame.lend() + 1) | flag, Relaxed);
    }

    pub(super) fn take_continuation(&self) -> Option<Frame> {
        self.continuation().inspect(|_| self.continuation.store(0, Relaxed))
    }

    /// Only for the second frame of a long message.
    pub(super) fn set_size(&self, size: MessageSize) {
        self.class.store(size.frames, Relaxed);
        self.arrived.store(size.bytes.into(), Relaxed);
    }

    /// The bytes of its datagram that a [fragment](FrameMetaView::label_fragment) has.
    pub(crate) fn span(&self) -> Range<u16> {
        let bits = self.class.load(Relaxed);
        bits as u16..(bits >> 16) as u16
    }
}

/// The metadata of every frame, by index.
#[derive(Clone)]
pub(crate) struct FrameMetaTable(Arc<[FrameMeta]>);

impl FrameMetaTable {
    pub(crate) fn new(frames: u32) -> Self {
        Self((0..frames).map(|_| FrameMeta::default()).collect())
    }

    #[inline]
    pub(crate) fn view(&self) -> FrameMetaView<'_> {
        FrameMetaView(&self.0)
    }
}

/// [`FrameMetaTable`] in a form that a loop can keep in registers.
#[derive(Clone, Copy)]
pub(crate) struct FrameMetaView<'a>(pub(super) &'a [FrameMeta]);

impl<'a> FrameMetaView<'a> {
    #[inline]
    pub(crate) fn of(self, frame: &Frame) -> &'a FrameMeta {
        &self.0[frame.index() as usize]
    }

    /// Starts fetching a frame's metadata into the cache.
    #[inline]
    pub(crate) fn prefetch(self, frame: &Frame) {
        prefetch_index(self.0, frame.index() as usize);
    }

    /// Records what a frame holds, so that its handle alone can stand for the message.
    #[inline]
    pub(crate) fn label(self, message: Message, class: Class, arrived: u64) -> Frame {
        let meta = self.of(&message.frame);
        meta.class.store(class.bits(), Relaxed);
        meta.set_extent(&message);
        meta.arrived.store(arrived, Relaxed);
        message.frame
    }

    /// The same for a fragment that waits for the rest of its datagram. It has no class yet.
    pub(crate) fn label_fragment(self, message: Message, span: Range<u16>) -> Frame {
        self.label(message, Class::from_bits(u32::from(span.end) << 16 | u32::from(span.start)), 0)
    }

    #[inline]
    pub(crate) fn size(self, message: &Message) -> MessageSize {
        self.long_size(self.of(&message.frame)).unwrap_or(MessageSize { frames: 1, bytes: message.len.into() })
    }

    /// The size of the message that starts in a frame, if it has more.
    #[inline]
    pub(crate) fn long_size(self, first: &FrameMeta) -> Option<MessageSize> {
        let second = self.of(&first.continuation()?);
        Some(MessageSize { frames: second.class.load(Relaxed), bytes: second.arrived.load(Relaxed) as u32 })
    }
}
