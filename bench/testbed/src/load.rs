//! The load generator: what to send, and when.

use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::burst::{Burst, MAX_BURST};
use crate::network::{BACKEND, End, Host, TERMINAL};
use crate::sender::Sender;
use crate::stamp::{self, STAMP_SIZE, Stamp};
use crate::task::Task;

/// The last stretch before a message is due is spun, because a sleep overshoots.
const SPIN: Duration = Duration::from_micros(150);

/// One kind of message. Its payload is the prefix, then spaces, then the stamp.
#[derive(Clone, Debug)]
pub struct Class {
    /// What senders and sinks count it under. Loads that run at once should not share one.
    pub id: u8,
    /// Its part of the mix. Classes are interleaved as evenly as their weights allow.
    pub weight: u32,
    pub prefix: Vec<u8>,
    /// Bytes of UDP payload.
    pub size: usize,
    /// The backend's port: the destination of requests, the source of replies.
    pub port: u16,
    pub dscp: u8,
    /// Also chooses between IPv4 and IPv6.
    pub first_terminal: IpAddr,
    /// How many consecutive addresses take turns, a burst each.
    pub terminals: u32,
}

impl Class {
    /// Weight 1, from [`TERMINAL`] over IPv4 to port 514, in the shortest frame of at least 60 bytes.
    pub fn new(id: u8, prefix: impl Into<Vec<u8>>) -> Self {
        let prefix = prefix.into();
        let size = prefix.len().max(8) + STAMP_SIZE;
        Self { id, weight: 1, prefix, size, port: 514, dscp: 0, first_terminal: TERMINAL.v4.into(), terminals: 1 }
    }

    fn check(&self, mtu: u32) -> Result<()> {
        let Self { id, size, .. } = *self;
        let least = self.prefix.len() + STAMP_SIZE;
        let most = mtu as usize - if self.first_terminal.is_ipv4() { 28 } else { 48 };
        ensure!(size >= least, "class {id} needs a payload of at least {least} bytes for its prefix and stamp");
        ensure!(size <= most, "class {id} has {size} bytes of payload, but the link carries at most {most}");
        ensure!(self.terminals > 0, "class {id} needs at least one terminal");
        Ok(())
    }
}

/// A mix of classes. It ends when `count` messages are sent or `duration` is over, whichever comes first.
///
/// Running one switches checksum and segmentation offload off on the sending end, for good.
#[derive(Clone, Debug)]
pub struct Load {
    pub classes: Vec<Class>,
    /// Messages a second; `None` is flat out.
    pub rate: Option<u64>,
    pub count: u64,
    pub duration: Duration,
    /// The most messages in one system call, up to 64. At a rate, a burst holds only those that are due.
    pub burst: usize,
    pub cpu: Option<usize>,
    /// The veth queue to use; `None` goes by each flow's hash.
    pub queue: Option<u32>,
    /// The host whose own sockets are to get the messages; `None` aims at a [`crate::Sink`] on the other end.
    pub to: Option<Host>,
}

impl Load {
    /// Flat out for at most 30 seconds and 100 million messages.
    pub fn new(classes: impl Into<Vec<Class>>) -> Self {
        let (classes, count, duration) = (classes.into(), 100_000_000, Duration::from_secs(30));
        Self { classes, rate: None, count, duration, burst: MAX_BURST, cpu: None, queue: None, to: None }
    }

    /// Sends requests from the terminals' end, or replies from the backend's, and returns when done.
    pub fn run(self, from: &End) -> Result<Sent> {
        self.start(from)?.wait()
    }

    /// Like [`Self::run`], in the background.
    pub fn start(self, from: &End) -> Result<Task<Sent>> {
        self.classes.iter().try_for_each(|class| class.check(from.link.mtu))?;
        ensure!(self.rate != Some(0), "a load's rate must be above zero");
        ensure!((1..=MAX_BURST).contains(&self.burst), "a burst holds 1 to {MAX_BURST} messages");
        ensure!(self.count <= u32::MAX.into(), "a load has at most {} messages", u32::MAX);
        let mut generator = Generator::new(&self, from)?;
        let drops_before = from.transmit_drops()?;
        Ok(Task::spawn(self.cpu, move |stop| {
            let elapsed = generator.run(&self, stop)?;
            let link_dropped = generator.end.transmit_drops()? - drops_before;
            Ok(Sent { counts: generator.counts, target: self.rate, elapsed, link_dropped })
        }))
    }
}

