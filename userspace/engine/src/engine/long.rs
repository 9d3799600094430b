//! Messages longer than a frame, which go on in continuation frames. Each counts as one message, and takes as much of
//! the pool as it has frames.

use super::Engine;
use super::admit::Victim;
use crate::class::Class;
use crate::direction::Direction;
use crate::pool::{Frame, FrameCache, Memory, MessageSize};

impl Engine {
    /// Whether any message that it holds is long. While none is, nobody needs to look.
    #[inline]
    pub fn holds_long(&self) -> bool {
        self.continuations > 0
    }

    /// Charges the pool for the frames that follow a message's first.
    pub(super) fn hold_continuations(&mut self, size: MessageSize) {
        self.continuations += size.frames - 1;
        self.thresholds.hold(size.frames - 1);
        self.set_most_parts(self.most_parts.max(size.frames));
        self.spool.expect_len(size.bytes as usize);
    }

    /// Frees the frames that follow a held message's first.
    #[inline]
    pub(crate) fn release_continuations<M: Memory>(&mut self, frame: &Frame, frames: &mut FrameCache<M>) {
        if self.holds_long() {
            let continuations = frames.free_continuations(frame);
            self.continuations -= continuations;
            self.thresholds.release(continuations);
            if !self.holds_long() {
                self.set_most_parts(1);
            }
        }
    }

    fn set_most_parts(&mut self, parts: u32) {
        self.most_parts = parts;
        for state in self.directions.iter_mut() {
            state.chains.set_has_long(parts > 1);
        }
    }

    /// Takes a labelled message of any length.
    #[inline]
    pub(crate) fn admit_any<M: Memory>(&mut self, mut frame: Frame, frames: &mut FrameCache<M>) {
        let class = self.metadata.view().of(&frame).class();
        if class.direction() == Direction::Transmit {
            frame = self.note_labelled_reply(frame, &frames.memory);
        }
        let metadata = self.metadata.view();
        match metadata.long_size(metadata.of(&frame)) {
            None => self.admit(class.direction(), [(frame, class)].into_iter(), frames),
            Some(size) => self.admit_long(frame, class, size, frames),
        }
    }

    /// A long message never goes beyond the share, and an inhibited priority has to make room for all its frames.
    fn admit_long<M: Memory>(&mut self, frame: Frame, class: Class, size: MessageSize, frames: &mut FrameCache<M>) {
        self.sort();
        self.spool.expect_len(size.bytes as usize);
        while self.thresholds.idle() < size.frames
            && let Some(victim) = self.victim(class).or_else(|| self.own_queue_to_sweep(class))
        {
            self.evict(victim, frames);
        }
        let idle = self.thresholds.idle();
        let state = &mut self.directions[class.direction()];
        state.counts[class.priority()].offered += 1;
        // One message counts as within the floor however long it is, as long as the share has room for it.
        let held = state.frames_at(class.priority());
        let is_within_floor = held == 0 || held + u64::from(size.frames) <= self.floor;
        let must_make_room = self.thresholds.inhibits(class.priority(), class.direction()) && !is_within_floor;
        if idle < size.frames || (must_make_room && !self.can_sweep(class) && self.victim(class).is_none()) {
            let frame = self.note_refusal(frame, class, frames);
            return frames.free_message(frame);
        }
        self.hold_continuations(size);
        self.hold(frame, class);
        while must_make_room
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
