//! floodway and its peers, measured in turn: a machine's speed drifts, but ratios within a round hold.

pub mod engine;
pub mod wire;

use std::num::NonZeroUsize;

use anyhow::Result;

use crate::report::Spread;

/// Measures every contender once a round, and returns each one's results.
fn in_turn<C, T>(contenders: &[C], rounds: NonZeroUsize, measure: impl Fn(&C) -> Result<T>) -> Result<Vec<Vec<T>>> {
    let mut results: Vec<Vec<T>> = contenders.iter().map(|_| Vec::new()).collect();
    for round in 1..=rounds.get() {
        eprintln!("round {round} of {rounds}");
        for (contender, results) in contenders.iter().zip(&mut results) {
            results.push(measure(contender)?);
        }
    }
    Ok(results)
}

/// The ratios of results from the same round.
fn ratio<T>(ours: &[T], theirs: &[T], figure: impl Fn(&T) -> f64) -> Option<Spread> {
    Spread::of(ours.iter().zip(theirs).map(|(ours, theirs)| figure(ours) / figure(theirs)))
}
