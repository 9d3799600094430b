//! A worker's gate for one backend behind a bridge. While messages are fresh and none is refused, it is not asked.

use super::probes::ProbeFrame;
use super::queues::MonitorQueues;
use crate::backend::MAX_DESTINATIONS;
use crate::backend::lanes::{LaneClaim, LaneTable};
use crate::backend::outage::{Outage, ProbeTiming};
use crate::host::{IcmpUnreachable, Mac};
use crate::transport::{BackendStatus, Egress, Transport};
use floodway_engine::{Engine, Envelope, Gate, GateCandidate, GateVerdict, LaneSet, Packet};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

/// In nanoseconds, like all that follow. A message that has waited this long has its MAC address checked.
const OLD: u64 = 200_000_000;
/// An answer about a MAC address is asked for again after the first, and no longer trusted after the second.
const REFRESH: u64 = 200_000_000;
const TRUST: u64 = 1_000_000_000;
/// The monitor says what has become of a probe, and may first wait for other ports' turns.
const PROBES: ProbeTiming = ProbeTiming { verdict: 30_000_000_000, retry: 1_100_000_000 };
/// An address that does not answer keeps its priority waiting. Each such wait counts as the first of these, and none is
/// begun while they add up to more than the second beyond the present.
const WAIT_COST: u64 = 500_000_000;
const MAX_WAIT_DEBT: u64 = 2_000_000_000;
const SLOW_ANSWER: u64 = 25_000_000;
/// How often held messages are looked at.
const RETRY: u64 = 5_000_000;
const STALLED: u64 = 500_000_000;
/// A backend counts as up for this long after another of its destinations took a message.
const ALIVE: u64 = 5_000_000_000;

struct RefusingDestination {
    outage: Outage,
    what: IcmpUnreachable,
    since: u64,
}

#[derive(Default)]
struct Neighbour {
    mac: Option<Mac>,
    asked: u64,
    answered: u64,
    is_waited_for: bool,
}

pub(super) struct BridgeGate {
    worker: usize,
    backend: usize,
    queues: Arc<MonitorQueues>,
    refusing: HashMap<SocketAddr, RefusingDestination>,
    neighbours: HashMap<IpAddr, Neighbour>,
    lanes: LaneTable<SocketAddr>,
    /// Some destination has an outage, or is about to be rid of one.
    has_outage: bool,
    /// Until when more old messages are expected.
    old_until: u64,
    wait_debt: u64,
    /// When a message last left during an outage, and for where.
    last_sent: Option<(u64, SocketAddr)>,
    now: u64,
    next_check: Option<u64>,
}

impl BridgeGate {
    pub(super) fn new(worker: usize, backend: usize, queues: Arc<MonitorQueues>) -> Self {
        Self {
            worker,
            backend,
            queues,
            refusing: HashMap::with_capacity(2 * MAX_DESTINATIONS),
            neighbours: HashMap::with_capacity(2 * MAX_DESTINATIONS),
            lanes: LaneTable::new(),
            has_outage: false,
            old_until: 0,
            wait_debt: 0,
            last_sent: None,
            now: 0,
            next_check: None,
        }
    }

    pub(super) fn note_mac(&mut self, address: IpAddr, mac: Option<Mac>, now: u64) {
        if let Some(neighbour) = self.neighbours.get_mut(&address) {
            neighbour.mac = mac;
            neighbour.answered = now;
            if std::mem::take(&mut neighbour.is_waited_for) && now > neighbour.asked + SLOW_ANSWER {
                self.wait_debt = self.wait_debt.max(now) + WAIT_COST;
            }
        }
    }

    pub(super) fn note_refusal(&mut self, terminal: IpAddr, to: SocketAddr, what: IcmpUnreachable, now: u64) {
        if self.refusing.len() >= MAX_DESTINATIONS && !self.refusing.contains_key(&to) {
            self.refusing.retain(|to, _| self.lanes.of(*to).is_some());
        }
        let refusing =
            self.refusing.entry(to).or_insert(RefusingDestination { outage: Outage::default(), what, since: now });
        if !refusing.outage.is_on(now) {
            refusing.since = now;
        }
        refusing.what = what;
        self.has_outage |= refusing.outage.note_refusal(terminal, PROBES, now);
    }

    /// A probe has not been refused.
    pub(super) fn note_arrival(&mut self, to: SocketAddr, now: u64) {
        self.refusing.entry(to).and_modify(|refusing| refusing.outage.note_arrival(now));
    }

