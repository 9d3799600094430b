//! `compare wire`: a load from one core through a forwarder on another, on a fresh testbed for every run.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{Load, Sink, Testbed};
use serde::Serialize;

use super::{in_turn, ratio};
use crate::disk::Disk;
use crate::peers::{Cpus, Peer, Setting};
use crate::report::{Spread, cell, table};
use crate::traffic::{self, HEADERS_SIZE, Traffic, URGENT};

/// The delivered rate leaves out this much of a run's start.
const WARM_UP: Duration = Duration::from_millis(200);
/// An urgent message that has not arrived this long after the load's end is lost.
const GRACE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// The forwarders to measure
    #[arg(long, value_delimiter = ',', default_value = "floodway,bare,testpmd,htb,nginx")]
    peers: Vec<Peer>,
    #[command(flatten)]
    traffic: Traffic,
    /// Messages a second to offer [default: ten times --pace, or flat out]
    #[arg(long)]
    rate: Option<NonZeroU64>,
    /// The pace of floodway and HTB in messages a second; the other peers have none [default: unlimited]
    #[arg(long)]
    pace: Option<NonZeroU64>,
    /// The length of a run
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Runs of each forwarder
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// Cores for the load and the forwarder [default: the first and the last]
    #[arg(long, value_name = "LOAD,FORWARDER")]
    cpus: Option<Cpus>,
    #[command(flatten)]
    disk: Disk,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

struct Run {
    offered: f64,
    delivered: f64,
    urgent_lost: u64,
    urgent_sent: u64,
    /// p50 and p99 in microseconds, if any urgent message arrived.
    urgent_latency: Option<[f64; 2]>,
    out_of_order: u64,
    link_dropped: u64,
    generator_was_the_limit: bool,
}

#[derive(Serialize)]
struct Row {
    name: Peer,
    offered_per_second: Option<Spread>,
    delivered_per_second: Option<Spread>,
    /// floodway's delivered rate over this peer's.
    ratio: Option<Spread>,
    urgent_loss: Option<Spread>,
    urgent_p50_us: Option<Spread>,
    urgent_p99_us: Option<Spread>,
    // Totals over all runs.
    urgent_lost: u64,
    out_of_order: u64,
    link_dropped: u64,
    runs_limited_by_generator: usize,
}

impl Row {
    fn new(name: Peer, runs: &[Run], floodway: Option<&Vec<Run>>) -> Self {
        let latency = |index: usize| Spread::of(runs.iter().filter_map(|run| Some(run.urgent_latency?[index])));
        Self {
            name,
            offered_per_second: Spread::of(runs.iter().map(|run| run.offered)),
            delivered_per_second: Spread::of(runs.iter().map(|run| run.delivered)),
            ratio: floodway.and_then(|ours| ratio(ours, runs, |run| run.delivered)),
            urgent_loss: Spread::of(runs.iter().map(|run| run.urgent_lost as f64 / run.urgent_sent as f64)),
            urgent_p50_us: latency(0),
            urgent_p99_us: latency(1),
            urgent_lost: runs.iter().map(|run| run.urgent_lost).sum(),
            out_of_order: runs.iter().map(|run| run.out_of_order).sum(),
            link_dropped: runs.iter().map(|run| run.link_dropped).sum(),
            runs_limited_by_generator: runs.iter().filter(|run| run.generator_was_the_limit).count(),
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(options.duration >= 2 * WARM_UP, "--duration must be at least {:?}", 2 * WARM_UP);
    let cpus = options.cpus.map_or_else(Cpus::choose, Ok)?;
    let pace = options.pace.map(NonZeroU64::get);
    let classes = options.traffic.classes()?;
    let setting = Setting {
        cpu: cpus.forwarder,
        pace,
        port: classes[0].port,
        rules: options.traffic.rules()?,
        key: traffic::key(&classes),
        frame_size: HEADERS_SIZE + classes[0].size,
        disk: options.disk.clone(),
    };
    let load = Load {
        rate: options.rate.map(NonZeroU64::get).or(pace.map(|pace| pace.saturating_mul(10))),
        duration: options.duration,
        count: u32::MAX.into(),
        cpu: Some(cpus.load),
        ..Load::new(classes)
    };
    let runs = in_turn(&options.peers, options.runs, |&peer| {
        measure(peer, &setting, &load).with_context(|| format!("cannot measure {peer}"))
    })?;

    let floodway = options.peers.iter().position(|&peer| peer == Peer::Floodway).map(|index| &runs[index]);
    let rows: Vec<Row> = options.peers.iter().zip(&runs).map(|(&peer, runs)| Row::new(peer, runs, floodway)).collect();
    if options.json {
        println!("{}", serde_json::json!({"runs": options.runs, "rate": load.rate, "pace": pace, "peers": rows}));
    } else {
        print(&rows, options.runs);
    }
    Ok(())
}

fn measure(peer: Peer, setting: &Setting, load: &Load) -> Result<Run> {
    let testbed = Testbed::new()?;
    let sink = Sink::start_on(&testbed.backend, load.cpu)?;
    let forwarder = peer.start(&testbed, setting)?;
    let sent = Load { to: peer.proxy(), ..load.clone() }.run(&testbed.terminals)?;
    std::thread::sleep(GRACE);
    let received = sink.finish()?;
    forwarder.stop()?;

    let (all, urgent) = (received.all(), received.class(URGENT));
    ensure!(all.received > 0, "nothing was forwarded");
    ensure!(all.damaged + all.duplicates == 0, "{} damaged and {} duplicate frames", all.damaged, all.duplicates);
    ensure!(sent.class(URGENT) > 0, "no urgent message was sent: raise --rate or --duration");
    Ok(Run {
        offered: sent.rate(),
        delivered: all.rate_between(WARM_UP, load.duration),
        urgent_lost: sent.class(URGENT) - urgent.received,
        urgent_sent: sent.class(URGENT),
        urgent_latency: (urgent.received > 0).then(|| [0.5, 0.99].map(|at| urgent.latency_at(at).as_secs_f64() * 1e6)),
        out_of_order: all.out_of_order,
        link_dropped: sent.link_dropped,
        generator_was_the_limit: sent.was_the_limit(all.received),
    })
}

fn print(rows: &[Row], runs: NonZeroUsize) {
    let header =
        ["", "offered k/s", "delivered k/s", "floodway's ratio", "urgent lost %", "urgent p50 µs", "urgent p99 µs"];
    let cells = rows.iter().map(|row| {
        [
            row.name.to_string(),
            cell(row.offered_per_second, 1e-3, 0),
            cell(row.delivered_per_second, 1e-3, 1),
            cell(row.ratio, 1.0, 2),
            cell(row.urgent_loss, 100.0, 1),
            cell(row.urgent_p50_us, 1.0, 0),
            cell(row.urgent_p99_us, 1.0, 0),
        ]
    });
    println!("Median (least to most) of {runs} runs\n\n{}\n", table(header, cells));
    for Row { name, urgent_lost, out_of_order, link_dropped, runs_limited_by_generator: limited, .. } in rows {
        println!("{name}: in all runs, {urgent_lost} urgent messages lost and {out_of_order} messages out of order");
        if *link_dropped > 0 {
            println!("{name}: the generator's own veth dropped {link_dropped} messages, which count as lost");
        }
        if *limited > 0 {
            println!("{name}: the generator was the limit in {limited} of {runs} runs");
        }
    }
}
