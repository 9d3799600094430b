//! How many messages each group of terminals has waiting, served and refused.

use super::Chains;
use crate::account::SourceAccount;
use crate::class::{Class, UNNAMED};
use crate::queue::round_robin::RingNode;

impl Chains {
    /// Counts a message that was refused or displaced against its source.
    pub(crate) fn count_refused(&mut self, class: Class) {
        let group = self.group_of(class);
        self.groups[group as usize].value.refused += 1;
    }

    /// Corrects the count of a group's messages that left in its turns.
    pub(crate) fn count_served(&mut self, priority: usize, group: usize, change: i64) {
        let served = &mut self.groups[priority * self.group_count + group].value.served;
        *served = served.wrapping_add_signed(change);
    }

    /// The frames that a priority's waiting messages have beyond their first, less those of returned ones.
    #[inline]
    pub(crate) fn continuations_at(&self, priority: usize) -> u64 {
        if !self.has_long {
            return 0;
        }
        self.groups[self.groups_at(priority)].iter().map(|group| u64::from(group.value.continuations)).sum()
    }

    /// The unnamed terminals, then each named source.
    pub(crate) fn source_accounts(&self) -> Vec<SourceAccount> {
        let mut sources = vec![SourceAccount::default(); self.group_count];
        for (at, RingNode { value: group, .. }) in self.groups[..self.groups_per_lane].iter().enumerate() {
            let source = &mut sources[at % self.group_count];
            let waiting = u64::from(group.waiting);
            source.waiting += waiting;
            source.served += group.served;
            source.refused += group.refused;
            if waiting > 0 && source.indicator.is_none() {
                let priority = at / self.group_count;
                source.indicator = Some((priority, waiting));
            }
        }
        sources.split_off(UNNAMED)
    }
}
