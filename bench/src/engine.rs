//! `floodway-bench engine`: the code that a worker runs between its rings, from parsing to completion, in memory.
//!
//! Prebuilt frames go round through a queue that stands in for the RX and fill rings, so they are as cold as there.
#![allow(unsafe_code)]

use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use af_xdp::Descriptor;
use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use floodway::Config;
use floodway::memory::{self, Core};
use floodway_engine::{BATCH, Direction, FRAME_SIZE, HEADROOM, Layout, Memory};

/// The frames that go round, for each worker: as many as a deep RX ring has.
const FRAMES: usize = 16_384;
const FIRST_TERMINAL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);

#[derive(clap::Args, Clone)]
pub struct Options {
    /// Rules, each with its own 8-byte key
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..=8192))]
    pub rules: u32,
    /// Priorities that the rules are spread over
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u32).range(1..=64))]
    pub priorities: u32,
    /// Use the rules of `floodway init PRESET` and that protocol's messages instead
    #[arg(long, conflicts_with_all = ["rules", "priorities"], value_parser = ["syslog", "sip", "radius", "dns", "gtpv2c", "pfcp", "coap"])]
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
    #[arg(long, default_value = "1s", value_parser = humantime::parse_duration)]
    pub duration: Duration,
    #[arg(long)]
    pub json: bool,
}

/// A config, and payloads to draw from at random, each with the priority that it must get.
pub struct Work {
    pub config: Config,
    pub payloads: Vec<(Vec<u8>, usize)>,
}

impl Work {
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
        let floodway = std::env::current_exe()?.with_file_name("floodway");
        let config =
            Config::parse(&floodway_testbed::output_of(std::process::Command::new(floodway).args(["init", name]))?)?;
        let ranked = |(payload, priority)| Ok((payload, config.priority_named(priority)?));
        let payloads = crate::messages::mix(name).into_iter().map(ranked).collect::<Result<_>>()?;
        Ok(Self { config, payloads })
    }
}

pub fn run(options: &Options) -> Result<()> {
    let work = options
        .preset
        .as_deref()
        .map_or_else(|| Work::keys(options.rules, options.priorities as usize), Work::preset)?;
    let rate = measure(work, options)?;
    if options.json {
        println!("{}", serde_json::json!({ "messages_per_second": rate.round() as u64 }));
    } else {
        println!("{:.1} million messages a second, {:.1} ns each", rate / 1e6, 1e9 * f64::from(options.workers) / rate);
    }
    Ok(())
}

/// Messages a second, of all workers together.
pub fn measure(mut work: Work, options: &Options) -> Result<f64> {
    let workers = options.workers as usize;
    let cpus = core_affinity::get_core_ids().unwrap_or_default();
    ensure!(workers <= cpus.len(), "{workers} workers need as many CPUs, and this process may use {}", cpus.len());
    let backend = &mut work.config.settings.backends[0];
    backend.rate = floodway_engine::Rate::Unlimited;
    backend.frames *= options.workers;
    let layout = Layout { reserves: vec![FRAMES as u32; workers], hand_off: 0, owners: vec![(0..workers).collect()] };
    // SAFETY: each rig uses only frames that it took from its own worker.
    let (_, cores) = unsafe { memory::cores(&work.config.settings, &layout, &Arc::new(work.config.rules.compile())) }?;
    // Built one after the other, so that each worker's frames lie together, as they do in a gateway.
    let rigs = cores.into_iter().map(|core| Rig::new(core, &work, options.sources)).collect::<Result<Vec<_>>>()?;
    let strict = work.config.settings.priorities.iter().all(|priority| priority.min_share == 0.0);
    let start = &Barrier::new(workers);
    std::thread::scope(|scope| {
        let spawn = |(rig, &cpu): (Rig, _)| {
            scope.spawn(move || {
                core_affinity::set_for_current(cpu);
                rig.time(options, strict, start)
            })
        };
        let threads: Vec<_> = rigs.into_iter().zip(cpus.iter().rev()).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().expect("a worker does not panic")).sum()
    })
}

struct Rig {
    core: Core,
    ring: Vec<u32>,
    received: usize,
    refilled: usize,
    /// By frame: the length and the priority of its message.
    lengths: Vec<u16>,
    priorities: Vec<u8>,
    batch: Vec<floodway_engine::Message>,
}

