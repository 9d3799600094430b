//! Whether an arriving message is held, and which other gives way to it.

use super::{DirectionState, Engine};
use crate::account::Reason;
use crate::class::Class;
use crate::direction::Direction;
use crate::pool::{Frame, FrameCache, FrameMetaView, Memory};
use crate::set::PrioritySet;

/// The queue whose oldest message gives way to a new one.
pub(super) struct Victim {
    pub direction: Direction,
    pub queue: u32,
}

impl DirectionState {
    /// The frames that count toward a priority's floor.
    #[inline(always)]
    pub(super) fn frames_at(&self, priority: usize) -> u64 {
        self.counts[priority].held + self.chains.continuations_at(priority)
    }

    /// Takes up to `most` arrivals, as long as none has one of the `slow_path` priorities. Says how many it took,
    /// and gives back the one that it stopped at.
    #[inline(always)]
    fn admit_fast(
        &mut self,
        arrivals: &mut impl Iterator<Item = (Frame, Class)>,
        slow_path: PrioritySet,
        most: u32,
        metadata: FrameMetaView<'_>,
    ) -> (u32, Option<(Frame, Class)>) {
        let mut held = 0;
        for (frame, class) in arrivals {
            if slow_path.contains(class.priority()) || held == most {
                return (held, Some((frame, class)));
            }
            let counts = &mut self.counts[class.priority()];
            counts.offered += 1;
            counts.held += 1;
            held += 1;
            self.chains.push_unsorted(frame, class.priority(), metadata);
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
        frames: &mut FrameCache<M>,
    ) {
        // Until a message needs the slow path, or a threshold is reached, admitting is counting and linking.
        let state = &mut self.directions[direction];
        let swept = if direction == Direction::Receive { self.spool.swept() } else { PrioritySet::EMPTY };
        let slow_path = self.thresholds.inhibited()[direction] | state.chains.contended() | swept;
        let (held, next) = state.admit_fast(&mut arrivals, slow_path, self.thresholds.margin(), self.metadata.view());
        self.thresholds.hold(held);
        if let Some((frame, class)) = next {
            self.admit_one(direction, frame, class, frames);
            for (frame, class) in arrivals {
                self.admit_one(direction, frame, class, frames);
            }
        }
    }

    #[inline(always)]
    fn admit_one<M: Memory>(&mut self, direction: Direction, frame: Frame, class: Class, frames: &mut FrameCache<M>) {
        let state = &mut self.directions[direction];
        state.counts[class.priority()].offered += 1;
        if self.thresholds.inhibits(class.priority(), direction) && state.frames_at(class.priority()) >= self.floor {
            self.admit_inhibited(frame, class, frames);
        } else {
            self.hold(frame, class);
        }
    }

    #[inline(never)]
    pub(super) fn hold(&mut self, frame: Frame, class: Class) {
        let state = &mut self.directions[class.direction()];
        state.counts[class.priority()].held += 1;
        state.chains.sort();
        state.chains.push(frame, class, || self.spool.has_earlier(class));
        self.thresholds.hold(1);
    }

    /// An inhibited priority does not grow, except the most urgent one at a lesser one's cost.
    #[inline(never)]
    fn admit_inhibited<M: Memory>(&mut self, frame: Frame, class: Class, frames: &mut FrameCache<M>) {
        let priority = class.priority();
        let direction = class.direction();
        if direction == Direction::Receive && self.own_frames(priority) < self.floor {
            return self.hold(frame, class);
        }
        self.sort();
        if let Some(victim) = self.victim(class) {
            // The newcomer goes in first, so that the idle count never seems to have climbed to a release.
            self.hold(frame, class);
            return self.evict(victim, frames);
        }
        if self.can_sweep(class) {
            // The source's oldest message goes to the spool, which keeps its order.
            self.hold(frame, class);
            let queue = self.directions[direction].chains.find(class).expect("it holds the newcomer");
            return self.evict(Victim { direction, queue }, frames);
        }
        let frame = self.note_refusal(frame, class, frames);
        frames.free(frame);
    }

    /// The queue that gives way to a message of an inhibited class.
    #[inline(always)]
    pub(super) fn victim(&mut self, class: Class) -> Option<Victim> {
        if class.priority() == 0
            && let Some(queue) = self.least_urgent_above_floor()
        {
            return Some(Victim { direction: Direction::Receive, queue });
        }
        let direction = class.direction();
        let queue = self.directions[direction].chains.victim_for(class)?;
        Some(Victim { direction, queue })
    }

    /// Whether a priority's requests are inhibited now.
    pub fn inhibits(&self, priority: usize) -> bool {
        self.thresholds.inhibits(priority, Direction::Receive)
    }

    /// Whether the spool would take a request of this priority now.
    pub fn would_sweep(&self, priority: usize) -> bool {
        self.spool.has_room(priority)
    }

    /// Whether the spool would take a message of this class now.
    #[inline]
    pub(super) fn can_sweep(&self, class: Class) -> bool {
        class.direction() == Direction::Receive && self.spool.has_room(class.priority())
    }

    #[inline(always)]
    pub(super) fn note_refusal<M: Memory>(&mut self, frame: Frame, class: Class, frames: &FrameCache<M>) -> Frame {
        let state = &mut self.directions[class.direction()];
        state.accounts[class.priority()].dropped[Reason::Inhibited as usize] += 1;
        state.chains.count_refused(class);
        if class.direction() == Direction::Transmit { self.note_loss(frame, Reason::Inhibited, frames) } else { frame }
    }

    /// The fullest receive queue of the least urgent priority that can spare a message.
    fn least_urgent_above_floor(&mut self) -> Option<u32> {
        for priority in (1..self.priorities()).rev() {
            if self.own_frames(priority) > self.floor
                && let Some(queue) = self.directions.receive.chains.fullest(priority)
            {
                return Some(queue);
            }
        }
        None
    }

    /// The frames of a priority's requests, less those of returned messages, which have a floor of their own.
    fn own_frames(&self, priority: usize) -> u64 {
        self.directions.receive.frames_at(priority) - u64::from(self.spool.in_frames(priority))
    }

    /// Sweeps the victim's oldest message, or else drops it.
    pub(super) fn evict<M: Memory>(&mut self, Victim { direction, queue }: Victim, frames: &mut FrameCache<M>) {
        if direction == Direction::Receive && self.sweep_oldest(queue, frames) {
            return;
        }
        let chains = &mut self.directions[direction].chains;
        chains.count_refused(chains.queue(queue).class);
        let frame = chains.pop(queue).expect("a victim holds a message");
        self.drop_held(frame, Reason::Displaced, frames);
    }
}
