//! One direction's waiting messages: a chain for each priority and source, and the turns that the sources take.
//!
//! A source is a group and a bucket in it. Its chain exists only while it holds a message, so memory follows the
//! pool, not the number of possible sources. At each priority the groups that wait sit in a ring, and so do the
//! chains within each group: a seat in the most urgent ring, with the chain's length, is the source's indicator.
//!
//! Turns matter only when some messages must stay behind. So while no source queue of a priority waits, its arrivals
//! go into one plain chain, which either leaves whole or is then [sorted](Chains::sort) by source.

mod fullest;
mod index;
mod lanes;

use crate::account::SourceAccount;
use crate::class::{BUCKETS, Class, MAX_PRIORITIES, RETURNED, UNNAMED, members};
use crate::frame::{Chain, Frame, Links, LinksView, Message};
use crate::gate::{LANES, LaneSet, MAIN_LANE};
use crate::settings::{Settings, TieBreak};
use crate::turns::{Draw, Seat, Turns};
use index::Index;

/// The messages in one turn of a bucket, and of a group for each unit of its weight.
pub const QUANTUM: u32 = 4;
/// A growing queue is held against the fullest at every multiple of this length.
const COMPARE_EVERY: u32 = 32;
/// Queue 0 is never used: it ends lists, and always stands empty.
const NONE: u32 = 0;

/// One source's messages of one priority.
#[derive(Default)]
pub(crate) struct Queue {
    pub(crate) class: Class,
    pub(crate) chain: Chain,
    /// The next queue in the same slot of the index, or the next unused one.
    next: u32,
    /// It is a tail: earlier messages of its source are in the spool, so it takes no turns.
    pub(crate) behind: bool,
}

/// One group's queues of one priority.
#[derive(Default)]
struct Group {
    ready: Turns,
    behind: Turns,
    waiting: u32,
    weight: u32,
    /// The queue that last proved the longest. It may have emptied or been reused since.
    fullest: u32,
    served: u64,
    refused: u64,
}

impl Group {
    /// Says whether the queue is its only one that takes turns.
    #[inline(always)]
    fn seat(&mut self, queues: &mut [Seat<Queue>], queue: u32, behind: bool, draw: &mut Option<Draw>) -> bool {
        if behind {
            std::hint::cold_path();
            self.behind.join(queues, queue, &mut None);
            return false;
        }
        self.ready.join(queues, queue, draw);
        self.ready.len() == 1
    }
}

#[derive(Clone, Copy, Default)]
struct Level {
    groups: Turns,
    /// The group that last proved to hold most for its weight.
    fullest: u32,
    /// The turns that returned messages have let go by since their last.
    passed: u32,
}

pub(crate) struct Chains {
    queues: Vec<Seat<Queue>>,
    index: Index,
    backend: usize,
    /// By lane, priority and group. The main lane's have the counts and the tails of all lanes. A lane gets its own when
    /// it is first used.
    groups: Vec<Seat<Group>>,
    group_count: usize,
    groups_per_lane: usize,
    /// By lane, then priority.
    levels: Box<[Level; LANES * MAX_PRIORITIES]>,
    /// By lane, the priorities in which a queue takes turns.
    ready: [u64; LANES],
    /// By lane, how many messages were diverted there and still wait, and the lanes that have any.
    diverted: [u32; LANES],
    occupied: LaneSet,
    /// By priority, the messages that are not sorted by source, and the priorities that have any.
    unsorted: [Chain; MAX_PRIORITIES],
    any_unsorted: u64,
    draw: Option<Draw>,
    /// Goes round the queues to keep `fullest` true as they drain.
    hand: usize,
    /// The longest queues that the hand has passed.
    longest: [u32; fullest::LONGEST],
    links: Links,
}

