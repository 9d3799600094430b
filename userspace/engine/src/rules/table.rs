//! The compiled table, and the look-up of messages in it. `classify.h` in the XDP program does the same.
//!
//! It is a tuple space search: rules whose keys have the same shape share a subtable, and so one hash look-up. The
//! slot names the first rule that the key proves, and any earlier candidates that still need their checks run.

use super::Action;
use super::keys::fold_key;
use super::layout::{
    CompiledRule, FieldCheck, HashSlot, MaskedField, NO_CANDIDATES, NO_RULE, PRIORITY_DROP, PacketField, PerfectHash,
    SearchPattern, Subtable,
};
use super::protocol::{self, radius, sip};
use crate::direction::Direction;
use crate::limits::{BATCH, MAX_PRIORITIES};
use crate::packet::Packet;
use crate::set::IndexSet;
use std::hint::select_unpredictable;

const CACHE_LINE: usize = 64;
const _: () = assert!(PRIORITY_DROP as usize >= MAX_PRIORITIES);

/// A parsed field of each message in a batch, which the next subtable may want under another mask.
struct ParsedValues {
    kind: PacketField,
    offset: u16,
    values: [Option<u64>; BATCH],
}

impl ParsedValues {
    #[inline(never)]
    fn read(&MaskedField { kind, offset, .. }: &MaskedField, packets: &[Packet<'_>]) -> Self {
        let mut values = [None; BATCH];
        protocol::read_all(kind, offset, packets, &mut values);
        Self { kind, offset, values }
    }
}

impl HashSlot {
    pub(super) const EMPTY: Self = Self { key: 0, candidate_list: NO_CANDIDATES, matched_rule: NO_RULE as u32 };
}

/// Rules, compiled into flat arrays that refer to each other by index.
#[derive(Debug, Default)]
pub struct Table {
    pub(super) subtables: Vec<Subtable>,
    pub(super) key_fields: Vec<MaskedField>,
    pub(super) displacements: Vec<u16>,
    pub(super) slots: Vec<HashSlot>,
    /// Rising lists of rules, each ended by `NO_RULE`.
    pub(super) candidates: Vec<u16>,
    /// One for each rule, and a last one for no rule.
    pub(super) rules: Vec<CompiledRule>,
    pub(super) checks: Vec<FieldCheck>,
    pub(super) patterns: Vec<SearchPattern>,
    pub(super) xdp_rules: usize,
    pub(super) reach: usize,
}

impl Table {
    #[inline]
    pub fn rules(&self) -> usize {
        self.rules.len() - 1
    }

    /// XDP knows only this many of the first rules. It never sheds a frame that none of them matches, unless they
    /// are all there are.
    pub fn xdp_rules(&self) -> usize {
        self.xdp_rules
    }

    /// No rule looks further into a payload than so many bytes.
    pub fn reach(&self) -> usize {
        self.reach
    }

    /// The first rule that holds, or the number of rules if none does.
    pub fn first_match(&self, packet: &Packet<'_>, direction: Direction) -> usize {
        let mut rule = [0];
        self.first_matches(std::slice::from_ref(packet), direction, &mut rule);
        rule[0] as usize
    }

