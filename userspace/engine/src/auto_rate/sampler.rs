//! Chooses the requests to time, and finds which of them were lost.
//!
//! A request is in flight until it is *passed*: it or a later one of its priority is answered. Priorities go apart, as
//! a server may have its own. A request counts as lost only once it has been passed, and has then had time to follow.
//! So a server that stalls loses nothing.

use super::seconds;
use std::collections::VecDeque;

/// Samples are told apart by so many priorities, and groups of terminals.
pub(super) const PRIORITIES: usize = 8;
pub(super) const TERMINAL_GROUPS: usize = 128;
/// A priority that has had no reply for this long is passed by the replies of any.
const IGNORED: f64 = 0.1;
/// Every request is sampled up to about this rate. Beyond it, so many a second are.
const SAMPLES_PER_SECOND: u64 = 4000;
/// After so long without a reply they are fewer, so that the matcher remembers them for as long as a deep queue takes.
const LONG_SILENCE: f64 = 1.0;
const SAMPLES_PER_SECOND_IN_SILENCE: u64 = 200;
/// A silence is an outage only in a server that had answered this part of the samples.
const ANSWERED_BEFORE_OUTAGE: f64 = 0.3;
/// The rate of requests is taken anew this often.
const PERIODS_PER_SECOND: u64 = 100;
/// A window holds at least so many samples, so that their replies open it smoothly.
const SAMPLES_PER_WINDOW: i64 = 4;
/// The most samples that await a verdict.
const CAPACITY: usize = 8192;
/// The limits of the time that an overtaken request is waited for.
const LEAST_PATIENCE: f64 = 0.1;
const MOST_PATIENCE: f64 = 1.0;
/// The part of the replies that are slower than [`Sampler::slow_reply_time`], and how fast that follows them.
const SLOW_PART: f64 = 0.05;
const SLOW_STEP: f64 = 0.2;
/// The weight of one sample in a running mean.
const SMOOTHING: f64 = 1.0 / 64.0;
/// How long [`Sampler::served_rate`] is measured for.
const SERVED_PERIOD: f64 = 0.01;

/// Names a sample.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    index: u64,
    /// How many requests it stands for.
    weight: u32,
    pub(super) priority: usize,
    pub(super) sent_at: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fate {
    Unanswered,
    /// After so long.
    Answered(f32),
    /// It expects no reply, or its reply cannot be told from another's.
    Unknowable,
}

#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub sent_at: u64,
    /// How many messages the server had been sent, unranked ones included.
    pub total_sent: u64,
    /// Its priority and its group of terminals.
    pub group: u16,
    pub fate: Fate,
    pub weight: u32,
    passed_at: Option<u64>,
}

/// The samples that have left since the last reply.
#[derive(Clone, Copy, Default)]
pub(super) struct Silence {
    pub samples: u64,
    /// Those that expect none.
    pub one_way: u64,
    /// From the first to the last.
    pub length: f64,
    since: u64,
}

pub(super) struct Sampler {
    /// Oldest first, with the index of the first.
    samples: VecDeque<Sample>,
    first_index: u64,
    sent: u64,
    unranked: u64,
    /// The requests before the next sample, and the position of the last.
    skip: usize,
    last_position: u64,
    random: fastrand::Rng,
    /// The number of this period, the count of requests at its start, and the requests in the one before.
    period: u64,
    sent_before_period: u64,
    last_period: u64,
    /// No sample before this index is in flight.
    first_in_flight: u64,
    /// Those that expect a reply.
    samples_in_flight: u32,
    /// The requests that the passed samples stand for, and when that last rose.
    passed: u64,
    last_progress: u64,
    /// By priority.
    last_reply: [u64; PRIORITIES],
    silence: Silence,
    last_sample: u64,
    /// The requests that the replies so far stand for, and that count and the time at the start of a period.
    answered_weight: u64,
    served_period: (u64, u64),
    served_rate: f64,
    /// The part of the samples whose replies came before they were passed.
    progress_ratio: f64,
    /// The part of the replies that did not.
    overtaken_ratio: f64,
    /// The samples that were answered after they had been judged lost.
    late_replies: u64,
    mean_reply_time: Option<f64>,
    slow_reply_time: f64,
}

