//! How much may lie unread in a listener's sockets: what it reads in a few milliseconds.

/// Nanoseconds of reading that may wait in the sockets, where nothing overtakes.
const AHEAD: f64 = 4e6;
/// Nanoseconds over which the listener's speed is judged.
const MEMORY: f64 = 12e6;
/// A listener that has read nothing lately still gets a few short messages.
const LEAST: u64 = 4 * charge(0);

/// About what the kernel charges a socket for a frame: a buffer with room for its own notes, and an `sk_buff`.
pub(super) const fn charge(len: usize) -> u64 {
    let buffer = len as u64 + 384;
    256 + if buffer <= 640 { 640 } else { buffer.next_power_of_two() }
}

/// One look at the sockets. Amounts are in the units of [`charge`].
#[derive(Clone, Copy, Default)]
pub(super) struct Look {
    pub time: u64,
    /// All that had been sent before the look.
    pub sent: u64,
    pub unread: u64,
    /// The smallest of the sockets' buffers.
    pub buffer: u64,
}

#[derive(Default)]
pub(super) struct Window {
    last: Look,
    /// What the listener has read, fading with age.
    read: f64,
    /// Looks in a row with nothing sent since the one before.
    silent: u32,
}

impl Window {
    /// How much more may be sent.
    pub(super) fn room(&mut self, look: Look) -> u64 {
        let last = std::mem::replace(&mut self.last, look);
        // Signed, because what was sent during one look seems to come from nowhere, and to be read at the next.
        let read = (last.unread + look.sent - last.sent) as f64 - look.unread as f64;
        // A listener that has read all it got was waiting for us. A late look must not make it seem slow.
        let elapsed = (look.time - last.time) as f64;
        let elapsed = if look.unread == 0 && read > 0.0 { elapsed.min(AHEAD / 4.0) } else { elapsed };
        self.read = (self.read * (-elapsed / MEMORY).exp() + read).max(0.0);
        self.silent = if look.sent == last.sent { self.silent.saturating_add(1) } else { 0 };
        let room = ((self.read * AHEAD / MEMORY) as u64).max(LEAST).min(look.buffer / 2).saturating_sub(look.unread);
        // Sockets that fill while we send nothing have unranked traffic, which must not shut the ranked out.
        let crowded = self.silent > 1 && read < 0.0 && look.unread < look.buffer / 4 * 3;
        if crowded { room.max(LEAST) } else { room }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Floods a listener that reads so many messages a millisecond. Gives what it read in the last 100, and the most
    /// that was unread.
    fn flood(speed: u64, buffer: u64) -> (u64, u64) {
        let (mut window, mut look) = (Window::default(), Look { buffer: buffer * charge(0), ..Look::default() });
        let (mut read, mut most) = (0, 0);
        for millisecond in 0..200 {
            let sent = window.room(look).next_multiple_of(charge(0));
            most = most.max(look.unread + sent);
            let taken = (look.unread + sent).min(speed * charge(0));
            look = Look {
                time: look.time + 1_000_000,
                sent: look.sent + sent,
                unread: look.unread + sent - taken,
                ..look
            };
            read += if millisecond >= 100 { taken } else { 0 };
        }
        (read / charge(0), most / charge(0))
    }

    #[test]
    fn a_listener_is_kept_busy_with_a_few_milliseconds_of_messages_however_large_its_buffer() {
        for speed in [1, 10, 500] {
            let (read, most) = flood(speed, 1_000_000);
            assert_eq!(read, 100 * speed);
            assert!(most <= 5 * speed, "{most} unread at {speed} a millisecond");
        }
    }

    #[test]
    fn unranked_traffic_shuts_the_gate_only_when_it_fills_the_socket() {
        for (foreign, passes) in [(300, true), (900, false)] {
            let (mut window, mut look) = (Window::default(), Look { buffer: 1000 * charge(0), ..Look::default() });
            for millisecond in 0..100 {
                (look.time, look.unread) = (millisecond * 1_000_000, (foreign + millisecond % 2) * charge(0));
                look.sent += window.room(look);
            }
            assert_eq!(look.sent / charge(0) >= 100, passes, "{foreign}");
        }
    }

    #[test]
    fn neither_a_small_buffer_nor_a_stalled_listener_overflows() {
        assert_eq!(flood(500, 100), (5000, 50));
        assert_eq!(flood(0, 100), (0, 4));
    }
}
