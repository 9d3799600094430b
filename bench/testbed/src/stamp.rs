//! What the generator writes at the end of each payload for the sink to read.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, SystemTime};

/// With an 8-byte key, this fills the 18 bytes of payload that a 60-byte IPv4 frame has.
pub const STAMP_SIZE: usize = 10;

/// Times travel as 40 bits of 16 ns ticks, so an age of up to 2.4 hours reads rightly.
const TICK_BITS: u32 = 4;
const UNSENT_BITS: u32 = 64 - 40 - TICK_BITS;

/// Nanoseconds on the clock that the kernel stamps received frames with.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

pub struct Stamp {
    pub class: u8,
    /// Its number, below that of its sender if several number one class. A load sends only the lower half.
    pub sequence: u64,
    /// When the message was due to be sent, so that a stall of the generator shows as latency.
    pub scheduled: u64,
}

impl Stamp {
    pub fn to_bytes(&self) -> [u8; STAMP_SIZE] {
        let mut bytes = [self.class; STAMP_SIZE];
        bytes[1..5].copy_from_slice(&self.sequence.to_le_bytes()[..4]);
        bytes[5..].copy_from_slice(&(self.scheduled >> TICK_BITS).to_le_bytes()[..5]);
        bytes
    }

    pub fn read(payload: &[u8]) -> Option<Self> {
        let &[class, s0, s1, s2, s3, t0, t1, t2, t3, t4] = payload.last_chunk()?;
        let scheduled = u64::from_le_bytes([t0, t1, t2, t3, t4, 0, 0, 0]) << TICK_BITS;
        Some(Self { class, sequence: u32::from_le_bytes([s0, s1, s2, s3]).into(), scheduled })
    }

    /// Zero if the clock was set back meanwhile.
    pub fn age(&self, now: u64) -> Duration {
        let age = (now.wrapping_sub(self.scheduled) << UNSENT_BITS).cast_signed() >> UNSENT_BITS;
        Duration::from_nanos(age.max(0).cast_unsigned())
    }
}

/// Each class's next sequence number. It outlives a load, so that one sink can follow several.
#[derive(Clone)]
pub(crate) struct SequenceCounters(Arc<[AtomicU32; 256]>);

impl Default for SequenceCounters {
    fn default() -> Self {
        Self(Arc::new([const { AtomicU32::new(0) }; 256]))
    }
}

impl SequenceCounters {
    pub fn next(&self, class: u8) -> u64 {
        self.0[usize::from(class)].fetch_add(1, Ordering::Relaxed).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn age_is_right_across_the_wrap_of_the_short_clock() {
        let scheduled = (7 << 44) - 160;
        let stamp = Stamp::read(&Stamp { class: 3, sequence: 0x0102_0304, scheduled }.to_bytes()).unwrap();
        assert_eq!((stamp.class, stamp.sequence), (3, 0x0102_0304));
        assert_eq!(stamp.age(scheduled + 5000), Duration::from_nanos(5000));
        assert_eq!(stamp.age(scheduled - 5000), Duration::ZERO);
    }
}
