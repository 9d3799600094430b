//! One direction's waiting messages: a chain for each priority and source, and the turns that the sources take.
//!
//! A source is a group and a bucket in it. Its chain exists only while it holds a message, so memory follows the
//! pool, not the number of possible sources. At each priority the groups that wait sit in a ring, and so do the
//! chains within each group: a place in the most urgent ring, with the chain's length, is the source's indicator.
//!
//! Turns matter only when some messages must stay behind. So while no source queue of a priority waits, its arrivals
//! go into one plain chain, which either leaves whole or is then [sorted](Chains::sort) by source.

mod counts;
mod fullest;
mod index;
mod lanes;
mod serve;

use super::gate::{LANES, MAIN_LANE};
use super::round_robin::{RandomPicker, RingNode, RoundRobin};
use crate::class::{Class, UNNAMED};
use crate::limits::{BUCKETS, MAX_PRIORITIES};
use crate::pool::{Chain, Frame, FrameMetaTable, FrameMetaView};
use crate::set::{LaneSet, PrioritySet};
use crate::settings::{Settings, TieBreak};
use index::QueueIndex;

/// The messages in one turn of a bucket, and of a group for each unit of its weight.
pub const QUANTUM: u32 = 4;
/// A growing queue is compared with the fullest at every multiple of this length.
const COMPARE_EVERY: u32 = 32;
/// Queue 0 is never used: it ends lists, and always stands empty.
const NONE: u32 = 0;

/// One source's messages of one priority.
#[derive(Default)]
pub(crate) struct SourceQueue {
    pub(crate) class: Class,
    pub(crate) chain: Chain,
    /// The next queue in the same slot of the index, or the next unused one.
    next: u32,
    /// It is a tail: earlier messages of its source are in the spool, so it takes no turns.
    pub(crate) is_tail: bool,
}

/// One group's queues of one priority.
#[derive(Default)]
struct SourceGroup {
    /// The queues that take turns.
    ready: RoundRobin,
    tails: RoundRobin,
    /// The messages in all of them, and the frames that those have beyond their first.
    waiting: u32,
    continuations: u32,
    weight: u32,
    /// The queue that last proved the longest. It may have emptied or been reused since.
    fullest: u32,
    served: u64,
    refused: u64,
}

impl SourceGroup {
    /// Adds a queue. Says whether it is now the only one that takes turns.
    #[inline(always)]
    fn join_ring(
        &mut self,
        queues: &mut [RingNode<SourceQueue>],
        queue: u32,
        is_tail: bool,
        picker: &mut Option<RandomPicker>,
    ) -> bool {
        if is_tail {
            std::hint::cold_path();
            self.tails.join(queues, queue, &mut None);
            return false;
        }
        self.ready.join(queues, queue, picker);
        self.ready.len() == 1
    }
}

/// The groups that take turns at one priority of one lane.
#[derive(Clone, Copy, Default)]
struct PriorityRing {
    groups: RoundRobin,
    /// The group that last proved to hold most for its weight.
    fullest: u32,
    /// The turns that returned messages have skipped since their last.
    skipped: u32,
}

/// Where the ring is that a queue belongs in.
struct RingLocation {
    lane: usize,
    /// An index into [`Chains::groups`].
    group: u32,
}

/// All the queues of one engine and direction.
pub(crate) struct Chains {
    /// By queue id.
    queues: Vec<RingNode<SourceQueue>>,
    index: QueueIndex,
    backend: usize,
    /// By lane, priority and group. The main lane's have the counts and the tails of all lanes. A lane gets its own when
    /// it is first used.
    groups: Vec<RingNode<SourceGroup>>,
    group_count: usize,
    groups_per_lane: usize,
    /// By lane, then priority.
    rings: Box<[PriorityRing; LANES * MAX_PRIORITIES]>,
    /// By lane, the priorities in which a queue takes turns.
    ready: [PrioritySet; LANES],
    /// By lane, how many messages were diverted there and still wait.
    diverted: [u32; LANES],
    /// The lanes that have any.
    occupied: LaneSet,
    /// By priority, the messages that are not sorted by source.
    unsorted: [Chain; MAX_PRIORITIES],
    /// The priorities that have any.
    any_unsorted: PrioritySet,
    picker: Option<RandomPicker>,
    /// Goes round the queues to keep `fullest` true as they drain.
    scan_cursor: usize,
    /// The longest queues that the cursor has passed.
    longest: [u32; fullest::LONGEST],
    /// Some messages may have several frames. If so, by queue id, the frames that they have beyond their first.
    has_long: bool,
    continuations: Vec<u32>,
    metadata: FrameMetaTable,
}

