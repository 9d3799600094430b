//! One backend's chains, thresholds, arbiter, pace and account, with its own share of the pool.

mod admit;
mod ended;
mod sweep;

pub use ended::{Loss, long_reserve};

use crate::account::{Account, Holder, Reason, Snapshot};
use crate::arbiter::Arbiter;
use crate::chains::Chains;
use crate::class::{Class, Direction, MAX_PRIORITIES, RETURNED};
use crate::frame::{Frame, Links, Memory, Message};
use crate::pace::{Pace, PaidUntil, Rate};
use crate::packet::Packet;
use crate::pool::Frames;
use crate::settings::{Settings, nanos};
use crate::spooled::Spooled;
use crate::thresholds::{self, Inhibit, Thresholds};
use crate::tray::Tray;

/// How often waiting messages are checked against `max_age`. One that is due to leave always is.
const EXPIRY_INTERVAL: u64 = 50_000_000;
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
    next_expiry: u64,
    paused: bool,
    held_back: u64,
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
    ) -> Self {
        let (frames, priorities) = (Self::share(settings, backend, parts), settings.priorities.len());
        let sides = paid_until.map(|paid_until| Side {
            chains: Chains::new(settings, Self::most_held(settings, backend, parts), links.clone()),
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
            next_expiry: 0,
            paused: false,
            held_back: 0,
            bridged: settings.backends[backend].bridged,
            spooled: Spooled::new(settings),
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
        let (frames, priorities) = (Self::share(settings, backend, parts), settings.priorities.len());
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

    /// The priorities that have a message to send.
    #[inline]
    fn waiting(&self, direction: Direction) -> u64 {
        let ready = self.sides[direction as usize].chains.ready();
        match direction {
            Direction::Receive if self.paused => 0,
            Direction::Receive => {
                let waiting = (ready | self.spooled.returnable()) & !self.held_back & !self.spooled.closing();
                // Without a pace, any number of lesser messages would fit between two batches of a backlog.
                if self.bridged { waiting } else { waiting & !self.spooled.giving_way(waiting) }
            }
            Direction::Transmit => ready,
        }
    }

    /// When [`dequeue`](Self::dequeue) will next have something, if anything waits. The time may have passed.
    pub fn due(&self, direction: Direction) -> Option<u64> {
        self.sides[direction as usize].arbiter.due(self.waiting(direction))
    }

    /// Appends up to `room` messages that may leave now. Each must come back through [`complete`](Self::complete).
    pub fn dequeue<M: Memory>(
        &mut self,
        direction: Direction,
        room: usize,
        now: u64,
        frames: &mut Frames<M>,
        out: &mut Vec<Message>,
    ) {
        let (mut waiting, side, first) = (self.waiting(direction), direction as usize, out.len());
        if waiting != 0 {
            let (budget, mut spent, mut stuck) = (self.sides[side].arbiter.pace.budget(now), 0, 0);
            // Shares, like turns, matter only when some messages must stay behind.
            let Side { chains, arbiter, .. } = &self.sides[side];
            let all_leave = arbiter.has_shares()
                && self.spooled.backlog() == 0
                && chains.all_fit(arbiter.pace.surely_within(budget.max(0)).min(room));
            let rivals = |waiting: u64| if all_leave { waiting & waiting.wrapping_neg() } else { waiting };
            while out.len() < first + room
                && let Some((priority, units)) =
                    self.sides[side].arbiter.choose(rivals(waiting & !stuck), budget - spent)
            {
                if direction == Direction::Receive && self.spooled.returnable() >> priority & 1 != 0 {
                    self.bring_back(priority, frames);
                }
                stuck |= !self.sides[side].chains.ready() & 1 << priority;
                let used = self.serve(direction, priority, (units, first + room), now, frames, out);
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
        let (Side { chains, arbiter, accounts, .. }, first) = (&mut self.sides[direction as usize], out.len());
        chains.serve(priority, arbiter.pace.surely_within(units).min(full - first), out);
        let (links, oldest) = (self.links.view(), now.saturating_sub(self.max_age[priority]));
        let (mut rest, mut any_expired) = (&out[first..], false);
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
        }
        self.sides[direction as usize].arbiter.pace.cost(&out[first..])
    }

    #[cold]
    fn drop_expired<M: Memory>(&mut self, oldest: u64, first: usize, frames: &mut Frames<M>, out: &mut Vec<Message>) {
        let links = self.links.clone();
        let expired = out.extract_if(first.., |message| links.view().of(&message.frame).arrived() < oldest);
        expired.for_each(|message| self.drop_held(message.frame, Reason::Expired, frames));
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

    /// Drops each queue's oldest messages for as long as `doomed` says so of their priority and arrival.
    fn drop_waiting<M: Memory>(
        &mut self,
        reason: Reason,
        frames: &mut Frames<M>,
        doomed: impl Fn(&Self, usize, u64) -> bool,
    ) {
        self.sort();
        for side in 0..2 {
            for queue in self.sides[side].chains.numbers() {
                while let Some((priority, arrived)) = self.sides[side]
                    .chains
                    .queue(queue)
                    .chain
                    .peek(self.links.view(), |_, link| (link.class().priority(), link.arrived()))
                    && doomed(self, priority, arrived)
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
        self.drop_waiting(Reason::Discarded, frames, |_, priority, _| priority >= first);
        for priority in first..self.max_age.len() {
            self.drop_swept(priority, Reason::Discarded, |_| true);
        }
        discarded(self) - before
    }

    /// Drops whatever is still only in memory when the gateway stops.
    pub fn abandon<M: Memory>(&mut self, frames: &mut Frames<M>) {
        self.drop_waiting(Reason::Shutdown, frames, |_, _, _| true);
        for priority in 0..self.max_age.len() {
            let unsynced = self.spooled.unsynced(priority);
            self.drop_swept(priority, Reason::Shutdown, |batch| unsynced.contains(&batch.id));
        }
    }

    /// Whether a [closed](Self::close) engine has delivered all that it ever will.
    pub fn has_delivered(&self) -> bool {
        let [receive, transmit] = &self.sides;
        let sends = |&(priority, _): &(usize, _)| !self.paused && self.spooled.closing() >> priority & 1 == 0;
        let receive = receive.counts.iter().enumerate().filter(sends).map(|(_, counts)| counts);
        receive.chain(&transmit.counts).all(|counts| counts.held == 0)
    }

    /// Whether a [closed](Self::close) engine has put all on disk that the spool will take.
    pub fn has_swept(&self) -> bool {
        let held = |priority: usize| self.sides[Direction::Receive as usize].counts[priority].held;
        crate::members(self.spooled.sweeping()).all(|priority| self.spooled.is_settled(priority, held(priority)))
    }

    /// The work that time makes due. Call it every few milliseconds.
    pub fn tick<M: Memory>(&mut self, now: u64, frames: &mut Frames<M>) {
        self.sort();
        self.sides.iter_mut().for_each(|side| side.chains.refresh(256));
        if now >= self.next_expiry && self.max_age.iter().any(|&age| age != u64::MAX) {
            self.next_expiry = now + EXPIRY_INTERVAL;
            self.drop_waiting(Reason::Expired, frames, |engine, priority, arrived| {
                arrived < now.saturating_sub(engine.max_age[priority])
            });
            self.expire_swept(now);
        }
        self.monitor(now, frames);
    }

    /// By priority and direction, the messages that inhibit has cost. Much cheaper than a snapshot.
    pub fn refused(&self) -> Vec<[u64; 2]> {
        let refused = |account: &Account| {
            account.dropped[Reason::Inhibited as usize] + account.dropped[Reason::Displaced as usize]
        };
        (0..self.max_age.len())
            .map(|priority| self.sides.each_ref().map(|side| refused(&side.accounts[priority])))
            .collect()
    }

    pub fn snapshot<M: Memory>(&mut self, frames: &Frames<M>) -> Snapshot {
        self.sort();
        let priorities = 0..self.max_age.len();
        let account = |priority: usize, direction: Direction| {
            let mut account = self.sides[direction as usize].accounts[priority].clone();
            let Counts { offered, held, delivered } = self.sides[direction as usize].counts[priority];
            (account.offered, account.queued, account.delivered) = (account.offered + offered, held, delivered);
            account.inhibited = self.thresholds.inhibits(priority, direction);
            if direction == Direction::Receive {
                self.spooled.add_to(priority, &mut account);
            }
            account
        };
        let chains = &self.sides[Direction::Receive as usize].chains;
        let mut queues: Vec<_> = priorities.clone().flat_map(|priority| chains.queues_at(priority)).collect();
        queues.sort_by_key(|queue| std::cmp::Reverse(queue.chain.len()));
        let holders = queues.into_iter().take(HOLDERS).filter_map(|queue| {
            let source = |message: &Message, _: &_| Some(Packet::parse(frames.memory.message(message)).ok()?.source());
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
