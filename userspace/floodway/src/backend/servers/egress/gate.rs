//! Chooses a server for each message when its turn comes, or has it wait where it holds up no other server's.

use super::server::{Outlet, Server, ServerId};
use super::udp::UdpRoute;
use crate::backend::lanes::{LaneClaim, LaneTable};
use crate::transport::XskSockets;
use floodway_engine::forward::{Balance, Balancer, Choice, Member};
use floodway_engine::{BATCH, Engine, Gate, GateCandidate, GateVerdict, LaneSet, Origin, Packet, Rate, Ticket};
use floodway_xdp::MAX_PORTS;

/// Nanoseconds until a server that lacks room, and not pace, is asked again.
const RECHECK: u64 = 1_000_000;

/// Whom the messages in a lane wait for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LaneOwner {
    Server(ServerId),
    /// Any server for terminals of this IP version, on this port.
    AnyServer {
        is_v6: bool,
        port: u16,
    },
}

/// What becomes of a message that the gate has let through. Servers go by their place in the list.
pub(super) enum Dispatch {
    /// With a ticket if its reply is to be timed.
    Udp(usize, UdpRoute, Option<Ticket>),
    Stream(usize),
    /// No server could ever take it.
    Drop,
}

/// By interface, how many more frames its AF_XDP socket takes in this round.
type LinkRoom = [usize; MAX_PORTS];

pub(super) struct ServerGate {
    pub balancer: Balancer<Server>,
    /// The backend's.
    pub rate: Rate,
    /// For each message of this round, in order.
    pub cleared: Vec<Dispatch>,
    pub now: u64,
    /// When what was held in this round is worth another try.
    pub next_check: Option<u64>,
    lanes: LaneTable<LaneOwner>,
    link_room: LinkRoom,
}

/// Whether a server could take a message now, whatever its pace.
#[inline]
fn has_room(server: &Server, link_room: &LinkRoom, now: u64) -> bool {
    match &server.outlet {
        Outlet::Udp(outlet) => outlet.is_ready(now) && outlet.interface().is_none_or(|it| link_room[it] > 0),
        Outlet::Stream(connection) => connection.as_ref().is_some_and(|connection| connection.has_room()),
    }
}

/// With one, the messages for other ports may have another server.
fn has_closed_port(server: &Server) -> bool {
    server.udp().is_some_and(|outlet| !outlet.closed_ports.is_empty())
}

impl ServerGate {
    pub(super) fn new(balance: Balance) -> Self {
        Self {
            balancer: Balancer::new(balance),
            rate: Rate::Unlimited,
            cleared: Vec::with_capacity(BATCH),
            now: 0,
            next_check: None,
            lanes: LaneTable::new(),
            link_room: [0; _],
        }
    }

    /// None once it has been removed.
    pub(super) fn member(&mut self, id: ServerId) -> Option<&mut Member<Server>> {
        self.balancer.members.iter_mut().find(|member| member.server.id == id)
    }

    pub(super) fn note_sockets(&mut self, sockets: &XskSockets<'_>) {
        for interface in self.balancer.members.iter().filter_map(|member| member.server.udp()?.interface()) {
            self.link_room[interface] = sockets.room(interface);
        }
    }

    pub(super) fn begin(&mut self, engine: &mut Engine, now: u64) {
        for (id, ticket, outcome) in engine.outcomes() {
            self.member(id).into_iter().for_each(|member| member.note_outcome(ticket, outcome));
        }
        self.now = now;
        self.next_check = None;
        self.cleared.clear();
        self.balancer.begin_round(now);
    }

    pub(super) fn tick(&mut self, engine: &Engine, now: u64) {
        self.lanes.release(engine.lanes_in_use(), now);
        self.rate = engine.rate();
        self.set_rates();
        self.balancer.members.iter_mut().for_each(|member| member.tick(now));
    }

    pub(super) fn set_rates(&mut self) {
        for member in &mut self.balancer.members {
            member.set_rate(member.server.own_rate.unwrap_or(self.rate));
        }
    }

