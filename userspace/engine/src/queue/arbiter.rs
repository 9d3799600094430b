//! Which priority sends next, and how much.

use super::pace::Pace;
use crate::set::PrioritySet;
use crate::settings::Priority;

/// Strict priority under one pace, with minimum shares.
pub(crate) struct Arbiter {
    pub(crate) pace: Pace,
    /// Priorities with a `min_share`.
    sharing: PrioritySet,
    shares: Vec<MinShare>,
}

/// Permission for one priority to send, for up to so many units of the pace.
#[derive(Clone, Copy)]
pub(crate) struct SendGrant {
    pub(crate) priority: usize,
    pub(crate) units: i64,
}

/// A priority's `min_share`, and how far behind it is.
#[derive(Clone, Copy)]
struct MinShare {
    fraction: f64,
    /// Units that the priority has earned by waiting while others sent.
    owed: f64,
}

impl Arbiter {
    pub(crate) fn new(pace: Pace, priorities: &[Priority]) -> Self {
        let mut arbiter = Self { pace, sharing: PrioritySet::EMPTY, shares: Vec::new() };
        arbiter.set_shares(priorities);
        arbiter
    }

    pub(crate) fn has_shares(&self) -> bool {
        !self.sharing.is_empty()
    }

    pub(crate) fn set_shares(&mut self, priorities: &[Priority]) {
        self.sharing = PrioritySet::from_flags(priorities.iter().map(|priority| priority.min_share > 0.0));
        self.shares = priorities.iter().map(|priority| MinShare { fraction: priority.min_share, owed: 0.0 }).collect();
    }

    /// While the most urgent priority waits, the pace lends it a little.
    #[inline]
    fn borrowed(&self, waiting: PrioritySet) -> i64 {
        if waiting.contains(0) { self.pace.loan() } else { 0 }
    }

    /// The priorities with a share that wait behind a more urgent one.
    #[inline]
    fn outranked_sharers(&self, waiting: PrioritySet) -> impl Iterator<Item = usize> + use<> {
        (self.sharing & waiting.without_most_urgent()).iter()
    }

    /// Chooses which of the `waiting` priorities sends next.
    #[inline]
    pub(crate) fn choose(&self, waiting: PrioritySet, budget: i64) -> Option<SendGrant> {
        let units = budget + self.borrowed(waiting);
        let most_urgent = waiting.first()?;
        if units <= 0 {
            return None;
        }
        // Shares go in what the urgent priority borrowed too, or a flood of it would keep the pace in debt for good.
        let owed = self.outranked_sharers(waiting).find(|&priority| self.shares[priority].owed >= 1.0);
        Some(match owed {
            Some(priority) => SendGrant { priority, units: units.min(self.shares[priority].owed as i64) },
            None => SendGrant { priority: most_urgent, units },
        })
    }

    /// Notes that `priority` spent `units` while those in `waiting` waited.
    #[inline]
    pub(crate) fn served(&mut self, priority: usize, units: i64, waiting: PrioritySet) {
        for sharer in self.outranked_sharers(waiting) {
            let units = units as f64;
            let most = 2.0 * self.pace.batch() as f64;
            let share = &mut self.shares[sharer];
            let spent = if sharer == priority { units } else { 0.0 };
            share.owed = (share.owed + share.fraction * units - spent).clamp(-most, most);
        }
    }

    pub(crate) fn due(&self, waiting: PrioritySet) -> Option<u64> {
        (!waiting.is_empty()).then(|| self.pace.due(self.borrowed(waiting)))
    }
}
