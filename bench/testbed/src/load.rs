//! A load: what to send and how fast, and the report of what was sent.

mod batch;
mod class;
mod client;
mod generator;
mod headers;
mod packet_sender;

use std::time::Duration;

use anyhow::{Result, ensure};

use crate::network::{BACKEND, Endpoint, Host, TERMINAL};
use crate::stamp::SequenceCounters;
use crate::task::Task;
use batch::{BatchSender, MAX_BATCH};
use generator::LoadGenerator;
use packet_sender::PacketSender;

pub use class::TrafficClass;
pub use client::UdpClient;

/// A mix of classes. It ends when `count` messages are sent or `duration` is over, whichever comes first.
///
/// Running one switches checksum and segmentation offload off on a testbed's sending end, for good.
#[derive(Clone, Debug)]
pub struct Load {
    pub classes: Vec<TrafficClass>,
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
    pub fn new(classes: impl Into<Vec<TrafficClass>>) -> Self {
        let classes = classes.into();
        let count = 100_000_000;
        let duration = Duration::from_secs(30);
        Self { classes, rate: None, count, duration, batch: MAX_BATCH, burst: 1, cpu: None, queue: None, to: None }
    }

    /// Sends requests from the terminals' end, or replies from the backend's, and returns when done.
    pub fn run(self, from: &Endpoint) -> Result<SendReport> {
        self.start(from)?.wait()
    }

    /// Like [`Self::run`], in the background.
    pub fn start(self, from: &Endpoint) -> Result<Task<SendReport>> {
        let far_host = if from.host == BACKEND { TERMINAL } else { BACKEND };
        let to = self.to.unwrap_or(far_host.sink());
        let sender = Box::new(PacketSender::open(from, to, self.queue)?);
        self.start_through(sender, from.sequences.clone(), from.link.mtu)
    }

    /// Like [`Self::start`], from an ordinary socket.
    pub fn start_from(self, client: &UdpClient) -> Result<Task<SendReport>> {
        self.start_through(client.sender()?, client.sequences.clone(), u16::MAX.into())
    }

    fn start_through(
        self,
        sender: Box<dyn BatchSender>,
        sequences: SequenceCounters,
        mtu: u32,
    ) -> Result<Task<SendReport>> {
        self.classes.iter().try_for_each(|class| class.check(mtu))?;
        ensure!(self.rate != Some(0) && self.burst > 0, "a load's rate and burst must be above zero");
        ensure!((1..=MAX_BATCH).contains(&self.batch), "a batch holds 1 to {MAX_BATCH} messages");
        ensure!(self.count <= u32::MAX.into(), "a load has at most {} messages", u32::MAX);
        let drops_before = sender.dropped()?;
        let mut generator = LoadGenerator::new(&self, sender, sequences)?;
        Ok(Task::spawn(self.cpu, move |stop| {
            let elapsed = generator.run(&self, stop)?;
            let link_dropped = generator.sender.dropped()? - drops_before;
            Ok(SendReport { counts: generator.counts, target: self.rate, elapsed, link_dropped })
        }))
    }
}

/// What a load sent.
#[derive(Clone, Debug)]
pub struct SendReport {
    counts: Vec<u64>,
    target: Option<u64>,
    pub elapsed: Duration,
    /// Frames of any sender that the end's own interface dropped meanwhile. They count as sent, yet met no forwarder.
    pub link_dropped: u64,
}

impl SendReport {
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
