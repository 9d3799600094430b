//! `compare echo`: an echo handler against a plain UDP server, alone and as a local backend. Each has one core, and a
//! load comes from another.

use std::io::{IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use floodway::{Config, Gateway, Message};
use floodway_testbed::{GATEWAY, Load, TERMINAL, TO_TERMINALS, Task, Testbed, TrafficClass, pin};
use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg, setsockopt, sockopt};

use super::rate::{RateOptions, frames_received, warn_if_generator_was_the_limit};
use super::{in_turn, print_rates};

const PORT: u16 = 514;
const BATCH: usize = 64;

#[derive(clap::Args)]
pub struct Options {
    /// The handler's `in_flight` [default: that of a config which leaves it out]
    #[arg(long)]
    in_flight: Option<u32>,
    #[command(flatten)]
    rate: RateOptions,
}

#[derive(Clone, Copy)]
enum EchoServer {
    Handler,
    Plain,
    Local,
}

pub fn run(options: &Options) -> Result<()> {
    let cpus = options.rate.cpus()?;
    let rates = in_turn(&[EchoServer::Handler, EchoServer::Plain, EchoServer::Local], options.rate.runs, |server| {
        let testbed = host()?;
        let _gateway = match server {
            EchoServer::Handler => Some(handler(&testbed, cpus.forwarder, options.in_flight)?),
            EchoServer::Plain => None,
            EchoServer::Local => Some(local(&testbed, cpus.forwarder)?),
        };
        if let EchoServer::Handler = server {
            return measure(&testbed, cpus.load, &options.rate);
        }
        let socket = testbed.gateway.enter(|| UdpSocket::bind((GATEWAY.v4, PORT)))?;
        let server = Task::spawn(Some(cpus.forwarder), move |stop| serve(&socket, stop));
        measure(&testbed, cpus.load, &options.rate).and_then(|rate| server.stop().map(|()| rate))
    })?;
    let names = ["floodway", "recvmmsg and sendmmsg", "the same, as a local backend"];
    print_rates(&names, &rates, "answers", options.rate.json);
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
fn measure(testbed: &Testbed, cpu: usize, options: &RateOptions) -> Result<f64> {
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
    let load = Load {
        cpu: Some(cpu),
        to: Some(GATEWAY),
        duration: options.load_duration(),
        ..Load::new([TrafficClass::new(0, "echo")])
    };
    let load = load.start(&testbed.terminals)?;
    let rate = options.rate_of(|| frames_received(&testbed.terminals))?;
    warn_if_generator_was_the_limit(rate, load.stop()?.rate());
    Ok(rate)
}
