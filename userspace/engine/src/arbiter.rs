//! Which priority sends next, and how much.

use crate::class::{members, set_of};
use crate::pace::Pace;
use crate::settings::Priority;

pub(crate) struct Arbiter {
    pub(crate) pace: Pace,
    /// Priorities with a `min_share`.
    sharing: u64,
    shares: Vec<Share>,
}

#[derive(Clone, Copy)]
struct Share {
    fraction: f64,
    /// Units that the priority has earned by waiting while others sent.
    owed: f64,
}

impl Arbiter {
    pub(crate) fn new(pace: Pace, priorities: &[Priority]) -> Self {
        let mut arbiter = Self { pace, sharing: 0, shares: Vec::new() };
        arbiter.set_shares(priorities);
        arbiter
    }

    pub(crate) fn has_shares(&self) -> bool {
        self.sharing != 0
    }

    pub(crate) fn set_shares(&mut self, priorities: &[Priority]) {
        self.sharing = set_of(priorities.iter().map(|priority| priority.min_share > 0.0));
        self.shares = priorities.iter().map(|priority| Share { fraction: priority.min_share, owed: 0.0 }).collect();
    }

    /// While the most urgent priority waits, the pace lends a batch.
    #[inline]
    fn borrowed(&self, waiting: u64) -> i64 {
        if waiting & 1 != 0 { self.pace.batch() } else { 0 }
    }

    /// The priorities with a share that wait behind a more urgent one.
    #[inline]
    fn outranked(&self, waiting: u64) -> impl Iterator<Item = usize> + use<> {
        members(self.sharing & waiting & waiting.wrapping_sub(1))
    }

    /// Of the `waiting` priorities, the one that sends next and the units that it may spend.
    #[inline]
    pub(crate) fn choose(&self, waiting: u64, budget: i64) -> Option<(usize, i64)> {
        let units = budget + self.borrowed(waiting);
        if waiting == 0 || units <= 0 {
            return None;
        }
        // Shares go in what the urgent priority borrowed too, or a flood of it would keep the pace in debt for good.
        let owed = self.outranked(waiting).find(|&priority| self.shares[priority].owed >= 1.0);
        Some(match owed {
            Some(priority) => (priority, units.min(self.shares[priority].owed as i64)),
            None => (waiting.trailing_zeros() as usize, units),
        })
    }

    /// Notes that `priority` spent `units` while those in `waiting` waited.
    #[inline]
    pub(crate) fn served(&mut self, priority: usize, units: i64, waiting: u64) {
        for sharer in self.outranked(waiting) {
            let units = units as f64;
            let most = 2.0 * self.pace.batch() as f64;
            let share = &mut self.shares[sharer];
            let spent = if sharer == priority { units } else { 0.0 };
            share.owed = (share.owed + share.fraction * units - spent).clamp(-most, most);
        }
    }

    pub(crate) fn due(&self, waiting: u64) -> Option<u64> {
        (waiting != 0).then(|| self.pace.due(self.borrowed(waiting)))
    }
}
