//! Holds IP fragments until their datagram is complete, in bounded memory and time.
//!
//! No payload is copied: a complete datagram is its fragments' frames, linked in order.

mod fragment_set;

pub(crate) use fragment_set::{ArrivingFragment, FragmentFacts, FragmentSet};

use crate::direction::Direction;
use crate::packet::DatagramKey;
use crate::pool::{FrameCache, FrameMetaView, Memory, Message};
use crate::queue::{RingNode, RoundRobin};
use fragment_set::Insertion;
use std::collections::HashMap;
use std::net::IpAddr;

/// The most frames that one worker's incomplete datagrams hold.
pub const REASSEMBLY_FRAMES: u32 = 4096;
/// Nanoseconds that a datagram waits for its next fragment.
pub const REASSEMBLY_TIMEOUT: u64 = 2_000_000_000;
/// Beyond so many frames, a terminal pushes out its own datagrams, so that it alone never fills the room.
const TERMINAL_FRAMES: u32 = REASSEMBLY_FRAMES / 2;
/// When the room is full, a terminal with more incomplete datagrams than this pushes out its own too.
const TERMINAL_DATAGRAMS: u32 = 8;
/// IPv4 ids come round quickly. So after this many of a terminal's other fragments, the same id means a new datagram.
/// Linux does the same with `ipfrag_max_dist`, but so soon that a flood from the same address can break up a datagram.
const MAX_DISTANCE: u32 = 4096;

/// A datagram of which some fragments have come.
pub(crate) struct IncompleteDatagram {
    pub key: DatagramKey,
    pub direction: Direction,
    pub fragments: FragmentSet,
    /// Its fragments contradict each other. It has been counted, and its entry only swallows the rest of them.
    pub is_refused: bool,
    pub last_arrival: u64,
    /// Its terminal's count of fragments at that time.
    last_count: u32,
}

impl IncompleteDatagram {
    /// Its part of the room. An entry without frames still takes some.
    fn charge(&self) -> u32 {
        self.fragments.frames().max(1)
    }

    fn terminal(&self) -> IpAddr {
        self.key.terminal(self.direction)
    }
}

#[derive(Default)]
struct TerminalUsage {
    /// The one that has waited longest is first.
    datagrams: RoundRobin,
    charge: u32,
    /// Of all its fragments. It wraps.
    count: u32,
}

/// What has come of a fragment.
pub(crate) enum Progress {
    Waiting,
    Duplicate,
    Complete(Message),
    /// It overlaps another, or is impossible in some other way. These are the fragments that were held.
    Refused(FragmentSet),
}

#[derive(Default)]
pub(crate) struct Reassembler {
    /// The slot of each datagram. Senders choose the keys, so the hash is a keyed one.
    slots_by_key: HashMap<(DatagramKey, Direction), u32>,
    terminals: HashMap<IpAddr, TerminalUsage>,
    slots: Vec<RingNode<Option<IncompleteDatagram>>>,
    /// By slot, the links of its terminal's list.
    terminal_links: Vec<RingNode<()>>,
    unused_slots: Vec<u32>,
    /// The one that has waited longest is first.
    datagrams: RoundRobin,
    charge: u32,
    frames: u32,
}

impl Reassembler {
    pub(crate) fn new() -> Self {
        let most = REASSEMBLY_FRAMES as usize + 1;
        Self {
            // At no more than half full, a map cleans up in place and never allocates.
            slots_by_key: HashMap::with_capacity(2 * most),
            terminals: HashMap::with_capacity(2 * most),
            slots: Vec::with_capacity(most),
            terminal_links: Vec::with_capacity(most),
            unused_slots: Vec::with_capacity(most),
            ..Self::default()
        }
    }

    pub(crate) fn frames(&self) -> u32 {
        self.frames
    }

    pub(crate) fn get(&self, slot: u32) -> Option<&IncompleteDatagram> {
        self.slots[slot as usize].value.as_ref()
    }

    /// Every slot that may have a datagram.
    pub(crate) fn slots(&self) -> std::ops::Range<u32> {
        0..if self.datagrams.is_empty() { 0 } else { self.slots.len() as u32 }
    }

    pub(crate) fn find(&self, key: &DatagramKey, direction: Direction) -> Option<u32> {
        self.slots_by_key.get(&(*key, direction)).copied()
    }

    /// Whether a fragment that has just come with this slot's key must be of a later datagram.
    pub(crate) fn is_stale(&self, slot: u32, now: u64) -> bool {
        let datagram = self.get(slot).expect("it is in use");
        let distance = || self.terminals[&datagram.terminal()].count.wrapping_sub(datagram.last_count);
        now > datagram.last_arrival + REASSEMBLY_TIMEOUT
            || (datagram.key.source.is_ipv4() && distance() >= MAX_DISTANCE)
    }

