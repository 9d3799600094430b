//! What rules mean, written plainly, and random rules and datagrams that nearly fit each other.

use crate::wire::{Datagram, address, byte, pick};
use fastrand::Rng;
use floodway_engine::rules::{Action, Condition, Key, MAX_CONDITIONS, MAX_KEY, Rule, Table};
use floodway_engine::{Direction, Packet};
use ipnet::IpNet;
use std::ops::RangeInclusive;

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |number, &byte| number * 256 + u64::from(byte))
}

fn decimal(payload: &[u8], offset: u16) -> Option<u64> {
    let digits = payload.iter().skip(offset.into()).take_while(|byte| byte.is_ascii_digit());
    Some(digits.map(|&byte| char::from(byte)).collect::<String>()).filter(|text| text.len() <= 19)?.parse().ok()
}

fn has(key: &Key, datagram: &Datagram, direction: Direction) -> bool {
    let Datagram { addresses, ports, dscp, vlan, payload } = datagram;
    let at = |offset: &u16, len: usize| payload.get(usize::from(*offset)..usize::from(*offset) + len);
    let same = |some: &[u8], text: &[u8], loose: bool| some == text || (loose && some.eq_ignore_ascii_case(text));
    match key {
        Key::Text { offset, text, ignore_case } => {
            at(offset, text.len()).is_some_and(|it| same(it, text, *ignore_case))
        }
        Key::Bytes { offset, bytes, mask } => {
            at(offset, bytes.len()).is_some_and(|it| (0..it.len()).all(|at| it[at] & mask[at] == bytes[at]))
        }
        Key::Number { offset, width, mask, range } => {
            at(offset, usize::from(*width)).is_some_and(|it| range.contains(&(big_endian(it) & mask)))
        }
        Key::Decimal { offset, mask, range } => {
            decimal(payload, *offset).is_some_and(|it| range.contains(&(it & mask)))
        }
        Key::Contains { text, within, ignore_case } => payload[..payload.len().min(usize::from(*within))]
            .windows(text.len())
            .any(|it| same(it, text, *ignore_case)),
        Key::Port(range) => range.contains(&ports[1 - direction as usize].into()),
        Key::From(net) => net.contains(&addresses[direction as usize]),
        Key::Dscp(range) => range.contains(&u64::from(*dscp)),
        Key::Vlan(range) => vlan.is_some_and(|id| range.contains(&id.into())),
        Key::Direction(only) => *only == direction,
        // What these mean is held to a list of cases, and to tshark. Alone, each shares nothing with another.
        protocol_key => {
            let conditions = vec![Condition { key: protocol_key.clone(), not: false }];
            let alone = Table::new(&[Rule { name: String::new(), action: Action::Drop, conditions }], 0);
            let (frame, _) = datagram.frame(&mut Rng::with_seed(0));
            alone.first_match(&Packet::parse(&frame).unwrap(), direction) == 0
        }
    }
}

pub fn action(random: &mut Rng) -> Action {
    if random.u8(..10) == 0 { Action::Drop } else { Action::Rank(random.usize(..64)) }
}

pub fn holds(rule: &Rule, datagram: &Datagram, direction: Direction) -> bool {
    rule.conditions.iter().all(|condition| has(&condition.key, datagram, direction) != condition.not)
}

fn range_near(random: &mut Rng, value: u64, most: u64) -> RangeInclusive<u64> {
    let reach = pick(random, &[0, 0, 1, 20, 300, 70_000, most]);
    let centre = value.saturating_add_signed(pick(random, &[0, 0, 0, 1, -1])).min(most);
    centre.saturating_sub(random.u64(..=reach))..=centre.saturating_add(random.u64(..=reach)).min(most)
}

