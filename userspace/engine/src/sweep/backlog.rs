//! One priority's swept batches, and how far their delivery has come.

use super::batch::{Batch, BatchSummary};
use crate::class::Class;
use crate::limits::BUCKETS;
use crate::packet::Packet;
use crate::queue::{LANES, MAIN_LANE};
use crate::set::LaneSet;
use std::collections::VecDeque;
use std::net::SocketAddr;

/// How far delivery has come: every batch before `id`, and the first `taken` messages of that one.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Checkpoint {
    pub id: u64,
    pub taken: u32,
}

/// A sealed batch, on disk or on its way there.
pub(super) struct SweptBatch {
    /// `taken` counts its messages that have left for good.
    pub summary: BatchSummary,
    pub synced: bool,
    /// The spool has a buffer of ours for it, to write or to fill.
    pub io_pending: bool,
    /// It was dropped, except for the messages that were in frames then.
    pub dropped: bool,
    /// Its messages, when they were read back or could not be written.
    pub body: Option<Batch>,
}

impl SweptBatch {
    pub fn new(summary: BatchSummary) -> Self {
        Self { summary, synced: false, io_pending: false, dropped: false, body: None }
    }

    pub fn is_done(&self) -> bool {
        self.summary.taken == self.summary.messages
    }

    pub fn is_being_written(&self) -> bool {
        self.io_pending && !self.synced
    }
}

/// A queue to sweep, and how many of its messages.
pub(crate) struct PlannedSweep {
    pub class: Class,
    pub messages: u32,
}

/// How many batch buffers a priority is using.
#[derive(Default)]
pub(super) struct BuffersInUse {
    pub writing: usize,
    pub reading: usize,
}

impl BuffersInUse {
    /// A synced batch had its buffer for reading, and any other for writing.
    pub fn release(&mut self, synced: bool) {
        if synced {
            self.reading -= 1;
        } else {
            self.writing -= 1;
        }
    }
}

/// What a stop leaves of a priority on a disk that has failed.
#[derive(Clone, Copy)]
pub(super) struct LeftOnDisk {
    pub messages: u64,
    /// Where the spool's checkpoint belongs.
    pub checkpoint: Checkpoint,
}

/// Where the main lane's swept messages are going.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Destinations {
    One(SocketAddr),
    /// Or not known, as after a restart.
    #[default]
    Several,
}

impl Destinations {
    pub fn of(frame: &[u8]) -> Self {
        Packet::parse_start(frame).map_or(Self::Several, |packet| Self::One(packet.envelope().to))
    }
}

/// One priority's swept messages.
#[derive(Default)]
pub(super) struct SweptBacklog {
    /// Oldest first.
    pub batches: VecDeque<SweptBatch>,
    /// The batch being filled, whose id is `next_id`.
    pub open: Option<Batch>,
    pub next_id: u64,
    pub buffers: BuffersInUse,
    pub plan: Vec<PlannedSweep>,

    /// By lane and then bucket, the last batch that has a message of it.
    pub last_batch: Vec<u64>,
    /// The same by lane alone.
    pub last_of_lane: [u64; LANES],
    pub destinations: Destinations,
    /// The lanes whose messages are being moved to the end of the list.
    pub moving_lanes: LaneSet,
    /// The last batch that they are moved out of.
    pub moving_until: u64,
    /// The last batch that such a message was copied into.
    pub moved_into: u64,

    /// Messages of the first batch that are in frames.
    pub in_frames: u32,
    /// Where in its body the next one starts, if that is known.
    pub cursor: Option<usize>,
    /// The first of its messages that was put back.
    pub unfinished: Option<u32>,
    /// How many of those wait at the front of their queue.
    pub put_back: u32,

