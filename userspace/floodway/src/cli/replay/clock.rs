//! Turns a capture's timestamps into times that never go back.

use std::time::Duration;

/// A step back of up to this much comes of frames from several queues. A longer one is a clock that was set, or the
/// start of another capture.
const JITTER: u64 = 1_000_000_000;
/// The last time that a pcap file can hold, in 2106.
const LAST: u64 = u32::MAX as u64 * 1_000_000_000;

/// Counts in nanoseconds since 1970.
#[derive(Default)]
pub(super) struct CaptureClock {
    now: u64,
    /// What is added to timestamps since they last jumped back.
    shift: u64,
    pub out_of_order: u64,
}

impl CaptureClock {
    pub(super) fn arrival(&mut self, timestamp: Option<Duration>) -> u64 {
        let Some(timestamp) = timestamp else { return self.now };
        let stamped = timestamp.as_nanos().min(u128::from(LAST) + 1) as u64;
        if stamped >= self.now {
            self.shift = 0;
        }
        let time = stamped + self.shift;
        if (self.now..=LAST).contains(&time) {
            self.now = time;
        } else {
            self.out_of_order += 1;
            // The frames that follow keep their gaps, or they would all arrive at once and look like a flood.
            if time + JITTER < self.now {
                self.shift = self.now - stamped;
            }
        }
        self.now
    }
}
