//! Whether a UDP server lives, and when to probe it. All times are in nanoseconds.
//!
//! UDP says nothing of success. So a datagram to the server's port shows by an ICMP error that it is closed, and pings
//! show a dead host, if that host is known to answer them.

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;

/// Only so many of a server's ports are judged, as their probes share the ICMP errors that it will send.
pub const WATCHED_PORTS: usize = 4;

/// Between two probes or two pings, and how long the first probe's error is waited for.
const INTERVAL: u64 = 100 * MILLISECOND;
/// Linux sends one host one ICMP error a second. Faster probes would meet silence, which passes for success.
const ERROR_INTERVAL: u64 = 1100 * MILLISECOND;
/// Several servers may be one host, and share those errors. So many refused ports take turns, as Linux saves up six.
const MAX_TURNS: usize = 6;
/// So many probes without an error end a refusal. A router takes three seconds to find a host missing.
const QUIET_PROBES_FOR_PORT: u32 = 2;
const QUIET_PROBES_FOR_HOST: u32 = 5;
/// A server that has answered before is probed for this long after a request that it did not answer.
const PROBE_AFTER_REQUEST: u64 = 5 * SECOND;
/// Silence counts only once so many pings in a row were answered, which rules out a filter and a rate limit.
const PINGS_FOR_TRUST: u32 = 20;
const PINGS_FOR_DEATH: u32 = 5;
const LEAST_PING_GAP: u64 = 18 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// A terminal's message was sent to this port.
    Request(u16),
    /// A datagram came from it.
    Answer(u16),
    EchoReply,
    /// Any other sign that its host lives.
    HostLives,
    PortUnreachable(u16),
    HostUnreachable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LivenessVerdict {
    /// The first probe is still out.
    Unknown,
    Alive,
    PortClosed,
    HostUnreachable,
    HostSilent,
}

#[derive(Clone, Copy)]
struct Refusal {
    verdict: LivenessVerdict,
    quiet_probes_left: u32,
}

#[derive(Default)]
struct PortLiveness {
    number: u16,
    first_probe: Option<u64>,
    last_probe: u64,
    last_request: u64,
    /// When the first request since the last answer left.
    unanswered_since: Option<u64>,
    has_ever_answered: bool,
    refusal: Option<Refusal>,
}

impl PortLiveness {
    fn note(&mut self, evidence: Evidence, now: u64) {
        match evidence {
            Evidence::Request(port) if port == self.number => {
                self.last_request = now;
                self.unanswered_since.get_or_insert(now);
            }
            Evidence::Answer(port) if port == self.number => {
                self.unanswered_since = None;
                self.has_ever_answered = true;
                self.refusal = None;
            }
            Evidence::PortUnreachable(port) if port == self.number => {
                self.refuse(LivenessVerdict::PortClosed, QUIET_PROBES_FOR_PORT, now);
            }
            Evidence::HostUnreachable => self.refuse(LivenessVerdict::HostUnreachable, QUIET_PROBES_FOR_HOST, now),
            Evidence::Request(_) => {}
            _ => _ = self.refusal.take_if(|refusal| refusal.verdict == LivenessVerdict::HostUnreachable),
        }
    }

    fn refuse(&mut self, verdict: LivenessVerdict, quiet_probes_left: u32, now: u64) {
        self.refusal = Some(Refusal { verdict, quiet_probes_left });
        self.last_probe = now;
    }

    fn should_probe(&mut self, is_up: bool, interval: u64, now: u64) -> bool {
        let is_in_doubt = self.unanswered_since.is_some_and(|since| now >= since + INTERVAL)
            && (!self.has_ever_answered || now < self.last_request + PROBE_AFTER_REQUEST);
        if (is_up && self.refusal.is_none() && !is_in_doubt) || now < self.last_probe + interval {
            return false;
        }
        self.first_probe.get_or_insert(now);
        self.last_probe = now;
        if let Some(refusal) = &mut self.refusal {
            refusal.quiet_probes_left = refusal.quiet_probes_left.saturating_sub(1);
        }
        true
    }

    fn verdict(&mut self, now: u64) -> LivenessVerdict {
        self.refusal.take_if(|refusal| refusal.quiet_probes_left == 0 && now >= self.last_probe + INTERVAL);
        let is_tried = self.has_ever_answered || self.first_probe.is_some_and(|first| now >= first + INTERVAL);
        self.refusal.map_or(if is_tried { LivenessVerdict::Alive } else { LivenessVerdict::Unknown }, |it| it.verdict)
    }
}

