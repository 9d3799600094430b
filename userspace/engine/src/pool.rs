//! The idle chain that all workers share, and each worker's cache in front of it.

use crate::class::Class;
use crate::frame::{Frame, Links, MAX_MESSAGE, Memory, Message};
use arrayvec::ArrayVec;
use crossbeam_queue::ArrayQueue;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// Idle frames move between workers this many at a time.
const MOVE: u32 = 128;
/// The most that a worker keeps to itself.
pub(crate) const CACHE: u32 = 3 * MOVE;

/// So many can come back together without the cache having to grow.
const FREED_AT_ONCE: u32 = 1024;

pub(crate) struct Pool {
    pub(crate) links: Links,
    /// Arrays, since walking a chain of frames that have long been idle would miss the cache at each.
    idle: ArrayQueue<ArrayVec<Frame, { MOVE as usize }>>,
    /// How many frames that is.
    idle_frames: AtomicU32,
}

impl Pool {
    pub(crate) fn new(frames: u32) -> Self {
        // Twice what can be needed: a slot stays taken until the worker that pops it gets to finish.
        let pool = Self {
            links: Links::new(frames),
            idle: ArrayQueue::new(2 * frames.div_ceil(MOVE) as usize + 2),
            idle_frames: 0.into(),
        };
        for first in (0..frames).step_by(MOVE as usize) {
            pool.give((first..frames.min(first + MOVE)).map(Frame::reclaim));
        }
        pool
    }

    fn give(&self, frames: impl Iterator<Item = Frame>) {
        let batch = ArrayVec::from_iter(frames);
        self.idle_frames.fetch_add(batch.len() as u32, Relaxed);
        self.idle.push(batch).expect("the idle queue has a slot for every batch of frames");
    }
}

/// One worker's way to the pool: the idle frames that it used last, and so has in its CPU's cache, and their bytes.
pub struct Frames<M> {
    pub memory: M,
    cache: Vec<Frame>,
    pool: Arc<Pool>,
}

impl<M: Memory> Frames<M> {
    pub(crate) fn new(pool: Arc<Pool>, memory: M) -> Self {
        Self { memory, cache: Vec::with_capacity((CACHE + FREED_AT_ONCE) as usize), pool }
    }

    /// An idle frame. The pool is sized so that there is one for whoever keeps within its reserve.
    #[inline]
    pub fn take(&mut self) -> Option<Frame> {
        if self.cache.is_empty() {
            self.draw();
        }
        self.cache.pop()
    }

    /// Up to `most` idle frames. Fewer may not mean that there are no more; none does.
    #[inline]
    pub fn take_some(&mut self, most: usize) -> impl ExactSizeIterator<Item = Frame> + use<'_, M> {
        if self.cache.len() < most.min(MOVE as usize) {
            self.draw();
        }
        self.cache.drain(self.cache.len().saturating_sub(most)..)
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
        while self.cache.len() > CACHE as usize {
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
        (self.cache.len() as u32, self.pool.idle_frames.load(Relaxed))
    }

    #[cold]
    fn draw(&mut self) {
        let batch = self.pool.idle.pop().unwrap_or_default();
        self.pool.idle_frames.fetch_sub(batch.len() as u32, Relaxed);
        self.cache.extend(batch);
    }

    #[cold]
    fn spill(&mut self) {
        self.pool.give(self.cache.drain(..MOVE as usize));
    }
}
