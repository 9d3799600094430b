//! Finds the replies to the requests that are being timed.

use super::sampler::Ticket;
use crate::direction::Direction;
use crate::limits::BUCKETS;
use crate::packet::{Packet, Transaction};
use foldhash::fast::FixedState;
use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;
use std::net::IpAddr;

/// The most requests that are remembered, and the nanoseconds for which each is.
const CAPACITY: usize = 1 << 14;
const MEMORY: u64 = 30_000_000_000;

/// A hash of a [`Transaction`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct TransactionKey {
    hash: u64,
    has_id: bool,
}

impl TransactionKey {
    #[inline]
    fn slot(self) -> usize {
        self.hash as usize % BUCKETS
    }
}

/// What has become of a request that was sampled. One that is lost has none.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// At this time.
    Answered(u64),
    /// It expects no reply.
    OneWay,
    /// Its reply cannot be told from that of a later request.
    Ambiguous,
}

struct Expected {
    server: u32,
    ticket: Ticket,
    bucket: u16,
}

pub(crate) struct ReplyMatcher {
    hasher: FixedState,
    expected: HashMap<TransactionKey, Expected, FixedState>,
    /// Oldest first, with the time when each was sent. Some have been answered.
    order: VecDeque<(TransactionKey, u64)>,
    /// How many replies are expected for each bucket of terminals. Those for other buckets need no look.
    by_bucket: Box<[u16; BUCKETS]>,
    /// The same by a part of the key, which spares most of the rest a look in the large table.
    by_hash: Box<[u16; BUCKETS]>,
    outcomes: Vec<(u32, Ticket, Outcome)>,
}

impl ReplyMatcher {
    pub(crate) fn new(hash_key: u64) -> Self {
        let hasher = FixedState::with_seed(hash_key);
        Self {
            // With so much room, it cleans up in place and never grows.
            expected: HashMap::with_capacity_and_hasher(2 * CAPACITY, hasher.clone()),
            hasher,
            order: VecDeque::with_capacity(CAPACITY),
            by_bucket: Box::new([0; _]),
            by_hash: Box::new([0; _]),
            outcomes: Vec::with_capacity(CAPACITY),
        }
    }

    #[inline(always)]
    fn key(&self, packet: &Packet<'_>, direction: Direction) -> Option<TransactionKey> {
        let Transaction { terminal, terminal_port, backend_port, id } = packet.transaction(direction)?;
        let address = match terminal {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => self.hasher.hash_one(address.to_bits()),
        };
        let ports = u64::from(terminal_port.unwrap_or(0)) << 16 | u64::from(backend_port);
        Some(TransactionKey {
            hash: self.hasher.hash_one((address ^ ports << 32, id.unwrap_or(0))),
            has_id: id.is_some(),
        })
    }

    /// `server` is any number, which comes back with the outcome.
    pub(crate) fn expect(&mut self, request: &Packet<'_>, bucket: usize, server: u32, ticket: Ticket) {
        let Some(key) = self.key(request, Direction::Receive) else {
            return self.report(server, ticket, Outcome::OneWay);
        };
        let now = ticket.sent_at;
        let is_full = self.order.len() == CAPACITY;
        let oldest = self.order.front().map_or(0, |&(_, sent_at)| if is_full { sent_at } else { 0 });
        while let Some((key, sent_at)) =
            self.order.pop_front_if(|&mut (_, sent_at)| sent_at <= oldest || sent_at + MEMORY < now)
        {
            if self.expected.get(&key).is_some_and(|expected| expected.ticket.sent_at == sent_at) {
                self.remove(key);
            }
        }
        // An id is used again only when its request has been given up.
        if let Some(earlier) = self.remove(key).filter(|_| !key.has_id) {
            self.report(earlier.server, earlier.ticket, Outcome::Ambiguous);
        }
        self.by_bucket[bucket] += 1;
        self.by_hash[key.slot()] += 1;
        self.order.push_back((key, now));
        self.expected.insert(key, Expected { server, ticket, bucket: bucket as u16 });
    }

    fn remove(&mut self, key: TransactionKey) -> Option<Expected> {
        let expected = self.expected.remove(&key)?;
        self.by_bucket[usize::from(expected.bucket)] -= 1;
        self.by_hash[key.slot()] -= 1;
        Some(expected)
    }

    fn report(&mut self, server: u32, ticket: Ticket, outcome: Outcome) {
        if self.outcomes.len() < CAPACITY {
            self.outcomes.push((server, ticket, outcome));
        }
    }

    #[inline]
    pub(crate) fn expects_any(&self) -> bool {
        !self.expected.is_empty()
    }

    #[inline]
    pub(crate) fn expects(&self, bucket: usize) -> bool {
        self.by_bucket[bucket] > 0
    }

    /// Takes a reply's frame, or the start of it.
    #[inline(never)]
    pub(crate) fn check(&mut self, frame: &[u8], now: u64) {
        let Some(reply) = Packet::parse_plain(frame, frame.len()).or_else(|| Packet::parse_start(frame).ok()) else {
            return;
        };
        let key = self.key(&reply, Direction::Transmit).filter(|key| self.by_hash[key.slot()] > 0);
        if let Some(expected) = key.and_then(|key| self.remove(key)) {
            self.report(expected.server, expected.ticket, Outcome::Answered(now));
        }
    }

    #[inline]
    pub(crate) fn outcomes(&mut self) -> impl Iterator<Item = (u32, Ticket, Outcome)> {
        self.outcomes.drain(..)
    }
}
