//! How many requests may be on their way: enough to keep the server busy, and to queue only a few milliseconds there.
//!
//! Each reply makes room, so the rate follows the server at once when that stalls, slows down or speeds up. A request
//! that is never answered leaves the window when a later one is.

use super::sampler::Sampler;
use super::{after, seconds};

const LEAST_SIZE: f64 = 2.0;
/// The size for a server of which nothing is known.
const FIRST_SIZE: f64 = 32.0;
/// The queue to aim for: this long, or this part of the reply time without one, or so many requests.
const QUEUE_TIME: f64 = 0.005;
const QUEUE_PART: f64 = 0.25;
const QUEUE_REQUESTS: f64 = 1.0;
/// Threads whose requests take uneven times run idle more easily, so they get this much if it is in line with those.
const UNEVEN_QUEUE_TIME: f64 = 0.01;
/// A buffer that overflows with less than this is not worth keeping within.
const LEAST_QUEUE_TIME: f64 = 0.001;
/// The size is adjusted when a round has lasted this long, and had a reply to a request of its own.
const LEAST_ROUND: f64 = 0.01;
/// The limits of one adjustment. With less than this part of its queue, the server may be idle.
const LEAST_FACTOR: f64 = 0.5;
const MOST_FACTOR: f64 = 2.0;
const EMPTY_QUEUE: f64 = 0.25;
const GROWTH_WHEN_EMPTY: f64 = 1.25;
/// With more than this part, it holds the queue.
const HELD_QUEUE: f64 = 0.7;
/// Replies do not hold unranked messages back, so an excess of those piles up.
const GROWTH_FOR_UNRANKED: f64 = 1.1;
/// The reply time without a queue is measured again after this long, and so many times what that took, within a limit.
const DRAIN_INTERVAL: f64 = 1.0;
const DRAIN_INTERVAL_IN_DRAINS: f64 = 30.0;
const MOST_DRAIN_INTERVAL: f64 = 5.0;
/// The window is then this part of what the server works on at once, but no less than this part of what it was.
const DRAIN_PART: f64 = 0.75;
const LEAST_DRAIN_PART: f64 = 0.25;
/// It is the lesser mean of two rounds with so many replies, as one may meet a stall.
const DRAIN_REPLIES: u32 = 4;
/// So many rounds in a row, with a reply time this far above the goal, make it due at once.
const SLOW_ROUNDS: u32 = 3;
const TOO_SLOW: f64 = 1.3;
/// It has fallen if it is below this part of what it was.
const FALLEN: f64 = 0.8;
/// The length of time over which the rate is averaged.
const RATE_MEMORY: f64 = 0.2;
/// The rate to assume until one is known, and the least ever.
const FIRST_RATE: f64 = 200.0;
const LEAST_RATE: f64 = 10.0;
/// A run of ignored requests is expected up to the length that has this chance.
const RUN_CHANCE: f64 = 0.002;
/// The longest time between two requests to a server that has stalled.
const STALL_GAP: f64 = 0.1;
/// It has stalled when no reply has come for so many times the goal.
const STALL: f64 = 4.0;
/// Unranked messages fill the window with this part of their rate.
const UNRANKED_FULL: f64 = 0.7;
/// A small window may be exceeded by so many requests without any queue.
const SHUT_EXCESS: i64 = 8;

/// The replies to the requests that have left since the size last changed.
struct Round {
    began: u64,
    /// The server's progress then.
    position: u64,
    replies: u32,
    total_delay: f64,
    was_full: bool,
    had_stall: bool,
    unranked: u64,
}

impl Round {
    fn new(position: u64, now: u64) -> Self {
        Self { began: now, position, replies: 0, total_delay: 0.0, was_full: false, had_stall: false, unranked: 0 }
    }

    fn delay(&self) -> f64 {
        self.total_delay / f64::from(self.replies)
    }
}

/// A small window lets the server's queue run empty, to show the reply time without one.
#[derive(Clone, Copy)]
struct Drain {
    began: u64,
    size_before: f64,
    first_delay: Option<f64>,
}

pub(super) struct Window {
    size: f64,
    /// The reply time without a queue.
    base_delay: Option<f64>,
    /// Requests a second that the server gets through, and whether that has been measured with a full window.
    rate: f64,
    is_rate_known: bool,
    /// The rate when the reply time was last as it should be.
    good_rate: f64,
    /// The queue that the server's buffer is known to hold, in requests.
    most_queued: f64,
    /// A running mean of the server's queue, as a part of the one that is aimed for.
    queue: f64,
    /// Until then it grows as fast as it may.
    has_had_queue: bool,
    /// The mean reply time, times the part of the replies that were overtaken.
    unevenness: f64,
    round: Round,
    slow_rounds: u32,
    next_drain: u64,
    /// The last drain may have left some queue, so the next is deeper.
    is_base_falling: bool,
    drain: Option<Drain>,
    /// The requests that a full window has let go since the server's last progress, and when the last of any left.
    extras: u32,
    last_sent: u64,
    last_reply: u64,
    last_full: u64,
}

