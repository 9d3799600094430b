//! The records and constants of the compiled table, which the workers and XDP both read.
//!
//! `xdp-prog/build.rs` generates their C definitions from this file, which must therefore hold nothing else.
//! Only a `pub const` reaches C.

use zerocopy::{Immutable, IntoBytes};

/// The longest text or run of bytes in a condition.
pub const MAX_KEY: usize = 64;
/// A longer run of digits is no number.
pub const MAX_DECIMAL_DIGITS: usize = 19;

/// The most SIP lines, RADIUS attributes, DHCP options or flow sets that are read. FreeRADIUS itself takes 200 attributes.
pub const MAX_ELEMENTS: usize = 256;
/// The most blanks before a syslog PRI, or between a SIP header's name and its colon.
pub const MAX_BLANKS: usize = 16;
pub const MAX_DNS_LABEL: usize = 63;
/// With its length bytes, and without the final zero.
pub const MAX_DNS_NAME: usize = 254;

/// The most steps that XDP may need for one frame. Rules that would take it further are left to the workers.
pub const XDP_STEP_BUDGET: usize = 1024;

/// 2⁶⁴ over the golden ratio, as in Fibonacci hashing.
pub const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
/// How far a look-up key is rotated before the next field is folded into it.
pub const KEY_ROTATION: u32 = 29;

/// Greater than the number of any rule.
pub const NO_RULE: u16 = 0xffff;
/// Where the empty list of candidates starts.
pub const NO_CANDIDATES: u32 = 0;

/// In place of a priority, for a rule that drops. It is greater than any.
pub const PRIORITY_DROP: u16 = 64;

/// Where a `Snmp` field has the generic trap. The PDU's number is below it.
pub const SNMP_TRAP_SHIFT: u32 = 8;
/// The generic trap of a PDU that has none.
pub const SNMP_NO_TRAP: u64 = 0xff;
/// Tells a DHCPv6 message type from DHCPv4's in a `Dhcp` field.
pub const DHCP_V6: u64 = 0x100;

/// XDP gets the tables as an array of cells. No record lies across two, except a [`SearchPattern`], which fills five.
pub const CELL_SIZE: usize = 32;
/// The array starts with so many cells for each backend: the offsets of its table, and the counts.
pub const CELLS_PER_BACKEND: usize = 2;
pub const OFFSETS_CELL: usize = 0;
pub const COUNTS_CELL: usize = 1;

/// The cell at which each of a table's arrays starts.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct TableOffsets {
    pub subtables: u32,
    pub key_fields: u32,
    pub displacements: u32,
    pub slots: u32,
    pub candidates: u32,
    pub rules: u32,
    pub checks: u32,
    pub patterns: u32,
}

/// How many rules and subtables a table has, and where their hits are counted.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct TableCounts {
    pub rules: u32,
    /// The first rules, which fit XDP's budget of steps.
    pub xdp_rules: u32,
    pub subtables: u32,
    /// The cell at which the counters start. Each worker has a row of them, for all tables.
    pub hits_cell: u32,
    pub hits_per_row: u32,
    /// Where this table's are in a row.
    pub first_hit: u32,
    pub padding: [u32; 2],
}

/// A hash table of the rules whose look-up keys have one shape: the same fields, under the same masks.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Subtable {
    pub hash: PerfectHash,
    pub first_key_field: u32,
    pub key_field_count: u16,
    /// Subtables are in the order of this, so a look-up can stop at the first that cannot do better.
    pub first_rule: u16,
}

/// Maps each key of a subtable to a slot of its own. All subtables share one array of each kind.
#[derive(Clone, Copy, Debug, Default, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct PerfectHash {
    pub seed: u64,
    /// Its part of the displacements, of which each bucket has one.
    pub first_bucket: u32,
    pub bucket_count: u32,
    /// Its part of the slots.
    pub first_slot: u32,
    pub slot_count: u32,
}

/// The rules that a subtable has under one key.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct HashSlot {
    pub key: u64,
    /// Where the list starts of the rules that may match, and still need their checks run.
    pub candidate_list: u32,
    /// The first rule that every message with this key matches, or `NO_RULE`.
    pub matched_rule: u32,
}

/// A rule's priority, and the checks that its keys leave open. One more follows the last rule, for messages that match none.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct CompiledRule {
    pub first_check: u32,
    pub check_count: u16,
    pub priority: u16,
}

/// Passes if the message has the field, and its value is in `low..=high`. Every condition is lowered to these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct FieldCheck {
    pub field: MaskedField,
    pub low: u64,
    pub high: u64,
}

/// Up to 64 bits of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct MaskedField {
    pub mask: u64,
    pub offset: u16,
    /// A message with a shorter payload does not have the field.
    pub min_payload_len: u16,
    pub kind: PacketField,
    /// In a check: 0, or how many checks from this one on make up a negated condition.
    pub negated_checks: u8,
    pub padding: u16,
}

/// The part of a message that is read. The order matters: headers, the plain payload, parsed fields, and searches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum PacketField {
    Port,
    Dscp,
    Vlan,
    Direction,
    Address4,
    Address6High,
    Address6Low,
    /// Eight payload bytes, big-endian.
    Payload,
    /// An ASCII number in the payload.
    Decimal,
    SyslogSeverity,
    DnsType,
    /// A hash of the last `offset` labels of the question's name.
    DnsZone,
    /// A hash of the Request-URI's user.
    SipUser,
    Snmp,
    Dhcp,
    FlowTemplate,
    /// The check's `low` numbers a pattern, which must lie among the first `offset` bytes.
    Contains,
    /// `high` numbers the pattern of the name, and `offset` is its compact form or 0. `low` numbers that of the text.
    SipHeader,
    /// `offset` is the attribute's type, and `low` numbers the pattern.
    RadiusText,
    /// `offset` is the attribute's type.
    RadiusNumber,
}

/// A text to search for. A byte matches where it equals `text` under `mask`. Both are padded with zeros.
#[derive(Clone, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct SearchPattern {
    pub text: [u8; MAX_KEY],
    pub mask: [u8; MAX_KEY],
    /// Where the two rarest bytes are. Only a position that has both gets a closer look.
    pub probes: [u8; 2],
    pub len: u8,
    pub padding: [u8; 29],
}

// XDP indexes these by cell, and finds the smaller records by dividing one.
const _: () = {
    assert!(size_of::<TableOffsets>() == CELL_SIZE);
    assert!(size_of::<TableCounts>() == CELL_SIZE);
    assert!(size_of::<Subtable>() == CELL_SIZE);
    assert!(size_of::<FieldCheck>() == CELL_SIZE);
    assert!(size_of::<SearchPattern>().is_multiple_of(CELL_SIZE));
    assert!(CELL_SIZE.is_multiple_of(size_of::<HashSlot>()));
    assert!(CELL_SIZE.is_multiple_of(size_of::<CompiledRule>()));
    assert!(CELL_SIZE.is_multiple_of(size_of::<MaskedField>()));
};
