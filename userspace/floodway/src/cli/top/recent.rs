//! The last few seconds of a gateway's account.

use floodway::stats::{Stats, Wait};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub const WINDOW: Duration = Duration::from_secs(3);

/// Snapshots of one gateway, oldest first. There is always one.
pub struct RecentStats(VecDeque<(Instant, Stats)>);

/// What a later snapshot of the same gateway has too.
fn shape(stats: &Stats) -> (usize, Vec<[usize; 2]>) {
    (stats.workers.len(), stats.backends.iter().map(|it| [it.priorities.len(), it.sources.len()]).collect())
}

impl RecentStats {
    pub fn new(when: Instant, stats: Stats) -> Self {
        Self([(when, stats)].into())
    }

    pub fn add(&mut self, when: Instant, stats: Stats) {
        if shape(&stats) != shape(self.now()) {
            self.0.clear();
        }
        self.0.push_back((when, stats));
        while self.0.get(1).is_some_and(|(second, _)| when - *second >= WINDOW) {
            self.0.pop_front();
        }
    }

    fn newest(&self) -> &(Instant, Stats) {
        &self.0[self.0.len() - 1]
    }

    pub fn now(&self) -> &Stats {
        &self.newest().1
    }

    pub fn before(&self) -> &Stats {
        &self.0[0].1
    }

    /// How long ago the gateway last answered.
    pub fn silence(&self) -> Duration {
        self.newest().0.elapsed()
    }

    /// How fast a count grows, by the second.
    pub fn rate(&self, count: impl Fn(&Stats) -> f64) -> f64 {
        let span = (self.newest().0 - self.0[0].0).as_secs_f64();
        if span > 0.0 { (count(self.now()) - count(self.before())).max(0.0) / span } else { 0.0 }
    }
}

/// A quantile, in seconds, of the waits that ended between two snapshots. It takes a bucket to be evenly filled.
pub fn quantile(before: &Wait, now: &Wait, quantile: f64) -> Option<f64> {
    let count = |wait: &Wait, bound| wait.buckets.get(&bound).copied().unwrap_or(0);
    let added = |bound| count(now, bound).saturating_sub(count(before, bound)) as f64;
    let mut left = quantile * Wait::bounds().map(added).sum::<f64>();
    let mut lower = 0;
    for upper in Wait::bounds() {
        if added(upper) > 0.0 && left <= added(upper) {
            return Some((lower as f64 + (upper - lower) as f64 * left / added(upper)) / 1e6);
        }
        left -= added(upper);
        lower = upper;
    }
    None
}

#[test]
fn a_quantile_forgets_what_came_before() {
    let wait = |buckets: &[(u64, u64)]| Wait { buckets: buckets.iter().copied().collect(), ..Wait::default() };
    let before = wait(&[(100, 10), (5_000_000, 1_000_000)]);
    let now = wait(&[(100, 60), (2_000, 50), (5_000_000, 1_000_000)]);
    assert_eq!([0.25, 0.75].map(|at| quantile(&before, &now, at)), [Some(90e-6), Some(1750e-6)]);
    assert_eq!(quantile(&now, &now, 0.5), None);
}
