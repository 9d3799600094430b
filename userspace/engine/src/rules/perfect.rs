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
fn scale(hash: u64, to: u32) -> usize {
    (((hash >> 32) * u64::from(to)) >> 32) as usize
}

impl Perfect {
    /// Places distinct keys, and appends the pilots that it needs.
    pub(super) fn new(keys: &[u64], all_pilots: &mut Vec<u16>, first_slot: usize) -> Self {
        let (count, mut random) = (keys.len() as u32, fastrand::Rng::with_seed(0));
        let (first_pilot, first_slot) = (all_pilots.len() as u32, first_slot as u32);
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
        let mut hashes: Vec<u64> = keys.iter().map(|&key| self.hash(key)).collect();
        hashes.sort_unstable();
        let mut buckets: Vec<&[u64]> =
            hashes.chunk_by(|&a, &b| scale(a, self.pilots) == scale(b, self.pilots)).collect();
        buckets.sort_by_key(|bucket| Reverse(bucket.len()));
        let (mut pilots, mut taken) = (vec![0; self.pilots as usize], vec![false; self.slots as usize]);
        for bucket in buckets {
            pilots[scale(bucket[0], self.pilots)] = (0..=u16::MAX).find(|&pilot| {
                let places = bucket.iter().map(|&hash| self.place(hash, pilot));
                let placed = places.clone().take_while(|&place| !std::mem::replace(&mut taken[place], true)).count();
                if placed < bucket.len() {
                    places.take(placed).for_each(|place| taken[place] = false);
                }
                placed == bucket.len()
            })?;
        }
        Some(pilots)
    }

    #[inline(always)]
    fn hash(&self, key: u64) -> u64 {
        (key ^ key >> 32).wrapping_mul(self.seed)
    }

    #[inline(always)]
    fn place(&self, hash: u64, pilot: u16) -> usize {
        scale((hash ^ u64::from(pilot).wrapping_mul(SCRAMBLE)).wrapping_mul(SCRAMBLE), self.slots)
    }

    /// The only slot that can hold `key`.
    #[inline(always)]
    pub(super) fn slot(&self, key: u64, all_pilots: &[u16]) -> usize {
        let hash = self.hash(key);
        self.first_slot as usize + self.place(hash, all_pilots[self.first_pilot as usize + scale(hash, self.pilots)])
    }
}
