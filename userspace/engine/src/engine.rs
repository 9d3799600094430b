//! One backend's chains, thresholds, arbiter, pace and account, with its own share of the pool.

mod admit;
mod closing;
mod ended;
mod expiry;
mod gated;
mod sweep;

pub use ended::{Loss, long_reserve};

use crate::account::{Account, Holder, Reason, Snapshot};
use crate::arbiter::Arbiter;
use crate::chains::Chains;
use crate::class::{Class, Direction, MAX_PRIORITIES, RETURNED};
use crate::frame::{Frame, Links, Memory, Message};
use crate::gate::{Gate, LANES, MAIN_LANE};
use crate::pace::{Pace, PaidUntil, Rate};
use crate::packet::Packet;
use crate::pool::Frames;
use crate::route::Router;
use crate::settings::{Settings, nanos};
use crate::spooled::Spooled;
use crate::thresholds::{self, Inhibit, Thresholds};
use crate::tray::Tray;
use expiry::Expiry;
use gated::Held;
use std::sync::Arc;

/// How many of the fullest queues a snapshot names.
const HOLDERS: usize = 10;

/// One direction of an engine.
struct Side {
    chains: Chains,
    arbiter: Arbiter,
    /// By priority: the counts that every message touches, and the rest of the account.
    counts: [Counts; MAX_PRIORITIES],
    accounts: Vec<Account>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    offered: u64,
    /// Frames that wait or are in flight.
    held: u64,
    delivered: u64,
}

pub struct Engine {
    backend: usize,
    /// How many engines the backend's share is divided among.
    parts: u32,
    frames: u32,
    floor: u64,
    thresholds: Thresholds,
    sides: [Side; 2],
    /// By priority, in nanoseconds.
    max_age: Vec<u64>,
    expiry: Expiry,
    paused: bool,
    held_back: u64,
    held: Held,
    /// A request that arrived before this time leaves only through a gate, and one such has come up.
    gate_before: u64,
    needs_gate: bool,
    router: Arc<Router>,
    bridged: bool,
    spooled: Spooled,
    links: Links,
    /// The frames held that follow the first of a long message, and room to put one together.
    further: u32,
    whole: Vec<u8>,
    notes_losses: bool,
    losses: Tray<Loss>,
}

impl Engine {
    /// One of `parts` engines for a backend. `paid_until` has the backend's pace, then the terminals'.
    pub(crate) fn new(
        settings: &Settings,
        backend: usize,
        parts: u32,
        paid_until: [PaidUntil; 2],
        links: Links,
        router: Arc<Router>,
    ) -> Self {
        let frames = Self::share(settings, backend, parts);
        let priorities = settings.priorities.len();
        let [backend_pace, terminals_pace] = paid_until;
        let sides = [(backend_pace, LANES), (terminals_pace, 1)].map(|(paid_until, lanes)| Side {
            chains: Chains::new(settings, backend, lanes, Self::most_held(settings, backend, parts), links.clone()),
            arbiter: Arbiter::new(Pace::new(Rate::Unlimited, paid_until), &settings.priorities),
            counts: [Counts::default(); MAX_PRIORITIES],
            accounts: vec![Account::default(); priorities],
        });
        let mut engine = Self {
            backend,
            parts,
            frames,
            floor: thresholds::floor(frames, priorities).into(),
            thresholds: Thresholds::new(frames, Vec::new()),
            sides,
            max_age: Vec::new(),
            expiry: Expiry::default(),
            paused: false,
            held_back: 0,
            held: Held::default(),
            gate_before: 0,
            needs_gate: false,
            router,
            bridged: settings.backends[backend].bridged,
            spooled: Spooled::new(settings, backend),
            links,
            further: 0,
            whole: Vec::new(),
            notes_losses: false,
            losses: Tray::default(),
        };
        engine.retune(settings);
        engine
    }

    fn share(settings: &Settings, backend: usize, parts: u32) -> u32 {
        (settings.backends[backend].frames / parts).max(1)
    }

