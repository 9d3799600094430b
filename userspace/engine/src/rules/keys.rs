//! Chooses a rule's look-up keys: the fields that select its subtable, and the values that a message must have there.

use super::Key;
use super::layout::{FieldCheck, HASH_MULTIPLIER, KEY_ROTATION, MaskedField, PacketField};
use super::required_bits::RequiredBits;
use super::search::IGNORE_CASE_MASK;
use super::words::left_aligned;

/// Any more of a rule's fields are left to its checks.
const MAX_KEY_FIELDS: usize = 16;

/// Folds one more field's value into a look-up key. A single value is its own key.
#[inline(always)]
pub(super) fn fold_key(key: u64, value: u64) -> u64 {
    key.wrapping_mul(HASH_MULTIPLIER).rotate_left(KEY_ROTATION) ^ value
}

/// The keys under which the table has a rule.
#[derive(Default)]
pub(super) struct RuleKeys {
    /// The fields that the keys are made of. Rules with the same fields share a subtable.
    pub fields: Vec<MaskedField>,
    pub keys: Vec<LookupKey>,
    /// The checks that a message with one of the keys may still fail.
    pub open_checks: Vec<FieldCheck>,
}

pub(super) struct LookupKey {
    pub value: u64,
    /// Every message with this key matches the rule, so its checks need not run.
    pub proves_match: bool,
}

impl RuleKeys {
    /// Keys a rule by all its exact checks and its narrowest range, which is cut into at most `max_blocks` blocks.
    /// It leaves out the fields for which `can_be_key` is false.
    pub(super) fn new<'a>(
        conditions: impl Iterator<Item = (&'a Key, &'a [FieldCheck])>,
        max_blocks: u64,
        can_be_key: impl Fn(PacketField) -> bool,
    ) -> Self {
        let mut required = RequiredBits::default();
        let mut ranges = Vec::new();
        let mut keyed = Vec::new();
        let mut keys = Self::default();
        for (key, checks) in conditions {
            for &check in checks {
                let mut field = check.field;
                if field.negated_checks > 0 || !can_be_key(field.kind) {
                    keys.open_checks.push(check);
                } else if check.low != check.high {
                    ranges.push(check);
                } else {
                    // Otherwise every pattern of letters and digits would have a subtable of its own.
                    if matches!(key, Key::Text { ignore_case: true, .. }) {
                        field.mask &= left_aligned(&[IGNORE_CASE_MASK; 8]);
                    }
                    let is_all_in_key = field == check.field && check.low & !field.mask == 0;
                    if is_all_in_key { &mut keyed } else { &mut keys.open_checks }.push(check);
                    required.add(field, check.low & field.mask);
                }
            }
        }
        ranges.sort_by_key(|range| std::cmp::Reverse((range.high - range.low) >> lowest_mask_bit(range)));
        let narrowest = ranges.pop();
        keys.open_checks.extend(ranges);
        match narrowest {
            None => keys.add_key(&required, true),
            Some(range) => keys.add_range(&required, &range, max_blocks),
        }
        let is_all_keyed = keys.open_checks.is_empty();
        if !keys.keys.iter().all(|key| key.proves_match) {
            keys.open_checks.extend(keyed.into_iter().chain(narrowest));
        }
        keys.keys.iter_mut().for_each(|key| key.proves_match &= is_all_keyed);
        keys
    }

    /// Adds a key for each aligned block of values that the range touches.
    fn add_range(&mut self, required: &RequiredBits, range: &FieldCheck, max_blocks: u64) {
        // Block sizes go up in steps of 16, so that ranges of like width share a subtable.
        let fits = |&shift: &u32| (range.high >> shift) - (range.low >> shift) < max_blocks;
        let shift = (lowest_mask_bit(range)..64).step_by(4).find(fits).unwrap_or(63);
        let bits_within_block = (1 << shift) - 1;
        let field = MaskedField { mask: range.field.mask & !bits_within_block, ..range.field };
        for block in range.low >> shift..=range.high >> shift {
            let first = block << shift;
            let last = first | (bits_within_block & range.field.mask);
            let can_occur = first & !field.mask == 0;
            if can_occur {
                let mut required = required.clone();
                required.add(field, first);
                let all_in_range = range.low <= first && last <= range.high;
                self.add_key(&required, all_in_range);
            }
        }
    }

    /// Its `proves_match` speaks only of the checks that it is made of.
    fn add_key(&mut self, required: &RequiredBits, all_in_range: bool) {
        let mut fields = required.packed_fields();
        fields.truncate(MAX_KEY_FIELDS);
        let value = fields.iter().fold(0, |key, required| fold_key(key, required.value));
        // Different values of several fields can fold into one key.
        let is_unambiguous = fields.len() < 2;
        self.keys.push(LookupKey { value, proves_match: all_in_range && !required.has_overlap && is_unambiguous });
        self.fields = fields.into_iter().map(|required| required.field).collect();
    }
}

fn lowest_mask_bit(check: &FieldCheck) -> u32 {
    check.field.mask.trailing_zeros().min(63)
}
