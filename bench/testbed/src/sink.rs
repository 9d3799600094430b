//! Receivers that count a load: by capturing frames, on a socket, or as a slow backend.

mod counter;
mod frames;
mod report;
mod service;
mod socket;

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};

use crate::network::{BACKEND, Endpoint};
use crate::packet::{PacketRing, RingCounts};
use crate::stamp;
use crate::task::{Task, wait_until};
use counter::ArrivalCounter;
use frames::{Datagram, PktgenDecoder, is_health_probe, record_message};

pub use report::{ArrivalStats, Latencies, SinkReport};
pub use service::{ListeningSocket, ReadPattern, UdpService};

/// A sink sleeps rather than polls, so that the forwarder's core never pays for waking it.
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// A slow backend's socket buffer: room for several thousand small messages, as a tuned collector has.
const SOCKET_BUFFER: usize = 2 << 20;

pub struct Sink {
    counter: Arc<Mutex<ArrivalCounter>>,
    reader: Task<()>,
}

impl Sink {
    /// Counts the loads that the other end aims at this one by default.
    pub fn start(end: &Endpoint) -> Result<Self> {
        Self::start_on(end, None)
    }

    /// Like [`Self::start`], with the reader pinned. Latency comes from the kernel's timestamps, not the reader's.
    pub fn start_on(end: &Endpoint, cpu: Option<usize>) -> Result<Self> {
        let mac = end.host.sink().mac;
        let at_backend = end.host == BACKEND;
        Self::capture(end, cpu, move |counter, frame, time| {
            if frame.starts_with(&mac) && !is_health_probe(frame) {
                record_message(counter, frame, Datagram::parse(frame), at_backend, time);
            }
            Ok(())
        })
    }

    /// Counts what is sent from now on to one of `backends`, among other traffic.
    pub fn on_the_way_to(end: &Endpoint, backends: Vec<SocketAddr>, cpu: Option<usize>) -> Result<Self> {
        let sink = Self::capture(end, cpu, move |counter, frame, time| {
            if let Some(datagram) = Datagram::parse(frame).filter(|datagram| backends.contains(&datagram.to)) {
                record_message(counter, frame, Some(datagram), true, time);
            }
            Ok(())
        });
        sink.map(Self::starting_now)
    }

    /// Counts the frames of the kernel's pktgen, whomever they are for.
    pub fn for_pktgen(end: &Endpoint, cpu: Option<usize>) -> Result<Self> {
        let mut pktgen = PktgenDecoder::default();
        Self::capture(end, cpu, move |counter, frame, time| pktgen.record(counter, frame, time))
    }

    fn starting_now(self) -> Self {
        lock(&self.counter).since = Some(stamp::now());
        self
    }

    /// Also counts what was sent before it began.
    pub fn with_stragglers(self) -> Self {
        lock(&self.counter).since = None;
        self
    }

    fn capture(
        end: &Endpoint,
        cpu: Option<usize>,
        mut record: impl FnMut(&mut ArrivalCounter, &[u8], u64) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let mut ring = end.namespace.enter(|| PacketRing::open(end.interface))?;
        if !end.is_ours {
            ring.set_promiscuous(end.interface)?;
        }
        Ok(Self::spawn(cpu, move |counter, stop| {
            let mut failure = None;
            let mut read = |ring: &mut PacketRing| {
                let mut counter = lock(counter);
                ring.read_block(|frame, time| {
                    if failure.is_none() {
                        failure = record(&mut counter, frame, time).err();
                    }
                })
            };
            while !stop.load(Ordering::Relaxed) {
                if !read(&mut ring) {
                    sleep(POLL_INTERVAL);
                }
            }
            let RingCounts { written, dropped } = ring.counts()?;
            ensure!(dropped == 0, "the sink fell behind and lost {dropped} frames: give it a less busy CPU");
            wait_until("the sink's last frames", || {
                while ring.frames_read() < written && read(&mut ring) {}
                ring.frames_read() >= written
            })?;
            failure.map_or(Ok(()), Err)
        }))
    }

    /// A UDP socket on `port` that is read at `rate` messages a second, and overflows as any socket does. Latency
    /// runs until a message is read. A load reaches it with `to: Some(end.host)`.
    pub fn slow_backend(end: &Endpoint, port: u16, rate: u32, cpu: Option<usize>) -> Result<Self> {
        ensure!(rate > 0, "a slow backend's rate must be above zero");
        let socket = end.namespace.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)))?;
        setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
        socket.set_nonblocking(true)?;
        Ok(Self::spawn(cpu, move |counter, stop| service::read(&socket, ReadPattern::Slow(rate), counter, stop)))
    }

    fn spawn(
        cpu: Option<usize>,
        read: impl FnOnce(&Mutex<ArrivalCounter>, &AtomicBool) -> Result<()> + Send + 'static,
    ) -> Self {
        let counter = Arc::new(Mutex::default());
        let shared = counter.clone();
        Self { counter, reader: Task::spawn(cpu, move |stop| read(&shared, stop)) }
    }

    /// Messages of one class so far. Live counts lag by some 10 ms.
    pub fn received(&self, class: u8) -> u64 {
        lock(&self.counter).received(class)
    }

    /// Messages of all classes so far.
    pub fn total(&self) -> u64 {
        lock(&self.counter).total()
    }

    /// Each class's latencies since the last call.
    pub fn take_recent(&self) -> Vec<(u8, Latencies)> {
        lock(&self.counter).take_recent()
    }

    /// Waits until this many messages have arrived in all.
    pub fn wait_for(&self, total: u64) -> Result<()> {
        wait_until(&format!("{total} messages"), || self.total() >= total)
            .with_context(|| format!("only {} arrived intact", self.total()))
    }

    /// Waits until nothing has arrived for a quarter of a second.
    pub fn wait_for_silence(&self) -> Result<()> {
        let mut last_total = self.total();
        let mut last_change = Instant::now();
        wait_until("messages to stop arriving", || {
            let total = self.total();
            if total != last_total {
                last_total = total;
                last_change = Instant::now();
            }
            last_change.elapsed() > Duration::from_millis(250)
        })
    }

    /// All that has arrived so far.
    pub fn report(&self) -> SinkReport {
        lock(&self.counter).report()
    }

    /// Stops, and reports all that has arrived. It is an error if the capture itself lost a frame.
    pub fn finish(self) -> Result<SinkReport> {
        self.reader.stop()?;
        Ok(lock(&self.counter).report())
    }
}

fn lock(counter: &Mutex<ArrivalCounter>) -> MutexGuard<'_, ArrivalCounter> {
    counter.lock().expect("the sink's reader does not panic")
}
