//! `time`: what floodway's features cost, through the `floodway` command on the testbed.

mod watching;

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_engine::rules::MAX_RULES;
use floodway_testbed::{GatewayProcess, Load, Sink, TO_BACKEND, Testbed, TrafficClass};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::cpus::Cpus;
use crate::figures::{Figure, print_figures, timed};
use crate::options::MachineOptions;
use crate::peers::ForwarderConfig;
use crate::peers::floodway::{Floodway, RuleSource};
use crate::traffic::{ONE_KEY, SWEEPING, URGENT, logs};

// In messages a second: the backend's pace, the messages whose latency is measured, and a flood.
const PACE: u64 = 100_000;
const PROBES: u64 = 2000;
const FLOOD: u64 = 300_000;
/// Commands are quick, so a run times each this often.
const REPEATS: usize = 5;
const SMALL_POOL: u32 = 2048;

#[derive(clap::Args)]
pub struct Options {
    /// What to measure
    #[arg(long, value_delimiter = ',', default_value = "commands,idle,backlog,neighbour,memory,watching")]
    only: Vec<Measurement>,
    /// How long a run watches latency, CPU use or a returning backlog
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Runs of each measurement
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// The backlog for `memory`, in pools of 2,048 frames
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pools: u32,
    #[command(flatten)]
    machine: MachineOptions,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Measurement {
    /// Rule edits and `stats` among 8,192 rules, from the command's start to its end
    Commands,
    /// The CPU use of a gateway without traffic
    Idle,
    /// Urgent latency, without and with a backlog returning from disk
    Backlog,
    /// A backend's latency, without and with a flood for a paused one
    Neighbour,
    /// Peak memory with a large backlog, and after a restart on it
    Memory,
    /// Flat-out throughput with ten scrapes a second and `top` open, over that without
    Watching,
}

/// One value of a figure.
#[derive(Clone)]
struct Sample {
    name: String,
    unit: &'static str,
    value: f64,
}

impl Sample {
    fn new(name: impl Into<String>, unit: &'static str, value: f64) -> Self {
        Self { name: name.into(), unit, value }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(60);
    ensure!(allowed.contains(&options.duration), "--duration must be between 100ms and 1m");
    let cpus = options.machine.cpus()?;
    let mut samples = Vec::new();
    for round in 1..=options.runs.get() {
        eprintln!("round {round} of {}", options.runs);
        for measurement in &options.only {
            let run = TimingRun { options, cpus, testbed: Testbed::new()? };
            let measured = match measurement {
                Measurement::Commands => run.commands(),
                Measurement::Idle => run.idle(),
                Measurement::Backlog => run.backlog(),
                Measurement::Neighbour => run.neighbour(),
                Measurement::Memory => run.memory(),
                Measurement::Watching => run.watching(),
            };
            samples.extend(measured.with_context(|| format!("cannot measure {measurement:?}"))?);
        }
    }
    let mut figures = Vec::new();
    while let Some(Sample { name, unit, .. }) = samples.first().cloned() {
        let values = samples.extract_if(.., |sample| sample.name == name).map(|sample| sample.value);
        figures.push(Figure::new(&name, unit, values));
    }
    print_figures(&figures, options.machine.json);
    Ok(())
}

struct TimingRun<'a> {
    options: &'a Options,
    cpus: Cpus,
    testbed: Testbed,
}

impl TimingRun<'_> {
    fn commands(&self) -> Result<Vec<Sample>> {
        let mut config = String::from("priority = [{ name = 'urgent' }, { name = 'bulk' }]\n");
        for rule in 0..MAX_RULES {
            let key = format!("{{ offset = 0, text = '{rule:08}' }}");
            writeln!(config, "[[rule]]\nname = 'r{rule}'\npriority = 'urgent'\nmatch = [{key}]")?;
        }
        let floodway = self.start(&config, toml::Table::new())?;
        let mut samples = Vec::new();
        for repeat in 0..REPEATS {
            let key = &format!("{{ offset = 0, text = 'edited-{repeat}' }}");
            let commands: [(&str, &[&str]); 5] = [
                ("rule remove", &["rule", "remove", "r4000"]),
                ("rule add", &["rule", "add", "r4000", "urgent", key, "--after", "r3999"]),
                ("rule set", &["rule", "set", "r4000", "bulk", key]),
                ("rule set --save", &["rule", "set", "r4000", "urgent", key, "--save"]),
                ("stats", &["stats"]),
            ];
            for (name, arguments) in commands {
                let (_, seconds) = timed(|| floodway.gateway.run(arguments))?;
                samples.push(Sample::new(format!("{name}, among {MAX_RULES} rules"), "ms", seconds * 1e3));
            }
        }
        Ok(samples)
    }

    fn idle(&self) -> Result<Vec<Sample>> {
        let floodway = self.start(SWEEPING, toml::Table::new())?;
        let clock = clock_getcpuclockid(Pid::from_raw(floodway.gateway.process.id().cast_signed()))?;
        // Past the last work of starting.
        std::thread::sleep(Duration::from_millis(200));
        let (used, seconds) = timed(|| {
            let before = clock.now()?;
            std::thread::sleep(self.options.duration);
            Ok(Duration::from(clock.now()? - before))
        })?;
        Ok(vec![Sample::new("CPU use when idle", "% of a core", 100.0 * used.as_secs_f64() / seconds)])
    }

