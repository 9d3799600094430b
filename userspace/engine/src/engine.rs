//! One backend's chains, thresholds, arbiter, pace and account, with its own share of the pool.

mod admit;
mod closing;
mod complete;
mod dequeue;
mod expiry;
mod gated;
mod long;
mod losses;
mod reply_times;
mod returns;
mod snapshot;
mod sweep;
mod sweep_plan;

pub use losses::Loss;

use crate::account::{Account, Reason};
use crate::auto_rate::ReplyMatcher;
use crate::direction::{Direction, PerDirection};
use crate::limits::{MAX_PARTS, MAX_PRIORITIES};
use crate::message_buffer::MessageBuffer;
use crate::pool::{FrameCache, FrameMetaTable, Memory};
use crate::queue::{Arbiter, Chains, LANES, Pace, PaidUntil, Thresholds, UnrankedPace, floor};
use crate::route::Router;
use crate::set::PrioritySet;
use crate::settings::{Inhibit, Rate, Settings, nanos};
use crate::sweep::SpoolClient;
use crate::sweep::batch::MAX_RECORD;
use expiry::ExpiryScan;
use gated::GateHolds;
use std::sync::Arc;

/// How many queues a tick looks at in its search for the longest.
const SCAN_STEP: usize = 256;

/// What an engine has once for each direction.
struct DirectionState {
    chains: Chains,
    arbiter: Arbiter,
    /// By priority.
    counts: [HotCounters; MAX_PRIORITIES],
    /// By priority, the rest of the account.
    accounts: Vec<Account>,
}

/// The part of an account that every message touches.
#[derive(Clone, Copy, Default)]
struct HotCounters {
    offered: u64,
    /// Messages that wait or are in flight.
    held: u64,
    delivered: u64,
}

/// Decides, for one backend, which messages are admitted, sent, swept or dropped.
pub struct Engine {
    backend: usize,
    bridged: bool,
    rate: Rate,
    is_paced_by_gate: bool,
    /// None if no rate is learned.
    matcher: Option<Box<ReplyMatcher>>,
    /// The unranked messages that have gone to the backend, as far as it has been told.
    unranked: u64,
    /// How many engines the backend's share is divided among.
    engines: u32,
    /// This one's part of the share.
    frames: u32,
    floor: u64,
    thresholds: Thresholds,
    directions: PerDirection<DirectionState>,
    spool: SpoolClient,
    router: Arc<Router>,
    metadata: FrameMetaTable,
    /// By priority, in nanoseconds.
    max_age: Vec<u64>,
    expiry: ExpiryScan,
    paused: bool,
    held_back: PrioritySet,
    gate_holds: GateHolds,
    /// A request that arrived before this time leaves only through a gate.
    gate_before: u64,
    /// Such a request has come up.
    needs_gate: bool,
    /// The frames held that follow the first of a long message.
    continuations: u32,
    /// No message that is held has more frames than this.
    most_parts: u32,
    /// Room to put a long message in one piece.
    scratch: Vec<u8>,
    reports_losses: bool,
    losses: MessageBuffer<Loss>,
}

impl Engine {
    /// One of `engines` engines for a backend.
    pub(crate) fn new(
        settings: &Settings,
        backend: usize,
        engines: u32,
        paid_until: PerDirection<PaidUntil>,
        metadata: FrameMetaTable,
        router: Arc<Router>,
    ) -> Self {
        let frames = Self::share(settings, backend, engines);
        let priorities = settings.backends[backend].priorities.len();
        let features = settings.backends[backend].features;
        let most_held = Self::most_held(settings, backend, engines);
        let lanes = PerDirection { receive: LANES, transmit: 1 };
        let directions = PerDirection::from_fn(|direction| DirectionState {
            chains: Chains::new(settings, backend, lanes[direction], most_held, metadata.clone()),
            arbiter: Arbiter::new(Pace::new(paid_until[direction].clone()), &settings.backends[backend].priorities),
            counts: [HotCounters::default(); MAX_PRIORITIES],
            accounts: vec![Account::default(); priorities],
        });
        let mut engine = Self {
            backend,
            engines,
            frames,
            floor: floor(frames, priorities).into(),
            thresholds: Thresholds::new(frames, Vec::new()),
            directions,
            max_age: Vec::new(),
            expiry: ExpiryScan::default(),
            paused: false,
            held_back: PrioritySet::EMPTY,
            gate_holds: GateHolds::default(),
            gate_before: 0,
            needs_gate: false,
            router,
            bridged: settings.backends[backend].bridged,
            rate: Rate::Unlimited,
            is_paced_by_gate: features.is_paced_by_gate,
            matcher: None,
            unranked: 0,
            spool: SpoolClient::new(settings, backend),
            metadata,
            continuations: 0,
            most_parts: 1,
            scratch: Vec::with_capacity(MAX_RECORD),
            reports_losses: features.reports_losses,
            losses: MessageBuffer::default(),
        };
        engine.retune(settings);
        engine
    }

