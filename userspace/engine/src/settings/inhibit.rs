//! The watermarks at which a priority is refused new frames, and their defaults.

use crate::direction::{Direction, PerDirection};

/// Inhibit starts when idle frames fall to `start`, and lasts until they climb to `release`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inhibit {
    pub start: u32,
    pub release: u32,
}

/// One direction's defaults, in percent of the share.
struct DefaultThresholds {
    /// The most urgent priority's start.
    first: f64,
    /// From there to the least urgent one's.
    span: f64,
    /// From a start to its release.
    gap: f64,
}

const DEFAULTS: PerDirection<DefaultThresholds> = PerDirection {
    receive: DefaultThresholds { first: 20.0, span: 30.0, gap: 5.0 },
    transmit: DefaultThresholds { first: 2.0, span: 10.0, gap: 3.0 },
};

impl Inhibit {
    /// Fills in the thresholds that were not chosen, for a share of `frames`.
    ///
    /// Receive starts at 20% to 50% idle and transmit at 2% to 12%, from the most urgent priority to the least. A
    /// default that would be out of order with a chosen threshold moves until it is not.
    pub fn complete(chosen: &[PerDirection<Option<Self>>], frames: u32) -> Vec<PerDirection<Self>> {
        let threshold = |priority: usize, direction: Direction| {
            chosen[priority][direction].unwrap_or_else(|| Self::default_among(chosen, priority, direction, frames))
        };
        (0..chosen.len()).map(|priority| PerDirection::from_fn(|direction| threshold(priority, direction))).collect()
    }

    fn default_among(
        chosen: &[PerDirection<Option<Self>>],
        priority: usize,
        direction: Direction,
        frames: u32,
    ) -> Self {
        let share = |percent: f64| (f64::from(frames) * percent / 100.0) as u32;
        let DefaultThresholds { first, span, gap } = DEFAULTS[direction];
        let usual = share(first + span * priority as f64 / (chosen.len() - 1).max(1) as f64);

        // Starts rise toward the less urgent priorities, and from transmit to receive.
        let below = chosen[..=priority].iter().flat_map(|pair| [pair[direction], pair.transmit]);
        let above = chosen[priority..].iter().flat_map(|pair| [pair[direction], pair.receive]);
        let least = below.flatten().map(|inhibit| inhibit.start).max().unwrap_or(0);
        let most = above.flatten().map(|inhibit| inhibit.start).min().unwrap_or(u32::MAX);

        let start = usual.max(least).min(most);
        Self { start, release: (start + share(gap).max(1)).min(frames) }
    }

    /// The same thresholds for one of `engines` equal parts of the share.
    pub(crate) fn divided(self, engines: u32, frames: u32) -> Self {
        let start = (self.start / engines).min(frames - 1);
        Self { start, release: (self.release / engines).clamp(start + 1, frames) }
    }
}
