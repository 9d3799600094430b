//! Whether this host would take a message now: its address, a listener, and room in that listener's socket.

mod nat;
mod status;

use super::monitor::HostState;
use super::sockets::{FlowAddresses, ServiceSockets};
use super::unranked::UnrankedWindow;
use super::window::STALLED;
use crate::backend::MAX_DESTINATIONS;
use crate::backend::lanes::{LaneClaim, LaneTable};
use crate::backend::outage::Outage;
use crate::host::{KernelLookup, Mac, Route};
use floodway_engine::{BATCH, Gate, GateCandidate, GateVerdict, LaneSet, MAIN_LANE, Origin, Packet, join_fragments};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// In nanoseconds, like all that follow. How long a look at the routes is trusted.
const ROUTE_TRUST: u64 = 1_000_000;
/// How often a destination that takes nothing is tried.
const RETRY: u64 = 5_000_000;
/// A message that is younger than this is for the MAC address that its sender means now.
const FRESH: u64 = 1_000_000_000;
/// The time between messages from the disk, where neither a socket nor a rate sets their pace.
const UNOBSERVED_GAP: u64 = 200_000;

/// Why a destination takes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum HoldReason {
    NoAddress,
    NoListener,
    Vanishing,
}

/// What can own a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LaneOwner {
    Destination(SocketAddr),
    ServiceSocket(u64),
}

#[derive(Default)]
pub(super) struct Destination {
    /// Where NAT takes its messages, and when NAT may be asked again.
    translation: Option<SocketAddr>,
    next_nat_query: u64,
    /// A question that is not answered yet, and when it was asked.
    pub asked: Option<u64>,
    /// The route to its real address, and when that must be looked up again.
    route: Option<Route>,
    next_check: u64,
    was_local: bool,
    has_listened: bool,
    /// What holds its messages and since when, with the sender of the last one.
    hold_reason: Option<(HoldReason, u64, SocketAddr)>,
    /// The MAC address, not this host's, that fresh messages for it have passed to.
    passes_to: Option<Mac>,
    /// The last socket in whose lane its messages waited.
    waited_for: Option<u64>,
    pub outage: Outage,
    /// Messages in a row that were written and not seen to arrive.
    pub vanished: u32,
    last_sent: u64,
}

/// A message that the gate has let through.
#[derive(Clone, Copy)]
pub(super) struct ClearedRequest {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The cookie of the socket that is to get it. None if it only passes through this host.
    pub socket: Option<u64>,
    pub lane: usize,
    is_for_another_mac: bool,
}

impl ClearedRequest {
    pub(super) fn keeps_mac(&self) -> bool {
        self.is_for_another_mac
    }
}

pub(super) struct LocalGate {
    pub sockets: ServiceSockets,
    pub unranked: UnrankedWindow,
    pub destinations: HashMap<SocketAddr, Destination>,
    /// The flow of the probe that is out, with what its socket had unread before.
    pub probe: Option<(SocketAddr, FlowAddresses, u64)>,
    host: Arc<HostState>,
    lanes: LaneTable<LaneOwner>,
    cleared: Vec<ClearedRequest>,
    now: u64,
    /// When a message that was held in this round is worth another look.
    next_check: Option<u64>,
    /// A message has had to wait for a socket in this round.
    has_found_full: bool,
    next_unobserved: u64,
}

impl LocalGate {
    pub(super) fn new(host: Arc<HostState>, lookup: KernelLookup, unranked: UnrankedWindow) -> Self {
        Self {
            unranked,
            sockets: ServiceSockets::new(host.clone(), lookup),
            destinations: HashMap::with_capacity(2 * MAX_DESTINATIONS),
            probe: None,
            host,
            lanes: LaneTable::new(),
            cleared: Vec::with_capacity(BATCH),
            now: 0,
            next_check: None,
            has_found_full: false,
            next_unobserved: 0,
        }
    }

