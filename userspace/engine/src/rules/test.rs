//! Tests: the one form that every condition is lowered to.

use super::scan::Needle;
use super::{Condition, Key};
use crate::class::Direction;
use crate::packet::Packet;
use ipnet::IpNet;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use zerocopy::{Immutable, IntoBytes};

/// Clears the bit in which ASCII's two cases differ.
pub(super) const CASELESS: u8 = 0xdf;

/// What a test reads. The XDP program has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Field {
    Port,
    Dscp,
    Vlan,
    Direction,
    Address4,
    Address6High,
    Address6Low,
    /// Eight payload bytes, big-endian.
    Payload,
    Decimal,
    /// The needle numbered `low` is among the first `offset` bytes.
    Contains,
}

/// Up to 64 bits of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Word {
    pub mask: u64,
    pub offset: u16,
    /// The least payload length at which it exists.
    pub need: u16,
    pub field: Field,
    /// In a test: 0, or how many tests from this one on make up a negated condition.
    pub negated: u8,
    spare: u16,
}

/// Holds if the word exists and lies in the range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Test {
    pub word: Word,
    pub low: u64,
    pub high: u64,
}

impl Word {
    pub(super) fn new(field: Field, offset: usize, need: usize, mask: u64) -> Self {
        let narrow = |number: usize| number.try_into().unwrap_or(u16::MAX);
        Self { mask, offset: narrow(offset), need: narrow(need), field, negated: 0, spare: 0 }
    }

    #[inline(always)]
    pub(super) fn read(&self, packet: &Packet<'_>, direction: Direction) -> Option<u64> {
        let value = match self.field {
            Field::Payload => return self.payload(packet),
            Field::Decimal if packet.payload_len() < self.need.into() => return None,
            Field::Decimal => decimal(packet, self.offset.into())?,
            field => header(field, packet, direction)?,
        };
        Some(value & self.mask)
    }

    /// Reads a word that is known to be of the payload.
    #[inline(always)]
    pub(super) fn payload(&self, packet: &Packet<'_>) -> Option<u64> {
        let word = || u64::from_be_bytes(eight(packet.bytes, packet.payload_start() + usize::from(self.offset)));
        (packet.payload_len() >= self.need.into()).then(|| word() & self.mask)
    }
}

#[inline(always)]
fn eight(bytes: &[u8], at: usize) -> [u8; 8] {
    match bytes.get(at..at + 8) {
        Some(word) => word.try_into().expect("it is eight long"),
        None => {
            // Spelt out, because a call here would cost the loops around it their registers.
            std::hint::cold_path();
            bytes.iter().skip(at).rev().fold(0, |word, &byte| word << 8 | u64::from(byte)).to_le_bytes()
        }
    }
}

