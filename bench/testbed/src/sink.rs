//! Receivers that count a load: a tap that takes all it is sent, and a slow backend that does not.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use nix::sys::socket::{setsockopt, sockopt};

use crate::network::{BACKEND, End};
use crate::ring::Ring;
use crate::stamp::{self, Stamp};
use crate::tally::{Flow, Received, Tally};
use crate::task::{Task, wait_until};

/// A sink sleeps rather than polls, so that the forwarder's core never pays for waking it.
const NAP: Duration = Duration::from_micros(500);
/// A slow backend's socket buffer: room for several thousand small messages, as a tuned collector has.
const SOCKET_BUFFER: usize = 2 << 20;
/// How much lost time a slow backend makes up for after a stall.
const CATCH_UP: Duration = Duration::from_millis(20);

pub struct Sink {
    tally: Arc<Mutex<Tally>>,
    reader: Task<()>,
}

impl Sink {
    /// Counts the loads that the other end aims at this one by default.
    pub fn start(end: &End) -> Result<Self> {
        Self::start_on(end, None)
    }

    /// Like [`Self::start`], with the reader pinned. Latency comes from the kernel's timestamps, not the reader's.
    pub fn start_on(end: &End, cpu: Option<usize>) -> Result<Self> {
        let mut ring = end.namespace.enter(|| Ring::open(end.interface))?;
        let (mac, at_backend) = (end.host.sink().mac, end.host == BACKEND);
        Ok(Self::spawn(cpu, move |tally, stop| {
            let read = |ring: &mut Ring| {
                let mut tally = lock(tally);
                ring.read_block(|frame, time| {
                    if frame.starts_with(&mac) {
                        record_frame(&mut tally, frame, at_backend, time);
                    }
                })
            };
            while !stop.load(Ordering::Relaxed) {
                if !read(&mut ring) {
                    sleep(NAP);
                }
            }
            let (written, dropped) = ring.written_and_dropped()?;
            ensure!(dropped == 0, "the sink fell behind and lost {dropped} frames: give it a less busy CPU");
            wait_until("the sink's last frames", || {
                while ring.frames_read() < written && read(&mut ring) {}
                ring.frames_read() >= written
            })
        }))
    }

    /// A UDP socket on `port` that is read at `rate` messages a second, and overflows as any socket does. Latency
    /// runs until a message is read. A load reaches it with `to: Some(end.host)`.
    pub fn slow_backend(end: &End, port: u16, rate: u32, cpu: Option<usize>) -> Result<Self> {
        let turn = Duration::from_secs(1).checked_div(rate).context("a slow backend's rate must be above zero")?;
        let socket = end.namespace.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)))?;
        setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
        socket.set_nonblocking(true)?;
        Ok(Self::spawn(cpu, move |tally, stop| {
            let mut buffer = vec![0; 1 << 16];
            let mut next_turn = Instant::now();
            while !stop.load(Ordering::Relaxed) {
                let now = Instant::now();
                next_turn = next_turn.max(now - CATCH_UP);
                while next_turn <= now {
                    let (size, from) = match socket.recv_from(&mut buffer) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                        result => result?,
                    };
                    if let Some(stamp) = Stamp::read(&buffer[..size]) {
                        let terminal = SocketAddr::new(from.ip().to_canonical(), from.port());
                        lock(tally).record(&stamp, (terminal, port), stamp::now());
                    }
                    next_turn += turn;
                }
                sleep(turn.min(NAP));
            }
            Ok(())
        }))
    }

    fn spawn(cpu: Option<usize>, read: impl FnOnce(&Mutex<Tally>, &AtomicBool) -> Result<()> + Send + 'static) -> Self {
        let tally = Arc::new(Mutex::default());
        let shared = tally.clone();
        Self { tally, reader: Task::spawn(cpu, move |stop| read(&shared, stop)) }
    }

    /// Messages of one class so far. Live counts lag by some 10 ms.
    pub fn received(&self, class: u8) -> u64 {
        lock(&self.tally).received(class)
    }

    /// Messages of all classes so far.
    pub fn total(&self) -> u64 {
        lock(&self.tally).total()
    }

    /// Waits until this many messages have arrived in all.
    pub fn wait_for(&self, total: u64) -> Result<()> {
        wait_until(&format!("{total} messages"), || self.total() >= total)
            .with_context(|| format!("only {} arrived intact", self.total()))
    }

    /// Waits until nothing has arrived for a quarter of a second.
    pub fn wait_for_silence(&self) -> Result<()> {
        let mut latest = (self.total(), Instant::now());
        wait_until("messages to stop arriving", || {
            let total = self.total();
            if total != latest.0 {
                latest = (total, Instant::now());
            }
            latest.1.elapsed() > Duration::from_millis(250)
        })
    }

    /// Stops, and reports all that has arrived. It is an error if the tap itself lost a frame.
    pub fn finish(self) -> Result<Received> {
        self.reader.stop()?;
        Ok(lock(&self.tally).report())
    }
}

fn lock(tally: &Mutex<Tally>) -> MutexGuard<'_, Tally> {
    tally.lock().expect("the sink's reader does not panic")
}

fn record_frame(tally: &mut Tally, frame: &[u8], at_backend: bool, time: u64) {
    match intact_message(frame, at_backend) {
        Some((stamp, flow)) => tally.record(&stamp, flow, time),
        None => tally.record_damaged(Stamp::read(frame).map_or(0, |stamp| stamp.class)),
    }
}

fn intact_message(frame: &[u8], at_backend: bool) -> Option<(Stamp, Flow)> {
    let packet = SlicedPacket::from_ethernet(frame).ok()?;
    let TransportSlice::Udp(udp) = packet.transport? else { return None };
    let (header, payload) = (udp.to_header(), udp.payload());
    let (source, destination, checksum): (IpAddr, IpAddr, _) = match packet.net? {
        NetSlice::Ipv4(ip) => {
            let (source, destination) = (ip.header().source(), ip.header().destination());
            (source.into(), destination.into(), header.calc_checksum_ipv4_raw(source, destination, payload))
        }
        NetSlice::Ipv6(ip) => {
            let (source, destination) = (ip.header().source(), ip.header().destination());
            (source.into(), destination.into(), header.calc_checksum_ipv6_raw(source, destination, payload))
        }
        NetSlice::Arp(_) => return None,
    };
    let flow = match at_backend {
        true => ((source, header.source_port).into(), header.destination_port),
        false => ((destination, header.destination_port).into(), header.source_port),
    };
    Some((Stamp::read(payload).filter(|_| checksum == Ok(header.checksum))?, flow))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_anywhere_in_the_datagram_is_damage() {
        let payload = [b"ALARM".as_slice(), &Stamp { class: 2, sequence: 9, scheduled: 0 }.to_bytes()].concat();
        let mut frame = Vec::new();
        let builder = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 1], [192, 0, 2, 200], 64);
        builder.udp(40_000, 514).write(&mut frame, &payload).unwrap();
        let mut tally = Tally::default();
        record_frame(&mut tally, &frame, true, 0);
        let datagram = frame.len() - payload.len() - 8..frame.len();
        for index in datagram.clone() {
            let mut damaged = frame.clone();
            damaged[index] ^= 1;
            record_frame(&mut tally, &damaged, true, 0);
        }
        let all = tally.report().all();
        assert_eq!((all.received, all.damaged), (1, datagram.len() as u64));
    }
}
