//! `compare dns`: queries from random ports through a proxy on one core, to a server that answers in XDP, and back.

use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodway_testbed::{GATEWAY, Host, Namespace, RawSocket, TERMINAL, TO_BACKEND, TO_TERMINALS, Task, Testbed};
use libbpf_rs::{Link, ObjectBuilder};
use nix::net::if_::if_nametoindex;

use super::rate::{RateOptions, best_rate, frames_received, warn_if_generator_was_the_limit};
use super::{in_turn, print_rates};
use crate::peers::dnsdist::Dnsdist;
use crate::peers::floodway::{Floodway, RuleSource};
use crate::peers::router::remove_bridge;
use crate::peers::softirq::receive_on_thread;
use crate::peers::{Forwarder, ForwarderConfig};

const PROGRAMS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/answer.bpf.o"));
const PORT: u16 = 53;
/// Far more flows than a proxy has ports, so that each query is a new one.
const QUERIES: usize = 1 << 17;
const CLIENTS: u8 = 64;
const BATCH: usize = 64;

#[derive(Clone, Copy)]
enum Proxy {
    Floodway,
    Dnsdist,
}

pub fn run(options: &RateOptions) -> Result<()> {
    let cpus = options.cpus()?;
    let rates = in_turn(&[Proxy::Floodway, Proxy::Dnsdist], options.runs, |proxy| {
        let testbed = Testbed::new()?;
        let _server = attach("answer", &testbed.backend.namespace, testbed.backend.interface)?;
        let mut _pass = None;
        let forwarder: Box<dyn Forwarder> = match proxy {
            Proxy::Floodway => {
                let config = ForwarderConfig {
                    ports: vec![PORT],
                    ..ForwarderConfig::new(cpus.forwarder, RuleSource::Preset("dns"))
                };
                Box::new(Floodway::to_server(&testbed, &config, "gateway")?)
            }
            Proxy::Dnsdist => {
                remove_bridge(&testbed)?;
                _pass = Some(attach("pass", &testbed.gateway, TO_BACKEND)?);
                Box::new(Dnsdist::start(&testbed, cpus.forwarder)?)
            }
        };
        receive_on_thread(&testbed, cpus.forwarder)?;
        let rate = measure(&testbed, cpus.load, options)?;
        forwarder.stop().map(|()| rate)
    })?;
    print_rates(&["floodway", "dnsdist"], &rates, "answers", options.json);
    Ok(())
}

fn attach(name: &str, namespace: &Namespace, interface: &str) -> Result<Link> {
    namespace.enter(|| {
        let object = ObjectBuilder::default().open_memory(PROGRAMS)?.load()?;
        let program = object.progs_mut().find(|program| program.name() == name).context("no such XDP program")?;
        Ok(program.attach_xdp(if_nametoindex(interface)?.cast_signed())?)
    })
}

/// For the address of a random name.
pub(super) fn query(random: &mut fastrand::Rng) -> Vec<u8> {
    let label: [u8; 8] = std::array::from_fn(|_| random.lowercase() as u8);
    [&random.u16(..).to_be_bytes()[..], b"\x01\0\0\x01\0\0\0\0\0\0\x08", &label, b"\x07example\0\0\x01\0\x01"].concat()
}

fn check_one_answer(testbed: &Testbed, random: &mut fastrand::Rng) -> Result<()> {
    let client = testbed.terminals.namespace.enter(|| UdpSocket::bind((TERMINAL.v4, 0)))?;
    client.set_read_timeout(Some(Duration::from_secs(5)))?;
    let mut query = query(random);
    client.send_to(&query, (GATEWAY.v4, PORT))?;
    let mut answer = [0; 512];
    let len = client.recv(&mut answer).context("the proxy does not answer")?;
    query[2] |= 0x80;
    ensure!(answer[..len] == query, "the proxy's answer is not the server's");
    Ok(())
}

/// Answers a second.
fn measure(testbed: &Testbed, cpu: usize, options: &RateOptions) -> Result<f64> {
    let random = &mut fastrand::Rng::with_seed(53);
    check_one_answer(testbed, random)?;
    // Answers stop at the terminals' first check, so the proxy's core does not pay for the terminals' stack.
    let client = |number: u8| Host { mac: TERMINAL.sink().mac, ..Host::numbered(10 + number) };
    for host in (0..CLIENTS).map(client) {
        testbed.gateway.ip(&format!("neighbour add {} lladdr {} dev {TO_TERMINALS}", host.v4, host.mac_text()))?;
    }
    let mut frame =
        |_| client(random.u8(..CLIENTS)).udp_frame(&GATEWAY, false, [random.u16(1024..), PORT], &query(random));
    let frames: Arc<[Vec<u8>]> = (0..QUERIES).map(&mut frame).collect();
    best_rate(|offered| {
        let socket = RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)?;
        let frames = frames.clone();
        let duration = options.load_duration();
        let load = Task::spawn(Some(cpu), move |stop| send(&socket, &frames, offered, duration, stop));
        let rate = options.rate_of(|| frames_received(&testbed.terminals))?;
        let sent = load.stop()?;
        if offered.is_none() {
            warn_if_generator_was_the_limit(rate, sent);
        }
        Ok(rate)
    })
}

/// Sends at `rate` or flat out, and gives the rate that it reached.
fn send(
    socket: &RawSocket,
    frames: &[Vec<u8>],
    rate: Option<u64>,
    duration: Duration,
    stop: &AtomicBool,
) -> Result<f64> {
    let began = Instant::now();
    let mut sent = 0.0;
    for batch in frames.chunks(BATCH).cycle().take_while(|_| began.elapsed() < duration && !stop.load(Relaxed)) {
        while rate.is_some_and(|rate| sent > began.elapsed().as_secs_f64() * rate as f64) {}
        socket.send_many(batch)?;
        sent += batch.len() as f64;
    }
    Ok(sent / began.elapsed().as_secs_f64())
}