impl Chains {
    pub(crate) fn new(
        settings: &Settings,
        backend: usize,
        lanes: usize,
        most_messages: u32,
        metadata: FrameMetaTable,
    ) -> Self {
        let priorities = settings.backends[backend].priorities.len();
        let group_count = UNNAMED + 1 + settings.sources.len();
        let most_sources = (most_messages as usize).min(lanes * priorities * (group_count - 1) * BUCKETS);
        let most_queues = most_sources + priorities + 3;
        let mut queues = Vec::with_capacity(most_queues);
        queues.push(RingNode::default());
        let mut groups: Vec<RingNode<SourceGroup>> =
            (0..priorities * group_count).map(|_| RingNode::default()).collect();
        for (at, group) in groups.iter_mut().enumerate() {
            group.value.ready = RoundRobin::new(LANES * MAX_PRIORITIES + at);
        }
        let random = settings.tie_break == TieBreak::Random;
        let mut chains = Self {
            queues,
            index: QueueIndex::new(most_sources, priorities),
            picker: random.then(|| RandomPicker::new(most_queues + groups.len(), settings.hash_key)),
            backend,
            groups,
            group_count,
            groups_per_lane: priorities * group_count,
            rings: Box::new(std::array::from_fn(|at| PriorityRing {
                groups: RoundRobin::new(at),
                fullest: (at * group_count + UNNAMED) as u32,
                skipped: 0,
            })),
            ready: [PrioritySet::EMPTY; LANES],
            diverted: [0; LANES],
            occupied: LaneSet::EMPTY,
            unsorted: std::array::from_fn(|_| Chain::default()),
            any_unsorted: PrioritySet::EMPTY,
            scan_cursor: 0,
            longest: [NONE; fullest::LONGEST],
            has_long: false,
            continuations: vec![0; most_queues],
            metadata,
        };
        chains.set_weights(settings);
        chains
    }

    pub(crate) fn set_weights(&mut self, settings: &Settings) {
        let weights = [1; UNNAMED + 1].into_iter().chain(settings.sources.iter().map(|source| source.weight));
        for (group, weight) in self.groups.iter_mut().zip(weights.cycle()) {
            group.value.weight = weight;
        }
    }

    pub(crate) fn set_has_long(&mut self, has_long: bool) {
        self.has_long = has_long;
    }

    /// Counts the continuations of a message that joins a queue (1) or leaves it (-1).
    #[inline]
    fn count_continuations(&mut self, queue: u32, key: Class, frame: &Frame, sign: i32) {
        let metadata = self.metadata.view();
        if let Some(size) = self.has_long.then(|| metadata.long_size(metadata.of(frame))).flatten() {
            let group = self.group_of(key);
            for count in [&mut self.continuations[queue as usize], &mut self.groups[group as usize].value.continuations]
            {
                *count = count.wrapping_add_signed(sign * (size.frames as i32 - 1));
            }
        }
    }

    /// The priorities that have a message to send in the main lane.
    #[inline]
    pub(crate) fn ready(&self) -> PrioritySet {
        self.ready[MAIN_LANE] | self.any_unsorted
    }

    /// The priorities whose arrivals must go straight into their source's queue.
    #[inline]
    pub(crate) fn contended(&self) -> PrioritySet {
        self.ready[MAIN_LANE]
    }

    /// Whether `room` messages are all that wait, as far as is known without counting queues.
    #[inline]
    pub(crate) fn all_fit(&self, room: usize) -> bool {
        let lengths = self.any_unsorted.iter().map(|priority| self.unsorted[priority].len() as usize);
        self.ready[MAIN_LANE].is_empty() && lengths.sum::<usize>() <= room
    }

    /// Appends a message of a priority that is not [contended](Self::contended) and has no tails.
    #[inline(always)]
    pub(crate) fn push_unsorted(&mut self, frame: Frame, priority: usize, metadata: FrameMetaView<'_>) {
        self.unsorted[priority].push(frame, metadata);
        self.any_unsorted.insert(priority);
    }

    /// Puts every message in its source's queue. All that looks at queues needs this done first.
    #[inline]
    pub(crate) fn sort(&mut self) {
        for priority in self.any_unsorted.iter() {
            self.sort_priority(priority);
        }
    }

    #[inline(never)]
    fn sort_priority(&mut self, priority: usize) {
        let mut chain = std::mem::take(&mut self.unsorted[priority]);
        self.any_unsorted.remove(priority);
        while let Some((frame, meta)) = chain.pop(self.metadata.view()) {
            let class = meta.class();
            self.push(frame, class, || false);
        }
    }

    #[inline]
    pub(crate) fn queue(&self, queue: u32) -> &SourceQueue {
        &self.queues[queue as usize].value
    }

    #[inline]
    fn group_of(&self, class: Class) -> u32 {
        (class.priority() * self.group_count + class.group()) as u32
    }

    /// The groups of terminals at a priority, which leaves out what has returned from the spool.
    fn groups_at(&self, priority: usize) -> std::ops::Range<usize> {
        priority * self.group_count + UNNAMED..(priority + 1) * self.group_count
    }

    #[inline]
    pub(crate) fn find(&self, class: Class) -> Option<u32> {
        self.index.find(&self.queues, class)
    }

