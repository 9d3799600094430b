//! Where to file a rule: the shape that its keys have, and the values that a message must have in that shape.

use super::Key;
use super::perfect::SCRAMBLE;
use super::test::{CASELESS, Field, Test, Word, top};
use std::collections::BTreeMap;

/// Any more of a rule's keys are left to its tests.
pub(super) const MAX_WORDS: usize = 16;

/// Folds a shape's words into one key. A single word is its own key.
#[inline(always)]
pub(super) fn fold(key: u64, word: u64) -> u64 {
    key.wrapping_mul(SCRAMBLE).rotate_left(29) ^ word
}

/// A rule's place in the table.
pub(super) struct Filing {
    pub words: Vec<Word>,
    /// Each key, and whether having it proves that the rule holds.
    pub keys: Vec<(u64, bool)>,
}

/// What a message must have: some bits of payload bytes, and of other fields.
#[derive(Clone, Default)]
pub(super) struct Known {
    /// By offset: mask and value.
    pub bytes: BTreeMap<usize, (u8, u8)>,
    pub need: usize,
    others: BTreeMap<(Field, u16), (Word, u64)>,
    /// Two conditions spoke of the same bits, and may disagree.
    overlap: bool,
}

impl Known {
    pub(super) fn add(&mut self, word: Word, value: u64) {
        if word.field != Field::Payload {
            self.overlap |= self.others.insert((word.field, word.offset), (word, value)).is_some();
            return;
        }
        self.need = self.need.max(word.need.into());
        let bytes = word.mask.to_be_bytes().into_iter().zip(value.to_be_bytes());
        for (at, (mask, value)) in (usize::from(word.offset)..).zip(bytes).filter(|(_, (mask, _))| *mask != 0) {
            let known = self.bytes.entry(at).or_default();
            self.overlap |= known.0 & mask != 0;
            *known = (known.0 | mask, known.1 | value);
        }
    }

    /// Packs neighbouring bytes into words, so that several small conditions cost one read.
    fn words(&self) -> Vec<(Word, u64)> {
        let mut words: Vec<(Word, u64)> = Vec::new();
        for (&at, &(mask, value)) in &self.bytes {
            if words.last().is_none_or(|(word, _)| at >= usize::from(word.offset) + 8) {
                words.push((Word::new(Field::Payload, at, self.need, 0), 0));
            }
            let last = words.len() - 1;
            let shift = 8 * (at - usize::from(words[last].0.offset));
            words[last].0.mask |= top(&[mask]) >> shift;
            words[last].1 |= top(&[value]) >> shift;
        }
        if words.is_empty() && self.need > 0 {
            words.push((Word::new(Field::Payload, 0, self.need, 0), 0));
        }
        words.extend(self.others.values());
        words
    }
}

impl Filing {
    /// Files a rule under all its exact keys and its narrowest range, which is cut into at most `most_blocks` blocks.
    pub(super) fn new<'a>(conditions: impl Iterator<Item = (&'a Key, &'a [Test])>, most_blocks: u64) -> Self {
        let mut known = Known::default();
        let mut ranges = Vec::new();
        let mut proves = true;
        for (key, tests) in conditions {
            for test in tests {
                let mut word = test.word;
                if word.negated > 0 || word.field == Field::Contains {
                    proves = false;
                } else if test.low != test.high {
                    ranges.push(test);
                } else {
                    // Otherwise every pattern of letters and digits would be a shape of its own.
                    if matches!(key, Key::Text { ignore_case: true, .. }) {
                        word.mask &= top(&[CASELESS; 8]);
                    }
                    proves &= word == test.word && test.low & !word.mask == 0;
                    known.add(word, test.low & word.mask);
                }
            }
        }
        let mut filing = Self { words: Vec::new(), keys: Vec::new() };
        let lowest = |test: &Test| test.word.mask.trailing_zeros().min(63);
        let Some(range) = ranges.iter().min_by_key(|test| (test.high - test.low) >> lowest(test)) else {
            filing.file(&known, proves);
            return filing;
        };
        // Block sizes go up in steps of 16, so that ranges of like width share a shape.
        let fits = |&shift: &u32| (range.high >> shift) - (range.low >> shift) < most_blocks;
        let shift = (lowest(range)..64).step_by(4).find(fits).unwrap_or(63);
        let mut word = range.word;
        let inside = (1 << shift) - 1;
        word.mask &= !inside;
        for first in (range.low >> shift..=range.high >> shift).map(|block| block << shift) {
            if first & !word.mask == 0 {
                let mut known = known.clone();
                known.add(word, first);
                let whole = range.low <= first && first | (inside & range.word.mask) <= range.high;
                filing.file(&known, proves && whole && ranges.len() == 1);
            }
        }
        filing
    }

    fn file(&mut self, known: &Known, proves: bool) {
        let mut words = known.words();
        words.truncate(MAX_WORDS);
        self.keys.push((
            words.iter().fold(0, |key, &(_, value)| fold(key, value)),
            proves && !known.overlap && words.len() < 2,
        ));
        self.words = words.into_iter().map(|(word, _)| word).collect();
    }
}
