//! `compare engine`: classifying and queueing in memory, on one core.

use std::num::{NonZeroU32, NonZeroUsize};
use std::process::Command;

use anyhow::{Context, Result};
use floodway_testbed::{output_of, pin};
use serde::Serialize;

use super::{in_turn, ratio};
use crate::figures::{Spread, cell, table};
use crate::peers::{Cpus, acl_sched::AclSched};

/// Standing queues are other work than floodway is given here, but DPDK is faster with them, so both are shown.
const DPDK_BACKLOG: u32 = 4096;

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

enum Side {
    Floodway,
    Dpdk { backlog: u32 },
}

#[derive(Serialize)]
struct Row {
    name: String,
    messages_per_second: Option<Spread>,
    /// floodway's speed over this side's.
    ratio: Option<Spread>,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { rules, sources, .. } = *options;
    let cpu = options.cpu.map_or_else(|| Cpus::choose().map(|cpus| cpus.forwarder), Ok)?;
    // Children inherit this.
    pin(cpu)?;
    let dpdk = AclSched::build()?;
    let sides = [Side::Floodway, Side::Dpdk { backlog: 0 }, Side::Dpdk { backlog: DPDK_BACKLOG }];
    let speeds = in_turn(&sides, options.runs, |side| {
        let json = match *side {
            Side::Floodway => output_of(Command::new(std::env::current_exe()?).args([
                "engine",
                &format!("--rules={rules}"),
                &format!("--sources={sources}"),
                "--json",
            ])),
            Side::Dpdk { backlog } => dpdk.run(cpu, rules.get(), sources.get(), backlog),
        }?;
        let result: serde_json::Value = serde_json::from_str(&json)?;
        result["messages_per_second"].as_f64().with_context(|| format!("no speed in {json}"))
    })?;

    let rows = sides.iter().zip(&speeds).map(|(side, theirs)| Row {
        name: match side {
            Side::Floodway => "floodway".into(),
            Side::Dpdk { backlog: 0 } => "rte_acl + rte_sched".into(),
            Side::Dpdk { backlog } => format!("rte_acl + rte_sched, {backlog} always queued"),
        },
        messages_per_second: Spread::of(theirs.iter().copied()),
        ratio: ratio(&speeds[0], theirs, |&speed| speed),
    });
    if options.json {
        println!("{}", serde_json::json!({"rules": rules, "sources": sources, "sides": rows.collect::<Vec<_>>()}));
    } else {
        println!("{rules} rules, {sources} terminals; median (least to most) of {} runs\n", options.runs);
        let rows = rows.map(|row| [row.name, cell(row.messages_per_second, 1e-6, 1), cell(row.ratio, 1.0, 2)]);
        println!("{}", table(["", "million messages/s", "floodway's ratio"], rows));
    }
    Ok(())
}
