//! Rules, and the flat tables that XDP and the workers both look messages up in.
//!
//! `lower` turns each [`Condition`] into checks of a message's `fields`, some of which take parsing a `protocol`.
//! `keys` chooses a rule's look-up keys, and `compile` builds the `table` from them, in the records of `layout`.
//! `tables` gives each backend its table, and `cells` serialises them all for XDP.

mod cells;
mod compile;
mod fields;
mod keys;
mod layout;
mod lower;
mod perfect_hash;
mod protocol;
mod required_bits;
mod search;
mod shadowed;
mod table;
mod tables;
mod words;

pub use cells::Cell;
pub use layout::{HASH_MULTIPLIER, MAX_DNS_LABEL, MAX_DNS_NAME, MAX_KEY};
pub use shadowed::hidden_rules;
pub use table::Table;
pub use tables::Tables;

use crate::direction::Direction;
use ipnet::IpNet;
use std::ops::RangeInclusive;

pub const MAX_RULES: usize = 8192;
pub const MAX_CONDITIONS: usize = 8;

/// Decides a message's fate if all its conditions hold and no earlier rule's do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rule {
    pub name: String,
    pub action: Action,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// The message gets this priority.
    Rank(usize),
    /// It is counted as blocked, at its backend's least urgent priority.
    Drop,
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
    /// A message without a valid PRI has 5, notice.
    SyslogSeverity(RangeInclusive<u64>),
    /// The type of the first question.
    DnsType(RangeInclusive<u64>),
    /// The first question's name ends with these labels, in either case.
    DnsZone(Vec<Vec<u8>>),
    /// Some attribute of this type has the text in its value. An empty text is in every value.
    RadiusText {
        attribute: u8,
        text: Vec<u8>,
        ignore_case: bool,
    },
    /// Some attribute of this type is a 32-bit number in the range.
    RadiusNumber {
        attribute: u8,
        range: RangeInclusive<u64>,
    },
    /// Some header with this name, or its other form, has the text in a line of its value.
    SipHeader {
        name: Vec<u8>,
        text: Vec<u8>,
        ignore_case: bool,
    },
    /// The user or the number in the Request-URI.
    SipUser(Vec<u8>),
    /// The number in the PDU's tag.
    SnmpPdu(RangeInclusive<u64>),
    /// A trap's or an inform's `generic-trap`, as SNMPv1 numbers it.
    SnmpTrap(RangeInclusive<u64>),
    /// The message type in option 53.
    DhcpType(RangeInclusive<u64>),
    /// The type of the message that is inside any relay messages.
    Dhcpv6Type(RangeInclusive<u64>),
    /// It is NetFlow v9 or IPFIX with a template.
    FlowTemplate,
}
