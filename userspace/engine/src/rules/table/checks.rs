//! Runs the checks of the rules that a look-up has left open.

use super::Table;
use crate::direction::Direction;
use crate::limits::BATCH;
use crate::packet::Packet;
use crate::rules::layout::{CompiledRule, FieldCheck, MaskedField, PacketField};
use crate::rules::protocol::{self, radius, sip};
use crate::set::IndexSet;

/// While one message is checked, the payloads of so many later ones are on their way into the cache.
const PREFETCH_DISTANCE: usize = 3;

/// What has been parsed of the message that is being checked, as its next check may want the same.
#[derive(Default)]
struct ParsedMessage {
    /// The last field, by its kind and offset, before any mask.
    field: Option<((PacketField, u16), Option<u64>)>,
    /// The room is kept from one message to the next.
    sip_lines: Option<sip::Lines>,
    has_sip_lines: bool,
}

impl ParsedMessage {
    #[inline(always)]
    fn forget(&mut self) {
        self.field = None;
        self.has_sip_lines = false;
    }

    #[inline(always)]
    fn read(&mut self, field: &MaskedField, packet: &Packet<'_>) -> Option<u64> {
        let wanted = (field.kind, field.offset);
        let value = match self.field {
            Some((known, value)) if known == wanted => value,
            _ => protocol::read(field.kind, field.offset, packet),
        };
        self.field = Some((wanted, value));
        Some(value? & field.mask)
    }

    #[inline(always)]
    fn sip_lines(&mut self, payload: &[u8], initials: sip::Initials) -> &sip::Lines {
        let lines = self.sip_lines.get_or_insert_with(sip::Lines::new);
        if !std::mem::replace(&mut self.has_sip_lines, true) {
            lines.find(payload, initials);
        }
        lines
    }
}

impl Table {
    /// For each of the messages `to_check`, lowers `best` to the first rule of its list of candidates that holds.
    #[inline(never)]
    pub(super) fn check_candidates(
        &self,
        packets: &[Packet<'_>],
        direction: Direction,
        to_check: IndexSet,
        lists: &[u32; BATCH],
        best: &mut [u32],
    ) {
        let mut ahead = to_check.iter();
        let mut prefetch_next = || ahead.next().inspect(|&at| packets[at].prefetch_payload(0..self.checks_reach));
        for _ in 0..PREFETCH_DISTANCE {
            prefetch_next();
        }
        let mut parsed = ParsedMessage::default();
        for at in to_check.iter() {
            prefetch_next();
            parsed.forget();
            let rules = self.candidates[lists[at] as usize..].iter().map(|&rule| u32::from(rule));
            let holds = |&rule: &u32| self.holds(&self.rules[rule as usize], &packets[at], direction, &mut parsed);
            best[at] = rules.take_while(|&rule| rule < best[at]).find(holds).unwrap_or(best[at]);
        }
    }

    #[inline(always)]
    fn holds(
        &self,
        rule: &CompiledRule,
        packet: &Packet<'_>,
        direction: Direction,
        parsed: &mut ParsedMessage,
    ) -> bool {
        let checks = &self.checks[rule.first_check as usize..][..rule.check_count.into()];
        let mut at = 0;
        while let Some(check @ FieldCheck { field, low, high }) = checks.get(at) {
            let is_in_range = |value: u64| value.wrapping_sub(*low) <= high - low;
            let passed = match field.kind {
                PacketField::Payload => field.read_payload(packet).is_some_and(is_in_range),
                kind if kind.is_searched() => self.search(check, packet.payload(), parsed),
                kind if kind.is_parsed() => parsed.read(field, packet).is_some_and(is_in_range),
                _ => field.read(packet, direction).is_some_and(is_in_range),
            };
            at += match (passed, field.negated_checks) {
                // A plain check failed, or the last check of a negated condition passed like those before it.
                (false, 0) | (true, 1) => return false,
                (true, _) => 1,
                // The negated condition holds, so the rest of its checks are skipped.
                (false, left) => left.into(),
            };
        }
        true
    }

    #[inline(always)]
    fn search(
        &self,
        &FieldCheck { field, low, high }: &FieldCheck,
        payload: &[u8],
        parsed: &mut ParsedMessage,
    ) -> bool {
        let pattern = |number: u64| &self.patterns[number as usize];
        match field.kind {
            PacketField::SipHeader => {
                let lines = parsed.sip_lines(payload, self.sip_initials);
                sip::has_header(payload, lines, pattern(high), field.offset as u8, pattern(low))
            }
            PacketField::RadiusText => radius::has_attribute(payload, field.offset, |value| pattern(low).is_in(value)),
            PacketField::RadiusNumber => radius::has_attribute(payload, field.offset, |value| {
                value.try_into().is_ok_and(|bytes| (low..=high).contains(&u32::from_be_bytes(bytes).into()))
            }),
            _ => pattern(low).is_in(&payload[..payload.len().min(field.offset.into())]),
        }
    }
}
