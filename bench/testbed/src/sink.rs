//! Receivers that count a load: taps and a socket that take all they are sent, and a slow backend that does not.

use std::io::IoSliceMut;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned as Note, MsgFlags, SockaddrStorage, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeSpec;

use crate::frames::{Datagram, Pktgen, record_message};
use crate::network::{BACKEND, End};
use crate::ring::Ring;
use crate::service::{self, Habit};
use crate::stamp::{self, Stamp};
use crate::tally::{Latencies, Received, Tally};
use crate::task::{Task, wait_until};

/// A sink sleeps rather than polls, so that the forwarder's core never pays for waking it.
const NAP: Duration = Duration::from_micros(500);
/// A slow backend's socket buffer: room for several thousand small messages, as a tuned collector has.
const SOCKET_BUFFER: usize = 2 << 20;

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
        let mac = end.host.sink().mac;
        let at_backend = end.host == BACKEND;
        Self::tap(end, cpu, move |tally, frame, time| {
            if frame.starts_with(&mac) {
                record_message(tally, frame, Datagram::parse(frame), at_backend, time);
            }
            Ok(())
        })
    }

    /// Counts what is sent from now on to one of `backends`, among other traffic.
    pub fn on_the_way_to(end: &End, backends: Vec<SocketAddr>, cpu: Option<usize>) -> Result<Self> {
        let sink = Self::tap(end, cpu, move |tally, frame, time| {
            if let Some(datagram) = Datagram::parse(frame).filter(|datagram| backends.contains(&datagram.to)) {
                record_message(tally, frame, Some(datagram), true, time);
            }
            Ok(())
        });
        sink.map(Self::starting_now)
    }

    /// Counts the frames of the kernel's pktgen, whomever they are for.
    pub fn for_pktgen(end: &End, cpu: Option<usize>) -> Result<Self> {
        let mut pktgen = Pktgen::default();
        Self::tap(end, cpu, move |tally, frame, time| pktgen.record(tally, frame, time))
    }

    fn starting_now(self) -> Self {
        lock(&self.tally).since = Some(stamp::now());
        self
    }

    /// Also counts what was sent before it began.
    pub fn with_stragglers(self) -> Self {
        lock(&self.tally).since = None;
        self
    }

    fn tap(
        end: &End,
        cpu: Option<usize>,
        mut record: impl FnMut(&mut Tally, &[u8], u64) -> Result<()> + Send + 'static,
    ) -> Result<Self> {
        let mut ring = end.namespace.enter(|| Ring::open(end.interface))?;
        if !end.is_ours {
            ring.listen_to_all(end.interface)?;
        }
        Ok(Self::spawn(cpu, move |tally, stop| {
            let mut failure = None;
            let mut read = |ring: &mut Ring| {
                let mut tally = lock(tally);
                ring.read_block(|frame, time| {
                    if failure.is_none() {
                        failure = record(&mut tally, frame, time).err();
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
            })?;
            failure.map_or(Ok(()), Err)
        }))
    }

    /// Counts what is sent from now on and arrives at an ordinary socket: a load itself, or `answers` to it.
    pub fn on_socket(socket: UdpSocket, answers: bool, cpu: Option<usize>) -> Result<Self> {
        setsockopt(&socket, sockopt::ReceiveTimestampns, &true)?;
        // An answer's terminal is the address that it came to.
        match socket.local_addr()? {
            SocketAddr::V4(_) => setsockopt(&socket, sockopt::Ipv4PacketInfo, &answers)?,
            SocketAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &answers)?,
        }
        // Only root may go beyond `net.core.rmem_max`.
        setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20))
            .or_else(|_| setsockopt(&socket, sockopt::RcvBuf, &(64 << 20)))?;
        let port = socket.local_addr()?.port();
        let dropped_before = socket_drops(&socket)?;
        let sink = Self::spawn(cpu, move |tally, stop| {
            let mut buffer = vec![0; 1 << 16];
            let mut control = nix::cmsg_space!(TimeSpec, libc::in6_pktinfo);
            while !stop.load(Ordering::Relaxed) {
                let mut slices = [IoSliceMut::new(&mut buffer)];
                let flags = MsgFlags::MSG_DONTWAIT;
                let message = recvmsg::<SockaddrStorage>(socket.as_raw_fd(), &mut slices, Some(&mut control), flags);
                if matches!(message, Err(Errno::EAGAIN)) {
                    sleep(NAP / 5);
                    continue;
                }
                let message = message?;
                let size = message.bytes;
                let mut time = stamp::now();
                let mut terminal =
                    message.address.as_ref().and_then(socket_address).context("a datagram has a source")?;
                for note in message.cmsgs()? {
                    match note {
                        Note::ScmTimestampns(at) => time = Duration::from(at).as_nanos() as u64,
                        Note::Ipv4PacketInfo(to) => terminal.set_ip(to.ipi_addr.s_addr.to_ne_bytes().into()),
                        Note::Ipv6PacketInfo(to) => terminal.set_ip(to.ipi6_addr.s6_addr.into()),
                        _ => {}
                    }
                }
                Stamp::read(&buffer[..size]).inspect(|stamp| lock(tally).record(stamp, (terminal, port, size), time));
            }
            lock(tally).overflowed = socket_drops(&socket)?.wrapping_sub(dropped_before).into();
            Ok(())
        });
        Ok(sink.starting_now())
    }

    /// A UDP socket on `port` that is read at `rate` messages a second, and overflows as any socket does. Latency
    /// runs until a message is read. A load reaches it with `to: Some(end.host)`.
    pub fn slow_backend(end: &End, port: u16, rate: u32, cpu: Option<usize>) -> Result<Self> {
        ensure!(rate > 0, "a slow backend's rate must be above zero");
        let socket = end.namespace.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)))?;
        setsockopt(&socket, sockopt::RcvBufForce, &SOCKET_BUFFER)?;
        socket.set_nonblocking(true)?;
        Ok(Self::spawn(cpu, move |tally, stop| service::read(&socket, Habit::Slow(rate), tally, stop)))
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

    /// Each class's latencies since the last call.
    pub fn take_recent(&self) -> Vec<(u8, Latencies)> {
        lock(&self.tally).take_recent()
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

fn socket_address(address: &SockaddrStorage) -> Option<SocketAddr> {
    address.as_sockaddr_in().map(|&v4| v4.into()).or(address.as_sockaddr_in6().map(|&v6| v6.into()))
}

/// How many datagrams have found its buffer full.
#[allow(unsafe_code)]
fn socket_drops(socket: &UdpSocket) -> Result<u32> {
    let mut counts = [0_u32; libc::SK_MEMINFO_DROPS as usize + 1];
    let descriptor = socket.as_raw_fd();
    let mut size = size_of_val(&counts) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `counts`.
    Errno::result(unsafe {
        libc::getsockopt(descriptor, libc::SOL_SOCKET, libc::SO_MEMINFO, counts.as_mut_ptr().cast(), &mut size)
    })?;
    Ok(counts[libc::SK_MEMINFO_DROPS as usize])
}
