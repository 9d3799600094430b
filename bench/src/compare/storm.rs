//! `compare storm`: a real server under ten times the load that it can take, judged by its clients' own counts.

mod clients;
mod dns;
mod network;
mod radius;
mod report;
mod sip;
mod tally;
mod timeline;

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use floodway_testbed::{TO_BACKEND, Testbed};

use super::in_turn;
use crate::cpus::Cpus;
use crate::options::parse_duration;
use crate::peers::Forwarder;
use crate::peers::dnsdist::Dnsdist;
use crate::peers::floodway::Floodway;
use report::{Column, Figures};

/// A storm is so many times the server's capacity.
const OVERLOAD: f64 = 10.0;

#[derive(clap::Subcommand)]
pub enum Storm {
    /// unbound as a local backend, under a random-subdomain flood from 3 of 43 clients; also behind dnsdist
    Dns(dns::Options),
    /// Logins at FreeRADIUS behind a bridge, in an accounting storm
    Radius(StormOptions),
    /// Calls through Kamailio behind a bridge, in a registration storm
    Sip(StormOptions),
}

#[derive(clap::Args)]
pub struct StormOptions {
    /// A row for each of these values of floodway's `rate`, such as auto,2000/s,unlimited
    #[arg(long, default_value = "auto", value_delimiter = ',')]
    rates: Vec<String>,
    /// The length of the storm. Clients wait no longer than this for an answer
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    duration: Duration,
    /// Runs of each row
    #[arg(long, default_value = "3")]
    runs: NonZeroUsize,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn run(storm: &Storm) -> Result<()> {
    match storm {
        Storm::Dns(options) => dns::run(options),
        Storm::Radius(options) => radius::run(options),
        Storm::Sip(options) => sip::run(options),
    }
}

impl StormOptions {
    /// Measures no gateway, floodway at each rate and then `others`, and prints a row for each.
    fn compare<const N: usize>(
        &self,
        others: impl IntoIterator<Item = Contender>,
        columns: &[Column; N],
        measure: impl Fn(&Contender) -> Result<Figures<N>>,
    ) -> Result<()> {
        let floodways = self.rates.iter().cloned().map(|rate| Contender::Floodway { rate });
        let contenders = Vec::from_iter([Contender::NoGateway].into_iter().chain(floodways).chain(others));
        let results = in_turn(&contenders, self.runs, measure)?;
        let names = Vec::from_iter(contenders.iter().map(Contender::to_string));
        report::print(&names, columns, &results, self.json);
        Ok(())
    }
}

/// What stands between the clients and the server.
enum Contender {
    NoGateway,
    Floodway { rate: String },
    Dnsdist { client_limit: u32 },
}

/// Where the server runs.
#[derive(Clone, Copy)]
enum Placement {
    Local,
    Bridged,
}

impl Contender {
    /// Runs `storm` with this contender in the clients' way.
    fn guard<T>(
        &self,
        testbed: &Testbed,
        preset: &str,
        placement: Placement,
        storm: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let forwarder: Box<dyn Forwarder> = match *self {
            Self::NoGateway => return storm(),
            Self::Floodway { ref rate } => {
                let rate = rate.as_str();
                let keys = match placement {
                    Placement::Local => toml::toml! { local = true rate = rate },
                    Placement::Bridged => toml::toml! { interface = TO_BACKEND rate = rate },
                };
                Box::new(Floodway::with_preset(testbed, preset, keys)?)
            }
            Self::Dnsdist { client_limit } => {
                let cpu = Cpus::choose()?.forwarder;
                Box::new(Dnsdist::with_client_limit(testbed, cpu, dns::BEHIND_PROXY, client_limit)?)
            }
        };
        let outcome = storm()?;
        forwarder.stop().map(|()| outcome)
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoGateway => write!(formatter, "no gateway"),
            Self::Floodway { rate } => write!(formatter, "floodway, {rate}"),
            Self::Dnsdist { client_limit } => write!(formatter, "dnsdist, {client_limit}/s a client"),
        }
    }
}