    /// The share, and beyond it a floor for each direction and for returns from the spool.
    pub(crate) fn most_held(settings: &Settings, backend: usize, parts: u32) -> u32 {
        let frames = Self::share(settings, backend, parts);
        let priorities = settings.priorities.len();
        frames + 3 * priorities as u32 * thresholds::floor(frames, priorities)
    }

    /// Takes over the settings that can change while running: rates, thresholds, ages, shares, weights and sweep limits.
    pub fn retune(&mut self, settings: &Settings) {
        let backend = &settings.backends[self.backend];
        let divided = |pair: &[Inhibit; 2]| pair.map(|inhibit| inhibit.divided(self.parts, self.frames));
        self.thresholds.replace(backend.inhibit.iter().map(divided).collect());
        self.max_age = settings.priorities.iter().map(|priority| priority.max_age.map_or(u64::MAX, nanos)).collect();
        self.spooled.policy = settings.sweep;
        for (side, rate) in self.sides.iter_mut().zip([backend.rate, settings.terminals_rate]) {
            side.arbiter.pace.set_rate(rate);
            side.arbiter.set_shares(&settings.priorities);
            side.chains.set_weights(settings);
        }
    }

    pub fn backend(&self) -> usize {
        self.backend
    }

    /// A paused engine sends its backend nothing. Replies still go out.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// The priorities that have a message to send.
    #[inline]
    fn waiting(&self, direction: Direction) -> u64 {
        let ready = self.sides[direction as usize].chains.ready();
        match direction {
            Direction::Receive if self.paused => 0,
            Direction::Receive => {
                let returnable = self.spooled.returnable() & !self.held.returns;
                let waiting = ((ready | returnable) & !self.held.lanes[MAIN_LANE]) | self.waiting_in_lanes();
                let waiting = waiting & !self.held_back & !self.spooled.closing();
                // Without a pace, any number of lesser messages would fit between two batches of a backlog.
                if self.bridged { waiting } else { waiting & !self.spooled.giving_way(waiting | self.held.returns) }
            }
            Direction::Transmit => ready,
        }
    }

    /// When [`dequeue`](Self::dequeue) will next have something, if anything waits. The time may have passed.
    pub fn due(&self, direction: Direction) -> Option<u64> {
        self.sides[direction as usize].arbiter.due(self.waiting(direction))
    }

    /// Appends up to `room` messages that may leave now. Each must come back through [`complete`](Self::complete).
    ///
    /// A `gate` is asked about each request. Go on giving it while any [lane is in use](Self::lanes_in_use).
    pub fn dequeue<M: Memory>(
        &mut self,
        direction: Direction,
        room: usize,
        mut gate: Option<&mut dyn Gate>,
        now: u64,
        frames: &mut Frames<M>,
        out: &mut Vec<Message>,
    ) {
        if direction == Direction::Receive && (gate.is_some() || self.held.is_set) {
            self.release_held(gate.is_some());
        }
        let mut waiting = self.waiting(direction);
        let side = direction as usize;
        let first = out.len();
        if waiting != 0 {
            let budget = self.sides[side].arbiter.pace.budget(now);
            let mut spent = 0;
            let mut stuck = 0;
            // Shares, like turns, matter only when some messages must stay behind.
            let Side { chains, arbiter, .. } = &self.sides[side];
            let all_leave = arbiter.has_shares()
                && gate.is_none()
                && self.spooled.backlog() == 0
                && chains.all_fit(arbiter.pace.surely_within(budget.max(0)).min(room));
            let rivals = |waiting: u64| if all_leave { waiting & waiting.wrapping_neg() } else { waiting };
            while out.len() < first + room
                && !(self.needs_gate && direction == Direction::Receive)
                && let Some((priority, units)) =
                    self.sides[side].arbiter.choose(rivals(waiting & !stuck), budget - spent)
            {
                if direction == Direction::Receive && self.spooled.returnable() >> priority & 1 != 0 {
                    self.bring_back(priority, frames);
                }
                let used = match &mut gate {
                    None => {
                        stuck |= !self.sides[side].chains.ready() & 1 << priority;
                        self.serve(direction, priority, (units, first + room), now, frames, out)
                    }
                    Some(gate) => self.serve_through(*gate, priority, now, frames, out).unwrap_or_else(|| {
                        stuck |= 1 << priority;
                        0
                    }),
                };
                self.sides[side].arbiter.served(priority, used, rivals(waiting));
                (spent, waiting) = (spent + used, self.waiting(direction));
            }
            self.sides[side].arbiter.pace.spend(spent, out.len() - first, now);
        }
        // A wait for the disk is a stall, which the pace makes up for.
        if waiting == 0 && (direction == Direction::Transmit || self.paused || self.spooled.backlog() == 0) {
            self.sides[side].arbiter.pace.rest();
        }
    }

