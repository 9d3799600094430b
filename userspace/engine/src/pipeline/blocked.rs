//! Messages that a rule drops.

use super::{EngineLocation, Pipeline};
use crate::account::Reason;
use crate::class::Class;
use crate::direction::Direction;
use crate::pool::{Memory, Message};
use crate::set::IndexSet;
use std::vec::Drain;

impl<M: Memory> Pipeline<M> {
    /// Takes the next messages, and drops those at the `blocked` positions.
    #[inline(never)]
    pub(super) fn dispatch_unblocked(
        &mut self,
        direction: Direction,
        messages: &mut Drain<'_, Message>,
        classes: &[Class],
        blocked: IndexSet,
        now: u64,
    ) {
        let mut start = 0;
        for end in blocked.iter().chain([classes.len()]) {
            if start < end {
                self.dispatch_all(direction, messages, &classes[start..end], now);
            }
            if let Some(&class) = classes.get(end) {
                self.block(messages.next().expect("it has a class"), class, now);
            }
            start = end + 1;
        }
    }

    /// Counts and frees a message whose class has no priority.
    #[inline]
    pub(super) fn block(&mut self, message: Message, class: Class, now: u64) {
        let priority = self.least_urgent(class.backend());
        let direction = class.direction();
        let EngineLocation::Local(engine) = &mut self.engines[class.backend()] else {
            self.count_blocked(class.backend(), direction);
            return self.frames.free_message(message.frame);
        };
        engine.add_lost(direction, priority, Reason::Blocked, 1);
        if direction == Direction::Receive {
            return self.frames.free_message(message.frame);
        }
        // A learned rate must know that the backend has answered, and a handler that its message is lost.
        engine.note_replies(std::slice::from_ref(&message), &[class], &self.frames.memory, now);
        let frame = self.metadata.view().label(message, class.with_priority(priority), now);
        let frame = engine.note_loss(frame, Reason::Blocked, &self.frames);
        self.frames.free_message(frame);
    }
}