    /// Makes an entry without fragments, and gives its slot. [`add`](Self::add) one at once.
    pub(crate) fn open(&mut self, key: DatagramKey, direction: Direction, now: u64) -> u32 {
        let slot = self.unused_slots.pop().unwrap_or_else(|| {
            self.slots.push(RingNode::default());
            self.terminal_links.push(RingNode::default());
            self.slots.len() as u32 - 1
        });
        let usage = self.terminals.entry(key.terminal(direction)).or_default();
        usage.datagrams.join(&mut self.terminal_links, slot, &mut None);
        usage.charge += 1;
        self.datagrams.join(&mut self.slots, slot, &mut None);
        self.charge += 1;
        self.slots_by_key.insert((key, direction), slot);
        self.slots[slot as usize].value = Some(IncompleteDatagram {
            key,
            direction,
            fragments: FragmentSet::default(),
            is_refused: false,
            last_arrival: now,
            last_count: usage.count,
        });
        slot
    }

    /// Adds a fragment to a slot's datagram, or frees it.
    pub(crate) fn add<M: Memory>(
        &mut self,
        slot: u32,
        fragment: ArrivingFragment,
        now: u64,
        metadata: FrameMetaView<'_>,
        frames: &mut FrameCache<M>,
    ) -> Progress {
        let datagram = self.slots[slot as usize].value.as_mut().expect("it is in use");
        let usage = self.terminals.get_mut(&datagram.terminal()).expect("it has a datagram");
        usage.count = usage.count.wrapping_add(1);
        if datagram.is_refused {
            datagram.last_count = usage.count;
            frames.free_message(fragment.message.frame);
            return Progress::Waiting;
        }
        usage.charge -= datagram.charge();
        self.charge -= datagram.charge();
        self.frames -= datagram.fragments.frames();
        let progress = match datagram.fragments.insert(fragment, metadata, frames) {
            Insertion::Added => Progress::Waiting,
            Insertion::Duplicate => Progress::Duplicate,
            Insertion::Completed => Progress::Complete(std::mem::take(&mut datagram.fragments).link(metadata, frames)),
            Insertion::Contradiction => {
                datagram.is_refused = true;
                Progress::Refused(std::mem::take(&mut datagram.fragments))
            }
        };
        usage.charge += datagram.charge();
        self.charge += datagram.charge();
        self.frames += datagram.fragments.frames();
        datagram.last_count = usage.count;
        match progress {
            Progress::Complete(_) => drop(self.remove(slot)),
            // Or repeating one fragment would hold the others for ever.
            Progress::Duplicate => {}
            Progress::Waiting | Progress::Refused(_) => {
                datagram.last_arrival = now;
                usage.datagrams.leave(&mut self.terminal_links, slot, &mut None);
                usage.datagrams.join(&mut self.terminal_links, slot, &mut None);
                self.datagrams.leave(&mut self.slots, slot, &mut None);
                self.datagrams.join(&mut self.slots, slot, &mut None);
            }
        }
        progress
    }

    /// The slot that must go, if there is too much since `terminal`'s last fragment.
    pub(crate) fn victim(&self, terminal: IpAddr) -> Option<u32> {
        if self.charge <= TERMINAL_FRAMES {
            return None;
        }
        let is_full = self.charge > REASSEMBLY_FRAMES;
        let has_too_much = |usage: &&TerminalUsage| {
            usage.charge > TERMINAL_FRAMES || (is_full && usage.datagrams.len() > TERMINAL_DATAGRAMS)
        };
        match self.terminals.get(&terminal).filter(has_too_much) {
            Some(usage) => usage.datagrams.first(),
            None => self.datagrams.first().filter(|_| is_full),
        }
    }

    pub(crate) fn remove(&mut self, slot: u32) -> IncompleteDatagram {
        let datagram = self.slots[slot as usize].value.take().expect("it is in use");
        let usage = self.terminals.get_mut(&datagram.terminal()).expect("it has a datagram");
        usage.datagrams.leave(&mut self.terminal_links, slot, &mut None);
        usage.charge -= datagram.charge();
        if usage.datagrams.is_empty() {
            self.terminals.remove(&datagram.terminal());
        }
        self.datagrams.leave(&mut self.slots, slot, &mut None);
        self.charge -= datagram.charge();
        self.frames -= datagram.fragments.frames();
        self.slots_by_key.remove(&(datagram.key, datagram.direction));
        self.unused_slots.push(slot);
        datagram
    }
}
