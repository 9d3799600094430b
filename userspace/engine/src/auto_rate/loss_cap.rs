//! A limit on the rate, for a server that drops what it cannot take before a queue shows.
//!
//! Requests also go unanswered because they are junk. To tell which, the rate is cut for a moment: if more of them are
//! answered then, it was overload. If not, that part is expected to go unanswered from then on.

use super::answer_counts::{AnswerCounts, Comparison};
use super::sampler::{Fate, Sample, Sampler};
use super::{after, seconds};

/// Samples are judged together for at least this long, and twice the time of a slow reply.
const LEAST_SPAN: f64 = 0.05;
/// A span goes on until chance explains no more than this part of its answers, but not for longer than this.
const MOST_NOISE: f64 = 0.06;
const MOST_SPAN: f64 = 0.5;
/// It waits twice that long for so many samples.
const LEAST_SAMPLES: u32 = 100;
/// While there is no limit at all, a loss must be greater by this part to bring one.
const TOLERANCE_WHEN_OPEN: f64 = 0.05;
/// The cap is this part of what the server has been seen to take.
const MARGIN: f64 = 0.94;
/// One cut leaves at least this part of the rate, and so many requests a second.
const DEEPEST_CUT: f64 = 0.1;
const LEAST_CAP: f64 = 10.0;
/// A cut has found overload if this part of the missing answers come back.
const LEAST_RECOVERY: f64 = 0.25;
/// A loss that has risen by this part has not done so by chance.
const WORSE: f64 = 0.08;
/// A higher cap is tried after this long, and so many spans: first by a small step, and then by ever larger ones.
const TRIAL_INTERVAL: f64 = 0.8;
const TRIAL_INTERVAL_IN_SPANS: f64 = 10.0;
const STEPS: [f64; 4] = [1.12, 1.25, 1.5, 2.0];
const LEAST_TRIAL_SAMPLES: f64 = 40.0;
/// A cap counts as reached with this part of it.
const REACHED: f64 = 0.85;
/// The time over which the usual part of answers is averaged.
const HISTORY: f64 = 5.0;

/// What the window has made of the server's queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerQueue {
    /// There is no window.
    Unlimited,
    Unseen,
    /// Missing answers are then most likely junk.
    Held,
}

pub(super) enum LossVerdict {
    Nothing,
    /// The rate has been cut, to find out.
    Suspected,
    /// The server takes about `rate`, and answered after `delay` when it was sent more.
    Confirmed {
        delay: f64,
        rate: f64,
    },
}

#[derive(Clone, Copy)]
struct BeforeCut {
    cap: Option<f64>,
    loss: f64,
    /// The mean reply time.
    delay: f64,
    /// The count of late replies at which half of the missing answers have come after all.
    only_late_at: u64,
}

#[derive(Clone, Copy)]
enum Experiment {
    None,
    Cut(BeforeCut),
    /// It is in force only until its span ends, so that the verdict is not waited for at a rate that is too high.
    Trial {
        cap: f64,
        step: usize,
        has_ended: bool,
    },
}

/// The samples that were sent from one instant to another.
#[derive(Default)]
struct Span {
    began: u64,
    /// A trial's is fixed beforehand.
    end: Option<u64>,
    first: Option<Sample>,
    last: Option<Sample>,
    samples: u32,
    answers: Comparison,
    total_delay: f64,
    /// The count of late replies when its first sample was judged.
    late_replies: u64,
}

impl Span {
    /// `chance` is the usual one for its answer.
    fn add(&mut self, sample: Sample, chance: f32) {
        self.first.get_or_insert(sample);
        self.last = Some(sample);
        self.samples += 1;
        match sample.fate {
            Fate::Unknowable => {}
            Fate::Unanswered => self.answers.add(1.0, 0.0, chance),
            Fate::Answered(delay) => {
                self.answers.add(1.0, 1.0, chance);
                self.total_delay += f64::from(delay);
            }
        }
    }

    /// The part of the usual answers that are missing.
    fn loss(&self) -> f64 {
        1.0 - self.answers.ratio()
    }

    fn length(&self) -> f64 {
        self.first.zip(self.last).map_or(0.0, |(first, last)| seconds(first.sent_at, last.sent_at))
    }

    /// Messages a second.
    fn rate(&self) -> f64 {
        let sent = self.first.zip(self.last).map_or(0, |(first, last)| last.total_sent - first.total_sent);
        sent as f64 / self.length().max(LEAST_SPAN / 2.0)
    }
}

