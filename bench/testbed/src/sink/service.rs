//! A UDP service that reads promptly, slowly or not at all, and counts a load across its own restarts.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};

use super::counter::{ArrivalCounter, FlowKey};
use super::report::SinkReport;
use crate::network::Namespace;
use crate::stamp::{self, Stamp};
use crate::task::{Task, wait_until};

/// The longest sleep between two reads.
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// How much lost time a slow reader makes up for after a stall.
const CATCH_UP: Duration = Duration::from_millis(20);

/// How a socket is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadPattern {
    Prompt,
    /// At so many messages a second.
    Slow(u32),
    /// For 2 ms, after each pause of this length.
    Bursty(Duration),
    Stuck,
}

/// What a service has read, on all of its sockets.
#[derive(Clone, Default)]
pub struct UdpService(Arc<Mutex<ArrivalCounter>>);

/// An open socket of a service. Dropping it closes the socket, with what is unread.
pub struct ListeningSocket(#[expect(dead_code, reason = "it is only dropped")] Task<()>);

impl UdpService {
    /// Binds a socket with `SO_REUSEPORT`. The kernel gives it twice `buffer`.
    pub fn listen(
        &self,
        namespace: &Namespace,
        address: SocketAddr,
        buffer: usize,
        pattern: ReadPattern,
    ) -> Result<ListeningSocket> {
        let socket = namespace.enter(|| Socket::new(Domain::for_address(address), Type::DGRAM, None))?;
        socket.set_reuse_port(true)?;
        socket.set_nonblocking(true)?;
        setsockopt(&socket, sockopt::RcvBufForce, &buffer)?;
        socket.bind(&address.into())?;
        let counter = self.0.clone();
        Ok(ListeningSocket(Task::spawn(None, move |stop| read(&socket.into(), pattern, &counter, stop))))
    }

    fn counter(&self) -> MutexGuard<'_, ArrivalCounter> {
        self.0.lock().expect("a reader does not panic")
    }

    /// Different messages of one class so far.
    pub fn received(&self, class: u8) -> u64 {
        self.counter().received(class)
    }

    pub fn wait_for(&self, class: u8, count: u64) -> Result<()> {
        wait_until(&format!("{count} messages of class {class}"), || self.received(class) >= count)
            .with_context(|| format!("only {} arrived", self.received(class)))
    }

    pub fn report(&self) -> SinkReport {
        self.counter().report()
    }
}

/// Reads a socket until `stop`. Latency runs until a message is read.
pub(crate) fn read(
    socket: &UdpSocket,
    pattern: ReadPattern,
    counter: &Mutex<ArrivalCounter>,
    stop: &AtomicBool,
) -> Result<()> {
    let port = socket.local_addr()?.port();
    let mut buffer = vec![0; 1 << 16];
    let mut read_one = || -> Result<bool> {
        let (size, from) = match socket.recv_from(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
            result => result?,
        };
        if let Some(stamp) = Stamp::read(&buffer[..size]) {
            let terminal = SocketAddr::new(from.ip().to_canonical(), from.port());
            let flow = FlowKey { terminal, backend_port: port, size };
            counter.lock().expect("a reader does not panic").record(&stamp, flow, stamp::now());
        }
        Ok(true)
    };
    let mut next_read = Instant::now();
    while !stop.load(Ordering::Relaxed) {
        let now = Instant::now();
        match pattern {
            ReadPattern::Prompt => {
                while now.elapsed() < CATCH_UP && read_one()? {}
                sleep(POLL_INTERVAL / 5);
            }
            ReadPattern::Slow(rate) => {
                let gap =
                    Duration::from_secs(1).checked_div(rate).context("a slow reader's rate must be above zero")?;
                next_read = next_read.max(now - CATCH_UP);
                while next_read <= now && read_one()? {
                    next_read += gap;
                }
                sleep(gap.min(POLL_INTERVAL));
            }
            ReadPattern::Bursty(pause) => {
                while now.elapsed() < Duration::from_millis(2) {
                    read_one()?;
                }
                sleep(pause);
            }
            ReadPattern::Stuck => sleep(CATCH_UP),
        }
    }
    Ok(())
}