impl Window {
    /// For a server that answers about `rate` requests a second.
    pub(super) fn new(base_delay: Option<f64>, rate: f64, now: u64) -> Self {
        let rate = rate.max(FIRST_RATE);
        let mut window = Self {
            size: 0.0,
            base_delay,
            rate,
            is_rate_known: false,
            good_rate: rate,
            most_queued: f64::INFINITY,
            round: Round::new(u64::MAX, now),
            queue: 0.0,
            unevenness: 0.0,
            has_had_queue: base_delay.is_some(),
            slow_rounds: 0,
            next_drain: after(now, DRAIN_INTERVAL / 4.0),
            is_base_falling: false,
            drain: None,
            extras: 0,
            last_sent: now,
            last_reply: now,
            last_full: now,
        };
        window.resize((rate * window.goal()).max(if base_delay.is_none() { FIRST_SIZE } else { 0.0 }));
        window
    }

    /// Whether a reply time shows a queue that is long enough to be kept.
    pub(super) fn is_queue(base_delay: f64, delay: f64) -> bool {
        delay - base_delay > LEAST_QUEUE_TIME.max(base_delay * QUEUE_PART)
    }

    #[inline]
    pub(super) fn size(&self) -> i64 {
        self.size as i64
    }

    #[inline]
    pub(super) fn loan(&self) -> i64 {
        self.size() / 2 + 1
    }

    pub(super) fn served_rate(&self) -> Option<f64> {
        self.is_rate_known.then_some(self.rate)
    }

    /// Unranked messages cannot be counted in flight, so they get the rate that would fill the window.
    pub(super) fn unranked_rate(&self) -> f64 {
        self.size / self.goal()
    }

    pub(super) fn count_unranked(&mut self, count: u64) {
        self.round.unranked += count;
    }

    /// When it last held anything back.
    pub(super) fn last_full(&self) -> u64 {
        self.last_full
    }

    /// Whether the server holds about the queue that is aimed for, and so is unlikely to be dropping anything.
    pub(super) fn holds_queue(&self) -> bool {
        self.queue > HELD_QUEUE
    }

    fn resize(&mut self, size: f64) {
        self.size = size.max(LEAST_SIZE);
    }

    fn base(&self) -> f64 {
        self.base_delay.unwrap_or(0.0)
    }

    /// The reply time to aim for.
    fn goal(&self) -> f64 {
        let queue = QUEUE_TIME.max(self.base() * QUEUE_PART).max(QUEUE_REQUESTS / self.rate);
        let queue = queue.max(self.unevenness.min(UNEVEN_QUEUE_TIME));
        let least = LEAST_QUEUE_TIME.max(self.base() * QUEUE_PART);
        self.base() + queue.min(least.max(self.most_queued / self.rate))
    }

    /// A full window lets single requests go, as all that is in it may be ignored or lost.
    fn next_extra(&self, sampler: &Sampler) -> u64 {
        let ignored = (1.0 - sampler.progress_ratio()).clamp(RUN_CHANCE, 1.0 - RUN_CHANCE);
        let run = (RUN_CHANCE.ln() / ignored.ln()) as u32;
        let awaited = sampler.samples_in_flight();
        let gap = if awaited >= run || (awaited > 0 && self.extras >= run) {
            // The server has stalled, or has a queue to get through.
            let backoff = f64::from(2 << self.extras.saturating_sub(run.saturating_sub(2)).min(16));
            (2.0 * self.goal() * backoff).min(STALL_GAP.max(2.0 * self.goal()))
        } else if self.extras == 0 {
            self.base() + 1.0 / self.rate
        } else {
            1.0 / self.rate
        };
        after(self.last_sent.max(sampler.progress().1), gap)
    }

    #[inline]
    fn free(&self, sampler: &Sampler) -> i64 {
        self.size() + i64::from(self.extras) - sampler.in_flight()
    }

    #[inline]
    pub(super) fn room(&self, sampler: &Sampler, now: u64) -> i64 {
        let room = self.free(sampler);
        if room <= 0 && now >= self.next_extra(sampler) { 1 } else { room }
    }

    pub(super) fn due(&self, sampler: &Sampler, borrowed: i64) -> u64 {
        if self.free(sampler) + borrowed > 0 { 0 } else { self.next_extra(sampler) }
    }

    /// Whether little leaves because the server has stalled, or has a long queue to get through.
    pub(super) fn is_shut(&self, sampler: &Sampler, now: u64) -> bool {
        let free = self.free(sampler);
        free < -2 * self.size() - SHUT_EXCESS || (free <= 0 && self.has_stalled(now))
    }

    fn has_stalled(&self, now: u64) -> bool {
        seconds(self.last_reply, now) > STALL * self.goal()
    }

    #[inline]
    pub(super) fn note_sent(&mut self, sampler: &Sampler, now: u64) {
        let free = self.free(sampler);
        if free <= 0 {
            self.round.was_full = true;
            self.last_full = now;
        }
        self.extras += u32::from(free < 0 && now >= self.next_extra(sampler));
        self.last_sent = now;
    }

