//! Frames, what is known of the message in each, and chains of them.

use crate::class::Class;
use prefetch_index::prefetch_index;
use std::hint::select_unpredictable;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

pub const FRAME_SIZE: usize = 2048;
/// Where the kernel starts a message in its frame. We do the same.
pub const HEADROOM: usize = 256;
/// The longest message, link headers included, that a frame holds.
pub const MAX_MESSAGE: usize = FRAME_SIZE - HEADROOM;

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

    /// Copies at most [`MAX_MESSAGE`] bytes into a frame.
    #[inline]
    fn write(&mut self, mut frame: Frame, bytes: &[u8]) -> Message {
        self.frame_mut(&mut frame)[HEADROOM..][..bytes.len()].copy_from_slice(bytes);
        Message { frame, start: HEADROOM as u16, len: bytes.len() as u16 }
    }
}

/// One frame's metadata. Only the frame's owner uses it: the fields are atomic so that workers can share the array,
/// and the queue that hands a frame over orders the accesses.
#[derive(Default)]
pub(crate) struct Link {
    next: AtomicU32,
    class: AtomicU32,
    /// The length above the start.
    extent: AtomicU32,
    /// The frame that a long message goes on in, plus one. It is 0 in every other frame, idle ones included.
    further: AtomicU32,
    arrived: AtomicU64,
}

impl Link {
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
    pub(crate) fn further(&self) -> Option<Frame> {
        self.further.load(Relaxed).checked_sub(1).map(Frame)
    }

    pub(crate) fn set_further(&self, frame: Option<Frame>) {
        self.further.store(frame.map_or(0, |frame| frame.lend() + 1), Relaxed);
    }
}

/// The metadata of every frame, by index.
#[derive(Clone)]
pub(crate) struct Links(Arc<[Link]>);

impl Links {
    pub(crate) fn new(frames: u32) -> Self {
        Self((0..frames).map(|_| Link::default()).collect())
    }

    #[inline]
    pub(crate) fn view(&self) -> LinksView<'_> {
        LinksView(&self.0)
    }
}

/// [`Links`] in a form that a loop can keep in registers.
#[derive(Clone, Copy)]
pub(crate) struct LinksView<'a>(&'a [Link]);

impl<'a> LinksView<'a> {
    #[inline]
    pub(crate) fn of(self, frame: &Frame) -> &'a Link {
        &self.0[frame.0 as usize]
    }

    /// Starts fetching a frame's link into the cache.
    #[inline]
    pub(crate) fn prefetch(self, frame: &Frame) {
        prefetch_index(self.0, frame.0 as usize);
    }

    /// Records what a frame holds, so that its handle alone can stand for the message.
    #[inline]
    pub(crate) fn label(self, message: Message, class: Class, arrived: u64) -> Frame {
        let link = self.of(&message.frame);
        link.class.store(class.bits(), Relaxed);
        link.extent.store(u32::from(message.len) << 16 | u32::from(message.start), Relaxed);
        link.arrived.store(arrived, Relaxed);
        message.frame
    }
}

/// Frames in order, linked by index. It owns them.
#[derive(Debug, Default)]
pub(crate) struct Chain {
    head: u32,
    tail: u32,
    len: u32,
}

impl Chain {
    #[inline]
    pub(crate) fn of(frame: Frame) -> Self {
        Self { head: frame.0, tail: frame.0, len: 1 }
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(crate) fn push(&mut self, frame: Frame, links: LinksView<'_>) {
        // In an empty chain the frame is linked to itself, which nobody reads, to save a branch that would be mispredicted.
        let last = select_unpredictable(self.len == 0, frame.0, self.tail);
        self.head = select_unpredictable(self.len == 0, frame.0, self.head);
        links.0[last as usize].next.store(frame.0, Relaxed);
        self.tail = frame.lend();
        self.len += 1;
    }

    pub(crate) fn push_front(&mut self, frame: Frame, links: LinksView<'_>) {
        links.of(&frame).next.store(self.head, Relaxed);
        if self.len == 0 {
            self.tail = frame.0;
        }
        self.head = frame.lend();
        self.len += 1;
    }

    #[inline]
    pub(crate) fn pop<'a>(&mut self, links: LinksView<'a>) -> Option<(Frame, &'a Link)> {
        self.len = self.len.checked_sub(1)?;
        let frame = Frame(self.head);
        let link = links.of(&frame);
        self.head = link.next.load(Relaxed);
        Some((frame, link))
    }

    /// Starts fetching the links of the next few messages, if they arrived one after the other.
    #[inline]
    pub(crate) fn prefetch(&self, links: LinksView<'_>) {
        [0, 2, 4].into_iter().for_each(|step| prefetch_index(links.0, self.head as usize + step));
    }

    /// Every message, in order.
    #[inline]
    pub(crate) fn into_messages(self, links: LinksView<'_>) -> impl Iterator<Item = Message> {
        let mut next = self.head;
        (0..self.len).map(move |_| {
            let frame = Frame(next);
            let link = links.of(&frame);
            next = link.next.load(Relaxed);
            link.message(frame)
        })
    }

    /// Looks at the oldest message.
    pub(crate) fn peek<T>(&self, links: LinksView<'_>, look: impl FnOnce(&mut Message, &Link) -> T) -> Option<T> {
        let link = links.0.get(self.head as usize).filter(|_| self.len > 0)?;
        Some(look(&mut link.message(Frame(self.head)), link))
    }
}
