//! Whether this host would take a message now: its address, a listener, and room in that listener's socket.

use super::monitor::Host;
use super::sockets::{Flow, Socket, Sockets};
use crate::gateway::destinations::{Claim, Condition, Lanes, MAX_DESTINATIONS, Outage};
use crate::host::{Lookup, Mac, Route};
use floodway_engine::{BATCH, Candidate, Gate, LaneSet, MAIN_LANE, Origin, Packet, Verdict};
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// In nanoseconds, like all that follow. How long a look at the routes is trusted.
const ROUTE_TRUST: u64 = 1_000_000;
/// How often a destination that takes nothing is tried.
const RETRY: u64 = 5_000_000;
/// How long a destination or socket must take nothing to count as stalled, and a socket to count as not read.
const STALLED: u64 = 500_000_000;
const UNREAD: u64 = 5_000_000_000;
/// How often NAT is asked about a destination that it translates, and tried for a closed port that it does not.
const NAT_RECHECK: u64 = 100_000_000;
const NAT_RETRY: u64 = 1_000_000_000;
/// A socket that was used this lately shows that the service is more than the one that is not read.
const IN_USE: u64 = 60_000_000_000;
/// A message that is younger than this is for the MAC address that its sender means now.
const FRESH: u64 = 1_000_000_000;
/// The time between messages from the disk, where neither a socket nor a rate sets their pace.
const BLIND_GAP: u64 = 200_000;

/// Why a destination takes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Obstacle {
    NoAddress,
    NoListener,
    Vanishing,
}

/// What can own a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    Destination(SocketAddr),
    Socket(u64),
}

#[derive(Default)]
pub(super) struct Destination {
    /// Where NAT takes its messages, and when NAT may be asked again.
    translation: Option<SocketAddr>,
    next_question: u64,
    /// A question that is not answered yet, and when it was asked.
    pub asked: Option<u64>,
    /// The route to its real address, and when that must be looked up again.
    route: Option<Route>,
    next_look: u64,
    was_local: bool,
    has_listened: bool,
    /// What holds its messages and since when, with the sender of the last one.
    obstacle: Option<(Obstacle, u64, SocketAddr)>,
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
pub(super) struct Leaving {
    pub from: SocketAddr,
    pub to: SocketAddr,
    /// The cookie of the socket that is to get it. None if it only passes through this host.
    pub socket: Option<u64>,
    pub lane: usize,
    is_for_another_mac: bool,
}

impl Leaving {
    pub(super) fn keeps_mac(&self) -> bool {
        self.is_for_another_mac
    }
}

pub(super) struct LocalGate {
    pub sockets: Sockets,
    pub destinations: HashMap<SocketAddr, Destination>,
    /// The flow of the probe that is out, with what its socket had unread before.
    pub probe: Option<(SocketAddr, Flow, u64)>,
    host: Arc<Host>,
    lanes: Lanes<Owner>,
    leaving: Vec<Leaving>,
    now: u64,
    /// When a message that was held in this round is worth another look.
    next_look: Option<u64>,
    next_blind: u64,
}

impl LocalGate {
    pub(super) fn new(host: Arc<Host>, lookup: Lookup) -> Self {
        Self {
            sockets: Sockets::new(host.clone(), lookup),
            destinations: HashMap::with_capacity(2 * MAX_DESTINATIONS),
            probe: None,
            host,
            lanes: Lanes::new(),
            leaving: Vec::with_capacity(BATCH),
            now: 0,
            next_look: None,
            next_blind: 0,
        }
    }

    /// Starts a round of the worker's loop.
    pub(super) fn begin(&mut self, now: u64) {
        self.now = now;
        self.next_look = None;
        self.leaving.clear();
        while let Some((to, translation)) = self.host.answers.pop() {
            let Some(destination) = self.destinations.get_mut(&to) else { continue };
            destination.asked = None;
            if std::mem::replace(&mut destination.translation, translation) != translation {
                destination.next_look = 0;
                destination.vanished = 0;
                // The message that showed the way has arrived, unless it met a closed port.
                let is_closed = |real: SocketAddr| {
                    self.sockets.route(real.ip()) == Route::Local && self.sockets.ask((real, real)).is_none()
                };
                if destination.obstacle.is_some() && !is_closed(translation.unwrap_or(to)) {
                    destination.outage.note_arrival(now);
                }
            }
        }
    }

    pub(super) fn now(&self) -> u64 {
        self.now
    }

    pub(super) fn next_look(&self) -> Option<u64> {
        self.next_look
    }

    /// What it has let through in this round, in order.
    pub(super) fn leaving(&self) -> &[Leaving] {
        &self.leaving
    }