    /// Sends from one priority, for no more than `units` and until `out` is `full` long. Says how many units it spent.
    #[inline]
    fn serve<M: Memory>(
        &mut self,
        direction: Direction,
        priority: usize,
        (units, full): (i64, usize),
        now: u64,
        frames: &mut Frames<M>,
        out: &mut Vec<Message>,
    ) -> i64 {
        let Side { chains, arbiter, .. } = &mut self.sides[direction as usize];
        let first = out.len();
        chains.serve(priority, arbiter.pace.surely_within(units).min(full - first), out);
        if direction == Direction::Receive && self.gate_before > 0 && self.keep_for_gate(first, out) {
            return 0;
        }
        let accounts = &mut self.sides[direction as usize].accounts;
        let links = self.links.view();
        let oldest = now.saturating_sub(self.max_age[priority]);
        let mut rest = &out[first..];
        let mut any_expired = false;
        while let Some(message) = rest.first() {
            // Messages of one RX batch have waited equally long, so they are recorded together.
            let arrived = links.of(&message.frame).arrived();
            let run =
                rest.iter().position(|message| links.of(&message.frame).arrived() != arrived).unwrap_or(rest.len());
            if arrived < oldest {
                any_expired = true;
            } else {
                accounts[priority].waited.saturating_record_n(now.saturating_sub(arrived), run as u64);
            }
            rest = &rest[run..];
        }
        if any_expired {
            self.drop_expired(oldest, first, frames, out);
        }
        if direction == Direction::Receive {
            self.spooled.note_taken(priority, out.len() - first);
            if self.spooled.out(priority) > 0 {
                self.count_returned(priority, frames, &out[first..]);
            }
        }
        self.sides[direction as usize].arbiter.pace.cost(&out[first..])
    }

    #[cold]
    fn drop_expired<M: Memory>(&mut self, oldest: u64, first: usize, frames: &mut Frames<M>, out: &mut Vec<Message>) {
        let links = self.links.clone();
        let expired = out.extract_if(first.., |message| links.view().of(&message.frame).arrived() < oldest);
        for message in expired {
            let class = links.view().of(&message.frame).class();
            self.sides[class.direction() as usize].chains.count_served(class.priority(), class.group(), -1);
            self.drop_held(message.frame, Reason::Expired, frames);
        }
    }

    /// Counts the messages that came from the disk as served to their own sources.
    fn count_returned<M: Memory>(&mut self, priority: usize, frames: &Frames<M>, served: &[Message]) {
        for message in served {
            if self.links.view().of(&message.frame).class().group() == RETURNED {
                self.spooled.note_dequeued(priority);
                let group = self.source_of(message, frames).group();
                self.sides[Direction::Receive as usize].chains.count_served(priority, group, 1);
            }
        }
    }

    /// The class that a request had on arrival, which one from the disk has lost.
    fn source_of<M: Memory>(&self, message: &Message, frames: &Frames<M>) -> Class {
        let class = self.links.view().of(&message.frame).class();
        match Packet::source_of(frames.memory.message(message)).filter(|_| class.group() == RETURNED) {
            Some(terminal) => {
                self.router.class_at(self.backend, Direction::Receive, terminal).with_priority(class.priority())
            }
            None => class,
        }
    }

    /// Ends the account of `count` messages that were held: delivered, or dropped for a reason. They are of one kind.
    #[inline]
    pub(crate) fn complete(&mut self, class: Class, count: u32, outcome: Result<(), Reason>) {
        let side = &mut self.sides[class.direction() as usize];
        side.counts[class.priority()].held -= u64::from(count);
        match outcome {
            Ok(()) => side.counts[class.priority()].delivered += u64::from(count),
            Err(reason) => side.accounts[class.priority()].dropped[reason as usize] += u64::from(count),
        }
        self.thresholds.release(count);
        if class.group() == RETURNED {
            (0..count).for_each(|_| self.returned_left(class.priority()));
        }
    }