    /// Takes a place for a message at a server that has room. None if its flow table has none.
    #[inline]
    fn admit(&mut self, place: usize, packet: &Packet<'_>, priority: usize, arrived: u64) -> Option<Dispatch> {
        let member = &mut self.balancer.members[place];
        match &mut member.server.outlet {
            Outlet::Udp(outlet) => {
                let route = outlet.admit(packet, priority, self.now)?;
                if let Some(interface) = outlet.interface() {
                    self.link_room[interface] -= 1;
                }
                Some(Dispatch::Udp(place, route, member.count_sent(packet.source(), priority, arrived, self.now)))
            }
            Outlet::Stream(connection) => {
                connection.as_mut()?.reserve(packet.declared_len());
                Some(Dispatch::Stream(place))
            }
        }
    }

    fn hold(&mut self, place: usize, origin: Origin) -> GateVerdict {
        let Self { balancer, link_room, now, .. } = self;
        let member = &mut balancer.members[place];
        let owner = LaneOwner::Server(member.server.id);
        let due = Some(member.due()).filter(|due| due > now).unwrap_or(*now + RECHECK);
        self.next_check = Some(due.min(self.next_check.unwrap_or(u64::MAX)));
        let holds_up_others = balancer.holds_up_others(place, *now, |server| has_room(server, link_room, *now))
            || balancer.members.iter().any(|member| has_closed_port(&member.server));
        if !holds_up_others {
            return GateVerdict::Wait;
        }
        if let Origin::Spool { moving } = origin {
            let is_moving = self.lanes.of(owner).is_some_and(|lane| moving.contains(lane));
            balancer.members[place].server.return_delay.note_held(is_moving, *now);
        }
        self.lanes.hold(owner, LaneClaim::Stalled, origin, *now)
    }
}

impl Gate for ServerGate {
    fn check(&mut self, GateCandidate { frame, priority, arrived, origin }: GateCandidate<'_>) -> GateVerdict {
        let now = self.now;
        let packet = Packet::parse(frame).or_else(|_| Packet::parse_start(frame)).expect("it has been ranked");
        let terminal = packet.source();
        let port = packet.destination_port();
        let is_open = |server: &Server| server.udp().is_none_or(|outlet| outlet.is_open(port));
        let place = match self.balancer.choose(terminal, now, is_open, |server| has_room(server, &self.link_room, now))
        {
            Choice::Send(place) => place,
            Choice::Wait(place) => return self.hold(place, origin),
            Choice::NoneIsUp => {
                let any = LaneOwner::AnyServer { is_v6: terminal.is_ipv6(), port };
                return self.lanes.hold(any, LaneClaim::Stalled, origin, now);
            }
            Choice::WrongFamily => {
                self.cleared.push(Dispatch::Drop);
                return GateVerdict::Send;
            }
        };
        if !self.lanes.is_empty()
            && let Some(verdict) =
                self.lanes.keep_order(LaneOwner::Server(self.balancer.members[place].server.id), origin)
        {
            return verdict;
        }
        let Some(dispatch) = self.admit(place, &packet, priority, arrived) else {
            // Another terminal may have a flow already.
            return match self.hold(place, origin) {
                GateVerdict::Wait => GateVerdict::Skip,
                verdict => verdict,
            };
        };
        let member = &mut self.balancer.members[place];
        member.spend(frame.len(), now);
        self.cleared.push(dispatch);
        GateVerdict::Send
    }

    fn stalled(&self) -> LaneSet {
        let is_stalled = |owner| {
            let LaneOwner::Server(id) = owner else { return true };
            let mut servers = self.balancer.members.iter().map(|member| &member.server);
            servers.any(|server| server.id == id && server.return_delay.is_too_long(self.now))
        };
        self.lanes.owners().filter(|&(_, owner)| is_stalled(owner)).map(|(lane, _)| lane).collect()
    }
}
