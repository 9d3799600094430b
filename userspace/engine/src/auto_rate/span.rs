//! The samples that were sent from one instant to another, and how their answers compare with the usual.

use super::answer_counts::Comparison;
use super::sampler::{Fate, Sample, Sampler};
use super::seconds;

/// A rate is never taken over less time than this.
const LEAST_LENGTH: f64 = 0.025;
/// A sample with at least this chance of an answer is reliable.
const RELIABLE: f32 = 0.97;
/// A part of the samples.
const MANY: f64 = 0.1;

#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub began: u64,
    /// A trial's is fixed beforehand.
    pub end: Option<u64>,
    pub first: Option<Sample>,
    last: Option<Sample>,
    pub samples: u32,
    unanswered: u32,
    /// The requests that they stand for.
    ranked: u64,
    pub answers: Comparison,
    reliable: Comparison,
    pub total_delay: f64,
    pub least_delay: Option<f64>,
    /// The count of late replies when its first sample was judged.
    pub late_replies: u64,
}

impl Span {
    pub(super) fn new(began: u64, end: Option<u64>) -> Self {
        Self { began, end, ..Self::default() }
    }

    /// `chance` is the usual one for its answer.
    pub(super) fn add(&mut self, sample: Sample, chance: f32) {
        self.first.get_or_insert(sample);
        self.last = Some(sample);
        self.samples += 1;
        self.ranked += u64::from(sample.weight);
        match sample.fate {
            Fate::Unknowable => {}
            Fate::Unanswered => {
                self.compare(0.0, chance);
                self.unanswered += 1;
            }
            Fate::Answered(delay) => {
                self.compare(1.0, chance);
                self.total_delay += f64::from(delay);
                self.least_delay = Some(f64::from(delay).min(self.least_delay.unwrap_or(f64::MAX)));
            }
        }
    }

    /// Whether half of its missing answers have come after all.
    pub(super) fn was_only_late(&self, sampler: &Sampler) -> bool {
        (sampler.late_replies() - self.late_replies) as f64 >= (self.answers.expected - self.answers.answered) / 2.0
    }

    fn compare(&mut self, answered: f32, chance: f32) {
        self.answers.add(1.0, answered, chance);
        if chance > RELIABLE {
            self.reliable.add(1.0, answered, chance);
        }
    }

    /// All samples, or only those that are nearly always answered if they show a loss more clearly.
    pub(super) fn evidence(&self) -> Comparison {
        let clarity = |it: Comparison| (1.0 - it.ratio()) / it.noise();
        if clarity(self.reliable) > clarity(self.answers).max(1.0) { self.reliable } else { self.answers }
    }

    pub(super) fn ranked_rate(&self) -> f64 {
        let after_first = self.ranked - self.first.map_or(0, |first| first.weight.into());
        after_first as f64 / self.length().max(LEAST_LENGTH)
    }

    /// Answers a second, to ranked requests.
    pub(super) fn answer_rate(&self) -> f64 {
        self.ranked_rate() * self.answers.answered / f64::from(self.samples.max(1))
    }

    /// Whether that is usual or not.
    pub(super) fn has_many_unanswered(&self) -> bool {
        f64::from(self.unanswered) > MANY * f64::from(self.samples)
    }

    /// The part of the usual answers that are missing.
    pub(super) fn loss(&self) -> f64 {
        1.0 - self.evidence().ratio()
    }

    pub(super) fn length(&self) -> f64 {
        self.first.zip(self.last).map_or(0.0, |(first, last)| seconds(first.sent_at, last.sent_at))
    }

    /// Messages a second.
    pub(super) fn rate(&self) -> f64 {
        let sent = self.first.zip(self.last).map_or(0, |(first, last)| last.total_sent - first.total_sent);
        sent as f64 / self.length().max(LEAST_LENGTH)
    }
}
