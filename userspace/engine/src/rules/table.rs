//! The table, and the walk through it. `classify.h` in the XDP program walks the same bytes the same way.
//!
//! Rules whose keys have the same shape share one hash look-up. Its slot names the first rule that the key proves,
//! and any earlier ones that still need their tests run.

use super::index::fold;
use super::perfect::Perfect;
use super::scan::Needle;
use super::test::{Field, Test, Word};
use crate::BATCH;
use crate::class::{Direction, members, set_of};
use crate::packet::Packet;
use std::hint::select_unpredictable;
use zerocopy::{Immutable, IntoBytes};

pub(super) const NO_RULE: u16 = u16::MAX;

/// The table goes to XDP as an array of these. No item lies across two of them, except a needle, which fills five.
pub type Cell = [u8; 32];

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Shape {
    pub hash: Perfect,
    pub first_word: u32,
    pub words: u16,
    /// Shapes are in the order of this, so the walk can stop at the first that cannot do better.
    pub first_rule: u16,
}

#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Slot {
    pub key: u64,
    /// Where its list of candidates starts. The list at 0 is empty.
    pub unsure: u32,
    pub sure: u32,
}

impl Slot {
    pub(super) const EMPTY: Self = Self { key: 0, unsure: 0, sure: NO_RULE as u32 };
}

/// One for each rule, and a last one for no rule.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Entry {
    pub first_test: u32,
    pub tests: u16,
    pub priority: u16,
}

#[derive(Debug, Default)]
pub struct Table {
    pub(super) shapes: Vec<Shape>,
    pub(super) words: Vec<Word>,
    pub(super) pilots: Vec<u16>,
    pub(super) slots: Vec<Slot>,
    /// Rising lists of rules, each ended by `NO_RULE`.
    pub(super) candidates: Vec<u16>,
    pub(super) entries: Vec<Entry>,
    pub(super) tests: Vec<Test>,
    pub(super) needles: Vec<Needle>,
    pub(super) xdp_rules: usize,
}

impl Table {
    #[inline]
    pub fn rules(&self) -> usize {
        self.entries.len() - 1
    }

    /// XDP knows only this many of the first rules. It never sheds a frame that none of them matches, unless they
    /// are all there are.
    pub fn xdp_rules(&self) -> usize {
        self.xdp_rules
    }

    /// The first rule that holds, or the number of rules if none does.
    pub fn first_match(&self, packet: &Packet<'_>, direction: Direction) -> usize {
        let mut rule = [0];
        self.first_matches(std::slice::from_ref(packet), direction, &mut rule);
        rule[0] as usize
    }

