//! Reads the fields of a message that rules look at. `fields.h` in the XDP program does the same.

use super::layout::{MAX_DECIMAL_DIGITS, MaskedField, PacketField};
use super::protocol;
use super::words::eight_bytes;
use crate::direction::Direction;
use crate::packet::Packet;
use std::net::IpAddr;

impl PacketField {
    /// It has no fixed place, so reading it takes parsing the message.
    #[inline(always)]
    pub(super) fn is_parsed(self) -> bool {
        (Self::SyslogSeverity..Self::Contains).contains(&self)
    }

    /// It has no one value, so it cannot be a look-up key.
    #[inline(always)]
    pub(super) fn is_searched(self) -> bool {
        self >= Self::Contains
    }
}

impl MaskedField {
    pub(super) fn new(kind: PacketField, offset: usize, min_payload_len: usize, mask: u64) -> Self {
        let narrow = |number: usize| number.try_into().unwrap_or(u16::MAX);
        let offset = narrow(offset);
        let min_payload_len = narrow(min_payload_len);
        Self { mask, offset, min_payload_len, kind, negated_checks: 0, padding: 0 }
    }

    /// Its value under its mask, if the message has the field.
    #[inline(always)]
    pub(super) fn read(&self, packet: &Packet<'_>, direction: Direction) -> Option<u64> {
        let value = match self.kind {
            PacketField::Payload => return self.read_payload(packet),
            PacketField::Decimal if packet.payload_len() < self.min_payload_len.into() => return None,
            PacketField::Decimal => read_decimal(packet, self.offset.into())?,
            kind if kind.is_parsed() => protocol::read(kind, self.offset, packet)?,
            kind => read_header(kind, packet, direction)?,
        };
        Some(value & self.mask)
    }

    /// The same for a field that is known to be of the kind `Payload`.
    #[inline(always)]
    pub(super) fn read_payload(&self, packet: &Packet<'_>) -> Option<u64> {
        let word = || u64::from_be_bytes(eight_bytes(packet.bytes, packet.payload_start() + usize::from(self.offset)));
        (packet.payload_len() >= self.min_payload_len.into()).then(|| word() & self.mask)
    }
}

/// Up to seven digits are read as one word: a loop's end would be mispredicted whenever lengths vary.
#[inline(always)]
fn read_decimal(packet: &Packet<'_>, offset: usize) -> Option<u64> {
    const EVERY_BYTE: u64 = 0x0101_0101_0101_0101;
    let text = u64::from_le_bytes(eight_bytes(packet.bytes, packet.payload_start() + offset));
    let values = text ^ (EVERY_BYTE * b'0' as u64);
    // Adding 0x76 carries into the top bit of each byte that is above 9.
    let above_nine = (values & (EVERY_BYTE * 0x7f)) + EVERY_BYTE * 0x76;
    let non_digits = (values | above_nine) & (EVERY_BYTE * 0x80);
    let digits = (non_digits.trailing_zeros() as usize / 8).min(packet.payload_len() - offset);
    match digits {
        0 => None,
        8 => read_long_decimal(&packet.payload()[offset..]),
        _ => {
            // Each multiplication joins neighbours: digits into pairs, pairs into fours, and those into the number.
            let zero_padded = values << (64 - 8 * digits);
            let pairs = (zero_padded.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
            let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
            Some(fours.wrapping_mul(10_000 << 32 | 1) >> 32)
        }
    }
}

#[cold]
fn read_long_decimal(text: &[u8]) -> Option<u64> {
    let digits = text.iter().take(MAX_DECIMAL_DIGITS + 1).take_while(|byte| byte.is_ascii_digit()).count();
    let number = || text[..digits].iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0'));
    (digits <= MAX_DECIMAL_DIGITS).then(number)
}

#[inline(always)]
fn read_header(kind: PacketField, packet: &Packet<'_>, direction: Direction) -> Option<u64> {
    match kind {
        PacketField::Port => Some(packet.backend_port(direction).into()),
        PacketField::Dscp => Some(packet.dscp().into()),
        PacketField::Vlan => packet.vlan().map(u64::from),
        PacketField::Direction => Some(direction as u64),
        _ => match (kind, packet.terminal(direction)) {
            (PacketField::Address4, IpAddr::V4(address)) => Some(address.to_bits().into()),
            (PacketField::Address6High, IpAddr::V6(address)) => Some((address.to_bits() >> 64) as u64),
            (PacketField::Address6Low, IpAddr::V6(address)) => Some(address.to_bits() as u64),
            _ => None,
        },
    }
}
