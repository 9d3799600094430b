//! What it costs to watch a gateway that runs flat out.

use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use floodway_testbed::{Load, Sink, Task};
use nix::pty::{Winsize, openpty};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Sample, TimingRun};
use crate::peers::ForwarderConfig;
use crate::peers::floodway::{Floodway, RuleSource};
use crate::traffic::{FIRST_TERMINAL, TrafficOptions};

const METRICS: &str = "127.0.0.1:9464";
const SCRAPE: Duration = Duration::from_millis(100);
/// Watching is switched on and off after so many scrapes' time, as the machine's speed drifts by more than it costs.
/// That is also how often `top` asks.
const PERIOD: u32 = 5;

impl TimingRun<'_> {
    /// The scraper and `top` share the load's core. The gateway's own threads go where the kernel puts them.
    pub(super) fn watching(&self) -> Result<Vec<Sample>> {
        // Five priorities, as users have, but none that sweeps, so that the disk plays no part.
        let names = ["urgent", "high", "normal", "low", "bulk"].map(|name| format!("{{ name = '{name}' }}")).join(",");
        let rule = "{ name = 'alarm', priority = 'urgent', match = [{ offset = 0, text = 'ALARM' }] }";
        let rules = RuleSource::Config(format!("priority = [{names}]\nrule = [{rule}]"));
        let metrics = toml::toml! { control = { metrics = METRICS } };
        let floodway = Floodway::start_with(&self.testbed, &ForwarderConfig::new(self.cpus.forwarder, rules), metrics)?;

        let pairs = (self.options.duration.as_secs_f64() * 10.0).ceil() as u32;
        let sink = Sink::start_on(&self.testbed.backend, Some(self.cpus.load))?;
        let duration = SCRAPE * PERIOD * (2 * pairs + 20);
        let count = u32::MAX.into();
        let classes = TrafficOptions::default().mix(None, FIRST_TERMINAL.into(), 64)?.classes;
        let load = Load { duration, count, cpu: Some(self.cpus.load), ..Load::new(classes) };
        let load = load.start(&self.testbed.terminals)?;
        let periods = self.testbed.gateway.enter(|| {
            floodway_testbed::pin(self.cpus.load)?;
            let terminal = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None)?;
            let mut top = floodway
                .gateway
                .command()
                .arg("top")
                .stdin(terminal.slave.try_clone()?)
                .stdout(terminal.slave)
                .spawn()?;
            let screen = std::fs::File::from(terminal.master);
            // Reading fails when `top` has gone.
            let shown = Task::spawn(None, move |_| Ok(BufReader::new(screen).bytes().map_while(Result::ok).count()));
            let periods = alternate(Pid::from_raw(top.id().cast_signed()), pairs);
            top.kill()?;
            top.wait()?;
            ensure!(shown.wait()? > 500, "`top` drew nothing");
            periods
        })?;
        load.stop()?;

        let all = sink.finish()?.all();
        let first = all.first().context("nothing arrived")?;
        let counts = all.per_millisecond();
        let rate = |&[start, end]: &[SystemTime; 2]| {
            let [start, end] =
                [start, end].map(|time| time.duration_since(first).unwrap_or_default().as_millis() as usize);
            counts.iter().take(end).skip(start).sum::<u64>() as f64 / (end - start) as f64
        };
        let cost = |pair: &[_]| 100.0 * (1.0 - rate(&pair[0]) / rate(&pair[1]));
        let sample = |pair| Sample::new("throughput lost to ten scrapes a second and top", "%", cost(pair));
        Ok(periods.chunks(2).map(sample).collect())
    }
}

/// The start and end of each period: watched, and then not.
fn alternate(top: Pid, pairs: u32) -> Result<Vec<[SystemTime; 2]>> {
    // Until the backlog has built up.
    std::thread::sleep(SCRAPE * PERIOD);
    let period = |watched: bool| {
        let start = SystemTime::now();
        let began = Instant::now();
        kill(top, if watched { Signal::SIGCONT } else { Signal::SIGSTOP })?;
        for scrape in 1..=PERIOD {
            if watched {
                let mut stream = TcpStream::connect(METRICS)?;
                let mut page = String::new();
                stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: floodway\r\nConnection: close\r\n\r\n")?;
                stream.read_to_string(&mut page)?;
                ensure!(page.contains("floodway_backend_idle_frames"), "a scrape gave {page:?}");
            }
            std::thread::sleep((SCRAPE * scrape).saturating_sub(began.elapsed()));
        }
        Ok([start, SystemTime::now()])
    };
    (0..2 * pairs).map(|number| period(number % 2 == 0)).collect()
}
