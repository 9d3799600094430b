//! `load`, `search` and `overload`: the load tests that a gateway is accepted by.

pub mod pktgen;
pub mod run;
pub mod search;
pub mod stand;
pub mod watch;

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::report::{Output, Series};
use crate::traffic::Traffic;
use crate::{Machine, amount, length};
use run::Run;
use stand::{Place, Route, Stand};

#[derive(clap::Args)]
pub struct Test {
    /// The length of each load, up to an hour
    #[arg(long, default_value = "5s", value_parser = length)]
    duration: Duration,
    /// What has not arrived this long after a load's end is lost [default: 10s, or 2s in a search; less if
    /// arrivals cease]
    #[arg(long, value_parser = length)]
    drain: Option<Duration>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    machine: Machine,
    #[command(flatten)]
    traffic: Traffic,
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
pub struct Single {
    /// Messages a second, such as 50k [default: flat out]
    #[arg(long, value_parser = amount)]
    rate: Option<NonZeroU64>,
    #[command(flatten)]
    test: Test,
}

#[derive(clap::Args)]
pub struct Search {
    /// Messages a second in the first trial, and at most [default: flat out]
    #[arg(long, value_parser = amount)]
    max_rate: Option<NonZeroU64>,
    /// Stop after so many trials, if one lost nothing, even though the rate is not known within 1%
    #[arg(long, default_value = "12")]
    trials: NonZeroUsize,
    #[command(flatten)]
    test: Test,
}

#[derive(clap::Args)]
pub struct Overload {
    /// What the gateway can deliver a second [default: --pace, or what the first forwarder delivers flat out]
    #[arg(long, value_parser = amount)]
    capacity: Option<NonZeroU64>,
    /// The loads to offer, as multiples of that
    #[arg(long, value_delimiter = ',', default_value = "0.5,1,2,5,10")]
    steps: Vec<f64>,
    #[command(flatten)]
    test: Test,
}

impl Test {
    fn each_route(
        &self,
        drain: Duration,
        mut measure: impl FnMut(&Stand, &(String, Route)) -> Result<Series>,
    ) -> Result<()> {
        let mut stand = Stand::new(&self.place, &self.traffic, &self.machine, self.duration)?;
        stand.drain = self.drain.unwrap_or(drain);
        stand.charts = self.output.prepare()?;
        stand.silence = self.drain.unwrap_or(stand.silence);
        let series = stand.routes.iter().map(|route| measure(&stand, route)).collect::<Result<Vec<_>>>()?;
        self.output.publish(&series, self.machine.json)
    }
}

const DRAIN: Duration = Duration::from_secs(10);

pub fn single(Single { rate, test }: &Single) -> Result<()> {
    let rate = rate.map(NonZeroU64::get);
    test.each_route(DRAIN, |stand, route| {
        rate.map_or(Ok(()), |rate| stand.check_rate(rate))?;
        Ok(Series::new(&route.0, vec![stand.run(route, rate)?]))
    })
}

pub fn search(Search { max_rate, trials, test }: &Search) -> Result<()> {
    test.each_route(stand::STRAGGLERS, |stand, route| {
        let attempt = |rate| announced(stand, route, rate);
        let (runs, best) = search::highest_rate(max_rate.map(NonZeroU64::get), trials.get(), attempt)?;
        let finding = best.map_or("Messages were lost at every rate.".into(), |best| {
            let rate = runs[best].offered_per_second;
            match best {
                0 => format!("Nothing was lost at {rate:.0} a second. The limit was --max-rate or the generator."),
                _ => format!("The highest rate without loss was {rate:.0} a second."),
            }
        });
        let highest = best.map(|best| runs[best].offered_per_second);
        let series = Series::new(&route.0, runs);
        Ok(Series { featured: best.unwrap_or(series.featured), finding: Some(finding), highest, ..series })
    })
}

pub fn overload(Overload { capacity, steps, test }: &Overload) -> Result<()> {
    ensure!(steps.iter().all(|step| (0.001..=1000.0).contains(step)), "--steps must be between 0.001 and 1000");
    let mut capacity = capacity.or(test.place.pace).map(|rate| rate.get() as f64);
    test.each_route(DRAIN, |stand, route| {
        if capacity.is_none() {
            capacity = Some(announced(stand, route, None)?.delivered_per_second);
        }
        sweep(stand, route, capacity.context("the capacity was just measured")?, steps)
    })
}

/// Offers each multiple of `capacity` in rising order, and ends with the first that the generator falls far short of.
pub fn sweep(stand: &Stand, route: &(String, Route), capacity: f64, steps: &[f64]) -> Result<Series> {
    let mut rates: Vec<u64> = steps.iter().map(|step| (capacity * step).ceil().max(1.0) as u64).collect();
    rates.sort_unstable();
    let mut runs = Vec::new();
    for rate in rates {
        stand.check_rate(rate)?;
        let run = announced(stand, route, Some(rate))?;
        let fell_short = run.offered_per_second < 0.9 * rate as f64;
        runs.push(run);
        if fell_short {
            break;
        }
    }
    Ok(Series::new(&route.0, runs))
}

fn announced(stand: &Stand, route: &(String, Route), rate: Option<u64>) -> Result<Run> {
    let run = stand.run(route, rate)?;
    let sent = run.sum(|class| class.sent);
    let lost = run.sum(|class| class.lost);
    eprintln!("{} at {:.0}/s lost {lost} of {sent}", route.0, run.offered_per_second);
    Ok(run)
}
