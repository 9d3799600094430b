//! The idle count of an engine, and the priorities that it inhibits.

use crate::direction::{Direction, PerDirection};
use crate::set::PrioritySet;
use crate::settings::Inhibit;

/// The frames that each priority may hold in each direction, inhibited or not.
pub fn floor(frames: u32, priorities: usize) -> u32 {
    (frames / (8 * priorities as u32)).clamp(1, 64)
}

/// Compares an engine's idle frames with each priority's watermarks.
pub(crate) struct Thresholds {
    /// Below 0 while floors, which are reserved apart, are in use beyond the share.
    idle: i64,
    inhibited: PerDirection<PrioritySet>,
    /// The idle counts at which something next changes, so that the rest of the time one comparison will do.
    next_start: i64,
    next_release: i64,
    inhibit: Vec<PerDirection<Inhibit>>,
}

impl Thresholds {
    pub(crate) fn new(frames: u32, inhibit: Vec<PerDirection<Inhibit>>) -> Self {
        let mut thresholds =
            Self { idle: frames.into(), inhibited: PerDirection::default(), next_start: 0, next_release: 0, inhibit };
        thresholds.reevaluate();
        thresholds
    }

    pub(crate) fn replace(&mut self, inhibit: Vec<PerDirection<Inhibit>>) {
        self.inhibit = inhibit;
        self.reevaluate();
    }

    pub(crate) fn idle(&self) -> u32 {
        self.idle.max(0) as u32
    }

    pub(crate) fn inhibited(&self) -> PerDirection<PrioritySet> {
        self.inhibited
    }

    pub(crate) fn of(&self, priority: usize, direction: Direction) -> Inhibit {
        self.inhibit[priority][direction]
    }

    #[inline]
    pub(crate) fn inhibits(&self, priority: usize, direction: Direction) -> bool {
        self.inhibited[direction].contains(priority)
    }

    /// How many more frames can be held before anything new is inhibited.
    #[inline]
    pub(crate) fn margin(&self) -> u32 {
        self.idle.saturating_sub(self.next_start).try_into().unwrap_or(u32::MAX)
    }

    #[inline]
    pub(crate) fn hold(&mut self, frames: u32) {
        self.idle -= i64::from(frames);
        if self.idle <= self.next_start {
            self.reevaluate();
        }
    }

    #[inline]
    pub(crate) fn release(&mut self, frames: u32) {
        self.idle += i64::from(frames);
        if self.idle >= self.next_release {
            self.reevaluate();
        }
    }

    #[cold]
    fn reevaluate(&mut self) {
        self.next_start = i64::MIN;
        self.next_release = i64::MAX;
        for (priority, pair) in self.inhibit.iter().enumerate() {
            for (inhibited, inhibit) in self.inhibited.iter_mut().zip(pair.iter()) {
                let start = i64::from(inhibit.start);
                let release = i64::from(inhibit.release);
                if self.idle <= start || (inhibited.contains(priority) && self.idle < release) {
                    inhibited.insert(priority);
                    self.next_release = self.next_release.min(release);
                } else {
                    inhibited.remove(priority);
                    self.next_start = self.next_start.max(start);
                }
            }
        }
    }
}
