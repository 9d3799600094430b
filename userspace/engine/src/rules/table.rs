//! The compiled table, and the look-up of messages in it. `classify.h` in the XDP program does the same.
//!
//! It is a tuple space search: rules whose keys have the same shape share a subtable, and so one hash look-up. The
//! slot names the first rule that the key proves, and any earlier candidates that still need their checks run.

mod checks;

use super::Action;
use super::keys::fold_key;
use super::layout::{
    CompiledRule, FieldCheck, HashSlot, MaskedField, NO_CANDIDATES, NO_RULE, PRIORITY_DROP, PacketField, PerfectHash,
    SearchPattern, Subtable,
};
use super::protocol;
use crate::direction::Direction;
use crate::limits::{BATCH, MAX_PRIORITIES};
use crate::packet::Packet;
use crate::set::IndexSet;
use std::hint::select_unpredictable;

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
        packets.iter().for_each(|packet| packet.prefetch_payload(protocol::usual_part(kind)));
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
    /// Those of the headers that its rules name.
    pub(super) sip_initials: protocol::sip::Initials,
    pub(super) xdp_rules: usize,
    pub(super) reach: usize,
    /// The same for the checks alone, without the keys.
    pub(super) checks_reach: usize,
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
                self.check_candidates(packets, direction, to_check, &lists, best);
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
}
