//! `demo`: growing floods at one slow backend, without floodway and with it.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::Result;

use crate::load;
use crate::load::runner::LoadRunner;
use crate::load::target::TargetOptions;
use crate::options::{MachineOptions, parse_duration};
use crate::peers::Peer;
use crate::report::ReportOptions;
use crate::traffic::{MessageKind, TrafficOptions};

/// The floods, as multiples of the backend's rate.
const STEPS: [f64; 4] = [0.5, 2.0, 5.0, 10.0];

/// Each priority's name, key and percentage of a flood.
const MIX: [(&str, &str, u32); 3] = [("urgent", "ALARM", 1), ("normal", "EVENT", 4), ("bulk", "TRACE", 95)];

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Options {
    /// Messages a second that the backend can read; the last flood is ten times that
    #[arg(long, default_value = "20000", value_parser = clap::value_parser!(u32).range(100..=100_000))]
    backend_rate: u32,
    /// The length of each flood
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    #[command(flatten)]
    output: ReportOptions,
}

pub fn run(&Options { backend_rate, duration, ref output }: &Options) -> Result<()> {
    // Just below the backend's rate, so that its socket's queue, where nothing overtakes, stays empty.
    let pace = u64::from(backend_rate) * 95 / 100;
    let target = TargetOptions {
        through: vec![Peer::Bridge, Peer::Floodway],
        pace: NonZeroU64::new(pace),
        backend_rate: NonZeroU64::new(backend_rate.into()),
        ..TargetOptions::default()
    };
    let traffic = TrafficOptions::of(MIX.map(|(name, key, weight)| MessageKind::new(name, weight, key)));
    let mut runner = LoadRunner::new(&target, &traffic, &MachineOptions::default(), duration)?;
    runner.charts = output.prepare()?;

    println!("A backend reads {backend_rate} messages a second. Terminals send it up to ten times that.");
    let descriptions =
        ["without floodway, across a plain bridge".into(), format!("with floodway, paced at {pace} a second")];
    let mut all = Vec::new();
    for (path, description) in runner.paths.iter().zip(descriptions) {
        println!();
        let series = load::sweep(&runner, path, backend_rate.into(), &STEPS)?;
        println!("\nThe last flood {description}:\n");
        series.print_featured();
        all.insert(0, series);
    }
    output.write(&all)
}
