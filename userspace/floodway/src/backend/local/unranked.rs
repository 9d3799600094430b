//! Keeps unranked traffic from filling a socket that ranked messages need.
//!
//! Nothing is limited until a ranked message finds its socket crowded while XDP is passing traffic for the backend. Then
//! XDP may pass only what keeps that socket half empty or, while ranked messages wait, a small share of what they get.

use super::sockets::ServiceSockets;
use super::window::charge;
use crate::host::SocketBuffer;
use floodway_engine::UNRANKED_PARTS;
use floodway_xdp::{BackendPolicer, WINDOW_UNIT_BYTES, WindowCounts};

/// Nothing overtakes in a socket, so unranked traffic gets no more of a large one than this.
const MOST_BYTES: u64 = 256 << 10;
/// What a unit of XDP's window may take of a socket.
const UNIT: u64 = charge(WINDOW_UNIT_BYTES as usize);
/// In nanoseconds, like all that follow. The time between two looks at a crowded socket.
const LOOK_GAP: u64 = 200_000;
/// Unranked traffic, and a limit that refuses it, are over after so long without a sign.
const QUIET: u64 = 1_000_000_000;

struct CrowdedSocket {
    cookie: u64,
    next_look: u64,
    /// The limit of XDP's window.
    limit: u64,
    /// When the limit was set, or last refused anything.
    last_needed: u64,
}

pub(super) struct UnrankedWindow {
    policer: BackendPolicer,
    counts: WindowCounts,
    /// When XDP last passed anything, as far as was seen.
    last_traffic: Option<u64>,
    crowded: Option<CrowdedSocket>,
    /// The ranked messages that have not yet earned a unit.
    ranked: u64,
}

/// The units that unranked traffic may add to a socket.
fn room(level: SocketBuffer) -> u64 {
    let share = (level.buffer / 2).clamp(UNIT, MOST_BYTES);
    share.saturating_sub(level.unread).div_ceil(UNIT)
}

impl UnrankedWindow {
    pub(super) fn new(policer: BackendPolicer) -> Self {
        Self { counts: policer.window(), policer, last_traffic: None, crowded: None, ranked: 0 }
    }

    pub(super) fn next_check(&self) -> Option<u64> {
        self.crowded.as_ref().map(|socket| socket.next_look)
    }

    /// Call it every few milliseconds.
    pub(super) fn read_counts(&mut self, now: u64) {
        let before = std::mem::replace(&mut self.counts, self.policer.window());
        if before != self.counts {
            self.last_traffic = Some(now);
        }
        if let Some(socket) = self.crowded.as_mut().filter(|_| before.refused != self.counts.refused) {
            socket.last_needed = now;
        }
    }

    /// Takes the level of a socket that a ranked message is for. Says whether that has only now stopped the unranked
    /// traffic, so that the level may be out of date.
    pub(super) fn protect(&mut self, level: SocketBuffer, now: u64) -> bool {
        if room(level) > 0 {
            return false;
        }
        if let Some(socket) = &mut self.crowded {
            socket.cookie = level.cookie;
            return false;
        }
        self.read_counts(now);
        if self.last_traffic.is_none_or(|last| now > last + QUIET) {
            return false;
        }
        let limit = self.counts.used;
        self.policer.set_window_limit(Some(limit));
        self.crowded = Some(CrowdedSocket { cookie: level.cookie, next_look: now + LOOK_GAP, limit, last_needed: now });
        true
    }

    /// Moves the limit, after a round in which `sent` ranked messages were written and perhaps others had to wait.
    pub(super) fn update(&mut self, sockets: &mut ServiceSockets, sent: usize, has_waiting: bool, now: u64) {
        let Some(CrowdedSocket { cookie, next_look, .. }) = self.crowded else { return };
        let looks = now >= next_look;
        if looks {
            // The count first, so that the level includes all that it does.
            self.read_counts(now);
            sockets.refresh(cookie, now);
        }
        // A socket that has closed or is stuck must not hold up the traffic of the others.
        let level = sockets.get(cookie).filter(|socket| !socket.window.is_stalled(now)).map(|it| it.window.level());
        let needed = self.crowded.as_mut().filter(|socket| now < socket.last_needed + QUIET);
        let Some((socket, level)) = needed.zip(level) else {
            self.crowded = None;
            return self.policer.set_window_limit(None);
        };

        self.ranked += sent as u64;
        let earned = self.ranked / (UNRANKED_PARTS - 1);
        self.ranked %= UNRANKED_PARTS - 1;
        let used = self.counts.used;
        let left = socket.limit.saturating_sub(used);
        let allowed = match (has_waiting, looks) {
            (true, _) => left.min(UNRANKED_PARTS) + earned,
            (false, true) => room(level).max(left.min(1)) + earned,
            (false, false) => room(level).max(1).min(left) + earned,
        };
        socket.limit = used + allowed;
        self.policer.set_window_limit(Some(socket.limit));
        if looks {
            socket.next_look = now + LOOK_GAP;
        }
    }
}
