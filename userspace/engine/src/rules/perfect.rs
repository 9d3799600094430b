//! A perfect hash: keys fall into small buckets, and each bucket has a pilot that sends its keys to free slots.
//! A look-up is two reads and no branch, which suits both a CPU's pipeline and the BPF verifier.

use std::cmp::Reverse;
use zerocopy::{Immutable, IntoBytes};

pub(super) const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;

#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Perfect {
    seed: u64,
    /// Where its pilots and slots start, among those of all shapes, and how many it has.
    first_pilot: u32,
    pilots: u32,
    first_slot: u32,
    pub slots: u32,
}

#[inline(always)]
fn scale(hash: u64, to: usize) -> usize {
    (((hash >> 32) * to as u64) >> 32) as usize
}

#[inline(always)]
fn hash(seed: u64, key: u64) -> u64 {
    (key ^ key >> 32).wrapping_mul(seed)
}

#[inline(always)]
fn place(hash: u64, pilot: u16, slots: usize) -> usize {
    scale((hash ^ u64::from(pilot).wrapping_mul(SCRAMBLE)).wrapping_mul(SCRAMBLE), slots)
}

impl Perfect {
    /// Places distinct keys, and appends the pilots that it needs.
    pub(super) fn new(keys: &[u64], all_pilots: &mut Vec<u16>, first_slot: usize) -> Self {
        let count = keys.len() as u32;
        let mut random = fastrand::Rng::with_seed(0);
        let first_pilot = all_pilots.len() as u32;
        let first_slot = first_slot as u32;
        loop {
            let seed = random.u64(..) | 1;
            let perfect = Self { seed, first_pilot, pilots: count / 3 + 1, first_slot, slots: count + count / 5 + 1 };
            if let Some(pilots) = perfect.find_pilots(keys) {
                all_pilots.extend(pilots);
                return perfect;
            }
        }
    }

    /// Fullest buckets first, while there is most room.
    fn find_pilots(&self, keys: &[u64]) -> Option<Vec<u16>> {
        let mut hashes: Vec<u64> = keys.iter().map(|&key| hash(self.seed, key)).collect();
        hashes.sort_unstable();
        let mut buckets: Vec<&[u64]> =
            hashes.chunk_by(|&a, &b| scale(a, self.pilots as usize) == scale(b, self.pilots as usize)).collect();
        buckets.sort_by_key(|bucket| Reverse(bucket.len()));
        let mut pilots = vec![0; self.pilots as usize];
        let mut taken = vec![false; self.slots as usize];
        for bucket in buckets {
            pilots[scale(bucket[0], self.pilots as usize)] = (0..=u16::MAX).find(|&pilot| {
                let places = bucket.iter().map(|&hash| place(hash, pilot, self.slots as usize));
                let placed = places.clone().take_while(|&place| !std::mem::replace(&mut taken[place], true)).count();
                if placed < bucket.len() {
                    places.take(placed).for_each(|place| taken[place] = false);
                }
                placed == bucket.len()
            })?;
        }
        Some(pilots)
    }

    pub(super) fn seed(&self) -> u64 {
        self.seed
    }

    /// Its own pilots and slots, among those of all shapes.
    #[inline(always)]
    pub(super) fn parts<'a, T>(&self, pilots: &'a [u16], slots: &'a [T]) -> (&'a [u16], &'a [T]) {
        (
            &pilots[self.first_pilot as usize..][..self.pilots as usize],
            &slots[self.first_slot as usize..][..self.slots as usize],
        )
    }

    /// The only one of its own slots that can hold `key`.
    #[inline(always)]
    pub(super) fn find(seed: u64, key: u64, pilots: &[u16], slots: usize) -> usize {
        let hash = hash(seed, key);
        place(hash, pilots[scale(hash, pilots.len())], slots)
    }

    /// The same among the slots of all shapes. Its pilots are the last so far.
    pub(super) fn slot(&self, key: u64, all_pilots: &[u16]) -> usize {
        self.first_slot as usize
            + Self::find(self.seed, key, &all_pilots[self.first_pilot as usize..], self.slots as usize)
    }
}
