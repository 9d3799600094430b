//! `rate = "auto"`: finds what a server can take from its replies.
//!
//! Nothing is held back until the server shows that it is overloaded, by a queue that grows or by requests that it
//! drops. A [`Window`] keeps such a queue short, and a [`LossCap`] limits the rate of a server that drops.
//! Instants are in nanoseconds, and lengths of time in seconds.

mod answer_counts;
mod loss_cap;
mod matcher;
mod queue_detector;
mod sampler;
mod span;
mod window;

pub use matcher::Outcome;
pub use sampler::Ticket;

pub(crate) use matcher::ReplyMatcher;

use crate::settings::RateRange;
use loss_cap::{LossCap, ServerQueue};
use queue_detector::QueueDetector;
use sampler::{PRIORITIES, Sampler};
use window::Window;

/// The rate for a server that does not answer, where there is no ceiling.
const UNANSWERED_RATE: f64 = 100_000.0;
/// One that falls silent while it is limited gets there by degrees: from its learned rate or this, doubling so often.
const LEAST_UNANSWERED_RATE: f64 = 1000.0;
const UNANSWERED_DOUBLING: f64 = 1.0;
/// A request that has waited this long is part of a backlog, which would leave far faster than it came.
const BACKLOG_AGE: f64 = 0.05;
/// A window ends when it has held nothing back for this long.
const CALM: f64 = 1.0;
/// A server is taken to be silent after so long without a reply, and so many samples.
const SILENCE: f64 = 1.0;
const SAMPLES_FOR_SILENCE: u64 = 8;
/// The same while it has no limit. A few requests that it ignores must not pass for silence then.
const SILENCE_WHEN_OPEN: f64 = 3.0;
const SAMPLES_FOR_SILENCE_WHEN_OPEN: u64 = 32;
/// The most of its floor that is made up for after a pause.
const FLOOR_CATCH_UP: f64 = 0.02;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PaceState {
    /// The server keeps up, and only the ceiling applies.
    Open,
    Limited,
    /// No replies come, so the rate is fixed.
    Unanswered,
}

/// What has been learned of a server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PaceReport {
    pub state: PaceState,
    /// Messages a second. While it is open, the rate that it was last limited to, if it ever was.
    pub rate: Option<f64>,
    /// A running mean, in seconds.
    pub reply_time: Option<f64>,
}

#[expect(clippy::large_enum_variant, reason = "a worker changes it, and must not allocate")]
enum Phase {
    /// No queue has been seen. There is a detector for each priority.
    Watching([QueueDetector; PRIORITIES]),
    Windowed(Window),
    /// If the server was limited, it may only have stalled. Its rate then starts where it was, and grows.
    Unanswered {
        growing_rate: Option<f64>,
    },
}

pub(crate) struct AutoRate {
    pub(crate) range: RateRange,
    phase: Phase,
    sampler: Sampler,
    loss: LossCap,
    learned: Option<f64>,
    last_tick: u64,
    /// Like a pace's own, for the floor.
    floor_paid_until: u64,
}

fn seconds(from: u64, to: u64) -> f64 {
    to.saturating_sub(from) as f64 / 1e9
}

fn after(time: u64, seconds: f64) -> u64 {
    time + (seconds * 1e9) as u64
}

impl AutoRate {
    pub(crate) fn new(range: RateRange) -> Self {
        Self {
            range,
            phase: Phase::Watching(Default::default()),
            sampler: Sampler::new(),
            loss: LossCap::new(),
            learned: None,
            last_tick: 0,
            floor_paid_until: 0,
        }
    }

    fn within_range(&self, rate: f64) -> f64 {
        rate.min(self.range.max.unwrap_or(f64::INFINITY)).max(self.range.min.unwrap_or(0.0))
    }

    /// The limit on the rate, if there is one. The window comes on top.
    pub(crate) fn rate(&self) -> Option<f64> {
        let rate = match self.phase {
            Phase::Watching(_) | Phase::Windowed(_) => self.loss.cap().or(self.range.max),
            Phase::Unanswered { growing_rate } => {
                Some(self.range.without_replies().min(growing_rate.unwrap_or(f64::INFINITY)))
            }
        };
        rate.map(|rate| self.within_range(rate))
    }

