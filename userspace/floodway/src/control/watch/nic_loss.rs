//! Adds up a NIC's drops from its readings, with a log line when they begin and one when they end.

use super::advice;
use crate::control::drop_log::LogLine;
use crate::host::NicDrops;

/// The rounds without a drop that end an episode. Some drivers fetch their counters only every two seconds.
const CALM: u32 = 5;

#[derive(Default)]
pub(super) struct NicLoss {
    last: Option<NicDrops>,
    total: u64,
    /// The drops of the episode that is going on, and the rounds since the last of them.
    episode: u64,
    calm: u32,
}

impl NicLoss {
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    /// `reading` is None if the NIC could not be read.
    pub(super) fn observe(&mut self, name: &str, reading: Option<NicDrops>) -> Option<LogLine> {
        let lost = reading.map_or(0, |now| self.lost_since_last(now));
        self.total += lost;
        self.episode += lost;
        self.calm = if lost > 0 { 0 } else { self.calm.saturating_add(1) };
        if lost > 0 && self.episode == lost {
            return Some(advice::nic_drops(name));
        }
        (self.episode > 0 && self.calm >= CALM).then(|| advice::nic_drops_over(name, std::mem::take(&mut self.episode)))
    }

    fn lost_since_last(&mut self, now: NicDrops) -> u64 {
        // A reset may clear the counters, and what a link loses while it is down is not for lack of buffers.
        let before = self.last.replace(now).filter(|before| before.carrier_changes == now.carrier_changes);
        before.map_or(0, |before| now.count.saturating_sub(before.count))
    }
}

#[test]
fn earlier_drops_resets_and_outages_do_not_count() {
    let mut loss = NicLoss::default();
    let mut observe = |reading: Option<(u64, u32)>| {
        let line = loss.observe("eth1", reading.map(|(count, carrier_changes)| NicDrops { count, carrier_changes }));
        (loss.total(), line.is_some())
    };
    assert_eq!(observe(Some((900, 1))), (0, false));
    assert_eq!(observe(Some((910, 1))), (10, true));
    assert_eq!(observe(None), (10, false));
    assert_eq!(observe(Some((915, 1))), (15, false));
    assert_eq!(observe(Some((0, 1))), (15, false));
    assert_eq!(observe(Some((700, 3))), (15, false));
    assert_eq!(observe(Some((701, 3))), (16, false));
    let ends = [(); CALM as usize + 1].map(|()| observe(Some((701, 3))).1);
    assert_eq!(ends, [false, false, false, false, true, false]);
    assert_eq!(observe(Some((702, 3))), (17, true));
}
