//! Options that several commands have.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_engine::Rate;

use crate::cpus::Cpus;
use crate::disk::DiskOptions;

#[derive(Default, clap::Args)]
pub struct MachineOptions {
    /// Cores for the load and the forwarder [default: the first and the last]
    #[arg(long, value_name = "LOAD,FORWARDER")]
    cpus: Option<Cpus>,
    #[command(flatten)]
    pub disk: DiskOptions,
    /// Print JSON instead of tables
    #[arg(long)]
    pub json: bool,
}

impl MachineOptions {
    pub fn cpus(&self) -> Result<Cpus> {
        self.cpus.map_or_else(Cpus::choose, Ok)
    }
}

/// Messages a second, written as in a config, where `/s` may be left out.
pub fn parse_rate(text: &str) -> Result<NonZeroU64> {
    let rate = floodway::config::parse_rate(&format!("{}/s", text.trim_end_matches("/s")));
    let per_second = if let Ok(Rate::Messages(rate)) = rate { NonZeroU64::new(rate.round() as u64) } else { None };
    per_second.context("give messages a second, such as 20000 or 20k")
}

/// How long a load or a wait lasts. Each has an end, whatever is asked for.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let length = humantime::parse_duration(text)?;
    ensure!((Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&length), "give 100ms to 1h");
    Ok(length)
}
