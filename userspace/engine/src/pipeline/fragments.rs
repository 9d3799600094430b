//! A worker's IP fragments, from their arrival until their datagram is complete or is given up.
//!
//! Only the first fragment has the ports. XDP steers a later one that comes ahead of it, though it may prove to be for
//! another service. So before a worker gives up such fragments, it asks what XDP did with the first.

use super::Pipeline;
use super::fragment_exchange::{FragmentExchange, RELAY_FRAMES, RelayedFragment};
use crate::account::Reason;
use crate::direction::Direction;
use crate::packet::{DatagramKey, Fragment, Packet};
use crate::pool::{Memory, Message};
use crate::reassembly::{
    ArrivingFragment, FragmentFacts, FragmentSet, IncompleteDatagram, Progress, REASSEMBLY_TIMEOUT, Reassembler,
};
use crate::rules::Action;
use std::collections::VecDeque;
use std::sync::Arc;

/// Nanoseconds that a datagram waits before its other fragments are looked for on other workers.
const RELAY_AFTER: u64 = 2_000_000;
/// So many of the newest datagrams without a first fragment are asked about in every round, until [`RELAY_AFTER`].
const MAX_EARLY: usize = 128;
/// The most fragments that a worker gives back to the kernel in one tick, as each costs it microseconds.
const MAX_PASSED: u32 = 512;

/// What XDP did with a first fragment that it did not steer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstFragmentFate {
    /// It has counted the datagram.
    Dropped,
    /// It came in on this port.
    Passed { port: usize },
}

/// A worker's view of the datagrams that XDP has kept from it.
pub trait UnsteeredDatagrams: Send {
    fn fate(&self, key: &DatagramKey) -> Option<FirstFragmentFate>;

    /// Fragments with this sum of balances have followed their first. Once all have, XDP forgets the datagram.
    fn settle(&self, key: &DatagramKey, balance: i32);

    /// Gives the kernel a frame, as if it had just come in on a port. Says whether that worked.
    fn pass(&self, port: usize, frame: &[u8]) -> bool;
}

pub(super) struct FragmentState {
    reassembler: Reassembler,
    exchange: Arc<FragmentExchange>,
    /// None where nothing stands in front of the worker.
    unsteered: Option<Box<dyn UnsteeredDatagrams>>,
    /// The slots of the newest datagrams that began with a later fragment. Oldest first.
    early: VecDeque<u32>,
    /// Since the last tick.
    passed: u32,
    ignored: u64,
    is_closed: bool,
}

impl FragmentState {
    pub(super) fn new(exchange: Arc<FragmentExchange>) -> Self {
        let reassembler = Reassembler::new();
        let early = VecDeque::with_capacity(MAX_EARLY);
        Self { reassembler, exchange, unsteered: None, early, passed: 0, ignored: 0, is_closed: false }
    }

    fn can_follow_first(&self, datagram: &IncompleteDatagram) -> bool {
        self.passed < MAX_PASSED && self.fate(datagram).is_some()
    }

    fn fate(&self, datagram: &IncompleteDatagram) -> Option<FirstFragmentFate> {
        self.unsteered.as_ref().filter(|_| !datagram.fragments.has_first())?.fate(&datagram.key)
    }
}

impl<M: Memory> Pipeline<M> {
    pub fn set_unsteered(&mut self, unsteered: Box<dyn UnsteeredDatagrams>) {
        self.fragments.unsteered = Some(unsteered);
    }

    /// The frames of datagrams that are not complete yet.
    pub fn incomplete_frames(&self) -> u32 {
        self.fragments.reassembler.frames() + self.fragments.exchange.relayed_frames(self.index)
    }

    /// How many fragments were duplicates, or had a damaged header.
    pub fn ignored_fragments(&self) -> u64 {
        self.fragments.ignored
    }

