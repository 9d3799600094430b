//! How many requests were answered, by priority and group of terminals.
//!
//! A lower rate changes the mix that the server gets, as priority and turns decide what stays behind. Comparing group
//! with group keeps that from passing for a change in the server.

use super::sampler::{Fate, PRIORITIES, Sample, TERMINAL_GROUPS};

/// What is known of a priority counts as so many samples of each of its groups.
const PRIOR_WEIGHT: f32 = 4.0;
/// The first belief about a priority.
const ALL_ANSWERED: Count = Count { sent: 200.0, answered: 200.0 };
/// The fewest missing answers that show whether they come back.
const LEAST_MISSING: f64 = 2.0;
/// A group with no more samples than this is judged with the others like it.
const RARE: f32 = 4.0;

#[derive(Clone, Copy, Default)]
struct Count {
    sent: f32,
    answered: f32,
}

impl Count {
    fn add(&mut self, other: Self, own_weight: f32) {
        self.sent = self.sent * own_weight + other.sent;
        self.answered = self.answered * own_weight + other.answered;
    }
}

/// Some samples, beside what a history says of such samples.
#[derive(Clone, Copy, Default)]
pub(super) struct Comparison {
    pub answered: f64,
    pub expected: f64,
    variance: f64,
}

impl Comparison {
    pub(super) fn add(&mut self, sent: f32, answered: f32, chance: f32) {
        self.answered += f64::from(answered);
        self.expected += f64::from(sent * chance);
        self.variance += f64::from(sent * chance * (1.0 - chance));
    }

    pub(super) fn ratio(self) -> f64 {
        if self.expected > 0.0 { self.answered / self.expected } else { 1.0 }
    }

    /// The part of the expected answers that chance could take away.
    pub(super) fn noise(self) -> f64 {
        (3.0 * self.variance.sqrt() + 2.0) / self.expected
    }
}

#[derive(Clone)]
pub(super) struct AnswerCounts {
    groups: Box<[Count; PRIORITIES * TERMINAL_GROUPS]>,
    priorities: [Count; PRIORITIES],
}

impl AnswerCounts {
    pub(super) fn new() -> Self {
        Self { groups: Box::new([Count::default(); _]), priorities: Default::default() }
    }

    /// Until there is good evidence, every request is expected to be answered.
    pub(super) fn all_answered() -> Self {
        Self { priorities: [ALL_ANSWERED; _], ..Self::new() }
    }

    pub(super) fn clear(&mut self) {
        self.groups.fill(Count::default());
        self.priorities = Default::default();
    }

    pub(super) fn count(&mut self, Sample { group, fate, .. }: Sample) {
        let count = match fate {
            Fate::Unknowable => return,
            Fate::Unanswered => Count { sent: 1.0, answered: 0.0 },
            Fate::Answered(_) => Count { sent: 1.0, answered: 1.0 },
        };
        self.groups[usize::from(group)].add(count, 1.0);
        self.priorities[usize::from(group) / TERMINAL_GROUPS].add(count, 1.0);
    }

    /// Adds newer counts. Wherever there are any, its own keep only so much of their weight.
    pub(super) fn absorb(&mut self, newer: &Self, own_weight: f32) {
        let own = self.groups.iter_mut().chain(&mut self.priorities);
        for (own, &newer) in own.zip(newer.groups.iter().chain(&newer.priorities)).filter(|(_, newer)| newer.sent > 0.0)
        {
            own.add(newer, own_weight);
        }
    }

    /// Starts afresh for each priority that has no junk, as at least this `part` of its `newer` samples were answered.
    pub(super) fn trust_where_answered(&mut self, newer: &Self, part: f32) {
        let own = self.priorities.iter_mut().zip(self.groups.chunks_mut(TERMINAL_GROUPS));
        for ((priority, groups), newer) in own.zip(&newer.priorities) {
            if newer.sent > RARE && newer.answered >= part * newer.sent {
                *priority = ALL_ANSWERED;
                groups.fill(Count::default());
            }
        }
    }

    /// The chance of an answer.
    pub(super) fn chance(&self, group: u16) -> f32 {
        let priority = self.priorities[usize::from(group) / TERMINAL_GROUPS];
        let prior = priority.answered / priority.sent;
        let own = self.groups[usize::from(group)];
        (own.answered + PRIOR_WEIGHT * prior) / (own.sent + PRIOR_WEIGHT)
    }

    /// By priority, the sum of the groups that have too few samples to be judged alone.
    fn rare_groups(&self) -> [Count; PRIORITIES] {
        let mut sums = [Count::default(); _];
        for (sum, groups) in sums.iter_mut().zip(self.groups.chunks(TERMINAL_GROUPS)) {
            groups.iter().filter(|group| group.sent <= RARE).for_each(|&group| sum.add(group, 1.0));
        }
        sums
    }

    /// How much of what was missing `before`, against the `usual`, has come back: from 0 to 1. None if these are
    /// nearly all of groups that missed nothing.
    pub(super) fn recovery(&self, before: &Self, usual: &Self) -> Option<f64> {
        let mut by_before = Comparison::default();
        let mut by_usual = Comparison::default();
        let rare = before.rare_groups();
        for (group, (now, &before)) in (0..).zip(self.groups.iter().zip(before.groups.iter())) {
            let before = if before.sent > RARE { before } else { rare[usize::from(group) / TERMINAL_GROUPS] };
            if before.sent > 0.0 {
                by_before.add(now.sent, now.answered, before.answered / before.sent);
                by_usual.add(now.sent, now.answered, usual.chance(group));
            }
        }
        let missing = by_usual.expected - by_before.expected;
        // If many are ignored as well, twice the answers is as good as it gets.
        let most = missing.min(LEAST_MISSING.max(2.0 * by_before.expected));
        (most >= LEAST_MISSING).then(|| (by_before.answered - by_before.expected) / most)
    }
}
