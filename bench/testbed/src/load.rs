//! The load generator: what to send, and when.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::batch::{Batch, MAX_BATCH, Sender};
use crate::client::Client;
use crate::network::{BACKEND, End, Host, TERMINAL};
use crate::sender::PacketSender;
use crate::stamp::{self, STAMP_SIZE, Stamp};
use crate::task::Task;

/// The last stretch before a message is due is spun, because a sleep overshoots.
const SPIN: Duration = Duration::from_micros(150);

/// Each class's next sequence number. It outlives a load, so that one sink can follow several.
#[derive(Clone)]
pub(crate) struct Sequences(Arc<[AtomicU32; 256]>);

impl Default for Sequences {
    fn default() -> Self {
        Self(Arc::new([const { AtomicU32::new(0) }; 256]))
    }
}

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
    /// How many consecutive addresses take turns, a batch each.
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
        ensure!(size <= most, "a payload has {size} bytes with its stamp, but the link carries at most {most}");
        ensure!(self.terminals > 0, "class {id} needs at least one terminal");
        Ok(())
    }
}

/// A mix of classes. It ends when `count` messages are sent or `duration` is over, whichever comes first.
///
/// Running one switches checksum and segmentation offload off on a testbed's sending end, for good.
#[derive(Clone, Debug)]
pub struct Load {
    pub classes: Vec<Class>,
    /// Messages a second; `None` is flat out.
    pub rate: Option<u64>,
    pub count: u64,
    pub duration: Duration,
    /// The most messages in one system call, up to 64. At a rate, a batch holds only those that are due.
    pub batch: usize,
    /// At a rate, so many messages are due at the same moment.
    pub burst: u64,
    pub cpu: Option<usize>,
    /// The veth queue to use; `None` goes by each flow's hash.
    pub queue: Option<u32>,
    /// The host whose own sockets are to get the messages; `None` aims at a [`crate::Sink`] on the other end.
    pub to: Option<Host>,
}

impl Load {
    /// Flat out for at most 30 seconds and 100 million messages.
    pub fn new(classes: impl Into<Vec<Class>>) -> Self {
        let classes = classes.into();
        let count = 100_000_000;
        let duration = Duration::from_secs(30);
        Self { classes, rate: None, count, duration, batch: MAX_BATCH, burst: 1, cpu: None, queue: None, to: None }
    }

    /// Sends requests from the terminals' end, or replies from the backend's, and returns when done.
    pub fn run(self, from: &End) -> Result<Sent> {
        self.start(from)?.wait()
    }

    /// Like [`Self::run`], in the background.
    pub fn start(self, from: &End) -> Result<Task<Sent>> {
        let to = self.to.unwrap_or(if from.host == BACKEND { TERMINAL } else { BACKEND }.sink());
        let sender = Box::new(PacketSender::open(from, to, self.queue)?);
        self.start_through(sender, from.sequences.clone(), from.link.mtu)
    }

    /// Like [`Self::start`], from an ordinary socket.
    pub fn start_from(self, client: &Client) -> Result<Task<Sent>> {
        self.start_through(client.sender()?, client.sequences.clone(), u16::MAX.into())
    }

    fn start_through(self, sender: Box<dyn Sender>, sequences: Sequences, mtu: u32) -> Result<Task<Sent>> {
        self.classes.iter().try_for_each(|class| class.check(mtu))?;
        ensure!(self.rate != Some(0) && self.burst > 0, "a load's rate and burst must be above zero");
        ensure!((1..=MAX_BATCH).contains(&self.batch), "a batch holds 1 to {MAX_BATCH} messages");
        ensure!(self.count <= u32::MAX.into(), "a load has at most {} messages", u32::MAX);
        let drops_before = sender.dropped()?;
        let mut generator = Generator::new(&self, sender, sequences)?;
        Ok(Task::spawn(self.cpu, move |stop| {
            let elapsed = generator.run(&self, stop)?;
            let link_dropped = generator.sender.dropped()? - drops_before;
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
    /// Frames of any sender that the end's own interface dropped meanwhile. They count as sent, yet met no forwarder.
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
            Some(target) => ((self.total() + 1) as f64) < 0.99 * target as f64 * self.elapsed.as_secs_f64(),
            None => delivered as f64 >= 0.9 * self.total() as f64,
        }
    }
}

struct Share {
    class: Class,
    batch: usize,
    /// How far the class is behind its weight. The one furthest behind goes next.
    credit: i64,
}

struct Generator {
    sender: Box<dyn Sender>,
    sequences: Sequences,
    shares: Vec<Share>,
    total_weight: i64,
    batches: Vec<Batch>,
    counts: Vec<u64>,
}

impl Generator {
    fn new(load: &Load, sender: Box<dyn Sender>, sequences: Sequences) -> Result<Self> {
        let total_weight = load.classes.iter().map(|class| i64::from(class.weight)).sum();
        ensure!(total_weight > 0, "a load needs a class with a weight above zero");
        let mut batches = Vec::<Batch>::new();
        let mut shares = Vec::new();
        for class in &load.classes {
            let batch = batches.iter().position(|batch| batch.suits(class)).unwrap_or_else(|| {
                batches.push(Batch::new(class));
                batches.len() - 1
            });
            shares.push(Share { class: class.clone(), batch, credit: 0 });
        }
        Ok(Self { sender, sequences, shares, total_weight, batches, counts: vec![0; 256] })
    }

    fn run(&mut self, load: &Load, stop: &AtomicBool) -> Result<Duration> {
        let start = Instant::now();
        let epoch = stamp::now();
        let mut sent = 0;
        loop {
            let elapsed = start.elapsed();
            if sent == load.count || elapsed >= load.duration || stop.load(Ordering::Relaxed) {
                return Ok(elapsed);
            }
            let due = |message: u64| {
                let at = |rate| Duration::from_nanos((message - message % load.burst) * 1_000_000_000 / rate);
                load.rate.map_or(elapsed, at)
            };
            let last = load.count.min(sent + load.batch as u64);
            while sent < last && due(sent) <= elapsed {
                self.add(epoch + due(sent).as_nanos() as u64)?;
                sent += 1;
            }
            self.batches.iter_mut().try_for_each(|batch| batch.flush(&mut *self.sender))?;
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
        let sequence = self.sequences.0[usize::from(class)].fetch_add(1, Ordering::Relaxed).into();
        self.counts[usize::from(class)] += 1;
        let batch = &mut self.batches[share.batch];
        batch.push(&share.class.prefix, &Stamp { class, sequence, scheduled });
        if batch.is_full() { batch.flush(&mut *self.sender) } else { Ok(()) }
    }
}
