//! `load`, `search` and `overload`: the load tests that a gateway is accepted by.

mod monitor;
pub mod pktgen;
pub mod runner;
pub mod search;
pub mod target;

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::options::{MachineOptions, parse_duration, parse_rate};
use crate::report::{LoadSeries, ReportOptions};
use crate::results::LoadResult;
use crate::traffic::TrafficOptions;
use runner::LoadRunner;
use target::{LoadPath, TargetOptions};

#[derive(clap::Args)]
pub struct CommonOptions {
    /// The length of each load, up to an hour
    #[arg(long, default_value = "5s", value_parser = parse_duration)]
    duration: Duration,
    /// What has not arrived this long after a load's end is lost [default: 10s, or 2s in a search; less if
    /// arrivals cease]
    #[arg(long, value_parser = parse_duration)]
    drain: Option<Duration>,
    #[command(flatten)]
    output: ReportOptions,
    #[command(flatten)]
    machine: MachineOptions,
    #[command(flatten)]
    traffic: TrafficOptions,
    #[command(flatten)]
    target: TargetOptions,
}

#[derive(clap::Args)]
pub struct LoadOptions {
    /// Messages a second, such as 50k [default: flat out]
    #[arg(long, value_parser = parse_rate)]
    rate: Option<NonZeroU64>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
pub struct SearchOptions {
    /// Messages a second in the first trial, and at most [default: flat out]
    #[arg(long, value_parser = parse_rate)]
    max_rate: Option<NonZeroU64>,
    /// Stop after so many trials, if one lost nothing, even though the rate is not known within 1%
    #[arg(long, default_value = "12")]
    trials: NonZeroUsize,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
pub struct OverloadOptions {
    /// What the gateway can deliver a second [default: --pace, or what the first forwarder delivers flat out]
    #[arg(long, value_parser = parse_rate)]
    capacity: Option<NonZeroU64>,
    /// The loads to offer, as multiples of that
    #[arg(long, value_delimiter = ',', default_value = "0.5,1,2,5,10")]
    steps: Vec<f64>,
    #[command(flatten)]
    common: CommonOptions,
}

impl CommonOptions {
    fn each_path(
        &self,
        drain: Duration,
        mut measure: impl FnMut(&LoadRunner, &LoadPath) -> Result<LoadSeries>,
    ) -> Result<()> {
        let mut runner = LoadRunner::new(&self.target, &self.traffic, &self.machine, self.duration)?;
        runner.drain = self.drain.unwrap_or(drain);
        runner.charts = self.output.prepare()?;
        runner.silence = self.drain.unwrap_or(runner.silence);
        let series = runner.paths.iter().map(|path| measure(&runner, path)).collect::<Result<Vec<_>>>()?;
        self.output.publish(&series, self.machine.json)
    }
}

const DRAIN: Duration = Duration::from_secs(10);

pub fn single(LoadOptions { rate, common }: &LoadOptions) -> Result<()> {
    let rate = rate.map(NonZeroU64::get);
    common.each_path(DRAIN, |runner, path| {
        rate.map_or(Ok(()), |rate| runner.check_rate(rate))?;
        Ok(LoadSeries::new(&path.name, vec![runner.run(path, rate)?]))
    })
}

pub fn search(SearchOptions { max_rate, trials, common }: &SearchOptions) -> Result<()> {
    common.each_path(runner::STRAGGLER_WAIT, |runner, path| {
        let attempt = |rate| run_and_log(runner, path, rate);
        let (runs, best) = search::highest_rate(max_rate.map(NonZeroU64::get), trials.get(), attempt)?;
        let finding = best.map_or("Messages were lost at every rate.".into(), |best| {
            let rate = runs[best].offered_per_second;
            match best {
                0 => format!("Nothing was lost at {rate:.0} a second. The limit was --max-rate or the generator."),
                _ => format!("The highest rate without loss was {rate:.0} a second."),
            }
        });
        let highest = best.map(|best| runs[best].offered_per_second);
        let series = LoadSeries::new(&path.name, runs);
        Ok(LoadSeries { featured: best.unwrap_or(series.featured), finding: Some(finding), highest, ..series })
    })
}

pub fn overload(OverloadOptions { capacity, steps, common }: &OverloadOptions) -> Result<()> {
    ensure!(steps.iter().all(|step| (0.001..=1000.0).contains(step)), "--steps must be between 0.001 and 1000");
    let mut capacity = capacity.or(common.target.pace).map(|rate| rate.get() as f64);
    common.each_path(DRAIN, |runner, path| {
        if capacity.is_none() {
            capacity = Some(run_and_log(runner, path, None)?.delivered_per_second);
        }
        sweep(runner, path, capacity.context("the capacity was just measured")?, steps)
    })
}

/// Offers each multiple of `capacity` in rising order, and ends with the first that the generator falls far short of.
pub fn sweep(runner: &LoadRunner, path: &LoadPath, capacity: f64, steps: &[f64]) -> Result<LoadSeries> {
    let mut rates: Vec<u64> = steps.iter().map(|step| (capacity * step).ceil().max(1.0) as u64).collect();
    rates.sort_unstable();
    let mut runs = Vec::new();
    for rate in rates {
        runner.check_rate(rate)?;
        let run = run_and_log(runner, path, Some(rate))?;
        let fell_short = run.offered_per_second < 0.9 * rate as f64;
        runs.push(run);
        if fell_short {
            break;
        }
    }
    Ok(LoadSeries::new(&path.name, runs))
}

fn run_and_log(runner: &LoadRunner, path: &LoadPath, rate: Option<u64>) -> Result<LoadResult> {
    let run = runner.run(path, rate)?;
    let sent = run.sum(|class| class.sent);
    let lost = run.sum(|class| class.lost);
    eprintln!("{} at {:.0}/s lost {lost} of {sent}", path.name, run.offered_per_second);
    Ok(run)
}
