//! A syslog message's severity (RFC 5424, 6.2.1).

use crate::rules::layout::MAX_BLANKS;
use std::hint::select_unpredictable;

/// What a relay gives a message without a valid PRI (RFC 3164, 4.3.3).
const NOTICE: u64 = 5;
const MAX_PRI: u64 = 191;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// The brackets and three digits.
const LONGEST_PRI: usize = 5;

/// No byte beyond so many matters.
pub(in crate::rules) const REACH: usize = BYTE_ORDER_MARK.len() + MAX_BLANKS + LONGEST_PRI;

#[inline(always)]
pub(super) fn severity(payload: &[u8]) -> u64 {
    match payload.first_chunk::<LONGEST_PRI>() {
        Some(start @ [b'<', ..]) => severity_of(start),
        _ => severity_behind_blanks(payload),
    }
}

#[inline(never)]
fn severity_behind_blanks(payload: &[u8]) -> u64 {
    let text = payload.strip_prefix(BYTE_ORDER_MARK).unwrap_or(payload);
    let blanks = text.iter().take(MAX_BLANKS).take_while(|&&byte| byte == b' ').count();
    let start = std::array::from_fn(|at| text.get(blanks + at).copied().unwrap_or(0));
    if start[0] == b'<' { severity_of(&start) } else { NOTICE }
}

/// It has no branch, as the number of digits differs from one message to the next.
#[inline(always)]
fn severity_of(start: &[u8; LONGEST_PRI]) -> u64 {
    let digit = |at: usize| u64::from(start[at].wrapping_sub(b'0'));
    let has_two = digit(2) <= 9;
    let has_three = has_two & (digit(3) <= 9);
    let pri = select_unpredictable(has_two, digit(1) * 10 + digit(2), digit(1));
    let pri = select_unpredictable(has_three, pri * 10 + digit(3), pri);
    let closing = start[2 + usize::from(has_two) + usize::from(has_three)];
    let is_valid = (digit(1) <= 9) & (closing == b'>') & (pri <= MAX_PRI);
    select_unpredictable(is_valid, pri % 8, NOTICE)
}
