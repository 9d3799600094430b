//! Finds the class of each message in a batch.
//!
//! It goes over the batch once to parse and once for each shape of key. Each of those loops is short, keeps what it
//! needs in registers and has no branch that depends on a key, so the CPU overlaps one message with the next.

use crate::class::Class;
use crate::direction::Direction;
use crate::limits::BATCH;
use crate::packet::Packet;
use crate::pool::{Memory, Message};
use crate::route::Router;
use crate::rules::Table;
use std::sync::Arc;

pub(super) struct Classifier {
    pub(super) router: Arc<Router>,
    table: Arc<Table>,
    /// For each rule and then for no rule, the messages that it ranked.
    pub(super) hits: Vec<u64>,
}

impl Classifier {
    pub(super) fn new(router: Arc<Router>, table: Arc<Table>) -> Self {
        Self { router, hits: vec![0; table.rules() + 1], table }
    }

    /// Classifies the first messages of `batch` and says how many: up to a [`BATCH`], or to the first that is no
    /// message for any backend.
    #[inline]
    pub(super) fn classify(
        &mut self,
        memory: &impl Memory,
        direction: Direction,
        batch: &[Message],
        classes: &mut [Class; BATCH],
    ) -> usize {
        let mut packets = [Packet::EMPTY; BATCH];
        let mut rules = [0; BATCH];
        let count = match direction {
            Direction::Receive => parse::<true>(&self.router, memory, batch, &mut packets, classes),
            Direction::Transmit => parse::<false>(&self.router, memory, batch, &mut packets, classes),
        };
        self.table.first_matches(&packets[..count], direction, &mut rules[..count]);
        rank(&self.table, direction, &rules[..count], &mut self.hits, classes);
        count
    }

    /// How many bytes of a payload its rules can depend on.
    pub(super) fn reach(&self) -> usize {
        self.table.reach()
    }

    /// Like [`classify_one`](Self::classify_one), for a message that was steered.
    pub(super) fn classify_steered(&mut self, direction: Direction, packet: &Packet<'_>) -> Option<Class> {
        let backend = self.router.class(packet, direction)?.backend();
        Some(self.classify_one(backend, direction, packet, None))
    }

    /// `unmatched` is the priority if no rule matches, in place of the usual one.
    #[inline]
    pub(super) fn classify_one(
        &mut self,
        backend: usize,
        direction: Direction,
        packet: &Packet<'_>,
        unmatched: Option<usize>,
    ) -> Class {
        let rule = self.table.first_match(packet, direction);
        self.hits[rule] += 1;
        let priority = match unmatched {
            Some(priority) if rule == self.table.rules() => priority,
            _ => self.table.priority(rule, direction),
        };
        self.router.class_at(backend, direction, packet.terminal(direction)).with_priority(priority)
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

#[inline(never)]
fn rank(table: &Table, direction: Direction, rules: &[u32], hits: &mut [u64], classes: &mut [Class]) {
    for (&rule, class) in rules.iter().zip(classes) {
        hits[rule as usize] += 1;
        *class = class.with_priority(table.priority(rule as usize, direction));
    }
}
