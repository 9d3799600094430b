//! Gives each flow one of the gateway's ports, where a server sees the gateway's address.
//!
//! A flow keeps its port until another needs it, and for as long as it awaits an answer. Each priority has some ports
//! to itself, so no flood of another can leave it without. Ports are looked at a few at a time, so the cost is fixed.

use super::flows::{Flow, FlowKey, FlowTable};
use foldhash::fast::FixedState;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Nanoseconds for which a request's answer is waited for, before another flow may have its port.
pub const UNANSWERED_TIMEOUT: u64 = 2_000_000_000;
/// A new flow takes the least recently used of so many ports, and tries so many such groups.
const GROUP: usize = 8;
const GROUPS_TRIED: usize = 4;
/// One in so many ports is reserved for a priority.
const RESERVED: usize = 4;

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
}

/// Some places in [`PortAllocator::uses`], and the next to look at.
struct Region {
    places: Range<usize>,
    next: usize,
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
    /// By priority, and last the one that all share.
    regions: Vec<Region>,
    /// Ports that the host's own sockets have, and so would get the replies.
    taken: Arc<PortSet>,
}

impl PortAllocator {
    pub fn new(
        table: Arc<FlowTable>,
        mut ports: Vec<u16>,
        priorities: usize,
        taken: Arc<PortSet>,
        hash_key: u64,
    ) -> Self {
        // A port that could be guessed would make replies easy to forge.
        fastrand::Rng::with_seed(hash_key).shuffle(&mut ports);
        let unused = |&port: &u16| PortUse { last_request: 0, answers_due: 0, port };
        // With room to spare, the map tidies itself in place and never grows.
        let places = HashMap::with_capacity_and_hasher(2 * ports.len() + 1, FixedState::with_seed(hash_key));
        let own = ports.len() / RESERVED / priorities;
        let regions =
            (0..priorities).map(|at| at * own..(at + 1) * own).chain(std::iter::once(priorities * own..ports.len()));
        let regions = regions.map(|places| Region { next: places.start, places }).collect();
        Self { table, uses: ports.iter().map(unused).collect(), places, regions, taken }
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
        self.uses[place] = PortUse { last_request: now, answers_due, ..used };
        self.table.set(used.port, flow);
        Some(PortAssignment { port: used.port, is_new: known.is_none() })
    }

    #[inline]
    fn awaits_answer(&self, used: &PortUse) -> bool {
        used.answers_due.wrapping_sub(self.table.answers(used.port)).cast_signed() > 0
    }

    fn take_port(&mut self, key: FlowKey, priority: usize, now: u64) -> Option<usize> {
        let place = self.find_port(self.regions.len() - 1, now).or_else(|| self.find_port(priority, now))?;
        // A flow whose port the host has taken may be somewhere else by now.
        if let Some(old) = self.table.get(self.uses[place].port).map(|flow| flow.key())
            && self.places.get(&old) == Some(&(place as u16))
        {
            self.places.remove(&old);
        }
        self.places.insert(key, place as u16);
        Some(place)
    }

    /// One of a region that awaits no answer.
    fn find_port(&mut self, region: usize, now: u64) -> Option<usize> {
        (0..GROUPS_TRIED).find_map(|_| {
            let Region { places, next } = &mut self.regions[region];
            let group = *next..places.end.min(*next + GROUP);
            *next = if group.end == places.end { places.start } else { group.end };
            let is_spare = |&place: &usize| {
                let used = &self.uses[place];
                let is_overdue = now.saturating_sub(used.last_request) >= UNANSWERED_TIMEOUT;
                !self.taken.contains(used.port) && (is_overdue || !self.awaits_answer(used))
            };
            group.filter(is_spare).min_by_key(|&place| self.uses[place].last_request)
        })
    }
}