    #[inline]
    fn sort(&mut self) {
        self.sides.iter_mut().for_each(|side| side.chains.sort());
    }

    fn drop_held<M: Memory>(&mut self, frame: Frame, reason: Reason, frames: &mut Frames<M>) {
        let frame = self.note_loss(frame, reason, frames);
        self.release_further(&frame, frames);
        self.complete(self.links.view().of(&frame).class(), 1, Err(reason));
        frames.free(frame);
    }

    /// Drops what waits in memory at `first` and every less urgent priority.
    fn drop_waiting<M: Memory>(&mut self, reason: Reason, first: usize, frames: &mut Frames<M>) {
        self.sort();
        for side in 0..2 {
            for queue in self.sides[side].chains.numbers() {
                while self.sides[side].chains.queue(queue).class.priority() >= first
                    && let Some(frame) = self.sides[side].chains.pop(queue)
                {
                    self.drop_held(frame, reason, frames);
                }
            }
        }
    }

    /// Drops what waits at `first` and every less urgent priority, in memory and on disk. Says how many that was.
    pub fn discard<M: Memory>(&mut self, first: usize, frames: &mut Frames<M>) -> u64 {
        let discarded = |engine: &Self| -> u64 {
            engine
                .sides
                .iter()
                .flat_map(|side| &side.accounts)
                .map(|account| account.dropped[Reason::Discarded as usize])
                .sum()
        };
        let before = discarded(self);
        self.drop_waiting(Reason::Discarded, first, frames);
        for priority in first..self.max_age.len() {
            self.drop_swept(priority, Reason::Discarded, |_| true);
        }
        discarded(self) - before
    }

    /// The work that time makes due. Call it every few milliseconds.
    pub fn tick<M: Memory>(&mut self, now: u64, frames: &mut Frames<M>) {
        self.sort();
        self.sides.iter_mut().for_each(|side| side.chains.survey(256));
        self.start_expiry(now, frames);
        self.monitor(now, frames);
    }

    /// By priority, direction and reason, the messages that it has dropped. Much cheaper than a snapshot.
    pub fn dropped(&self) -> Vec<[[u64; Reason::ALL.len()]; 2]> {
        let of = |priority: usize| self.sides.each_ref().map(|side| side.accounts[priority].dropped);
        (0..self.max_age.len()).map(of).collect()
    }

    pub fn snapshot<M: Memory>(&mut self, frames: &Frames<M>) -> Snapshot {
        self.sort();
        let priorities = 0..self.max_age.len();
        let account = |priority: usize, direction: Direction| {
            let mut account = self.sides[direction as usize].accounts[priority].clone();
            let Counts { offered, held, delivered } = self.sides[direction as usize].counts[priority];
            account.offered = account.offered + offered;
            account.queued = held;
            account.delivered = delivered;
            account.inhibited = self.thresholds.inhibits(priority, direction);
            if direction == Direction::Receive {
                self.spooled.add_to(priority, &mut account);
            }
            account
        };
        let chains = &self.sides[Direction::Receive as usize].chains;
        let holders = chains.longest().into_iter().take(HOLDERS).filter_map(|queue| {
            let source = |message: &mut Message, _: &_| Packet::source_of(frames.memory.message(message));
            Some(Holder {
                terminal: queue.chain.peek(self.links.view(), source)??,
                priority: queue.class.priority(),
                waiting: queue.chain.len(),
            })
        });
        Snapshot {
            backend: self.backend,
            frames: self.frames,
            idle: self.thresholds.idle(),
            held: self.further
                + self.sides.iter().flat_map(|side| &side.counts).map(|counts| counts.held as u32).sum::<u32>(),
            paused: self.paused,
            accounts: priorities
                .map(|priority| Direction::BOTH.map(|direction| account(priority, direction)))
                .collect(),
            sources: chains.sources(),
            holders: holders.collect(),
        }
    }
}
