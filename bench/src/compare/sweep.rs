//! `compare sweep`: taking messages to disk for a backend that is away, through veth and in the spool alone.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{BACKEND, Load, Sent, Sink, Testbed, wait_until};

use super::in_turn;
use crate::disk::Disk;
use crate::figures::{Figure, print_figures};
use crate::load::search::{self, highest_rate};
use crate::peers::Setting;
use crate::peers::floodway::{Floodway, Rules};
use crate::peers::rsyslog::Rsyslog;
use crate::spool;
use crate::traffic::{SWEEPING, logs};
use crate::{Machine, length};

/// The pace at which a backlog returns to be checked.
const RETURN_RATE: u64 = 500_000;

#[derive(clap::Args)]
pub struct Options {
    /// The length of a trial. Memory flatters short ones, above all for the slower side
    #[arg(long, default_value = "1s", value_parser = length)]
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
    machine: Machine,
}

/// One load at one rate, on a fresh testbed.
struct Trial {
    sent: Sent,
    /// Messages on disk in the end.
    kept: u64,
    /// Those that were there when the load ended. The others were still in memory.
    in_time: f64,
}

impl Trial {
    fn per_second(&self, messages: f64) -> f64 {
        messages / self.sent.elapsed.as_secs_f64()
    }
}

impl search::Trial for Trial {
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
    let setting = Setting {
        pace: Some(RETURN_RATE),
        disk: options.machine.disk.clone(),
        ..Setting::new(cpus.forwarder, Rules::Config(SWEEPING.into()))
    };
    let load = |rate| Load { rate, duration: options.duration, cpu: Some(cpus.load), ..Load::new([logs()]) };
    let rounds = in_turn(&[()], options.runs, |()| {
        let ours = search("floodway", options, |rate| floodway(&setting, load(rate)))?;
        let theirs = search("rsyslog", options, |rate| rsyslog(&options.machine.disk, load(rate)))?;
        Ok(([ours, theirs], spool::speed(&options.machine.disk, options.spool_mib.into())?))
    })?
    .remove(0);

    let mut figures = Vec::new();
    let mut add = |name: String, unit, figure: &dyn Fn(&[Trial; 2], &spool::Speed) -> f64| {
        figures.push(Figure::new(name, unit, rounds.iter().map(|(trials, speed)| figure(trials, speed))));
    };
    let offered: fn(&Trial) -> f64 = |trial| trial.sent.rate();
    let written: fn(&Trial) -> f64 = |trial| trial.per_second(trial.in_time);
    for (side, name) in ["floodway", "rsyslog"].into_iter().enumerate() {
        add(format!("{name}: highest rate without loss"), "k/s", &|trials, _| offered(&trials[side]) / 1e3);
        add(format!("{name}: reaching the disk meanwhile"), "k/s", &|trials, _| written(&trials[side]) / 1e3);
        add(format!("{name}: kept in that trial"), "messages", &|trials, _| trials[side].kept as f64);
    }
    for (name, rate) in [("without loss", offered), ("reaching the disk", written)] {
        add(format!("floodway over rsyslog: {name}"), "times", &|[ours, theirs], _| rate(ours) / rate(theirs));
    }
    add("spool alone: written and read back".into(), "messages", &|_, speed| speed.messages as f64);
    for (way, name) in ["writing", "reading"].into_iter().enumerate() {
        add(format!("spool {name}"), "k/s", &|_, speed| speed.messages_per_second[way] / 1e3);
        add(format!("spool {name}, over rsyslog without loss"), "times", &|[_, theirs], speed| {
            speed.messages_per_second[way] / offered(theirs)
        });
        add(format!("plain file {name}"), "MB/s", &|_, speed| speed.disk_bytes_per_second[way] / 1e6);
        add(format!("spool {name}, of the plain file's speed"), "%", &|_, speed| {
            100.0 * speed.bytes_per_second[way] / speed.disk_bytes_per_second[way]
        });
    }
    Ok(figures)
}

/// The fastest trial that lost nothing.
fn search(name: &str, options: &Options, trial: impl Fn(Option<u64>) -> Result<Trial>) -> Result<Trial> {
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
fn floodway(setting: &Setting, load: Load) -> Result<Trial> {
    let testbed = Testbed::new()?;
    let cpu = load.cpu;
    let floodway = Floodway::start(&testbed, setting)?;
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
    Ok(Trial { sent, kept, in_time })
}

/// Nothing stands between the terminals and rsyslog but the bridge.
fn rsyslog(disk: &Disk, load: Load) -> Result<Trial> {
    let testbed = Testbed::new()?;
    let mut rsyslog = Rsyslog::start(&testbed.backend, disk)?;
    let sent = Load { to: Some(BACKEND), ..load }.run(&testbed.terminals)?;
    let bytes_in_time = rsyslog.bytes_on_disk()?;
    let kept = rsyslog.finish()?;
    ensure!(kept > 0, "no message is in its queue's files");
    // Its records are all but equal in size.
    let in_time = kept as f64 * bytes_in_time as f64 / rsyslog.bytes_on_disk()? as f64;
    Ok(Trial { sent, kept, in_time })
}
