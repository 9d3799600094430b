//! The move-only handle of a frame, and access to its bytes.

use crate::limits::{FRAME_SIZE, HEADROOM};

/// The right to use one frame of the pool. It can be moved, never copied, so a frame has one owner.
#[derive(Debug, PartialEq, Eq)]
#[must_use = "a frame that is dropped never returns to the pool"]
pub struct Frame(u32);

impl Frame {
    #[inline]
    pub fn index(&self) -> u32 {
        self.0
    }

    /// Gives the frame to an owner that knows it only by index: the kernel, or a chain.
    #[inline]
    pub fn lend(self) -> u32 {
        self.0
    }

    /// Takes back a frame that was lent.
    ///
    /// ```compile_fail,E0133
    /// let forged = floodway_engine::Frame::reclaim(0);
    /// ```
    ///
    /// # Safety
    /// The frame was [lent](Self::lend), its borrower is done with it, and this is the only call for that loan.
    /// A [`Memory`] may rely on a frame having one handle.
    #[inline]
    #[allow(unsafe_code)]
    pub unsafe fn reclaim(index: u32) -> Self {
        Self(index)
    }

    /// The handle of a frame that a chain or the pool owns.
    #[inline]
    pub(crate) fn owned(index: u32) -> Self {
        Self(index)
    }
}

/// An Ethernet frame of `len` bytes that starts `start` bytes into a frame of the pool, or the first part of a long one.
#[derive(Debug)]
#[repr(C)]
pub struct Message {
    pub frame: Frame,
    pub start: u16,
    pub len: u16,
}

/// The bytes of the pool's frames. Holding a [`Frame`] is the permission to touch them.
pub trait Memory {
    fn frame<'a>(&'a self, frame: &'a Frame) -> &'a [u8; FRAME_SIZE];
    fn frame_mut<'a>(&'a mut self, frame: &'a mut Frame) -> &'a mut [u8; FRAME_SIZE];

    #[inline]
    fn message<'a>(&'a self, message: &'a Message) -> &'a [u8] {
        &self.frame(&message.frame)[message.start.into()..][..message.len.into()]
    }

    #[inline]
    fn message_mut<'a>(&'a mut self, message: &'a mut Message) -> &'a mut [u8] {
        &mut self.frame_mut(&mut message.frame)[message.start.into()..][..message.len.into()]
    }

    /// Copies at most `MAX_MESSAGE` bytes into a frame.
    #[inline]
    fn write(&mut self, mut frame: Frame, bytes: &[u8]) -> Message {
        self.frame_mut(&mut frame)[HEADROOM..][..bytes.len()].copy_from_slice(bytes);
        Message { frame, start: HEADROOM as u16, len: bytes.len() as u16 }
    }
}
