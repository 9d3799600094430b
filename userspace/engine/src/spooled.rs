//! An engine's side of the spool: each sweeping priority's list of swept batches, and the buffers that they travel in.

mod back;
mod closing;
mod lanes;
mod outward;

use crate::MAX_MESSAGE;
use crate::account::Account;
use crate::batch::{Batch, Request, Summary};
use crate::class::{BUCKETS, Class, Direction, RETURNED, members, set_of};
use crate::gate::{LANES, LaneSet};
use crate::settings::{Settings, SweepPolicy};
use lanes::Destinations;
use std::collections::VecDeque;

/// Buffers that all backends' sweeping shares, to ride out a slow sync.
const SHARED_BUFFERS: usize = 32;
/// Each priority can always have this many batches on their way to disk, and as many read ahead.
const OWN_BUFFERS: usize = 2;
/// How long before a batch that the spool refused is offered again.
const RETRY: u64 = 250_000_000;

/// A batch in the swept list.
struct Swept {
    /// `taken` counts its messages that have left for good.
    summary: Summary,
    synced: bool,
    /// The spool has a buffer of ours for it, to write or to fill.
    lent: bool,
    /// It was dropped, except for the messages that were in frames then.
    cut: bool,
    /// Its messages, when they were read back or could not be written.
    body: Option<Batch>,
}

/// One priority's backlog.
#[derive(Default)]
struct Backlog {
    list: VecDeque<Swept>,
    /// The batch being filled, whose id is `next_id`.
    open: Option<Batch>,
    next_id: u64,
    /// By lane and then bucket, and by lane alone, the last batch that has a message of it.
    last_batch: Vec<u64>,
    last_of_lane: [u64; LANES],
    destinations: Destinations,
    /// The lanes whose messages are being moved to the end of the list, up to and including this batch.
    moving: (LaneSet, u64),
    /// The last batch that such a message was copied into.
    moved_into: u64,
    /// Messages of the first batch that are in frames, and where in its body the next one starts, if that is known.
    out: u32,
    cursor: Option<usize>,
    /// The first of its messages that was put back, and how many of those wait at the front of their queue.
    unfinished: Option<u32>,
    put_back: u32,
    /// How far delivery has come, as last told to the spool and as it confirmed.
    told: (u64, u32),
    confirmed: (u64, u32),
    /// Buffers in use for writing and for reading.
    writing: usize,
    reading: usize,
    /// The spool's last word was a refusal, so no new batch is started.
    refusing: bool,
    /// While a refused batch is not on disk, when to try again.
    retry: Option<u64>,
    /// Queues to sweep, and how many messages from each.
    plan: Vec<(Class, u32)>,
    /// Messages dequeued since the monitor's last look, and since the last tick.
    taken: u32,
    read: bool,
    last_read: Option<u64>,
    /// Set once the list has only what the disk did not take at a stop.
    left_on_disk: Option<closing::LeftOnDisk>,
}

impl Backlog {
    /// Every batch before this one is done.
    fn first_id(&self) -> u64 {
        self.list.front().map_or(self.next_id, |batch| batch.summary.id)
    }

    /// How many messages at the start of the first batch have all left. A backend may finish them in any order.
    fn surely_taken(&self) -> u32 {
        let first = self.list.front().filter(|_| self.out == 0);
        first.map_or(0, |batch| batch.summary.taken.min(self.unfinished.unwrap_or(u32::MAX)))
    }

    fn find(&mut self, id: u64) -> Option<&mut Swept> {
        let at = self.list.binary_search_by_key(&id, |batch| batch.summary.id).ok()?;
        self.list.get_mut(at)
    }

    /// The next batch starts only once the spool has marked the last one done, so a crash repeats at most one.
    fn is_returnable(&self) -> bool {
        let is_marked = |id: u64| self.confirmed.0 == id || self.left_on_disk.is_some() || self.is_mark_held();
        self.list.front().is_some_and(|Swept { summary, body, .. }| {
            body.is_some() && summary.taken + self.out < summary.messages && is_marked(summary.id)
        })
    }
}

pub(crate) struct Spooled {
    backend: usize,
    pub(crate) policy: SweepPolicy,
    pub(crate) next_look: u64,
    /// The longest message that the engine holds.
    pub(crate) longest: usize,
    pub(crate) requests: VecDeque<(usize, Request)>,
    backlogs: Vec<Backlog>,
    buffers: Vec<Batch>,
    shared_buffers: usize,
    /// Sets of priorities.
    sweeping: u64,
    backlog: u64,
    returnable: u64,
    /// Those that have been read from lately.
    flowing: u64,
    closing: u64,
    /// The disk has failed during a stop, so nothing more is written.
    disk_failed: bool,
}

