//! The idle count of an engine, and the priorities that it inhibits.

use crate::class::Direction;

/// Inhibit starts when idle frames fall to `start`, and lasts until they climb to `release`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Inhibit {
    pub start: u32,
    pub release: u32,
}

impl Inhibit {
    /// Fills in the thresholds that were not chosen, for a share of `frames`.
    ///
    /// Receive starts at 20% to 50% idle and transmit at 2% to 12%, from the most urgent priority to the least. A
    /// default that would be out of order with a chosen threshold moves until it is not.
    pub fn complete(chosen: &[[Option<Self>; 2]], frames: u32) -> Vec<[Self; 2]> {
        let share = |percent: f64| (f64::from(frames) * percent / 100.0) as u32;
        // The chosen starts, with what orders them: how late the priority, and whether the direction is receive.
        let starts = || {
            let all = chosen.iter().enumerate().flat_map(|(at, pair)| [(at, true, pair[0]), (at, false, pair[1])]);
            all.filter_map(|(at, receive, inhibit)| Some((at, receive, inhibit?.start)))
        };
        let default = |priority: usize, receive: bool| {
            let (first, span, gap) = if receive { (20.0, 30.0, 5.0) } else { (2.0, 10.0, 3.0) };
            let spread = share(first + span * priority as f64 / (chosen.len() - 1).max(1) as f64);
            let least =
                starts().filter(|&(at, other, _)| at <= priority && other <= receive).map(|(.., start)| start).max();
            let most =
                starts().filter(|&(at, other, _)| at >= priority && other >= receive).map(|(.., start)| start).min();
            let start = spread.max(least.unwrap_or(0)).min(most.unwrap_or(u32::MAX));
            Self { start, release: (start + share(gap).max(1)).min(frames) }
        };
        let pairs = chosen.iter().enumerate();
        pairs
            .map(|(at, pair)| {
                [pair[0].unwrap_or_else(|| default(at, true)), pair[1].unwrap_or_else(|| default(at, false))]
            })
            .collect()
    }

    /// The same thresholds for one of `engines` equal parts of the share.
    pub(crate) fn divided(self, engines: u32, frames: u32) -> Self {
        let start = (self.start / engines).min(frames - 1);
        Self { start, release: (self.release / engines).clamp(start + 1, frames) }
    }
}

/// The frames that each priority may hold in each direction, inhibited or not.
pub fn floor(frames: u32, priorities: usize) -> u32 {
    (frames / (8 * priorities as u32)).clamp(1, 64)
}

pub(crate) struct Thresholds {
    /// Below 0 while floors, which are reserved apart, are in use beyond the share.
    idle: i64,
    inhibited: [u64; 2],
    /// The idle counts at which something next changes, so that the rest of the time one comparison will do.
    next_start: i64,
    next_release: i64,
    inhibit: Vec<[Inhibit; 2]>,
}

impl Thresholds {
    pub(crate) fn new(frames: u32, inhibit: Vec<[Inhibit; 2]>) -> Self {
        let mut thresholds = Self { idle: frames.into(), inhibited: [0; 2], next_start: 0, next_release: 0, inhibit };
        thresholds.review();
        thresholds
    }

    pub(crate) fn replace(&mut self, inhibit: Vec<[Inhibit; 2]>) {
        self.inhibit = inhibit;
        self.review();
    }

    pub(crate) fn idle(&self) -> u32 {
        self.idle.max(0) as u32
    }

    pub(crate) fn inhibited(&self) -> [u64; 2] {
        self.inhibited
    }

    pub(crate) fn of(&self, priority: usize, direction: Direction) -> Inhibit {
        self.inhibit[priority][direction as usize]
    }

    #[inline]
    pub(crate) fn inhibits(&self, priority: usize, direction: Direction) -> bool {
        self.inhibited[direction as usize] >> priority & 1 != 0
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
            self.review();
        }
    }

    #[inline]
    pub(crate) fn release(&mut self, frames: u32) {
        self.idle += i64::from(frames);
        if self.idle >= self.next_release {
            self.review();
        }
    }

    #[cold]
    fn review(&mut self) {
        self.next_start = i64::MIN;
        self.next_release = i64::MAX;
        for (priority, pair) in self.inhibit.iter().enumerate() {
            for (set, inhibit) in self.inhibited.iter_mut().zip(pair) {
                let bit = 1 << priority;
                let start = i64::from(inhibit.start);
                let release = i64::from(inhibit.release);
                if self.idle <= start || (*set & bit != 0 && self.idle < release) {
                    *set |= bit;
                    self.next_release = self.next_release.min(release);
                } else {
                    *set &= !bit;
                    self.next_start = self.next_start.max(start);
                }
            }
        }
    }
}
