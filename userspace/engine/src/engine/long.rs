//! Messages longer than a frame, which go on in continuation frames.

use super::Engine;
use super::admit::Victim;
use crate::class::Class;
use crate::direction::Direction;
use crate::limits::MAX_MESSAGE;
use crate::pool::{Frame, FrameCache, Memory};
use crate::settings::Settings;
use crate::sweep::batch::MAX_RECORD;

/// The frames that a worker needs in its reserve for each engine that allows long messages: for
/// one that is arriving, and for one that returns from the spool at each priority.
pub fn long_reserve(settings: &Settings) -> u32 {
    (MAX_RECORD.div_ceil(MAX_MESSAGE) * (settings.priorities.len() + 2)) as u32
}

impl Engine {
    /// Charges the pool for the frames that follow a message's first.
    pub(super) fn hold_continuations(&mut self, continuations: u32) {
        self.continuations += continuations;
        self.thresholds.hold(continuations);
    }

    /// Frees the frames that follow a held message's first.
    #[inline]
    pub(crate) fn release_continuations<M: Memory>(&mut self, frame: &Frame, frames: &mut FrameCache<M>) {
        if self.continuations > 0 {
            let continuations = frames.free_continuations(frame);
            self.continuations -= continuations;
            self.thresholds.release(continuations);
        }
    }

    /// A long message never goes beyond the share, and an inhibited priority has to make room for all its frames.
    pub(crate) fn admit_long<M: Memory>(
        &mut self,
        frame: Frame,
        class: Class,
        continuations: u32,
        frames: &mut FrameCache<M>,
    ) {
        self.sort();
        let idle = self.thresholds.idle();
        let counts = &mut self.directions[class.direction()].counts[class.priority()];
        counts.offered += 1;
        let inhibited = self.thresholds.inhibits(class.priority(), class.direction()) && counts.held > 0;
        if idle <= continuations || (inhibited && !self.can_sweep(class) && self.victim(class).is_none()) {
            let frame = self.note_refusal(frame, class, frames);
            frames.free_continuations(&frame);
            return frames.free(frame);
        }
        self.hold_continuations(continuations);
        self.hold(frame, class);
        while inhibited
            && self.thresholds.idle() < idle
            && let Some(victim) = self.victim(class).or_else(|| self.own_queue_to_sweep(class))
        {
            self.evict(victim, frames);
        }
    }

    fn own_queue_to_sweep(&self, class: Class) -> Option<Victim> {
        let queue = self.directions.receive.chains.find(class)?;
        self.can_sweep(class).then_some(Victim { direction: Direction::Receive, queue })
    }
}