pub(super) struct LossCap {
    cap: Option<f64>,
    /// Whether the last span reached it.
    is_reached: bool,
    /// Whether it had fewer answers than usual.
    has_loss: bool,
    /// The server held a queue before there was any cap.
    is_junk_likely: bool,
    experiment: Experiment,
    next_trial: u64,
    span: Span,
    /// How long the last one without a trial took.
    span_length: f64,
    /// Of this span, of the one that led to a cut, and of all that had no loss.
    counts: AnswerCounts,
    counts_before_cut: AnswerCounts,
    usual: AnswerCounts,
}

fn least_span(sampler: &Sampler) -> f64 {
    LEAST_SPAN.max(2.0 * sampler.slow_reply_time())
}

impl LossCap {
    pub(super) fn new() -> Self {
        Self {
            cap: None,
            is_reached: false,
            has_loss: false,
            is_junk_likely: false,
            experiment: Experiment::None,
            next_trial: 0,
            span: Span::default(),
            span_length: LEAST_SPAN,
            counts: AnswerCounts::new(),
            counts_before_cut: AnswerCounts::new(),
            usual: AnswerCounts::all_answered(),
        }
    }

    /// Messages a second.
    pub(super) fn cap(&self) -> Option<f64> {
        if let Experiment::Trial { cap, has_ended: false, .. } = self.experiment { Some(cap) } else { self.cap }
    }

    /// Whether the cap holds anything back.
    pub(super) fn is_needed(&self) -> bool {
        self.cap.is_some() && self.is_reached
    }

    pub(super) fn lift(&mut self) {
        self.cap = None;
        self.experiment = Experiment::None;
        self.span.end = None;
    }

    /// The samples so far say nothing of what the server can take.
    pub(super) fn disregard_until(&mut self, now: u64) {
        if matches!(self.experiment, Experiment::None) {
            self.span = Span { began: now, ..Span::default() };
            self.counts.clear();
            self.has_loss = false;
        }
    }

    pub(super) fn review(&mut self, sampler: &mut Sampler, queue: ServerQueue, now: u64) -> LossVerdict {
        if let Experiment::Trial { has_ended, .. } = &mut self.experiment {
            *has_ended = self.span.end.is_some_and(|end| now >= end);
        }
        if let Experiment::Cut(before) = self.experiment
            && sampler.late_replies() >= before.only_late_at
        {
            self.cap = before.cap;
            self.experiment = Experiment::None;
            self.disregard_until(now);
        }
        let least_span = least_span(sampler);
        while let Some(sample) = sampler.pop_judged(now) {
            let length = self.span.length();
            let is_clear = self.span.answers.noise() <= MOST_NOISE.max(self.span.loss() / 2.0);
            let has_many = self.span.samples >= LEAST_SAMPLES || length >= 2.0 * MOST_SPAN;
            let is_enough = length >= least_span && has_many && (is_clear || length >= MOST_SPAN);
            if self.span.end.map_or(is_enough, |end| sample.sent_at >= end) {
                return self.judge(sampler, queue, now);
            } else if sample.sent_at >= self.span.began {
                if self.span.first.is_none() {
                    self.span.late_replies = sampler.late_replies();
                }
                self.span.add(sample, self.usual.chance(sample.group));
                self.counts.count(sample);
            }
        }
        LossVerdict::Nothing
    }

    fn judge(&mut self, sampler: &Sampler, queue: ServerQueue, now: u64) -> LossVerdict {
        let least_span = least_span(sampler);
        let span = std::mem::take(&mut self.span);
        let loss = span.loss();
        let has_loss =
            loss > span.answers.noise() + if queue == ServerQueue::Unlimited { TOLERANCE_WHEN_OPEN } else { 0.0 };
        let had_loss = std::mem::replace(&mut self.has_loss, has_loss);
        let mut verdict = LossVerdict::Nothing;
        match std::mem::replace(&mut self.experiment, Experiment::None) {
            Experiment::Cut(before) => verdict = self.judge_cut(before, loss, least_span, now),
            Experiment::Trial { cap, step, .. } => self.judge_trial(cap, step, &span, least_span, now),
            Experiment::None if !has_loss => self.carry_on(&span, least_span, now),
            // The first span with a loss may be only partly of the flood.
            Experiment::None if !had_loss || !self.goes_on(&span, sampler) => {}
            Experiment::None => {
                if self.cap.is_none() {
                    self.is_junk_likely = queue == ServerQueue::Held;
                }
                self.cut(&span, sampler, now);
                verdict = LossVerdict::Suspected;
            }
        }
        self.counts.clear();
        verdict
    }

    /// Whether a span's loss has gone on since. A stall may have overflowed the server's buffer just once.
    fn goes_on(&self, span: &Span, sampler: &Sampler) -> bool {
        let mut recent = Span::default();
        sampler.recent().for_each(|&sample| recent.add(sample, self.usual.chance(sample.group)));
        // Some replies are still to come, so this loss is too high if anything.
        recent.loss() >= span.loss() / 2.0
    }

