//! Finds rules that can never match, because an earlier one takes all their messages.

use super::index::Known;
use super::test::{Field, Test, Word, top};
use super::{Condition, Key, Rule};
use foldhash::HashMap;

struct Lowered<'a> {
    conditions: Vec<(&'a Condition, Vec<Test>)>,
    known: Known,
}

/// Each hidden rule, with the first rule that hides it. It looks at pairs, so it misses a rule that several hide together.
pub fn hidden_rules(rules: &[Rule]) -> Vec<(usize, usize)> {
    let lowered: Vec<Lowered<'_>> = rules.iter().map(Lowered::new).collect();
    // A rule is filed under its most telling exact test, so that only rules that have that value are held against it.
    let mut filed = HashMap::<Word, HashMap<u64, Vec<usize>>>::default();
    let mut unfiled = Vec::new();
    let mut hidden = Vec::new();
    for (at, rule) in lowered.iter().enumerate() {
        let alike = filed.iter().filter_map(|(&word, by_value)| by_value.get(&rule.value_of(word)?));
        let hiders = alike
            .chain([&unfiled])
            .filter_map(|list| list.iter().find(|&&earlier| rule.implies_all(&lowered[earlier])));
        if let Some(&hider) = hiders.min() {
            hidden.push((at, hider));
            continue;
        }
        match rule.exact().max_by_key(|test| test.word.mask.count_ones()) {
            Some(test) => filed.entry(test.word).or_default().entry(test.low).or_default().push(at),
            None => unfiled.push(at),
        }
    }
    hidden
}

impl<'a> Lowered<'a> {
    fn new(rule: &'a Rule) -> Self {
        let conditions =
            rule.conditions.iter().map(|condition| (condition, condition.tests(&mut Vec::new()))).collect();
        let mut lowered = Self { conditions, known: Known::default() };
        let exact: Vec<Test> = lowered.exact().copied().collect();
        exact.into_iter().for_each(|test| lowered.known.add(test.word, test.low));
        lowered
    }

    fn required(&self) -> impl Iterator<Item = &Test> {
        self.conditions.iter().filter(|(condition, _)| !condition.not).flat_map(|(_, tests)| tests)
    }

    fn exact(&self) -> impl Iterator<Item = &Test> {
        self.required().filter(|test| test.low == test.high && test.word.field != Field::Contains)
    }

    fn implies_all(&self, other: &Self) -> bool {
        other.conditions.iter().all(|(condition, tests)| match &condition.key {
            _ if condition.not => self.conditions.iter().any(|(own, _)| own == condition),
            Key::Contains { text, within, ignore_case } => self.implies_text(text, (*within).into(), *ignore_case),
            _ => tests.iter().all(|test| self.implies(test)),
        })
    }

    fn implies_text(&self, part: &[u8], within: usize, ignore_case: bool) -> bool {
        let has_part = |text: &[u8], loose: bool| {
            let same =
                |window: &[u8]| if ignore_case { window.eq_ignore_ascii_case(part) } else { !loose && window == part };
            text.windows(part.len()).any(same)
        };
        self.conditions.iter().filter(|(own, _)| !own.not).any(|(own, _)| match &own.key {
            Key::Contains { text, within: end, ignore_case } => {
                usize::from(*end) <= within && has_part(text, *ignore_case)
            }
            Key::Text { offset, text, ignore_case } => {
                usize::from(*offset) + text.len() <= within && has_part(text, *ignore_case)
            }
            _ => false,
        })
    }

    fn implies(&self, test: &Test) -> bool {
        let range = test.low..=test.high;
        let within =
            |own: &Test| own.word.mask == test.word.mask && range.contains(&own.low) && range.contains(&own.high);
        self.value_of(test.word).is_some_and(|value| range.contains(&value))
            || self.required().any(|own| covers(own.word, test.word) && within(own))
    }

    /// The one value that the word has in every message that meets the rule, if there is one.
    fn value_of(&self, word: Word) -> Option<u64> {
        if word.field != Field::Payload {
            return self.exact().find(|own| covers(own.word, word)).map(|own| own.low & word.mask);
        }
        // Keys at other offsets may cover these bytes between them.
        let mut mask = 0;
        let mut value = 0;
        let offset = usize::from(word.offset);
        for (at, byte) in self.known.bytes.range(offset..offset + 8) {
            mask |= top(&[byte.0]) >> (8 * (at - offset));
            value |= top(&[byte.1]) >> (8 * (at - offset));
        }
        (word.mask & !mask == 0 && self.known.need >= word.need.into()).then_some(value & word.mask)
    }
}

/// Whether a message that has the word `own` has all of `other` in it.
fn covers(own: Word, other: Word) -> bool {
    (own.field, own.offset) == (other.field, other.offset) && own.need >= other.need && other.mask & !own.mask == 0
}
