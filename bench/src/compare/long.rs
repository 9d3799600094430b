//! `compare long`: long messages through floodway flat out, beside full-sized single frames.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodway_testbed::{BACKEND, Fragmenter, LinkOptions, RawSocket, TERMINAL, Task, Testbed};
use serde_json::json;

use super::{in_turn, ratio};
use crate::figures::{Spread, cell, table};
use crate::options::{MachineOptions, parse_duration};
use crate::peers::floodway::{Floodway, RuleSource};
use crate::peers::{Forwarder, ForwarderConfig};

/// The generator goes round so many frames, and sends so many at a time.
const FRAMES: usize = 768;
const BURST: usize = 48;

#[derive(clap::Args)]
pub struct Options {
    /// Rank by a search through the whole payload, instead of a key at its start
    #[arg(long)]
    search: bool,
    /// The length of a run
    #[arg(long, default_value = "1s", value_parser = parse_duration)]
    duration: Duration,
    /// Runs of each kind
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    #[command(flatten)]
    machine: MachineOptions,
}

struct MessageKind {
    name: &'static str,
    payload: usize,
    v6: bool,
    mtu: u32,
}

const KINDS: [MessageKind; 5] = [
    MessageKind { name: "1,472 bytes in one frame", payload: 1472, v6: false, mtu: 1500 },
    MessageKind { name: "4 KiB in IPv4 fragments", payload: 4096, v6: false, mtu: 1500 },
    MessageKind { name: "4 KiB in IPv6 fragments", payload: 4096, v6: true, mtu: 1500 },
    MessageKind { name: "64,000 bytes in IPv4 fragments", payload: 64_000, v6: false, mtu: 1500 },
    MessageKind { name: "4 KiB in a jumbo frame", payload: 4096, v6: false, mtu: 9000 },
];

/// Each is a second.
struct Rates {
    /// By the count of the backend's interface.
    frames: f64,
    bytes: f64,
    /// Frames for each second that the worker was busy, which does not depend on the generator keeping up.
    frames_when_busy: f64,
}

impl MessageKind {
    fn frames(&self) -> Vec<Vec<u8>> {
        let whole = TERMINAL.udp_frame(&BACKEND.sink(), self.v6, [9, 514], &vec![b'x'; self.payload]);
        let room = self.mtu as usize - if self.v6 { 48 } else { 20 };
        let mut frames = Vec::new();
        while frames.len() < FRAMES {
            if whole.len() <= 14 + self.mtu as usize {
                frames.push(whole.clone());
            } else {
                frames.extend(Fragmenter::new(&whole, frames.len() as u32).every(room / 8 * 8));
            }
        }
        frames
    }

    fn measure(&self, options: &Options) -> Result<Rates> {
        let cpus = options.machine.cpus()?;
        let link = LinkOptions { mtu: self.mtu, queues: 1 };
        let testbed = Testbed::with_links(link, link)?;
        let condition = if options.search { "contains = 'ALARM'" } else { "offset = 0, text = 'ALARM'" };
        let rules = format!(
            "priority = [{{ name = 'urgent' }}, {{ name = 'bulk' }}]\n\
             rule = [{{ name = 'alarm', priority = 'urgent', match = [{{ {condition} }}] }}]"
        );
        let floodway = Floodway::start(&testbed, &ForwarderConfig::new(cpus.forwarder, RuleSource::Config(rules)))?;
        let sender = RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)?;
        let frames = self.frames();
        let duration = options.duration;
        let started = Instant::now();
        let load = Task::spawn(Some(cpus.load), move |_| {
            // Whole rounds, as the gateway would wait for the rest of a datagram.
            while started.elapsed() < duration {
                frames.chunks(BURST).try_for_each(|burst| sender.send_many(burst))?;
            }
            Ok(())
        });
        load.wait()?;
        let account = floodway.gateway.account_when(|account| account.is_at_rest())?;
        let seconds = started.elapsed().as_secs_f64();

        let received = testbed.backend.describe()?["stats64"]["rx"].take();
        let count = |value: &serde_json::Value| value.as_f64().context("a count is missing");
        let frames = count(&received["packets"])?;
        let busy = count(&account.0["workers"][0]["busy_seconds"])?;
        ensure!(account.0["passed"] == json!({}), "{}: some passed unranked: {}", self.name, account.0["passed"]);
        Box::new(floodway).stop()?;
        Ok(Rates {
            frames: frames / seconds,
            bytes: count(&received["bytes"])? / seconds,
            frames_when_busy: frames / busy,
        })
    }
}

pub fn run(options: &Options) -> Result<()> {
    let runs = in_turn(&KINDS, options.runs, |kind| kind.measure(options))?;
    let figures = |own: &Vec<Rates>| {
        [
            Spread::of(own.iter().map(|rates| rates.frames)),
            ratio(own, &runs[0], |rates| rates.frames),
            ratio(own, &runs[0], |rates| rates.frames_when_busy),
            ratio(own, &runs[0], |rates| rates.bytes),
        ]
    };
    let rows = KINDS.iter().zip(runs.iter().map(figures));
    if options.machine.json {
        let kinds = Vec::from_iter(rows.map(|(kind, [frames, ratio, busy_ratio, bytes_ratio])| {
            json!({"name": kind.name, "frames_per_second": frames, "ratio": ratio, "busy_ratio": busy_ratio, "bytes_ratio": bytes_ratio})
        }));
        println!("{}", json!({"runs": options.runs, "kinds": kinds}));
    } else {
        let cells = rows.map(|(kind, [frames, ratio, busy_ratio, bytes_ratio])| {
            [
                kind.name.into(),
                cell(frames, 1e-3, 0),
                cell(ratio, 1.0, 2),
                cell(busy_ratio, 1.0, 2),
                cell(bytes_ratio, 1.0, 2),
            ]
        });
        let header = ["", "frames k/s", "of the first", "for the worker's time", "in bytes"];
        println!("Median (least to most) of {} runs\n\n{}", options.runs, table(header, cells));
    }
    Ok(())
}
