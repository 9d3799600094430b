//! `compare nats`: the NATS backend against a plain async-nats publisher, each with its messages at hand, on a fresh
//! server. floodway's are loaded while it is paused, so that the generator takes no core from either side.

use std::collections::VecDeque;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, ensure};
use async_nats::{HeaderMap, jetstream};
use floodway::{Config, Gateway};
use floodway_testbed::{GATEWAY, Load, Process, TO_TERMINALS, Testbed, TrafficClass, wait_until};

use super::{in_turn, print_rates};

const URL: &str = "nats://127.0.0.1:4222";
const SUBJECT: &str = "floodway.all";
const SIZE: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// Unacknowledged messages
    #[arg(long, default_value = "256", value_parser = clap::value_parser!(u32).range(1..=4096))]
    window: u32,
    /// Messages in a run
    #[arg(long, default_value = "100000", value_parser = clap::value_parser!(u32).range(1000..=500_000))]
    messages: u32,
    /// Runs of each publisher
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

enum PublisherKind {
    Floodway,
    Plain { headers: bool },
}

pub fn run(options: &Options) -> Result<()> {
    let publishers =
        [PublisherKind::Floodway, PublisherKind::Plain { headers: true }, PublisherKind::Plain { headers: false }];
    let rates = in_turn(&publishers, options.runs, |publisher| measure(publisher, options))?;
    print_rates(
        &["floodway", "async-nats, same headers", "async-nats, no headers or id"],
        &rates,
        "stored",
        options.json,
    );
    Ok(())
}

fn measure(publisher: &PublisherKind, options: &Options) -> Result<f64> {
    let testbed = Testbed::new()?;
    let store = tempfile::TempDir::new()?;
    let mut server = Process::spawn(testbed.gateway.command("nats-server").args(["-js", "-sd"]).arg(store.path()))?;
    server.wait_until_ready(|server| server.log().contains("Server is ready"))?;
    testbed.gateway.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let context = runtime.block_on(async { async_nats::connect(URL).await.map(jetstream::new) })?;
        let config =
            jetstream::stream::Config { name: "log".into(), subjects: vec![SUBJECT.into()], ..Default::default() };
        let mut stream = runtime.block_on(context.create_stream(config))?;
        let elapsed = match *publisher {
            PublisherKind::Floodway => floodway(&testbed, options)?,
            PublisherKind::Plain { headers } => runtime.block_on(plain(&context, headers, options))?,
        };
        let stored = runtime.block_on(stream.info())?.state.messages;
        ensure!(stored == u64::from(options.messages), "the stream has {stored} of {} messages", options.messages);
        Ok(stored as f64 / elapsed.as_secs_f64())
    })
}

fn floodway(testbed: &Testbed, &Options { window, messages, .. }: &Options) -> Result<Duration> {
    let config = Config::builder().interface(TO_TERMINALS, ["any"]).set("pool.frames", messages + messages / 2);
    let config = config.backend("stream").udp_ports([514]).set("backend.nats", URL).set("backend.in_flight", window);
    let gateway = Gateway::start(Config { socket: None, ..config.priority("all").build()? })?;
    let control = gateway.control();
    control.set_paused(None, true)?;
    let load = Load::new([TrafficClass { size: SIZE, ..TrafficClass::new(0, "status") }]);
    Load { rate: Some(200_000), count: messages.into(), to: Some(GATEWAY), ..load }.run(&testbed.terminals)?;
    let began = Instant::now();
    control.set_paused(None, false)?;
    wait_until("the backlog", || control.stats().is_ok_and(|stats| stats.pool.holding_messages == 0))?;
    Ok(began.elapsed())
}

async fn plain(context: &jetstream::Context, with_headers: bool, options: &Options) -> Result<Duration> {
    let mut window = VecDeque::new();
    let began = Instant::now();
    for number in 0..options.messages {
        let payload = [b' '; SIZE].as_slice().into();
        window.push_back(if with_headers {
            let mut headers = HeaderMap::new();
            headers.insert(async_nats::header::NATS_MESSAGE_ID, format!("{number:019}-192.0.2.1:40000"));
            headers.insert("Floodway-Arrived", humantime::format_rfc3339_nanos(SystemTime::now()).to_string());
            headers.insert("Floodway-Terminal", "192.0.2.1:40000");
            context.publish_with_headers(SUBJECT, headers, payload).await?
        } else {
            context.publish(SUBJECT, payload).await?
        });
        let most = if number + 1 == options.messages { 0 } else { options.window as usize - 1 };
        while window.len() > most {
            window.pop_front().expect("it is not empty").await?;
        }
    }
    Ok(began.elapsed())
}
