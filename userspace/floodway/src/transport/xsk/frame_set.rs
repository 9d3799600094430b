//! Remembers which frames the kernel has.

use fixedbitset::FixedBitSet;
use floodway_engine::Frame;

pub(super) struct FrameSet {
    frames: FixedBitSet,
    len: u32,
}

impl FrameSet {
    pub(super) fn new(frames: usize) -> Self {
        Self { frames: FixedBitSet::with_capacity(frames), len: 0 }
    }

    #[inline]
    pub(super) fn len(&self) -> u32 {
        self.len
    }

    /// For a frame that is about to be lent.
    #[inline]
    pub(super) fn insert(&mut self, frame: &Frame) {
        self.frames.insert(frame.index() as usize);
        self.len += 1;
    }

    #[inline]
    pub(super) fn remove(&mut self, frame: &Frame) {
        self.frames.remove(frame.index() as usize);
        self.len -= 1;
    }

    /// # Safety
    /// The kernel has let go of the frames.
    pub(super) unsafe fn reclaim(self) -> impl Iterator<Item = Frame> {
        // SAFETY: each frame here was lent and has not come back.
        self.frames.into_ones().map(|index| unsafe { Frame::reclaim(index as u32) })
    }
}
