//! Medians with their spread, and tables.

use std::time::Instant;

use anyhow::Result;
use comfy_table::{CellAlignment, Row, Table, presets};
use serde::Serialize;

/// One figure over several runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    /// `None` without any sample.
    pub fn of(samples: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut samples: Vec<f64> = samples.into_iter().collect();
        samples.sort_by(f64::total_cmp);
        let &min = samples.first()?;
        let &max = samples.last()?;
        let count = samples.len();
        Some(Self { median: samples[(count - 1) / 2].midpoint(samples[count / 2]), min, max })
    }
}

/// The result of `work`, and the seconds that it took.
pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

/// A named figure over several runs.
#[derive(Serialize)]
pub struct Figure {
    name: String,
    unit: &'static str,
    samples: usize,
    #[serde(flatten)]
    spread: Option<Spread>,
}

impl Figure {
    pub fn new(name: impl Into<String>, unit: &'static str, samples: impl IntoIterator<Item = f64>) -> Self {
        let samples: Vec<f64> = samples.into_iter().collect();
        Self { name: name.into(), unit, samples: samples.len(), spread: Spread::of(samples) }
    }
}

pub fn print_figures(figures: &[Figure], json: bool) {
    if json {
        return println!("{}", serde_json::json!({"figures": figures}));
    }
    let rows = figures.iter().map(|&Figure { ref name, unit, samples, spread }| {
        let decimals = if spread.is_some_and(|spread| spread.median < 100.0) { 2 } else { 0 };
        [name.clone(), cell(spread, 1.0, decimals), unit.into(), samples.to_string()]
    });
    println!("{}", table(["", "median (least to most)", "unit", "samples"], rows));
}

/// "median (min to max)", each multiplied by `scale`.
pub fn cell(spread: Option<Spread>, scale: f64, decimals: usize) -> String {
    spread.map_or("-".into(), |spread| {
        let [median, min, max] = [spread.median, spread.min, spread.max].map(|value| value * scale);
        format!("{median:.decimals$} ({min:.decimals$} to {max:.decimals$})")
    })
}

/// Names in the first column, figures in the others.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Table {
    table_of_rows(header.into(), rows.into_iter().map(Row::from))
}

/// The same, where the type does not say how many columns there are.
pub fn table_of_rows(header: Row, rows: impl IntoIterator<Item = Row>) -> Table {
    let mut table = Table::new();
    table.load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows);
    for column in table.column_iter_mut().skip(1) {
        column.set_cell_alignment(CellAlignment::Right);
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_sample_or_between_the_middle_two() {
        assert_eq!(Spread::of([9.0, 1.0, 2.0]), Some(Spread { median: 2.0, min: 1.0, max: 9.0 }));
        assert_eq!(Spread::of([4.0, 9.0, 1.0, 2.0]), Some(Spread { median: 3.0, min: 1.0, max: 9.0 }));
        assert_eq!(Spread::of([]), None);
    }
}
