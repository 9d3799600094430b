//! What is known of the message in each frame, kept in a table beside the frames.

use super::frame::{Frame, Message};
use crate::class::Class;
use prefetch_index::prefetch_index;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

/// One frame's metadata. Only the frame's owner uses it: the fields are atomic so that workers can share the array,
/// and the queue that hands a frame over orders the accesses.
#[derive(Default)]
pub(crate) struct FrameMeta {
    /// The next frame in its chain.
    pub(super) next: AtomicU32,
    class: AtomicU32,
    /// The message's length in the upper half, and its start in the lower.
    extent: AtomicU32,
    /// The frame that a long message goes on in, plus one. It is 0 in every other frame, idle ones included.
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
    pub(crate) fn continuation(&self) -> Option<Frame> {
        self.continuation.load(Relaxed).checked_sub(1).map(Frame::owned)
    }

    pub(crate) fn set_continuation(&self, frame: Option<Frame>) {
        self.continuation.store(frame.map_or(0, |frame| frame.lend() + 1), Relaxed);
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
        meta.extent.store(u32::from(message.len) << 16 | u32::from(message.start), Relaxed);
        meta.arrived.store(arrived, Relaxed);
        message.frame
    }
}
