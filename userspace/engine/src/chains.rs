//! One direction's waiting messages: a chain for each priority and source, and the turns that the sources take.
//!
//! A source is a group and a bucket in it. Its chain exists only while it holds a message, so memory follows the
//! pool, not the number of possible sources. At each priority the groups that wait sit in a ring, and so do the
//! chains within each group: a seat in the most urgent ring, with the chain's length, is the source's indicator.

mod fullest;

use crate::account::SourceAccount;
use crate::class::{BUCKETS, Class, MAX_PRIORITIES, UNNAMED};
use crate::frame::{Chain, Frame, Link, Links};
use crate::settings::{Settings, TieBreak};
use crate::turns::{Draw, Seat, Turns};

/// The messages in one turn of a bucket, and of a group for each unit of its weight.
pub const QUANTUM: u32 = 4;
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

#[derive(Clone, Copy, Default)]
struct Level {
    groups: Turns,
    /// The group that last proved to hold most for its weight.
    fullest: u32,
}

pub(crate) struct Chains {
    queues: Vec<Seat<Queue>>,
    unused: u32,
    /// Finds a class's queue.
    index: Vec<u32>,
    priority_bits: u32,
    /// By priority, then group.
    groups: Vec<Seat<Group>>,
    group_count: usize,
    levels: Box<[Level; MAX_PRIORITIES]>,
    /// The priorities that have a message to send.
    ready: u64,
    draw: Option<Draw>,
    /// Goes round the queues to keep `fullest` true as they drain.
    hand: usize,
    links: Links,
}

impl Chains {
    pub(crate) fn new(settings: &Settings, most_messages: u32, links: Links) -> Self {
        let (priorities, group_count) = (settings.priorities.len(), UNNAMED + 1 + settings.sources.len());
        let most_sources = (most_messages as usize).min(priorities * (group_count - 1) * BUCKETS);
        let most_queues = most_sources + priorities + 1;
        let mut queues = Vec::with_capacity(most_queues);
        queues.push(Seat::default());
        let mut groups: Vec<Seat<Group>> = (0..priorities * group_count).map(|_| Seat::default()).collect();
        for (at, group) in groups.iter_mut().enumerate() {
            group.holder.ready = Turns::new(MAX_PRIORITIES + at);
        }
        let random = settings.tie_break == TieBreak::Random;
        let mut chains = Self {
            queues,
            unused: NONE,
            index: vec![NONE; most_sources.next_power_of_two()],
            priority_bits: priorities.next_power_of_two().ilog2(),
            draw: random.then(|| Draw::new(most_queues + groups.len(), settings.hash_key)),
            groups,
            group_count,
            levels: Box::new(std::array::from_fn(|at| Level {
                groups: Turns::new(at),
                fullest: (at * group_count + UNNAMED) as u32,
            })),
            ready: 0,
            hand: 0,
            links,
        };
        chains.set_weights(settings);
        chains
    }

    pub(crate) fn set_weights(&mut self, settings: &Settings) {
        let weights = [1; UNNAMED + 1].into_iter().chain(settings.sources.iter().map(|source| source.weight));
        self.groups.iter_mut().zip(weights.cycle()).for_each(|(group, weight)| group.holder.weight = weight);
    }

