//! The workers' view of what XDP has done with first fragments. `bpf/fragments.h` writes the table.

use crate::layout::{
    FATE_DROPPED, FATE_STEERED, FRAGMENT_BUCKETS, FRAGMENT_CLOCK_SHIFT, FRAGMENT_MEMORY_SECONDS, FragmentSlot,
};
use crate::shared_state::SharedState;
use floodway_engine::rules::HASH_MULTIPLIER;
use floodway_engine::{DatagramKey, FirstFragmentFate};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;

/// An address as the program has it.
fn words(address: IpAddr) -> [u32; 4] {
    match address {
        IpAddr::V4(address) => [u32::from_ne_bytes(address.octets()), 0, 0, 0],
        IpAddr::V6(address) => zerocopy::transmute!(address.octets()),
    }
}

fn mix_in(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(HASH_MULTIPLIER);
    product ^ product >> 32
}

impl SharedState {
    fn fragment_slot(&self, key: &DatagramKey) -> Option<&FragmentSlot> {
        let pair = |(high, low): (u32, u32)| u64::from(high) << 32 | u64::from(low);
        let addresses = words(key.source).into_iter().zip(words(key.destination));
        let seed = self.global().fragment_seed.load(Relaxed);
        let tag = [(key.vlans, key.id)].into_iter().chain(addresses).map(pair).fold(seed, mix_in) | 1;
        let bucket = &self.fragments[(tag >> 32) as usize % FRAGMENT_BUCKETS];
        bucket.slots.iter().find(|slot| slot.tag.load(Relaxed) == tag)
    }

    /// What became of a datagram's first fragment, unless that was steered. `monotonic` gives the time if need be.
    pub fn first_fragment_fate(&self, key: &DatagramKey, monotonic: impl FnOnce() -> u64) -> Option<FirstFragmentFate> {
        let slot = self.fragment_slot(key)?;
        let second = slot.second.load(Relaxed);
        let age = ((monotonic() >> FRAGMENT_CLOCK_SHIFT) as u16).wrapping_sub(second);
        match slot.fate.load(Relaxed) {
            _ if age > FRAGMENT_MEMORY_SECONDS => None,
            FATE_STEERED => None,
            FATE_DROPPED => Some(FirstFragmentFate::Dropped),
            port => Some(FirstFragmentFate::Passed { port: port.into() }),
        }
    }

    /// Counts fragments that have followed their first by way of a worker.
    pub fn settle_fragments(&self, key: &DatagramKey, balance: i32) {
        if let Some(slot) = self.fragment_slot(key)
            && slot.balance.fetch_add(balance, Relaxed).wrapping_add(balance) == 0
        {
            slot.tag.store(0, Relaxed);
        }
    }
}
