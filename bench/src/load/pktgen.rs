//! `sink`: loss and latency of the kernel's pktgen, from its own header.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use floodway_testbed::{Endpoint, Sink};

use super::monitor::LoadMonitor;
use crate::options::parse_duration;
use crate::report::{LoadSeries, ReportOptions};
use crate::results::{ClassResult, LoadResult};

#[derive(clap::Args)]
pub struct Options {
    /// The interface on which pktgen's frames arrive
    #[arg(long, short)]
    interface: String,
    /// Stop after this long at the latest
    #[arg(long, default_value = "10m", value_parser = parse_duration)]
    duration: Duration,
    /// Stop when frames have come, and then none for this long
    #[arg(long, default_value = "2s", value_parser = parse_duration)]
    silence: Duration,
    /// The gateway's control socket, to chart its idle frames
    #[arg(long, value_name = "PATH")]
    socket: Option<std::path::PathBuf>,
    #[command(flatten)]
    output: ReportOptions,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { interface, duration, silence, .. } = options;
    options.output.prepare()?;
    let sink = Sink::for_pktgen(&Endpoint::existing(interface)?, None)?;
    let began = Instant::now();
    eprintln!("waiting for pktgen's frames on {interface}");
    let mut monitor = LoadMonitor::new(interface.clone(), *duration, &sink, options.socket.as_deref())?;
    monitor.until(|arrived, silent| (arrived > 0 && silent >= *silence) || began.elapsed() >= *duration)?;
    let observations = monitor.finish()?;
    let received = sink.finish()?;
    ensure!(!received.names.is_empty(), "no frame of pktgen's came; check the cables, and its -d and -m");

    // With -b or -c, pktgen sends one frame several times and skips as many numbers.
    let outcome = |(id, name): (u8, &String)| {
        let arrivals = received.class(id);
        let delivered = arrivals.received + arrivals.duplicates;
        ClassResult { duplicates: 0, ..ClassResult::new(name, arrivals.numbered.max(delivered), delivered, arrivals) }
    };
    let classes: Vec<ClassResult> = (0..).zip(&received.names).map(outcome).collect();
    let seconds = received.all().per_millisecond().len().max(1) as f64 / 1e3;
    let per_second = |count: fn(&ClassResult) -> u64| classes.iter().map(count).sum::<u64>() as f64 / seconds;
    let run = LoadResult {
        target_per_second: None,
        offered_per_second: per_second(|class| class.sent),
        delivered_per_second: per_second(|class| class.delivered),
        generator_was_the_limit: false,
        link_dropped: 0,
        sink_dropped: 0,
        classes,
        observations,
    };
    let finding = "\"sent\" goes by the highest number that arrived; pktgen's own count also shows a loss at the end.";
    let series = LoadSeries { finding: Some(finding.into()), ..LoadSeries::new(interface, vec![run]) };
    options.output.publish(&[series], options.json)
}
