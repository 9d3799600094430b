//! Following a load while it runs: progress, each second's latencies, and the gateway's idle frames.

use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use floodway::Request;
use floodway::stats::Stats;
use floodway_testbed::Sink;
use hdrhistogram::serialization::{Serializer, V2DeflateSerializer};
use indicatif::{ProgressBar, ProgressStyle};

use crate::results::{IdleFrameHistory, InhibitLevels, LatencyInterval, Observations};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The most samples of the idle count in one load.
const SAMPLES: u32 = 1000;

/// Follows a sink and a gateway, and shows progress on a terminal.
pub struct LoadMonitor<'a> {
    sink: &'a Sink,
    socket: Option<&'a Path>,
    bar: ProgressBar,
    began: Instant,
    next_sample: Duration,
    sample_gap: Duration,
    interval_start: SystemTime,
    observations: Observations,
}

impl<'a> LoadMonitor<'a> {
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
            observations: Observations::default(),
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
            std::thread::sleep(POLL_INTERVAL);
            if std::mem::replace(&mut arrived, self.sink.total()) != arrived {
                changed = Instant::now();
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Observations> {
        self.bar.finish_and_clear();
        self.end_interval()?;
        Ok(self.observations)
    }

    fn end_interval(&mut self) -> Result<()> {
        let start = std::mem::replace(&mut self.interval_start, SystemTime::now());
        let length = self.interval_start.duration_since(start).unwrap_or_default();
        for (class, latencies) in self.sink.take_recent().into_iter().filter(|(_, latencies)| !latencies.is_empty()) {
            let mut compressed = Vec::new();
            V2DeflateSerializer::new().serialize(&latencies, &mut compressed)?;
            self.observations.intervals.push(LatencyInterval { class, start, length, compressed });
        }
        Ok(())
    }

    fn sample(&mut self, elapsed: Duration, stats: Stats) {
        for (at, backend) in stats.backends.into_iter().enumerate() {
            if at == self.observations.pools.len() {
                let threshold = |priority: floodway::stats::Priority| InhibitLevels {
                    priority: priority.name,
                    start: priority.receive.inhibit_start,
                    release: priority.receive.inhibit_release,
                };
                let thresholds = backend.priorities.into_iter().map(threshold).collect();
                self.observations.pools.push(IdleFrameHistory {
                    backend: backend.name,
                    frames: backend.frames,
                    thresholds,
                    idle: vec![],
                });
            }
            self.observations.pools[at].idle.push((elapsed.as_secs_f64(), backend.idle));
        }
    }
}
