//! Finds rules that can never match, because an earlier one takes all their messages.

use super::layout::{FieldCheck, MaskedField, PacketField};
use super::required_bits::RequiredBits;
use super::{Condition, Key, Rule};
use foldhash::HashMap;

/// A rule, in the forms in which it is compared with others.
struct LoweredRule<'a> {
    conditions: Vec<LoweredCondition<'a>>,
    required: RequiredBits,
}

struct LoweredCondition<'a> {
    condition: &'a Condition,
    checks: Vec<FieldCheck>,
}

/// Each hidden rule, with the first rule that hides it.
/// It looks at pairs, so it misses a rule that several hide together.
pub fn hidden_rules(rules: &[Rule]) -> Vec<(usize, usize)> {
    let lowered: Vec<LoweredRule<'_>> = rules.iter().map(LoweredRule::new).collect();
    // A rule is indexed by its most telling exact check, so that only rules that have that value are compared with it.
    let mut indexed = HashMap::<MaskedField, HashMap<u64, Vec<usize>>>::default();
    let mut unindexed = Vec::new();
    let mut hidden = Vec::new();
    for (at, rule) in lowered.iter().enumerate() {
        let alike = indexed.iter().filter_map(|(&field, by_value)| by_value.get(&rule.value_of(field)?));
        let hides = |earlier: &usize| rule.implies_rule(&lowered[*earlier]);
        let hiders = alike.chain([&unindexed]).filter_map(|list| list.iter().copied().find(hides));
        if let Some(hider) = hiders.min() {
            hidden.push((at, hider));
            continue;
        }
        match rule.exact_checks().max_by_key(|check| check.field.mask.count_ones()) {
            Some(check) => indexed.entry(check.field).or_default().entry(check.low).or_default().push(at),
            None => unindexed.push(at),
        }
    }
    hidden
}

impl<'a> LoweredRule<'a> {
    fn new(rule: &'a Rule) -> Self {
        let lower = |condition: &'a Condition| LoweredCondition { condition, checks: condition.lower(&mut Vec::new()) };
        let conditions = rule.conditions.iter().map(lower).collect();
        let mut lowered = Self { conditions, required: RequiredBits::default() };
        let exact: Vec<FieldCheck> = lowered.exact_checks().copied().collect();
        for check in exact {
            lowered.required.add(check.field, check.low);
        }
        lowered
    }

    /// Those that are not negated.
    fn positive_conditions(&self) -> impl Iterator<Item = &LoweredCondition<'a>> {
        self.conditions.iter().filter(|own| !own.condition.not)
    }

    fn positive_checks(&self) -> impl Iterator<Item = &FieldCheck> {
        self.positive_conditions().flat_map(|own| &own.checks)
    }

    fn exact_checks(&self) -> impl Iterator<Item = &FieldCheck> {
        self.positive_checks().filter(|check| check.low == check.high && !check.field.kind.is_searched())
    }

    /// Whether every message that matches this rule matches the other.
    fn implies_rule(&self, other: &Self) -> bool {
        other.conditions.iter().all(|LoweredCondition { condition, checks }| match &condition.key {
            _ if condition.not => self.conditions.iter().any(|own| own.condition == *condition),
            Key::Contains { text, within, ignore_case } => self.implies_text(text, (*within).into(), *ignore_case),
            key if checks[0].field.kind.is_searched() => {
                self.positive_conditions().any(|own| own.condition.key == *key)
            }
            _ => checks.iter().all(|check| self.implies_check(check)),
        })
    }

    fn implies_text(&self, part: &[u8], within: usize, ignore_case: bool) -> bool {
        let has_part = |own_text: &[u8], own_ignores_case: bool| {
            let same = |window: &[u8]| {
                if ignore_case { window.eq_ignore_ascii_case(part) } else { !own_ignores_case && window == part }
            };
            own_text.windows(part.len()).any(same)
        };
        self.positive_conditions().any(|own| match &own.condition.key {
            Key::Contains { text, within: end, ignore_case } => {
                usize::from(*end) <= within && has_part(text, *ignore_case)
            }
            Key::Text { offset, text, ignore_case } => {
                usize::from(*offset) + text.len() <= within && has_part(text, *ignore_case)
            }
            _ => false,
        })
    }

    fn implies_check(&self, check: &FieldCheck) -> bool {
        let range = check.low..=check.high;
        let is_within = |own: &FieldCheck| {
            own.field.mask == check.field.mask && range.contains(&own.low) && range.contains(&own.high)
        };
        self.value_of(check.field).is_some_and(|value| range.contains(&value))
            || self.positive_checks().any(|own| covers(own.field, check.field) && is_within(own))
    }

    /// The one value that the field has in every message that meets the rule, if there is one.
    fn value_of(&self, field: MaskedField) -> Option<u64> {
        match field.kind {
            PacketField::Payload => self.required.payload_value(field),
            _ => self.exact_checks().find(|own| covers(own.field, field)).map(|own| own.low & field.mask),
        }
    }
}

/// Whether a message that has the field `own` has all of `other` in it.
fn covers(own: MaskedField, other: MaskedField) -> bool {
    own.kind == other.kind
        && own.offset == other.offset
        && own.min_payload_len >= other.min_payload_len
        && other.mask & !own.mask == 0
}