    /// The same for a batch, a shape at a time.
    #[inline(never)]
    pub(crate) fn first_matches(&self, packets: &[Packet<'_>], direction: Direction, best: &mut [u32]) {
        best.fill(self.rules() as u32);
        let mut lists = [0; BATCH];
        for (at, shape) in self.shapes.iter().enumerate() {
            if at > 0 && best.iter().fold(0, |worst, &best| best.max(worst)) <= shape.first_rule.into() {
                break;
            }
            // The loop is compiled once for each of the usual shapes, which leaves it nothing to decide.
            let unsure = match self.words[shape.first_word as usize..][..shape.words.into()] {
                [word] if word.field == Field::Payload => {
                    self.look_up(shape, packets, best, &mut lists, move |packet| word.payload(packet))
                }
                [first, second] if first.field == Field::Payload && second.field == Field::Payload => {
                    let key = move |packet: &Packet<'_>| Some(fold(first.payload(packet)?, second.payload(packet)?));
                    self.look_up(shape, packets, best, &mut lists, key)
                }
                [word] => self.look_up(shape, packets, best, &mut lists, move |packet| word.read(packet, direction)),
                ref words => self.look_up(shape, packets, best, &mut lists, |packet| {
                    words.iter().try_fold(0, |key, word| Some(fold(key, word.read(packet, direction)?)))
                }),
            };
            if unsure {
                let unsure = set_of(lists[..packets.len()].iter().map(|&list| list != 0));
                if !self.needles.is_empty() {
                    // Reading a byte of every cache line first lets the misses overlap, which the searches would not.
                    let lines = members(unsure)
                        .map(|at| packets[at].payload().iter().step_by(64).fold(0, |any, byte| any | byte));
                    std::hint::black_box(lines.fold(0, |any, byte| any | byte));
                }
                for at in members(unsure) {
                    best[at] = self.first_candidate(lists[at] as usize, best[at], &packets[at], direction);
                }
            }
        }
    }

    /// Looks each packet's key up in a shape. Says whether any has candidates, whose list is then in `lists`.
    #[inline(never)]
    fn look_up(
        &self,
        &Shape { hash, .. }: &Shape,
        packets: &[Packet<'_>],
        best: &mut [u32],
        lists: &mut [u32; BATCH],
        key: impl Fn(&Packet<'_>) -> Option<u64>,
    ) -> bool {
        let (pilots, slots) = hash.parts(&self.pilots, &self.slots);
        let mut any = 0;
        for ((packet, best), list) in packets.iter().zip(best).zip(lists) {
            let slot = key(packet).map_or(&Slot::EMPTY, |key| {
                let slot = &slots[Perfect::find(hash.seed(), key, pilots, slots.len())];
                select_unpredictable(slot.key == key, slot, &Slot::EMPTY)
            });
            *best = slot.sure.min(*best);
            *list = slot.unsure;
            any |= slot.unsure;
        }
        any != 0
    }

    /// The priority that comes of [`first_match`](Self::first_match). A reply that no rule matches is work already
    /// paid for, so it goes first.
    #[inline(always)]
    pub fn priority(&self, rule: usize, direction: Direction) -> usize {
        if direction == Direction::Transmit && rule == self.rules() { 0 } else { self.entries[rule].priority.into() }
    }

    #[inline(always)]
    fn first_candidate(&self, list: usize, best: u32, packet: &Packet<'_>, direction: Direction) -> u32 {
        let mut candidates =
            self.candidates[list..].iter().map(|&rule| u32::from(rule)).take_while(|&rule| rule < best);
        candidates.find(|&rule| self.holds(&self.entries[rule as usize], packet, direction)).unwrap_or(best)
    }

    #[inline(always)]
    fn holds(&self, entry: &Entry, packet: &Packet<'_>, direction: Direction) -> bool {
        let tests = &self.tests[entry.first_test as usize..][..entry.tests.into()];
        let mut at = 0;
        while let Some(Test { word, low, high }) = tests.get(at) {
            let passed = if word.field == Field::Contains {
                let within = packet.payload_len().min(word.offset.into());
                self.needles[*low as usize].is_in(word.need.into(), &packet.payload()[..within])
            } else {
                word.read(packet, direction).is_some_and(|value| value.wrapping_sub(*low) <= high - low)
            };
            at += match (passed, word.negated) {
                (false, 0) | (true, 1) => return false,
                (true, _) => 1,
                (false, left) => left.into(),
            };
        }
        true
    }

    /// The table as XDP gets it, and the cell at which its counters start: for each of `workers`, a row with a
    /// `u64` of hits for each entry.
    ///
    /// Cell 0 says where each part after the shapes starts, cell 1 how many rules and shapes there are.
    pub fn cells(&self, workers: usize) -> (Vec<Cell>, usize) {
        let hits = vec![0u64; workers * self.entries.len()];
        let parts = [
            self.shapes.as_bytes(),
            self.words.as_bytes(),
            self.pilots.as_bytes(),
            self.slots.as_bytes(),
            self.candidates.as_bytes(),
            self.entries.as_bytes(),
            self.tests.as_bytes(),
            self.needles.as_bytes(),
            hits.as_bytes(),
        ];
        let mut cells = vec![Cell::default(); 2];
        let [_, starts @ ..] = parts.map(|part| {
            let start = cells.len();
            cells.resize(start + part.len().div_ceil(size_of::<Cell>()), Cell::default());
            cells[start..].as_flattened_mut()[..part.len()].copy_from_slice(part);
            start as u32
        });
        cells[0] = zerocopy::transmute!(starts);
        cells[1] = zerocopy::transmute!(
            [self.rules(), self.xdp_rules, self.shapes.len(), 0, 0, 0, 0, 0].map(|count| count as u32)
        );
        (cells, starts[7] as usize)
    }
}
