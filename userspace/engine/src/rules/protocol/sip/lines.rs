//! Finds the header lines of a SIP message that a table's rules may want, in one pass for all of them.

use crate::rules::layout::MAX_ELEMENTS;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x32};

/// The bit in which ASCII's two cases differ.
pub(super) const LOWER_CASE: u8 = 0x20;
const BLOCK: usize = 32;

/// The bits that the first bytes of all wanted headers have in common. Most other headers differ in one of them.
#[derive(Clone, Copy, Debug)]
pub(in crate::rules) struct Initials {
    mask: u8,
    value: u8,
}

impl Initials {
    pub(in crate::rules) fn of(initials: impl IntoIterator<Item = u8>) -> Self {
        let (all, any) = initials.into_iter().fold((0xff, 0), |(all, any), initial| (all & initial, any | initial));
        let mask = !(all ^ any) & !LOWER_CASE;
        Self { mask, value: all & mask }
    }
}

impl Default for Initials {
    fn default() -> Self {
        Self::of([])
    }
}

pub(in crate::rules) struct Lines {
    count: usize,
    starts: [u16; MAX_ELEMENTS],
}

impl Lines {
    pub(in crate::rules) fn new() -> Self {
        Self { count: 0, starts: [0; _] }
    }

    /// Where each starts.
    #[inline(always)]
    pub(super) fn starts(&self) -> impl Iterator<Item = usize> {
        self.starts[..self.count].iter().map(|&start| start.into())
    }

    #[inline]
    pub(in crate::rules) fn find(&mut self, payload: &[u8], initials: Initials) {
        self.count = dispatch!(Level::new(), simd => find_starts(simd, payload, initials, &mut self.starts));
    }
}

#[inline(always)]
fn find_starts<S: Simd>(simd: S, payload: &[u8], initials: Initials, starts: &mut [u16; MAX_ELEMENTS]) -> usize {
    let mut count = 0;
    let mut block = 0;
    let mut padded;
    while block < payload.len() {
        let window = match payload[block..].first_chunk() {
            Some(window) => window,
            None => {
                std::hint::cold_path();
                padded = [0xff; BLOCK + 1];
                padded[..payload.len() - block].copy_from_slice(&payload[block..]);
                &padded
            }
        };
        let mut line_feeds = line_feeds_of_note(simd, window, initials);
        while line_feeds != 0 {
            let start = block + line_feeds.trailing_zeros() as usize + 1;
            line_feeds &= line_feeds - 1;
            // The body follows the empty line.
            if count == MAX_ELEMENTS || matches!(payload[start..], [] | [b'\n', ..] | [b'\r', b'\n', ..]) {
                return count;
            }
            starts[count] = start as u16;
            count += 1;
        }
        block += BLOCK;
    }
    count
}

/// A bit for each line feed whose next line may be wanted, or empty.
#[inline(always)]
fn line_feeds_of_note<S: Simd>(simd: S, window: &[u8; BLOCK + 1], Initials { mask, value }: Initials) -> u64 {
    let here = u8x32::from_slice(simd, &window[..BLOCK]);
    let next = u8x32::from_slice(simd, &window[1..]);
    (here.simd_eq(b'\n') & ((next & mask).simd_eq(value) | next.simd_le(b'\r'))).to_bitmask()
}
