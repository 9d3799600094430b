//! What clients count in one period of a run.

use std::ops::Range;
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

#[derive(Clone)]
pub struct Tally {
    span: Range<Instant>,
    sent: u64,
    /// In microseconds, of the requests that were sent in the period.
    latencies: Histogram<u64>,
    /// Those that came in the period. By the time of sending, a queue's draining would pass for capacity.
    answers: u64,
}

impl Tally {
    pub fn new(span: Range<Instant>) -> Self {
        Self { span, sent: 0, latencies: Histogram::new(3).expect("it has up to five digits"), answers: 0 }
    }

    pub fn count_request(&mut self, sent: Instant) {
        self.sent += u64::from(self.span.contains(&sent));
    }

    pub fn count_answer(&mut self, sent: Instant, answered: Instant) {
        self.answers += u64::from(self.span.contains(&answered));
        if self.span.contains(&sent) {
            self.latencies += (answered - sent).as_micros() as u64;
        }
    }

    /// With that of other clients in the same period.
    pub fn plus(&self, other: &Self) -> Self {
        let mut sum = self.clone();
        sum.sent += other.sent;
        sum.latencies += &other.latencies;
        sum.answers += other.answers;
        sum
    }

    pub fn percent_answered(&self) -> Option<f64> {
        percent(self.latencies.len(), self.sent)
    }

    pub fn percent_within(&self, limit: Duration) -> Option<f64> {
        percent(self.latencies.count_between(0, limit.as_micros() as u64), self.sent)
    }

    /// Of the requests that were answered.
    pub fn p99_ms(&self) -> Option<f64> {
        (!self.latencies.is_empty()).then(|| self.latencies.value_at_quantile(0.99) as f64 / 1e3)
    }

    pub fn answers_per_second(&self) -> Option<f64> {
        Some(self.answers as f64 / self.seconds())
    }

    pub fn sent_per_second(&self) -> Option<f64> {
        Some(self.sent as f64 / self.seconds())
    }

    fn seconds(&self) -> f64 {
        (self.span.end - self.span.start).as_secs_f64()
    }
}

pub fn percent(part: u64, all: u64) -> Option<f64> {
    (all > 0).then(|| 100.0 * part as f64 / all as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_belongs_to_when_it_was_sent_and_an_answer_to_when_it_came() {
        let start = Instant::now();
        let at = |milliseconds| start + Duration::from_millis(milliseconds);
        let mut tally = Tally::new(at(1000)..at(2000));
        for (sent, answered) in [(900, 1100), (950, 1100), (1200, 1201), (1900, 2100), (2000, 2001)] {
            tally.count_request(at(sent));
            tally.count_answer(at(sent), at(answered));
        }
        tally.count_request(at(1500));
        tally.count_request(at(1600));
        assert_eq!(tally.percent_answered(), Some(50.0));
        assert_eq!(tally.percent_within(Duration::from_millis(100)), Some(25.0));
        assert_eq!(tally.answers_per_second(), Some(3.0));
    }
}