#[inline(always)]
fn decimal(packet: &Packet<'_>, offset: usize) -> Option<u64> {
    const ONES: u64 = u64::MAX / 255;
    // Up to seven digits are read as one word: a loop's end would be mispredicted whenever lengths vary.
    let word = u64::from_le_bytes(eight(packet.bytes, packet.payload_start() + offset)) ^ (ONES * 0x30);
    let others = (word | ((word & (ONES * 0x7f)) + ONES * 0x76)) & (ONES * 0x80);
    let digits = (others.trailing_zeros() as usize / 8).min(packet.payload_len() - offset);
    match digits {
        0 => None,
        8 => long_decimal(&packet.payload()[offset..]),
        _ => {
            let pairs = ((word << (64 - 8 * digits)).wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
            let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
            Some(fours.wrapping_mul(10_000 << 32 | 1) >> 32)
        }
    }
}

#[cold]
fn long_decimal(text: &[u8]) -> Option<u64> {
    let digits = text.iter().take(20).take_while(|byte| byte.is_ascii_digit()).count();
    (digits < 20).then(|| text[..digits].iter().fold(0, |number, digit| number * 10 + u64::from(digit - b'0')))
}

#[inline(always)]
fn header(field: Field, packet: &Packet<'_>, direction: Direction) -> Option<u64> {
    match field {
        Field::Port => Some(packet.backend_port(direction).into()),
        Field::Dscp => Some(packet.dscp().into()),
        Field::Vlan => packet.vlan().map(u64::from),
        Field::Direction => Some(direction as u64),
        _ => match (field, packet.terminal(direction)) {
            (Field::Address4, IpAddr::V4(address)) => Some(address.to_bits().into()),
            (Field::Address6High, IpAddr::V6(address)) => Some((address.to_bits() >> 64) as u64),
            (Field::Address6Low, IpAddr::V6(address)) => Some(address.to_bits() as u64),
            _ => None,
        },
    }
}

/// Up to eight bytes at the top of a word.
pub(super) fn top(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(eight(bytes, 0))
}

/// The text with a mask under which it equals exactly the texts that it should match.
pub(super) fn masked_text(text: &[u8], ignore_case: bool) -> (Vec<u8>, Vec<u8>) {
    let mask = |byte: u8| if ignore_case && byte.is_ascii_alphabetic() { CASELESS } else { 0xff };
    text.iter().map(|&byte| (byte & mask(byte), mask(byte))).unzip()
}

impl Condition {
    /// The tests that must all hold for its key to be there.
    pub(super) fn tests(&self, needles: &mut Vec<Needle>) -> Vec<Test> {
        let test = |word, range: RangeInclusive<u64>| Test { word, low: *range.start(), high: *range.end() };
        let header = |field, mask, range| test(Word::new(field, 0, 0, mask), range);
        let bytes = |offset: usize, bytes: &[u8], mask: &[u8]| {
            let words = bytes.chunks(8).zip(mask.chunks(8)).zip((offset..).step_by(8));
            let word = |mask, at| Word::new(Field::Payload, at, offset + bytes.len(), top(mask));
            words.map(|((bytes, mask), at)| test(word(mask, at), top(bytes)..=top(bytes))).collect()
        };
        let mut tests: Vec<Test> = match self.key.clone() {
            Key::Text { offset, text, ignore_case } => {
                let (text, mask) = masked_text(&text, ignore_case);
                bytes(offset.into(), &text, &mask)
            }
            Key::Bytes { offset, bytes: key, mask } => bytes(offset.into(), &key, &mask),
            Key::Number { offset, width, mask, range } => {
                let offset = usize::from(offset);
                let shift = 64 - 8 * width;
                let word = Word::new(Field::Payload, offset, offset + usize::from(width), mask << shift);
                vec![test(word, range.start() << shift..=range.end() << shift)]
            }
            Key::Decimal { offset, mask, range } => {
                vec![test(Word::new(Field::Decimal, offset.into(), usize::from(offset) + 1, mask), range)]
            }
            Key::Contains { text, within, ignore_case } => {
                needles.push(Needle::new(&text, ignore_case));
                let number = needles.len() as u64 - 1;
                vec![test(Word::new(Field::Contains, within.into(), text.len(), 0), number..=number)]
            }
            Key::Port(range) => vec![header(Field::Port, 0xffff, range)],
            Key::Dscp(range) => vec![header(Field::Dscp, 0x3f, range)],
            Key::Vlan(range) => vec![header(Field::Vlan, 0xfff, range)],
            Key::Direction(direction) => vec![header(Field::Direction, 1, direction as u64..=direction as u64)],
            Key::From(IpNet::V4(net)) => {
                let network = net.network().to_bits().into();
                vec![header(Field::Address4, net.netmask().to_bits().into(), network..=network)]
            }
            Key::From(IpNet::V6(net)) => {
                let half = |field, shift: u32| {
                    let network = (net.network().to_bits() >> shift) as u64;
                    header(field, (net.netmask().to_bits() >> shift) as u64, network..=network)
                };
                let low = (net.prefix_len() > 64).then(|| half(Field::Address6Low, 0));
                [half(Field::Address6High, 64)].into_iter().chain(low).collect()
            }
        };
        if self.not {
            tests.iter_mut().rev().zip(1..).for_each(|(test, left)| test.word.negated = left);
        }
        tests
    }
}