impl Chains {
    pub(crate) fn new(settings: &Settings, backend: usize, lanes: usize, most_messages: u32, links: Links) -> Self {
        let priorities = settings.priorities.len();
        let group_count = UNNAMED + 1 + settings.sources.len();
        let most_sources = (most_messages as usize).min(lanes * priorities * (group_count - 1) * BUCKETS);
        let most_queues = most_sources + priorities + 3;
        let mut queues = Vec::with_capacity(most_queues);
        queues.push(Seat::default());
        let mut groups: Vec<Seat<Group>> = (0..priorities * group_count).map(|_| Seat::default()).collect();
        for (at, group) in groups.iter_mut().enumerate() {
            group.holder.ready = Turns::new(LANES * MAX_PRIORITIES + at);
        }
        let random = settings.tie_break == TieBreak::Random;
        let mut chains = Self {
            queues,
            index: Index::new(most_sources, priorities),
            draw: random.then(|| Draw::new(most_queues + groups.len(), settings.hash_key)),
            backend,
            groups,
            group_count,
            groups_per_lane: priorities * group_count,
            levels: Box::new(std::array::from_fn(|at| Level {
                groups: Turns::new(at),
                fullest: (at * group_count + UNNAMED) as u32,
                passed: 0,
            })),
            ready: [0; LANES],
            diverted: [0; LANES],
            occupied: LaneSet::default(),
            unsorted: std::array::from_fn(|_| Chain::default()),
            any_unsorted: 0,
            hand: 0,
            longest: [NONE; fullest::LONGEST],
            links,
        };
        chains.set_weights(settings);
        chains
    }

    pub(crate) fn set_weights(&mut self, settings: &Settings) {
        let weights = [1; UNNAMED + 1].into_iter().chain(settings.sources.iter().map(|source| source.weight));
        self.groups.iter_mut().zip(weights.cycle()).for_each(|(group, weight)| group.holder.weight = weight);
    }

    /// The priorities that have a message to send in the main lane.
    #[inline]
    pub(crate) fn ready(&self) -> u64 {
        self.ready[MAIN_LANE] | self.any_unsorted
    }

    /// The priorities whose arrivals must go straight into their source's queue.
    #[inline]
    pub(crate) fn contended(&self) -> u64 {
        self.ready[MAIN_LANE]
    }

    /// Whether `room` messages are all that wait, as far as is known without counting queues.
    #[inline]
    pub(crate) fn all_fit(&self, room: usize) -> bool {
        self.ready[MAIN_LANE] == 0
            && members(self.any_unsorted).map(|priority| self.unsorted[priority].len() as usize).sum::<usize>() <= room
    }

    /// Appends a message of a priority that is not [contended](Self::contended) and has no tails.
    #[inline(always)]
    pub(crate) fn push_unsorted(&mut self, frame: Frame, priority: usize, links: LinksView<'_>) {
        self.unsorted[priority].push(frame, links);
        self.any_unsorted |= 1 << priority;
    }

    /// Puts every message in its source's queue. All that looks at queues needs this done first.
    #[inline]
    pub(crate) fn sort(&mut self) {
        members(self.any_unsorted).for_each(|priority| self.sort_priority(priority));
    }

    #[inline(never)]
    fn sort_priority(&mut self, priority: usize) {
        let mut chain = std::mem::take(&mut self.unsorted[priority]);
        self.any_unsorted &= !(1 << priority);
        while let Some((frame, class)) = chain.pop(self.links.view()).map(|(frame, link)| (frame, link.class())) {
            self.push(frame, class, || false);
        }
    }