impl Spooled {
    pub(crate) fn new(settings: &Settings, backend: usize) -> Self {
        let sweeping = set_of(settings.priorities.iter().map(|priority| priority.sweep));
        let mut backlogs: Vec<Backlog> = settings.priorities.iter().map(|_| Backlog::default()).collect();
        for priority in members(sweeping) {
            let last_batch = vec![0; LANES * BUCKETS];
            let plan = Vec::with_capacity(BUCKETS);
            backlogs[priority] =
                Backlog { next_id: 1, told: (1, 0), confirmed: (1, 0), last_batch, plan, ..Backlog::default() };
        }
        let shared_buffers = if sweeping == 0 { 0 } else { SHARED_BUFFERS / settings.backends.len() };
        let buffers = shared_buffers + 2 * OWN_BUFFERS * sweeping.count_ones() as usize;
        Self {
            backend,
            policy: settings.sweep,
            next_look: 0,
            longest: MAX_MESSAGE,
            requests: VecDeque::with_capacity(2 * buffers),
            backlogs,
            buffers: (0..buffers).map(|_| Batch::with_room()).collect(),
            shared_buffers,
            sweeping,
            backlog: 0,
            returnable: 0,
            flowing: 0,
            closing: 0,
            disk_failed: false,
        }
    }

    #[inline]
    pub(crate) fn sweeping(&self) -> u64 {
        self.sweeping
    }

    /// The priorities with anything swept.
    #[inline]
    pub(crate) fn backlog(&self) -> u64 {
        self.backlog
    }

    /// The priorities that have a swept message at hand.
    #[inline]
    pub(crate) fn returnable(&self) -> u64 {
        self.returnable
    }

    /// Whether the spool may hold earlier messages of the class's source.
    #[inline(always)]
    pub(crate) fn is_ahead_of(&self, class: Class) -> bool {
        self.backlog >> class.priority() & 1 != 0
            && class.direction() == Direction::Receive
            && class.group() != RETURNED
            && {
                let backlog = &self.backlogs[class.priority()];
                backlog.last_batch[class.lane(self.backend) * BUCKETS + class.bucket()] >= backlog.first_id()
            }
    }

    pub(crate) fn first(&self, priority: usize) -> Option<&Summary> {
        self.backlogs[priority].list.front().map(|batch| &batch.summary)
    }

    pub(crate) fn plan(&mut self, priority: usize) -> &mut Vec<(Class, u32)> {
        &mut self.backlogs[priority].plan
    }

    #[inline]
    pub(crate) fn note_taken(&mut self, priority: usize, messages: usize) {
        let backlog = &mut self.backlogs[priority];
        backlog.taken = backlog.taken.saturating_add(messages as u32);
        backlog.read |= messages > 0;
        self.flowing |= u64::from(messages > 0) << priority;
    }

    /// A priority has not been read from for long, so others no longer wait for it.
    pub(crate) fn note_unread(&mut self, priority: usize) {
        self.flowing &= !(1 << priority);
    }

    /// The sweeping priorities that give way to a more urgent backlog, which is between two batches and so not `waiting`.
    #[inline]
    pub(crate) fn giving_way(&self, waiting: u64) -> u64 {
        let between = self.backlog & self.flowing & !waiting;
        self.sweeping & (between ^ between.wrapping_neg())
    }

    /// The messages dequeued since this was last asked.
    pub(crate) fn interval_taken(&mut self, priority: usize) -> u32 {
        std::mem::take(&mut self.backlogs[priority].taken)
    }

    /// How long the priority has had messages that nobody read.
    pub(crate) fn unread_for(&mut self, priority: usize, idle: bool, now: u64) -> u64 {
        let backlog = &mut self.backlogs[priority];
        if std::mem::take(&mut backlog.read) || idle {
            backlog.last_read = None;
        }
        now.saturating_sub(*backlog.last_read.get_or_insert(now))
    }

    /// Adds what is in batches to an account that has the frames.
    pub(crate) fn add_to(&self, priority: usize, account: &mut Account) {
        let backlog = &self.backlogs[priority];
        account.queued += backlog.open.as_ref().map_or(0, |batch| batch.summary.messages.into());
        for (at, Swept { summary, synced, .. }) in backlog.list.iter().enumerate() {
            let left = summary.messages - summary.taken - if at == 0 { backlog.out } else { 0 };
            *(if *synced { &mut account.swept } else { &mut account.queued }) += u64::from(left);
        }
        account.swept += backlog.left_on_disk.map_or(0, |left| left.messages);
        account.oldest_swept = backlog.list.iter().map(|batch| batch.summary.oldest).min();
    }
}
