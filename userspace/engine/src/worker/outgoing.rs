//! What a worker has for engines that others own.
//!
//! Each backend and direction has frames of its own in the pool, and all share some more. So behind an owner that is slow,
//! only that backend's messages are shed, the least urgent first, and the RX rings stay stocked.

use super::{Way, Worker};
use crate::class::{Class, Direction, members};
use crate::frame::{Chain, Memory, Message};
use std::vec::Drain;

/// One backend's messages in one direction.
pub(super) struct Outgoing {
    /// By priority, what is not handed over yet; the priorities that have any; and how many frames that is.
    chains: Vec<Chain>,
    waiting: u64,
    unsent: u32,
    /// By priority.
    shed: Vec<u64>,
}

impl Outgoing {
    pub(super) fn new(priorities: usize) -> Self {
        let chains = (0..priorities).map(|_| Chain::default()).collect();
        Self { chains, waiting: 0, unsent: 0, shed: vec![0; priorities] }
    }
}

fn route(backend: usize, direction: Direction) -> usize {
    2 * backend + direction as usize
}

impl<M: Memory> Worker<M> {
    /// Keeps the next messages, which are all for one backend, until the next hand-off.
    pub(super) fn set_aside(
        &mut self,
        direction: Direction,
        messages: &mut Drain<'_, Message>,
        classes: &[Class],
        now: u64,
    ) {
        let route = route(classes[0].backend(), direction);
        let uncollected = self.exchange.uncollected(self.index, route);
        let is_near_limit = self.outstanding(route) + classes.len() as u32 > self.hand_off_limit / 2;
        let limit = self.hand_off_limit + if is_near_limit { self.spare_for(route) } else { 0 };
        let outgoing = &mut self.outgoing[route];
        // Half of the route's own frames are kept from the least urgent priority, and none from the most urgent.
        let step = self.hand_off_limit / 2 / (outgoing.chains.len() as u32 - 1).max(1);
        for (&class, message) in classes.iter().zip(messages) {
            let priority = class.priority();
            if uncollected + outgoing.unsent < limit - priority as u32 * step {
                let links = self.links.view();
                outgoing.chains[priority].push(links.label(message, class, now), links);
                outgoing.waiting |= 1 << priority;
                outgoing.unsent += 1;
            } else {
                outgoing.shed[priority] += 1;
                self.frames.free(message.frame);
            }
        }
        self.pending |= 1 << route;
    }

    /// Hands over what is set aside. Returns the set of workers that are asleep and must be woken.
    #[inline]
    pub fn hand_off(&mut self) -> u64 {
        let mut asleep = 0;
        for route in members(std::mem::take(&mut self.pending)) {
            let Way::HandTo(owner) = self.ways[route / 2] else { unreachable!("an owner sets nothing aside") };
            let Outgoing { chains, waiting, unsent, .. } = &mut self.outgoing[route];
            for priority in members(std::mem::take(waiting)) {
                let len = chains[priority].len();
                let must_wake = self.exchange.send(self.index, owner, route, priority, &mut chains[priority]);
                asleep |= u64::from(must_wake) << owner;
                if chains[priority].len() == 0 {
                    *unsent -= len;
                } else {
                    *waiting |= 1 << priority;
                    self.pending |= 1 << route;
                }
            }
        }
        asleep
    }

    /// Whether an owner's queue was too full for the last hand-off, which must then be tried again soon.
    pub fn has_unsent(&self) -> bool {
        self.pending != 0
    }

    /// Frames on their way to other workers.
    pub fn handed_off(&self) -> u32 {
        (0..self.outgoing.len()).map(|route| self.outstanding(route)).sum()
    }

    fn outstanding(&self, route: usize) -> u32 {
        self.outgoing[route].unsent + self.exchange.uncollected(self.index, route)
    }

    /// The shared frames that other routes have not taken.
    fn spare_for(&self, route: usize) -> u32 {
        let others = (0..self.outgoing.len()).filter(|&other| other != route);
        let taken = others.map(|other| self.outstanding(other).saturating_sub(self.hand_off_limit)).sum();
        self.hand_off_spare.saturating_sub(taken)
    }

    /// By backend, direction and priority, the messages that it dropped because their owner was too far behind.
    pub fn shed(&self) -> Vec<[Vec<u64>; 2]> {
        self.outgoing.as_chunks::<2>().0.iter().map(|pair| pair.each_ref().map(|it| it.shed.clone())).collect()
    }
}
