//! `compare echo`: an echo handler against a plain UDP server, alone and as a local backend. Each has one core, and a
//! load comes from another.

use std::io::{IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodway::{Config, Gateway, Message};
use floodway_testbed::{GATEWAY, Load, TERMINAL, TO_TERMINALS, Task, Testbed, TrafficClass, pin};
use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg, setsockopt, sockopt};

use super::{in_turn, print_rates};
use crate::cpus::Cpus;

const PORT: u16 = 514;
const BATCH: usize = 64;
const WARM_UP: Duration = Duration::from_millis(300);

#[derive(clap::Args)]
pub struct Options {
    /// The handler's `in_flight` [default: that of a config which leaves it out]
    #[arg(long)]
    in_flight: Option<u32>,
    /// The length of a run
    #[arg(long, default_value = "2s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Runs of each server
    #[arg(long, default_value = "5")]
    runs: NonZeroUsize,
    /// Cores for the load and the server [default: the first and the last]
    #[arg(long, value_name = "LOAD,SERVER")]
    cpus: Option<Cpus>,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy)]
enum EchoServer {
    Handler,
    Plain,
    Local,
}

pub fn run(options: &Options) -> Result<()> {
    let cpus = options.cpus.map_or_else(Cpus::choose, Ok)?;
    let rates = in_turn(&[EchoServer::Handler, EchoServer::Plain, EchoServer::Local], options.runs, |server| {
        let testbed = host()?;
        let _gateway = match server {
            EchoServer::Handler => Some(handler(&testbed, cpus.forwarder, options.in_flight)?),
            EchoServer::Plain => None,
            EchoServer::Local => Some(local(&testbed, cpus.forwarder)?),
        };
        if let EchoServer::Handler = server {
            return measure(&testbed, cpus.load, options.duration);
        }
        let socket = testbed.gateway.enter(|| UdpSocket::bind((GATEWAY.v4, PORT)))?;
        let server = Task::spawn(Some(cpus.forwarder), move |stop| serve(&socket, stop));
        measure(&testbed, cpus.load, options.duration).and_then(|rate| server.stop().map(|()| rate))
    })?;
    let names = ["floodway", "recvmmsg and sendmmsg", "the same, as a local backend"];
    print_rates(&names, &rates, "answers", options.json);
    Ok(())
}

/// One interface, without a bridge in the plain server's way.
fn host() -> Result<Testbed> {
    let testbed = Testbed::without_bridge()?;
    testbed.gateway.ip(&format!("neighbour add {} lladdr {} dev {TO_TERMINALS}", TERMINAL.v4, TERMINAL.mac_text()))?;
    Ok(testbed)
}

/// All its threads inherit the one core.
fn handler(testbed: &Testbed, cpu: usize, in_flight: Option<u32>) -> Result<Gateway> {
    let mut config = Config::builder().interface(TO_TERMINALS, ["any"]).handler("echo").udp_ports([PORT]);
    if let Some(in_flight) = in_flight {
        config = config.set("backend.in_flight", in_flight);
    }
    let config = config.priority("all").build()?;
    // A reply that fails is missing from the count.
    let echo = |message: Message| _ = message.reply(message.payload());
    testbed.gateway.enter(|| pin(cpu).and_then(|()| Ok(Gateway::with_handler(config, echo)?)))
}

/// It shares the server's core.
fn local(testbed: &Testbed, cpu: usize) -> Result<Gateway> {
    let config = Config::builder().set("terminals.interface", TO_TERMINALS).backend("echo").udp_ports([PORT]);
    let config = Config { socket: None, ..config.set("backend.local", true).priority("all").build()? };
    testbed.gateway.enter(|| pin(cpu).and_then(|()| Ok(Gateway::start(config)?)))
}

fn serve(socket: &UdpSocket, stop: &AtomicBool) -> Result<()> {
    socket.set_read_timeout(Some(Duration::from_millis(50)))?;
    setsockopt(socket, sockopt::RcvBufForce, &(4 << 20))?;
    let [mut incoming, mut outgoing] = [(); 2].map(|()| MultiHeaders::<SockaddrIn>::preallocate(BATCH, None));
    let mut buffers = vec![[0; 2048]; BATCH];
    let mut lengths = Vec::new();
    let mut senders = Vec::new();
    while !stop.load(Ordering::Relaxed) {
        let mut slices: Vec<_> = buffers.iter_mut().map(|buffer| [IoSliceMut::new(buffer)]).collect();
        let Ok(requests) = recvmmsg(socket.as_raw_fd(), &mut incoming, &mut slices, MsgFlags::MSG_WAITFORONE, None)
        else {
            continue;
        };
        for request in requests {
            lengths.push(request.bytes);
            senders.push(request.address);
        }
        let replies: Vec<_> =
            buffers.iter().zip(lengths.drain(..)).map(|(buffer, len)| [IoSlice::new(&buffer[..len])]).collect();
        sendmmsg(socket.as_raw_fd(), &mut outgoing, &replies, &senders, [], MsgFlags::empty())?;
        senders.clear();
    }
    Ok(())
}

/// Answers a second.
fn measure(testbed: &Testbed, cpu: usize, duration: Duration) -> Result<f64> {
    let terminals = &testbed.terminals.namespace;
    let interface = testbed.terminals.interface;
    let client = terminals.enter(|| UdpSocket::bind((TERMINAL.v4, 0)))?;
    let mut answer = [0; 8];
    client.set_read_timeout(Some(Duration::from_secs(5)))?;
    client.send_to(b"probe", (GATEWAY.v4, PORT))?;
    let len = client.recv(&mut answer).context("the server does not answer")?;
    ensure!(&answer[..len] == b"probe", "the server's answer is no echo");

    // Answers now stop at the terminals' first check, so the server's core does not pay for the terminals' stack.
    terminals.ip(&format!("link set {interface} address 02:00:00:00:02:01"))?;
    let answers = || {
        let table = terminals.enter(|| std::fs::read_to_string("/proc/thread-self/net/dev"))?;
        let row = table.lines().find_map(|row| row.trim_start().strip_prefix(interface)?.split_whitespace().nth(2));
        anyhow::Ok((row.context("the terminals' interface has no counters")?.parse::<f64>()?, Instant::now()))
    };
    let load = Load {
        cpu: Some(cpu),
        to: Some(GATEWAY),
        duration: duration + 4 * WARM_UP,
        ..Load::new([TrafficClass::new(0, "echo")])
    };
    let load = load.start(&testbed.terminals)?;
    std::thread::sleep(WARM_UP);
    let (before, began) = answers()?;
    std::thread::sleep(duration);
    let (after, ended) = answers()?;
    let rate = (after - before) / (ended - began).as_secs_f64();
    let offered = load.stop()?.rate();
    if rate > 0.9 * offered {
        eprintln!("warning: the generator was the limit, at {offered:.0} requests a second");
    }
    Ok(rate)
}
