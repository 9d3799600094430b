//! An engine's side of the spool: each sweeping priority's list of swept batches, and the buffers that they travel in.

mod backlog;
pub mod batch;
mod closing;
mod lanes;
mod read;
mod write;

pub(crate) use backlog::PlannedSweep;
pub(crate) use write::LostBatches;

use crate::account::Account;
use crate::class::{Class, RETURNED};
use crate::direction::Direction;
use crate::limits::{BUCKETS, MAX_MESSAGE};
use crate::set::PrioritySet;
use crate::settings::{Settings, SweepPolicy};
use backlog::{SweptBacklog, SweptBatch};
use batch::{Batch, BatchSummary, SpoolRequest};
use std::collections::VecDeque;

/// Buffers that all backends' sweeping shares, to ride out a slow sync.
const SHARED_BUFFERS: usize = 32;
/// Each priority can always have this many batches on their way to disk, and as many read ahead.
const OWN_BUFFERS: usize = 2;
/// How long before a batch that the spool refused is offered again.
const RETRY_INTERVAL: u64 = 250_000_000;

/// Keeps track of what one engine has swept. It does no I/O: it queues requests for the spool, and takes its reports.
pub(crate) struct SpoolClient {
    backend: usize,
    pub(crate) policy: SweepPolicy,
    /// When the monitor next judges how well each priority is served.
    pub(crate) next_check: u64,
    /// An open batch has room for a message of this length. It is the longest that the engine has held.
    max_message_len: usize,
    /// Each with the priority that it concerns.
    pub(crate) requests: VecDeque<(usize, SpoolRequest)>,
    /// By priority.
    backlogs: Vec<SweptBacklog>,
    free_buffers: Vec<Batch>,
    shared_buffers: usize,
    sweeping: PrioritySet,
    swept: PrioritySet,
    returnable: PrioritySet,
    /// Those that have been read from lately.
    flowing: PrioritySet,
    closing: PrioritySet,
    /// The disk has failed during a stop, so nothing more is written.
    disk_failed: bool,
}

impl SpoolClient {
    pub(crate) fn new(settings: &Settings, backend: usize) -> Self {
        let sweeping =
            PrioritySet::from_flags(settings.backends[backend].priorities.iter().map(|priority| priority.sweep));
        let backlog =
            |priority| if sweeping.contains(priority) { SweptBacklog::new() } else { SweptBacklog::default() };
        let shared_buffers = if sweeping.is_empty() { 0 } else { SHARED_BUFFERS / settings.backends.len() };
        let buffers = shared_buffers + 2 * OWN_BUFFERS * sweeping.len();
        Self {
            backend,
            policy: settings.sweep,
            next_check: 0,
            max_message_len: MAX_MESSAGE,
            requests: VecDeque::with_capacity(2 * buffers),
            backlogs: (0..settings.backends[backend].priorities.len()).map(backlog).collect(),
            free_buffers: (0..buffers).map(|_| Batch::with_room()).collect(),
            shared_buffers,
            sweeping,
            swept: PrioritySet::EMPTY,
            returnable: PrioritySet::EMPTY,
            flowing: PrioritySet::EMPTY,
            closing: PrioritySet::EMPTY,
            disk_failed: false,
        }
    }

    /// The priorities that may be swept.
    #[inline]
    pub(crate) fn sweeping(&self) -> PrioritySet {
        self.sweeping
    }

    /// The priorities with anything swept.
    #[inline]
    pub(crate) fn swept(&self) -> PrioritySet {
        self.swept
    }

    /// The priorities whose next swept message is in memory.
    #[inline]
    pub(crate) fn returnable(&self) -> PrioritySet {
        self.returnable
    }

    /// Whether the spool may hold earlier messages of the class's source.
    #[inline(always)]
    pub(crate) fn has_earlier(&self, class: Class) -> bool {
        if !self.swept.contains(class.priority())
            || class.direction() != Direction::Receive
            || class.group() == RETURNED
        {
            return false;
        }
        let backlog = &self.backlogs[class.priority()];
        backlog.last_batch[class.lane(self.backend) * BUCKETS + class.bucket()] >= backlog.first_id()
    }

    pub(crate) fn first(&self, priority: usize) -> Option<&BatchSummary> {
        self.backlogs[priority].batches.front().map(|batch| &batch.summary)
    }

    pub(crate) fn plan(&mut self, priority: usize) -> &mut Vec<PlannedSweep> {
        &mut self.backlogs[priority].plan
    }

    #[inline]
    pub(crate) fn note_served(&mut self, priority: usize, messages: usize) {
        let backlog = &mut self.backlogs[priority];
        backlog.dequeued = backlog.dequeued.saturating_add(messages as u32);
        backlog.was_read |= messages > 0;
        self.flowing.insert_if(priority, messages > 0);
    }

    /// A priority has not been read from for long, so others no longer wait for it.
    pub(crate) fn note_unread(&mut self, priority: usize) {
        self.flowing.remove(priority);
    }

    /// The sweeping priorities that wait for a more urgent backlog. It is between two batches, so not `waiting`.
    #[inline]
    pub(crate) fn deferred(&self, waiting: PrioritySet) -> PrioritySet {
        let between_batches = (self.swept & self.flowing) - waiting;
        self.sweeping & between_batches.outranked()
    }

    /// The messages dequeued since this was last asked.
    pub(crate) fn take_dequeued_count(&mut self, priority: usize) -> u32 {
        std::mem::take(&mut self.backlogs[priority].dequeued)
    }

    /// How long the priority has had messages that nobody read.
    pub(crate) fn unread_for(&mut self, priority: usize, idle: bool, now: u64) -> u64 {
        let backlog = &mut self.backlogs[priority];
        if std::mem::take(&mut backlog.was_read) || idle {
            backlog.last_read = None;
        }
        now.saturating_sub(*backlog.last_read.get_or_insert(now))
    }

    /// Adds what is in batches to an account that has the frames.
    pub(crate) fn add_to(&self, priority: usize, account: &mut Account) {
        let backlog = &self.backlogs[priority];
        account.queued += backlog.open.as_ref().map_or(0, |batch| batch.summary.messages.into());
        for (at, SweptBatch { summary, synced, .. }) in backlog.batches.iter().enumerate() {
            let in_frames = if at == 0 { backlog.in_frames } else { 0 };
            let left = u64::from(summary.messages - summary.taken - in_frames);
            if *synced {
                account.swept += left;
            } else {
                account.queued += left;
            }
        }
        account.swept += backlog.left_on_disk.map_or(0, |left| left.messages);
        account.oldest_swept = backlog.batches.iter().map(|batch| batch.summary.oldest).min();
    }
}