    pub(super) fn receive_fragment(&mut self, direction: Direction, message: Message, now: u64) {
        let start = self.frames.memory.message(&message);
        let len = self.metadata.view().size(&message).bytes as usize;
        let Some(fragment) = Fragment::parse(start).filter(|it| it.frame_len() <= len && !it.is_damaged()) else {
            self.fragments.ignored += 1;
            return self.frames.free_message(message.frame);
        };
        let key = fragment.key();
        let facts = FragmentFacts::of(&fragment, start);
        let unpadded = fragment.frame_len();
        let is_first = fragment.is_first();
        let fragment = ArrivingFragment { message: self.frames.truncate(message, unpadded), facts };

        let mut slot = self.fragments.reassembler.find(&key, direction);
        if let Some(stale) = slot.take_if(|slot| self.fragments.reassembler.is_stale(*slot, now)) {
            self.give_up(stale);
        }
        let FragmentState { reassembler, early, .. } = &mut self.fragments;
        let is_early = slot.is_none() && !is_first;
        let slot = slot.unwrap_or_else(|| reassembler.open(key, direction, now));
        if is_early {
            early.drain(..(early.len() + 1).saturating_sub(MAX_EARLY));
            early.push_back(slot);
        }
        match reassembler.add(slot, fragment, now, self.metadata.view(), &mut self.frames) {
            Progress::Waiting => {}
            Progress::Duplicate => self.fragments.ignored += 1,
            Progress::Complete(message) => return self.rank_long(direction, message, now),
            Progress::Refused(fragments) => self.drop_incomplete(&key, direction, fragments),
        }
        while let Some(victim) = self.fragments.reassembler.victim(key.terminal(direction)) {
            self.give_up(victim);
        }
    }

    /// Lets fragments that have just overtaken their first follow it. Call it after receiving. Waiting for a tick would
    /// be too late for a busy sender, as Linux gives up on a datagram after 64 of its other fragments.
    #[inline]
    pub fn follow_early_fragments(&mut self, now: u64) {
        for _ in 0..self.fragments.early.len() {
            std::hint::cold_path();
            let state = &mut self.fragments;
            let slot = state.early.pop_front().expect("it has so many");
            let is_early = |it: &&IncompleteDatagram| !it.fragments.has_first() && now < it.last_arrival + RELAY_AFTER;
            match state.reassembler.get(slot).filter(is_early) {
                Some(datagram) if state.can_follow_first(datagram) => self.give_up(slot),
                Some(_) => state.early.push_back(slot),
                None => {}
            }
        }
    }

    /// Each tick: passes on, relays or gives up the datagrams that need it.
    pub(super) fn review_fragments(&mut self, now: u64) {
        self.fragments.passed = 0;
        for _ in 0..RELAY_FRAMES {
            let Some(RelayedFragment { direction, message, .. }) = self.fragments.exchange.next_relayed(self.index)
            else {
                break;
            };
            self.receive_fragment(direction, message, now);
        }
        for slot in self.fragments.reassembler.slots() {
            let state = &self.fragments;
            let Some(datagram) = state.reassembler.get(slot) else { continue };
            let waited = now.saturating_sub(datagram.last_arrival);
            if waited > REASSEMBLY_TIMEOUT || state.is_closed || state.can_follow_first(datagram) {
                self.give_up(slot);
            } else if waited >= RELAY_AFTER && !datagram.is_refused {
                self.relay(slot, self.router().bucket(datagram.key.terminal(datagram.direction)) % self.workers);
            }
        }
    }

    /// No more fragments will come, so what is incomplete is given up.
    pub fn close_reassembly(&mut self, now: u64) {
        self.fragments.is_closed = true;
        self.review_fragments(now);
    }

    /// Adds what any worker has given up to this one's engines' accounts.
    pub(super) fn account_for_incomplete(&mut self) {
        let exchange = self.fragments.exchange.clone();
        self.each_engine(|engine, _| {
            exchange.take_incomplete(engine.backend(), |direction, priority, count| {
                engine.add_lost(direction, priority, Reason::Incomplete, count);
            });
        });
    }

