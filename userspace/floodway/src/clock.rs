//! Time that never steps, counted from 1970, so that the age of a swept message holds across a restart.

use nix::time::{ClockId, clock_gettime};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Clock {
    /// What to add to `CLOCK_MONOTONIC`.
    offset: u64,
}

#[inline]
fn read(clock: ClockId) -> u64 {
    Duration::from(clock_gettime(clock).expect("Linux has this clock")).as_nanos() as u64
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self { offset: read(ClockId::CLOCK_REALTIME).wrapping_sub(read(ClockId::CLOCK_MONOTONIC)) }
    }

    /// In nanoseconds.
    #[inline]
    pub(crate) fn now(self) -> u64 {
        read(ClockId::CLOCK_MONOTONIC).wrapping_add(self.offset)
    }

    pub(crate) fn offset(self) -> u64 {
        self.offset
    }

    /// A time as XDP's clock shows it.
    pub(crate) fn monotonic(self, time: u64) -> u64 {
        time.wrapping_sub(self.offset)
    }
}