    fn backlog(&self) -> Result<Vec<Sample>> {
        let floodway = self.start(SWEEPING, toml::Table::new())?;
        let gateway = &floodway.gateway;
        let mut samples = self.latency("urgent, no backlog", &[probe()])?;
        self.fill(gateway, (PACE as f64 * (self.options.duration.as_secs_f64() + 3.0)) as u64)?;
        gateway.run(&["resume"])?;
        samples.extend(self.latency("urgent, backlog returning", &[probe()])?);
        let bulk = gateway.account()?.receive("bulk");
        ensure!(bulk.delivered > 0 && bulk.swept > 0, "the backlog was not returning throughout: {bulk:?}");
        Ok(samples)
    }

    fn neighbour(&self) -> Result<Vec<Sample>> {
        let rate = format!("{PACE}/s");
        let backends = toml::toml! {
            backend = [
                { name = "measured", interface = TO_BACKEND, udp_ports = [514], rate = (rate.as_str()) },
                { name = "neighbour", interface = TO_BACKEND, udp_ports = [515], rate = (rate.as_str()) },
            ]
        };
        let floodway = self.start(ONE_KEY, backends)?;
        // Of the flood's own priority, so that only the backends' separation protects it.
        let probe = TrafficClass::new(URGENT, "status");
        let flood = TrafficClass { port: 515, weight: (FLOOD / PROBES) as u32, ..logs() };
        let mut samples = self.latency("backend, quiet neighbour", std::slice::from_ref(&probe))?;
        floodway.gateway.run(&["pause", "--backend", "neighbour"])?;
        samples.extend(self.latency("backend, paused and flooded neighbour", &[probe, flood])?);
        let flooded = floodway.gateway.account()?.receive_of(1, "bulk");
        ensure!(flooded.queued > 0 && flooded.delivered == 0, "the neighbour held no flood: {flooded:?}");
        Ok(samples)
    }

    fn memory(&self) -> Result<Vec<Sample>> {
        let mut floodway = self.start(SWEEPING, toml::toml! { pool = { frames = SMALL_POOL } })?;
        let swept = self.fill(&floodway.gateway, u64::from(self.options.pools * SMALL_POOL))?;
        let before = peak_memory(&floodway.gateway)?;
        floodway.restart(&self.testbed)?;
        std::thread::sleep(self.options.duration);
        floodway.gateway.account_when(|account| {
            let bulk = account.receive("bulk");
            bulk.offered >= swept && bulk.delivered > 0
        })?;
        Ok(vec![
            Sample::new(format!("backlog behind a pool of {SMALL_POOL} frames"), "messages", swept as f64),
            Sample::new("peak memory with that backlog", "MiB", before),
            Sample::new("peak memory after a restart on it", "MiB", peak_memory(&floodway.gateway)?),
        ])
    }

    fn start(&self, rules: &str, overrides: toml::Table) -> Result<Floodway> {
        let forwarder_config = ForwarderConfig::new(self.cpus.forwarder, RuleSource::Config(rules.into()));
        let forwarder_config =
            ForwarderConfig { pace: Some(PACE), disk: self.options.machine.disk.clone(), ..forwarder_config };
        Floodway::start_with(&self.testbed, &forwarder_config, overrides)
    }

    fn load(&self, classes: &[TrafficClass], rate: u64) -> Load {
        Load { rate: Some(rate), cpu: Some(self.cpus.load), ..Load::new(classes) }
    }

    /// Pauses the backend, and sends until `count` messages are on disk, making up for any that were lost.
    fn fill(&self, gateway: &GatewayProcess, count: u64) -> Result<u64> {
        gateway.run(&["pause"])?;
        let mut held = 0;
        while held < count {
            Load { count: (count - held).max(1000), ..self.load(&[logs()], FLOOD) }.run(&self.testbed.terminals)?;
            let bulk = gateway.account()?.receive("bulk");
            ensure!(bulk.swept + bulk.queued > held, "the spool takes no more:\n{}", gateway.process.log());
            held = bulk.swept + bulk.queued;
        }
        Ok(gateway.account_when(|account| account.receive("bulk").swept >= count)?.receive("bulk").swept)
    }

    /// Sends each class at its weight times the probes' rate, and reports on the probes.
    fn latency(&self, name: &str, classes: &[TrafficClass]) -> Result<Vec<Sample>> {
        let sink = Sink::start_on(&self.testbed.backend, Some(self.cpus.load))?;
        let rate = PROBES * classes.iter().map(|class| u64::from(class.weight)).sum::<u64>();
        let sent = Load { duration: self.options.duration, ..self.load(classes, rate) }.run(&self.testbed.terminals)?;
        std::thread::sleep(Duration::from_millis(250));
        let received = sink.finish()?;
        let probes = received.class(URGENT);
        ensure!(probes.received > 0, "nothing arrived");
        let at = |quantile| probes.latency_at(quantile).as_secs_f64() * 1e6;
        Ok(vec![
            Sample::new(format!("{name}: p50"), "µs", at(0.5)),
            Sample::new(format!("{name}: p99"), "µs", at(0.99)),
            Sample::new(format!("{name}: lost"), "messages", (sent.class(URGENT) - probes.received) as f64),
        ])
    }
}

fn probe() -> TrafficClass {
    TrafficClass::new(URGENT, "ALARM")
}

/// The most that has been resident, in MiB.
fn peak_memory(gateway: &GatewayProcess) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.process.id()))?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok(kib.context("the process has no peak memory")?.parse::<f64>()? / 1024.0)
}
