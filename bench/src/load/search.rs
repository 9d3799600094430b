//! The search for the highest rate without loss, in the style of RFC 2544.

use anyhow::Result;

use crate::results::LoadResult;

/// How far a search moves while all its trials have ended alike.
const STRIDE: f64 = 1.3;
/// It ends when a rate that lost messages is within this factor of one that did not.
const RESOLUTION: f64 = 1.01;
/// A search that loses messages even at this rate gives up.
const LEAST_RATE: f64 = 100.0;

pub trait Trial {
    /// Messages a second.
    fn offered(&self) -> f64;
    /// The share of them that got through.
    fn kept(&self) -> f64;
}

impl Trial for LoadResult {
    fn offered(&self) -> f64 {
        self.offered_per_second
    }

    fn kept(&self) -> f64 {
        1.0 - self.sum(|class| class.lost) as f64 / self.sum(|class| class.sent).max(1) as f64
    }
}

/// Every trial, and the index of the fastest that lost nothing. The first is at `max_rate` or flat out, and what it kept
/// is the first guess. There are more than `most` only while every one loses messages.
pub fn highest_rate<T: Trial>(
    max_rate: Option<u64>,
    most: usize,
    mut attempt: impl FnMut(Option<u64>) -> Result<T>,
) -> Result<(Vec<T>, Option<usize>)> {
    let mut trials = vec![attempt(max_rate)?];
    let mut best = None::<(usize, f64)>;
    let mut too_fast = f64::INFINITY;
    loop {
        let at = trials.len() - 1;
        let offered = trials[at].offered();
        let kept = trials[at].kept();
        let next = if kept < 1.0 {
            too_fast = too_fast.min(offered);
            let guess = offered * if at == 0 { kept.max(1.0 / 16.0) } else { kept.min(1.0 / STRIDE) };
            best.map_or(guess, |(_, best)| (best * too_fast).sqrt())
        } else {
            best = best.filter(|&(_, best)| best > offered).or(Some((at, offered)));
            (offered * too_fast).sqrt().min(offered * STRIDE)
        };
        let is_found = best.is_some_and(|(_, best)| at == 0 || trials.len() >= most || too_fast < best * RESOLUTION);
        if is_found || next < LEAST_RATE {
            return Ok((trials, best.map(|(at, _)| at)));
        }
        trials.push(attempt(Some(next as u64))?);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Trial for [f64; 2] {
        fn offered(&self) -> f64 {
            self[0]
        }

        fn kept(&self) -> f64 {
            self[1]
        }
    }

    /// Beyond its capacity a device delivers less and less, or a little more.
    fn search(capacity: f64, overloaded: f64) -> (Option<f64>, usize) {
        let attempt = |rate: Option<u64>| {
            let offered = rate.map_or(1e6, |rate| rate as f64);
            Ok([offered, if offered <= capacity { 1.0 } else { (overloaded * capacity / offered).min(0.999) }])
        };
        let (trials, best) = highest_rate(None, 20, attempt).unwrap();
        (best.map(|best| trials[best].offered()), trials.len())
    }

    #[test]
    fn any_capacity_is_found_within_one_percent() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let capacity = 10_f64.powf(3.0 + 2.9 * random.f64());
            let overloaded = 0.3 + random.f64();
            let found = search(capacity, overloaded).0.unwrap();
            assert!(found <= capacity && found * RESOLUTION >= capacity, "{found} for {capacity}, {overloaded}");
        }
    }

    #[test]
    fn it_ends_at_once_without_loss_and_soon_without_delivery() {
        assert_eq!((search(2e6, 1.0), search(0.0, 1.0)), ((Some(1e6), 1), (None, 2)));
    }
}
