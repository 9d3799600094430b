//! What a worker's messages come in by and leave by.

use super::destinations::Condition;
use crate::memory::Core;
use floodway_engine::settings::Settings;
use floodway_engine::{Direction, Gate, Message};
use std::os::fd::BorrowedFd;

/// What a line needs of its worker, when the worker has nothing else to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Need {
    /// Nothing until its descriptor is readable.
    Nothing,
    /// Another look soon: messages are in flight, and nothing signals their end.
    Soon,
    /// Another look at this time.
    At(u64),
    Now,
}

/// A line's part of the account.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub kernel_dropped: u64,
    /// Frames that it holds for reception.
    pub lent: u32,
}

/// One way in, out or both, used by one worker. Every call does a bounded amount of work and never blocks.
pub(super) trait Line: Send {
    /// The port that it belongs to, if any. A port's lines are replaced when its device changes.
    fn port(&self) -> Option<usize> {
        None
    }

    /// Gives what has arrived to `core`, and says how many messages that was.
    fn receive(&mut self, _core: &mut Core, _now: u64) -> u32 {
        0
    }

    /// Whether a backend's messages in this direction can leave by it.
    fn carries(&self, backend: usize, direction: Direction) -> bool;

    /// How many messages it would take now. Nothing overtakes on a line, so this is about a batch at most.
    fn room(&mut self, now: u64) -> usize;

    /// What decides on each request, if the line has such a thing. It is asked for once in each round.
    fn gate(&mut self, _now: u64) -> Option<&mut dyn Gate> {
        None
    }

    /// Takes all of `messages`, which are no more than there was room for.
    fn send(&mut self, core: &mut Core, messages: &mut Vec<Message>);

    /// Pushes out what it has taken, and completes in `core` what has left.
    fn flush(&mut self, core: &mut Core);

    fn need(&self) -> Need {
        Need::Nothing
    }

    /// Whether messages wait for another process, which may in turn be waiting for the worker's core.
    fn is_held_up(&self) -> bool {
        false
    }

    /// Readable when there is something to receive or complete.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called every few milliseconds, and for statistics.
    fn tick(&mut self, _core: &mut Core) -> Tally {
        Tally::default()
    }

    /// What it knows of a backend's state, if that is for it to say.
    fn condition(&mut self, _backend: usize) -> Option<Condition> {
        None
    }

    /// The settings have changed.
    fn retune(&mut self, _settings: &Settings) {}

    /// Whether a stopping gateway should wait for something that another thread is working on.
    fn is_waiting(&self) -> bool {
        false
    }

    /// The gateway has waited long enough. Puts what is not delivered back in its chains, and takes and receives no
    /// more.
    fn recall(&mut self, _core: &mut Core, _now: u64) {}

    /// Lets go of its port's device. The kernel may still write to the frames that it was lent.
    fn close(&mut self) {}

    /// Gives the frames of a closed line back, once the kernel has let go of them.
    fn reclaim(self: Box<Self>, _core: &mut Core) {}
}
