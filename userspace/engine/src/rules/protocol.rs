//! Reads the fields that have no fixed place. The XDP program's `protocol/` does the same, file by file.
//!
//! Each reader takes any bytes at all. It follows no pointer and only moves forward, and gives nothing where a length
//! does not fit.

pub(super) mod dhcp;
pub(super) mod dns;
pub(super) mod flow;
pub(super) mod radius;
pub(super) mod sip;
pub(super) mod snmp;
pub(super) mod syslog;

use super::layout::{HASH_MULTIPLIER, PacketField};
use super::words::eight_bytes;
use crate::packet::Packet;
use std::ops::Range;

/// The part of a payload that a reader usually needs.
#[inline(always)]
pub(super) fn usual_part(kind: PacketField) -> Range<usize> {
    match kind {
        PacketField::Dhcp => 192..256,
        PacketField::Snmp => 0..150,
        PacketField::SyslogSeverity => 0..0,
        _ => 0..64,
    }
}

/// For a kind that [is parsed](PacketField::is_parsed).
#[inline(never)]
pub(super) fn read(kind: PacketField, offset: u16, packet: &Packet<'_>) -> Option<u64> {
    let mut value = [None];
    read_all(kind, offset, std::slice::from_ref(packet), &mut value);
    value[0]
}

/// The same for a batch.
#[inline(always)]
pub(super) fn read_all(kind: PacketField, offset: u16, packets: &[Packet<'_>], values: &mut [Option<u64>]) {
    #[inline(always)]
    fn fill(packets: &[Packet<'_>], values: &mut [Option<u64>], read: impl Fn(&Packet<'_>) -> Option<u64>) {
        for (value, packet) in values.iter_mut().zip(packets) {
            *value = read(packet);
        }
    }
    match kind {
        PacketField::SyslogSeverity => fill(packets, values, |it| Some(syslog::severity(it.payload()))),
        PacketField::DnsType => fill(packets, values, |it| dns::question_type(it.payload())),
        PacketField::DnsZone => fill(packets, values, |it| dns::zone(it.payload(), offset.into())),
        PacketField::SipUser => fill(packets, values, |it| sip::user(it.payload())),
        PacketField::Snmp => fill(packets, values, |it| snmp::pdu_and_trap(it.payload())),
        PacketField::Dhcp => fill(packets, values, |it| dhcp::message_type(it.payload(), it.v6)),
        PacketField::FlowTemplate => fill(packets, values, |it| Some(flow::has_template(it.payload()).into())),
        _ => unreachable!("{kind:?} has a fixed place, or is searched"),
    }
}

#[inline(always)]
fn be16(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?).into())
}

/// Stands for a name in a look-up key, so that thousands of names cost one look-up.
///
/// It is no secret: a sender who wants a name's priority can simply send that name.
#[inline(always)]
fn hash_name(bytes: &[u8], name: Range<usize>, ignore_case: bool) -> u64 {
    let mut hash = name.len() as u64;
    for at in name.clone().step_by(8) {
        let beyond_name = 8 - (name.end - at).min(8);
        let mut word = eight_bytes(bytes, at);
        if ignore_case {
            word.make_ascii_lowercase();
        }
        hash = (hash ^ u64::from_le_bytes(word) << (8 * beyond_name)).wrapping_mul(HASH_MULTIPLIER);
        hash = (hash ^ hash >> 32).wrapping_mul(HASH_MULTIPLIER);
        hash ^= hash >> 32;
    }
    hash
}
