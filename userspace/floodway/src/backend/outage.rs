//! A destination whose messages are seen not to arrive, and finding out when they do again.
//!
//! Nothing announces the end of such an outage, so a copy of a waiting message goes out now and then as a probe. The
//! cause may also be a firewall that refuses only some terminals, so the others are probed without delay.

use floodway_engine::GateCandidate;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::net::IpAddr;

/// In nanoseconds, like all that follow. The least time between two probes, for limits on all of a host's ICMP.
const PROBE_GAP: u64 = 10_000_000;
/// An outage is forgotten when no message has waited for this long, as nothing could show its end.
const FORGET: u64 = 5_000_000_000;
/// A refusal this soon after another terminal got through is a firewall's. Refusals are then ignored for a while.
const SOON: u64 = 2_000_000_000;
const IGNORE: u64 = 60_000_000_000;
const TERMINAL_BITS: usize = 1024;

#[derive(Clone, Copy, Default)]
pub(super) struct ProbeTiming {
    /// How long a probe's fate may take to show.
    pub verdict: u64,
    /// The time between probes from terminals that were refused.
    pub retry: u64,
}

#[derive(Clone, Copy)]
struct PendingProbe {
    /// Its original's arrival time, and a hash of its bytes.
    message: (u64, u64),
    terminal: IpAddr,
    sent: u64,
}

#[derive(Default)]
pub(super) struct Outage {
    /// While it lasts, when a message was last held or refused.
    last_held: Option<u64>,
    timing: ProbeTiming,
    /// A bit for each hash of a terminal that was refused.
    refused: [u64; TERMINAL_BITS / 64],
    last_refusal: u64,
    probe: Option<PendingProbe>,
    /// The message whose copy has arrived.
    arrived: Option<(u64, u64)>,
    suspect_until: u64,
    ignore_until: u64,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// It leaves out the MAC addresses, which may be rewritten.
fn identity(candidate: &GateCandidate<'_>) -> (u64, u64) {
    (candidate.arrived, hash(&candidate.frame[12..]))
}

impl Outage {
    pub(super) fn is_on(&self, now: u64) -> bool {
        self.last_held.is_some_and(|last| now < last + FORGET)
    }

    fn was_refused(&self, terminal: IpAddr) -> bool {
        let bit = hash(terminal) as usize % TERMINAL_BITS;
        self.refused[bit / 64] >> (bit % 64) & 1 != 0
    }

    /// A terminal's message has not arrived. Says whether there is an outage now.
    pub(super) fn note_refusal(&mut self, terminal: IpAddr, timing: ProbeTiming, now: u64) -> bool {
        if now < self.suspect_until {
            self.suspect_until = 0;
            self.ignore_until = now + IGNORE;
        }
        if now < self.ignore_until {
            return false;
        }
        if !self.is_on(now) {
            self.refused = Default::default();
        }
        let bit = hash(terminal) as usize % TERMINAL_BITS;
        self.refused[bit / 64] |= 1 << (bit % 64);
        self.last_held = Some(now);
        self.last_refusal = now;
        self.timing = timing;
        self.probe = None;
        true
    }

    /// Notes that a message is held, and says whether a copy of it is to go out now. One that `has_earlier` messages
    /// waiting would overtake them, which is worth it only for a terminal that has not been tried.
    pub(super) fn should_probe(
        &mut self,
        candidate: &GateCandidate<'_>,
        terminal: IpAddr,
        has_earlier: bool,
        now: u64,
    ) -> bool {
        self.last_held = Some(now);
        let is_due = |gap: u64| now >= self.last_refusal + gap;
        let is_retry_due = !has_earlier && is_due(self.timing.retry);
        if self.probe.is_some() || !is_due(PROBE_GAP) || (!is_retry_due && self.was_refused(terminal)) {
            return false;
        }
        self.start_probe(candidate, terminal, now);
        true
    }

    /// A copy of this message goes out now.
    pub(super) fn start_probe(&mut self, candidate: &GateCandidate<'_>, terminal: IpAddr, now: u64) {
        self.probe = Some(PendingProbe { message: identity(candidate), terminal, sent: now });
    }

    /// The terminal of the probe that is out, and whether its time is up.
    pub(super) fn probe(&self, now: u64) -> Option<(IpAddr, bool)> {
        self.probe.map(|probe| (probe.terminal, now >= probe.sent + self.timing.verdict))
    }

    /// Nothing is known of the probe, so another may go.
    pub(super) fn forget_probe(&mut self) {
        self.probe = None;
    }

    /// The probe has arrived, which ends the outage.
    pub(super) fn note_arrival(&mut self, now: u64) {
        let Some(probe) = self.probe.take() else { return };
        if self.is_on(now) && !self.was_refused(probe.terminal) {
            self.suspect_until = now + SOON;
        }
        self.last_held = None;
        self.arrived = Some(probe.message);
    }

    /// Whether this is the message whose copy has arrived. That is said once.
    pub(super) fn has_arrived(&mut self, candidate: &GateCandidate<'_>) -> bool {
        self.arrived.take_if(|message| message.0 == candidate.arrived && *message == identity(candidate)).is_some()
    }
}
