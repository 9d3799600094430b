//! `compare all`: every comparison in turn. Each has a process of its own, since some pin theirs to a core.

use std::num::NonZeroUsize;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use crate::disk::DiskOptions;

struct ComparisonCommand {
    /// The arguments after `compare`.
    name: &'static str,
    /// Those that `--quick` adds.
    quick: &'static str,
    /// Whether it takes `--spool-directory`.
    spools: bool,
}

const COMPARISONS: [ComparisonCommand; 13] = [
    ComparisonCommand { name: "engine", quick: "--rules=16", spools: false },
    ComparisonCommand { name: "wire --size=64", quick: "--duration=400ms --rate=2000", spools: true },
    ComparisonCommand { name: "wire --size=1518", quick: "--duration=400ms --rate=2000", spools: true },
    ComparisonCommand {
        name: "wire --peers=floodway-proxy,floodway-routed,dnat,nginx",
        quick: "--duration=400ms --rate=2000",
        spools: true,
    },
    ComparisonCommand { name: "dns", quick: "--duration=100ms", spools: false },
    ComparisonCommand { name: "relay", quick: "--duration=100ms", spools: false },
    ComparisonCommand { name: "long", quick: "--duration=100ms", spools: false },
    ComparisonCommand { name: "sweep", quick: "--duration=200ms --max-rate=5000 --spool-mib=4", spools: true },
    ComparisonCommand { name: "echo", quick: "--duration=100ms", spools: false },
    ComparisonCommand { name: "nats", quick: "--messages=1000", spools: false },
    ComparisonCommand { name: "storm dns", quick: "--duration=200ms", spools: false },
    ComparisonCommand { name: "storm radius", quick: "--duration=200ms", spools: false },
    ComparisonCommand { name: "storm sip", quick: "--duration=200ms", spools: false },
];

#[derive(clap::Args)]
pub struct Options {
    /// Runs of each side [default: each comparison's own]
    #[arg(long)]
    runs: Option<NonZeroUsize>,
    /// Use loads so light and short that they only show whether every peer works
    #[arg(long)]
    quick: bool,
    #[command(flatten)]
    disk: DiskOptions,
    /// Print one JSON object, with a key for each comparison, instead of tables
    #[arg(long)]
    json: bool,
}

/// One that fails does not cost the results of the others.
pub fn run(options: &Options) -> Result<()> {
    let mut results = Map::new();
    let mut failed = Vec::new();
    for ComparisonCommand { name, quick, spools } in COMPARISONS {
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("compare").args(name.split(' ')).args(options.runs.map(|runs| format!("--runs={runs}")));
        command.args(quick.split(' ').filter(|_| options.quick)).args(options.json.then_some("--json"));
        if let Some(directory) = options.disk.spool_directory.as_ref().filter(|_| spools) {
            command.arg("--spool-directory").arg(directory);
        }
        eprintln!("compare {name}");
        let output = command.stderr(Stdio::inherit()).output()?;
        if !output.status.success() {
            failed.push(name);
        } else if options.json {
            results.insert(name.into(), serde_json::from_slice(&output.stdout)?);
        } else {
            println!("## compare {name}\n\n{}", String::from_utf8_lossy(&output.stdout));
        }
    }
    if options.json {
        println!("{}", Value::Object(results));
    }
    ensure!(failed.is_empty(), "these comparisons failed: {}", failed.join(", "));
    Ok(())
}
