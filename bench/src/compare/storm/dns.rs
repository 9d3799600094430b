//! `compare storm dns`: unbound with a slow upstream, under a random-subdomain flood from a few of its clients.

mod queries;
mod upstream;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use floodway_testbed::{GATEWAY, Testbed};

use super::clients::Clients;
use super::network::{self, client_address};
use super::report::{Column, Figures, STORM_RATE};
use super::timeline::Timeline;
use super::{Contender, OVERLOAD, Placement, StormOptions};
use crate::peers::unbound;
use queries::Queries;
use upstream::Upstream;

/// Where unbound listens when dnsdist has the host's address.
pub const BEHIND_PROXY: Ipv4Addr = Ipv4Addr::LOCALHOST;

const NORMAL_CLIENTS: Range<u16> = 0..40;
const FLOODERS: Range<u16> = 40..43;
/// Queries a second of all normal clients, for names in the cache and for others.
const CACHED_RATE: f64 = 280.0;
const UNCACHED_RATE: f64 = 120.0;
const NORMAL_PORTS: usize = 4;
const FLOOD_PORTS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(1);

const COLUMNS: [Column; 5] = [
    Column { key: "normal_answered_percent", title: "normal answered %", decimals: 1 },
    Column { key: "uncached_answered_percent", title: "of the uncached %", decimals: 1 },
    Column { key: "normal_p99_ms", title: "normal p99 ms", decimals: 1 },
    Column { key: "answers_per_second", title: "all answers/s", decimals: 0 },
    STORM_RATE,
];

#[derive(clap::Args)]
pub struct Options {
    /// The upstream's mean delay. unbound's capacity, and the flood with it, is in inverse proportion
    #[arg(long, default_value = "50ms", value_parser = parse_delay)]
    upstream_delay: Duration,
    /// A row for dnsdist with each of these limits, in queries a second from one client. A normal client sends 10
    #[arg(long, default_value = "50,500", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..))]
    dnsdist_limits: Vec<u32>,
    #[command(flatten)]
    storm: StormOptions,
}

fn parse_delay(text: &str) -> Result<Duration> {
    let delay = humantime::parse_duration(text)?;
    ensure!((10..=500).contains(&delay.as_millis()), "give 10ms to 500ms");
    Ok(delay)
}

pub fn run(options: &Options) -> Result<()> {
    let dnsdists = options.dnsdist_limits.iter().map(|&client_limit| Contender::Dnsdist { client_limit });
    options.storm.compare(dnsdists, &COLUMNS, |contender| {
        let testbed = network::local()?;
        let upstream = Upstream::start(&testbed.gateway, options.upstream_delay)?;
        let address = if let Contender::Dnsdist { .. } = contender { BEHIND_PROXY } else { GATEWAY.v4 };
        let mut unbound = unbound::start(&testbed.gateway, address, upstream.address)?;
        fill_cache(&testbed, address)?;
        let figures = contender.guard(&testbed, "dns", Placement::Local, || measure(&testbed, options))?;
        unbound.process.ensure_running()?;
        upstream.stop().map(|()| figures)
    })
}

/// From unbound's own host, so that no contender limits it or learns from it.
fn fill_cache(testbed: &Testbed, unbound: Ipv4Addr) -> Result<()> {
    let server = SocketAddrV4::new(unbound, 53);
    Clients::new(&testbed.gateway, [unbound], 1, server, Queries::Popular)?.ask(&queries::every_popular_name())
}

fn measure(testbed: &Testbed, options: &Options) -> Result<Figures<5>> {
    let clients = |numbers: Range<u16>, ports, queries| {
        let server = SocketAddrV4::new(GATEWAY.v4, 53);
        Clients::new(&testbed.terminals.namespace, numbers.map(client_address), ports, server, queries)
    };
    let cached = clients(NORMAL_CLIENTS, NORMAL_PORTS, Queries::Popular)?;
    let uncached = clients(NORMAL_CLIENTS, NORMAL_PORTS, Queries::Random)?;
    let flood = clients(FLOODERS, FLOOD_PORTS, Queries::Random)?;
    let capacity = f64::from(unbound::WAITING_QUERIES) / options.upstream_delay.as_secs_f64();

    let timeline = Timeline::starting_now(options.storm.duration, TIMEOUT);
    let cached = cached.start_normal(CACHED_RATE, timeline);
    let uncached = uncached.start_normal(UNCACHED_RATE, timeline);
    let flood = flood.start_storm(OVERLOAD * capacity, timeline, timeline.timeout);
    let cached = cached.wait()?;
    let uncached = uncached.wait()?;
    let flood = flood.stop()?;

    Ok(Figures::from_fn(|period| {
        let normal = cached[period].plus(&uncached[period]);
        [
            normal.percent_answered(),
            uncached[period].percent_answered(),
            normal.p99_ms(),
            normal.plus(&flood[period]).answers_per_second(),
            flood[period].sent_per_second(),
        ]
    }))
}
