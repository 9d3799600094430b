//! Rules, and the one flat table that XDP and the workers both look messages up in.
//!
//! `lower` turns each [`Condition`] into checks of a message's `fields`. `keys` chooses a rule's look-up keys, and
//! `compile` builds the `table` from them, in the records of `layout`. `cells` serialises it for XDP.

mod cells;
mod compile;
mod fields;
mod keys;
mod layout;
mod lower;
mod perfect_hash;
mod required_bits;
mod search;
mod shadowed;
mod table;

pub use cells::Cell;
pub use layout::{HASH_MULTIPLIER, MAX_KEY};
pub use shadowed::hidden_rules;
pub use table::Table;

use crate::direction::Direction;
use ipnet::IpNet;
use std::ops::RangeInclusive;

pub const MAX_RULES: usize = 8192;
pub const MAX_CONDITIONS: usize = 8;

/// Gives a message its priority if all its conditions hold and no earlier rule's do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub priority: usize,
    pub conditions: Vec<Condition>,
}

/// Holds if a message has the key or, with `not`, if it does not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub key: Key,
    pub not: bool,
}

/// Offsets count from the start of the UDP payload. A payload too short for a key does not have it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Text {
        offset: u16,
        text: Vec<u8>,
        ignore_case: bool,
    },
    /// `bytes` and `mask` are as long as each other, and the mask covers every bit set in `bytes`.
    Bytes {
        offset: u16,
        bytes: Vec<u8>,
        mask: Vec<u8>,
    },
    /// A big-endian number of `width` bytes: 1, 2 or 4.
    Number {
        offset: u16,
        width: u8,
        mask: u64,
        range: RangeInclusive<u64>,
    },
    /// An ASCII number of up to 19 digits.
    Decimal {
        offset: u16,
        mask: u64,
        range: RangeInclusive<u64>,
    },
    /// The whole text lies in the first `within` bytes.
    Contains {
        text: Vec<u8>,
        within: u16,
        ignore_case: bool,
    },
    /// The backend's port.
    Port(RangeInclusive<u64>),
    /// The terminal's address.
    From(IpNet),
    Dscp(RangeInclusive<u64>),
    /// The id in the outer tag.
    Vlan(RangeInclusive<u64>),
    Direction(Direction),
}
