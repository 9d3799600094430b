//! `floodway-bench engine`: the gateway's worker loop in memory, from parsing to completion.

mod contents;
mod loopback;
mod rig;

use std::fmt::Write;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use anyhow::{Result, ensure};
use floodway::config::PRESETS;
use floodway::{Config, memory};
use floodway_engine::{Layout, Rate, RateRange};

use contents::FrameContents;
use rig::Rig;

/// The frames that go round, for each worker: as many as a deep RX ring has.
const FRAMES: usize = 16_384;
/// With `--rings`, the RX ring for replies. None come.
const REPLY_RING: u32 = 64;

#[derive(clap::Args, Clone)]
pub struct Options {
    /// Rules, each with its own 8-byte key
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..=8192))]
    pub rules: u32,
    /// Priorities that the rules are spread over
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=64))]
    pub priorities: u32,
    /// Use a preset's rules and its protocol's messages instead
    #[arg(long, conflicts_with_all = ["rules", "priorities"], value_parser = PRESETS.each_ref().map(|preset| preset.name))]
    pub preset: Option<String>,
    /// Terminals that the messages come from
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=131_072))]
    pub sources: u32,
    /// Workers, each on a core of its own, sharing one pool and an unlimited backend
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=64))]
    pub workers: u32,
    /// Messages that always wait in each engine. With one priority, every message then waits for its source's turn
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=8192))]
    pub backlog: u32,
    /// Add what an AF_XDP socket costs the worker: its four rings, their refilling, and the check of checksums
    #[arg(long)]
    pub rings: bool,
    /// Answer every request about a millisecond later, which takes `--preset dns`
    #[arg(long, requires = "preset", conflicts_with = "rings")]
    pub replies: bool,
    /// Give the backend `rate = "auto"` instead of no limit
    #[arg(long, requires = "replies", conflicts_with = "workers")]
    pub auto: bool,
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    #[arg(long)]
    pub json: bool,
}

/// A config, and payloads to draw from at random, each with the priority that it must get.
pub struct RulesAndPayloads {
    pub config: Config,
    pub payloads: Vec<(Vec<u8>, usize)>,
}

impl RulesAndPayloads {
    /// Random 8-byte keys, in 60-byte frames.
    pub fn keys(rules: u32, priorities: usize) -> Result<Self> {
        let mut text = String::from(
            "[terminals]\ninterface = 'in'\nfrom = ['any']\n\
             [[backend]]\nname = 'sink'\nudp_ports = [514]\ninterface = 'out'\nrate = 'unlimited'\n",
        );
        (0..priorities).try_for_each(|priority| writeln!(text, "[[priority]]\nname = 'p{priority}'"))?;
        let mut random = fastrand::Rng::with_seed(1);
        let mut payloads = Vec::new();
        for rule in 0..rules as usize {
            let key = random.u64(..);
            let priority = rule % priorities;
            writeln!(text, "[[rule]]\nname = 'r{rule}'\npriority = 'p{priority}'")?;
            writeln!(text, "match = [{{ offset = 0, hex = '{key:016x}' }}]")?;
            payloads.push(([&key.to_be_bytes()[..], &[0; 10]].concat(), priority));
        }
        Ok(Self { config: Config::parse(&text)?, payloads })
    }

    /// A preset's rules, and its protocol's messages at their real sizes.
    pub fn preset(name: &str) -> Result<Self> {
        let config = Config::builder()
            .interface("in", ["any"])
            .backend("sink")
            .set("backend.preset", name)
            .set("backend.local", true)
            .build()?;
        let ranked = |(payload, priority)| Ok((payload, config.priority_named(0, priority)?));
        let payloads = crate::messages::mix(name).into_iter().map(ranked).collect::<Result<_>>()?;
        Ok(Self { config, payloads })
    }
}

pub fn run(options: &Options) -> Result<()> {
    let work = options
        .preset
        .as_deref()
        .map_or_else(|| RulesAndPayloads::keys(options.rules, options.priorities as usize), RulesAndPayloads::preset)?;
    let rate = measure(work, options)?;
    if options.json {
        println!("{}", serde_json::json!({ "messages_per_second": rate.round() as u64 }));
    } else {
        println!("{:.1} million messages a second, {:.1} ns each", rate / 1e6, 1e9 * f64::from(options.workers) / rate);
    }
    Ok(())
}

/// Messages a second, of all workers together.
pub fn measure(mut work: RulesAndPayloads, options: &Options) -> Result<f64> {
    let workers = options.workers as usize;
    let cpus = core_affinity::get_core_ids().unwrap_or_default();
    ensure!(workers <= cpus.len(), "{workers} workers need as many CPUs, and this process may use {}", cpus.len());
    ensure!(!options.replies || options.preset.as_deref() == Some("dns"), "--replies takes --preset dns");
    let backend = &mut work.config.settings.backends[0];
    backend.rate = if options.auto { Rate::Auto(RateRange::default()) } else { Rate::Unlimited };
    backend.frames *= options.workers;
    let reserves = vec![FRAMES as u32 + REPLY_RING; workers];
    let layout = Layout { reserves, hand_off: 0, owners: vec![(0..workers).collect()] };
    let tables = Arc::new(work.config.rules.compile());
    // SAFETY: there is no other pool.
    #[allow(unsafe_code)]
    let (_, pipelines) = unsafe { memory::pipelines(&work.config.settings, &layout, &tables) }?;
    let contents = FrameContents::new(&work, options.sources, layout.frames(&work.config.settings));
    // Built one after the other, so that each worker's frames lie together, as they do in a gateway.
    let rig = |pipeline| Rig::new(pipeline, &contents, options);
    let rigs = pipelines.into_iter().map(rig).collect::<Result<Vec<_>>>()?;
    let strict = work.config.settings.backends[0].priorities.iter().all(|priority| priority.min_share == 0.0);
    let start = &Barrier::new(workers);
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for (rig, &cpu) in rigs.into_iter().zip(cpus.iter().rev()) {
            threads.push(scope.spawn(move || {
                core_affinity::set_for_current(cpu);
                rig.time(options, strict, start)
            }));
        }
        threads.into_iter().map(|thread| thread.join().expect("a worker does not panic")).sum()
    })
}
