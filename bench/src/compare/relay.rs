//! `compare relay`: syslog from UDP into one TCP connection, through a relay on one core.

use std::io::{BufRead, BufReader, ErrorKind};
use std::net::TcpListener;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway_testbed::{BACKEND, GATEWAY, Load, TO_BACKEND, Task, Testbed, TrafficClass, output_of};
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::time::TimeVal;

use super::rate::{RateOptions, best_rate, warn_if_generator_was_the_limit};
use super::{in_turn, print_rates};
use crate::peers::floodway::{Floodway, RuleSource, binary};
use crate::peers::rsyslog_relay::RsyslogRelay;
use crate::peers::softirq::receive_on_thread;
use crate::peers::{Forwarder, ForwarderConfig};

const PORT: u16 = 514;
const PREFIX: &str = "<15>Jan  1 00:00:00 device app: ";
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    /// Bytes in each message
    #[arg(long, default_value = "200", value_parser = clap::value_parser!(u16).range(64..=1472))]
    size: u16,
    #[command(flatten)]
    rate: RateOptions,
}

#[derive(Clone, Copy)]
enum Relay {
    Floodway,
    Rsyslog,
}

pub fn run(Options { size, rate: options }: &Options) -> Result<()> {
    let cpus = options.cpus()?;
    let rates = in_turn(&[Relay::Floodway, Relay::Rsyslog], options.runs, |relay| {
        let testbed = Testbed::without_bridge()?;
        testbed.gateway.ip(&format!("route add {} dev {TO_BACKEND} src {}", BACKEND.v4, GATEWAY.v4))?;
        let listener = testbed.backend.namespace.enter(|| TcpListener::bind((BACKEND.v4, PORT)))?;
        let records = Arc::new(AtomicU64::new(0));
        let counted = records.clone();
        let collector = Task::spawn(Some(cpus.load), move |_| collect(&listener, &counted));
        let forwarder: Box<dyn Forwarder> = match relay {
            Relay::Floodway => {
                let config = ForwarderConfig::new(cpus.forwarder, RuleSource::Config(rules_without_sweeping()?));
                let url = format!("tcp://{}", BACKEND.v4);
                Box::new(Floodway::with_servers(&testbed, &config, toml::toml! { servers = [url] })?)
            }
            Relay::Rsyslog => Box::new(RsyslogRelay::start(&testbed, cpus.forwarder)?),
        };
        let class = TrafficClass { size: usize::from(*size), terminals: 64, ..TrafficClass::new(0, PREFIX) };
        receive_on_thread(&testbed, cpus.forwarder)?;
        let load =
            Load { cpu: Some(cpus.load), to: Some(GATEWAY), duration: options.load_duration(), ..Load::new([class]) };
        let rate = best_rate(|offered| {
            let load = Load { rate: offered, ..load.clone() }.start(&testbed.terminals)?;
            let rate = options.rate_of(|| Ok(records.load(Relaxed)))?;
            let sent = load.stop()?;
            if offered.is_none() {
                warn_if_generator_was_the_limit(rate, sent.rate());
            }
            Ok(rate)
        })?;
        forwarder.stop()?;
        collector.wait().map(|()| rate)
    })?;
    print_rates(&["floodway", "rsyslog"], &rates, "records", options.json);
    Ok(())
}

/// The syslog preset. rsyslog's queue is in memory here too.
fn rules_without_sweeping() -> Result<String> {
    Ok(output_of(Command::new(binary()?).args(["init", "--expand", "syslog"]))?.replace("sweep = true", ""))
}

/// Counts the records of one connection, until the relay ends.
fn collect(listener: &TcpListener, records: &AtomicU64) -> Result<()> {
    // It holds for `accept` too, and the connection inherits it.
    setsockopt(listener, sockopt::ReceiveTimeout, &TimeVal::new(READ_TIMEOUT.as_secs() as _, 0))?;
    let (stream, _) = listener.accept().context("the relay does not connect")?;
    let mut stream = BufReader::with_capacity(1 << 20, stream);
    let mut bytes = Vec::new();
    let mut read_record = || {
        bytes.clear();
        stream.read_until(b' ', &mut bytes)?;
        let len = str::from_utf8(&bytes).ok().and_then(|len| len.trim_end().parse().ok());
        bytes.resize(len.ok_or(ErrorKind::UnexpectedEof)?, 0);
        std::io::Read::read_exact(&mut stream, &mut bytes).map(|()| bytes.starts_with(PREFIX.as_bytes()))
    };
    while let Ok(is_whole) = read_record() {
        ensure!(is_whole, "a record is not the message that was sent");
        records.store(records.load(Relaxed) + 1, Relaxed);
    }
    Ok(())
}
