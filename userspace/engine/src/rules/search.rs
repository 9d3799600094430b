//! Looks for a text anywhere in a payload, in either case if need be, which `memchr` cannot.

use super::layout::{MAX_KEY, SearchPattern};

/// Clears the bit in which ASCII's two cases differ.
pub(super) const IGNORE_CASE_MASK: u8 = 0xdf;

/// How many positions are tried at once.
const BLOCK: usize = 64;

/// A text, with a mask under which it equals exactly the texts that it should match.
pub(super) struct CaseMaskedPattern {
    pub bytes: Vec<u8>,
    pub mask: Vec<u8>,
}

impl CaseMaskedPattern {
    pub(super) fn new(text: &[u8], ignore_case: bool) -> Self {
        let mask_of = |byte: &u8| if ignore_case && byte.is_ascii_alphabetic() { IGNORE_CASE_MASK } else { 0xff };
        Self { bytes: text.iter().map(|byte| byte & mask_of(byte)).collect(), mask: text.iter().map(mask_of).collect() }
    }
}

impl SearchPattern {
    pub(super) fn new(text: &[u8], ignore_case: bool) -> Self {
        let len = text.len() as u8;
        let mut pattern = Self { text: [0; MAX_KEY], mask: [0; MAX_KEY], probes: [0; 2], len, padding: [0; _] };
        let masked = CaseMaskedPattern::new(text, ignore_case);
        pattern.text[..text.len()].copy_from_slice(&masked.bytes);
        pattern.mask[..text.len()].copy_from_slice(&masked.mask);
        if let Some(pair) = memchr::arch::all::packedpair::Pair::new(&text.to_ascii_lowercase()) {
            pattern.probes = [pair.index1(), pair.index2()];
        }
        pattern
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len.into()
    }

    #[inline]
    pub(super) fn is_in(&self, haystack: &[u8]) -> bool {
        match (haystack.len() + 1).saturating_sub(self.len()) {
            0 => false,
            _ if self.len == 0 => true,
            1..BLOCK => self.search_every_position(haystack),
            _ => search_by_blocks(self, haystack),
        }
    }

    #[inline(always)]
    pub(super) fn is_prefix_of(&self, bytes: &[u8]) -> bool {
        let Some(start) = bytes.get(..self.len()) else { return false };
        start.iter().zip(&self.text).zip(&self.mask).all(|((byte, &text), mask)| byte & mask == text)
    }

    #[inline(always)]
    fn search_every_position(&self, haystack: &[u8]) -> bool {
        let probe = usize::from(self.probes[0]);
        let probed = &haystack[probe..][..=haystack.len() - self.len()];
        let [upper, lower] = [self.text[probe], self.text[probe] | !self.mask[probe]];
        memchr::memchr2_iter(upper, lower, probed).any(|at| self.is_prefix_of(&haystack[at..]))
    }
}

/// One byte of a pattern, and the byte of the haystack that it meets at each position.
struct ProbeByte<'a> {
    haystack: &'a [u8],
    text: u8,
    mask: u8,
}

/// Written so that the compiler tries a whole block of positions at once. There is at least one block.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn search_by_blocks(pattern: &SearchPattern, haystack: &[u8]) -> bool {
    let len = pattern.len();
    let positions = haystack.len() - len + 1;
    let probe = |at: u8| ProbeByte {
        haystack: &haystack[at.into()..][..positions],
        text: pattern.text[usize::from(at)],
        mask: pattern.mask[usize::from(at)],
    };
    let first = probe(pattern.probes[0]);
    let second = probe(pattern.probes[1]);
    let mut start = 0;
    loop {
        let pairs = first.haystack[start..][..BLOCK].iter().zip(&second.haystack[start..][..BLOCK]);
        // Zero if both probes match at some position.
        let least = pairs
            .fold(u8::MAX, |least, (a, b)| least.min((a & first.mask ^ first.text) | (b & second.mask ^ second.text)));
        if least == 0 && pattern.search_every_position(&haystack[start..][..BLOCK + len - 1]) {
            return true;
        }
        if start + BLOCK == positions {
            return false;
        }
        // The last block overlaps the one before it.
        start = (start + BLOCK).min(positions - BLOCK);
    }
}
