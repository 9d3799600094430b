//! One worker's cache of idle frames, in front of the pool that all share.

use super::frame::{Frame, Memory};
use super::idle::IdleBitmap;
use super::metadata::FrameMetaTable;
use std::sync::Arc;

/// A cache is filled, and emptied, to this many frames.
const CACHE_TARGET: u32 = 128;
/// The most that a worker keeps to itself.
pub(crate) const MAX_CACHED: u32 = 3 * CACHE_TARGET;

/// So many can come or go together without the cache having to grow.
const MAX_BURST: u32 = 1024;

/// What all workers share of the frames, apart from their bytes.
pub(crate) struct Pool {
    pub(crate) metadata: FrameMetaTable,
    idle: IdleBitmap,
}

impl Pool {
    pub(crate) fn new(frames: u32) -> Self {
        Self { metadata: FrameMetaTable::new(frames), idle: IdleBitmap::new(frames) }
    }
}

/// How many frames are idle, as one worker sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdleFrames {
    /// In this worker's cache.
    pub cached: u32,
    /// In no worker's cache.
    pub shared: u32,
}

/// One worker's access to the pool: the idle frames that it used last, and so has in its CPU's cache, and their bytes.
pub struct FrameCache<M> {
    pub memory: M,
    cache: Vec<Frame>,
    /// Where in the idle bitmap it looks next.
    cursor: usize,
    pub(super) pool: Arc<Pool>,
}

impl<M: Memory> FrameCache<M> {
    pub(crate) fn new(pool: Arc<Pool>, memory: M) -> Self {
        Self { memory, cache: Vec::with_capacity((MAX_CACHED + MAX_BURST) as usize), cursor: 0, pool }
    }

    /// An idle frame. The pool is sized so that there is one for whoever keeps within its reserve.
    #[inline]
    pub fn take(&mut self) -> Option<Frame> {
        if self.cache.is_empty() {
            self.refill();
        }
        self.cache.pop()
    }

    /// Up to `most` idle frames for a ring, in the order of their addresses: they will be out of any cache by the
    /// time that they are used. Fewer may not mean that there are no more; none does.
    #[inline]
    pub fn take_in_order(&mut self, most: u32) -> impl ExactSizeIterator<Item = Frame> + use<'_, M> {
        self.spill();
        let kept = self.cache.len();
        self.pool.idle.take(&mut self.cursor, most.min(MAX_BURST), &mut self.cache);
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
        if self.cache.len() > MAX_CACHED as usize {
            self.spill();
        }
    }

    pub fn idle(&self) -> IdleFrames {
        IdleFrames { cached: self.cache.len() as u32, shared: self.pool.idle.len() }
    }

    #[cold]
    fn refill(&mut self) {
        self.pool.idle.take(&mut self.cursor, CACHE_TARGET, &mut self.cache);
    }

    /// Keeps only the frames that were freed last.
    #[inline(never)]
    fn spill(&mut self) {
        let surplus = self.cache.len().saturating_sub(CACHE_TARGET as usize);
        self.pool.idle.put(self.cache.drain(..surplus));
    }
}
