//! Finds rules that can never match, because an earlier one takes all their messages.

use super::index::Known;
use super::test::{Field, Test, top};
use super::{Condition, Key, Rule};

struct Lowered<'a> {
    conditions: Vec<(&'a Condition, Vec<Test>)>,
    known: Known,
}

/// Each hidden rule, with the first rule that hides it. It looks at pairs, so it misses a rule that several hide together.
pub fn hidden_rules(rules: &[Rule]) -> Vec<(usize, usize)> {
    let lowered: Vec<Lowered<'_>> = rules.iter().map(Lowered::new).collect();
    let hider = |later: usize| lowered[..later].iter().position(|earlier| lowered[later].implies_all(earlier));
    (0..rules.len()).filter_map(|later| Some((later, hider(later)?))).collect()
}

impl<'a> Lowered<'a> {
    fn new(rule: &'a Rule) -> Self {
        let conditions =
            rule.conditions.iter().map(|condition| (condition, condition.tests(&mut Vec::new()))).collect();
        let mut lowered = Self { conditions, known: Known::default() };
        let exact: Vec<Test> = lowered.required().filter(|test| test.low == test.high).copied().collect();
        exact.into_iter().for_each(|test| lowered.known.add(test.word, test.low));
        lowered
    }

    fn required(&self) -> impl Iterator<Item = &Test> {
        self.conditions.iter().filter(|(condition, _)| !condition.not).flat_map(|(_, tests)| tests)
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
        let (word, range) = (test.word, test.low..=test.high);
        let alike =
            |own: &&Test| (own.word.field, own.word.offset) == (word.field, word.offset) && own.word.need >= word.need;
        for own in self.required().filter(alike) {
            if own.low == own.high && word.mask & !own.word.mask == 0 {
                return range.contains(&(own.low & word.mask));
            } else if own.word.mask == word.mask && range.contains(&own.low) && range.contains(&own.high) {
                return true;
            }
        }
        // Keys at other offsets may cover these bytes between them.
        let (mut mask, mut value, offset) = (0, 0, usize::from(word.offset));
        for (at, byte) in self.known.bytes.range(offset..offset + 8) {
            mask |= top(&[byte.0]) >> (8 * (at - offset));
            value |= top(&[byte.1]) >> (8 * (at - offset));
        }
        let covered = word.field == Field::Payload && word.mask & !mask == 0 && self.known.need >= word.need.into();
        covered && range.contains(&(value & word.mask))
    }
}
