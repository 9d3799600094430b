//! Copies of waiting messages that show whether a closed port has opened.
//!
//! A probe has arrived if no ICMP comes back. But Linux sends a terminal only one ICMP error a second, for all ports
//! together, so the probes from one terminal to one host take turns, whichever backend and worker they are for.

use crate::host::IcmpUnreachable;
use floodway_engine::MAX_MESSAGE;
use smallvec::SmallVec;
use std::collections::hash_map::{Entry, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

const ICMP_GAP: Duration = Duration::from_millis(1050);
/// How long a host takes to refuse, and a router to miss a host.
const CLOSED_PORT: Duration = Duration::from_millis(100);
const MISSING_HOST: Duration = Duration::from_secs(4);

pub(super) struct ProbeFrame {
    /// Whose gate it is from.
    pub worker: usize,
    pub backend: usize,
    pub terminal: IpAddr,
    pub to: SocketAddr,
    /// What the last refusal was.
    pub what: IcmpUnreachable,
    pub frame: SmallVec<u8, MAX_MESSAGE>,
}

impl ProbeFrame {
    fn pair(&self) -> (IpAddr, IpAddr) {
        (self.terminal, self.to.ip())
    }
}

#[derive(Default)]
pub(super) struct ProbeSchedule {
    /// In the order of their turns, each with when it has passed, once it is sent.
    all: Vec<(ProbeFrame, Option<Instant>)>,
    /// For a terminal and a host, when the host will again answer with ICMP.
    quiet_until: HashMap<(IpAddr, IpAddr), Instant>,
}

impl ProbeSchedule {
    pub(super) fn push(&mut self, probe: ProbeFrame) {
        self.all.retain(|(other, _)| (other.worker, other.to) != (probe.worker, probe.to));
        self.all.push((probe, None));
    }

    pub(super) fn note_refusal(&mut self, terminal: IpAddr, to: SocketAddr) {
        self.quiet_until.insert((terminal, to.ip()), Instant::now() + ICMP_GAP);
        self.all.retain(|(probe, _)| probe.to != to);
        // This may be the ICMP that one for another port was due.
        self.all
            .iter_mut()
            .filter(|(probe, _)| probe.pair() == (terminal, to.ip()))
            .for_each(|(_, passes)| *passes = None);
    }

    /// When there is next something to do.
    pub(super) fn due(&self) -> Option<Instant> {
        self.all.iter().filter_map(|(probe, passes)| passes.or(self.quiet_until.get(&probe.pair()).copied())).min()
    }

    /// Takes out those that have not been refused in time.
    pub(super) fn take_passed(&mut self, now: Instant) -> Vec<ProbeFrame> {
        self.all
            .extract_if(.., |(_, passes)| passes.is_some_and(|passes| passes <= now))
            .map(|(probe, _)| probe)
            .collect()
    }

    /// Sends those whose turn it is.
    pub(super) fn send(&mut self, now: Instant, send: impl Fn(&ProbeFrame)) {
        self.quiet_until.retain(|_, until| now < *until);
        for (probe, passes) in self.all.iter_mut().filter(|(_, passes)| passes.is_none()) {
            if let Entry::Vacant(quiet_until) = self.quiet_until.entry(probe.pair()) {
                quiet_until.insert(now + ICMP_GAP);
                send(probe);
                *passes =
                    Some(Instant::now() + if probe.what == IcmpUnreachable::Port { CLOSED_PORT } else { MISSING_HOST });
            }
        }
    }
}