/// What a load sent.
#[derive(Clone, Debug)]
pub struct Sent {
    counts: Vec<u64>,
    target: Option<u64>,
    pub elapsed: Duration,
    /// Frames of any sender that the end's own veth dropped meanwhile. They count as sent, yet met no forwarder.
    pub link_dropped: u64,
}

impl Sent {
    pub fn class(&self, id: u8) -> u64 {
        self.counts[usize::from(id)]
    }

    pub fn total(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Messages a second.
    pub fn rate(&self) -> f64 {
        self.total() as f64 / self.elapsed.as_secs_f64()
    }

    /// Whether the generator bounded the result: it missed its rate by over 1%, or went flat out and still had 90%
    /// of its messages delivered. Stalls alone lose a few percent, without any overload.
    pub fn was_the_limit(&self, delivered: u64) -> bool {
        match self.target {
            Some(target) => self.rate() < 0.99 * target as f64,
            None => delivered as f64 >= 0.9 * self.total() as f64,
        }
    }
}

struct Share {
    class: Class,
    burst: usize,
    /// How far the class is behind its weight. The one furthest behind goes next.
    credit: i64,
}

struct Generator {
    end: End,
    sender: Sender,
    shares: Vec<Share>,
    total_weight: i64,
    bursts: Vec<Burst>,
    counts: Vec<u64>,
}

impl Generator {
    fn new(load: &Load, end: &End) -> Result<Self> {
        let total_weight = load.classes.iter().map(|class| i64::from(class.weight)).sum();
        ensure!(total_weight > 0, "a load needs a class with a weight above zero");
        let to = load.to.unwrap_or(if end.host == BACKEND { TERMINAL } else { BACKEND }.sink());
        let mut bursts = Vec::<Burst>::new();
        let mut shares = Vec::new();
        for class in &load.classes {
            let burst = bursts.iter().position(|burst| burst.suits(class)).unwrap_or_else(|| {
                bursts.push(Burst::new(class, end.host, to));
                bursts.len() - 1
            });
            shares.push(Share { class: class.clone(), burst, credit: 0 });
        }
        let sender = Sender::open(end, load.queue)?;
        Ok(Self { end: end.clone(), sender, shares, total_weight, bursts, counts: vec![0; 256] })
    }

    fn run(&mut self, load: &Load, stop: &AtomicBool) -> Result<Duration> {
        let (start, epoch) = (Instant::now(), stamp::now());
        let mut sent = 0;
        loop {
            let elapsed = start.elapsed();
            if sent == load.count || elapsed >= load.duration || stop.load(Ordering::Relaxed) {
                return Ok(elapsed);
            }
            let due =
                |message: u64| load.rate.map_or(elapsed, |rate| Duration::from_nanos(message * 1_000_000_000 / rate));
            let last = load.count.min(sent + load.burst as u64);
            while sent < last && due(sent) <= elapsed {
                self.add(epoch + due(sent).as_nanos() as u64)?;
                sent += 1;
            }
            for burst in self.bursts.iter_mut().filter(|burst| !burst.is_empty()) {
                burst.flush(|headers, payloads| self.sender.send(headers, payloads))?;
            }
            if sent < load.count && due(sent) > elapsed + SPIN {
                std::thread::sleep(due(sent).min(load.duration).saturating_sub(start.elapsed() + SPIN));
            }
        }
    }

    fn add(&mut self, scheduled: u64) -> Result<()> {
        for share in &mut self.shares {
            share.credit += i64::from(share.class.weight);
        }
        let share = self.shares.iter_mut().max_by_key(|share| share.credit).expect("a load has a class");
        share.credit -= self.total_weight;
        let class = share.class.id;
        let sequence = self.end.sequences[usize::from(class)].fetch_add(1, Ordering::Relaxed);
        self.counts[usize::from(class)] += 1;
        let burst = &mut self.bursts[share.burst];
        burst.push(&share.class.prefix, &Stamp { class, sequence, scheduled });
        if burst.is_full() {
            burst.flush(|headers, payloads| self.sender.send(headers, payloads))?;
        }
        Ok(())
    }
}
