//! Copies of dropped messages, for a backend whose handler wants to hear of them.

use super::Engine;
use crate::account::Reason;
use crate::direction::Direction;
use crate::message_buffer::MessageBuffer;
use crate::pool::{Frame, FrameCache, Memory};

/// Beyond this many bytes of copies, a lost request is only counted.
const MAX_LOSS_BYTES: usize = 4 << 20;

/// A message that was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub direction: Direction,
    pub priority: usize,
    pub reason: Reason,
}

impl Engine {
    /// It stays empty unless the backend reports losses.
    pub fn losses(&mut self) -> &mut MessageBuffer<Loss> {
        &mut self.losses
    }

    #[inline]
    pub(crate) fn note_loss<M: Memory>(&mut self, frame: Frame, reason: Reason, frames: &FrameCache<M>) -> Frame {
        if !self.reports_losses {
            return frame;
        }
        let meta = self.metadata.view().of(&frame);
        let class = meta.class();
        let message = meta.message(frame);
        let direction = class.direction();
        let priority = class.priority();
        if direction == Direction::Transmit || self.losses.size() < MAX_LOSS_BYTES {
            self.losses.push(Loss { direction, priority, reason }, |bytes| frames.copy_datagram(&message, bytes));
        }
        message.frame
    }
}