    pub(crate) fn report(&self) -> PaceReport {
        let learned = self.learned.map(|rate| self.within_range(rate));
        let (state, rate) = match self.phase {
            Phase::Unanswered { .. } => (PaceState::Unanswered, self.rate()),
            _ if self.is_limited() => (PaceState::Limited, learned),
            _ => (PaceState::Open, learned),
        };
        PaceReport {
            state,
            rate,
            reply_time: self.sampler.mean_reply_time().filter(|_| state != PaceState::Unanswered),
        }
    }

    fn is_limited(&self) -> bool {
        self.window().is_some() || self.loss.cap().is_some()
    }

    #[inline]
    fn window(&self) -> Option<&Window> {
        if let Phase::Windowed(window) = &self.phase { Some(window) } else { None }
    }

    /// How many requests the window has room for. It may be less than none.
    #[inline]
    pub(crate) fn room(&self, now: u64) -> Option<i64> {
        let room = self.window()?.room(&self.sampler, now);
        let floor = self.range.min.filter(|_| now >= self.floor_paid_until);
        let by_floor = |floor| 1 + (seconds(self.floor_paid_until, now).min(FLOOR_CATCH_UP) * floor) as i64;
        Some(floor.map_or(room, |floor| room.max(by_floor(floor))))
    }

    /// How far the most urgent priority may go beyond the window.
    #[inline]
    pub(crate) fn loan(&self) -> Option<i64> {
        self.window().map(Window::loan)
    }

    /// When a request that may borrow so many gets room, if no reply comes. The time may have passed.
    pub(crate) fn due(&self, borrowed: i64) -> u64 {
        let due = self.window().map_or(0, |window| window.due(&self.sampler, borrowed));
        if self.range.min.is_some() { due.min(self.floor_paid_until) } else { due }
    }

    /// Counts up to `count` requests as sent. It stops after one that is to be [sampled](Self::sample), and gives its
    /// place among them.
    #[inline]
    pub(crate) fn count_sent(&mut self, count: usize, now: u64) -> Option<usize> {
        let place = self.sampler.count_sent(count, self.window().map(Window::size));
        if let Phase::Windowed(window) = &mut self.phase {
            let sent = place.map_or(count, |place| place + 1);
            window.note_sent(&self.sampler, now);
            if let Some(floor) = self.range.min {
                let earliest = now.saturating_sub(after(0, FLOOR_CATCH_UP));
                let paid = after(self.floor_paid_until.max(earliest), sent as f64 / floor);
                // What the window itself allows beyond the floor is no debt.
                let is_within = self.sampler.in_flight() <= window.size() + window.loan();
                self.floor_paid_until = if is_within { paid.min(after(now, 1.0 / floor)) } else { paid };
            }
        }
        place
    }

    /// Counts messages that have reached the server by another way. They cannot be sampled.
    pub(crate) fn count_unranked(&mut self, count: u64) {
        self.sampler.count_unranked(count);
        if let Phase::Windowed(window) = &mut self.phase {
            window.count_unranked(count);
        }
    }

    /// A limit for those, beside [`Self::rate`].
    pub(crate) fn unranked_rate(&self) -> Option<f64> {
        Some(self.within_range(self.window()?.unranked_rate()))
    }

    /// Starts timing the last request that was counted. Its [`Outcome`] should follow, if it has one.
    pub(crate) fn sample(&mut self, priority: usize, bucket: usize, arrived: u64, now: u64) -> Ticket {
        if seconds(arrived, now) > BACKLOG_AGE && self.loss.cap().is_none() {
            self.start_window(now);
        }
        self.sampler.sample(priority, bucket, now)
    }

    /// The reply time before any rise, while there is no window.
    fn base_delay(&self) -> Option<f64> {
        let Phase::Watching(detectors) = &self.phase else { return None };
        detectors.iter().filter_map(QueueDetector::base_delay).reduce(f64::min)
    }

