//! How much may lie unread in one socket: enough to keep its reader busy, and no more, as nothing overtakes there.
//!
//! The limit grows when the reader runs dry while messages wait, and shrinks when it does not. The kernel frees a
//! socket's memory only when the reader has finished all that it found there, so a steady reader and one that works in
//! bursts look alike. To tell them apart a little more is sent while a full socket waits. A steady reader is seen to
//! have that left, and a bursty one takes all at once.

use crate::host::SocketBuffer;

/// A reader that is slow or stuck still gets a few short messages.
const LEAST: u64 = 3 * charge(0);
/// Nanoseconds that a full socket has waited when it gets a quarter of its limit more.
const TOP_UPS: [u64; 4] = [2_000_000, 8_000_000, 32_000_000, 128_000_000];
/// A reader that takes longer than this to free any room has too much.
const AHEAD: u64 = 4_000_000;
/// How long a destination or socket must take nothing to count as stalled.
pub(super) const STALLED: u64 = 500_000_000;
/// How long a socket counts as crowded after a sign of unranked traffic.
const CROWDED: u64 = 1_000_000_000;

/// About what the kernel charges a socket for a frame: a buffer with room for its own notes, and an `sk_buff`.
pub(super) const fn charge(len: usize) -> u64 {
    let buffer = len as u64 + 384;
    256 + if buffer <= 640 { 640 } else { buffer.next_power_of_two() }
}

/// Amounts are in the units of [`charge`].
pub(super) struct SendWindow {
    level: SocketBuffer,
    /// What was sent since the level was read.
    sent: u64,
    limit: u64,
    /// Since when messages have waited without the reader freeing any room.
    full_since: Option<u64>,
    /// What may be sent beyond the limit, to match the unranked traffic that takes up the room.
    credit: u64,
    crowded_until: u64,
}

impl SendWindow {
    pub(super) fn new(level: SocketBuffer) -> Self {
        Self { level, sent: 0, limit: LEAST, full_since: None, credit: 0, crowded_until: 0 }
    }

    pub(super) fn level(&self) -> SocketBuffer {
        self.level
    }

    /// How long messages have waited without the reader freeing any room.
    pub(super) fn full_for(&self, now: u64) -> u64 {
        self.full_since.map_or(0, |since| now.saturating_sub(since))
    }

    /// Whether messages have waited so long that the reader must be stuck.
    pub(super) fn is_stalled(&self, now: u64) -> bool {
        self.full_for(now) > STALLED
    }

    pub(super) fn has_unwritten(&self) -> bool {
        self.sent > 0
    }

    pub(super) fn is_crowded(&self, now: u64) -> bool {
        now < self.crowded_until
    }

    pub(super) fn update(&mut self, level: SocketBuffer, now: u64) {
        let last = std::mem::replace(&mut self.level, level);
        let sent = std::mem::take(&mut self.sent);
        if level.unread == 0 || level.unread < last.unread {
            self.adapt(now);
        }
        let dropped = u64::from(level.drops.wrapping_sub(last.drops)) * charge(0);
        let unranked = dropped + if sent == 0 { level.unread.saturating_sub(last.unread) } else { 0 };
        if level.unread == 0 {
            self.credit = 0;
        } else if unranked > 0 {
            self.credit = (self.credit + unranked).min(level.buffer / 4);
            if dropped > 0 || level.unread > 3 * self.limit {
                self.crowded_until = now + CROWDED;
            }
        }
    }

    /// The reader has freed some room.
    fn adapt(&mut self, now: u64) {
        let waited = self.full_for(now);
        if self.full_since.take().is_none() {
            return;
        }
        let limit = match self.level.unread {
            0 if waited > TOP_UPS[2] => 4 * self.limit,
            0 => 2 * self.limit,
            _ if waited > AHEAD => self.limit / 4 * 3,
            _ => self.limit,
        };
        self.limit = limit.min(self.level.buffer).max(LEAST);
    }

