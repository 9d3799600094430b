//! A first-in, first-out list of frames, linked by index through their metadata.

use super::frame::{Frame, Memory, Message};
use super::metadata::{FrameMeta, FrameMetaView};
use crate::limits::HEADROOM;
use prefetch_index::prefetch_index;
use std::hint::select_unpredictable;
use std::sync::atomic::Ordering::Relaxed;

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
        Self { head: frame.index(), tail: frame.index(), len: 1 }
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn push(&mut self, frame: Frame, metadata: FrameMetaView<'_>) {
        // In an empty chain the frame is linked to itself, which nobody reads, to save a branch that would be mispredicted.
        let last = select_unpredictable(self.len == 0, frame.index(), self.tail);
        self.head = select_unpredictable(self.len == 0, frame.index(), self.head);
        metadata.0[last as usize].next.store(frame.index(), Relaxed);
        self.tail = frame.lend();
        self.len += 1;
    }

    pub(crate) fn push_front(&mut self, frame: Frame, metadata: FrameMetaView<'_>) {
        metadata.of(&frame).next.store(self.head, Relaxed);
        if self.len == 0 {
            self.tail = frame.index();
        }
        self.head = frame.lend();
        self.len += 1;
    }

    /// Puts a frame ahead of the first one that `is_later` picks, or at the end.
    pub(crate) fn insert_before(
        &mut self,
        frame: Frame,
        metadata: FrameMetaView<'_>,
        is_later: impl Fn(&FrameMeta) -> bool,
    ) {
        match self.iter(metadata).take_while(|meta| !is_later(meta)).enumerate().last() {
            None => self.push_front(frame, metadata),
            Some((place, _)) if place + 1 == self.len as usize => self.push(frame, metadata),
            Some((_, before)) => {
                metadata.of(&frame).next.store(before.next.load(Relaxed), Relaxed);
                before.next.store(frame.lend(), Relaxed);
                self.len += 1;
            }
        }
    }

    /// The metadata of every frame, in order.
    pub(crate) fn iter<'a>(&self, metadata: FrameMetaView<'a>) -> impl Iterator<Item = &'a FrameMeta> + use<'a> {
        let mut next = self.head;
        (0..self.len).map(move |_| {
            let meta = &metadata.0[next as usize];
            next = meta.next.load(Relaxed);
            meta
        })
    }

    #[inline]
    pub(crate) fn pop<'a>(&mut self, metadata: FrameMetaView<'a>) -> Option<(Frame, &'a FrameMeta)> {
        self.len = self.len.checked_sub(1)?;
        let frame = Frame::owned(self.head);
        let meta = metadata.of(&frame);
        self.head = meta.next.load(Relaxed);
        Some((frame, meta))
    }

    /// Starts fetching the metadata of the next few messages, if they arrived one after the other.
    #[inline]
    pub(crate) fn prefetch(&self, metadata: FrameMetaView<'_>) {
        for step in [0, 2, 4] {
            prefetch_index(metadata.0, self.head as usize + step);
        }
    }

    /// Starts fetching the headers of the second message, for one who is about to read the first's.
    #[inline]
    pub(crate) fn prefetch_second(&self, metadata: FrameMetaView<'_>, memory: &impl Memory) {
        if self.len > 1 {
            let second = Frame::owned(metadata.0[self.head as usize].next.load(Relaxed));
            metadata.prefetch(&second);
            prefetch_index(memory.frame(&second), HEADROOM);
        }
    }

    /// Every message, in order.
    #[inline]
    pub(crate) fn into_messages(self, metadata: FrameMetaView<'_>) -> impl Iterator<Item = Message> {
        let mut next = self.head;
        (0..self.len).map(move |_| {
            let frame = Frame::owned(next);
            let meta = metadata.of(&frame);
            next = meta.next.load(Relaxed);
            meta.message(frame)
        })
    }

    /// Looks at the oldest message.
    pub(crate) fn peek<T>(
        &self,
        metadata: FrameMetaView<'_>,
        look: impl FnOnce(&mut Message, &FrameMeta) -> T,
    ) -> Option<T> {
        let meta = metadata.0.get(self.head as usize).filter(|_| self.len > 0)?;
        Some(look(&mut meta.message(Frame::owned(self.head)), meta))
    }
}
