//! A storm's figures, as tables or JSON.

use comfy_table::Row;
use serde_json::{Map, Value, json};

use super::timeline::{Period, Periods};
use crate::figures::{Spread, cell, table_of_rows};

pub struct Column {
    /// Its name in JSON.
    pub key: &'static str,
    pub title: &'static str,
    pub decimals: usize,
}

/// Shows whether the generator kept up.
pub const STORM_RATE: Column = Column { key: "storm_per_second", title: "storm sent/s", decimals: 0 };

/// One run's, in the order of the columns. `None` where there was nothing to measure.
pub type Figures<const N: usize> = Periods<[Option<f64>; N]>;

/// `results` has the runs of each of `names`.
pub fn print<const N: usize>(names: &[String], columns: &[Column; N], results: &[Vec<Figures<N>>], json: bool) {
    let runs = results[0].len();
    if json {
        let peers = names.iter().zip(results).map(|(name, runs)| {
            let Periods { whole, settled } = Periods::from_fn(|period| object(columns, runs, period));
            json!({"name": name, "whole": whole, "settled": settled})
        });
        return println!("{}", json!({"runs": runs, "peers": Vec::from_iter(peers)}));
    }
    println!("Median (least to most) of {runs} runs");
    for (period, title) in [(Period::Whole, "whole storm"), (Period::Settled, "settled")] {
        let header = [title].into_iter().chain(columns.iter().map(|column| column.title));
        let rows = names.iter().zip(results).map(|(name, runs)| row(name, columns, runs, period));
        println!("\n{}", table_of_rows(header.into(), rows));
    }
}

fn spreads<const N: usize>(runs: &[Figures<N>], period: Period) -> [Option<Spread>; N] {
    std::array::from_fn(|column| Spread::of(runs.iter().filter_map(|run| run[period][column])))
}

fn object<const N: usize>(columns: &[Column; N], runs: &[Figures<N>], period: Period) -> Map<String, Value> {
    columns.iter().zip(spreads(runs, period)).map(|(column, spread)| (column.key.into(), json!(spread))).collect()
}

fn row<const N: usize>(name: &str, columns: &[Column; N], runs: &[Figures<N>], period: Period) -> Row {
    let cells = columns.iter().zip(spreads(runs, period)).map(|(column, spread)| cell(spread, 1.0, column.decimals));
    [name.to_owned()].into_iter().chain(cells).into()
}
