//! A limit on the rate, for a server that drops what it cannot take before a queue shows.
//!
//! Requests also go unanswered because they are junk. To tell which, the rate is cut for a moment: if more of them are
//! answered then, it was overload. If not, that part is expected to go unanswered from then on.

use super::answer_counts::AnswerCounts;
use super::sampler::Sampler;
use super::span::Span;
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
const LEAST_RECOVERY_OF_JUNK: f64 = 0.6;
/// And only if at least this part of the answers a second are left, as an overloaded server would give no fewer.
const KEPT_ANSWERS: f64 = 0.7;
/// If it has found junk, the samples from before it count this much, as they may have met overload as well.
const WEIGHT_BEFORE_CUT: f32 = 0.1;
/// A loss that has risen by this part has not done so by chance.
const WORSE: f64 = 0.08;
/// What has waited for a cut that is undone may then leave at so many times the rate from before.
const CATCH_UP: f64 = 2.5;
/// What a cut to about the capacity may still have answered of requests that are no junk.
const NEARLY_ALL: f32 = 0.8;
/// A higher cap is tried after this long, and so many spans: first by a small step, and then by ever larger ones.
const TRIAL_INTERVAL: f64 = 0.8;
const TRIAL_INTERVAL_IN_SPANS: f64 = 10.0;
const STEPS: [f64; 4] = [1.12, 1.25, 1.5, 2.0];
const LEAST_TRIAL_SAMPLES: f64 = 40.0;
/// A lower one is this part of the rate.
const LOWER_STEP: f64 = 0.75;
/// A cap counts as reached with this part of it.
const REACHED: f64 = 0.85;
/// The time over which the usual part of answers is averaged.
const HISTORY: f64 = 5.0;

/// What the window has made of the server's queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ServerQueue {
    /// There is neither a window nor a cap.
    Unlimited,
    Unseen,
    /// Missing answers are then most likely junk.
    Held,
}

/// The server takes about `rate`. When it was sent more, it dropped some, and answered the rest after these times.
pub(super) struct Overflow {
    pub rate: f64,
    pub least_delay: f64,
    pub mean_delay: f64,
}

#[derive(Clone, Copy)]
struct BeforeCut {
    cap: Option<f64>,
    span: Span,
}

#[derive(Clone, Copy)]
enum Experiment {
    None,
    Cut(BeforeCut),
    /// A lower cap is tried, in case overload has passed for junk.
    Lower(BeforeCut),
    /// It is in force only until its span ends, so that the verdict is not waited for at a rate that is too high.
    Trial {
        cap: f64,
        step: usize,
        has_ended: bool,
    },
}

pub(super) struct LossCap {
    cap: Option<f64>,
    /// Whether the last span had fewer answers than usual.
    has_loss: bool,
    /// The server held a queue before there was any cap.
    is_junk_likely: bool,
    last_undone: Option<u64>,
    /// Lower caps and higher ones are tried in turn.
    is_lower_due: bool,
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
            has_loss: false,
            is_junk_likely: false,
            last_undone: None,
            is_lower_due: true,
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

    pub(super) fn lift(&mut self) {
        self.cap = None;
        self.experiment = Experiment::None;
        self.span.end = None;
    }

    /// The samples so far say nothing of what the server can take.
    pub(super) fn disregard_until(&mut self, now: u64) {
        if matches!(self.experiment, Experiment::None) {
            self.span = Span::new(now, None);
            self.counts.clear();
            self.has_loss = false;
        }
    }

    pub(super) fn review(&mut self, sampler: &mut Sampler, queue: ServerQueue, now: u64) -> Option<Overflow> {
        let least_span = least_span(sampler);
        match &mut self.experiment {
            _ if seconds(sampler.last_sample(), now) > 2.0 * MOST_SPAN => self.lift(),
            Experiment::Trial { has_ended, .. } => *has_ended = self.span.end.is_some_and(|end| now >= end),
            Experiment::Cut(before) if before.span.was_only_late(sampler) => {
                self.cap = before.cap;
                self.experiment = Experiment::None;
                self.disregard_until(now);
            }
            // Junk has taken all that the cut has left.
            Experiment::Cut(_) if sampler.silence().length.min(seconds(self.span.began, now)) > 3.0 * least_span => {
                return self.judge(sampler, queue, now);
            }
            _ => {}
        }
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
        None
    }

    fn judge(&mut self, sampler: &Sampler, queue: ServerQueue, now: u64) -> Option<Overflow> {
        let least_span = least_span(sampler);
        let span = std::mem::take(&mut self.span);
        let loss = span.loss();
        let has_loss =
            loss > span.evidence().noise() + if queue == ServerQueue::Unlimited { TOLERANCE_WHEN_OPEN } else { 0.0 };
        let had_loss = std::mem::replace(&mut self.has_loss, has_loss);
        let mut overflow = None;
        match std::mem::replace(&mut self.experiment, Experiment::None) {
            Experiment::Cut(before) => overflow = self.judge_cut(before, &span, least_span, now),
            Experiment::Lower(before) => self.judge_lower(before, &span, least_span, now),
            Experiment::Trial { cap, step, .. } => self.judge_trial(cap, step, &span, least_span, now),
            Experiment::None if !has_loss => self.carry_on(&span, least_span, now),
            // The first span with a loss may be only partly of the flood.
            Experiment::None if !had_loss || !self.goes_on(&span, sampler) => {}
            Experiment::None => {
                if self.cap.is_none() {
                    self.is_junk_likely = queue == ServerQueue::Held;
                }
                self.cut(span, sampler, now);
            }
        }
        self.counts.clear();
        overflow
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
        let is_reached = self.cap.is_some_and(|cap| span.rate() >= REACHED * cap);
        // Near its limit, a slight loss must not become the usual.
        if !is_reached || span.loss() < -span.evidence().noise() {
            self.usual.absorb(&self.counts, (-span.length() / HISTORY).exp() as f32);
        }
        match self.cap.filter(|_| now >= self.next_trial) {
            Some(_) if is_reached && self.is_lower_due && span.has_many_unanswered() => {
                self.try_lower(*span, least_span, now)
            }
            Some(cap) if is_reached => {
                self.is_lower_due = true;
                self.try_step(cap, 0, least_span, now);
            }
            Some(cap) if span.rate() < cap / 2.0 => self.cap = None,
            _ => {}
        }
    }