    fn share(settings: &Settings, backend: usize, engines: u32) -> u32 {
        (settings.backends[backend].frames / engines).max(1)
    }

    /// The share, and beyond it a floor for each direction and for returns from the spool. A long message that is
    /// arriving, and one that returns at each priority, may go beyond that.
    pub(crate) fn most_held(settings: &Settings, backend: usize, engines: u32) -> u32 {
        let frames = Self::share(settings, backend, engines);
        let priorities = settings.backends[backend].priorities.len();
        let sweeping = settings.backends[backend].priorities.iter().filter(|priority| priority.sweep).count() as u32;
        frames + 3 * priorities as u32 * floor(frames, priorities) + (1 + sweeping) * MAX_PARTS
    }

    /// Takes over the settings that can change while running: rates, thresholds, ages, shares, weights and sweep limits.
    pub fn retune(&mut self, settings: &Settings) {
        let backend = &settings.backends[self.backend];
        let divided = |pair: &PerDirection<Inhibit>| pair.map(|inhibit| inhibit.divided(self.engines, self.frames));
        self.thresholds.replace(backend.inhibit.iter().map(divided).collect());
        self.max_age = backend.priorities.iter().map(|priority| priority.max_age.map_or(u64::MAX, nanos)).collect();
        self.spool.policy = settings.sweep;
        self.rate = backend.rate;
        // One server's rate can be set without the engine hearing of it.
        if self.is_paced_by_gate || matches!(self.rate, Rate::Auto(_)) {
            self.matcher.get_or_insert_with(|| Box::new(ReplyMatcher::new(settings.hash_key)));
        } else {
            self.matcher = None;
        }
        let receive = if self.is_paced_by_gate { Rate::Unlimited } else { backend.rate };
        let rates = PerDirection { receive, transmit: settings.terminals_rate };
        for (state, &rate) in self.directions.iter_mut().zip(rates.iter()) {
            state.arbiter.pace.set_rate(rate);
            state.arbiter.set_shares(&backend.priorities);
            state.chains.set_weights(settings);
        }
    }

    pub fn backend(&self) -> usize {
        self.backend
    }

    /// The backend's rate, for a gate that keeps the pace.
    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// Whether there is a limit on the rate toward the backend.
    pub fn is_paced(&self) -> bool {
        self.directions.receive.arbiter.pace.is_limited()
    }

    /// From now on the pace toward the backend keeps its tokens here, where XDP can take some too.
    pub fn share_pace(&mut self, paid_until: PaidUntil) {
        self.directions.receive.arbiter.pace.share(paid_until);
    }

    /// How fast XDP may let unranked traffic through, if the backend has a rate.
    pub fn unranked_pace(&self) -> Option<UnrankedPace> {
        self.directions.receive.arbiter.pace.for_unranked(self.has_backlog())
    }

    /// What XDP would decide for an unranked message of `len` bytes, where there is no XDP.
    pub fn admit_unranked(&mut self, len: usize, now: u64) -> bool {
        let has_backlog = self.has_backlog();
        let is_admitted = self.directions.receive.arbiter.pace.admit_unranked(len, has_backlog, now);
        self.note_unranked(self.unranked + u64::from(is_admitted));
        is_admitted
    }

    fn has_backlog(&self) -> bool {
        self.due(Direction::Receive).is_some()
    }

    /// Counts messages that were lost before they could be admitted.
    pub(crate) fn add_lost(&mut self, direction: Direction, priority: usize, reason: Reason, messages: u64) {
        self.directions[direction].accounts[priority].add_lost(reason, messages);
    }

    /// A paused engine sends its backend nothing. Replies still go out.
    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
    }

    pub fn is_paused(&self) -> bool {
        self.paused
    }

    /// Sends the backend nothing of this set of priorities, until another is given.
    pub fn hold_back(&mut self, priorities: PrioritySet) {
        self.held_back = priorities;
    }

    fn priorities(&self) -> usize {
        self.max_age.len()
    }

    #[inline]
    fn sort(&mut self) {
        for state in self.directions.iter_mut() {
            state.chains.sort();
        }
    }

    /// The work that time makes due. Call it every few milliseconds.
    pub fn tick<M: Memory>(&mut self, now: u64, frames: &mut FrameCache<M>) {
        self.sort();
        for state in self.directions.iter_mut() {
            state.chains.scan_for_longest(SCAN_STEP);
        }
        self.learn_from_replies();
        self.directions.receive.arbiter.pace.tick(now);
        self.start_expiry(now, frames);
        self.monitor(now, frames);
    }
}