impl Sampler {
    pub(super) fn new() -> Self {
        Self {
            samples: VecDeque::with_capacity(CAPACITY),
            first_index: 0,
            sent: 0,
            unranked: 0,
            skip: 0,
            last_position: 0,
            random: fastrand::Rng::with_seed(1),
            period: 0,
            sent_before_period: 0,
            last_period: 0,
            passed: 0,
            first_in_flight: 0,
            samples_in_flight: 0,
            last_reply: [0; _],
            last_progress: 0,
            silence: Silence::default(),
            last_sample: 0,
            answered_weight: 0,
            served_period: (0, 0),
            served_rate: 0.0,
            progress_ratio: 1.0,
            overtaken_ratio: 0.0,
            late_replies: 0,
            mean_reply_time: None,
            slow_reply_time: LEAST_PATIENCE / 4.0,
        }
    }

    /// Counts up to `count` requests, as far as the next sample, whose place it gives.
    #[inline]
    pub(super) fn count_sent(&mut self, count: usize, window: Option<i64>) -> Option<usize> {
        let skip = window.map_or(self.skip, |size| self.skip.min((size / SAMPLES_PER_WINDOW) as usize));
        self.skip = skip.saturating_sub(count);
        self.sent += count.min(skip + 1) as u64;
        (skip < count).then_some(skip)
    }

    pub(super) fn count_unranked(&mut self, count: u64) {
        self.unranked += count;
    }

    pub(super) fn sample(&mut self, priority: usize, bucket: usize, now: u64) -> Ticket {
        let period = now / (1_000_000_000 / PERIODS_PER_SECOND);
        if period != self.period {
            self.last_period = if period == self.period + 1 { self.sent - self.sent_before_period } else { 0 };
            self.period = period;
            self.sent_before_period = self.sent;
        }
        let per_period = self.last_period.max(self.sent - self.sent_before_period);
        let wanted =
            if self.silence.length > LONG_SILENCE { SAMPLES_PER_SECOND_IN_SILENCE } else { SAMPLES_PER_SECOND };
        let most_skipped = (2 * per_period * PERIODS_PER_SECOND / wanted).saturating_sub(2);
        // At random, or a pattern in the traffic could hide some of it.
        self.skip = self.random.usize(..=most_skipped as usize);

        if self.samples.len() == CAPACITY {
            self.pop();
        }
        if self.silence.samples == 0 {
            self.silence.since = now;
        }
        self.silence.samples += 1;
        self.silence.length = seconds(self.silence.since, now);
        self.last_sample = now;
        self.samples_in_flight += 1;
        let priority = priority.min(PRIORITIES - 1);
        let weight = (self.sent - std::mem::replace(&mut self.last_position, self.sent)) as u32;
        self.samples.push_back(Sample {
            sent_at: now,
            total_sent: self.sent + self.unranked,
            group: (priority * TERMINAL_GROUPS + bucket % TERMINAL_GROUPS) as u16,
            fate: Fate::Unanswered,
            weight,
            passed_at: None,
        });
        Ticket { index: self.first_index + self.samples.len() as u64 - 1, weight, priority, sent_at: now }
    }

    fn pop(&mut self) -> Option<Sample> {
        let sample = self.samples.pop_front()?;
        self.first_index += 1;
        self.first_in_flight = self.first_in_flight.max(self.first_index);
        if sample.passed_at.is_none() {
            self.passed += u64::from(sample.weight);
            self.samples_in_flight -= u32::from(sample.fate == Fate::Unanswered);
        }
        Some(sample)
    }

    /// Says whether the sample is in flight.
    fn set_fate(&mut self, ticket: Ticket, fate: Fate) -> bool {
        let sample = ticket.index.checked_sub(self.first_index).and_then(|at| self.samples.get_mut(at as usize));
        // The ticket may be from before the rate was last set.
        let sample = sample.filter(|sample| sample.sent_at == ticket.sent_at && sample.fate == Fate::Unanswered);
        let is_in_flight = sample.is_some_and(|sample| {
            sample.fate = fate;
            sample.passed_at.is_none()
        });
        self.samples_in_flight -= u32::from(is_in_flight);
        is_in_flight
    }

    pub(super) fn disregard(&mut self, ticket: Ticket) {
        self.set_fate(ticket, Fate::Unknowable);
    }

    pub(super) fn note_one_way(&mut self, ticket: Ticket) {
        self.disregard(ticket);
        self.silence.one_way += 1;
    }

