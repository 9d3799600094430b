//! `compare wire`: a load from one core through a forwarder on another, on a fresh testbed for every run.

use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::{in_turn, ratio};
use crate::figures::{Spread, cell, table};
use crate::load::runner::LoadRunner;
use crate::load::target::TargetOptions;
use crate::options::{MachineOptions, parse_duration, parse_rate};
use crate::peers::Peer;
use crate::results::LoadResult;
use crate::traffic::TrafficOptions;

/// An urgent message that has not arrived this long after the load's end is lost.
const GRACE: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Options {
    /// The forwarders to measure. Ratios are those of the first floodway among them
    #[arg(long, value_delimiter = ',', default_value = "floodway,bare,testpmd,htb,nginx")]
    peers: Vec<Peer>,
    /// Messages a second to offer [default: ten times --pace, or flat out]
    #[arg(long, value_parser = parse_rate)]
    rate: Option<NonZeroU64>,
    /// The pace of floodway and HTB in messages a second; the other peers have none [default: unlimited]
    #[arg(long, value_parser = parse_rate)]
    pace: Option<NonZeroU64>,
    /// The length of a run
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    duration: Duration,
    /// Runs of each forwarder
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    #[command(flatten)]
    machine: MachineOptions,
    #[command(flatten)]
    traffic: TrafficOptions,
}

#[derive(Serialize)]
struct PeerSummary {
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

impl PeerSummary {
    fn new(name: Peer, runs: &[LoadResult], floodway: Option<&Vec<LoadResult>>) -> Self {
        let urgent = || runs.iter().map(|run| &run.classes[0]);
        let latencies = || urgent().filter_map(|urgent| urgent.latency_us);
        Self {
            name,
            offered_per_second: Spread::of(runs.iter().map(|run| run.offered_per_second)),
            delivered_per_second: Spread::of(runs.iter().map(|run| run.delivered_per_second)),
            ratio: floodway.and_then(|ours| ratio(ours, runs, |run| run.delivered_per_second)),
            urgent_loss: Spread::of(urgent().map(|urgent| urgent.lost as f64 / urgent.sent as f64)),
            urgent_p50_us: Spread::of(latencies().map(|latency| latency.p50)),
            urgent_p99_us: Spread::of(latencies().map(|latency| latency.p99)),
            urgent_lost: urgent().map(|urgent| urgent.lost).sum(),
            out_of_order: runs.iter().map(|run| run.sum(|class| class.out_of_order)).sum(),
            link_dropped: runs.iter().map(|run| run.link_dropped).sum(),
            runs_limited_by_generator: runs.iter().filter(|run| run.generator_was_the_limit).count(),
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let target = TargetOptions { through: options.peers.clone(), pace: options.pace, ..TargetOptions::default() };
    let mut runner = LoadRunner::new(&target, &options.traffic, &options.machine, options.duration)?;
    runner.drain = GRACE;
    let rate = options.rate.map(NonZeroU64::get).or(options.pace.map(|pace| pace.get().saturating_mul(10)));
    let runs = in_turn(&runner.paths, options.runs, |path| {
        let run = runner.run(path, rate)?;
        let name = &path.name;
        let faulty = run.sum(|class| class.damaged + class.duplicates);
        ensure!(faulty == 0, "{name} delivered {faulty} frames damaged or twice");
        ensure!(run.classes[0].sent > 0, "no urgent message was sent: raise --rate or --duration");
        Ok(run)
    })?;

    let floodway = options.peers.iter().position(|peer| peer.is_floodway()).map(|index| &runs[index]);
    let rows: Vec<PeerSummary> =
        options.peers.iter().zip(&runs).map(|(&peer, runs)| PeerSummary::new(peer, runs, floodway)).collect();
    if options.machine.json {
        println!("{}", serde_json::json!({"runs": options.runs, "rate": rate, "pace": options.pace, "peers": rows}));
    } else {
        print(&rows, options.runs);
    }
    Ok(())
}

fn print(rows: &[PeerSummary], runs: NonZeroUsize) {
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
    for PeerSummary { name, urgent_lost, out_of_order, link_dropped, runs_limited_by_generator: limited, .. } in rows {
        println!("{name}: in all runs, {urgent_lost} urgent messages lost and {out_of_order} messages out of order");
        if *link_dropped > 0 {
            println!("{name}: the generator's own veth dropped {link_dropped} messages, which count as lost");
        }
        if *limited > 0 {
            println!("{name}: the generator was the limit in {limited} of {runs} runs");
        }
    }
}
