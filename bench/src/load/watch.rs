//! Following a load while it runs: progress, each second's latencies, and the gateway's idle frames.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use floodway::remote::Request;
use floodway::stats::Stats;
use floodway_testbed::Sink;
use hdrhistogram::serialization::{Serializer, V2DeflateSerializer};
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

const LOOK: Duration = Duration::from_millis(20);
/// The most samples of the idle count in one load.
const SAMPLES: u32 = 1000;

/// What was seen while a load ran and drained.
#[derive(Default, Serialize)]
pub struct Watched {
    /// Of each of the gateway's backends, if its control socket is known.
    pub pools: Vec<Pool>,
    #[serde(skip)]
    pub intervals: Vec<Interval>,
}

#[derive(Serialize)]
pub struct Pool {
    pub backend: String,
    pub frames: u32,
    pub thresholds: Vec<Threshold>,
    /// Seconds since the load began, and idle frames.
    pub idle: Vec<(f64, u32)>,
}

/// Where a priority's reception stops and resumes.
#[derive(Serialize)]
pub struct Threshold {
    pub priority: String,
    pub start: u32,
    pub release: u32,
}

/// One class's latencies in about a second, compressed as a histogram log has them.
pub struct Interval {
    pub class: u8,
    pub start: SystemTime,
    pub length: Duration,
    pub compressed: Vec<u8>,
}

/// Follows a sink and a gateway, and shows progress on a terminal.
pub struct Watcher<'a> {
    sink: &'a Sink,
    socket: Option<&'a Path>,
    bar: ProgressBar,
    began: Instant,
    next_sample: Duration,
    sample_gap: Duration,
    interval_start: SystemTime,
    watched: Watched,
}

impl<'a> Watcher<'a> {
    pub fn new(what: String, length: Duration, sink: &'a Sink, socket: Option<&'a Path>) -> Result<Self> {
        let style = ProgressStyle::with_template("{prefix} [{bar:24}] {msg}")?.progress_chars("=> ");
        Ok(Self {
            sink,
            socket,
            bar: ProgressBar::new(length.as_millis() as u64).with_style(style).with_prefix(what),
            began: Instant::now(),
            next_sample: Duration::ZERO,
            sample_gap: length / SAMPLES,
            interval_start: SystemTime::now(),
            watched: Watched::default(),
        })
    }

    /// Watches until `done` holds. It is told how many messages have arrived, and how long ago that last changed.
    pub fn until(&mut self, mut done: impl FnMut(u64, Duration) -> bool) -> Result<()> {
        let mut arrived = self.sink.total();
        let mut changed = Instant::now();
        while !done(arrived, changed.elapsed()) {
            let elapsed = self.began.elapsed();
            if let Some(socket) = self.socket.filter(|_| elapsed >= self.next_sample) {
                self.next_sample = elapsed + self.sample_gap;
                self.sample(elapsed, Request::Stats.send(socket)?);
            }
            if self.interval_start.elapsed().is_ok_and(|length| length >= Duration::from_secs(1)) {
                self.end_interval()?;
            }
            self.bar.set_position(elapsed.as_millis() as u64);
            self.bar.set_message(format!("{arrived} delivered"));
            std::thread::sleep(LOOK);
            if std::mem::replace(&mut arrived, self.sink.total()) != arrived {
                changed = Instant::now();
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Watched> {
        self.bar.finish_and_clear();
        self.end_interval()?;
        Ok(self.watched)
    }

    fn end_interval(&mut self) -> Result<()> {
        let start = std::mem::replace(&mut self.interval_start, SystemTime::now());
        let length = self.interval_start.duration_since(start).unwrap_or_default();
        for (class, latencies) in self.sink.take_recent().into_iter().filter(|(_, latencies)| !latencies.is_empty()) {
            let mut compressed = Vec::new();
            V2DeflateSerializer::new().serialize(&latencies, &mut compressed)?;
            self.watched.intervals.push(Interval { class, start, length, compressed });
        }
        Ok(())
    }

    fn sample(&mut self, elapsed: Duration, stats: Stats) {
        for (at, backend) in stats.backends.into_iter().enumerate() {
            if at == self.watched.pools.len() {
                let threshold = |priority: floodway::stats::Priority| Threshold {
                    priority: priority.name,
                    start: priority.receive.inhibit_start,
                    release: priority.receive.inhibit_release,
                };
                let thresholds = backend.priorities.into_iter().map(threshold).collect();
                self.watched.pools.push(Pool {
                    backend: backend.name,
                    frames: backend.frames,
                    thresholds,
                    idle: vec![],
                });
            }
            self.watched.pools[at].idle.push((elapsed.as_secs_f64(), backend.idle));
        }
    }
}