    fn relay(&mut self, slot: u32, worker: usize) {
        let FragmentState { reassembler, exchange, .. } = &mut self.fragments;
        let frames = reassembler.get(slot).map_or(0, |datagram| datagram.fragments.frames());
        if worker == self.index || !exchange.reserve(worker, frames) {
            return;
        }
        let IncompleteDatagram { direction, fragments, .. } = reassembler.remove(slot);
        let metadata = self.metadata.view();
        for message in fragments.into_fragments(metadata) {
            exchange.relay(worker, RelayedFragment { direction, frames: metadata.size(&message).frames, message });
        }
    }

    fn give_up(&mut self, slot: u32) {
        let datagram = self.fragments.reassembler.remove(slot);
        let fate = self.fragments.fate(&datagram);
        let IncompleteDatagram { key, direction, fragments, is_refused, .. } = datagram;
        match fate {
            _ if is_refused => {}
            Some(FirstFragmentFate::Dropped) => self.follow_first(&key, direction, fragments, None),
            Some(FirstFragmentFate::Passed { port }) if self.fragments.passed < MAX_PASSED => {
                self.follow_first(&key, direction, fragments, Some(port));
            }
            _ => self.drop_incomplete(&key, direction, fragments),
        }
    }

    /// Frees fragments, after passing them to the kernel if there is a `port` for that.
    fn follow_first(&mut self, key: &DatagramKey, direction: Direction, fragments: FragmentSet, port: Option<usize>) {
        let unsteered = self.fragments.unsteered.as_ref().expect("it has told of the first");
        unsteered.settle(key, fragments.balance());
        let mut has_failed = false;
        for mut fragment in fragments.into_fragments(self.metadata.view()) {
            if let Some(port) = port {
                has_failed |= !unsteered.pass(port, self.frames.contiguous(&mut fragment, &mut self.scratch));
                self.fragments.passed += 1;
            }
            self.frames.free_message(fragment.frame);
        }
        if has_failed {
            self.count_portless(key, direction);
        }
    }

    /// Counts a datagram, at the priority that its first fragment would have alone, and frees its frames.
    fn drop_incomplete(&mut self, key: &DatagramKey, direction: Direction, fragments: FragmentSet) {
        let mut account = None;
        let metadata = self.metadata.clone();
        for fragment in fragments.into_fragments(metadata.view()) {
            account = account.or_else(|| self.account_of_start(&fragment, direction));
            self.frames.free_message(fragment.frame);
        }
        match account {
            Some((backend, direction, priority)) => {
                self.fragments.exchange.count_incomplete(backend, direction, priority)
            }
            None => self.count_portless(key, direction),
        }
    }

    /// The backend, direction and priority of a first fragment. A server's reply cannot be ranked until it is whole.
    fn account_of_start(&mut self, fragment: &Message, direction: Direction) -> Option<(usize, Direction, usize)> {
        let frame = self.frames.memory.message(fragment);
        let packet = Packet::parse_start(frame).ok()?;
        if self.replies.is_reply(frame) {
            let backend = self.replies.source_of(&packet)?.backend;
            return Some((backend, Direction::Transmit, self.least_urgent(backend)));
        }
        let backend = self.router().class(&packet, direction)?.backend();
        let priority = match self.classifier.classify_one(backend, direction, &packet, None) {
            (_, Action::Rank(priority)) => priority,
            (_, Action::Drop) => self.least_urgent(backend),
        };
        Some((backend, direction, priority))
    }

    /// Without a first fragment, the best guess is the least urgent priority of a backend at that address.
    fn count_portless(&mut self, key: &DatagramKey, direction: Direction) {
        match self.router().first_backend_at(key.backend(direction)) {
            Some(backend) => self.fragments.exchange.count_incomplete(backend, direction, self.least_urgent(backend)),
            None => self.strays += 1,
        }
    }
}