    /// Appends a message. If it starts a queue, `is_tail` says whether that is a tail.
    #[inline(always)]
    pub(crate) fn push(&mut self, frame: Frame, class: Class, is_tail: impl FnOnce() -> bool) {
        if self.has_long {
            std::hint::cold_path();
            return self.push_to(frame, class, is_tail());
        }
        if self.index.is_exhausted() {
            self.grow();
        }
        let group = self.group_of(class);
        let queues = &mut self.queues[..];
        let state = &mut self.groups[group as usize].value;
        state.waiting += 1;
        if let Some(queue) = self.index.find(queues, class) {
            let chain = &mut queues[queue as usize].value.chain;
            chain.push(frame, self.metadata.view());
            if chain.len().is_multiple_of(COMPARE_EVERY) {
                self.update_fullest(queue);
            }
            return;
        }
        let is_tail = is_tail();
        let queue = self.index.insert(queues, SourceQueue { class, chain: Chain::of(frame), next: NONE, is_tail });
        if state.join_ring(queues, queue, is_tail, &mut self.picker) {
            self.activate_group(group, MAIN_LANE, class.priority());
        }
    }

    /// Within the capacity that was set aside, so memory is touched only as far as it is needed.
    #[cold]
    fn grow(&mut self) {
        self.index.add_unused(self.queues.len() as u32);
        self.queues.push(RingNode::default());
    }

    #[cold]
    fn activate_group(&mut self, group: u32, lane: usize, priority: usize) {
        self.rings[lane * MAX_PRIORITIES + priority].groups.join(&mut self.groups, group, &mut self.picker);
        self.ready[lane].insert(priority);
    }

    fn ring_of(&self, queue: u32) -> RingLocation {
        let SourceQueue { class, is_tail, .. } = *self.queue(queue);
        let lane = if is_tail { MAIN_LANE } else { class.lane(self.backend) };
        let group = (lane * self.groups_per_lane) as u32 + self.group_of(class);
        RingLocation { lane, group }
    }

    fn join_ring(&mut self, queue: u32) {
        let SourceQueue { class, is_tail, .. } = *self.queue(queue);
        let RingLocation { lane, group } = self.ring_of(queue);
        if self.groups[group as usize].value.join_ring(&mut self.queues, queue, is_tail, &mut self.picker) {
            self.activate_group(group, lane, class.priority());
        }
    }

    fn leave_ring(&mut self, queue: u32) {
        let SourceQueue { class, is_tail, .. } = *self.queue(queue);
        let RingLocation { lane, group } = self.ring_of(queue);
        let state = &mut self.groups[group as usize].value;
        if is_tail {
            return state.tails.leave(&mut self.queues, queue, &mut None);
        }
        state.ready.leave(&mut self.queues, queue, &mut self.picker);
        if state.ready.is_empty() {
            self.deactivate_group(group, lane, class.priority());
        }
    }

    #[inline]
    fn deactivate_group(&mut self, group: u32, lane: usize, priority: usize) {
        let groups = &mut self.rings[lane * MAX_PRIORITIES + priority].groups;
        groups.leave(&mut self.groups, group, &mut self.picker);
        self.ready[lane].remove_if(priority, groups.is_empty());
    }

    /// Takes the oldest message of a queue, out of turn.
    pub(crate) fn pop(&mut self, queue: u32) -> Option<Frame> {
        let (frame, _) = self.queues[queue as usize].value.chain.pop(self.metadata.view())?;
        let key = self.queue(queue).class;
        self.count_continuations(queue, key, &frame, -1);
        let group = self.group_of(key);
        self.groups[group as usize].value.waiting -= 1;
        self.count_diverted(key, -1);
        if self.queue(queue).chain.is_empty() {
            self.leave_ring(queue);
            self.index.remove(&mut self.queues, queue);
        }
        Some(frame)
    }

    /// Makes a queue a tail, or lets it take turns again.
    pub(crate) fn set_tail(&mut self, queue: u32, is_tail: bool) {
        if self.queue(queue).is_tail != is_tail {
            self.leave_ring(queue);
            self.queues[queue as usize].value.is_tail = is_tail;
            self.join_ring(queue);
        }
    }

    /// Lets the tails of a priority take turns again if `may_send` holds of their keys.
    pub(crate) fn release_tails(&mut self, priority: usize, may_send: impl Fn(Class) -> bool) {
        for group in self.groups_at(priority) {
            let tails = self.groups[group].value.tails;
            let mut queue = tails.first().unwrap_or(NONE);
            for _ in 0..tails.len() {
                let next = RoundRobin::after(&self.queues, queue);
                self.set_tail(queue, !may_send(self.queue(queue).class));
                queue = next;
            }
        }
    }

    /// Every queue's id, used or not. One that is unused is empty.
    pub(crate) fn queue_ids(&self) -> std::ops::Range<u32> {
        1..self.queues.len() as u32
    }

    /// The terminals' queues at a priority.
    pub(crate) fn queues_at(&self, priority: usize) -> impl Iterator<Item = &SourceQueue> {
        let in_lane = move |lane: usize| &self.groups[lane * self.groups_per_lane..][self.groups_at(priority)];
        let groups = self.lanes().flat_map(in_lane).map(|group| &group.value);
        groups.flat_map(|group| group.ready.iter(&self.queues).chain(group.tails.iter(&self.queues)))
    }
}