#[derive(Default)]
pub struct Liveness {
    ports: Vec<PortLiveness>,
    last_ping: u64,
    /// Pings since the last reply, and when the first of those left.
    pings_missed: u32,
    first_missed: u64,
    pings_answered: u32,
    round_trip: u64,
    is_silent: bool,
}

impl Liveness {
    pub fn new(ports: &[u16]) -> Self {
        let ports = ports.iter().take(WATCHED_PORTS).map(|&number| PortLiveness { number, ..PortLiveness::default() });
        Self { ports: ports.collect(), ..Self::default() }
    }

    pub fn note(&mut self, evidence: Evidence, now: u64) {
        self.ports.iter_mut().for_each(|port| port.note(evidence, now));
        if evidence == Evidence::EchoReply && self.pings_missed > 0 {
            self.pings_answered = if self.pings_missed == 1 { self.pings_answered.saturating_add(1) } else { 0 };
            self.round_trip = now - self.first_missed;
            self.pings_missed = 0;
        }
        if !matches!(evidence, Evidence::Request(_) | Evidence::HostUnreachable) {
            self.is_silent = false;
            // It lives without answering pings, so they prove nothing any more.
            if self.pings_missed > 1 {
                self.pings_answered = 0;
            }
        }
    }

    /// The ports to send a datagram to now. `is_up` is whether the server gets messages.
    /// `refusals` is the sum of every server's [`Self::refusals`].
    pub fn ports_to_probe(&mut self, is_up: bool, refusals: usize, now: u64) -> impl Iterator<Item = u16> {
        let turn_interval = ERROR_INTERVAL * refusals.clamp(1, MAX_TURNS) as u64;
        self.ports.iter_mut().filter_map(move |port| {
            let interval = match port.refusal {
                None => INTERVAL,
                // Its last probe drew no error, so it has used up no turn.
                Some(Refusal { verdict: LivenessVerdict::PortClosed, quiet_probes_left: ..QUIET_PROBES_FOR_PORT }) => {
                    ERROR_INTERVAL
                }
                Some(_) => turn_interval,
            };
            port.should_probe(is_up, interval, now).then_some(port.number)
        })
    }

    /// How many of its ports draw ICMP errors.
    pub fn refusals(&self) -> usize {
        self.ports.iter().filter(|port| port.refusal.is_some()).count()
    }

    /// Whether to ping it now.
    pub fn should_ping(&mut self, now: u64) -> bool {
        let is_suspect = self.pings_answered >= PINGS_FOR_TRUST && self.pings_missed > 0 && !self.is_silent;
        let interval = match self.pings_missed {
            _ if is_suspect => LEAST_PING_GAP.max(self.round_trip * 3 / 2),
            ..PINGS_FOR_TRUST => INTERVAL,
            _ => SECOND,
        };
        if now < self.last_ping + interval {
            return false;
        }
        self.is_silent |= is_suspect && self.pings_missed >= PINGS_FOR_DEATH;
        if self.pings_missed == 0 {
            self.first_missed = now;
        }
        self.pings_missed = self.pings_missed.saturating_add(1);
        self.last_ping = now;
        true
    }

    /// A server with any port open is alive.
    pub fn verdict(&mut self, now: u64) -> LivenessVerdict {
        use LivenessVerdict::*;
        let verdicts = Vec::from_iter(self.ports.iter_mut().map(|port| port.verdict(now)));
        let first = [HostUnreachable, Unknown, Alive].into_iter().find(|verdict| verdicts.contains(verdict));
        if self.is_silent { HostSilent } else { first.unwrap_or(PortClosed) }
    }

    pub fn closed_ports(&self) -> Vec<u16> {
        let is_closed = |port: &&PortLiveness| port.refusal.is_some_and(|it| it.verdict == LivenessVerdict::PortClosed);
        self.ports.iter().filter(is_closed).map(|port| port.number).collect()
    }
}

/// How long a server must be free of faults before it is up. It doubles with each failure that follows another.
#[derive(Default)]
pub struct HoldDown(u64);

impl HoldDown {
    const LEAST: u64 = 250 * MILLISECOND;
    const MOST: u64 = 16 * SECOND;
    /// Failures are forgiven after so long without one.
    const FORGIVEN: u64 = 60 * SECOND;

    pub fn time(&self) -> u64 {
        self.0
    }

    pub fn note_failure(&mut self, time_up: u64) {
        self.0 = if time_up >= Self::FORGIVEN { Self::LEAST } else { (2 * self.0).clamp(Self::LEAST, Self::MOST) };
    }
}