    /// The server has dropped requests when it was sent more than `rate`, and answered the rest after `delay`.
    pub(super) fn note_overflow(&mut self, delay: f64, rate: f64) {
        if Self::is_queue(self.base(), delay) {
            self.most_queued = self.most_queued.min(rate * (delay - self.base()) / 2.0);
        }
    }

    /// Takes a reply that no later request's has overtaken.
    pub(super) fn note_reply(&mut self, sampler: &Sampler, sent_at: u64, now: u64) {
        self.extras = 0;
        self.round.had_stall |= self.has_stalled(now);
        self.last_reply = now;
        self.unevenness = sampler.mean_reply_time().unwrap_or(0.0) * sampler.overtaken_ratio();
        let round = &mut self.round;
        // Until all from before are through, only the replies that a server prefers would be seen.
        if sent_at.min(sampler.oldest_in_flight()) < round.began {
            return;
        }
        let position = sampler.progress().0;
        // The queue from before the first round would pass for a high rate, if the server has dropped some of it.
        if round.position == u64::MAX {
            *round = Round { was_full: round.was_full, ..Round::new(position, now) };
            return;
        }
        round.replies += 1;
        round.total_delay += seconds(sent_at, now);
        let is_over = match self.drain {
            Some(drain) => self.end_drain_round(drain, now),
            None => self.end_round(position, now),
        };
        if is_over {
            self.round = Round::new(position, now);
        }
    }

    /// Says whether the round has gone on long enough.
    fn end_round(&mut self, position: u64, now: u64) -> bool {
        let elapsed = seconds(self.round.began, now);
        if elapsed < LEAST_ROUND {
            return false;
        }
        let delay = self.round.delay();
        self.base_delay.get_or_insert(delay);
        let is_full_of_unranked = self.round.unranked as f64 >= UNRANKED_FULL * self.unranked_rate() * elapsed;
        if is_full_of_unranked {
            self.round.was_full = true;
            self.last_full = now;
        }
        let queue = (delay - self.base()) / (self.goal() - self.base());
        self.queue += (if self.round.was_full { queue.min(1.5) } else { 0.0 } - self.queue) / 4.0;
        if !self.round.was_full {
            return true;
        }
        let rate = (position - self.round.position) as f64 / elapsed;
        let weight = if self.is_rate_known { (elapsed / RATE_MEMORY).min(0.5) } else { 1.0 };
        self.rate = (self.rate + (rate - self.rate) * weight).max(LEAST_RATE);
        self.is_rate_known = true;

        let goal = self.goal();
        let has_queue = queue > EMPTY_QUEUE;
        self.has_had_queue |= has_queue;
        let growth = if self.has_had_queue { GROWTH_WHEN_EMPTY } else { MOST_FACTOR };
        let factor = (goal / delay).sqrt().max(if has_queue { LEAST_FACTOR } else { growth });
        let factor = factor.min(if is_full_of_unranked { GROWTH_FOR_UNRANKED } else { MOST_FACTOR });
        // A stall makes replies late without the window being too large.
        self.resize(self.size * if self.round.had_stall { factor.max(1.0) } else { factor });
        if delay > TOO_SLOW * goal {
            self.slow_rounds += 1;
        } else {
            self.slow_rounds = 0;
            self.good_rate = self.rate;
        }
        if has_queue && (now >= self.next_drain || self.slow_rounds >= SLOW_ROUNDS) {
            self.drain = Some(Drain { began: now, size_before: self.size, first_delay: None });
            let part = if self.is_base_falling { 0.0 } else { DRAIN_PART * self.base() / goal };
            self.size = (self.size * part.max(LEAST_DRAIN_PART)).max(1.0);
        }
        true
    }

    /// Says whether the round has gone on long enough. After the second, the window goes back to about its size.
    fn end_drain_round(&mut self, drain: Drain, now: u64) -> bool {
        if self.round.replies < DRAIN_REPLIES {
            return false;
        }
        let Some(first_delay) = drain.first_delay else {
            self.drain = Some(Drain { first_delay: Some(self.round.delay()), ..drain });
            return true;
        };
        let delay = first_delay.min(self.round.delay());
        self.is_base_falling = delay < FALLEN * self.base() && self.base() > QUEUE_TIME;
        let old_goal = self.goal();
        self.base_delay = Some(delay);
        // If the requests have become slower by themselves, the window has shrunk for nothing.
        let rate = if delay > old_goal { self.good_rate } else { drain.size_before / old_goal };
        self.resize(rate * self.goal());
        let interval =
            (DRAIN_INTERVAL_IN_DRAINS * seconds(drain.began, now)).clamp(DRAIN_INTERVAL, MOST_DRAIN_INTERVAL);
        self.next_drain = if self.is_base_falling { now } else { after(now, interval) };
        self.drain = None;
        self.slow_rounds = 0;
        true
    }
}