    /// Says whether its request was still in flight.
    pub(super) fn note_reply(&mut self, ticket: Ticket, now: u64) -> bool {
        let delay = seconds(ticket.sent_at, now);
        let was_in_flight = self.set_fate(ticket, Fate::Answered(delay as f32));
        self.silence = Silence::default();
        self.late_replies += u64::from(ticket.index < self.first_index);
        self.mean_reply_time = Some(self.mean_reply_time.map_or(delay, |mean| mean + (delay - mean) * SMOOTHING));
        let step = if delay > self.slow_reply_time { 1.0 - SLOW_PART } else { -SLOW_PART };
        self.slow_reply_time =
            (self.slow_reply_time * (1.0 + step * SLOW_STEP)).clamp(LEAST_PATIENCE / 8.0, MOST_PATIENCE / 2.0);
        self.measure_served(ticket.weight, now);
        self.last_reply[ticket.priority] = now;
        self.overtaken_ratio += (f64::from(u8::from(!was_in_flight)) - self.overtaken_ratio) * SMOOTHING;
        if was_in_flight {
            self.pass(ticket, now);
        }
        was_in_flight
    }

    fn pass(&mut self, answered: Ticket, now: u64) {
        // What a restart or a broken link has lost says nothing of the rate.
        let is_silence_long = seconds(self.last_progress, now) > IGNORED.max(2.0 * self.slow_reply_time);
        let ends_outage = is_silence_long && self.progress_ratio > ANSWERED_BEFORE_OUTAGE;
        let [first, last] = [self.first_in_flight, answered.index].map(|index| (index - self.first_index) as usize);
        for sample in self.samples.range_mut(first..=last).filter(|sample| sample.passed_at.is_none()) {
            let priority = usize::from(sample.group) / TERMINAL_GROUPS;
            let expects_none = sample.fate == Fate::Unknowable || seconds(self.last_reply[priority], now) > IGNORED;
            if priority == answered.priority || expects_none {
                sample.passed_at = Some(now);
                self.passed += u64::from(sample.weight);
                self.samples_in_flight -= u32::from(sample.fate == Fate::Unanswered);
                self.progress_ratio *= if sample.fate == Fate::Unknowable { 1.0 } else { 1.0 - SMOOTHING };
                if ends_outage && sample.fate == Fate::Unanswered {
                    sample.fate = Fate::Unknowable;
                }
            }
        }
        self.first_in_flight += self.samples.range(first..).take_while(|it| it.passed_at.is_some()).count() as u64;
        self.progress_ratio += SMOOTHING;
        self.last_progress = now;
    }

    fn measure_served(&mut self, weight: u32, now: u64) {
        self.answered_weight += u64::from(weight);
        let (weight_before, began) = self.served_period;
        if seconds(began, now) >= SERVED_PERIOD {
            self.served_rate = (self.answered_weight - weight_before) as f64 / seconds(began, now);
            self.served_period = (self.answered_weight, now);
        }
    }

    /// Replies a second, of late.
    pub(super) fn served_rate(&self) -> f64 {
        self.served_rate
    }

    /// How many requests the server has got through, answered or not, and when that last rose.
    #[inline]
    pub(super) fn progress(&self) -> (u64, u64) {
        (self.passed, self.last_progress)
    }

    #[inline]
    pub(super) fn in_flight(&self) -> i64 {
        (self.sent - self.passed) as i64
    }

    /// When that request left.
    pub(super) fn oldest_in_flight(&self) -> u64 {
        self.samples.get((self.first_in_flight - self.first_index) as usize).map_or(u64::MAX, |sample| sample.sent_at)
    }

    pub(super) fn samples_in_flight(&self) -> u32 {
        self.samples_in_flight
    }

    pub(super) fn overtaken_ratio(&self) -> f64 {
        self.overtaken_ratio
    }

    pub(super) fn progress_ratio(&self) -> f64 {
        self.progress_ratio
    }

    pub(super) fn late_replies(&self) -> u64 {
        self.late_replies
    }

    pub(super) fn mean_reply_time(&self) -> Option<f64> {
        self.mean_reply_time
    }

    /// What all but the slowest replies take.
    pub(super) fn slow_reply_time(&self) -> f64 {
        self.slow_reply_time
    }

    pub(super) fn silence(&self) -> Silence {
        self.silence
    }

    /// When it left.
    pub(super) fn last_sample(&self) -> u64 {
        self.last_sample
    }

    /// The oldest sample, once its fate is sure.
    pub(super) fn pop_judged(&mut self, now: u64) -> Option<Sample> {
        let patience = (2.0 * self.slow_reply_time).clamp(LEAST_PATIENCE, MOST_PATIENCE);
        let oldest = self.samples.front()?;
        let waited = seconds(oldest.passed_at?, now);
        if oldest.fate != Fate::Unanswered || waited > patience { self.pop() } else { None }
    }

    /// The samples that have been passed, and are not judged yet.
    pub(super) fn recent(&self) -> impl Iterator<Item = &Sample> {
        self.samples.iter().filter(|sample| sample.passed_at.is_some())
    }
}
