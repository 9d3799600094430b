//! Which server gets a message, and how fast each may be sent to.

use crate::auto_rate::{Outcome, PaceReport, Ticket};
use crate::queue::{Pace, new_paid_until};
use crate::settings::Rate;
use std::net::IpAddr;

/// Nanoseconds in which a server that has returned gets back all its terminals and all its pace.
pub const GENTLE_START: u64 = 5_000_000_000;
/// The part of its pace that it starts with.
const LEAST_PACE: f64 = 0.1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Balance {
    /// A terminal stays with one server.
    #[default]
    Hash,
    /// Each message goes to the next server that has room.
    Spread,
    /// All go to the first server that is up.
    Failover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerState {
    /// The gateway has just started. The server's terminals wait for the first word on it, so that they need not move.
    Unknown,
    Up,
    Down,
}

/// What [`Balancer::choose`] says of a message. Servers go by their place in the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Send(usize),
    /// The message is this server's, which has no room.
    Wait(usize),
    /// Every server that could take it is down, paused, or closed on its port.
    NoneIsUp,
    /// No server could ever take it.
    WrongFamily,
}

/// One server, with whatever its user keeps for it.
pub struct Member<T> {
    pub server: T,
    seed: u64,
    /// Whether it takes only IPv6 terminals, or only IPv4 ones.
    only_v6: Option<bool>,
    state: ServerState,
    is_paused: bool,
    returned_at: Option<u64>,
    pace: Pace,
    /// What the pace allows in this round, once that has been asked.
    budget: Option<i64>,
    /// The units that messages have cost since the pace was last paid, and the last one's length and time.
    unpaid: f64,
    last_sent: Option<(usize, u64)>,
    /// Whether a message has come for it in this round.
    is_wanted: bool,
}

/// The finaliser of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

#[inline]
fn hash(terminal: IpAddr) -> u64 {
    match terminal {
        IpAddr::V4(address) => mix(address.to_bits().into()),
        IpAddr::V6(address) => mix(mix((address.to_bits() >> 64) as u64) ^ address.to_bits() as u64),
    }
}

impl<T> Member<T> {
    /// Only its `name` decides which terminals are its own. So all gateways agree, whatever their version.
    pub fn new(name: &str, only_v6: Option<bool>, state: ServerState, server: T) -> Self {
        Self {
            server,
            seed: name.bytes().fold(0, |seed, byte| mix(seed ^ u64::from(byte))),
            only_v6,
            state,
            is_paused: false,
            returned_at: None,
            pace: Pace::new(new_paid_until()),
            budget: None,
            unpaid: 0.0,
            last_sent: None,
            is_wanted: false,
        }
    }

    pub fn state(&self) -> ServerState {
        self.state
    }

    pub fn set_state(&mut self, state: ServerState, now: u64) {
        if (self.state, state) == (ServerState::Down, ServerState::Up) {
            self.returned_at = Some(now);
        }
        self.state = state;
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// A paused server's terminals go to the others.
    pub fn set_paused(&mut self, is_paused: bool, now: u64) {
        if self.is_paused && !is_paused {
            self.returned_at = Some(now);
        }
        self.is_paused = is_paused;
    }

    pub fn set_rate(&mut self, rate: Rate) {
        self.settle();
        self.pace.set_rate(rate);
    }

    /// Whether messages leave for it, as its pace allows.
    pub fn is_in_service(&self) -> bool {
        self.state == ServerState::Up && !self.is_paused
    }

    /// When its pace next allows a message. The time may have passed.
    pub fn due(&mut self) -> u64 {
        self.settle();
        self.pace.due(0)
    }

    /// Pays for a message of `len` bytes.
    #[inline]
    pub fn spend(&mut self, len: usize, now: u64) {
        let units = self.pace.units_of(len) as f64;
        self.unpaid += if self.returned_at.is_none() { units } else { units / self.recovery(now).max(LEAST_PACE) };
        self.last_sent = Some((len, now));
    }

    /// Counts a request toward a rate that is learned. If that gives a ticket, the request's reply is to be timed.
    #[inline]
    pub fn count_sent(&mut self, terminal: IpAddr, priority: usize, arrived: u64, now: u64) -> Option<Ticket> {
        self.pace.count_sent(1, now)?;
        Some(self.pace.sample(priority, hash(terminal) as usize, arrived, now))
    }

    pub fn note_outcome(&mut self, ticket: Ticket, outcome: Outcome) {
        self.pace.note_outcome(ticket, outcome);
    }

    /// Call it every few milliseconds.
    pub fn tick(&mut self, now: u64) {
        self.pace.tick(now);
    }

    /// None unless its rate is learned.
    pub fn pace_report(&self) -> Option<PaceReport> {
        self.pace.report()
    }

    /// Pays the pace, once for many messages.
    fn settle(&mut self) {
        if let Some((len, now)) = self.last_sent.take() {
            self.pace.spend_units(self.unpaid as i64, len, now);
            self.unpaid = self.unpaid.fract();
            self.budget = None;
        }
    }

    /// How far its gentle start has come, from 0 to 1.
    fn recovery(&self, now: u64) -> f64 {
        self.returned_at.map_or(1.0, |since| (now.saturating_sub(since) as f64 / GENTLE_START as f64).min(1.0))
    }

    /// Whether what hashes to `score` has its turn to come back. Each terminal has one moment for that.
    fn takes_back(&self, score: u64, now: u64) -> bool {
        self.returned_at.is_none() || f64::from(score as u16) < self.recovery(now) * 65_536.0
    }

    fn could_take(&self, terminal: IpAddr) -> bool {
        self.only_v6.is_none_or(|v6| v6 == terminal.is_ipv6())
    }

    #[inline]
    fn has_room(&mut self, now: u64, has_room: impl Fn(&T) -> bool) -> bool {
        self.is_in_service()
            && has_room(&self.server)
            && *self.budget.get_or_insert_with(|| self.pace.budget(now)) > self.unpaid as i64
    }
}

pub struct Balancer<T> {
    /// In the order of the config.
    pub members: Vec<Member<T>>,
    balance: Balance,
    /// Counts the turns of [`Balance::Spread`].
    turn: usize,
}

impl<T> Balancer<T> {
    pub fn new(balance: Balance) -> Self {
        Self { members: Vec::new(), balance, turn: 0 }
    }

