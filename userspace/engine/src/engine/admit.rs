//! Whether a message gets a place, and whose.

use super::Engine;
use crate::account::Reason;
use crate::class::{Class, Direction};
use crate::frame::{Frame, Memory};
use crate::pool::Frames;

impl Engine {
    /// Takes a labelled frame. Says whether its message is now waiting, in memory or on its way to the spool.
    #[inline(always)]
    pub(crate) fn admit<M: Memory>(&mut self, frame: Frame, class: Class, frames: &mut Frames<M>) -> bool {
        let account = &mut self.sides[class.direction() as usize].accounts[class.priority()];
        account.offered += 1;
        if self.thresholds.inhibits(class.priority(), class.direction()) && account.queued >= self.floor {
            return self.admit_inhibited(frame, class, frames);
        }
        self.hold(frame, class);
        true
    }

    #[inline(always)]
    pub(super) fn hold(&mut self, frame: Frame, class: Class) {
        let side = &mut self.sides[class.direction() as usize];
        side.accounts[class.priority()].queued += 1;
        side.chains.push(frame, class, self.spooled.is_ahead_of(class));
        self.thresholds.hold();
    }

    /// An inhibited priority does not grow, except the most urgent one at a lesser one's cost.
    #[inline(never)]
    fn admit_inhibited<M: Memory>(&mut self, frame: Frame, class: Class, frames: &mut Frames<M>) -> bool {
        let (priority, direction) = (class.priority(), class.direction());
        let lesser = if priority == 0 { self.least_urgent_above_floor() } else { None };
        let victim = match lesser {
            Some(queue) => Some((Direction::Receive, queue)),
            None => self.sides[direction as usize].chains.rival(class).map(|queue| (direction, queue)),
        };
        if let Some((direction, queue)) = victim {
            // The newcomer goes in first, so that the idle count never seems to have climbed to a release.
            self.hold(frame, class);
            self.give_up(direction, queue, frames);
            return true;
        }
        if direction == Direction::Receive && self.spooled.takes(priority) {
            // The source's oldest message goes to the spool, which keeps its order.
            self.hold(frame, class);
            let own = self.sides[direction as usize].chains.find(class).expect("it holds the newcomer");
            return self.sweep_oldest(own, frames);
        }
        let side = &mut self.sides[direction as usize];
        side.accounts[priority].dropped[Reason::Inhibited as usize] += 1;
        side.chains.count_refused(class);
        frames.free(frame);
        false
    }

    /// The fullest receive queue of the least urgent priority that can spare a message.
    fn least_urgent_above_floor(&mut self) -> Option<u32> {
        let side = &mut self.sides[Direction::Receive as usize];
        let mut spare = (1..side.accounts.len()).rev().filter(|&priority| side.accounts[priority].queued > self.floor);
        spare.find_map(|priority| side.chains.fullest(priority))
    }

    fn give_up<M: Memory>(&mut self, direction: Direction, queue: u32, frames: &mut Frames<M>) {
        if direction == Direction::Receive && self.sweep_oldest(queue, frames) {
            return;
        }
        let chains = &mut self.sides[direction as usize].chains;
        chains.count_refused(chains.queue(queue).class);
        let frame = chains.pop(queue).expect("a victim holds a message");
        self.drop_held(frame, Reason::Displaced, frames);
    }
}
