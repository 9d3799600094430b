//! The idle frames that all workers share, as one atomic bit for each frame.
//!
//! Frames come back in the order in which messages leave, which priorities and turns have shuffled. Bits put them in
//! the order of their addresses again, at no cost. Messages that arrive together then share pages and cache lines of
//! metadata, which spares the worker and the kernel a TLB and a cache miss for most of them.

use super::frame::Frame;
use crate::set::IndexSet;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

/// A cursor goes round the frames in use, a quarter as many again, and this many more. The slack lets a stretch become
/// idle as a whole before the cursor is back, and the limit keeps a quiet gateway to a small part of its pool.
const SLACK: u32 = 1024;

pub(crate) struct IdleBitmap {
    words: Box<[AtomicU64]>,
    /// The set bits that nobody has claimed. Whoever lowers it is sure to find as many.
    count: AtomicU32,
    frames: u32,
}

impl IdleBitmap {
    pub(crate) fn new(frames: u32) -> Self {
        let words = (0..frames.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let idle = Self { words, count: AtomicU32::new(0), frames };
        idle.put((0..frames).map(Frame::owned));
        idle
    }

    pub(crate) fn len(&self) -> u32 {
        self.count.load(Relaxed)
    }

    #[inline]
    pub(crate) fn put(&self, frames: impl ExactSizeIterator<Item = Frame>) {
        let count = frames.len() as u32;
        let mut word = 0;
        let mut bits = 0;
        let set = |word: u32, bits: u64| {
            if bits != 0 {
                self.words[word as usize].fetch_or(bits, Release);
            }
        };
        for index in frames.map(Frame::lend) {
            if index / 64 != word {
                set(word, bits);
                word = index / 64;
                bits = 0;
            }
            bits |= 1 << (index % 64);
        }
        set(word, bits);
        self.count.fetch_add(count, Release);
    }

    /// Appends `most` frames, or all that there are, in rising order from where `cursor` stands.
    #[inline]
    pub(crate) fn take(&self, cursor: &mut usize, most: u32, out: &mut Vec<Frame>) {
        let (Ok(idle) | Err(idle)) = self.count.try_update(AcqRel, Acquire, |idle| Some(idle.saturating_sub(most)));
        let mut wanted = most.min(idle);
        let used = self.frames - idle + most;
        let mut end = self.words.len().min((used + used / 4 + SLACK).div_ceil(64) as usize);
        while wanted > 0 {
            if *cursor >= end {
                // Other workers may have taken what was idle within the limit.
                *cursor = 0;
                end = self.words.len();
            }
            let word = &self.words[*cursor];
            let all = word.load(Relaxed);
            let surplus = without_lowest(all, wanted);
            if all != 0 {
                let claim = all ^ surplus;
                let taken = word.fetch_and(!claim, Acquire) & claim;
                out.extend(IndexSet::from_bits(taken).iter().map(|bit| Frame::owned((*cursor * 64 + bit) as u32)));
                wanted -= taken.count_ones();
            }
            *cursor += usize::from(surplus == 0);
        }
    }
}

/// Clears the lowest `count` of the bits that are set.
#[inline]
fn without_lowest(bits: u64, count: u32) -> u64 {
    if bits.count_ones() > count { (0..count).fold(bits, |rest, _| rest & (rest - 1)) } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::atomic::AtomicBool;

    #[test]
    fn shuffled_frames_come_back_in_order_and_from_a_small_part_of_the_pool() {
        let idle = IdleBitmap::new(100_000);
        let mut random = fastrand::Rng::with_seed(1);
        let mut cursor = 0;
        let mut ring = Vec::new();
        let mut leaps = 0;
        idle.take(&mut cursor, 4000, &mut ring);
        for _ in 0..1000 {
            let mut batch: Vec<_> = ring.drain(..100).collect();
            random.shuffle(&mut batch);
            idle.put(batch.into_iter());
            idle.take(&mut cursor, 100, &mut ring);
            leaps += ring[3899..].windows(2).filter(|pair| pair[1].index() != pair[0].index() + 1).count();
            assert!(ring.iter().all(|frame| frame.index() < 6400));
        }
        assert!(leaps < 40, "{leaps} leaps in some 17 rounds of the cursor");
    }

    #[test]
    fn threads_that_share_just_enough_frames_always_get_theirs_and_never_the_same() {
        const EACH: u32 = 333;
        let idle = IdleBitmap::new(3 * EACH);
        let owned: Vec<_> = (0..3 * EACH).map(|_| AtomicBool::new(false)).collect();
        let work = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut cursor = 0;
            let mut held = Vec::new();
            for left in (0..20_000).rev() {
                let before = held.len();
                let wanted = random.u32(..=EACH - held.len() as u32);
                idle.take(&mut cursor, wanted, &mut held);
                assert_eq!(held.len(), before + wanted as usize);
                assert!(held[before..].iter().all(|frame| !owned[frame.index() as usize].swap(true, Relaxed)));
                let kept = random.usize(..=held.len().min(left));
                held[kept..].iter().for_each(|frame| owned[frame.index() as usize].store(false, Relaxed));
                idle.put(held.drain(kept..));
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|seed| drop(scope.spawn(move || work(seed)))));
        let mut all = Vec::new();
        idle.take(&mut 0, 4 * EACH, &mut all);
        assert!(all.iter().map(Frame::index).eq(0..3 * EACH));
    }
}