    /// The last checkpoint that the spool was asked to record.
    pub requested: Checkpoint,
    /// The last that it has recorded.
    pub confirmed: Checkpoint,
    /// The spool's last answer was a refusal, so no new batch is started.
    pub refusing: bool,
    /// While a refused batch is not on disk, when to try again.
    pub retry_at: Option<u64>,
    /// Set once the list has only what the disk did not take at a stop.
    pub left_on_disk: Option<LeftOnDisk>,

    /// Messages dequeued since the monitor's last check.
    pub dequeued: u32,
    /// Whether any was since the last tick.
    pub was_read: bool,
    pub last_read: Option<u64>,
}

impl SweptBacklog {
    /// For a priority that sweeps. The default, which allocates nothing, serves for the others.
    pub fn new() -> Self {
        let start = Checkpoint { id: 1, taken: 0 };
        Self {
            next_id: start.id,
            requested: start,
            confirmed: start,
            last_batch: vec![0; LANES * BUCKETS],
            plan: Vec::with_capacity(BUCKETS),
            ..Self::default()
        }
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty() && self.open.is_none()
    }

    /// How far delivery has surely come.
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { id: self.first_id(), taken: self.surely_taken() }
    }

    /// Every batch before this one is done.
    pub fn first_id(&self) -> u64 {
        self.batches.front().map_or(self.next_id, |batch| batch.summary.id)
    }

    /// How many messages at the start of the first batch have all left. A backend may finish them in any order.
    pub fn surely_taken(&self) -> u32 {
        let first = self.batches.front().filter(|_| self.in_frames == 0);
        first.map_or(0, |batch| batch.summary.taken.min(self.unfinished.unwrap_or(u32::MAX)))
    }

    pub fn find(&mut self, id: u64) -> Option<&mut SweptBatch> {
        let at = self.batches.binary_search_by_key(&id, |batch| batch.summary.id).ok()?;
        self.batches.get_mut(at)
    }

    /// Keeps a buffer that the spool gave back. It is not wanted if its batch is gone, or it lacks messages.
    pub fn keep_body(&mut self, body: Batch) -> Result<(), Batch> {
        match self.find(body.summary.id) {
            Some(batch) if body.summary.messages >= batch.summary.messages => {
                batch.io_pending = false;
                batch.body = Some(body);
                Ok(())
            }
            _ => Err(body),
        }
    }

    /// The next batch starts only once the spool has recorded the last one as done, so a crash repeats at most one.
    pub fn is_returnable(&self) -> bool {
        let is_confirmed =
            |id: u64| self.confirmed.id == id || self.left_on_disk.is_some() || self.is_checkpoint_held();
        self.batches.front().is_some_and(|SweptBatch { summary, body, .. }| {
            body.is_some() && summary.taken + self.in_frames < summary.messages && is_confirmed(summary.id)
        })
    }

    pub fn has_lane(&self, lane: usize) -> bool {
        self.last_of_lane[lane] >= self.first_id()
    }

    /// Notes that the open batch has a message of a lane's bucket.
    pub fn note_swept(&mut self, lane: usize, bucket: usize, frame: &[u8]) {
        if lane == MAIN_LANE && !self.has_lane(lane) {
            self.destinations = Destinations::of(frame);
        } else if lane == MAIN_LANE && self.destinations != Destinations::of(frame) {
            self.destinations = Destinations::Several;
        }
        self.last_batch[lane * BUCKETS + bucket] = self.next_id;
        self.last_of_lane[lane] = self.next_id;
    }

    /// Whether a moved message's copy has yet to reach the disk. Its original must stay until then.
    pub fn awaits_copy(&self) -> bool {
        let is_open = self.moved_into == self.next_id && self.open.is_some();
        let at = self.batches.binary_search_by_key(&self.moved_into, |batch| batch.summary.id);
        is_open || at.is_ok_and(|at| !self.batches[at].synced)
    }

    /// Whether the checkpoint has to stay behind, as the disk refuses such a copy. Delivery then goes on without it.
    pub fn is_checkpoint_held(&self) -> bool {
        self.retry_at.is_some() && self.awaits_copy()
    }
}
