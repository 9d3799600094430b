//! Clients that send requests at random times, whatever becomes of them, and match the answers.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodway_testbed::{Namespace, Task};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::socket::{MsgFlags, recv};

use super::tally::Tally;
use super::timeline::{Periods, Timeline};

/// Requests in a row, before answers get their turn.
const BATCH: usize = 64;
const MAX_DATAGRAM: usize = 2048;

pub trait Protocol: Send + 'static {
    /// `sequence` counts the requests of the socket that is bound to `from`.
    fn request(&mut self, from: SocketAddr, sequence: u32) -> Vec<u8>;
    /// What a request and its answer have in common.
    fn identifier(message: &[u8]) -> Option<u32>;
    fn is_success(request: &[u8], answer: &[u8]) -> bool;
}

struct Port {
    socket: UdpSocket,
    address: SocketAddr,
    sequence: u32,
}

struct Request {
    message: Vec<u8>,
    sent: Instant,
}

/// They never retransmit, so that every loss shows.
pub struct Clients<P> {
    protocol: P,
    server: SocketAddrV4,
    ports: Vec<Port>,
    epoll: Epoll,
    /// By the port's index and the identifier. Using an identifier again gives up on its last request.
    pending: HashMap<(usize, u32), Request>,
}

impl<P: Protocol> Clients<P> {
    /// Each of `addresses` sends from `ports` source ports.
    pub fn new(
        namespace: &Namespace,
        addresses: impl IntoIterator<Item = Ipv4Addr>,
        ports: usize,
        server: SocketAddrV4,
        protocol: P,
    ) -> Result<Self> {
        let addresses = Vec::from_iter(addresses).repeat(ports);
        let bind = |&address: &Ipv4Addr| {
            let socket = UdpSocket::bind((address, 0))?;
            Ok(Port { address: socket.local_addr()?, socket, sequence: 0 })
        };
        let ports: Vec<Port> = namespace.enter(|| addresses.iter().map(bind).collect::<Result<_>>())?;
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        for (port, index) in ports.iter().zip(0..) {
            epoll.add(&port.socket, EpollEvent::new(EpollFlags::EPOLLIN, index))?;
        }
        Ok(Self { protocol, server, ports, epoll, pending: HashMap::new() })
    }

    /// Sends requests all at once, to set the server up. Each must succeed.
    pub fn ask(&mut self, requests: &[Vec<u8>]) -> Result<()> {
        for request in requests {
            self.send(0, request.clone())?;
        }
        let deadline = Instant::now() + Duration::from_secs(10);
        while !self.pending.is_empty() {
            ensure!(Instant::now() < deadline, "the server does not answer, even without a storm");
            self.receive(|_| ())?;
        }
        Ok(())
    }

    /// Sends from the start of the run to its end, and then waits for the last answers.
    pub fn start_normal(self, rate: f64, timeline: Timeline) -> Task<Periods<Tally>> {
        Task::spawn(None, move |stop| self.run(rate, timeline.start..timeline.end, timeline, stop))
    }

    /// Goes on for up to `overtime` after the run's end, so that the last normal requests get no easier time.
    pub fn start_storm(self, rate: f64, timeline: Timeline, overtime: Duration) -> Task<Periods<Tally>> {
        Task::spawn(None, move |stop| self.run(rate, timeline.storm..timeline.end + overtime, timeline, stop))
    }

    fn run(mut self, rate: f64, span: Range<Instant>, timeline: Timeline, stop: &AtomicBool) -> Result<Periods<Tally>> {
        let mut tallies = Periods::from_fn(|period| Tally::new(timeline.span(period)));
        let mut random = fastrand::Rng::with_seed(rate.to_bits());
        let mut next_request = span.start;
        let mut next_expiry = span.start;
        while !stop.load(Relaxed) {
            let now = Instant::now();
            if now >= span.end && (self.pending.is_empty() || now >= span.end + timeline.timeout) {
                break;
            }
            for _ in 0..BATCH {
                if !(next_request..span.end).contains(&now) {
                    break;
                }
                let sent = self.send_next(random.usize(..self.ports.len()))?;
                tallies.whole.count_request(sent);
                tallies.settled.count_request(sent);
                // Exponential gaps make a Poisson process.
                next_request += Duration::from_secs_f64(-(1.0 - random.f64()).ln() / rate);
            }
            self.receive(|sent| {
                let answered = Instant::now();
                if answered - sent <= timeline.timeout {
                    tallies.whole.count_answer(sent, answered);
                    tallies.settled.count_answer(sent, answered);
                }
            })?;
            if now >= next_expiry {
                self.pending.retain(|_, request| now - request.sent <= timeline.timeout);
                next_expiry = now + timeline.timeout;
            }
        }
        Ok(tallies)
    }

    fn send_next(&mut self, index: usize) -> Result<Instant> {
        let port = &mut self.ports[index];
        port.sequence += 1;
        let message = self.protocol.request(port.address, port.sequence);
        self.send(index, message)
    }

    fn send(&mut self, index: usize, message: Vec<u8>) -> Result<Instant> {
        let identifier = P::identifier(&message).context("a request has no identifier")?;
        let sent = Instant::now();
        self.ports[index].socket.send_to(&message, self.server)?;
        self.pending.insert((index, identifier), Request { message, sent });
        Ok(sent)
    }

    /// Waits a millisecond at most. `on_success` is told when each answered request was sent.
    fn receive(&mut self, mut on_success: impl FnMut(Instant)) -> Result<()> {
        let mut events = [EpollEvent::empty(); BATCH];
        let ready = match self.epoll.wait(&mut events, 1_u8) {
            Err(Errno::EINTR) => 0,
            ready => ready?,
        };
        let mut buffer = [0; MAX_DATAGRAM];
        for index in events[..ready].iter().map(|event| event.data() as usize) {
            while let Ok(len) = recv(self.ports[index].socket.as_raw_fd(), &mut buffer, MsgFlags::MSG_DONTWAIT) {
                let answer = &buffer[..len];
                if let Some(identifier) = P::identifier(answer)
                    && let Some(request) = self.pending.get(&(index, identifier))
                    && P::is_success(&request.message, answer)
                {
                    on_success(request.sent);
                    self.pending.remove(&(index, identifier));
                }
            }
        }
        Ok(())
    }
}
