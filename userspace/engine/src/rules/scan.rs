//! Looks for a text anywhere in a payload, in either case if need be, which `memchr` cannot.

use super::MAX_KEY;
use super::test::masked_text;
use zerocopy::{Immutable, IntoBytes};

const BLOCK: usize = 64;

/// A byte matches where it equals `text` under `mask`. Both are padded with zeros.
#[derive(Clone, Debug, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Needle {
    text: [u8; MAX_KEY],
    mask: [u8; MAX_KEY],
    /// Where the two rarest bytes are. Only a place that has both gets a closer look.
    probes: [u8; 2],
    spare: [u8; 30],
}

impl Needle {
    pub(super) fn new(text: &[u8], ignore_case: bool) -> Self {
        let mut needle = Self { text: [0; MAX_KEY], mask: [0; MAX_KEY], probes: [0; 2], spare: [0; 30] };
        let (masked, mask) = masked_text(text, ignore_case);
        needle.text[..text.len()].copy_from_slice(&masked);
        needle.mask[..text.len()].copy_from_slice(&mask);
        if let Some(pair) = memchr::arch::all::packedpair::Pair::new(&text.to_ascii_lowercase()) {
            needle.probes = [pair.index1(), pair.index2()];
        }
        needle
    }

    #[inline]
    pub(super) fn is_in(&self, len: usize, haystack: &[u8]) -> bool {
        haystack.len() >= len && scan(self, len, haystack)
    }

    fn starts_any(&self, len: usize, haystack: &[u8]) -> bool {
        let matches =
            |window: &[u8]| window.iter().zip(self.text).zip(self.mask).all(|((byte, text), mask)| byte & mask == text);
        haystack.windows(len).any(matches)
    }
}

/// Written so that the compiler tries a whole block of places at once.
#[multiversion::multiversion(targets("x86_64+avx2"))]
fn scan(needle: &Needle, len: usize, haystack: &[u8]) -> bool {
    let places = haystack.len() - len + 1;
    if places < BLOCK {
        return needle.starts_any(len, haystack);
    }
    let probe = |at: u8| (&haystack[at.into()..][..places], needle.text[usize::from(at)], needle.mask[usize::from(at)]);
    let (first, first_text, first_mask) = probe(needle.probes[0]);
    let (second, second_text, second_mask) = probe(needle.probes[1]);
    let mut start = 0;
    loop {
        let pairs = first[start..][..BLOCK].iter().zip(&second[start..][..BLOCK]);
        let least = pairs
            .fold(u8::MAX, |least, (a, b)| least.min((a & first_mask ^ first_text) | (b & second_mask ^ second_text)));
        if least == 0 && needle.starts_any(len, &haystack[start..][..BLOCK + len - 1]) {
            return true;
        }
        if start + BLOCK == places {
            return false;
        }
        // The last block overlaps the one before it.
        start = (start + BLOCK).min(places - BLOCK);
    }
}