    /// Takes room for a message, if there is any. The most urgent ones need not wait for unranked traffic.
    pub(super) fn admit(&mut self, len: usize, is_most_urgent: bool, now: u64) -> bool {
        let SocketBuffer { unread, buffer, .. } = self.level;
        let charge = charge(len);
        let free = buffer.saturating_sub(unread);
        // The charge is an estimate, and others may write too, so only the first message may take the last of the room.
        let fits = if self.sent == 0 { unread == 0 || charge <= free } else { self.sent + charge <= free / 4 * 3 };
        let top_ups = TOP_UPS.iter().filter(|&&wait| self.full_for(now) >= wait).count() as u64;
        let within_limit = unread + self.sent < self.limit + top_ups * self.limit / 4;
        if fits && (within_limit || self.credit > 0 || (is_most_urgent && self.is_crowded(now))) {
            self.sent += charge;
            self.credit = self.credit.saturating_sub(if within_limit { 0 } else { charge });
            return true;
        }
        self.full_since.get_or_insert(now);
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 100_000;
    const STEPS: u64 = 40_000;

    /// A socket as the kernel keeps it, in messages.
    #[derive(Default)]
    struct SimulatedSocket {
        size: u64,
        arrived: u64,
        /// Those that the reader found at its last look, and those read whose memory is not yet freed.
        found: u64,
        unfreed: u64,
        drops: u32,
    }

    impl SimulatedSocket {
        fn used(&self) -> u64 {
            self.arrived + self.found + self.unfreed
        }

        fn write(&mut self) {
            if self.used() < self.size { self.arrived += 1 } else { self.drops += 1 }
        }

        fn read(&mut self) -> bool {
            if self.found == 0 {
                self.found = std::mem::take(&mut self.arrived);
            }
            let is_read = self.found > 0;
            self.found -= u64::from(is_read);
            self.unfreed = if self.found == 0 || self.unfreed >= self.size / 4 { 0 } else { self.unfreed + 1 };
            is_read
        }

        fn level(&self) -> SocketBuffer {
            SocketBuffer {
                cookie: 1,
                unread: self.used() * charge(0),
                buffer: self.size * charge(0),
                drops: self.drops,
            }
        }
    }

    /// What happened in the second half of a flood.
    #[derive(Debug, Default)]
    struct Outcome {
        sent: u64,
        read: u64,
        most_unread: u64,
        drops: u32,
    }

    /// `reads` and `unranked` give the messages of each step.
    fn flood(size: u64, reads: impl Fn(u64) -> u64, unranked: impl Fn(u64) -> u64) -> Outcome {
        let mut socket = SimulatedSocket { size, ..SimulatedSocket::default() };
        let mut window = SendWindow::new(socket.level());
        let mut outcome = Outcome::default();
        for step in 0..STEPS {
            if step == STEPS / 2 {
                outcome = Outcome::default();
            }
            window.update(socket.level(), step * STEP);
            while window.admit(0, false, step * STEP) {
                socket.write();
                outcome.sent += 1;
            }
            window.update(socket.level(), step * STEP);
            (0..unranked(step)).for_each(|_| socket.write());
            outcome.most_unread = outcome.most_unread.max(socket.used());
            outcome.read += (0..reads(step)).filter(|_| socket.read()).count() as u64;
        }
        Outcome { drops: socket.drops, ..outcome }
    }

    #[test]
    fn a_steady_reader_is_kept_busy_with_a_few_milliseconds_of_messages_however_large_its_buffer() {
        for per_second in [100, 1000, 10_000, 500_000] {
            let done = |step: u64| step * STEP * per_second / 1_000_000_000;
            let outcome = flood(1_000_000, |step| done(step + 1) - done(step), |_| 0);
            assert!(outcome.read >= done(STEPS / 2) * 97 / 100, "{per_second}: {outcome:?}");
            assert!(outcome.most_unread <= 8 + per_second / 100, "{per_second}: {outcome:?}");
        }
    }

    #[test]
    fn a_reader_that_works_in_bursts_finds_a_whole_burst() {
        for (period, burst) in [(100, 50), (420, 1000), (2000, 3000)] {
            let outcome = flood(10_000, |step| if step % period == 0 { burst } else { 0 }, |_| 0);
            assert!(outcome.read >= STEPS / 2 / period * burst * 9 / 10, "{period}: {outcome:?}");
            assert_eq!(outcome.drops, 0);
        }
    }

    #[test]
    fn neither_a_small_buffer_nor_a_stuck_reader_overflows() {
        let small = flood(20, |_| 50, |_| 0);
        assert!(small.drops == 0 && small.read >= STEPS / 2 * 15, "{small:?}");
        assert_eq!(flood(100, |_| 0, |_| 0).most_unread, 6);
    }

    #[test]
    fn unranked_traffic_that_fills_the_socket_does_not_shut_the_ranked_out() {
        let outcome = flood(200, |step| step % 2, |_| 2);
        assert!(outcome.sent >= outcome.read / 2, "{outcome:?}");
    }
}
