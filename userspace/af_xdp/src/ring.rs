//! The single-producer, single-consumer rings that a socket shares with the kernel.
//!
//! Both indices run freely and wrap at 2^32; only their difference and their low bits mean anything.

use crate::mapping::Mapping;
use std::io;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

struct Ring<T> {
    mapping: Arc<Mapping>,
    offsets: libc::xdp_ring_offset,
    size: u32,
    entry: PhantomData<T>,
}

impl<T: Copy> Ring<T> {
    fn new(mapping: Arc<Mapping>, offsets: libc::xdp_ring_offset, size: u32) -> Self {
        assert!(size.is_power_of_two() && mapping.len >= bytes::<T>(&offsets, size));
        assert!([offsets.producer, offsets.consumer, offsets.flags].iter().all(|&at| at % 4 == 0 && at < offsets.desc));
        Self { mapping, offsets, size, entry: PhantomData }
    }

    #[inline]
    fn word(&self, offset: u64) -> &AtomicU32 {
        // SAFETY: `new` checked that the three words are aligned and mapped, and both sides use them atomically.
        unsafe { AtomicU32::from_ptr(self.mapping.start.add(offset as usize).cast()) }
    }

    #[inline]
    fn producer(&self) -> &AtomicU32 {
        self.word(self.offsets.producer)
    }

    #[inline]
    fn consumer(&self) -> &AtomicU32 {
        self.word(self.offsets.consumer)
    }

    /// Finds the slot of any index. It borrows nothing, so a loop keeps it in registers.
    #[inline]
    fn slots(&self) -> impl Fn(u32) -> *mut T + use<T> {
        let first = self.mapping.start.wrapping_add(self.offsets.desc as usize).cast::<T>();
        let mask = self.size - 1;
        move |index| first.wrapping_add((index & mask) as usize)
    }
}

/// How much to map for a ring of `size` entries.
pub(crate) fn bytes<T>(offsets: &libc::xdp_ring_offset, size: u32) -> usize {
    offsets.desc as usize + size as usize * size_of::<T>()
}

/// A ring that we write: fill or TX.
pub(crate) struct Producer<T>(Ring<T>);

impl<T: Copy> Producer<T> {
    pub(crate) fn new(mapping: Arc<Mapping>, offsets: libc::xdp_ring_offset, size: u32) -> Self {
        Self(Ring::new(mapping, offsets, size))
    }

    /// Entries that the other side has not taken yet.
    #[inline]
    pub(crate) fn pending(&self) -> u32 {
        self.0.producer().load(Relaxed).wrapping_sub(self.0.consumer().load(Acquire))
    }

    #[inline]
    pub(crate) fn needs_wakeup(&self) -> bool {
        self.0.word(self.0.offsets.flags).load(Relaxed) & libc::XDP_RING_NEED_WAKEUP != 0
    }

    #[inline]
    pub(crate) fn room(&self) -> u32 {
        self.0.size.saturating_sub(self.pending())
    }

    /// Publishes all of `entries` at once. It panics if they do not fit, since one that was left out would be a lost frame.
    #[inline]
    pub(crate) fn push(&mut self, entries: impl ExactSizeIterator<Item = T>) {
        let start = self.0.producer().load(Relaxed);
        let slot = self.0.slots();
        let count = entries.len();
        assert!(count <= self.room() as usize, "the ring has no room for {count} entries");
        for (step, entry) in (0..count as u32).zip(entries) {
            // SAFETY: the slot is mapped, and the consumer has released it.
            unsafe { slot(start.wrapping_add(step)).write(entry) };
        }
        if count > 0 {
            self.0.producer().store(start.wrapping_add(count as u32), Release);
        }
    }
}

/// A ring that we read: RX or completion.
pub(crate) struct Consumer<T>(Ring<T>);

impl<T: Copy> Consumer<T> {
    pub(crate) fn new(mapping: Arc<Mapping>, offsets: libc::xdp_ring_offset, size: u32) -> Self {
        Self(Ring::new(mapping, offsets, size))
    }

    #[inline]
    pub(crate) fn waiting(&self) -> u32 {
        self.0.producer().load(Acquire).wrapping_sub(self.0.consumer().load(Relaxed))
    }

