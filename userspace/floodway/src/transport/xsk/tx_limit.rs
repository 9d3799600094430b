//! Bounds what is in flight by its time on the link, since nothing overtakes in a NIC's queue.
//!
//! An urgent message finds ahead of it at most a millisecond of link time, or [`LEAST_FRAMES`] if those take longer.

use super::IN_FLIGHT;
use floodway_engine::{MAX_MESSAGE, MAX_PARTS};

/// So many may always be in flight. igb and igc complete 16 at a time, and need as many again to send meanwhile.
const LEAST_FRAMES: u32 = 32;
/// A long message may be started on the last of the room, and the rings must hold it all.
const MOST_FRAMES: u32 = IN_FLIGHT - MAX_PARTS;
/// What a link sends in a millisecond, for each Mb/s of its speed.
const BYTES_PER_MEGABIT: u64 = 125;
/// The speed of a link that reports none.
const ASSUMED_MEGABITS: u32 = 10_000;
/// Ethernet pads a frame to this length, and adds a preamble, a checksum and a gap.
const SHORTEST_FRAME: u32 = 60;
const FRAMING: u32 = 24;
const LONGEST_ON_LINK: u64 = MAX_MESSAGE as u64 + FRAMING as u64;

/// A queue completes in order, so the frames in flight are taken to be the newest, and a completion costs nothing here.
pub(super) struct TxLimit {
    /// All that were ever sent. Both wrap.
    frames: u32,
    bytes: u32,
    /// For each of the newest frames, what `bytes` was before it.
    bytes_before: Box<[u32; IN_FLIGHT as usize]>,
}

impl TxLimit {
    pub(super) fn new() -> Self {
        Self { frames: 0, bytes: 0, bytes_before: Box::new([0; IN_FLIGHT as usize]) }
    }

    /// For a frame that is about to be sent.
    #[inline]
    pub(super) fn add(&mut self, len: u16) {
        self.bytes_before[(self.frames % IN_FLIGHT) as usize] = self.bytes;
        self.frames = self.frames.wrapping_add(1);
        self.bytes = self.bytes.wrapping_add(u32::from(len).max(SHORTEST_FRAME) + FRAMING);
    }

    /// How many frames of any length may join those `in_flight`.
    #[inline]
    pub(super) fn room(&self, in_flight: u32, megabits: u32) -> u32 {
        let megabits = if megabits == 0 { ASSUMED_MEGABITS } else { megabits };
        let most_bytes = u64::from(megabits) * BYTES_PER_MEGABIT;
        let spare_bytes = most_bytes.saturating_sub(self.bytes_of_newest(in_flight).into());
        let by_time = (spare_bytes / LONGEST_ON_LINK) as u32;
        by_time.max(LEAST_FRAMES.saturating_sub(in_flight)).min(MOST_FRAMES.saturating_sub(in_flight))
    }

    #[inline]
    fn bytes_of_newest(&self, count: u32) -> u32 {
        if count == 0 {
            return 0;
        }
        let oldest = self.frames.wrapping_sub(count) % IN_FLIGHT;
        self.bytes.wrapping_sub(self.bytes_before[oldest as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many frames get in flight if none is completed. The counts wrap on the way.
    fn most_in_flight(len: u16, megabits: u32) -> u32 {
        let mut limit = TxLimit { frames: u32::MAX - 10, bytes: u32::MAX - 1000, ..TxLimit::new() };
        let mut in_flight = 0;
        while let room @ 1.. = limit.room(in_flight, megabits) {
            (0..room).for_each(|_| limit.add(len));
            in_flight += room;
        }
        in_flight
    }

    #[test]
    fn a_millisecond_is_in_flight_but_no_less_than_the_floor_and_no_more_than_the_rings_hold() {
        assert_eq!(most_in_flight(1514, 1000), 81);
        assert_eq!(most_in_flight(42, 100), 128);
        assert_eq!(most_in_flight(1514, 0), 812);
        assert_eq!(most_in_flight(1514, 100), LEAST_FRAMES);
        assert_eq!(most_in_flight(60, 1), LEAST_FRAMES);
        assert_eq!(most_in_flight(1514, u32::MAX), MOST_FRAMES);
    }
}
