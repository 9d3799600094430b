//! Terminals, an engine and a [`Server`], with what the terminals see of it.

use crate::ram::{Ram, arrive};
use crate::rig::{self, MS};
use crate::server_model::{Habits, Request, Server, nanos};
use floodway_engine::Direction::{self, Receive, Transmit};
use floodway_engine::rules::{Action, Condition, Key, Rule, Table};
use floodway_engine::{BATCH, Engine, Layout, Memory, PaceReport, Pipeline, Rate};
use std::time::Duration;

const STEP: u64 = 100_000;
pub const URGENT: u8 = 0;
pub const BULK: u8 = 1;
/// The headers of a frame, then those of DNS, then a request's own fields.
const PAYLOAD: usize = 42;
const FIELDS: usize = PAYLOAD + 12;
const LEN: usize = FIELDS + 16;

/// Requests at random times.
#[derive(Clone)]
pub struct Load {
    pub per_second: f64,
    pub priority: u8,
    pub terminals: std::ops::Range<u16>,
    /// The part that is never answered.
    pub junk: f64,
    /// It goes round the engine's queues.
    pub is_unranked: bool,
}

impl Load {
    pub fn urgent(per_second: f64) -> Self {
        Self { per_second, priority: URGENT, terminals: 0..8, junk: 0.0, is_unranked: false }
    }

    pub fn bulk(per_second: f64) -> Self {
        Self { per_second, priority: BULK, terminals: 100..164, ..Self::urgent(0.0) }
    }
}

/// What became of the requests of some terminals that were sent in a stretch of time.
#[derive(Debug, Default)]
pub struct Results {
    pub sent: usize,
    pub lost: usize,
    /// In seconds.
    pub p99: f64,
    /// The longest that any waited in the engine.
    pub longest_wait: f64,
}

#[derive(Clone, Copy)]
struct Record {
    request: Request,
    left: Option<u64>,
    /// By the server.
    is_dropped: bool,
    answered: Option<u64>,
}

pub struct Simulation {
    pub server: Server,
    pub loads: Vec<Load>,
    /// Whether the engine sees the replies.
    pub has_return_path: bool,
    pipeline: Pipeline<Ram>,
    began: u64,
    now: u64,
    random: fastrand::Rng,
    /// By id.
    records: Vec<Record>,
}

/// A DNS message, from one socket of its terminal.
fn frame(request: Request, direction: Direction) -> [u8; LEN] {
    let [high, low] = request.terminal.to_be_bytes();
    let mut ends = [([10, 0, high, low], 9_u16), ([192, 0, 2, 1], 1000)];
    ends.rotate_left(direction as usize);
    let mut frame = [0; LEN];
    frame[12..18].copy_from_slice(&[8, 0, 0x45, 0, 0, LEN as u8 - 14]);
    frame[23] = 17;
    frame[26..34].copy_from_slice([ends[0].0, ends[1].0].as_flattened());
    frame[34..40].copy_from_slice([ends[0].1, ends[1].1, LEN as u16 - 34].map(u16::to_be_bytes).as_flattened());
    let [_, _, high, low] = request.id.to_be_bytes();
    frame[PAYLOAD..][..6].copy_from_slice(&[high, low, (direction as u8) << 7, 0, 0, 1]);
    frame[FIELDS] = request.priority;
    frame[FIELDS + 1..][..4].copy_from_slice(&request.id.to_le_bytes());
    frame
}

impl Simulation {
    pub fn new(rate: Rate, habits: Habits, seed: u64) -> Self {
        let mut settings = rig::settings(2, 8192, rate);
        settings.hash_key = seed;
        settings.backends[0].priorities[usize::from(BULK)].max_age = Some(Duration::from_millis(400));
        let key = Key::Bytes { offset: (FIELDS - PAYLOAD) as _, bytes: vec![URGENT], mask: vec![0xff] };
        let rule =
            Rule { name: "urgent".into(), action: Action::Rank(0), conditions: vec![Condition { key, not: false }] };
        let layout = Layout::single(&settings, rig::RESERVE);
        let pipeline = crate::ram::workers(&settings, &layout, Table::new(&[rule], 1)).remove(0);
        let now = 1_800_000_000_000 * MS;
        Self {
            server: Server::new(habits, seed),
            loads: Vec::new(),
            has_return_path: true,
            pipeline,
            began: now,
            now,
            random: fastrand::Rng::with_seed(!seed),
            records: Vec::new(),
        }
    }

    pub fn engine(&mut self) -> &mut Engine {
        self.pipeline.engine(0).unwrap().0
    }

    pub fn pace(&mut self) -> PaceReport {
        self.engine().pace_report().unwrap()
    }

