//! What a worker has for engines that others own.
//!
//! Each backend and direction has frames of its own in the pool, and all share some more. So behind an owner that is slow,
//! only that backend's messages are shed, the least urgent first, and the RX rings stay stocked.

use super::handoff::CountedChain;
use super::{EngineLocation, Pipeline};
use crate::class::Class;
use crate::direction::{Direction, PerDirection};
use crate::pool::{Memory, Message};
use crate::set::{PrioritySet, WorkerSet};

/// One backend's messages in one direction.
pub(super) struct Outbox {
    /// By priority, what is not handed over yet.
    chains: Vec<CountedChain>,
    /// The priorities whose chains are not empty.
    waiting: PrioritySet,
    /// The frames in all the chains.
    unsent: u32,
    drops: EarlyDrops,
}

/// Messages for one backend, in one direction, that were dropped before they reached its engine.
#[derive(Clone, Debug)]
pub struct EarlyDrops {
    /// By priority, for want of room.
    pub shed: Vec<u64>,
    /// By a rule.
    pub blocked: u64,
}

impl Outbox {
    pub(super) fn new(priorities: usize) -> Self {
        let chains = (0..priorities).map(|_| CountedChain::default()).collect();
        Self {
            chains,
            waiting: PrioritySet::EMPTY,
            unsent: 0,
            drops: EarlyDrops { shed: vec![0; priorities], blocked: 0 },
        }
    }
}

fn channel(backend: usize, direction: Direction) -> usize {
    2 * backend + direction as usize
}

fn backend_of(channel: usize) -> usize {
    channel / 2
}

impl<M: Memory> Pipeline<M> {
    /// Keeps the next messages, which are all for one backend and have as many frames, until the next hand-off.
    pub(super) fn put_in_outbox(
        &mut self,
        direction: Direction,
        messages: impl Iterator<Item = Message>,
        classes: &[Class],
        frames_each: u32,
        now: u64,
    ) {
        let channel = channel(classes[0].backend(), direction);
        let uncollected = self.inboxes.uncollected(self.index, channel);
        let is_near_limit = self.outstanding(channel) + classes.len() as u32 * frames_each > self.hand_off_limit / 2;
        let limit = self.hand_off_limit + if is_near_limit { self.spare_for(channel) } else { 0 };
        let outbox = &mut self.outboxes[channel];
        // Half of the channel's own frames are kept from the least urgent priority, and none from the most urgent.
        let step = self.hand_off_limit / 2 / (outbox.chains.len() as u32 - 1).max(1);
        for (&class, message) in classes.iter().zip(messages) {
            let priority = class.priority();
            if uncollected + outbox.unsent + frames_each <= limit - priority as u32 * step {
                let metadata = self.metadata.view();
                outbox.chains[priority].chain.push(metadata.label(message, class, now), metadata);
                outbox.chains[priority].frames += frames_each;
                outbox.waiting.insert(priority);
                outbox.unsent += frames_each;
            } else {
                outbox.drops.shed[priority] += 1;
                self.frames.free_message(message.frame);
            }
        }
        self.pending.insert(channel);
    }

    /// Hands over what is in the outboxes. Returns the set of workers that are asleep and must be woken.
    #[inline]
    pub fn hand_off(&mut self) -> WorkerSet {
        let mut asleep = WorkerSet::EMPTY;
        for channel in std::mem::take(&mut self.pending).iter() {
            let EngineLocation::Remote(owner) = self.engines[backend_of(channel)] else {
                unreachable!("an owner puts nothing in an outbox")
            };
            let Outbox { chains, waiting, unsent, .. } = &mut self.outboxes[channel];
            for priority in std::mem::take(waiting).iter() {
                let len = chains[priority].frames;
                let must_wake = self.inboxes.send(self.index, owner, channel, priority, &mut chains[priority]);
                asleep.insert_if(owner, must_wake);
                if chains[priority].chain.is_empty() {
                    *unsent -= len;
                } else {
                    waiting.insert(priority);
                    self.pending.insert(channel);
                }
            }
        }
        asleep
    }

    /// Whether an owner's queue was too full for the last hand-off, which must then be tried again soon.
    pub fn has_unsent(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Frames on their way to other workers.
    pub fn handed_off(&self) -> u32 {
        (0..self.outboxes.len()).map(|channel| self.outstanding(channel)).sum()
    }

    fn outstanding(&self, channel: usize) -> u32 {
        self.outboxes[channel].unsent + self.inboxes.uncollected(self.index, channel)
    }

    /// The shared frames that other channels have not taken.
    fn spare_for(&self, channel: usize) -> u32 {
        let others = (0..self.outboxes.len()).filter(|&other| other != channel);
        let taken = others.map(|other| self.outstanding(other).saturating_sub(self.hand_off_limit)).sum();
        self.hand_off_spare.saturating_sub(taken)
    }

    pub(super) fn count_blocked(&mut self, backend: usize, direction: Direction) {
        self.outboxes[channel(backend, direction)].drops.blocked += 1;
    }

    /// By backend, what it has dropped of the messages for other workers' engines.
    pub fn early_drops(&self) -> Vec<PerDirection<EarlyDrops>> {
        let of = |backend| PerDirection::from_fn(|direction| self.outboxes[channel(backend, direction)].drops.clone());
        (0..self.engines.len()).map(of).collect()
    }
}
