//! `compare sweep`: taking messages to disk for a backend that is away, through veth and in the spool alone.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{BACKEND, Load, SendReport, Sink, Testbed, wait_until};

use super::in_turn;
use crate::disk::DiskOptions;
use crate::figures::{Figure, print_figures};
use crate::load::search::{self, highest_rate};
use crate::options::{MachineOptions, parse_duration};
use crate::peers::ForwarderConfig;
use crate::peers::floodway::{Floodway, RuleSource};
use crate::peers::rsyslog::Rsyslog;
use crate::spool::{self, SpoolSpeed, Throughput};
use crate::traffic::{SWEEPING, logs};

/// The pace at which a backlog returns to be checked.
const RETURN_RATE: u64 = 500_000;

#[derive(clap::Args)]
pub struct Options {
    /// The length of a trial. Memory flatters short ones, above all for the slower side
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    duration: Duration,
    /// Trials in each search for the highest rate without loss; it goes on until one loses nothing
    #[arg(long, default_value = "5")]
    trials: NonZeroUsize,
    /// Messages a second in a search's first trial, and at most [default: flat out]
    #[arg(long, value_parser = clap::value_parser!(u64).range(1000..))]
    max_rate: Option<u64>,
    /// Searches for each side, and runs of the spool alone
    #[arg(long, default_value = "3")]
    runs: NonZeroUsize,
    /// What the spool alone writes and reads
    #[arg(long, default_value = "1024", value_parser = clap::value_parser!(u32).range(1..))]
    spool_mib: u32,
    /// Only time the opening of a spool of this size, from a cold cache
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    start_up_mib: Option<u32>,
    #[command(flatten)]
    machine: MachineOptions,
}

/// One load at one rate, on a fresh testbed.
struct SweepTrial {
    sent: SendReport,
    /// Messages on disk in the end.
    kept: u64,
    /// Those that were there when the load ended. The others were still in memory.
    in_time: f64,
}

impl SweepTrial {
    fn per_second(&self, messages: f64) -> f64 {
        messages / self.sent.elapsed.as_secs_f64()
    }
}

impl search::Trial for SweepTrial {
    fn offered(&self) -> f64 {
        self.sent.rate()
    }

    fn kept(&self) -> f64 {
        self.kept as f64 / self.sent.total() as f64
    }
}

pub fn run(options: &Options) -> Result<()> {
    let figures = match options.start_up_mib {
        Some(mib) => {
            let seconds = spool::start_up(&options.machine.disk, mib.into(), options.runs.get())?;
            vec![Figure::new(format!("opening a spool of {mib} MiB"), "ms", seconds.iter().map(|time| time * 1e3))]
        }
        None => compare(options)?,
    };
    print_figures(&figures, options.machine.json);
    Ok(())
}

fn compare(options: &Options) -> Result<Vec<Figure>> {
    let cpus = options.machine.cpus()?;
    let forwarder_config = ForwarderConfig {
        pace: Some(RETURN_RATE),
        disk: options.machine.disk.clone(),
        ..ForwarderConfig::new(cpus.forwarder, RuleSource::Config(SWEEPING.into()))
    };
    let load = |rate| Load { rate, duration: options.duration, cpu: Some(cpus.load), ..Load::new([logs()]) };
    let measure = |_: &()| {
        Ok(SweepRound {
            floodway: search("floodway", options, |rate| floodway(&forwarder_config, load(rate)))?,
            rsyslog: search("rsyslog", options, |rate| rsyslog(&options.machine.disk, load(rate)))?,
            spool: spool::speed(&options.machine.disk, options.spool_mib.into())?,
        })
    };
    Ok(figures(&in_turn(&[()], options.runs, measure)?[0]))
}

/// Each side's fastest trial without loss, and the spool's speed alone.
struct SweepRound {
    floodway: SweepTrial,
    rsyslog: SweepTrial,
    spool: SpoolSpeed,
}

