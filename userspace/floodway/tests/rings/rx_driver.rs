//! A zero-copy driver's RX ring, with the XDP program behind it.
//!
//! Empty frames are all alike, so the NIC in memory holds them and this only counts where they are.

use crate::rig::{BULK, Rig, SHORTEST, URGENT};
use floodway::offline::SimulatedNic;
use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

/// How many packets a NAPI poll handles before it refills.
const BUDGET: usize = 64;
/// How many frames mlx5 has in each entry of its ring.
const ENTRY: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub enum Refill {
    /// Reuses a dropped or passed frame at once, and refills as far as it can when a quarter of the ring is free.
    Ice,
    /// Frees a dropped or passed frame only as it refills that entry. It refills entries in turn, whole or not at all.
    Mlx5,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Urgent,
    Bulk,
    /// For no backend, like TCP.
    Other,
}

/// What became of one kind of traffic, short of being steered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub offered: u32,
    /// The NIC had no frame for it.
    pub dropped_blindly: u32,
    pub shed: u32,
    pub passed: u32,
}

pub struct RxDriver {
    refill: Refill,
    size: u32,
    /// Frames that the NIC can receive into.
    posted: u32,
    /// Frames that were dropped or passed, and have been freed. They are used before the fill ring's.
    freed: u32,
    /// What the NIC has received and the driver has yet to see.
    received: VecDeque<Traffic>,
    /// For each of mlx5's used entries, oldest first, the frames that it has not freed.
    used_entries: VecDeque<u32>,
    /// Of the entry that mlx5 is using, the packets seen and the frames not freed.
    seen_in_entry: u32,
    kept_in_entry: u32,
    /// XDP's side of the socket.
    shed_below: u32,
    steered: u32,
    counts: [Counts; 3],
}

impl RxDriver {
    pub fn new(refill: Refill, size: u32, shed_below: u32, rig: &mut Rig) -> Self {
        let mut driver = Self {
            refill,
            size,
            posted: 0,
            freed: 0,
            received: VecDeque::new(),
            used_entries: vec![0; (size / ENTRY) as usize].into(),
            seen_in_entry: 0,
            kept_in_entry: 0,
            shed_below,
            steered: 0,
            counts: Default::default(),
        };
        driver.refill(&mut rig.gateway.terminals);
        driver
    }

    pub fn counts(&self, traffic: Traffic) -> Counts {
        self.counts[traffic as usize]
    }

    /// The NIC receives a packet. The driver does not run.
    pub fn arrive(&mut self, traffic: Traffic) {
        let counts = &mut self.counts[traffic as usize];
        counts.offered += 1;
        if self.posted == 0 {
            counts.dropped_blindly += 1;
        } else {
            self.posted -= 1;
            self.received.push_back(traffic);
        }
    }

    /// The driver runs if it has received something, or the worker has woken it.
    pub fn run(&mut self, rig: &mut Rig) {
        if rig.gateway.terminals.take_calls().recvfrom > 0 {
            self.refill(&mut rig.gateway.terminals);
        }
        while !self.received.is_empty() {
            for _ in 0..self.received.len().min(BUDGET) {
                let traffic = self.received.pop_front().expect("that many wait");
                let is_steered = self.run_xdp(traffic, rig);
                self.finish_packet(is_steered);
            }
            self.refill(&mut rig.gateway.terminals);
        }
    }

    /// Says whether the packet was steered, and so has taken its frame along.
    fn run_xdp(&mut self, traffic: Traffic, rig: &mut Rig) -> bool {
        let counts = &mut self.counts[traffic as usize];
        let room = rig.gateway.ports.receive.granted.load(Relaxed) - self.steered;
        let (kind, is_shed) = match traffic {
            Traffic::Urgent => (URGENT, room == 0),
            Traffic::Bulk => (BULK, room <= self.shed_below),
            Traffic::Other => {
                counts.passed += 1;
                return false;
            }
        };
        if is_shed {
            counts.shed += 1;
            return false;
        }
        assert!(rig.offer_by(SimulatedNic::receive_in_held_frame, kind, SHORTEST), "the RX ring has what was granted");
        self.steered += 1;
        true
    }

    fn finish_packet(&mut self, is_steered: bool) {
        match self.refill {
            Refill::Ice => self.freed += u32::from(!is_steered),
            Refill::Mlx5 => {
                self.kept_in_entry += u32::from(!is_steered);
                self.seen_in_entry = (self.seen_in_entry + 1) % ENTRY;
                if self.seen_in_entry == 0 {
                    self.used_entries.push_back(std::mem::take(&mut self.kept_in_entry));
                }
            }
        }
    }

    fn refill(&mut self, nic: &mut SimulatedNic) {
        let is_starved = match self.refill {
            Refill::Ice => !self.refill_free_slots(nic),
            Refill::Mlx5 => !self.refill_used_entries(nic),
        };
        nic.set_needs_wake(is_starved);
    }

    /// Says whether it got all the frames that it wanted.
    fn refill_free_slots(&mut self, nic: &mut SimulatedNic) -> bool {
        let free_slots = self.size - self.posted - self.received.len() as u32;
        if free_slots <= self.size / 4 {
            return true;
        }
        let count = self.gather(free_slots, nic);
        self.post(count);
        count == free_slots
    }

    /// As above.
    fn refill_used_entries(&mut self, nic: &mut SimulatedNic) -> bool {
        while let Some(kept) = self.used_entries.front_mut() {
            self.freed += std::mem::take(kept);
            if self.gather(ENTRY, nic) < ENTRY {
                return false;
            }
            self.post(ENTRY);
            self.used_entries.pop_front();
        }
        true
    }

    /// Tops the freed frames up from the fill ring, and says how many of those `wanted` there are.
    fn gather(&mut self, wanted: u32, nic: &mut SimulatedNic) -> u32 {
        self.freed += nic.hold_frames(wanted.saturating_sub(self.freed));
        self.freed.min(wanted)
    }

    fn post(&mut self, count: u32) {
        self.freed -= count;
        self.posted += count;
    }
}