    pub fn stall_server(&mut self, seconds: f64) {
        self.server.stalled_until = self.now + nanos(seconds);
    }

    pub fn run(&mut self, seconds: f64) {
        for _ in 0..nanos(seconds).div_ceil(STEP) {
            self.now += STEP;
            let mut loads = self.loads.clone();
            self.random.shuffle(&mut loads);
            for load in loads {
                // What goes round the engine must not always be the first to reach the server.
                if load.is_unranked {
                    self.forward();
                }
                let mut left = load.per_second * STEP as f64 / 1e9;
                let count = std::iter::from_fn(|| {
                    left += (1.0 - self.random.f64()).ln();
                    (left > 0.0).then_some(())
                });
                let count = count.count();
                self.send(&load, count);
            }
            while let Some(request) = self.server.answered(self.now) {
                self.records[request.id as usize].answered = Some(self.now);
                if self.has_return_path {
                    self.receive(request, Transmit);
                }
            }
            self.forward();
            if self.now.is_multiple_of(10 * MS) {
                self.pipeline.tick(self.now);
            }
        }
    }

    /// So many requests at once.
    pub fn send(&mut self, load: &Load, count: usize) {
        for _ in 0..count {
            let request = Request {
                id: self.records.len() as u32,
                terminal: self.random.u16(load.terminals.clone()),
                priority: load.priority,
                is_junk: self.random.f64() < load.junk,
                sent_at: self.now,
            };
            self.records.push(Record { request, left: None, is_dropped: false, answered: None });
            let now = self.now;
            if !load.is_unranked {
                self.receive(request, Receive);
            } else if self.engine().admit_unranked(LEN, now) {
                self.server.receive(request, now);
            }
        }
    }

    fn receive(&mut self, request: Request, direction: Direction) {
        let mut batch = vec![arrive(&mut self.pipeline, &frame(request, direction))];
        self.pipeline.receive(direction, &mut batch, self.now);
    }

    fn forward(&mut self) {
        let now = self.now;
        let mut batch = Vec::new();
        for direction in [Receive, Transmit] {
            while self.pipeline.dequeue(0, direction, BATCH, now, &mut batch) > 0 {
                for message in batch.iter().filter(|_| direction == Receive) {
                    let id = self.pipeline.frames.memory.message(message)[FIELDS + 1..].first_chunk().unwrap();
                    let record = &mut self.records[u32::from_le_bytes(*id) as usize];
                    record.left = Some(now);
                    record.is_dropped = !self.server.receive(record.request, now);
                }
                self.pipeline.complete_all(batch.drain(..).map(|message| message.frame), Ok(()));
            }
        }
        let due = self.engine().due(Receive);
        assert!(due.is_none_or(|due| due >= now), "a worker would spin");
    }

    fn is_between(&self, time: u64, from: f64, to: f64) -> bool {
        (self.began + nanos(from)..self.began + nanos(to)).contains(&time)
    }

    /// Times are in seconds since the start.
    pub fn answers_per_second(&self, from: f64, to: f64) -> f64 {
        let times = self.records.iter().filter_map(|record| record.answered);
        times.filter(|&time| self.is_between(time, from, to)).count() as f64 / (to - from)
    }

    pub fn forwarded_per_second(&self, from: f64, to: f64) -> f64 {
        let times = self.records.iter().filter_map(|record| record.left);
        times.filter(|&time| self.is_between(time, from, to)).count() as f64 / (to - from)
    }

    /// The part of what left that the server had no room for.
    pub fn server_loss(&self, from: f64, to: f64) -> f64 {
        let left = self.records.iter().filter(|it| it.left.is_some_and(|time| self.is_between(time, from, to)));
        left.clone().filter(|it| it.is_dropped).count() as f64 / left.count() as f64
    }

    /// Junk is left out.
    pub fn results(&self, load: &Load, from: f64, to: f64) -> Results {
        let is_counted = |Record { request, .. }: &&Record| {
            load.terminals.contains(&request.terminal) && !request.is_junk && self.is_between(request.sent_at, from, to)
        };
        let records = Vec::from_iter(self.records.iter().filter(is_counted));
        let mut times = Vec::from_iter(records.iter().filter_map(|it| Some(it.answered? - it.request.sent_at)));
        times.sort_unstable();
        let longest_wait = records.iter().filter_map(|it| Some(it.left? - it.request.sent_at)).max();
        Results {
            sent: records.len(),
            lost: records.len() - times.len(),
            p99: times.get(times.len() * 99 / 100).map_or(f64::INFINITY, |&time| time as f64 / 1e9),
            longest_wait: longest_wait.unwrap_or(0) as f64 / 1e9,
        }
    }
}