    /// Call it before each dequeue.
    pub fn begin_round(&mut self, now: u64) {
        for member in &mut self.members {
            member.settle();
            member.budget = None;
            member.returned_at.take_if(|since| now >= *since + GENTLE_START);
            if !std::mem::take(&mut member.is_wanted) {
                member.pace.note_idle();
            }
        }
    }

    /// `is_open` says whether a server listens for this message, and `has_room` whether it could take one now,
    /// whatever its pace.
    #[inline]
    pub fn choose(
        &mut self,
        terminal: IpAddr,
        now: u64,
        is_open: impl Fn(&T) -> bool,
        has_room: impl Fn(&T) -> bool,
    ) -> Choice {
        let takes_it = |server: &T| is_open(server) && has_room(server);
        let spread = if self.balance == Balance::Spread { self.next_with_room(terminal, now, takes_it) } else { None };
        let Some(server) = spread.or_else(|| self.server_of(terminal, now, is_open)) else {
            let has_any = self.members.iter().any(|member| member.could_take(terminal));
            return if has_any { Choice::NoneIsUp } else { Choice::WrongFamily };
        };
        let member = &mut self.members[server];
        member.is_wanted = true;
        if member.has_room(now, has_room) { Choice::Send(server) } else { Choice::Wait(server) }
    }

    /// Whether messages that wait for a server might keep others' from leaving.
    pub fn holds_up_others(&mut self, server: usize, now: u64, has_room: impl Fn(&T) -> bool) -> bool {
        let family = self.members[server].only_v6;
        let is_any_returning = self.members.iter().any(|member| member.returned_at.is_some());
        let has_own_terminals =
            self.balance == Balance::Hash || (self.balance == Balance::Failover && is_any_returning);
        self.members.iter_mut().enumerate().any(|(other, member)| {
            other != server && (has_own_terminals || member.only_v6 != family) && member.has_room(now, &has_room)
        })
    }

    /// Rendezvous hashing: a terminal belongs to the server with its highest score, so it moves only if that one goes
    /// or a higher one comes.
    #[inline]
    fn server_of(&self, terminal: IpAddr, now: u64, is_open: impl Fn(&T) -> bool) -> Option<usize> {
        let key = hash(terminal);
        let is_candidate = |(_, member): &(usize, &Member<T>)| {
            member.state != ServerState::Down
                && !member.is_paused
                && member.could_take(terminal)
                && is_open(&member.server)
        };
        let rank = |&(place, member): &(usize, &Member<T>)| {
            let score = mix(key ^ member.seed);
            (member.takes_back(score, now), if self.balance == Balance::Failover { !(place as u64) } else { score })
        };
        self.members.iter().enumerate().filter(is_candidate).max_by_key(rank).map(|(place, _)| place)
    }

    fn next_with_room(&mut self, terminal: IpAddr, now: u64, has_room: impl Fn(&T) -> bool) -> Option<usize> {
        let mut returning = None;
        for _ in 0..self.members.len() {
            self.turn = self.turn.wrapping_add(1);
            let place = self.turn % self.members.len();
            let member = &mut self.members[place];
            member.is_wanted = true;
            if !member.could_take(terminal) || !member.has_room(now, &has_room) {
                continue;
            } else if member.takes_back(mix(self.turn as u64), now) {
                return Some(place);
            }
            returning = Some(place);
        }
        returning
    }
}