impl Rig {
    fn new(mut core: Core, work: &Work, terminals: u32) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(2);
        let port = work.config.settings.backends[0].ports[0];
        let mut ring = Vec::new();
        let mut lengths = Vec::new();
        let mut priorities = Vec::new();
        for frame in std::iter::from_fn(|| core.frames.take()).take(FRAMES).collect::<Vec<_>>() {
            let (payload, priority) = &work.payloads[random.usize(..work.payloads.len())];
            let terminal = Ipv4Addr::from_bits(FIRST_TERMINAL.to_bits() + random.u32(..terminals));
            let headers = PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(terminal.octets(), [192, 0, 2, 200], 64);
            let mut bytes = Vec::new();
            headers.udp(40_000, port).write(&mut bytes, payload)?;
            let message = core.frames.memory.write(frame, &bytes);
            let index = message.frame.lend() as usize;
            lengths.resize(lengths.len().max(index + 1), 0);
            priorities.resize(lengths.len(), 0);
            lengths[index] = message.len;
            priorities[index] = *priority as u8;
            ring.push(index as u32);
        }
        Ok(Self { core, ring, received: 0, refilled: 0, lengths, priorities, batch: Vec::with_capacity(BATCH) })
    }

    #[inline(always)]
    fn receive(&mut self, now: u64) {
        let view = &self.core.frames.memory;
        let lengths = &self.lengths[..];
        self.batch.extend(self.ring[self.received % FRAMES..][..BATCH].iter().map(|&index| {
            let address = index as usize * FRAME_SIZE + HEADROOM;
            // SAFETY: the ring has each lent frame once.
            unsafe { view.received(Descriptor { address: address as u64, len: lengths[index as usize].into() }) }
        }));
        self.received += BATCH;
        self.core.receive(Direction::Receive, &mut self.batch, now);
    }

    /// The idle frames that refill the ring are the ones just freed, so each still holds its message.
    #[inline(always)]
    fn complete(&mut self) {
        assert_eq!(self.batch.len(), BATCH, "a whole batch waited, and nothing holds it back");
        self.core.complete_all(self.batch.drain(..).map(|message| message.frame), Ok(()));
        for slot in self.ring[self.refilled % FRAMES..][..BATCH].iter_mut().rev() {
            *slot = self.core.frames.take().expect("a batch was just freed").lend();
        }
        self.refilled += BATCH;
    }

    fn time(mut self, options: &Options, strict: bool, start: &Barrier) -> Result<f64> {
        let epoch = Instant::now();
        let now = || epoch.elapsed().as_nanos() as u64;
        let mut in_order = true;
        let mut expected = [0; floodway_engine::MAX_PRIORITIES];
        for _ in 0..4 * FRAMES / BATCH {
            self.receive(now());
            self.core.dequeue(0, Direction::Receive, BATCH, now(), &mut self.batch);
            let priorities = || self.batch.iter().map(|message| self.priorities[message.frame.index() as usize]);
            priorities().for_each(|priority| expected[usize::from(priority)] += 1);
            in_order &= priorities().is_sorted();
            self.complete();
        }
        let ranked = self.core.snapshots().remove(0).accounts.into_iter().map(|[receive, _]| receive.delivered);
        let ranked_rightly = ranked.zip(expected).all(|(ranked, expected)| ranked == expected);
        (0..options.backlog as usize / BATCH).for_each(|_| self.receive(now()));

        start.wait();
        let began = now();
        let mut messages = 0;
        let mut time = began;
        while time - began < options.duration.as_nanos() as u64 {
            // A worker, too, reads the clock once to receive and once to send.
            self.receive(time);
            self.core.dequeue(0, Direction::Receive, BATCH, now(), &mut self.batch);
            messages += self.batch.len() as u64;
            self.complete();
            time = now();
        }

        let snapshot = self.core.snapshots().remove(0);
        let accounts = || snapshot.accounts.iter().map(|[receive, _]| receive);
        let delivered: u64 = accounts().map(|account| account.delivered).sum();
        let timed: u64 = accounts().map(|account| account.waited.len()).sum();
        ensure!(ranked_rightly, "messages were given the wrong priorities");
        ensure!(in_order || !strict, "messages did not leave in the order of their priorities");
        ensure!(delivered == messages + 4 * FRAMES as u64 && timed == delivered, "the account is wrong");
        ensure!(accounts().all(|account| account.offered == account.delivered + account.queued), "messages were lost");
        Ok(messages as f64 * 1e9 / (time - began) as f64)
    }
}