fn figures(rounds: &[SweepRound]) -> Vec<Figure> {
    let mut figures = Vec::new();
    let mut add = |name: String, unit, figure: &dyn Fn(&SweepRound) -> f64| {
        figures.push(Figure::new(name, unit, rounds.iter().map(figure)));
    };
    let offered: fn(&SweepTrial) -> f64 = |trial| trial.sent.rate();
    let written: fn(&SweepTrial) -> f64 = |trial| trial.per_second(trial.in_time);
    let ours: fn(&SweepRound) -> &SweepTrial = |round| &round.floodway;
    let theirs: fn(&SweepRound) -> &SweepTrial = |round| &round.rsyslog;
    for (name, side) in [("floodway", ours), ("rsyslog", theirs)] {
        add(format!("{name}: highest rate without loss"), "k/s", &|round| offered(side(round)) / 1e3);
        add(format!("{name}: reaching the disk meanwhile"), "k/s", &|round| written(side(round)) / 1e3);
        add(format!("{name}: kept in that trial"), "messages", &|round| side(round).kept as f64);
    }
    for (name, rate) in [("without loss", offered), ("reaching the disk", written)] {
        add(format!("floodway over rsyslog: {name}"), "times", &|round| rate(ours(round)) / rate(theirs(round)));
    }
    add("spool alone: written and read back".into(), "messages", &|round| round.spool.messages as f64);
    let writing: fn(&SweepRound) -> &Throughput = |round| &round.spool.writing;
    let reading: fn(&SweepRound) -> &Throughput = |round| &round.spool.reading;
    for (name, speed) in [("writing", writing), ("reading", reading)] {
        add(format!("spool {name}"), "k/s", &|round| speed(round).messages_per_second / 1e3);
        add(format!("spool {name}, over rsyslog without loss"), "times", &|round| {
            speed(round).messages_per_second / offered(theirs(round))
        });
        add(format!("plain file {name}"), "MB/s", &|round| speed(round).disk_bytes_per_second / 1e6);
        add(format!("spool {name}, of the plain file's speed"), "%", &|round| {
            100.0 * speed(round).bytes_per_second / speed(round).disk_bytes_per_second
        });
    }
    figures
}

/// The fastest trial that lost nothing.
fn search(name: &str, options: &Options, trial: impl Fn(Option<u64>) -> Result<SweepTrial>) -> Result<SweepTrial> {
    let (mut trials, best) = highest_rate(options.max_rate, options.trials.get(), |rate| {
        let trial = trial(rate).with_context(|| format!("cannot measure {name}"))?;
        let offered = trial.sent.rate();
        let sent = trial.sent.total();
        let lost = sent.checked_sub(trial.kept).with_context(|| format!("{name} kept more than was sent"))?;
        eprintln!("  {name} at {offered:.0}/s lost {lost} of {sent}");
        Ok(trial)
    })?;
    if best == Some(0) {
        eprintln!("  {name}: the generator was the limit");
    }
    Ok(trials.swap_remove(best.with_context(|| format!("{name} lost messages at every rate"))?))
}

/// If nothing is lost, all must show as swept, and then arrive whole and in order.
fn floodway(forwarder_config: &ForwarderConfig, load: Load) -> Result<SweepTrial> {
    let testbed = Testbed::new()?;
    let cpu = load.cpu;
    let floodway = Floodway::start(&testbed, forwarder_config)?;
    let gateway = &floodway.gateway;
    gateway.run(&["pause"])?;
    let sent = load.run(&testbed.terminals)?;
    let in_time = gateway.account()?.receive("bulk").swept as f64;
    let arrived = sent.total().saturating_sub(sent.link_dropped);
    let account =
        gateway.account_when(|account| account.sum(|flow| flow.offered) + account.kernel_dropped() >= arrived)?;
    let flow = account.receive("bulk");
    let kept = flow.swept + flow.queued;
    if kept == sent.total() {
        gateway.account_when(|account| account.receive("bulk").swept == kept)?;
        let sink = Sink::start_on(&testbed.backend, cpu)?;
        gateway.run(&["resume"])?;
        // In steps, since a long trial's backlog takes longer than one wait may.
        while sink.total() < kept {
            let before = sink.total();
            wait_until("the rest of the backlog", || sink.total() > before || before == kept)?;
        }
        let faults = sink.finish()?.all().faults();
        ensure!(faults == 0, "{faults} messages came back damaged, twice or out of order");
    }
    Ok(SweepTrial { sent, kept, in_time })
}

/// Nothing stands between the terminals and rsyslog but the bridge.
fn rsyslog(disk: &DiskOptions, load: Load) -> Result<SweepTrial> {
    let testbed = Testbed::new()?;
    let mut rsyslog = Rsyslog::start(&testbed.backend, disk)?;
    let sent = Load { to: Some(BACKEND), ..load }.run(&testbed.terminals)?;
    let bytes_in_time = rsyslog.bytes_on_disk()?;
    let kept = rsyslog.finish()?;
    ensure!(kept > 0, "no message is in its queue's files");
    // Its records are all but equal in size.
    let in_time = kept as f64 * bytes_in_time as f64 / rsyslog.bytes_on_disk()? as f64;
    Ok(SweepTrial { sent, kept, in_time })
}
