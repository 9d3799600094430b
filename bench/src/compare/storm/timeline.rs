//! When a run's storm begins, counts as settled, and ends.

use std::ops::Range;
use std::time::{Duration, Instant};

/// Normal traffic alone, before the storm.
const CALM: Duration = Duration::from_secs(1);
const SETTLING: Duration = Duration::from_secs(3);

/// One value for each of the two periods that figures are reported for.
pub struct Periods<T> {
    pub whole: T,
    pub settled: T,
}

impl<T> Periods<T> {
    pub fn from_fn(value: impl Fn(Period) -> T) -> Self {
        Self { whole: value(Period::Whole), settled: value(Period::Settled) }
    }
}

#[derive(Clone, Copy)]
pub enum Period {
    Whole,
    Settled,
}

impl<T> std::ops::Index<Period> for Periods<T> {
    type Output = T;

    fn index(&self, period: Period) -> &T {
        match period {
            Period::Whole => &self.whole,
            Period::Settled => &self.settled,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Timeline {
    pub start: Instant,
    pub storm: Instant,
    pub settled: Instant,
    pub end: Instant,
    /// An answer that takes longer does not count.
    pub timeout: Duration,
}

impl Timeline {
    /// A very short storm shortens the calm and the timeout with it.
    pub fn starting_now(duration: Duration, timeout: Duration) -> Self {
        let start = Instant::now();
        let storm = start + CALM.min(duration);
        let settled = storm + SETTLING.min(duration / 2);
        Self { start, storm, settled, end: storm + duration, timeout: timeout.min(duration) }
    }

    pub fn span(&self, period: Period) -> Range<Instant> {
        match period {
            Period::Whole => self.storm..self.end,
            Period::Settled => self.settled..self.end,
        }
    }
}
