//! `compare engine`: classifying and queueing in memory, on one core.

use std::num::{NonZeroU32, NonZeroUsize};
use std::process::Command;

use anyhow::{Context, Result};
use floodway_testbed::{output_of, pin};
use serde::Serialize;

use super::in_turn;
use crate::cpus::Cpus;
use crate::figures::{Spread, cell, table};
use crate::peers::acl_sched::AclSched;

/// Each side's speed depends on what waits, so only like is set against like. A standing queue is shorter than the
/// least urgent priority's share of the frames that go round, or they would all sit in it and none would arrive.
const WORKLOADS: [Workload; 3] = [
    Workload { name: "no standing queue", priorities: 8, backlog: 0 },
    Workload { name: "a standing queue", priorities: 8, backlog: 1024 },
    Workload { name: "every message waits for a turn", priorities: 1, backlog: 4096 },
];

#[derive(clap::Args)]
pub struct Options {
    /// Rules, each with its own 8-byte key
    #[arg(long, default_value = "1024")]
    rules: NonZeroU32,
    /// Terminals that the frames come from
    #[arg(long, default_value = "64")]
    sources: NonZeroU32,
    /// Runs of each side
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// The core to use [default: the last]
    #[arg(long)]
    cpu: Option<usize>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

/// What both sides of a pair are given.
#[derive(Clone, Copy, Serialize)]
struct Workload {
    name: &'static str,
    priorities: u32,
    /// Messages that always wait.
    backlog: u32,
}

/// Messages a second, in one round.
struct RoundSpeeds {
    floodway: f64,
    dpdk: f64,
}

#[derive(Serialize)]
struct WorkloadSummary {
    #[serde(flatten)]
    workload: Workload,
    floodway_per_second: Option<Spread>,
    dpdk_per_second: Option<Spread>,
    /// floodway's speed over DPDK's.
    ratio: Option<Spread>,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { rules, sources, .. } = *options;
    let cpu = options.cpu.map_or_else(|| Cpus::choose().map(|cpus| cpus.forwarder), Ok)?;
    // Children inherit this.
    pin(cpu)?;
    let dpdk = AclSched::build()?;
    let speeds = in_turn(&WORKLOADS, options.runs, |&Workload { priorities, backlog, .. }| {
        let ours = output_of(Command::new(std::env::current_exe()?).args([
            "engine",
            &format!("--rules={rules}"),
            &format!("--sources={sources}"),
            &format!("--priorities={priorities}"),
            &format!("--backlog={backlog}"),
            "--json",
        ]))?;
        let theirs = dpdk.run(cpu, rules.get(), sources.get(), priorities, backlog)?;
        Ok(RoundSpeeds { floodway: speed(&ours)?, dpdk: speed(&theirs)? })
    })?;

    let pairs = WORKLOADS.into_iter().zip(&speeds).map(|(workload, rounds)| WorkloadSummary {
        workload,
        floodway_per_second: Spread::of(rounds.iter().map(|round| round.floodway)),
        dpdk_per_second: Spread::of(rounds.iter().map(|round| round.dpdk)),
        ratio: Spread::of(rounds.iter().map(|round| round.floodway / round.dpdk)),
    });
    if options.json {
        println!("{}", serde_json::json!({"rules": rules, "sources": sources, "pairs": pairs.collect::<Vec<_>>()}));
    } else {
        println!("{rules} rules, {sources} terminals; median (least to most) of {} runs\n", options.runs);
        let header = ["", "priorities", "queued", "floodway M/s", "rte_acl + rte_sched M/s", "floodway's ratio"];
        println!("{}", table(header, pairs.map(cells)));
    }
    Ok(())
}

fn speed(json: &str) -> Result<f64> {
    let result: serde_json::Value = serde_json::from_str(json)?;
    result["messages_per_second"].as_f64().with_context(|| format!("no speed in {json}"))
}

fn cells(summary: WorkloadSummary) -> [String; 6] {
    [
        summary.workload.name.into(),
        summary.workload.priorities.to_string(),
        summary.workload.backlog.to_string(),
        cell(summary.floodway_per_second, 1e-6, 1),
        cell(summary.dpdk_per_second, 1e-6, 1),
        cell(summary.ratio, 1.0, 2),
    ]
}
