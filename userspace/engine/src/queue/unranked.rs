//! The pace of traffic for a backend that goes through the kernel unranked. `police.h` in the XDP program does the same.
//!
//! It pays from the ranked messages' own token bucket, so both together keep to the pace. It gets the tokens that
//! they have left lying for a while, and a small share in any case.

use crate::limits::UNRANKED_PARTS;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UnrankedPace {
    /// A unit is a byte if `counts_bytes`, and otherwise a message.
    pub nanos_per_unit: f64,
    pub counts_bytes: bool,
    /// The last tokens, which stay for ranked messages, and how many more can be saved up.
    pub reserve: u64,
    pub burst: u64,
    /// Ranked messages wait, so they leave nothing.
    pub has_backlog: bool,
}

impl UnrankedPace {
    /// Pays for a message of `len` bytes, if it may pass. `share_paid_until` is the bucket of the guaranteed share.
    pub(crate) fn admit(&self, len: usize, paid_until: &AtomicU64, share_paid_until: &mut u64, now: u64) -> bool {
        let units = if self.counts_bytes { len } else { 1 };
        let cost = (units as f64 * self.nanos_per_unit) as u64;
        let earliest = now.saturating_sub(self.reserve + self.burst);
        let is_left_over = !self.has_backlog && paid_until.load(Relaxed) + self.reserve <= now;
        if !is_left_over {
            if *share_paid_until > now {
                return false;
            }
            *share_paid_until = earliest.max(*share_paid_until) + UNRANKED_PARTS * cost;
        }
        paid_until.fetch_max(earliest, Relaxed);
        paid_until.fetch_add(cost, Relaxed);
        true
    }
}