    fn carry_on(&mut self, span: &Span, least_span: f64, now: u64) {
        self.span_length = span.length();
        self.is_reached = self.cap.is_some_and(|cap| span.rate() >= REACHED * cap);
        // Near its limit, a slight loss must not become the usual.
        if !self.is_reached || span.loss() < -span.answers.noise() {
            self.usual.absorb(&self.counts, (-span.length() / HISTORY).exp() as f32);
        }
        match self.cap.filter(|_| now >= self.next_trial) {
            Some(cap) if self.is_reached => self.try_step(cap, 0, least_span, now),
            Some(cap) if span.rate() < cap / 2.0 => self.cap = None,
            _ => {}
        }
    }

    fn cut(&mut self, span: &Span, sampler: &Sampler, now: u64) {
        let delay = span.total_delay / span.answers.answered.max(1.0);
        let only_late_at = span.late_replies + ((span.answers.expected - span.answers.answered) / 2.0).ceil() as u64;
        self.experiment = Experiment::Cut(BeforeCut { cap: self.cap, loss: span.loss(), delay, only_late_at });
        self.cap = Some((span.rate() * (MARGIN * span.answers.ratio()).max(DEEPEST_CUT)).max(LEAST_CAP));
        self.is_reached = true;
        std::mem::swap(&mut self.counts, &mut self.counts_before_cut);
        // The server must first get through what it has.
        self.span.began = after(now, sampler.slow_reply_time());
    }

    fn judge_cut(&mut self, before: BeforeCut, loss: f64, least_span: f64, now: u64) -> LossVerdict {
        self.put_off_trial(now);
        let rate = self.cap.expect("a cut has a cap");
        let least_recovery = LEAST_RECOVERY * if self.is_junk_likely { 2.5 } else { 1.0 };
        match self.counts.recovery(&self.counts_before_cut, &self.usual) {
            Some(recovery) if recovery >= least_recovery => {
                return LossVerdict::Confirmed { delay: before.delay, rate };
            }
            _ if self.is_junk_likely => {}
            // The flood was still growing, so the cut was not deep enough.
            Some(_) if loss > before.loss + WORSE => return LossVerdict::Nothing,
            Some(_) => {}
            None => {
                self.try_step(rate, 1, least_span, now);
                return LossVerdict::Nothing;
            }
        }
        self.cap = before.cap.filter(|_| !self.is_junk_likely);
        self.has_loss = false;
        self.span.began = now;
        // Any earlier cut was too deep, by the part that is junk.
        if let Some(cap) = self.cap {
            self.try_step(cap, 1, least_span, now);
        }
        self.usual.absorb(&self.counts_before_cut, 0.0);
        // These are surer to be free of overload.
        self.usual.absorb(&self.counts, 0.25);
        LossVerdict::Nothing
    }

    fn try_step(&mut self, from: f64, step: usize, least_span: f64, now: u64) {
        self.experiment = Experiment::Trial { cap: from * STEPS[step], step, has_ended: false };
        // A larger step shows in fewer samples.
        let length = self.span_length * ((STEPS[0] - 1.0) / (STEPS[step] - 1.0)).powi(2);
        let length = length.max(least_span).max(LEAST_TRIAL_SAMPLES / (from * STEPS[step]));
        self.span = Span { began: now, end: Some(after(now, length)), ..Span::default() };
    }

    fn judge_trial(&mut self, cap: f64, step: usize, span: &Span, least_span: f64, now: u64) {
        let loss_if_full = 1.0 - 1.0 / STEPS[step];
        let noise = span.answers.noise();
        if span.loss() > (loss_if_full / 2.0).clamp(noise / 2.0, noise) {
            let taken = MARGIN * span.rate() * span.answers.ratio();
            self.cap = self.cap.map(|old| taken.max(if span.loss() > noise { MARGIN * old } else { old }));
            self.put_off_trial(now);
            self.span.began = now;
        } else if span.rate() >= REACHED * cap {
            self.cap = Some(MARGIN * cap);
            self.try_step(cap, (step + 1).min(STEPS.len() - 1), least_span, now);
        } else {
            // The window, or the traffic, is the limit now.
            self.cap = Some(cap);
            self.put_off_trial(now);
        }
    }

    fn put_off_trial(&mut self, now: u64) {
        self.next_trial =
            after(now, TRIAL_INTERVAL.max(TRIAL_INTERVAL_IN_SPANS * self.span_length.min(2.0 * LEAST_SPAN)));
    }
}
