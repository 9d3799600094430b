//! floodway and its peers, measured in turn: a machine's speed drifts, but ratios within a round hold.

pub mod all;
pub mod dns;
pub mod echo;
pub mod engine;
pub mod long;
pub mod nats;
pub mod rate;
pub mod relay;
pub mod storm;
pub mod sweep;
pub mod wire;

use std::num::NonZeroUsize;

use anyhow::Result;

use crate::figures::{Spread, cell, table};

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

/// Reports each contender's rate of `what`, and the ratio of the first's to it.
fn print_rates(names: &[&str], rates: &[Vec<f64>], what: &str, json: bool) {
    let rows = names
        .iter()
        .zip(rates)
        .map(|(name, own)| (name, Spread::of(own.iter().copied()), ratio(&rates[0], own, |&rate| rate)));
    if json {
        let peers: Vec<_> = rows
            .map(|(name, rate, ratio)| serde_json::json!({"name": name, "per_second": rate, "ratio": ratio}))
            .collect();
        println!("{}", serde_json::json!({"runs": rates[0].len(), "peers": peers}));
    } else {
        let cells = rows.map(|(name, rate, ratio)| [name.to_string(), cell(rate, 1e-3, 1), cell(ratio, 1.0, 2)]);
        let table = table(["", &format!("{what} k/s"), "floodway's ratio"], cells);
        println!("Median (least to most) of {} runs\n\n{table}", rates[0].len());
    }
}
