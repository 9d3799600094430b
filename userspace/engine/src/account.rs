//! What became of every message.

use crate::direction::PerDirection;
use hdrhistogram::Histogram;
use std::net::IpAddr;

/// Why a message was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Its priority was refused new frames.
    Inhibited,
    /// It gave way to the most urgent priority, or to a source that held little.
    Displaced,
    /// XDP dropped it to keep room in the RX ring.
    Shed,
    /// It outlived `max_age`.
    Expired,
    /// An operator asked for it.
    Discarded,
    /// The device, or whatever else takes the backend's messages, refused it.
    SendFailed,
    /// Its segment made room for a more urgent one.
    SpoolFull,
    SpoolDamaged,
    /// The gateway stopped before it could leave.
    Shutdown,
    /// It was damaged on its way to a server, NATS or a handler.
    BadChecksum,
    /// Its fragments never made a whole datagram.
    Incomplete,
    /// A rule drops it.
    Blocked,
}

impl Reason {
    pub const ALL: [Self; 12] = [
        Self::Inhibited,
        Self::Displaced,
        Self::Shed,
        Self::Expired,
        Self::Discarded,
        Self::SendFailed,
        Self::SpoolFull,
        Self::SpoolDamaged,
        Self::Shutdown,
        Self::BadChecksum,
        Self::Incomplete,
        Self::Blocked,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Inhibited => "inhibited",
            Self::Displaced => "displaced",
            Self::Shed => "shed",
            Self::Expired => "expired",
            Self::Discarded => "discarded",
            Self::SendFailed => "send_failed",
            Self::SpoolFull => "spool_full",
            Self::SpoolDamaged => "spool_damaged",
            Self::Shutdown => "shutdown",
            Self::BadChecksum => "bad_checksum",
            Self::Incomplete => "incomplete",
            Self::Blocked => "blocked",
        }
    }
}

/// The account of one backend, priority and direction: `offered = delivered + queued + swept + dropped`.
/// Each term is counted on its own, so the equation is a check.
#[derive(Clone, Debug)]
pub struct Account {
    pub offered: u64,
    pub delivered: u64,
    /// In memory: waiting, in flight, awaiting sync or returned.
    pub queued: u64,
    /// Synced, and only on disk.
    pub swept: u64,
    /// By [`Reason`].
    pub dropped: [u64; Reason::ALL.len()],
    pub inhibited: bool,
    /// Nanoseconds from arrival to leaving the chains.
    pub waited: Histogram<u64>,
    /// When the oldest message in the spool arrived.
    pub oldest_swept: Option<u64>,
}

impl Default for Account {
    fn default() -> Self {
        // Steps of 128 ns and two digits, up to a day and more, take 32 KiB.
        let waited = Histogram::new_with_bounds(128, 1 << 46, 2).expect("the bounds are valid");
        Self {
            offered: 0,
            delivered: 0,
            queued: 0,
            swept: 0,
            dropped: Default::default(),
            inhibited: false,
            waited,
            oldest_swept: None,
        }
    }
}

impl Account {
    pub fn balances(&self) -> bool {
        self.offered == self.delivered + self.queued + self.swept + self.dropped.iter().sum::<u64>()
    }

    /// Counts messages that were lost before any engine saw them.
    pub fn add_lost(&mut self, reason: Reason, messages: u64) {
        self.offered += messages;
        self.dropped[reason as usize] += messages;
    }

    /// Adds another engine's account of the same backend.
    pub fn merge(&mut self, other: &Self) {
        self.offered += other.offered;
        self.delivered += other.delivered;
        self.queued += other.queued;
        self.swept += other.swept;
        for (sum, dropped) in self.dropped.iter_mut().zip(other.dropped) {
            *sum += dropped;
        }
        self.inhibited |= other.inhibited;
        self.waited += &other.waited;
        self.oldest_swept = self.oldest_swept.into_iter().chain(other.oldest_swept).min();
    }
}

/// One group of terminals' part in a backend's receive chains.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SourceAccount {
    pub waiting: u64,
    /// Messages that were sent on, from memory or from disk.
    pub served: u64,
    /// Messages that were refused or displaced.
    pub refused: u64,
    /// Its highest waiting priority, and how many messages have it.
    pub indicator: Option<(usize, u64)>,
}

/// A source queue that holds many messages, named by the terminal of its oldest one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopTerminal {
    pub terminal: IpAddr,
    pub priority: usize,
    pub waiting: u32,
}

/// One engine at one instant.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub backend: usize,
    pub frames: u32,
    pub idle: u32,
    /// Frames that hold its messages. Floors may take it past `frames`.
    pub held: u32,
    pub paused: bool,
    /// By priority.
    pub accounts: Vec<PerDirection<Account>>,
    /// The unnamed terminals, then each named source.
    pub sources: Vec<SourceAccount>,
    /// Fullest first.
    pub top_terminals: Vec<TopTerminal>,
}
