//! Gives each flow one of the gateway's ports, where a server sees the gateway's address.
//!
//! A flow keeps its port until another needs it. Ports are looked at a few at a time, so the cost is fixed.

use super::flows::{Flow, FlowKey, FlowTable};
use foldhash::fast::FixedState;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Nanoseconds for which a request's answer is waited for, before a flow that is no more urgent may have its port.
pub const UNANSWERED_TIMEOUT: u64 = 2_000_000_000;
/// A new flow takes the least recently used of so many ports, and tries so many such groups.
const GROUP: usize = 8;
const GROUPS_TRIED: usize = 4;

/// A set of UDP ports that one thread writes while others read it.
pub struct PortSet([AtomicU64; 1024]);

impl Default for PortSet {
    fn default() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }
}

impl PortSet {
    pub fn replace(&self, ports: impl IntoIterator<Item = u16>) {
        let mut words = [0; 1024];
        ports.into_iter().for_each(|port| words[usize::from(port / 64)] |= 1 << (port % 64));
        self.0.iter().zip(words).for_each(|(stored, word)| stored.store(word, Relaxed));
    }

    #[inline]
    fn contains(&self, port: u16) -> bool {
        self.0[usize::from(port / 64)].load(Relaxed) >> (port % 64) & 1 != 0
    }
}

#[derive(Clone, Copy)]
struct PortUse {
    last_request: u64,
    /// What the table's count of answers will be when every request has one.
    answers_due: u32,
    port: u16,
    /// Of the last request.
    priority: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortAssignment {
    pub port: u16,
    /// The flow did not have it before.
    pub is_new: bool,
}

pub struct PortAllocator {
    table: Arc<FlowTable>,
    uses: Vec<PortUse>,
    /// Places in `uses`.
    places: HashMap<FlowKey, u16, FixedState>,
    next_group: usize,
    /// Ports that the host's own sockets have, and so would get the replies.
    taken: Arc<PortSet>,
}

impl PortAllocator {
    pub fn new(table: Arc<FlowTable>, mut ports: Vec<u16>, taken: Arc<PortSet>, hash_key: u64) -> Self {
        // A port that could be guessed would make replies easy to forge.
        fastrand::Rng::with_seed(hash_key).shuffle(&mut ports);
        let unused = |&port: &u16| PortUse { last_request: 0, answers_due: 0, port, priority: 0 };
        // With room to spare, the map tidies itself in place and never grows.
        let places = HashMap::with_capacity_and_hasher(2 * ports.len() + 1, FixedState::with_seed(hash_key));
        Self { table, uses: ports.iter().map(unused).collect(), places, next_group: 0, taken }
    }

    pub fn table(&self) -> &FlowTable {
        &self.table
    }

    /// The port for a request that leaves now, or None if none can be spared.
    #[inline]
    pub fn assign(&mut self, flow: &Flow, priority: usize, now: u64) -> Option<PortAssignment> {
        let key = flow.key();
        let known = self.places.get(&key).map(|&place| usize::from(place));
        let known = known.filter(|&place| !self.taken.contains(self.uses[place].port));
        let place = match known {
            Some(place) => place,
            None => self.take_port(key, priority, now)?,
        };
        let used = self.uses[place];
        let awaits_answers = known.is_some() && self.awaits_answer(&used);
        let answers_before = if awaits_answers { used.answers_due } else { self.table.answers(used.port) };
        let answers_due = answers_before.wrapping_add(1);
        self.uses[place] = PortUse { last_request: now, answers_due, priority: priority as u8, ..used };
        self.table.set(used.port, flow);
        Some(PortAssignment { port: used.port, is_new: known.is_none() })
    }

    #[inline]
    fn awaits_answer(&self, used: &PortUse) -> bool {
        used.answers_due.wrapping_sub(self.table.answers(used.port)).cast_signed() > 0
    }

    fn take_port(&mut self, key: FlowKey, priority: usize, now: u64) -> Option<usize> {
        let place = self.find_port(priority, now)?;
        // A flow whose port the host has taken may be somewhere else by now.
        if let Some(old) = self.table.get(self.uses[place].port).map(|flow| flow.key())
            && self.places.get(&old) == Some(&(place as u16))
        {
            self.places.remove(&old);
        }
        self.places.insert(key, place as u16);
        Some(place)
    }

    /// One that awaits no answer or, failing that, one of a less urgent flow.
    fn find_port(&mut self, priority: usize, now: u64) -> Option<usize> {
        let mut lesser = None;
        for _ in 0..GROUPS_TRIED {
            let first = self.next_group;
            let end = self.uses.len().min(first + GROUP);
            self.next_group = if end == self.uses.len() { 0 } else { end };
            let usable = (first..end).filter(|&place| !self.taken.contains(self.uses[place].port));
            let is_spare = |&place: &usize| {
                let used = &self.uses[place];
                now.saturating_sub(used.last_request) >= UNANSWERED_TIMEOUT || !self.awaits_answer(used)
            };
            let last_request = |&place: &usize| self.uses[place].last_request;
            if let Some(place) = usable.clone().filter(is_spare).min_by_key(last_request) {
                return Some(place);
            }
            let is_lesser = |&place: &usize| usize::from(self.uses[place].priority) > priority;
            lesser = usable.filter(is_lesser).chain(lesser).min_by_key(last_request);
        }
        lesser
    }
}
