//! Tells a fault that lasts from stray frames.

/// A fault takes this many frames, in this many rounds.
const LEAST_FRAMES: u64 = 50;
const LEAST_ROUNDS: u32 = 3;
/// The rounds without such a frame after which all is forgotten.
pub(super) const MEMORY: u32 = 60;

/// Frames that went wrong in the same way, since that last went right.
#[derive(Default)]
pub(super) struct Streak {
    frames: u64,
    /// The rounds that had some, and those since the last that did.
    rounds: u32,
    quiet: u32,
}

pub(super) enum Change {
    Began,
    Ended,
}

impl Streak {
    pub(super) fn is_empty(&self) -> bool {
        self.frames == 0
    }

    pub(super) fn is_fault(&self) -> bool {
        self.frames >= LEAST_FRAMES && self.rounds >= LEAST_ROUNDS
    }

    /// Takes one round's frames. `is_mended` says that there is proof of the fault's absence.
    pub(super) fn observe(&mut self, frames: u64, is_mended: bool) -> Option<Change> {
        let was_fault = self.is_fault();
        self.frames += frames;
        self.rounds += u32::from(frames > 0);
        self.quiet = if frames > 0 { 0 } else { self.quiet + 1 };
        if is_mended || self.quiet >= MEMORY {
            *self = Self::default();
        }
        (self.is_fault() != was_fault).then_some(if was_fault { Change::Ended } else { Change::Began })
    }
}
