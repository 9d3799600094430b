//! A perfect hash by "hash and displace": keys fall into small buckets, and each bucket has a displacement that sends
//! its keys to free slots.
//!
//! A look-up is two reads and no branch, which suits both a CPU's pipeline and the BPF verifier.

use super::layout::{HASH_MULTIPLIER, HashSlot, PerfectHash};
use std::cmp::Reverse;

/// Maps a hash to a number below `count`, without a division.
#[inline(always)]
fn hash_to_index(hash: u64, count: usize) -> usize {
    (((hash >> 32) * count as u64) >> 32) as usize
}

#[inline(always)]
fn hash_key(seed: u64, key: u64) -> u64 {
    (key ^ key >> 32).wrapping_mul(seed)
}

#[inline(always)]
fn displaced_slot(hash: u64, displacement: u16, slot_count: usize) -> usize {
    let displaced = hash ^ u64::from(displacement).wrapping_mul(HASH_MULTIPLIER);
    hash_to_index(displaced.wrapping_mul(HASH_MULTIPLIER), slot_count)
}

/// Marks the slots of a bucket's hashes as taken, if this displacement gives each a free one.
fn try_to_place(bucket: &[u64], displacement: u16, taken: &mut [bool]) -> bool {
    let slot_count = taken.len();
    let slots = bucket.iter().map(|&hash| displaced_slot(hash, displacement, slot_count));
    let placed = slots.clone().take_while(|&slot| !std::mem::replace(&mut taken[slot], true)).count();
    if placed < bucket.len() {
        slots.take(placed).for_each(|slot| taken[slot] = false);
    }
    placed == bucket.len()
}

impl PerfectHash {
    /// Places distinct keys, and appends the displacements that it needs.
    pub(super) fn new(keys: &[u64], all_displacements: &mut Vec<u16>, first_slot: usize) -> Self {
        let count = keys.len() as u32;
        let mut random = fastrand::Rng::with_seed(0);
        loop {
            let hash = Self {
                seed: random.u64(..) | 1,
                first_bucket: all_displacements.len() as u32,
                bucket_count: count / 3 + 1,
                first_slot: first_slot as u32,
                slot_count: count + count / 5 + 1,
            };
            if let Some(displacements) = hash.find_displacements(keys) {
                all_displacements.extend(displacements);
                return hash;
            }
        }
    }

    /// Fullest buckets first, while there is most room.
    fn find_displacements(&self, keys: &[u64]) -> Option<Vec<u16>> {
        let bucket_of = |hash: u64| hash_to_index(hash, self.bucket_count as usize);
        let mut hashes: Vec<u64> = keys.iter().map(|&key| hash_key(self.seed, key)).collect();
        hashes.sort_unstable();
        let mut buckets: Vec<&[u64]> = hashes.chunk_by(|&a, &b| bucket_of(a) == bucket_of(b)).collect();
        buckets.sort_by_key(|bucket| Reverse(bucket.len()));
        let mut displacements = vec![0; self.bucket_count as usize];
        let mut taken = vec![false; self.slot_count as usize];
        for bucket in buckets {
            let displacement = (0..=u16::MAX).find(|&displacement| try_to_place(bucket, displacement, &mut taken))?;
            displacements[bucket_of(bucket[0])] = displacement;
        }
        Some(displacements)
    }

    #[inline(always)]
    pub(super) fn own_displacements<'a>(&self, all: &'a [u16]) -> &'a [u16] {
        &all[self.first_bucket as usize..][..self.bucket_count as usize]
    }

    #[inline(always)]
    pub(super) fn own_slots<'a>(&self, all: &'a [HashSlot]) -> &'a [HashSlot] {
        &all[self.first_slot as usize..][..self.slot_count as usize]
    }

    /// The only one of its own slots that can hold `key`.
    #[inline(always)]
    pub(super) fn find(seed: u64, key: u64, displacements: &[u16], slot_count: usize) -> usize {
        let hash = hash_key(seed, key);
        let bucket = hash_to_index(hash, displacements.len());
        displaced_slot(hash, displacements[bucket], slot_count)
    }

    /// The same, among the slots of all subtables.
    pub(super) fn find_among_all(&self, key: u64, all_displacements: &[u16]) -> usize {
        let displacements = self.own_displacements(all_displacements);
        self.first_slot as usize + Self::find(self.seed, key, displacements, self.slot_count as usize)
    }
}