    fn cut(&mut self, span: Span, sampler: &Sampler, now: u64) {
        self.experiment = Experiment::Cut(BeforeCut { cap: self.cap, span });
        // A few samples say little of what becomes of unranked traffic, and that may as well bear a deep cut.
        let left = if span.ranked_rate() < span.rate() / 2.0 { 0.0 } else { MARGIN * span.evidence().ratio() };
        self.cap = Some((span.rate() * left.max(DEEPEST_CUT)).max(LEAST_CAP));
        std::mem::swap(&mut self.counts, &mut self.counts_before_cut);
        // The server must first get through what it has.
        self.span.began = after(now, sampler.slow_reply_time());
    }

    fn judge_cut(&mut self, before: BeforeCut, span: &Span, least_span: f64, now: u64) -> Option<Overflow> {
        self.put_off_trial(now);
        let rate = self.cap.expect("a cut has a cap");
        let least_recovery = if self.is_junk_likely { LEAST_RECOVERY_OF_JUNK } else { LEAST_RECOVERY };
        // Half way between what overload would leave, and what junk would.
        let least_kept = (MARGIN * rate / before.span.rate()).sqrt().clamp(KEPT_ANSWERS, MARGIN);
        let has_kept_answers = span.answer_rate() >= least_kept * before.span.answer_rate();
        let recovery = self.counts.recovery(&self.counts_before_cut, &self.usual);
        match recovery {
            Some(recovery) if has_kept_answers && recovery >= least_recovery => {
                let mean_delay = before.span.total_delay / before.span.answers.answered.max(1.0);
                return Some(Overflow { rate, least_delay: before.span.least_delay.unwrap_or(0.0), mean_delay });
            }
            None if has_kept_answers && !self.is_junk_likely => self.try_step(rate, 1, least_span, now),
            _ => {
                self.learn_junk(&before.span, span, recovery.is_some_and(|it| it >= least_recovery), now);
                self.undo_cut(before, least_span, now);
            }
        }
        None
    }

    fn undo_cut(&mut self, before: BeforeCut, least_span: f64, now: u64) {
        self.has_loss = false;
        self.span.began = now;
        match before.cap.filter(|_| !self.is_junk_likely) {
            // That cut was too deep, by the part that is junk.
            Some(cap) => {
                self.cap = Some(cap);
                self.try_step(cap, 1, least_span, now);
            }
            None => self.cap = Some(CATCH_UP * before.span.rate().max(LEAST_CAP)),
        }
    }

    /// Takes the answers around a cut that is undone as the usual ones. `has_recovered` says that more were answered.
    fn learn_junk(&mut self, before: &Span, during: &Span, has_recovered: bool, now: u64) {
        // Each doubt gets one more cut.
        let is_first = self.last_undone.replace(now).is_none_or(|last| seconds(last, now) > HISTORY);
        let was_flood_growing = during.loss() > before.loss() + WORSE;
        if is_first && was_flood_growing {
            return;
        }
        self.usual.absorb(&self.counts_before_cut, 0.0);
        if is_first && has_recovered {
            self.usual.absorb(&self.counts, WEIGHT_BEFORE_CUT);
        }
        self.usual.trust_where_answered(&self.counts, if is_first && has_recovered { NEARLY_ALL } else { 1.0 });
    }

    fn try_lower(&mut self, span: Span, least_span: f64, now: u64) {
        self.experiment = Experiment::Lower(BeforeCut { cap: self.cap, span });
        self.cap = Some((LOWER_STEP * span.rate()).max(LEAST_CAP));
        // The server must first get through what it has.
        let began = after(now, least_span / 2.0);
        self.span = Span::new(began, Some(after(began, span.length())));
    }

    fn judge_lower(&mut self, before: BeforeCut, span: &Span, least_span: f64, now: u64) {
        let has_kept_answers = span.answer_rate() >= LOWER_STEP.sqrt() * before.span.answer_rate();
        if has_kept_answers {
            self.usual.absorb(&self.counts, 0.0);
        } else {
            self.cap = before.cap;
        }
        if has_kept_answers && span.has_many_unanswered() {
            return self.try_lower(*span, least_span, now);
        }
        self.is_lower_due = false;
        self.span.began = now;
        self.put_off_trial(now);
    }

    fn try_step(&mut self, from: f64, step: usize, least_span: f64, now: u64) {
        self.experiment = Experiment::Trial { cap: from * STEPS[step], step, has_ended: false };
        // A larger step shows in fewer samples.
        let length = self.span_length * ((STEPS[0] - 1.0) / (STEPS[step] - 1.0)).powi(2);
        let length = length.max(least_span).max(LEAST_TRIAL_SAMPLES / (from * STEPS[step]));
        self.span = Span::new(now, Some(after(now, length)));
    }

    fn judge_trial(&mut self, cap: f64, step: usize, span: &Span, least_span: f64, now: u64) {
        let loss_if_full = 1.0 - 1.0 / STEPS[step];
        let noise = span.evidence().noise();
        if span.loss() > (loss_if_full / 2.0).clamp(noise / 2.0, noise) {
            let taken = MARGIN * span.rate() * span.evidence().ratio();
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
