//! The frames that all workers share, and each worker's cache of idle ones.

use crate::class::Class;
use crate::frame::{Frame, Links, MAX_MESSAGE, Memory, Message};
use crate::idle::Idle;
use std::sync::Arc;

/// A cache is filled, and emptied, to this many frames.
const MOVE: u32 = 128;
/// The most that a worker keeps to itself.
pub(crate) const CACHE: u32 = 3 * MOVE;

/// So many can come or go together without the cache having to grow.
const AT_ONCE: u32 = 1024;

pub(crate) struct Pool {
    pub(crate) links: Links,
    idle: Idle,
}

impl Pool {
    pub(crate) fn new(frames: u32) -> Self {
        Self { links: Links::new(frames), idle: Idle::new(frames) }
    }
}

/// One worker's way to the pool: the idle frames that it used last, and so has in its CPU's cache, and their bytes.
pub struct Frames<M> {
    pub memory: M,
    cache: Vec<Frame>,
    /// Where it draws from the idle chain next.
    hand: usize,
    pool: Arc<Pool>,
}

impl<M: Memory> Frames<M> {
    pub(crate) fn new(pool: Arc<Pool>, memory: M) -> Self {
        Self { memory, cache: Vec::with_capacity((CACHE + AT_ONCE) as usize), hand: 0, pool }
    }

    /// An idle frame. The pool is sized so that there is one for whoever keeps within its reserve.
    #[inline]
    pub fn take(&mut self) -> Option<Frame> {
        if self.cache.is_empty() {
            self.draw();
        }
        self.cache.pop()
    }

    /// Up to `most` idle frames for a ring, in the order of their addresses: they will be out of any cache by the
    /// time that they are used. Fewer may not mean that there are no more; none does.
    #[inline]
    pub fn take_in_order(&mut self, most: u32) -> impl ExactSizeIterator<Item = Frame> + use<'_, M> {
        self.spill();
        let kept = self.cache.len();
        self.pool.idle.draw(&mut self.hand, most.min(AT_ONCE), &mut self.cache);
        self.cache.drain(kept..)
    }

    #[inline]
    pub fn free(&mut self, frame: Frame) {
        self.free_all([frame], |_| {});
    }

    /// Frees frames, after a last look at them.
    #[inline]
    pub(crate) fn free_all(&mut self, frames: impl IntoIterator<Item = Frame>, look: impl FnOnce(&[Frame])) {
        let before = self.cache.len();
        self.cache.extend(frames);
        look(&self.cache[before..]);
        if self.cache.len() > CACHE as usize {
            self.spill();
        }
    }

    /// Copies a message of any length into idle frames, and gives its first part.
    #[inline]
    pub(crate) fn store(&mut self, bytes: &[u8]) -> Option<Message> {
        let (first, rest) = bytes.split_at(bytes.len().min(MAX_MESSAGE));
        let frame = self.take()?;
        let message = self.memory.write(frame, first);
        // From the end, so that each part goes in right after the first.
        for part in rest.chunks(MAX_MESSAGE).rev() {
            let Some(frame) = self.take() else {
                self.free_further(&message.frame);
                self.free(message.frame);
                return None;
            };
            let links = self.pool.links.view();
            let frame = links.label(self.memory.write(frame, part), Class::default(), 0);
            links.of(&frame).set_further(links.of(&message.frame).further());
            links.of(&message.frame).set_further(Some(frame));
        }
        Some(message)
    }

    /// Appends the whole of a message, however many frames it has.
    #[inline]
    pub fn copy(&self, message: &Message, out: &mut Vec<u8>) {
        let links = self.pool.links.view();
        out.extend_from_slice(self.memory.message(message));
        for frame in std::iter::successors(links.of(&message.frame).further(), |frame| links.of(frame).further()) {
            out.extend_from_slice(self.memory.message(&links.of(&frame).message(frame)));
        }
    }

    /// Frees the frames that follow a message's first, and says how many.
    pub(crate) fn free_further(&mut self, first: &Frame) -> u32 {
        let mut freed = 0;
        while let Some(frame) = self.pool.links.view().of(first).further() {
            let links = self.pool.links.view();
            links.of(first).set_further(links.of(&frame).further());
            links.of(&frame).set_further(None);
            self.free(frame);
            freed += 1;
        }
        freed
    }

    /// The idle frames in this cache, and those that no worker has cached.
    pub fn idle(&self) -> (u32, u32) {
        (self.cache.len() as u32, self.pool.idle.len())
    }

    #[cold]
    fn draw(&mut self) {
        self.pool.idle.draw(&mut self.hand, MOVE, &mut self.cache);
    }

    /// Keeps only the frames that were freed last.
    #[inline(never)]
    fn spill(&mut self) {
        self.pool.idle.give(self.cache.drain(..self.cache.len().saturating_sub(MOVE as usize)));
    }
}
