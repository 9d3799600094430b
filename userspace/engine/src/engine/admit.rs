//! Whether a message gets a place, and whose.

use super::{Engine, Side};
use crate::account::Reason;
use crate::class::{Class, Direction};
use crate::frame::{Frame, LinksView, Memory};
use crate::pool::Frames;

impl Side {
    /// Takes up to `most` arrivals, as long as none has one of the `thoughtful` priorities. Says how many it took,
    /// and gives back the one that it stopped at.
    #[inline(always)]
    fn admit_plainly(
        &mut self,
        arrivals: &mut impl Iterator<Item = (Frame, Class)>,
        thoughtful: u64,
        most: u32,
        links: LinksView<'_>,
    ) -> (u32, Option<(Frame, Class)>) {
        let mut held = 0;
        for (frame, class) in arrivals {
            if thoughtful >> class.priority() & 1 != 0 || held == most {
                return (held, Some((frame, class)));
            }
            let counts = &mut self.counts[class.priority()];
            (counts.offered, counts.held, held) = (counts.offered + 1, counts.held + 1, held + 1);
            self.chains.push_unsorted(frame, class.priority(), links);
        }
        (held, None)
    }
}

impl Engine {
    /// Takes labelled frames that all go in one direction.
    #[inline(always)]
    pub(crate) fn admit<M: Memory>(
        &mut self,
        direction: Direction,
        mut arrivals: impl Iterator<Item = (Frame, Class)>,
        frames: &mut Frames<M>,
    ) {
        // Until a message needs more thought, or a threshold is reached, admitting is counting and linking.
        let side = &mut self.sides[direction as usize];
        let swept = if direction == Direction::Receive { self.spooled.backlog() } else { 0 };
        let thoughtful = self.thresholds.inhibited()[direction as usize] | side.chains.contended() | swept;
        let (held, next) = side.admit_plainly(&mut arrivals, thoughtful, self.thresholds.margin(), self.links.view());
        self.thresholds.hold(held);
        if let Some((frame, class)) = next {
            self.admit_one(direction, frame, class, frames);
            for (frame, class) in arrivals {
                self.admit_one(direction, frame, class, frames);
            }
        }
    }

    #[inline(always)]
    fn admit_one<M: Memory>(&mut self, direction: Direction, frame: Frame, class: Class, frames: &mut Frames<M>) {
        let counts = &mut self.sides[direction as usize].counts[class.priority()];
        counts.offered += 1;
        if self.thresholds.inhibits(class.priority(), direction) && counts.held >= self.floor {
            self.admit_inhibited(frame, class, frames);
        } else {
            self.hold(frame, class);
        }
    }

    #[inline(never)]
    pub(super) fn hold(&mut self, frame: Frame, class: Class) {
        let side = &mut self.sides[class.direction() as usize];
        side.counts[class.priority()].held += 1;
        side.chains.sort();
        side.chains.push(frame, class, || self.spooled.is_ahead_of(class));
        self.thresholds.hold(1);
    }

    /// An inhibited priority does not grow, except the most urgent one at a lesser one's cost.
    #[inline(never)]
    fn admit_inhibited<M: Memory>(&mut self, frame: Frame, class: Class, frames: &mut Frames<M>) {
        let priority = class.priority();
        let direction = class.direction();
        if direction == Direction::Receive && self.own_frames(priority) < self.floor {
            return self.hold(frame, class);
        }
        self.sort();
        if let Some((direction, queue)) = self.victim(class) {
            // The newcomer goes in first, so that the idle count never seems to have climbed to a release.
            self.hold(frame, class);
            return self.give_up(direction, queue, frames);
        }
        if direction == Direction::Receive && self.spooled.takes(priority) {
            // The source's oldest message goes to the spool, which keeps its order.
            self.hold(frame, class);
            let own = self.sides[direction as usize].chains.find(class).expect("it holds the newcomer");
            return self.give_up(direction, own, frames);
        }
        let frame = self.note_refusal(frame, class, frames);
        frames.free(frame);
    }

    /// The queue that gives way to a message of an inhibited class.
    #[inline(always)]
    pub(super) fn victim(&mut self, class: Class) -> Option<(Direction, u32)> {
        let lesser = if class.priority() == 0 { self.least_urgent_above_floor() } else { None };
        match lesser {
            Some(queue) => Some((Direction::Receive, queue)),
            None => self.sides[class.direction() as usize].chains.rival(class).map(|queue| (class.direction(), queue)),
        }
    }

    #[inline(always)]
    pub(super) fn note_refusal<M: Memory>(&mut self, frame: Frame, class: Class, frames: &Frames<M>) -> Frame {
        let side = &mut self.sides[class.direction() as usize];
        side.accounts[class.priority()].dropped[Reason::Inhibited as usize] += 1;
        side.chains.count_refused(class);
        if class.direction() == Direction::Transmit { self.note_loss(frame, Reason::Inhibited, frames) } else { frame }
    }

    /// The fullest receive queue of the least urgent priority that can spare a message.
    fn least_urgent_above_floor(&mut self) -> Option<u32> {
        (1..self.max_age.len()).rev().find_map(|priority| {
            let spare = self.own_frames(priority) > self.floor;
            spare.then(|| self.sides[Direction::Receive as usize].chains.fullest(priority))?
        })
    }

    /// The frames of a priority's receive side, less those of returned messages, which have a floor of their own.
    fn own_frames(&self, priority: usize) -> u64 {
        self.sides[Direction::Receive as usize].counts[priority].held - u64::from(self.spooled.out(priority))
    }

    pub(super) fn give_up<M: Memory>(&mut self, direction: Direction, queue: u32, frames: &mut Frames<M>) {
        if direction == Direction::Receive && self.sweep_oldest(queue, frames) {
            return;
        }
        let chains = &mut self.sides[direction as usize].chains;
        chains.count_refused(chains.queue(queue).class);
        let frame = chains.pop(queue).expect("a victim holds a message");
        self.drop_held(frame, Reason::Displaced, frames);
    }
}