    /// Gives an old message the MAC address that its destination has now. False while that is being found out.
    fn readdress(&mut self, frame: &mut [u8], address: IpAddr, ip: usize) -> bool {
        if self.neighbours.len() >= MAX_DESTINATIONS && !self.neighbours.contains_key(&address) {
            self.neighbours.clear();
        }
        let neighbour = self.neighbours.entry(address).or_default();
        if self.now >= neighbour.asked + REFRESH {
            neighbour.asked = self.now;
            self.queues.resolve(self.backend, address, &frame[12..ip - 2]);
        }
        if self.now >= neighbour.answered + TRUST && self.wait_debt < self.now + MAX_WAIT_DEBT {
            neighbour.is_waited_for = true;
            self.next_check = Some(neighbour.asked + REFRESH);
            return false;
        }
        if let Some(mac) = neighbour.mac {
            frame[..6].copy_from_slice(&mac);
        }
        true
    }
}

impl Egress for BridgeGate {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        None
    }

    fn gate(&mut self, engine: &mut Engine, now: u64) -> Option<&mut dyn Gate> {
        self.now = now;
        self.next_check = None;
        if engine.require_gate_before(now - OLD) || !engine.swept_priorities().is_empty() {
            self.old_until = now + TRUST;
        }
        (now < self.old_until || self.has_outage || !self.lanes.is_empty()).then_some(self)
    }

    fn next_check(&self) -> Option<u64> {
        self.next_check
    }

    /// Frees lanes, and gives up on probes that nobody has reported on.
    fn tick(&mut self, engine: &Engine, now: u64) {
        if self.has_outage || !self.lanes.is_empty() {
            self.lanes.release(engine.lanes_in_use(), now);
            self.has_outage = false;
            for RefusingDestination { outage, .. } in self.refusing.values_mut() {
                if let Some((_, true)) = outage.probe(now) {
                    outage.forget_probe();
                }
                self.has_outage |= outage.is_on(now);
            }
        }
    }

    fn status(&mut self, now: u64) -> BackendStatus {
        let cause = |what: IcmpUnreachable| match what {
            IcmpUnreachable::Port => "it answers with ICMP port unreachable",
            IcmpUnreachable::Host => "a router answers with ICMP host unreachable",
        };
        let refusing = self.refusing.iter().filter(|(_, refusing)| refusing.outage.is_on(now));
        let mut unreachable: Vec<_> = refusing.map(|(&to, refusing)| (to, cause(refusing.what))).collect();
        unreachable.sort_unstable();
        let is_alive = |(sent, to): (u64, SocketAddr)| now < sent + ALIVE && unreachable.iter().all(|it| it.0 != to);
        let down = unreachable.first().filter(|_| !self.last_sent.is_some_and(is_alive));
        BackendStatus {
            down: down.map(|(to, cause)| format!("{to}: {cause}")),
            unreachable,
            ..BackendStatus::default()
        }
    }
}

impl Gate for BridgeGate {
    fn check(&mut self, candidate: GateCandidate<'_>) -> GateVerdict {
        let now = self.now;
        let is_old = now > candidate.arrived + OLD;
        if !is_old && !self.has_outage && self.lanes.is_empty() {
            return GateVerdict::Send;
        } else if is_old {
            self.old_until = now + TRUST;
        }
        let Ok(packet) = Packet::parse_start(candidate.frame) else { unreachable!("it was parsed on arrival") };
        let Envelope { from, to, .. } = packet.envelope();
        let ip = packet.ip();
        let diversion = self.lanes.keep_order(to, candidate.origin);
        if diversion.is_none() && is_old && !self.readdress(candidate.frame, to.ip(), ip) {
            return GateVerdict::Wait;
        }
        if let Some(RefusingDestination { outage, what, .. }) = self.refusing.get_mut(&to) {
            if outage.is_on(now) {
                // One that may have the wrong MAC address would get no ICMP.
                let is_addressed = diversion.is_none() || !is_old;
                if is_addressed && outage.should_probe(&candidate, from.ip(), diversion.is_some(), now) {
                    let worker = self.worker;
                    let backend = self.backend;
                    let frame = SmallVec::from(candidate.frame);
                    self.queues.push_probe(ProbeFrame { worker, backend, terminal: from.ip(), to, what: *what, frame });
                }
                self.next_check = Some(now + RETRY);
                return self.lanes.hold_destination(to, LaneClaim::Stalled, candidate.origin, now);
            } else if outage.has_arrived(&candidate) {
                return GateVerdict::Delivered;
            }
        }
        self.last_sent = Some((now, to));
        diversion.unwrap_or(GateVerdict::Send)
    }

    fn stalled(&self) -> LaneSet {
        let is_stalled =
            |refusing: &RefusingDestination| refusing.outage.is_on(self.now) && self.now > refusing.since + STALLED;
        self.lanes
            .owners()
            .filter(|(_, to)| self.refusing.get(to).is_some_and(is_stalled))
            .map(|(lane, _)| lane)
            .collect()
    }
}