    #[inline]
    pub(crate) fn queue(&self, queue: u32) -> &Queue {
        &self.queues[queue as usize].holder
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

    /// Appends a message. If it starts a queue, `behind` says whether that is a tail.
    #[inline(always)]
    pub(crate) fn push(&mut self, frame: Frame, class: Class, behind: impl FnOnce() -> bool) {
        if self.index.is_exhausted() {
            self.grow();
        }
        let group = self.group_of(class);
        let queues = &mut self.queues[..];
        let seated = &mut self.groups[group as usize].holder;
        seated.waiting += 1;
        if let Some(queue) = self.index.find(queues, class) {
            let chain = &mut queues[queue as usize].holder.chain;
            chain.push(frame, self.links.view());
            if chain.len() % COMPARE_EVERY == 0 {
                self.compare(queue);
            }
            return;
        }
        let behind = behind();
        let queue = self.index.enter(queues, Queue { class, chain: Chain::of(frame), next: NONE, behind });
        if seated.seat(queues, queue, behind, &mut self.draw) {
            self.seat_group(group, MAIN_LANE, class.priority());
        }
    }

    /// Within the capacity that was set aside, so memory is touched only as far as it is needed.
    #[cold]
    fn grow(&mut self) {
        self.index.add_unused(self.queues.len() as u32);
        self.queues.push(Seat::default());
    }

    #[cold]
    fn seat_group(&mut self, group: u32, lane: usize, priority: usize) {
        self.levels[lane * MAX_PRIORITIES + priority].groups.join(&mut self.groups, group, &mut self.draw);
        self.ready[lane] |= 1 << priority;
    }

    /// The lane of a queue, and the group that has the ring for it.
    fn ring_of(&self, queue: u32) -> (usize, u32) {
        let Queue { class, behind, .. } = *self.queue(queue);
        let lane = if behind { MAIN_LANE } else { class.lane(self.backend) };
        (lane, (lane * self.groups_per_lane) as u32 + self.group_of(class))
    }

    fn seat(&mut self, queue: u32) {
        let Queue { class, behind, .. } = *self.queue(queue);
        let (lane, group) = self.ring_of(queue);
        if self.groups[group as usize].holder.seat(&mut self.queues, queue, behind, &mut self.draw) {
            self.seat_group(group, lane, class.priority());
        }
    }

    fn unseat(&mut self, queue: u32) {
        let Queue { class, behind, .. } = *self.queue(queue);
        let (lane, group) = self.ring_of(queue);
        let seated = &mut self.groups[group as usize].holder;
        if behind {
            return seated.behind.leave(&mut self.queues, queue, &mut None);
        }
        seated.ready.leave(&mut self.queues, queue, &mut self.draw);
        if seated.ready.len() == 0 {
            self.unseat_group(group, lane, class.priority());
        }
    }

    #[inline]
    fn unseat_group(&mut self, group: u32, lane: usize, priority: usize) {
        let groups = &mut self.levels[lane * MAX_PRIORITIES + priority].groups;
        groups.leave(&mut self.groups, group, &mut self.draw);
        self.ready[lane] &= !(u64::from(groups.len() == 0) << priority);
    }

    /// Appends up to `most` messages of a priority, in their sources' turns.
    #[inline]
    pub(crate) fn serve(&mut self, priority: usize, most: usize, out: &mut Vec<Message>) {
        let mut left = most as u32;
        if self.unsorted[priority].len() > left {
            self.sort_priority(priority);
        } else if self.unsorted[priority].len() > 0 {
            return self.serve_unsorted(priority, out);
        }
        while left > 0 && self.ready[MAIN_LANE] >> priority & 1 != 0 {
            let groups = &mut self.levels[priority].groups;
            let weight = |group: u32| self.groups[group as usize].holder.weight * QUANTUM;
            // Alone, a group need not break off to give itself the next turn.
            let alone = groups.len() == 1;
            let (group, turn) = groups.turn(&mut self.draw, weight);
            if !alone && turn == QUANTUM && self.passes(priority, group) {
                self.levels[priority].groups.used(&self.groups, turn);
                continue;
            }
            let served = self.serve_group(group, if alone { left } else { turn.min(left) }, out);
            left -= served;
            if self.groups[group as usize].holder.ready.len() == 0 {
                self.unseat_group(group, MAIN_LANE, priority);
            } else if !alone {
                self.levels[priority].groups.used(&self.groups, served);
            }
        }
    }

    /// Whether `group` is the returned messages, and lets this turn go by. They get as many as one unnamed source, or
    /// a loud terminal's backlog would take half the pace from any number of quiet ones.
    fn passes(&mut self, priority: usize, group: u32) -> bool {
        if group as usize != priority * self.group_count + RETURNED {
            return false;
        }
        let rivals = self.groups[priority * self.group_count + UNNAMED].holder.ready.len();
        let passed = &mut self.levels[priority].passed;
        *passed = if *passed + 1 < rivals { *passed + 1 } else { 0 };
        *passed > 0
    }

    #[inline]
    fn serve_unsorted(&mut self, priority: usize, out: &mut Vec<Message>) {
        let chain = std::mem::take(&mut self.unsorted[priority]);
        let links = self.links.view();
        let first = out.len();
        self.any_unsorted &= !(1 << priority);
        out.extend(chain.into_messages(links));
        match &mut self.groups[priority * self.group_count..][..self.group_count] {
            [_, unnamed] => unnamed.holder.served += (out.len() - first) as u64,
            groups => out[first..]
                .iter()
                .for_each(|message| groups[links.of(&message.frame).class().group()].holder.served += 1),
        }
    }

    #[inline(never)]
    fn serve_group(&mut self, group: u32, most: u32, out: &mut Vec<Message>) -> u32 {
        let queues = &mut self.queues[..];
        let links = self.links.view();
        let seated = &mut self.groups[group as usize].holder;
        let mut ring = seated.ready;
        let first = out.len();
        let mut next = || {
            let (queue, _) = (ring.len() > 0).then(|| ring.turn(&mut self.draw, |_| QUANTUM))?;
            let chain = &mut queues[queue as usize].holder.chain;
            let (frame, link) = chain.pop(links)?;
            if chain.len() == 0 {
                ring.leave(queues, queue, &mut self.draw);
                self.index.retire(queues, queue);
            } else {
                chain.prefetch(links);
                ring.used(queues, 1);
            }
            Some(link.message(frame))
        };
        for _ in 0..most {
            let Some(message) = next() else { break };
            out.push(message);
        }
        let served = (out.len() - first) as u32;
        seated.ready = ring;
        seated.waiting = seated.waiting - served;
        seated.served = seated.served + u64::from(served);
        served
    }

    /// Takes the oldest message of a queue, out of turn.
    pub(crate) fn pop(&mut self, queue: u32) -> Option<Frame> {
        let (frame, _) = self.queues[queue as usize].holder.chain.pop(self.links.view())?;
        let key = self.queue(queue).class;
        let group = self.group_of(key);
        self.groups[group as usize].holder.waiting -= 1;
        self.count_diverted(key, -1);
        if self.queue(queue).chain.len() == 0 {
            self.unseat(queue);
            self.index.retire(&mut self.queues, queue);
        }
        Some(frame)
    }

    /// Makes a queue a tail, or lets it take turns again.
    pub(crate) fn set_behind(&mut self, queue: u32, behind: bool) {
        if self.queue(queue).behind != behind {
            self.unseat(queue);
            self.queues[queue as usize].holder.behind = behind;
            self.seat(queue);
        }
    }

    /// Lets the tails of a priority take turns again if their keys are `clear`.
    pub(crate) fn release_tails(&mut self, priority: usize, clear: impl Fn(Class) -> bool) {
        for group in self.groups_at(priority) {
            let tails = self.groups[group].holder.behind;
            let mut queue = tails.first().unwrap_or(NONE);
            for _ in 0..tails.len() {
                let next = Turns::after(&self.queues, queue);
                self.set_behind(queue, !clear(self.queue(queue).class));
                queue = next;
            }
        }
    }

    /// Every queue's number, used or not. One that is unused is empty.
    pub(crate) fn numbers(&self) -> std::ops::Range<u32> {
        1..self.queues.len() as u32
    }

    /// The terminals' queues at a priority.
    pub(crate) fn queues_at(&self, priority: usize) -> impl Iterator<Item = &Queue> {
        let in_lane = move |lane: usize| &self.groups[lane * self.groups_per_lane..][self.groups_at(priority)];
        let groups = self.lanes().flat_map(in_lane).map(|group| &group.holder);
        groups.flat_map(|group| group.ready.iter(&self.queues).chain(group.behind.iter(&self.queues)))
    }

    /// Counts a message that was refused or displaced against its source.
    pub(crate) fn count_refused(&mut self, class: Class) {
        let group = self.group_of(class);
        self.groups[group as usize].holder.refused += 1;
    }

    /// Corrects the count of a group's messages that left in its turns.
    pub(crate) fn count_served(&mut self, priority: usize, group: usize, change: i64) {
        let served = &mut self.groups[priority * self.group_count + group].holder.served;
        *served = served.wrapping_add_signed(change);
    }

    /// The unnamed terminals, then each named source.
    pub(crate) fn sources(&self) -> Vec<SourceAccount> {
        let mut sources = vec![SourceAccount::default(); self.group_count];
        for (at, Seat { holder: group, .. }) in self.groups[..self.groups_per_lane].iter().enumerate() {
            let source = &mut sources[at % self.group_count];
            let waiting = u64::from(group.waiting);
            source.waiting += waiting;
            source.served += group.served;
            source.refused += group.refused;
            source.indicator = source.indicator.or((waiting > 0).then_some((at / self.group_count, waiting)));
        }
        sources.split_off(UNNAMED)
    }
}