    fn look_again_at(&mut self, time: u64) {
        self.next_look = Some(self.next_look.map_or(time, |earlier| earlier.min(time)));
    }

    /// Where a destination's messages really go.
    pub(super) fn real(&self, to: SocketAddr) -> SocketAddr {
        self.destinations.get(&to).and_then(|destination| destination.translation).unwrap_or(to)
    }

    /// Asks what NAT has made of a flow that was just written, unless that was asked lately.
    pub(super) fn ask_nat(&mut self, from: SocketAddr, to: SocketAddr) {
        let Some(destination) = self.destinations.get_mut(&to) else { return };
        let may_translate = destination.translation.is_some() || self.host.has_nat.load(Relaxed);
        if may_translate && self.now >= destination.next_question && self.host.ask_nat(from, to) {
            destination.asked = Some(self.now);
            destination.next_question = self.now + NAT_RECHECK;
        }
    }

    /// Looks up whether a destination's address is this host's, and remembers it.
    pub(super) fn is_local(&mut self, to: SocketAddr) -> bool {
        let route = self.sockets.route(self.real(to).ip());
        if let Some(destination) = self.destinations.get_mut(&to) {
            destination.route = Some(route);
            destination.next_look = self.now + ROUTE_TRUST;
            destination.was_local |= route == Route::Local;
        }
        route == Route::Local
    }

    /// The lane in which a message that is taken back goes ahead of the rest of its flow.
    pub(super) fn lane_for_retry(&self, leaving: &Leaving) -> usize {
        let own = leaving.socket.and_then(|socket| self.lanes.of(Owner::Socket(socket)));
        let origin = self.lanes.owners().map(|(lane, _)| lane).find(|&lane| lane == leaving.lane);
        own.or(origin).or_else(|| self.lanes.of(Owner::Destination(leaving.to))).unwrap_or(MAIN_LANE)
    }

