//! What an engine does only for a backend that ends in floodway: it holds messages longer than a frame, and keeps
//! copies of what is lost, for a handler to hear of.

use super::Engine;
use crate::account::Reason;
use crate::batch::{MAX_RECORD, Record};
use crate::class::{Class, Direction, RETURNED};
use crate::frame::{Frame, MAX_MESSAGE, Memory};
use crate::pool::Frames;
use crate::settings::Settings;
use crate::tray::Tray;

/// Beyond this many bytes of copies, a lost request is only counted.
const LOSSES: usize = 4 << 20;

/// A message that was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub direction: Direction,
    pub priority: usize,
    pub reason: Reason,
}

/// The frames that a worker needs in its reserve for each engine that [allows long messages](Engine::allow_long): for
/// one that is arriving, and for one that returns from the spool at each priority.
pub fn long_reserve(settings: &Settings) -> u32 {
    (MAX_RECORD.div_ceil(MAX_MESSAGE) * (settings.priorities.len() + 2)) as u32
}

impl Engine {
    /// From now on a message may have several frames. Whoever dequeues one reads it with [`Frames::copy`].
    pub fn allow_long(&mut self) {
        self.spooled.longest = MAX_RECORD;
        self.whole.reserve(MAX_RECORD);
    }

    /// From now on [`losses`](Self::losses) gets a copy of what is dropped from a chain, and of a refused transmission.
    pub fn note_losses(&mut self) {
        self.notes_losses = true;
    }

    /// Sends the backend nothing of this set of priorities, until another is given.
    pub fn hold_back(&mut self, priorities: u64) {
        self.held_back = priorities;
    }

    pub fn losses(&mut self) -> &mut Tray<Loss> {
        &mut self.losses
    }

    #[inline]
    pub(crate) fn note_loss<M: Memory>(&mut self, frame: Frame, reason: Reason, frames: &Frames<M>) -> Frame {
        if !self.notes_losses {
            return frame;
        }
        let link = self.links.view().of(&frame);
        let class = link.class();
        let message = link.message(frame);
        let direction = class.direction();
        let priority = class.priority();
        if direction == Direction::Transmit || self.losses.size() < LOSSES {
            self.losses.push(Loss { direction, priority, reason }, |bytes| frames.copy(&message, bytes));
        }
        message.frame
    }

    /// Charges the pool for the frames that follow a message's first.
    pub(super) fn hold_further(&mut self, further: u32) {
        self.further += further;
        self.thresholds.hold(further);
    }

    /// Frees the frames that follow a held message's first.
    #[inline]
    pub(crate) fn release_further<M: Memory>(&mut self, frame: &Frame, frames: &mut Frames<M>) {
        if self.further > 0 {
            let further = frames.free_further(frame);
            self.further -= further;
            self.thresholds.release(further);
        }
    }

    /// A long message never goes beyond the share, and an inhibited priority has to make room for all its frames.
    pub(crate) fn admit_long<M: Memory>(&mut self, frame: Frame, class: Class, further: u32, frames: &mut Frames<M>) {
        self.sort();
        let idle = self.thresholds.idle();
        let counts = &mut self.sides[class.direction() as usize].counts[class.priority()];
        counts.offered += 1;
        let inhibited = self.thresholds.inhibits(class.priority(), class.direction()) && counts.held > 0;
        let sweeps = |engine: &Self| class.direction() == Direction::Receive && engine.spooled.takes(class.priority());
        if idle <= further || (inhibited && !sweeps(self) && self.victim(class).is_none()) {
            let frame = self.note_refusal(frame, class, frames);
            frames.free_further(&frame);
            return frames.free(frame);
        }
        self.hold_further(further);
        self.hold(frame, class);
        let own = |engine: &Self| engine.sides[0].chains.find(class).filter(|_| sweeps(engine));
        while inhibited
            && self.thresholds.idle() < idle
            && let Some((direction, queue)) = self.victim(class).or_else(|| Some((Direction::Receive, own(self)?)))
        {
            self.give_up(direction, queue, frames);
        }
    }

    /// Takes back a message that was dequeued, behind those that its source has waiting.
    pub(crate) fn put_back<M: Memory>(&mut self, frame: Frame, frames: &Frames<M>) {
        let link = self.links.view().of(&frame);
        let class = link.class();
        let message = link.message(frame);
        let group = self.source_of(&message, frames).group();
        if class.group() == RETURNED {
            self.whole.clear();
            frames.copy(&message, &mut self.whole);
            self.spooled.note_unfinished(class.priority(), Record { arrived: link.arrived(), bytes: &self.whole });
        }
        let chains = &mut self.sides[class.direction() as usize].chains;
        chains.sort();
        chains.count_served(class.priority(), group, -1);
        chains.push(message.frame, class, || self.spooled.is_ahead_of(class));
    }
}