    #[inline]
    pub(crate) fn ready(&self) -> u64 {
        self.ready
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

    /// A source's priorities lie side by side, so they share a cache line.
    #[inline]
    fn slot(&self, class: Class) -> usize {
        ((class.bucket() + class.group() * 2531) << self.priority_bits | class.priority()) & (self.index.len() - 1)
    }

    #[inline]
    pub(crate) fn find(&self, class: Class) -> Option<u32> {
        let mut queue = self.index[self.slot(class)];
        while queue != NONE && self.queue(queue).class != class {
            queue = self.queue(queue).next;
        }
        (queue != NONE).then_some(queue)
    }

    /// Appends a message. If it starts a queue, `behind` says whether that is a tail.
    #[inline(always)]
    pub(crate) fn push(&mut self, frame: Frame, class: Class, behind: bool) {
        let group = self.group_of(class);
        self.groups[group as usize].holder.waiting += 1;
        if let Some(queue) = self.find(class) {
            self.queues[queue as usize].holder.chain.push(frame, &self.links);
            return self.compare(queue);
        }
        if self.unused == NONE {
            self.unused = self.queues.len() as u32;
            self.queues.push(Seat::default());
        }
        let (queue, slot) = (self.unused, self.slot(class));
        let next = std::mem::replace(&mut self.index[slot], queue);
        let new = Queue { class, chain: Chain::of(frame), next, behind };
        self.unused = std::mem::replace(&mut self.queues[queue as usize].holder, new).next;
        self.seat(queue, group, class.priority(), behind);
    }

    #[inline(always)]
    fn seat(&mut self, queue: u32, group: u32, priority: usize, behind: bool) {
        let seated = &mut self.groups[group as usize].holder;
        if behind {
            return seated.behind.join(&mut self.queues, queue, &mut None);
        }
        seated.ready.join(&mut self.queues, queue, &mut self.draw);
        if seated.ready.len() == 1 {
            self.levels[priority].groups.join(&mut self.groups, group, &mut self.draw);
            self.ready |= 1 << priority;
        }
    }

    fn unseat(&mut self, queue: u32) {
        let Queue { class, behind, .. } = *self.queue(queue);
        let group = self.group_of(class);
        let seated = &mut self.groups[group as usize].holder;
        if behind {
            return seated.behind.leave(&mut self.queues, queue, &mut None);
        }
        seated.ready.leave(&mut self.queues, queue, &mut self.draw);
        if seated.ready.len() == 0 {
            self.unseat_group(group, class.priority());
        }
    }

    #[inline]
    fn unseat_group(&mut self, group: u32, priority: usize) {
        let groups = &mut self.levels[priority].groups;
        groups.leave(&mut self.groups, group, &mut self.draw);
        self.ready &= !(u64::from(groups.len() == 0) << priority);
    }

    /// Forgets a queue that has emptied and left its ring.
    #[inline(always)]
    fn retire(&mut self, queue: u32) {
        let retired = &mut self.queues[queue as usize].holder;
        let (class, next) = (retired.class, std::mem::replace(&mut retired.next, self.unused));
        self.unused = queue;
        let slot = self.slot(class);
        let mut before = self.index[slot];
        if before == queue {
            self.index[slot] = next;
            return;
        }
        while self.queue(before).next != queue {
            before = self.queue(before).next;
        }
        self.queues[before as usize].holder.next = next;
    }

    /// Hands over the messages of a priority in their turns, until none is left or `visit` says that it has enough.
    #[inline(always)]
    pub(crate) fn serve(&mut self, priority: usize, mut visit: impl FnMut(Frame, &Link) -> bool) {
        let mut more = true;
        while more && self.ready >> priority & 1 != 0 {
            let weight = |group: u32| self.groups[group as usize].holder.weight * QUANTUM;
            let (group, mut turn) = self.levels[priority].groups.turn(&mut self.draw, weight);
            if self.levels[priority].groups.len() == 1 {
                // Alone, a group need not break off to give itself the next turn.
                turn = u32::MAX;
            }
            let (mut ring, mut served) = (self.groups[group as usize].holder.ready, 0);
            while more && served < turn && ring.len() > 0 {
                let (queue, quantum) = ring.turn(&mut self.draw, |_| QUANTUM);
                let chain = &mut self.queues[queue as usize].holder.chain;
                let (most, mut run) = (quantum.min(turn - served), 0);
                while let Some((frame, link)) = chain.pop(&self.links) {
                    (more, run) = (visit(frame, link), run + 1);
                    if !more || run == most {
                        break;
                    }
                }
                served += run;
                if chain.len() == 0 {
                    ring.leave(&mut self.queues, queue, &mut self.draw);
                    self.retire(queue);
                } else {
                    ring.used(&self.queues, run);
                }
            }
            let seated = &mut self.groups[group as usize].holder;
            (seated.ready, seated.waiting, seated.served) =
                (ring, seated.waiting - served, seated.served + u64::from(served));
            if ring.len() == 0 {
                self.unseat_group(group, priority);
            } else if turn != u32::MAX {
                self.levels[priority].groups.used(&self.groups, served);
            }
        }
    }

    /// Takes the oldest message of a queue, out of turn.
    pub(crate) fn pop(&mut self, queue: u32) -> Option<Frame> {
        let (frame, _) = self.queues[queue as usize].holder.chain.pop(&self.links)?;
        let group = self.group_of(self.queue(queue).class);
        self.groups[group as usize].holder.waiting -= 1;
        if self.queue(queue).chain.len() == 0 {
            self.unseat(queue);
            self.retire(queue);
        }
        Some(frame)
    }

    /// Makes a queue a tail, or lets it take turns again.
    pub(crate) fn set_behind(&mut self, queue: u32, behind: bool) {
        if self.queue(queue).behind != behind {
            self.unseat(queue);
            self.queues[queue as usize].holder.behind = behind;
            let class = self.queue(queue).class;
            self.seat(queue, self.group_of(class), class.priority(), behind);
        }
    }

    /// Lets the tails of a priority take turns again if their buckets are `clear`.
    pub(crate) fn release_tails(&mut self, priority: usize, clear: impl Fn(usize) -> bool) {
        for group in self.groups_at(priority) {
            let tails = self.groups[group].holder.behind;
            let mut queue = tails.first().unwrap_or(NONE);
            for _ in 0..tails.len() {
                let next = Turns::after(&self.queues, queue);
                self.set_behind(queue, !clear(self.queue(queue).class.bucket()));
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
        let groups = self.groups[self.groups_at(priority)].iter().map(|group| &group.holder);
        groups.flat_map(|group| group.ready.iter(&self.queues).chain(group.behind.iter(&self.queues)))
    }

    /// Counts a message that was refused or displaced against its source.
    pub(crate) fn count_refused(&mut self, class: Class) {
        let group = self.group_of(class);
        self.groups[group as usize].holder.refused += 1;
    }

    /// The unnamed terminals, then each named source.
    pub(crate) fn sources(&self) -> Vec<SourceAccount> {
        let mut sources = vec![SourceAccount::default(); self.group_count];
        for (at, Seat { holder: group, .. }) in self.groups.iter().enumerate() {
            let (source, waiting) = (&mut sources[at % self.group_count], u64::from(group.waiting));
            source.waiting += waiting;
            source.served += group.served;
            source.refused += group.refused;
            source.indicator = source.indicator.or((waiting > 0).then_some((at / self.group_count, waiting)));
        }
        sources.split_off(UNNAMED)
    }
}
