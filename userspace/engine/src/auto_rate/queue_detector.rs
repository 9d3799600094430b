//! Tells a queue that is growing at the server from a stall, or from requests that simply take longer.
//!
//! Those raise the reply time in one step, and a queue raises it again and again. So each step up counts only a little.

use super::seconds;

/// The least reply time in each period of this length is compared with the last.
const PERIOD: f64 = 0.003;
/// A queue is a rise of this much, and of a quarter of the usual reply time, in so many steps or more.
const LEAST_RISE: f64 = 0.008;
const STEPS: f64 = 3.0;
/// It is also so many times the mean step down, which shows how much reply times vary by themselves.
const RISE_IN_JITTERS: f64 = 16.0;
const SMOOTHING: f64 = 1.0 / 16.0;
/// Seconds of the rise that are forgotten each second, so that single steps do not add up.
const LEAK: f64 = 0.005;

#[derive(Default)]
pub(super) struct QueueDetector {
    /// When this period began, and its least reply time.
    period: Option<(u64, f64)>,
    previous: Option<f64>,
    /// The requests in flight when they last reached a clear peak, since the rise began.
    most_in_flight: i64,
    rise: f64,
    jitter: Option<f64>,
    /// The reply time before the rise.
    base: Option<f64>,
}

impl QueueDetector {
    pub(super) fn base_delay(&self) -> Option<f64> {
        self.base
    }

    pub(super) fn is_queue_growing(&mut self, delay: f64, in_flight: i64, now: u64) -> bool {
        let (began, least) = self.period.get_or_insert((now, delay));
        let elapsed = seconds(*began, now);
        if elapsed < PERIOD {
            *least = least.min(delay);
            return false;
        }
        let least = *least;
        self.period = Some((now, delay));
        let step = least - self.previous.replace(least).unwrap_or(least);
        let jitter = self.jitter.get_or_insert(least / 4.0);
        *jitter += ((-step).max(0.0) - *jitter) * SMOOTHING;
        let threshold = LEAST_RISE.max(self.base.unwrap_or(0.0) / 4.0).max(RISE_IN_JITTERS * *jitter);
        self.rise = (self.rise + step.min(threshold / (STEPS - 0.5)) - LEAK * elapsed).max(0.0);
        if self.rise == 0.0 {
            self.base = Some(least);
            self.most_in_flight = 0;
        }
        // After a burst the replies go on getting later, while the queue is shrinking already.
        let is_growing = in_flight > self.most_in_flight + self.most_in_flight.isqrt() / 2;
        self.most_in_flight = if is_growing { in_flight } else { self.most_in_flight };
        self.rise >= threshold && is_growing
    }
}
