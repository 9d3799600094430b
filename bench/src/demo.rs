//! `demo`: one flood at one slow backend, without floodway and with it.

use std::time::Duration;

use anyhow::Result;
use floodway_testbed::{BACKEND, Class, Load, Sink, Testbed};

use crate::peers::floodway::Rules;
use crate::peers::{Cpus, Peer, Setting};
use crate::report::table;

const PORT: u16 = 514;
const OVERLOAD: u64 = 10;

/// Each priority's name, key and percentage of the flood.
const MIX: [(&str, &str, u32); 3] = [("urgent", "ALARM", 1), ("normal", "EVENT", 4), ("bulk", "TRACE", 95)];

const RULES: &str = r#"
priority = [{ name = "urgent" }, { name = "normal" }, { name = "bulk", max_age = "1s" }]
rule = [
    { name = "alarm", priority = "urgent", match = [{ offset = 0, text = "ALARM" }] },
    { name = "event", priority = "normal", match = [{ offset = 0, text = "EVENT" }] },
]
"#;

#[derive(clap::Args)]
pub struct Options {
    /// Messages a second that the backend can read; the flood is ten times that
    #[arg(long, default_value = "20000", value_parser = clap::value_parser!(u32).range(100..=100_000))]
    backend_rate: u32,
    /// The length of each flood
    #[arg(long, default_value = "3s", value_parser = humantime::parse_duration)]
    duration: Duration,
}

pub fn run(options: &Options) -> Result<()> {
    let cpus = Cpus::choose()?;
    let backend_rate = u64::from(options.backend_rate);
    // Just below the backend's rate, so that its socket's queue, where nothing overtakes, stays empty.
    let pace = backend_rate * 95 / 100;
    let setting = Setting { pace: Some(pace), port: PORT, ..Setting::new(cpus.forwarder, Rules::Config(RULES.into())) };
    let classes = (0..).zip(MIX).map(|(id, (_, key, weight))| Class { weight, port: PORT, ..Class::new(id, key) });
    let load = Load {
        rate: Some(OVERLOAD * backend_rate),
        duration: options.duration,
        cpu: Some(cpus.load),
        to: Some(BACKEND),
        ..Load::new(classes.collect::<Vec<_>>())
    };

    println!(
        "A backend reads {backend_rate} messages a second. Terminals send it {OVERLOAD} times that for {}.",
        humantime::format_duration(options.duration)
    );
    println!("\nWithout floodway, across a plain bridge:\n");
    flood(&Testbed::new()?, &load, options.backend_rate, cpus)?;

    println!("\nWith floodway on the bridge, paced at {pace} messages a second:\n");
    let testbed = Testbed::new()?;
    let floodway = Peer::Floodway.start(&testbed, &setting)?;
    flood(&testbed, &load, options.backend_rate, cpus)?;
    floodway.stop()
}

fn flood(testbed: &Testbed, load: &Load, backend_rate: u32, cpus: Cpus) -> Result<()> {
    let backend = Sink::slow_backend(&testbed.backend, PORT, backend_rate, Some(cpus.load))?;
    let sent = load.clone().run(&testbed.terminals)?;
    backend.wait_for_silence()?;
    let received = backend.finish()?;

    let rows = (0..).zip(MIX).map(|(id, (priority, ..))| {
        let (sent, arrivals) = (sent.class(id), received.class(id));
        let latency = |quantile| match arrivals.received {
            0 => "-".into(),
            _ => format!("{:.2} ms", arrivals.latency_at(quantile).as_secs_f64() * 1e3),
        };
        // Rounded down, so that 100% means all.
        let share = format!("{:.1}%", (arrivals.received * 1000 / sent.max(1)) as f64 / 10.0);
        [priority.into(), sent.to_string(), arrivals.received.to_string(), share, latency(0.5), latency(0.99)]
    });
    println!("{}", table(["priority", "sent", "delivered", "share", "latency p50", "latency p99"], rows));
    if sent.was_the_limit(received.all().received) {
        println!("This machine sent only {:.0} messages a second.", sent.rate());
    }
    Ok(())
}