    fn start_window(&mut self, now: u64) {
        if let Phase::Watching(_) = self.phase {
            self.phase = Phase::Windowed(Window::new(self.base_delay(), self.sampler.served_rate(), now));
        }
    }

    pub(crate) fn note_outcome(&mut self, ticket: Ticket, outcome: Outcome) {
        let now = match outcome {
            Outcome::Answered(now) => now,
            Outcome::OneWay => return self.sampler.note_one_way(ticket),
            Outcome::Ambiguous => return self.sampler.disregard(ticket),
        };
        // A reply that a later request's has overtaken says nothing of the queue.
        if !self.sampler.note_reply(ticket, now) {
            return;
        }
        let delay = seconds(ticket.sent_at, now);
        match &mut self.phase {
            Phase::Watching(detectors) => {
                if detectors[ticket.priority].is_queue_growing(delay, self.sampler.in_flight(), now) {
                    self.start_window(now);
                }
            }
            Phase::Windowed(window) => window.note_reply(&self.sampler, ticket.sent_at, now),
            Phase::Unanswered { growing_rate: None } => self.phase = Phase::Watching(Default::default()),
            Phase::Unanswered { .. } => self.phase = Phase::Windowed(Window::new(None, 0.0, now)),
        }
    }

    /// Call it every few milliseconds.
    pub(crate) fn tick(&mut self, now: u64) {
        self.review_loss(now);
        self.review_phase(now);
        let limits = self.window().and_then(Window::served_rate).into_iter().chain(self.loss.cap());
        self.learned = limits.reduce(f64::min).or(self.learned);
        self.last_tick = now;
    }

    fn review_loss(&mut self, now: u64) {
        if self.window().is_some_and(|window| window.is_shut(&self.sampler, now)) {
            self.loss.disregard_until(now);
        }
        let queue = match self.window() {
            Some(window) if window.holds_queue() => ServerQueue::Held,
            None if self.loss.cap().is_none() => ServerQueue::Unlimited,
            _ => ServerQueue::Unseen,
        };
        let Some(overflow) = self.loss.review(&mut self.sampler, queue, now) else { return };
        // A buffer that fills at once shows no growth, but it can be kept from overflowing.
        if self.base_delay().is_some_and(|base| Window::is_queue(base, overflow.least_delay)) {
            self.start_window(now);
        }
        if let Phase::Windowed(window) = &mut self.phase {
            window.note_overflow(overflow.mean_delay, overflow.rate);
        }
    }

    fn review_phase(&mut self, now: u64) {
        let silence = self.sampler.silence();
        let is_limited = self.is_limited();
        match &mut self.phase {
            Phase::Unanswered { growing_rate } => {
                let factor = (seconds(self.last_tick, now) / UNANSWERED_DOUBLING).exp2();
                *growing_rate = growing_rate.map(|rate| (rate * factor).min(f64::MAX));
            }
            _ if is_limited && silence.length > SILENCE && silence.samples >= SAMPLES_FOR_SILENCE => {
                self.loss.lift();
                self.phase = Phase::Unanswered { growing_rate: Some(self.learned.unwrap_or(LEAST_UNANSWERED_RATE)) };
            }
            Phase::Watching(_) => {
                let awaited = silence.samples.saturating_sub(silence.one_way);
                if silence.length > SILENCE_WHEN_OPEN && awaited >= SAMPLES_FOR_SILENCE_WHEN_OPEN {
                    self.phase = Phase::Unanswered { growing_rate: None };
                }
            }
            Phase::Windowed(window) => {
                // While the cap holds the rate lower, the window stays ready for when that is raised.
                if seconds(window.last_full(), now) > CALM && self.loss.cap().is_none() {
                    self.phase = Phase::Watching(Default::default());
                }
            }
        }
    }
}

impl RateRange {
    /// The rate for a server of which nothing can be learned.
    pub fn without_replies(self) -> f64 {
        self.max.unwrap_or(UNANSWERED_RATE).max(self.min.unwrap_or(0.0))
    }
}