    /// Starts a round of the worker's loop.
    pub(super) fn begin(&mut self, now: u64) {
        self.now = now;
        self.next_check = None;
        self.cleared.clear();
        self.take_nat_answers();
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    pub(super) fn next_check(&self) -> Option<u64> {
        self.next_check
    }

    /// What it has let through in this round, in order.
    pub(super) fn cleared(&self) -> &[ClearedRequest] {
        &self.cleared
    }

    fn check_again_at(&mut self, time: u64) {
        self.next_check = Some(self.next_check.map_or(time, |earlier| earlier.min(time)));
    }

    /// Looks up whether a destination's address is this host's, and remembers it.
    pub(super) fn is_local(&mut self, to: SocketAddr) -> bool {
        let route = self.sockets.route(self.after_nat(to).ip());
        if let Some(destination) = self.destinations.get_mut(&to) {
            destination.route = Some(route);
            destination.next_check = self.now + ROUTE_TRUST;
            destination.was_local |= route == Route::Local;
        }
        route == Route::Local
    }

    /// The lane in which a message that is taken back goes ahead of the rest of its flow.
    pub(super) fn lane_for_retry(&self, cleared: &ClearedRequest) -> usize {
        let own = cleared.socket.and_then(|socket| self.lanes.of(LaneOwner::ServiceSocket(socket)));
        let origin = self.lanes.owners().map(|(lane, _)| lane).find(|&lane| lane == cleared.lane);
        own.or(origin).or_else(|| self.lanes.of(LaneOwner::Destination(cleared.to))).unwrap_or(MAIN_LANE)
    }

    fn destination(&mut self, to: SocketAddr) -> &mut Destination {
        if self.destinations.len() >= MAX_DESTINATIONS && !self.destinations.contains_key(&to) {
            let is_recent = |destination: &Destination| self.now < destination.last_sent + FRESH;
            let has_lane = |to: &SocketAddr| self.lanes.of(LaneOwner::Destination(*to)).is_some();
            let mut room = MAX_DESTINATIONS / 2;
            self.destinations.retain(|to, destination| {
                let is_kept = has_lane(to) || (room > 0 && destination.has_listened && is_recent(destination));
                room = room.saturating_sub(is_kept.into());
                is_kept
            });
        }
        self.destinations.entry(to).or_default()
    }

    /// Whether the host would route a destination's messages on, to a container or to another network.
    fn is_routed_on(&self, to: SocketAddr) -> bool {
        let destination = &self.destinations[&to];
        let Some(Route::Via(interface)) = destination.route else { return false };
        let goes_back = [&self.host.index, &self.host.controller].iter().any(|own| own.load(Relaxed) == interface);
        let forwards = self.host.forwards[usize::from(to.is_ipv6())].load(Relaxed);
        destination.translation.is_some() || (forwards && !goes_back && !destination.was_local)
    }

    /// Writes a copy of a message that stays in its queue.
    fn write_copy(&self, candidate: &mut GateCandidate<'_>) {
        let mut copy = candidate.frame.to_vec();
        join_fragments(&mut copy, 0);
        self.host.write_with(|tap| _ = tap.write(&mut copy, false));
    }

    /// Writes a copy of a message that is held for an outage, if one is due.
    fn probe(&mut self, candidate: &mut GateCandidate<'_>, from: SocketAddr, to: SocketAddr, has_earlier: bool) {
        let now = self.now;
        let flow = (from, self.after_nat(to));
        let is_free = self.probe.is_none();
        let outage = &mut self.destination(to).outage;
        if is_free && outage.is_on(now) && outage.should_probe(candidate, from.ip(), has_earlier, now) {
            self.probe = Some((to, flow, self.sockets.query(flow).map_or(0, |level| level.unread)));
            self.write_copy(candidate);
        }
    }

    fn hold(&mut self, from: SocketAddr, to: SocketAddr, hold_reason: HoldReason, origin: Origin) -> GateVerdict {
        let now = self.now;
        self.check_again_at(now + RETRY);
        let destination = self.destination(to);
        let since = destination.hold_reason.map_or(now, |(_, since, _)| since);
        destination.hold_reason = Some((hold_reason, since, from));
        let claim = if destination.was_local { LaneClaim::Stalled } else { LaneClaim::Unknown };
        match self.former_lane(to).filter(|_| origin == Origin::Lane(MAIN_LANE)) {
            Some(lane) => GateVerdict::Divert { lane, whole_destination: false },
            None => self.lanes.hold_destination(LaneOwner::Destination(to), claim, origin, now),
        }
    }

    /// The lane of a socket that no longer gets a destination's messages. Later ones go through it too, to keep order.
    fn former_lane(&self, to: SocketAddr) -> Option<usize> {
        let destination = self.destinations.get(&to).filter(|_| !self.lanes.is_empty())?;
        let is_former = |socket: &u64| destination.hold_reason.is_some() || self.sockets.get(*socket).is_none();
        self.lanes.of(LaneOwner::ServiceSocket(destination.waited_for.filter(is_former)?))
    }

    fn send(&mut self, cleared: ClearedRequest) -> GateVerdict {
        let now = self.now;
        self.destination(cleared.to).last_sent = now;
        self.cleared.push(cleared);
        GateVerdict::Send
    }

    /// For a message whose receiver is out of sight.
    fn send_unobserved(&mut self, cleared: ClearedRequest, origin: Origin) -> GateVerdict {
        self.destination(cleared.to).hold_reason = None;
        if matches!(origin, Origin::Spool { .. }) && !self.host.is_paced.load(Relaxed) {
            if self.now < self.next_unobserved {
                self.check_again_at(self.next_unobserved);
                return GateVerdict::Skip;
            }
            self.next_unobserved = self.now + UNOBSERVED_GAP;
        }
        self.send(cleared)
    }

    /// For a message whose destination has a listener.
    fn check_socket(
        &mut self,
        mut candidate: GateCandidate<'_>,
        mut cleared: ClearedRequest,
        flow: FlowAddresses,
    ) -> GateVerdict {
        let ClearedRequest { from, to, .. } = cleared;
        let now = self.now;
        let origin = candidate.origin;
        let Some(socket) = self.sockets.find(flow, now) else {
            self.try_nat(&mut candidate, from, to, HoldReason::NoListener);
            return self.hold(from, to, HoldReason::NoListener, origin);
        };
        let level = socket.window.level();
        let destination = self.destinations.get_mut(&to).expect("it was just looked up");
        destination.has_listened = true;
        if destination.outage.is_on(now) {
            self.probe(&mut candidate, from, to, false);
            return self.hold(from, to, HoldReason::Vanishing, origin);
        }
        destination.hold_reason = None;

        let owner = LaneOwner::ServiceSocket(level.cookie);
        let own_lane = self.lanes.of(owner);
        if let (Some(lane), Origin::Lane(from)) = (own_lane, origin)
            && lane != from
        {
            return GateVerdict::Divert { lane, whole_destination: false };
        } else if let Some(verdict) = self.lanes.keep_order(owner, origin) {
            return verdict;
        }
        if !socket.window.is_stalled(now) && self.unranked.protect(level, now) {
            socket.next_check = now;
            self.check_again_at(now);
            return GateVerdict::Wait;
        }
        if socket.window.admit(candidate.frame.len(), candidate.priority == 0, now) {
            cleared.socket = Some(level.cookie);
            return self.send(cleared);
        }
        let claim = if socket.window.is_stalled(now) { LaneClaim::Stalled } else { LaneClaim::Busy };
        let next_check = socket.next_check;
        self.has_found_full |= claim == LaneClaim::Busy;
        destination.waited_for = Some(level.cookie);
        self.check_again_at(next_check);
        // With one socket, no message could go where this one cannot.
        let is_only = self.host.listeners.load(Relaxed) <= 1 && flow.1 == to;
        if is_only && claim == LaneClaim::Busy { GateVerdict::Wait } else { self.lanes.hold(owner, claim, origin, now) }
    }

    /// Ends a round of the worker's loop.
    pub(super) fn end(&mut self) {
        self.unranked.update(&mut self.sockets, self.cleared.len(), std::mem::take(&mut self.has_found_full), self.now);
    }

    /// Frees lanes, and looks at the owners of the others: their messages may all be on disk, where no check sees them.
    pub(super) fn tick(&mut self, in_use: LaneSet) {
        self.lanes.release(in_use, self.now);
        self.unranked.read_counts(self.now);
        self.sockets.refresh_full(self.now);
        for (_, owner) in self.lanes.owners() {
            match owner {
                LaneOwner::ServiceSocket(cookie) => drop(self.sockets.refresh(cookie, self.now)),
                LaneOwner::Destination(to) => {
                    let Some((_, _, from)) = self.destination(to).hold_reason else { continue };
                    let is_open = self.is_local(to) && self.sockets.query((from, self.after_nat(to))).is_some();
                    let now = self.now;
                    let destination = self.destination(to);
                    destination.hold_reason.take_if(|_| is_open && !destination.outage.is_on(now));
                }
            }
        }
    }
}

impl Gate for LocalGate {
    fn check(&mut self, mut candidate: GateCandidate<'_>) -> GateVerdict {
        let Ok(packet) = Packet::parse_start(candidate.frame) else { unreachable!("it was parsed on arrival") };
        let floodway_engine::Envelope { from, to, .. } = packet.envelope();
        let now = self.now;
        let origin = candidate.origin;
        let as_if = match (self.former_lane(to), origin) {
            (Some(lane), Origin::Lane(MAIN_LANE)) => return GateVerdict::Divert { lane, whole_destination: false },
            (Some(lane), Origin::Lane(from)) if from == lane => Origin::Lane(MAIN_LANE),
            _ => origin,
        };
        let mac = candidate.frame.first_chunk().copied().filter(|_| self.host.is_foreign(candidate.frame));
        if mac.is_some() && now < candidate.arrived + FRESH {
            self.destination(to).passes_to = mac;
        }
        if let Some(verdict) = self.lanes.keep_order(LaneOwner::Destination(to), as_if) {
            self.probe(&mut candidate, from, to, true);
            return verdict;
        }
        let destination = self.destination(to);
        if destination.outage.has_arrived(&candidate) {
            return GateVerdict::Delivered;
        }
        let real = destination.translation.unwrap_or(to);
        let is_for_another_host = !destination.was_local && mac.is_some() && mac == destination.passes_to;
        let is_local =
            if now < destination.next_check { destination.route == Some(Route::Local) } else { self.is_local(to) };
        let lane = if let Origin::Lane(lane) = origin { lane } else { MAIN_LANE };
        let cleared = ClearedRequest { from, to, socket: None, lane, is_for_another_mac: false };
        if is_local {
            self.check_socket(candidate, cleared, (from, real))
        } else if self.is_routed_on(to) {
            self.send_unobserved(cleared, origin)
        } else if is_for_another_host {
            // For a macvlan in a container, or a host behind a bridge.
            self.send_unobserved(ClearedRequest { is_for_another_mac: true, ..cleared }, origin)
        } else {
            self.try_nat(&mut candidate, from, to, HoldReason::NoAddress);
            self.hold(from, to, HoldReason::NoAddress, origin)
        }
    }

    fn stalled(&self) -> LaneSet {
        let is_stalled = |&(_, owner): &(usize, LaneOwner)| match owner {
            LaneOwner::Destination(to) => {
                let hold_reason = self.destinations.get(&to).and_then(|destination| destination.hold_reason);
                hold_reason.is_some_and(|(_, since, _)| self.now > since + STALLED)
            }
            LaneOwner::ServiceSocket(cookie) => {
                self.sockets.get(cookie).is_some_and(|it| it.window.is_stalled(self.now))
            }
        };
        self.lanes.owners().filter(is_stalled).map(|(lane, _)| lane).collect()
    }
}