/// A key that the datagram has, or almost has.
fn key_near(random: &mut Rng, datagram: &Datagram) -> Key {
    let payload = &datagram.payload;
    let len = pick(random, &[1, 1, 2, 3, 7, 8, 9, 17, MAX_KEY]);
    let offsets = [0, 1, 2, random.usize(..=payload.len()), payload.len().saturating_sub(len)];
    let start = pick(random, &offsets);
    let mut text: Vec<u8> = (start..start + len).map(|at| payload.get(at).copied().unwrap_or(0)).collect();
    text[random.usize(..len)] ^= pick(random, &[0, 0, 0, 0x20, 1]);
    let offset = start as u16;
    let ignore_case = random.bool();
    let side = random.usize(..2);
    let masked = |random: &mut Rng, value: u64, most: u64| {
        let masks = [most, most, 7, 0x80, 0, random.u64(..=most)];
        let mask = pick(random, &masks);
        (mask, range_near(random, value & mask, most))
    };
    match random.u8(..14) {
        0..3 => Key::Text { offset, text, ignore_case },
        3..5 => {
            let mask: Vec<u8> = text.iter().map(|_| pick(random, &[0xff, 0xff, 0xdf, 0xf0, 1, 0])).collect();
            Key::Bytes { offset, bytes: text.iter().zip(&mask).map(|(byte, mask)| byte & mask).collect(), mask }
        }
        5..7 => {
            let width = pick(random, &[1, 2, 4]);
            text.resize(width.into(), 0);
            let (mask, range) = masked(random, big_endian(&text), (1 << (8 * width)) - 1);
            Key::Number { offset, width, mask, range }
        }
        7 => {
            let (mask, range) = masked(random, decimal(payload, offset).unwrap_or(1), u64::MAX);
            Key::Decimal { offset, mask, range }
        }
        8 => {
            let within = pick(random, &[start + len, (start + len - 1).max(len), 65_535]) as u16;
            Key::Contains { text, within, ignore_case }
        }
        9 => Key::Port(range_near(random, datagram.ports[side].into(), 65_535)),
        10 => {
            let net = IpNet::from(datagram.addresses[side]);
            let lengths = [0, 24, 64, 65, 128, random.u8(..=128)];
            Key::From(IpNet::new(net.addr(), pick(random, &lengths).min(net.prefix_len())).unwrap().trunc())
        }
        11 => Key::Dscp(range_near(random, datagram.dscp.into(), 63)),
        12 => Key::Vlan(range_near(random, datagram.vlan.unwrap_or(0).into(), 4095)),
        _ => Key::Direction(Direction::BOTH[side]),
    }
}

/// Rules with at least `least` conditions, each aimed at one of the datagrams. Some repeat an earlier rule's keys.
pub fn rules_near(random: &mut Rng, datagrams: &[Datagram], count: usize, least: usize) -> Vec<Rule> {
    let mut rules: Vec<Rule> = Vec::new();
    for number in 0..count {
        let datagram = &datagrams[random.usize(..datagrams.len())];
        let mut conditions = Vec::new();
        for _ in 0..pick(random, &[1, 1, 2, 2, 3, 4, MAX_CONDITIONS]).max(least) {
            let key = match random.choice(&rules).filter(|_| random.u8(..5) == 0) {
                Some(earlier) => pick(random, &earlier.conditions).key,
                None => key_near(random, datagram),
            };
            conditions.push(Condition { key, not: random.u8(..8) == 0 });
        }
        rules.push(Rule { name: number.to_string(), action: action(random), conditions });
    }
    rules
}

/// The datagram, or one that differs from it a little.
pub fn datagram_near(random: &mut Rng, datagram: &Datagram, ports: &[u16]) -> Datagram {
    let mut near = datagram.clone();
    for _ in 0..random.usize(..4) {
        let len = near.payload.len();
        let side = random.usize(..2);
        let at = random.usize(..=len).min(pick(random, &[3, 70, len]));
        match random.u8(..10) {
            0..3 if at < len => near.payload[at] = byte(random),
            3 if at < len => near.payload[at] ^= 1 << random.u8(..8),
            4 => near.payload.make_ascii_uppercase(),
            5 => near.payload.truncate(pick(random, &[at, len.saturating_sub(1)])),
            6 => near.payload.insert(at, byte(random)),
            7 => near.addresses[side] = address(random, near.addresses[0].is_ipv6()),
            8 => near.ports[side] = pick(random, ports),
            _ => (near.dscp, near.vlan) = (random.u8(..64), random.bool().then(|| random.u16(..16))),
        }
    }
    near
}
