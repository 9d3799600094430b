//! What is remembered of the requests that one server was sent, so that its replies find their terminals.
//!
//! The backend's owner writes the table. Any worker reads it, as a reply may come in on any queue.

use super::activity::{PortEvent, ServerActivity};
use crate::packet::{Envelope, LinkHeader, NO_LINK, Packet};
use foldhash::fast::FixedState;
use std::hash::BuildHasher;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};
use zerocopy::FromZeros;

const SLOTS: usize = 1 << 16;
/// With [`SourceAddress::Terminal`], a terminal is in one of so many slots.
const WAYS: usize = 4;
/// The slot after all others has the address that any terminal asked last.
const LATEST: usize = SLOTS;
/// A reader that meets a write so often gives up, as the writer may have lost its core.
const READ_TRIES: usize = 16;

/// Whose address a server sees.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceAddress {
    Terminal,
    Gateway,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    pub terminal: SocketAddr,
    /// Where the terminal sent its request, and so where replies must seem to come from.
    pub asked: SocketAddr,
    /// The link header of a reply.
    pub link: LinkHeader,
}

/// Both addresses, then the ports with the family.
pub(super) type FlowKey = [u64; 5];
type PackedFlow = [u64; 8];

impl Flow {
    #[inline]
    pub fn of(request: &Packet<'_>) -> Self {
        let Envelope { from, to, .. } = request.envelope();
        Self { terminal: from, asked: to, link: request.link_back() }
    }

    #[inline]
    pub(super) fn key(&self) -> FlowKey {
        let words = |address: IpAddr| match address {
            IpAddr::V4(address) => [0, address.to_bits().into()],
            IpAddr::V6(address) => [(address.to_bits() >> 64) as u64, address.to_bits() as u64],
        };
        let family: u64 = if self.terminal.is_ipv4() { 4 } else { 6 };
        let ports = family << 32 | u64::from(self.terminal.port()) << 16 | u64::from(self.asked.port());
        let [terminal, asked] = [self.terminal.ip(), self.asked.ip()].map(words);
        [terminal[0], terminal[1], asked[0], asked[1], ports]
    }

    #[inline]
    fn pack(&self) -> PackedFlow {
        let key = self.key();
        let link = self.link.to_words();
        std::array::from_fn(|at| if at < key.len() { key[at] } else { link[at - key.len()] })
    }

    /// None for an empty slot.
    #[inline]
    fn unpack([terminal_high, terminal_low, asked_high, asked_low, ports, link @ ..]: PackedFlow) -> Option<Self> {
        let address = |high: u64, low: u64| match ports >> 32 {
            4 => Some(IpAddr::from(Ipv4Addr::from_bits(low as u32))),
            6 => Some(Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).into()),
            _ => None,
        };
        Some(Self {
            terminal: (address(terminal_high, terminal_low)?, (ports >> 16) as u16).into(),
            asked: (address(asked_high, asked_low)?, ports as u16).into(),
            link: LinkHeader::from_words(link),
        })
    }

    /// The addresses and link header of a reply with `len` bytes of payload.
    #[inline]
    pub fn reply(&self, dscp: u8, len: usize) -> (Envelope, LinkHeader) {
        let envelope = Envelope { from: self.asked, to: self.terminal, dscp };
        (envelope, if envelope.fits_any_path(len) { self.link } else { NO_LINK })
    }
}

/// A flow behind a sequence lock.
#[derive(FromZeros)]
struct Slot {
    /// Odd during a write.
    version: AtomicU32,
    /// It only grows, whichever flow has the slot.
    answers: AtomicU32,
    words: [AtomicU64; 8],
}

impl Slot {
    #[inline]
    fn words(&self) -> PackedFlow {
        self.words.each_ref().map(|word| word.load(Relaxed))
    }

    #[inline]
    fn write(&self, flow: &Flow) {
        let words = flow.pack();
        if self.words.iter().zip(words).all(|(stored, word)| stored.load(Relaxed) == word) {
            return;
        }
        let version = self.version.load(Relaxed);
        self.version.store(version.wrapping_add(1), Relaxed);
        fence(Release);
        self.words.iter().zip(words).for_each(|(stored, word)| stored.store(word, Relaxed));
        self.version.store(version.wrapping_add(2), Release);
    }

    #[inline]
    fn read(&self) -> Option<Flow> {
        let try_read = |_| {
            let version = self.version.load(Acquire);
            let words = self.words();
            fence(Acquire);
            (version.is_multiple_of(2) && version == self.version.load(Relaxed)).then_some(words)
        };
        (0..READ_TRIES).find_map(try_read).and_then(Flow::unpack)
    }
}

pub struct FlowTable {
    /// With [`SourceAddress::Gateway`], by the gateway's port.
    slots: Box<[Slot]>,
    hasher: FixedState,
    /// None if each request goes to the port that its terminal used.
    server_port: Option<u16>,
}

