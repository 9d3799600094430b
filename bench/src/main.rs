//! The `floodway-bench` command: its subcommands, and what runs each.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use floodway_bench::{accept, compare, demo, disk, engine, load, time};

/// Load tests for floodway, and comparisons with its peers
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Check that floodway works on a NIC, with two spare interfaces that are cabled to each other
    Accept(accept::Options),
    /// Flood a slow backend in private network namespaces, first without floodway and then with it
    Demo(demo::Options),
    /// Send one load, and report loss and latency by priority
    Load(load::LoadOptions),
    /// Find the highest rate without loss, in the style of RFC 2544
    Search(load::SearchOptions),
    /// Offer growing multiples of what the gateway can deliver
    Overload(load::OverloadOptions),
    /// Count the frames of the kernel's pktgen, and their loss and latency
    Sink(load::pktgen::Options),
    /// Measure the engine in memory, from parsing to completion
    Engine(engine::Options),
    /// Measure what rule edits, idling, backlogs and neighbours cost a running gateway
    Time(time::Options),
    /// Measure floodway and its peers in turn
    #[command(subcommand)]
    Compare(Comparison),
}

#[derive(Subcommand)]
enum Comparison {
    /// Classifying and queueing in memory on one core, against DPDK's rte_acl and rte_sched
    Engine(compare::engine::Options),
    /// Forwarding between veths in private network namespaces, against a bare AF_XDP loop, dpdk-testpmd, HTB and nginx
    Wire(compare::wire::Options),
    /// Fragments and jumbo frames through floodway, against full-sized single frames
    Long(compare::long::Options),
    /// Proxying DNS queries from random ports, against dnsdist
    Dns(compare::rate::RateOptions),
    /// Relaying syslog from UDP into TCP, against rsyslog
    Relay(compare::relay::Options),
    /// Answering requests with an echo handler, against a recvmmsg and sendmmsg server, alone and as a local backend
    Echo(compare::echo::Options),
    /// Publishing to JetStream, against a plain async-nats publisher with the same window
    Nats(compare::nats::Options),
    /// Taking messages to disk, against rsyslog's disk-assisted queue and the disk's own speed
    Sweep(compare::sweep::Options),
    /// Keeping a real server useful under ten times the load that it can take
    #[command(subcommand)]
    Storm(compare::storm::Storm),
    /// Every comparison, one after another, with the wire at 64 and 1518 bytes
    All(compare::all::Options),
}

fn main() -> ExitCode {
    let Err(error) = run(Command::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(command: Command) -> Result<()> {
    let scratch = scratch_directory()?;
    match command {
        // It has interfaces to put back, so it ends by itself.
        Command::Accept(_) => ctrlc::set_handler(accept::interrupt)?,
        _ => exit_on_interrupt(scratch.path().to_owned())?,
    }
    match command {
        Command::Accept(options) => accept::run(&options),
        Command::Demo(options) => demo::run(&options),
        Command::Load(options) => load::single(&options),
        Command::Search(options) => load::search(&options),
        Command::Overload(options) => load::overload(&options),
        Command::Sink(options) => load::pktgen::run(&options),
        Command::Engine(options) => engine::run(&options),
        Command::Time(options) => time::run(&options),
        Command::Compare(Comparison::All(options)) => compare::all::run(&options),
        Command::Compare(Comparison::Sweep(options)) => compare::sweep::run(&options),
        Command::Compare(Comparison::Engine(options)) => compare::engine::run(&options),
        Command::Compare(Comparison::Wire(options)) => compare::wire::run(&options),
        Command::Compare(Comparison::Long(options)) => compare::long::run(&options),
        Command::Compare(Comparison::Dns(options)) => compare::dns::run(&options),
        Command::Compare(Comparison::Relay(options)) => compare::relay::run(&options),
        Command::Compare(Comparison::Echo(options)) => compare::echo::run(&options),
        Command::Compare(Comparison::Nats(options)) => compare::nats::run(&options),
        Command::Compare(Comparison::Storm(storm)) => compare::storm::run(&storm),
    }
}

/// Gathers all temporary files where Ctrl-C can remove them.
fn scratch_directory() -> Result<tempfile::TempDir> {
    let directory = tempfile::TempDir::with_prefix("floodway-bench-")?;
    tempfile::env::override_temp_dir(directory.path()).expect("nothing else sets the temporary directory");
    Ok(directory)
}

/// Namespaces and children end with the process anyway.
fn exit_on_interrupt(scratch: PathBuf) -> Result<()> {
    ctrlc::set_handler(move || {
        let _ = std::fs::remove_dir_all(&scratch);
        disk::remove_folders();
        std::process::exit(130);
    })?;
    Ok(())
}