    fn destination(&mut self, to: SocketAddr) -> &mut Destination {
        if self.destinations.len() >= MAX_DESTINATIONS && !self.destinations.contains_key(&to) {
            let is_recent = |destination: &Destination| self.now < destination.last_sent + FRESH;
            let has_lane = |to: &SocketAddr| self.lanes.of(Owner::Destination(*to)).is_some();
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
    fn write_copy(&self, candidate: &mut Candidate<'_>) {
        self.host.write_with(|tap| _ = tap.write(candidate.frame, false));
    }

    /// NAT may take messages elsewhere, which only shows once one has been written.
    fn try_nat(&mut self, candidate: &mut Candidate<'_>, from: SocketAddr, to: SocketAddr, obstacle: Obstacle) {
        let now = self.now;
        let has_nat = self.host.has_nat.load(Relaxed);
        let destination = self.destination(to);
        if !has_nat && destination.translation.take().is_some() {
            destination.next_look = 0;
        }
        // Where a listener has been, it is more likely restarting than moved. Each try earns the terminal an ICMP error.
        let has_waited = destination.obstacle.is_some_and(|(_, since, _)| now > since + 2 * NAT_RETRY);
        let pause = match obstacle {
            // A host that forwards would pass each copy on to whoever has the address.
            Obstacle::NoAddress => (!destination.was_local).then_some(60 * NAT_RETRY),
            _ if destination.has_listened => has_waited.then_some(10 * NAT_RETRY),
            _ => Some(NAT_RETRY),
        };
        if let Some(pause) = pause.filter(|_| has_nat && now >= destination.next_question) {
            destination.outage.start_probe(candidate, from.ip(), now);
            self.write_copy(candidate);
            self.ask_nat(from, to);
            self.destination(to).next_question = now + pause;
        }
    }

    /// Writes a copy of a message that is held for an outage, if one is due.
    fn probe(&mut self, candidate: &mut Candidate<'_>, from: SocketAddr, to: SocketAddr, has_earlier: bool) {
        let now = self.now;
        let flow = (from, self.real(to));
        let is_free = self.probe.is_none();
        let outage = &mut self.destination(to).outage;
        if is_free && outage.is_on(now) && outage.should_probe(candidate, from.ip(), has_earlier, now) {
            self.probe = Some((to, flow, self.sockets.ask(flow).map_or(0, |level| level.unread)));
            self.write_copy(candidate);
        }
    }

    fn hold(&mut self, from: SocketAddr, to: SocketAddr, obstacle: Obstacle, origin: Origin) -> Verdict {
        let now = self.now;
        self.look_again_at(now + RETRY);
        let destination = self.destination(to);
        let since = destination.obstacle.map_or(now, |(_, since, _)| since);
        destination.obstacle = Some((obstacle, since, from));
        let claim = if destination.was_local { Claim::Stalled } else { Claim::Unknown };
        match self.former_lane(to).filter(|_| origin == Origin::Lane(MAIN_LANE)) {
            Some(lane) => Verdict::Divert { lane, whole_destination: false },
            None => self.lanes.hold_destination(Owner::Destination(to), claim, origin, now),
        }
    }

    /// The lane of a socket that no longer gets a destination's messages. Later ones go through it too, to keep order.
    fn former_lane(&self, to: SocketAddr) -> Option<usize> {
        let destination = self.destinations.get(&to).filter(|_| !self.lanes.is_empty())?;
        let is_former = |socket: &u64| destination.obstacle.is_some() || self.sockets.get(*socket).is_none();
        self.lanes.of(Owner::Socket(destination.waited_for.filter(is_former)?))
    }

    fn send(&mut self, leaving: Leaving) -> Verdict {
        let now = self.now;
        self.destination(leaving.to).last_sent = now;
        self.leaving.push(leaving);
        Verdict::Send
    }

    /// For a message whose receiver is out of sight.
    fn send_blind(&mut self, leaving: Leaving, origin: Origin) -> Verdict {
        self.destination(leaving.to).obstacle = None;
        if matches!(origin, Origin::Spool { .. }) && !self.host.is_paced.load(Relaxed) {
            if self.now < self.next_blind {
                self.look_again_at(self.next_blind);
                return Verdict::Skip;
            }
            self.next_blind = self.now + BLIND_GAP;
        }
        self.send(leaving)
    }

    /// For a message whose destination has a listener.
    fn check_socket(&mut self, mut candidate: Candidate<'_>, mut leaving: Leaving, flow: Flow) -> Verdict {
        let Leaving { from, to, .. } = leaving;
        let now = self.now;
        let origin = candidate.origin;
        let Some(socket) = self.sockets.find(flow, now) else {
            self.try_nat(&mut candidate, from, to, Obstacle::NoListener);
            return self.hold(from, to, Obstacle::NoListener, origin);
        };
        let level = socket.window.level();
        let destination = self.destinations.get_mut(&to).expect("it was just looked up");
        destination.has_listened = true;
        if destination.outage.is_on(now) {
            self.probe(&mut candidate, from, to, false);
            return self.hold(from, to, Obstacle::Vanishing, origin);
        }
        destination.obstacle = None;

        let owner = Owner::Socket(level.cookie);
        let own_lane = self.lanes.of(owner);
        if let (Some(lane), Origin::Lane(from)) = (own_lane, origin)
            && lane != from
        {
            return Verdict::Divert { lane, whole_destination: false };
        } else if let Some(verdict) = self.lanes.keep_order(owner, origin) {
            return verdict;
        }
        if socket.window.admit(candidate.frame.len(), candidate.priority == 0, now) {
            leaving.socket = Some(level.cookie);
            return self.send(leaving);
        }
        let claim = if socket.window.full_for(now) > STALLED { Claim::Stalled } else { Claim::Busy };
        let next_look = socket.next_look;
        destination.waited_for = Some(level.cookie);
        self.look_again_at(next_look);
        // With one socket, no message could go where this one cannot.
        let is_only = self.host.listeners.load(Relaxed) <= 1 && flow.1 == to;
        if is_only && claim == Claim::Busy { Verdict::Wait } else { self.lanes.hold(owner, claim, origin, now) }
    }

    /// Frees lanes, and looks at the owners of the others: their messages may all be on disk, where no check sees them.
    pub(super) fn tend(&mut self, in_use: LaneSet) {
        self.lanes.release(in_use, self.now);
        self.sockets.look_at_full(self.now);
        for (_, owner) in self.lanes.owners() {
            match owner {
                Owner::Socket(cookie) => drop(self.sockets.look(cookie, self.now)),
                Owner::Destination(to) => {
                    let Some((_, _, from)) = self.destination(to).obstacle else { continue };
                    let is_open = self.is_local(to) && self.sockets.ask((from, self.real(to))).is_some();
                    let now = self.now;
                    let destination = self.destination(to);
                    destination.obstacle.take_if(|_| is_open && !destination.outage.is_on(now));
                }
            }
        }
    }

    /// `is_anything_read` says whether any socket of this host has been read lately.
    pub(super) fn condition(&self, is_anything_read: bool) -> Condition {
        let mut unreachable = Vec::new();
        for (_, owner) in self.lanes.owners() {
            unreachable.extend(match owner {
                Owner::Destination(to) => {
                    self.destinations.get(&to).and_then(|it| it.obstacle).map(|(obstacle, ..)| {
                        let cause = match obstacle {
                            Obstacle::NoAddress => "the address is not on this host",
                            Obstacle::NoListener => "nothing listens there",
                            Obstacle::Vanishing => "messages vanish before the socket",
                        };
                        (to, cause)
                    })
                }
                Owner::Socket(cookie) => {
                    let socket = self.sockets.get(cookie).filter(|socket| socket.window.full_for(self.now) > UNREAD);
                    socket.map(|socket| (socket.flow.1, "a socket there is not read"))
                }
            });
        }
        Condition { down: self.down(is_anything_read), unreachable }
    }

    /// An absent address is no reason: a health check may be what decides whether it comes back.
    fn down(&self, is_anything_read: bool) -> Option<String> {
        let Host { interface, ports, .. } = &*self.host;
        let is_open = |destination: &&Destination| destination.obstacle.is_none();
        let open = || self.destinations.values().filter(is_open);
        let is_vanishing = |(_, owner): (usize, Owner)| {
            let Owner::Destination(to) = owner else { return false };
            self.destinations.get(&to).and_then(|it| it.obstacle).is_some_and(|(it, ..)| it == Obstacle::Vanishing)
        };
        let is_unread = |socket: &Socket| socket.window.full_for(self.now) > UNREAD;
        let is_in_use = |socket: &Socket| !is_unread(socket) && self.now < socket.last_used + IN_USE;
        let is_unread = self.sockets.iter().any(is_unread) && !self.sockets.iter().any(is_in_use);
        if !self.host.has_carrier.load(Relaxed) {
            Some(format!("{interface:?} has no carrier"))
        } else if !self.host.is_aimed() {
            Some("its TAP device is down or gone".into())
        } else if self.host.listeners.load(Relaxed) == 0 && !open().any(|destination| destination.translation.is_some())
        {
            Some(format!("nothing listens on UDP ports {ports:?}"))
        } else if self.lanes.owners().any(is_vanishing) && open().all(|it| self.now > it.last_sent + UNREAD) {
            Some("messages vanish before its socket; look at the firewall and at rp_filter".into())
        } else {
            (is_unread && !is_anything_read).then(|| "it has stopped reading its socket".into())
        }
    }
}

impl Gate for LocalGate {
    fn check(&mut self, mut candidate: Candidate<'_>) -> Verdict {
        let Ok(packet) = Packet::parse(candidate.frame) else { unreachable!("it was parsed on arrival") };
        let floodway_engine::Envelope { from, to, .. } = packet.envelope();
        let now = self.now;
        let origin = candidate.origin;
        let as_if = match (self.former_lane(to), origin) {
            (Some(lane), Origin::Lane(MAIN_LANE)) => return Verdict::Divert { lane, whole_destination: false },
            (Some(lane), Origin::Lane(from)) if from == lane => Origin::Lane(MAIN_LANE),
            _ => origin,
        };
        let mac = candidate.frame.first_chunk().copied().filter(|_| self.host.is_foreign(candidate.frame));
        if mac.is_some() && now < candidate.arrived + FRESH {
            self.destination(to).passes_to = mac;
        }
        if let Some(verdict) = self.lanes.keep_order(Owner::Destination(to), as_if) {
            self.probe(&mut candidate, from, to, true);
            return verdict;
        }
        let destination = self.destination(to);
        if destination.outage.has_arrived(&candidate) {
            return Verdict::Delivered;
        }
        let real = destination.translation.unwrap_or(to);
        let is_for_another = !destination.was_local && mac.is_some() && mac == destination.passes_to;
        let is_local =
            if now < destination.next_look { destination.route == Some(Route::Local) } else { self.is_local(to) };
        let lane = if let Origin::Lane(lane) = origin { lane } else { MAIN_LANE };
        let leaving = Leaving { from, to, socket: None, lane, is_for_another_mac: false };
        if is_local {
            self.check_socket(candidate, leaving, (from, real))
        } else if self.is_routed_on(to) {
            self.send_blind(leaving, origin)
        } else if is_for_another {
            // For a macvlan in a container, or a host behind a bridge.
            self.send_blind(Leaving { is_for_another_mac: true, ..leaving }, origin)
        } else {
            self.try_nat(&mut candidate, from, to, Obstacle::NoAddress);
            self.hold(from, to, Obstacle::NoAddress, origin)
        }
    }

    fn stalled(&self) -> LaneSet {
        let is_stalled = |&(_, owner): &(usize, Owner)| match owner {
            Owner::Destination(to) => {
                let obstacle = self.destinations.get(&to).and_then(|destination| destination.obstacle);
                obstacle.is_some_and(|(_, since, _)| self.now > since + STALLED)
            }
            Owner::Socket(cookie) => self.sockets.get(cookie).is_some_and(|it| it.window.full_for(self.now) > STALLED),
        };
        self.lanes.owners().filter(is_stalled).map(|(lane, _)| lane).collect()
    }
}
