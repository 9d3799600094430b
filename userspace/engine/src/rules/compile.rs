//! Turns rules into the table.

use super::index::Filing;
use super::perfect::Perfect;
use super::table::{Entry, NO_RULE, Shape, Slot, Table};
use super::test::{Field, Test, Word};
use super::{MAX_RULES, Rule};
use foldhash::{HashMap, HashMapExt};

/// The most steps that XDP may need for one frame. Rules that would take it further are left to the workers.
const XDP_STEPS: usize = 1024;
const LOOKUP_STEPS: usize = 3;

/// The rules filed under one shape.
#[derive(Default)]
struct Drawer {
    words: Vec<Word>,
    first_rule: u16,
    keys: HashMap<u64, Candidates>,
    /// The most steps that any of its keys leads to.
    steps: usize,
}

#[derive(Default)]
struct Candidates {
    unsure: Vec<u16>,
    sure: Option<u16>,
    steps: usize,
}

fn steps(test: &Test) -> usize {
    match test.word.field {
        // XDP tries eight places at a step.
        Field::Contains => 1 + usize::from(test.word.offset).min(crate::MAX_MESSAGE) / 8,
        _ => 1,
    }
}

impl Table {
    /// Compiles rules that keep to the limits in [`rules`](crate::rules).
    pub fn new(rules: &[Rule], default_priority: usize) -> Self {
        assert!(rules.len() <= MAX_RULES);
        let mut table = Self { candidates: vec![NO_RULE], ..Self::default() };
        let mut drawers = Vec::<Drawer>::new();
        let mut by_words = HashMap::new();
        // A few rules can afford a slot for every value of a byte; thousands cannot.
        let most_blocks = (65_536 / rules.len().max(1)).clamp(17, 256) as u64;
        let mut xdp_steps = 0;
        for (number, rule) in (0..).zip(rules) {
            let lowered: Vec<_> = rule.conditions.iter().map(|condition| condition.tests(&mut table.needles)).collect();
            let keys = rule.conditions.iter().map(|condition| &condition.key);
            let filing = Filing::new(keys.zip(lowered.iter().map(Vec::as_slice)), most_blocks);
            // Searches go last, so that a cheaper test may spare them.
            let mut tests = lowered.concat();
            tests.sort_by_key(|test| test.word.field == Field::Contains);
            table.entries.push(Entry {
                first_test: table.tests.len() as u32,
                tests: tests.len() as u16,
                priority: rule.priority as u16,
            });

            let at = *by_words.entry(filing.words).or_insert_with_key(|words| {
                xdp_steps += LOOKUP_STEPS + words.len();
                drawers.push(Drawer { words: words.clone(), first_rule: number, ..Drawer::default() });
                drawers.len() - 1
            });
            xdp_steps += drawers[at].file(number, &filing.keys, 1 + tests.iter().map(steps).sum::<usize>());
            table.xdp_rules += usize::from(xdp_steps <= XDP_STEPS);
            table.tests.extend(tests);
        }
        table.entries.push(Entry { first_test: 0, tests: 0, priority: default_priority as u16 });
        drawers.into_iter().for_each(|drawer| table.add_shape(drawer));
        table
    }

    fn add_shape(&mut self, drawer: Drawer) {
        let keys: Vec<u64> = drawer.keys.keys().copied().collect();
        let hash = Perfect::new(&keys, &mut self.pilots, self.slots.len());
        self.slots.resize(self.slots.len() + hash.slots as usize, Slot::EMPTY);
        for (key, Candidates { unsure, sure, .. }) in drawer.keys {
            let list = if unsure.is_empty() { 0 } else { self.candidates.len() as u32 };
            self.candidates.extend(unsure.iter().chain(unsure.first().and(Some(&NO_RULE))));
            self.slots[hash.slot(key, &self.pilots)] = Slot { key, unsure: list, sure: sure.unwrap_or(NO_RULE).into() };
        }
        let first_word = self.words.len() as u32;
        let words = drawer.words.len() as u16;
        self.shapes.push(Shape { hash, first_word, words, first_rule: drawer.first_rule });
        self.words.extend(drawer.words);
    }
}

impl Drawer {
    /// Files a rule that takes `steps` to test, and says how much longer that makes the drawer's worst case.
    fn file(&mut self, rule: u16, keys: &[(u64, bool)], steps: usize) -> usize {
        let before = self.steps;
        for &(key, proves) in keys {
            match self.keys.entry(key).or_default() {
                Candidates { sure: Some(_), .. } => {}
                candidates if proves => candidates.sure = Some(rule),
                candidates => {
                    candidates.unsure.push(rule);
                    candidates.steps += steps;
                    self.steps = self.steps.max(candidates.steps);
                }
            }
        }
        self.steps - before
    }
}
