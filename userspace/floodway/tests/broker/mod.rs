//! Real NATS servers in a namespace, and their streams.

use anyhow::{Context, Result};
use async_nats::jetstream::{self, consumer::pull, stream};
use floodway_testbed::{Namespace, Process};
use futures_util::StreamExt;
use std::path::Path;
use std::time::{Duration, Instant};

pub const URL: &str = "nats://127.0.0.1:4222";

/// A server on port 4222 + `number`, with its store in `directory`.
pub fn server(namespace: &Namespace, directory: &Path, number: u16, more: &str) -> Result<Process> {
    let store = directory.join(format!("store{number}"));
    let path = directory.join(format!("{number}.conf"));
    let config =
        format!("server_name: n{number}\nport: {}\njetstream {{ store_dir: {store:?} }}\n{more}", 4222 + number);
    std::fs::write(&path, config)?;
    let mut process = Process::spawn(namespace.command("nats-server").arg("-c").arg(path))?;
    process.wait_until_ready(|process| process.log().contains("Server is ready"))?;
    Ok(process)
}

pub fn with_jetstream<T: Send>(
    namespace: &Namespace,
    url: &str,
    work: impl AsyncFnOnce(jetstream::Context) -> Result<T> + Send,
) -> Result<T> {
    namespace.enter(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { work(jetstream::new(async_nats::connect(url).await?)).await })
    })
}

/// Tries again while a cluster has no leader.
pub fn patiently<T>(attempt: impl Fn() -> Result<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        match attempt() {
            Err(_) if started.elapsed() < Duration::from_secs(40) => std::thread::sleep(Duration::from_millis(200)),
            result => return result,
        }
    }
}

pub fn create_stream(namespace: &Namespace, url: &str, settings: stream::Config) -> Result<stream::Info> {
    let config = stream::Config { name: "log".into(), subjects: vec!["floodway.>".into()], ..settings };
    patiently(|| {
        with_jetstream(namespace, url, async |js| Ok(js.create_stream(config.clone()).await?.cached_info().clone()))
    })
}

pub fn read_stream(namespace: &Namespace, url: &str) -> Result<Vec<async_nats::Message>> {
    let read = async |js: jetstream::Context| {
        let stream = js.get_stream("log").await?;
        let config =
            pull::Config { ack_policy: jetstream::consumer::AckPolicy::None, num_replicas: 1, ..Default::default() };
        let mut source = stream.create_consumer(config).await?.messages().await?;
        let mut messages = Vec::new();
        for _ in 0..stream.cached_info().state.messages {
            let next = tokio::time::timeout(Duration::from_secs(5), source.next()).await?;
            messages.push(next.context("the stream ended")??.message);
        }
        Ok(messages)
    };
    patiently(|| with_jetstream(namespace, url, read))
}
