//! Finds the class of each message in a batch.
//!
//! It goes over the batch once to parse and once for each shape of key. Each of those loops is short, keeps what it
//! needs in registers and has no branch that depends on a key, so the CPU overlaps one message with the next.

use crate::class::Class;
use crate::direction::Direction;
use crate::limits::{BATCH, MAX_BACKENDS};
use crate::packet::Packet;
use crate::pool::{Memory, Message};
use crate::route::Router;
use crate::rules::{Action, Tables};
use crate::set::IndexSet;
use std::sync::Arc;

pub(super) struct Classifier {
    pub(super) router: Arc<Router>,
    tables: Arc<Tables>,
    /// The messages that each rule has matched, in the order that [`Tables`] describes.
    pub(super) hits: Vec<u64>,
}

/// How far a batch has been classified.
pub(super) struct ClassifiedBatch {
    pub count: usize,
    /// The messages that a rule drops. Their classes have no priority.
    pub blocked: IndexSet,
}

impl Classifier {
    pub(super) fn new(router: Arc<Router>, tables: Arc<Tables>) -> Self {
        Self { router, hits: vec![0; tables.hit_counts()], tables }
    }

    /// Classifies the first messages of `batch`: up to a [`BATCH`], or to the first that is no message for any backend.
    #[inline]
    pub(super) fn classify(
        &mut self,
        memory: &impl Memory,
        direction: Direction,
        batch: &[Message],
        classes: &mut [Class; BATCH],
    ) -> ClassifiedBatch {
        let mut packets = [Packet::EMPTY; BATCH];
        let count = match direction {
            Direction::Receive => parse::<true>(&self.router, memory, batch, &mut packets, classes),
            Direction::Transmit => parse::<false>(&self.router, memory, batch, &mut packets, classes),
        };
        let blocked = if self.tables.tables.len() == 1 {
            self.rank(0, direction, &packets[..count], classes)
        } else {
            self.rank_by_each_table(direction, &packets[..count], classes)
        };
        ClassifiedBatch { count, blocked }
    }

    /// Gives the classes their priorities by one table, and says which messages it drops.
    #[inline(never)]
    fn rank(&mut self, index: usize, direction: Direction, packets: &[Packet<'_>], classes: &mut [Class]) -> IndexSet {
        let table = &self.tables.tables[index];
        let hits = &mut self.hits[self.tables.first_hits[index]..];
        let rules = &mut [0; BATCH][..packets.len()];
        table.first_matches(packets, direction, rules);
        let mut blocked = IndexSet::EMPTY;
        for (at, (&rule, class)) in rules.iter().zip(classes).enumerate() {
            hits[rule as usize] += 1;
            match table.action(rule as usize, direction) {
                Action::Rank(priority) => *class = class.with_priority(priority),
                Action::Drop => blocked.insert(at),
            }
        }
        blocked
    }

    /// Gathers each table's messages, so that they are ranked together however they are mixed with others.
    #[inline(never)]
    fn rank_by_each_table(&mut self, direction: Direction, packets: &[Packet<'_>], classes: &mut [Class]) -> IndexSet {
        let mut by_table = [IndexSet::EMPTY; MAX_BACKENDS];
        for (at, class) in classes[..packets.len()].iter().enumerate() {
            by_table[self.tables.index_of(class.backend())].insert(at);
        }
        let mut own_packets = [Packet::EMPTY; BATCH];
        let mut own_classes = [Class::default(); BATCH];
        let mut blocked = IndexSet::EMPTY;
        for (index, positions) in by_table.into_iter().enumerate().filter(|(_, positions)| !positions.is_empty()) {
            for (own, at) in positions.iter().enumerate() {
                own_packets[own] = packets[at];
                own_classes[own] = classes[at];
            }
            let own_blocked = self.rank(index, direction, &own_packets[..positions.len()], &mut own_classes);
            for (own, at) in positions.iter().enumerate() {
                classes[at] = own_classes[own];
                blocked.insert_if(at, own_blocked.contains(own));
            }
        }
        blocked
    }

    /// How many bytes of a payload a backend's rules can depend on.
    pub(super) fn reach(&self, backend: usize) -> usize {
        self.tables.of(backend).reach()
    }

    /// Gives a message its class, less the priority, and says what becomes of it.
    /// `unmatched` is the priority if no rule matches, in place of the usual one.
    #[inline]
    pub(super) fn classify_one(
        &mut self,
        backend: usize,
        direction: Direction,
        packet: &Packet<'_>,
        unmatched: Option<usize>,
    ) -> (Class, Action) {
        let table = self.tables.of(backend);
        let rule = table.first_match(packet, direction);
        self.hits[self.tables.first_hits[self.tables.index_of(backend)] + rule] += 1;
        let action = match unmatched {
            Some(priority) if rule == table.rules() => Action::Rank(priority),
            _ => table.action(rule, direction),
        };
        (self.router.class_at(backend, direction, packet.terminal(direction)), action)
    }
}

/// Gives each message its class, less the priority.
#[inline(never)]
fn parse<'a, const RECEIVE: bool>(
    router: &Router,
    memory: &'a impl Memory,
    batch: &'a [Message],
    packets: &mut [Packet<'a>; BATCH],
    classes: &mut [Class; BATCH],
) -> usize {
    let direction = if RECEIVE { Direction::Receive } else { Direction::Transmit };
    for (at, message) in batch.iter().enumerate().take(BATCH) {
        let Some(bytes) = memory.frame(&message.frame).get(message.start.into()..) else { return at };
        let class = match Packet::parse_plain(bytes, message.len.into()) {
            Some(packet) => {
                packets[at] = packet;
                router.class(&packet, direction)
            }
            None => {
                std::hint::cold_path();
                parse_unusual(router, bytes, message.len.into(), direction, &mut packets[at])
            }
        };
        let Some(class) = class else { return at };
        classes[at] = class;
    }
    batch.len().min(BATCH)
}

#[inline(never)]
fn parse_unusual<'a>(
    router: &Router,
    bytes: &'a [u8],
    len: usize,
    direction: Direction,
    packet: &mut Packet<'a>,
) -> Option<Class> {
    *packet = Packet::parse_within(bytes, len).ok()?;
    router.class(packet, direction)
}
