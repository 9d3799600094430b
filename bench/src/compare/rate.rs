//! What the comparisons share that give each contender one core, and count what comes out while a flood goes in.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use floodway_testbed::Endpoint;

use crate::cpus::Cpus;

const WARM_UP: Duration = Duration::from_millis(300);
/// In the search for the best rate, each load is so much more than the last one delivered.
const STEP: f64 = 1.15;
const LEAST_RATE: u64 = 1000;
const MAX_STEPS: usize = 10;

#[derive(clap::Args)]
pub struct RateOptions {
    /// The length of a run
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    /// Runs of each side
    #[arg(long, default_value = "5")]
    pub runs: NonZeroUsize,
    /// Cores for the load and for what is measured [default: the first and the last]
    #[arg(long, value_name = "LOAD,SERVER")]
    cpus: Option<Cpus>,
    /// Print JSON instead of a table
    #[arg(long)]
    pub json: bool,
}

impl RateOptions {
    pub fn cpus(&self) -> Result<Cpus> {
        self.cpus.map_or_else(Cpus::choose, Ok)
    }

    /// How long a load must last to cover a run.
    pub fn load_duration(&self) -> Duration {
        self.duration + 4 * WARM_UP
    }

    /// How fast a count grows in one run, under a load that has just begun.
    pub fn rate_of(&self, count: impl Fn() -> Result<u64>) -> Result<f64> {
        std::thread::sleep(WARM_UP);
        let before = count()?;
        let began = Instant::now();
        std::thread::sleep(self.duration);
        Ok((count()? - before) as f64 / began.elapsed().as_secs_f64())
    }
}

/// The most that a contender delivers, flat out or offered a little more than it then did. Refusing a flood costs it
/// time too. `measure` takes the rate to offer, and gives the rate that was delivered.
pub fn best_rate(mut measure: impl FnMut(Option<u64>) -> Result<f64>) -> Result<f64> {
    let mut best = measure(None)?;
    for _ in 0..MAX_STEPS {
        let rate = measure(Some(((best * STEP) as u64).max(LEAST_RATE)))?;
        let has_kept_up = rate > best * (1.0 + STEP) / 2.0;
        best = best.max(rate);
        if !has_kept_up {
            break;
        }
    }
    Ok(best)
}

pub fn frames_received(end: &Endpoint) -> Result<u64> {
    let table = end.namespace.enter(|| std::fs::read_to_string("/proc/thread-self/net/dev"))?;
    let row = table.lines().find_map(|row| row.trim_start().strip_prefix(end.interface)?.split_whitespace().nth(2));
    Ok(row.context("the interface has no counters")?.parse()?)
}

pub fn warn_if_generator_was_the_limit(rate: f64, offered: f64) {
    if rate > 0.9 * offered {
        eprintln!("warning: the generator was the limit, at {offered:.0} messages a second");
    }
}