impl FlowTable {
    /// Replies to terminals that it does not know come from `default_asked`, until any terminal has asked.
    pub fn new(server_port: Option<u16>, default_asked: SocketAddr, hash_key: u64) -> Self {
        let slots = <[Slot]>::new_box_zeroed_with_elems(SLOTS + 1).expect("there is memory for a flow table");
        let table = Self { slots, hasher: FixedState::with_seed(hash_key), server_port };
        table.set_latest(default_asked);
        table
    }

    /// The server's port for a request to `asked`.
    #[inline]
    pub fn server_port(&self, asked: SocketAddr) -> u16 {
        self.server_port.unwrap_or(asked.port())
    }

    /// Notes a request that keeps its terminal's address. `turn` chooses what it replaces, and should vary.
    #[inline]
    pub fn remember(&self, flow: &Flow, turn: usize) {
        let server_port = self.server_port(flow.asked);
        let ways = self.ways(flow.terminal, server_port);
        let own =
            ways.iter().find(|slot| slot.read().is_none_or(|it| self.is_between(&it, flow.terminal, server_port)));
        own.unwrap_or(&ways[turn % WAYS]).write(flow);
        self.set_latest(flow.asked);
    }

    /// The flow of a reply that the server sent to a terminal's own address.
    #[inline]
    fn of_terminal(&self, terminal: SocketAddr, server_port: u16) -> Option<Flow> {
        let mut known = self.ways(terminal, server_port).iter().filter_map(Slot::read);
        known.find(|flow| self.is_between(flow, terminal, server_port)).or_else(|| {
            // The request came before a restart, or by another gateway, or there was none.
            let mut asked = self.slots[LATEST].read()?.asked;
            if self.server_port.is_none() {
                asked.set_port(server_port);
            }
            (asked.is_ipv4() == terminal.is_ipv4()).then_some(Flow { terminal, asked, link: NO_LINK })
        })
    }

    /// The flow of a reply that came to one of the gateway's ports. It counts as answered.
    #[inline]
    pub fn answer(&self, port: u16) -> Option<Flow> {
        let slot = &self.slots[usize::from(port)];
        slot.answers.fetch_add(1, Relaxed);
        slot.read()
    }

    #[inline]
    pub(super) fn answers(&self, port: u16) -> u32 {
        self.slots[usize::from(port)].answers.load(Relaxed)
    }

    #[inline]
    pub fn get(&self, port: u16) -> Option<Flow> {
        self.slots[usize::from(port)].read()
    }

    #[inline]
    pub(super) fn set(&self, port: u16, flow: &Flow) {
        self.slots[usize::from(port)].write(flow);
    }

    #[inline]
    fn set_latest(&self, asked: SocketAddr) {
        self.slots[LATEST].write(&Flow { terminal: asked, asked, link: NO_LINK });
    }

    #[inline]
    fn is_between(&self, flow: &Flow, terminal: SocketAddr, server_port: u16) -> bool {
        flow.terminal == terminal && self.server_port(flow.asked) == server_port
    }

    #[inline]
    fn ways(&self, terminal: SocketAddr, server_port: u16) -> &[Slot] {
        let hash = self.hasher.hash_one((terminal.ip(), terminal.port(), server_port));
        &self.slots[hash as usize % (SLOTS / WAYS) * WAYS..][..WAYS]
    }
}

/// A server whose replies XDP steers.
#[derive(Clone)]
pub struct ReplySource {
    pub backend: usize,
    pub address: IpAddr,
    /// In order.
    pub ports: Vec<u16>,
    pub source: SourceAddress,
    pub flows: Arc<FlowTable>,
    pub activity: Arc<ServerActivity>,
}

impl ReplySource {
    #[inline]
    pub(crate) fn has_sent(&self, reply: &Packet<'_>) -> bool {
        reply.source() == self.address && self.ports.binary_search(&reply.source_port()).is_ok()
    }

    /// What a whole reply from this server becomes on its way to the terminal. If nothing, that is counted.
    #[inline]
    pub(crate) fn translate(&self, frame: &[u8]) -> Option<(Envelope, LinkHeader)> {
        let translated = Packet::verified(frame).and_then(|packet| {
            self.activity.note(PortEvent::Answer, packet.source_port());
            let Envelope { from, to, dscp } = packet.envelope();
            let flow = match self.source {
                SourceAddress::Terminal => self.flows.of_terminal(to, from.port())?,
                SourceAddress::Gateway => {
                    self.flows.answer(to.port()).filter(|flow| self.flows.server_port(flow.asked) == from.port())?
                }
            };
            let len = packet.payload().len();
            Some(flow.reply(dscp, len)).filter(|(envelope, _)| len <= envelope.capacity())
        });
        if translated.is_none() {
            self.activity.discarded_replies.fetch_add(1, Relaxed);
        }
        translated
    }
}
