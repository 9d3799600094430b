//! Finds the lines before a SIP message's body.

use crate::rules::layout::MAX_ELEMENTS;
use crate::set::IndexSet;
use wide::u8x32;

/// The bit in which ASCII's two cases differ.
pub(super) const LOWER_CASE: u8 = 0x20;
const BLOCK: usize = 64;
/// So many places are written for each block whether it has them or not, which spares a mispredicted branch.
const USUAL_LINES: usize = 4;

pub(in crate::rules) struct Lines {
    count: usize,
    /// Where each one's line feed is.
    ends: [u16; MAX_ELEMENTS + BLOCK],
    /// The first byte of each one's next line, in lower case.
    next_initials: [u8; MAX_ELEMENTS],
}

impl Lines {
    pub(in crate::rules) fn new() -> Self {
        Self { count: 0, ends: [0; _], next_initials: [0; _] }
    }

    /// None of the lines is empty, except perhaps the first.
    #[inline(always)]
    pub(super) fn ends(&self) -> &[u16] {
        &self.ends[..self.count]
    }

    #[inline]
    pub(in crate::rules) fn find(&mut self, payload: &[u8]) {
        self.count = find_ends(payload, &mut self.ends).min(MAX_ELEMENTS);
        for (initial, &end) in self.next_initials.iter_mut().zip(&self.ends[..self.count.saturating_sub(1)]) {
            *initial = payload[usize::from(end) + 1] | LOWER_CASE;
        }
    }

    /// Whether `is_wanted` holds for any line whose next one starts with one of these, in lower case.
    #[inline(always)]
    pub(super) fn any_next(&self, initials: [u8; 2], is_wanted: impl Fn(usize) -> bool) -> bool {
        let (chunks, _) = self.next_initials.as_chunks();
        for (start, &chunk) in (0..self.count).step_by(32).zip(chunks) {
            let is = |initial: u8| u8x32::from_array(chunk).simd_eq(u8x32::splat(initial));
            let places = IndexSet::from_bits((is(initials[0]) | is(initials[1])).to_bitmask().into());
            // Those beyond the last line are left from an earlier message.
            if places.iter().map(|at| start + at).take_while(|at| at + 1 < self.count).any(&is_wanted) {
                return true;
            }
        }
        false
    }
}

#[multiversion::multiversion(targets("x86_64+avx2+bmi1+popcnt"))]
fn find_ends(payload: &[u8], ends: &mut [u16; MAX_ELEMENTS + BLOCK]) -> usize {
    let mut count = 0;
    let mut earlier = 0;
    for start in (0..payload.len()).step_by(BLOCK) {
        let mut feeds = line_feeds(&payload[start..]);
        // Only a line feed that closely follows another can end the empty line.
        let close = feeds & (feeds << 1 | feeds << 2 | earlier >> 63 | earlier >> 62);
        earlier = feeds;
        let empty_line = if close == 0 { 0 } else { first_empty_line(payload, start, close) };
        feeds &= empty_line.wrapping_sub(1);

        let found = feeds.count_ones() as usize;
        let places = &mut ends[count..][..BLOCK];
        let mut write = |place: &mut u16| {
            *place = (start + feeds.trailing_zeros() as usize) as u16;
            feeds &= feeds.wrapping_sub(1);
        };
        places[..USUAL_LINES].iter_mut().for_each(&mut write);
        places[..found].iter_mut().skip(USUAL_LINES).for_each(write);
        count += found;
        if empty_line != 0 || count >= MAX_ELEMENTS {
            break;
        }
    }
    count
}

/// A bit for each line feed in the first [`BLOCK`] bytes.
#[inline(always)]
fn line_feeds(bytes: &[u8]) -> u64 {
    let mut padded;
    let block: &[u8; BLOCK] = match bytes.first_chunk() {
        Some(block) => block,
        None => {
            padded = [0; BLOCK];
            padded[..bytes.len()].copy_from_slice(bytes);
            &padded
        }
    };
    let (halves, _) = block.as_chunks();
    let bits = |half: [u8; 32]| u64::from(u8x32::from_array(half).simd_eq(u8x32::splat(b'\n')).to_bitmask());
    bits(halves[0]) | bits(halves[1]) << 32
}

/// The first of a block's line feeds that ends an empty line, or 0.
#[inline(always)]
fn first_empty_line(payload: &[u8], start: usize, mut feeds: u64) -> u64 {
    while feeds != 0 {
        if matches!(payload[..start + feeds.trailing_zeros() as usize], [.., b'\n'] | [.., b'\n', b'\r']) {
            return feeds.isolate_lowest_one();
        }
        feeds &= feeds - 1;
    }
    0
}
