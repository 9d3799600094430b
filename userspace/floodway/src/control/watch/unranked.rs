//! Judges whether a device's traffic for the backends all passes unranked, or goes by XDP unseen.

use super::advice;
use super::streak::{Change, MEMORY, Streak};
use super::xdp_counts::ByReason;
use crate::control::drop_log::LogLine;
use floodway_engine::PassReason;

/// The rounds in which XDP ranks traffic and misses none, before it is taken to see all again.
const PROOF: u32 = 3;

/// One round's traffic for the backends.
#[derive(Clone, Copy, Default)]
pub(super) struct RoundCounts {
    pub has_ranked: bool,
    pub passed: ByReason,
    /// What reached the kernel's stack, and how much floodway may have put there for local backends.
    pub at_stack: u64,
    pub injected: u64,
}

#[derive(Default)]
pub(super) struct Unranked {
    passed: Streak,
    /// The frames of that streak.
    reasons: ByReason,
    /// The rounds for which ranked traffic still excuses what passes.
    excused: u32,
    unseen: Streak,
    /// The frames that were expected at the stack in the last round.
    expected: u64,
    /// The rounds toward [`PROOF`].
    sound_rounds: u32,
}

impl Unranked {
    /// The commonest reason, while all passes.
    pub(super) fn all_passed(&self) -> Option<PassReason> {
        PassReason::ALL.into_iter().max_by_key(|&why| self.reasons[why as usize]).filter(|_| self.passed.is_fault())
    }

    pub(super) fn is_unseen(&self) -> bool {
        self.unseen.is_fault()
    }

    pub(super) fn observe(&mut self, name: &str, counts: &RoundCounts) -> Vec<LogLine> {
        self.observe_passed(name, counts).into_iter().chain(self.observe_unseen(name, counts)).collect()
    }

    fn observe_passed(&mut self, name: &str, counts: &RoundCounts) -> Option<LogLine> {
        let mut passed = counts.passed;
        // These may be for any UDP port. If they are for a backend's, their first fragments are counted too.
        passed[PassReason::Fragment as usize] = 0;
        if self.passed.is_empty() {
            self.reasons = ByReason::default();
        }
        self.reasons.iter_mut().zip(passed).for_each(|(sum, frames)| *sum += frames);
        self.excused = if counts.has_ranked { MEMORY } else { self.excused.saturating_sub(1) };
        match self.passed.observe(passed.iter().sum(), self.excused > 0)? {
            Change::Began => self.all_passed().map(|why| advice::all_passed(name, why)),
            Change::Ended => Some(advice::all_passed_over(name, counts.has_ranked)),
        }
    }

    fn observe_unseen(&mut self, name: &str, counts: &RoundCounts) -> Option<LogLine> {
        let expected = counts.injected.saturating_add(counts.passed.iter().sum());
        // A frame that XDP counted in the last round may have reached the stack in this one.
        let late = std::mem::replace(&mut self.expected, expected);
        let unseen = counts.at_stack.saturating_sub(expected).saturating_sub(late);
        self.sound_rounds = if unseen > 0 { 0 } else { PROOF.min(self.sound_rounds + u32::from(counts.has_ranked)) };
        Some(match self.unseen.observe(unseen, self.sound_rounds == PROOF)? {
            Change::Began => advice::unseen(name),
            Change::Ended => advice::unseen_over(name),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: RoundCounts = RoundCounts { has_ranked: false, passed: [0; _], at_stack: 0, injected: 0 };
    const RANKED: RoundCounts = RoundCounts { has_ranked: true, ..IDLE };

    fn passing(why: PassReason, frames: u64) -> RoundCounts {
        let mut counts = RoundCounts { at_stack: frames, ..IDLE };
        counts.passed[why as usize] = frames;
        counts
    }

    /// The rounds that give a line, from 1, when each kind of round comes so many times.
    fn lines(phases: &[(RoundCounts, usize)]) -> Vec<usize> {
        let mut unranked = Unranked::default();
        let rounds = phases.iter().flat_map(|&(counts, times)| std::iter::repeat_n(counts, times));
        (1..).zip(rounds).flat_map(|(round, it)| vec![round; unranked.observe("eth1", &it).len()]).collect()
    }

    #[test]
    fn passing_is_a_fault_once_it_has_lasted_with_nothing_ranked() {
        let flood = passing(PassReason::Host, 1000);
        assert_eq!(lines(&[(flood, 100), (RANKED, 100)]), [3, 101]);
        assert_eq!(lines(&[(flood, 100), (IDLE, 100)]), [3, 160]);
        assert_eq!(lines(&[(RANKED, 1), (flood, 100)]), [63]);
        assert_eq!(lines(&[(passing(PassReason::Host, 1), 100)]), [50]);
    }

    #[test]
    fn unseen_traffic_is_a_fault_even_among_ranked() {
        let partly = RoundCounts { at_stack: 1000, ..RANKED };
        assert_eq!(lines(&[(RANKED, 10), (partly, 90), (RANKED, 100)]), [13, 103]);
        assert_eq!(lines(&[(RoundCounts { at_stack: 1000, ..IDLE }, 100), (IDLE, 100)]), [3, 160]);
    }

    #[test]
    fn ordinary_traffic_is_no_fault() {
        let strangers = passing(PassReason::Stranger, 1000);
        let cases: [&[_]; _] = [
            &[(strangers, 2), (IDLE, 60)],
            &[(RANKED, 1), (strangers, 50)],
            // Another service's fragments.
            &[(RoundCounts { at_stack: 0, ..passing(PassReason::Fragment, 1000) }, 1)],
            &[(RoundCounts { at_stack: 1000, injected: 1000, ..IDLE }, 1)],
            &[(RoundCounts { at_stack: 1000, injected: u64::MAX, ..IDLE }, 1)],
            // Counted by XDP just before a round, and by the stack just after.
            &[(RoundCounts { passed: strangers.passed, ..RANKED }, 1), (RoundCounts { at_stack: 1000, ..IDLE }, 1)],
        ];
        for (case, phases) in cases.iter().enumerate() {
            assert_eq!(lines(&phases.repeat(10)), [0; 0], "{case}");
        }
    }
}