    /// The same for a batch, a subtable at a time.
    #[inline(never)]
    pub(crate) fn first_matches(&self, packets: &[Packet<'_>], direction: Direction, best: &mut [u32]) {
        best.fill(self.rules() as u32);
        let mut lists = [NO_CANDIDATES; BATCH];
        let mut parsed: Option<ParsedValues> = None;
        for (at, subtable) in self.subtables.iter().enumerate() {
            if at > 0 && best.iter().fold(0, |worst, &best| best.max(worst)) <= subtable.first_rule.into() {
                break;
            }
            let fields = &self.key_fields[subtable.first_key_field as usize..][..subtable.key_field_count.into()];
            // The loop is compiled once for each of the usual shapes, which leaves it nothing to decide.
            let any_candidates = match *fields {
                [field] if field.kind == PacketField::Payload => {
                    self.look_up(subtable, packets, best, &mut lists, move |_, packet| field.read_payload(packet))
                }
                [first, second] if first.kind == PacketField::Payload && second.kind == PacketField::Payload => self
                    .look_up(subtable, packets, best, &mut lists, move |_, packet| {
                        Some(fold_key(first.read_payload(packet)?, second.read_payload(packet)?))
                    }),
                [field] if field.kind.is_parsed() => {
                    if parsed.as_ref().is_some_and(|it| (it.kind, it.offset) != (field.kind, field.offset)) {
                        parsed = None;
                    }
                    let values = &parsed.get_or_insert_with(|| ParsedValues::read(&field, packets)).values;
                    self.look_up(subtable, packets, best, &mut lists, |at, _| Some(values[at]? & field.mask))
                }
                [field] => {
                    self.look_up(subtable, packets, best, &mut lists, move |_, packet| field.read(packet, direction))
                }
                ref fields => self.look_up(subtable, packets, best, &mut lists, |_, packet| {
                    fields.iter().try_fold(0, |key, field| Some(fold_key(key, field.read(packet, direction)?)))
                }),
            };
            if any_candidates {
                let to_check = IndexSet::from_flags(lists[..packets.len()].iter().map(|&list| list != NO_CANDIDATES));
                if !self.patterns.is_empty() {
                    touch_payloads(packets, to_check);
                }
                for at in to_check.iter() {
                    best[at] = self.first_candidate(lists[at] as usize, best[at], &packets[at], direction);
                }
            }
        }
    }

    /// Looks each packet's key up in a subtable. Says whether any has candidates, whose list is then in `lists`.
    #[inline(never)]
    fn look_up(
        &self,
        &Subtable { hash, .. }: &Subtable,
        packets: &[Packet<'_>],
        best: &mut [u32],
        lists: &mut [u32; BATCH],
        key: impl Fn(usize, &Packet<'_>) -> Option<u64>,
    ) -> bool {
        let displacements = hash.own_displacements(&self.displacements);
        let slots = hash.own_slots(&self.slots);
        let mut any = 0;
        for (at, ((packet, best), list)) in packets.iter().zip(best).zip(lists).enumerate() {
            let slot = key(at, packet).map_or(&HashSlot::EMPTY, |key| {
                let slot = &slots[PerfectHash::find(hash.seed, key, displacements, slots.len())];
                select_unpredictable(slot.key == key, slot, &HashSlot::EMPTY)
            });
            *best = slot.matched_rule.min(*best);
            *list = slot.candidate_list;
            any |= slot.candidate_list;
        }
        any != 0
    }

    /// What comes of [`first_match`](Self::first_match). A reply that no rule matches is work already paid for, so it
    /// goes first.
    #[inline(always)]
    pub fn action(&self, rule: usize, direction: Direction) -> Action {
        match self.rules[rule].priority {
            _ if direction == Direction::Transmit && rule == self.rules() => Action::Rank(0),
            PRIORITY_DROP => Action::Drop,
            priority => Action::Rank(priority.into()),
        }
    }

    /// The first rule of a list that comes before `best` and holds, or else `best`.
    #[inline(always)]
    fn first_candidate(&self, list: usize, best: u32, packet: &Packet<'_>, direction: Direction) -> u32 {
        let mut candidates =
            self.candidates[list..].iter().map(|&rule| u32::from(rule)).take_while(|&rule| rule < best);
        candidates.find(|&rule| self.holds(&self.rules[rule as usize], packet, direction)).unwrap_or(best)
    }

    #[inline(always)]
    fn holds(&self, rule: &CompiledRule, packet: &Packet<'_>, direction: Direction) -> bool {
        let checks = &self.checks[rule.first_check as usize..][..rule.check_count.into()];
        let mut at = 0;
        while let Some(check @ FieldCheck { field, low, high }) = checks.get(at) {
            let passed = if field.kind.is_searched() {
                self.search(check, packet.payload())
            } else {
                field.read(packet, direction).is_some_and(|value| value.wrapping_sub(*low) <= high - low)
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
    fn search(&self, &FieldCheck { field, low, high }: &FieldCheck, payload: &[u8]) -> bool {
        let pattern = |number: u64| &self.patterns[number as usize];
        match field.kind {
            PacketField::SipHeader => sip::has_header(payload, pattern(high), field.offset as u8, pattern(low)),
            PacketField::RadiusText => radius::has_attribute(payload, field.offset, |value| pattern(low).is_in(value)),
            PacketField::RadiusNumber => radius::has_attribute(payload, field.offset, |value| {
                value.try_into().is_ok_and(|bytes| (low..=high).contains(&u32::from_be_bytes(bytes).into()))
            }),
            _ => pattern(low).is_in(&payload[..payload.len().min(field.offset.into())]),
        }
    }
}

/// Reads a byte of every cache line, so that the misses overlap. In the searches that follow they would not.
#[inline(always)]
fn touch_payloads(packets: &[Packet<'_>], which: IndexSet) {
    let touch = |at: usize| packets[at].payload().iter().step_by(CACHE_LINE).fold(0, |any, byte| any | byte);
    std::hint::black_box(which.iter().map(touch).fold(0, |any, byte| any | byte));
}