    /// Visits up to `most` entries, oldest first, releases them at once, and says how many.
    #[inline]
    pub(crate) fn pop(&mut self, most: u32, mut visit: impl FnMut(T)) -> u32 {
        let start = self.0.consumer().load(Relaxed);
        let slot = self.0.slots();
        let count = self.waiting().min(most);
        for step in 0..count {
            // SAFETY: the slot is mapped, and the producer has published it.
            visit(unsafe { slot(start.wrapping_add(step)).read() });
        }
        if count > 0 {
            self.0.consumer().store(start.wrapping_add(count), Release);
        }
        count
    }

    /// The entry after the `skipped` oldest ones. It stays in the ring.
    #[inline]
    pub(crate) fn peek(&self, skipped: u32) -> Option<T> {
        let index = self.0.consumer().load(Relaxed).wrapping_add(skipped);
        // SAFETY: the slot is mapped, published and not yet released.
        (skipped < self.waiting()).then(|| unsafe { self.0.slots()(index).read() })
    }

    /// Only for a ring in memory. The kernel sets this flag on the rings that it reads.
    pub(crate) fn set_needs_wakeup(&self, needs_wakeup: bool) {
        let flags = if needs_wakeup { libc::XDP_RING_NEED_WAKEUP } else { 0 };
        self.0.word(self.0.offsets.flags).store(flags, Relaxed);
    }

    pub(crate) fn newest(&self) -> Option<T> {
        self.peek(self.waiting().checked_sub(1)?)
    }
}

/// Both ends of a ring that the kernel knows nothing of.
pub(crate) fn in_memory<T: Copy>(size: u32) -> io::Result<(Producer<T>, Consumer<T>)> {
    let offsets = libc::xdp_ring_offset { producer: 0, consumer: 64, flags: 128, desc: 192 };
    let mapping = Arc::new(Mapping::anonymous(bytes::<T>(&offsets, size), 0)?);
    Ok((Producer::new(mapping.clone(), offsets, size), Consumer::new(mapping, offsets, size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ends(size: u32, start: u32) -> (Producer<u64>, Consumer<u64>) {
        let (producer, consumer) = in_memory(size).unwrap();
        producer.0.producer().store(start, Relaxed);
        producer.0.consumer().store(start, Relaxed);
        (producer, consumer)
    }

    #[test]
    fn every_batch_size_keeps_order_across_the_wrap() {
        for (before_wrap, push, pop) in (0..20).flat_map(|a| (1..12).flat_map(move |b| (1..12).map(move |c| (a, b, c))))
        {
            let (mut producer, mut consumer) = ends(8, 0u32.wrapping_sub(before_wrap));
            let mut source = 0u32;
            let mut expected = 0;
            let mut held = 0;
            for _ in 0..40 {
                assert_eq!(producer.room(), 8 - held);
                let pushed = push.min(8 - held);
                producer.push((source..source + pushed).map(u64::from));
                source += pushed;
                held += pushed;
                assert_eq!((producer.pending(), consumer.waiting()), (held, held));
                assert_eq!(consumer.newest(), Some(u64::from(source) - 1));
                let popped = consumer.pop(pop, |entry| {
                    assert_eq!(entry, expected);
                    expected += 1;
                });
                assert_eq!(popped, pop.min(held));
                held -= popped;
                assert_eq!(consumer.newest().is_some(), held > 0);
            }
        }
    }

    #[test]
    #[should_panic(expected = "no room for 3 entries")]
    fn entries_that_do_not_fit_are_never_left_out_in_silence() {
        let (mut producer, _) = ends(8, 0);
        producer.push([0; 6].into_iter());
        producer.push([0; 3].into_iter());
    }

    #[test]
    fn two_threads_agree_across_the_wrap() {
        let (mut producer, mut consumer) = ends(1024, u32::MAX - 50_000);
        let writer = std::thread::spawn(move || {
            let mut source = 0..100_000u32;
            while !source.is_empty() {
                producer.push(source.by_ref().take(producer.room() as usize).map(u64::from));
                std::thread::yield_now();
            }
        });
        let mut seen = Vec::new();
        while seen.len() < 100_000 {
            consumer.pop(u32::MAX, |entry| seen.push(entry));
            std::thread::yield_now();
        }
        writer.join().unwrap();
        assert!(seen.into_iter().eq(0..100_000));
    }
}
