//! An AF_XDP socket as a worker's line.
#![allow(unsafe_code)]

use super::bridged::Requests;
use super::line::{Line, Need, Tally};
use crate::memory::{self, Core};
use af_xdp::{Kick, Socket};
use fixedbitset::FixedBitSet;
use floodway_engine::{BATCH, Direction, Frame, Memory, Message, Reason, finish_checksum};
use floodway_xdp::Gauges;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// Sent messages that the device has yet to complete. The TX and completion rings are this long.
pub(super) const IN_FLIGHT: u32 = 1024;
/// The most batches that one visit takes from the RX ring.
const ROUNDS: usize = 64;
/// After so many drops in a row the link is taken to be down, until someone has looked.
const SUSPECT: u32 = 4;
/// For how many nanoseconds after a message more are expected.
const EXPECTANT: u64 = 2_000_000;
/// Nanoseconds between two samples of the MAC address that terminals send to.
const SAMPLE_GAP: u64 = 2_000_000;

/// Whether a port's link is up. Workers clear it on suspicion, because the kernel tells of a lost carrier up to a
/// second late and meanwhile drops whatever it is given.
#[derive(Debug, Default)]
pub(super) struct Carrier {
    pub up: AtomicBool,
    /// The kernel has unbound a socket for good, as its device went away, if only for a moment.
    pub unbound: AtomicBool,
    /// The thread that looks at links.
    pub watcher: std::sync::OnceLock<std::thread::Thread>,
}

/// Where a socket stands in the gateway.
#[derive(Clone)]
pub(super) struct Place {
    pub port: usize,
    /// Its queue's number in the XDP program.
    pub queue: usize,
    pub ring: u32,
    /// The direction of what arrives, and the set of backends whose messages leave in the other.
    pub arriving: Direction,
    pub backends: u64,
    pub carrier: Arc<Carrier>,
    pub gauges: Gauges,
    /// On the terminals' port of a bridge, who wants to know the MAC addresses that they send to.
    pub samples: Option<Arc<Requests>>,
}

pub(super) struct Wire {
    socket: Option<Socket>,
    place: Place,
    /// The frames that the kernel has. It gives none back when a socket closes, so we keep the ledger.
    lent: Ledger,
    in_flight: Ledger,
    batch: Vec<Message>,
    sent: Vec<Frame>,
    drops_in_a_row: u32,
    kernel_dropped: u64,
    last_arrival: u64,
    next_sample: u64,
    /// Frames that are yet to be lent without XDP being told. In zero-copy, what it sheds and passes arrives in our
    /// frames too, so if it could use them all up, the interface would go deaf whenever a worker hangs.
    to_withhold: u32,
}

struct Ledger {
    frames: FixedBitSet,
    len: u32,
}

impl Ledger {
    fn new(frames: usize) -> Self {
        Self { frames: FixedBitSet::with_capacity(frames), len: 0 }
    }

    #[inline]
    fn enter(&mut self, frame: &Frame) {
        self.frames.insert(frame.index() as usize);
        self.len += 1;
    }

    #[inline]
    fn strike(&mut self, frame: &Frame) {
        self.frames.remove(frame.index() as usize);
        self.len -= 1;
    }

    /// # Safety
    /// The kernel has let go of the frames.
    unsafe fn reclaim(self) -> impl Iterator<Item = Frame> {
        // SAFETY: each frame here was lent and has not come back.
        self.frames.into_ones().map(|index| unsafe { Frame::reclaim(index as u32) })
    }
}

impl Wire {
    pub(super) fn new(socket: Socket, place: Place, frames: usize) -> Self {
        let lent = Ledger::new(frames);
        let in_flight = Ledger::new(frames);
        Self {
            to_withhold: if socket.is_zero_copy() { place.ring / 8 } else { 0 },
            last_arrival: 0,
            next_sample: 0,
            socket: Some(socket),
            place,
            lent,
            in_flight,
            batch: Vec::with_capacity(BATCH),
            sent: Vec::with_capacity(IN_FLIGHT as usize),
            drops_in_a_row: 0,
            kernel_dropped: 0,
        }
    }

    /// Restocks the fill ring once it lacks `least` frames. Telling XDP costs its core a cache miss, hence the batching.
    #[inline]
    fn refill(&mut self, core: &mut Core, least: u32) {
        if self.place.ring - self.lent.len >= least
            && let Some(socket) = &mut self.socket
        {
            let wanted = (self.place.ring - self.lent.len).min(socket.fill_room());
            let mut filled = 0;
            while filled < wanted {
                let frames = core.frames.take_in_order(wanted - filled).inspect(|frame| self.lent.enter(frame));
                if frames.len() == 0 {
                    break;
                }
                filled += frames.len() as u32;
                // SAFETY: the frames are of this socket's UMEM, and their handles are given up.
                unsafe { socket.fill(frames.map(|frame| memory::address(frame.lend()))) };
            }
            let withheld = filled.min(self.to_withhold);
            self.to_withhold -= withheld;
            self.place.gauges.grant(self.place.queue, filled - withheld);
        }
    }

    fn is_up(&self) -> bool {
        self.place.carrier.up.load(Relaxed)
    }
}

impl Line for Wire {
    fn port(&self) -> Option<usize> {
        Some(self.place.port)
    }

    fn receive(&mut self, core: &mut Core, now: u64) -> u32 {
        let mut received = 0;
        for _ in 0..ROUNDS {
            let Some(socket) = &mut self.socket else { break };
            let count = socket.receive(BATCH as u32, |packet| {
                // SAFETY: the RX ring names each lent frame once.
                let message = unsafe { core.frames.memory.received(packet) };
                self.lent.strike(&message.frame);
                self.batch.push(message);
            });
            if count > 0 {
                self.last_arrival = now;
                if let Some(samples) = self.place.samples.as_ref().filter(|_| now >= self.next_sample) {
                    self.next_sample = now + SAMPLE_GAP;
                    samples.sample(core.frames.memory.message(&self.batch[0]));
                }
                // Now, while the headers are in the cache anyway.
                self.batch.iter_mut().for_each(|message| finish_checksum(core.frames.memory.message_mut(message)));
                core.receive(self.place.arriving, &mut self.batch, now);
            }
            // With busy polling the backlog is in the NIC, which drops blindly, so that is what must be emptied.
            let more = count == BATCH as u32
                || socket.wake(now.saturating_sub(self.last_arrival) < EXPECTANT) >= BATCH as u32 / 2;
            self.refill(core, (self.place.ring / 64).max(BATCH as u32));
            received += count;
            if !more {
                break;
            }
        }
        received
    }

    fn carries(&self, backend: usize, direction: Direction) -> bool {
        self.socket.is_some() && direction != self.place.arriving && self.place.backends >> backend & 1 != 0
    }

    fn room(&mut self, _: u64) -> usize {
        let socket = self.socket.as_ref().filter(|_| self.is_up());
        socket.map_or(0, |socket| {
            (BATCH as u32).saturating_sub(socket.unsent()).min(IN_FLIGHT - self.in_flight.len) as usize
        })
    }

    fn send(&mut self, core: &mut Core, messages: &mut Vec<Message>) {
        let socket = self.socket.as_mut().expect("a closed wire has no room");
        let packets = messages.drain(..).map(|message| {
            // After a wait in the chains it is out of the cache, and in copy mode the kernel is about to read it.
            core.frames.memory.prefetch(&message);
            self.in_flight.enter(&message.frame);
            memory::lend(message)
        });
        // SAFETY: the frames are of this socket's UMEM, and their handles are given up.
        unsafe { socket.transmit(packets) };
    }

    fn flush(&mut self, core: &mut Core) {
        let Some(socket) = self.socket.as_mut().filter(|_| self.in_flight.len > 0) else { return };
        let carrier = &self.place.carrier;
        // A zero-copy driver also needs the kick to complete what it has sent.
        let needs_kick = carrier.up.load(Relaxed) && (socket.unsent() > 0 || socket.is_zero_copy());
        let kick = if needs_kick { socket.kick() } else { Ok(Kick::Done) };
        let dropped = if let Ok(Kick::Dropped(address)) = kick { address } else { None };
        socket.complete(|address| {
            // SAFETY: the completion ring names each sent frame once.
            let frame = unsafe { memory::reclaim(address) };
            let lost = Some(address) == dropped;
            self.drops_in_a_row = if lost { self.drops_in_a_row + 1 } else { 0 };
            self.in_flight.strike(&frame);
            if lost { core.complete(frame, Err(Reason::SendFailed)) } else { self.sent.push(frame) }
        });
        core.complete_all(self.sent.drain(..), Ok(()));
        if kick.is_err() || self.drops_in_a_row >= SUSPECT {
            self.drops_in_a_row = 0;
            carrier.up.store(false, Relaxed);
            carrier.watcher.get().inspect(|watcher| watcher.unpark());
        }
    }

    fn need(&self) -> Need {
        match &self.socket {
            Some(socket) if self.is_up() && socket.unsent() > 0 => Need::Now,
            Some(_) if self.is_up() && self.in_flight.len > 0 => Need::Soon,
            _ => Need::Nothing,
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // `poll` also transmits, and would hide a drop.
        self.socket.as_ref().filter(|socket| socket.unsent() == 0).map(AsFd::as_fd)
    }

    fn tick(&mut self, core: &mut Core) -> Tally {
        self.refill(core, 1);
        if self.socket.as_ref().is_some_and(Socket::was_unbound) {
            self.place.carrier.unbound.store(true, Relaxed);
        }
        if let Some(Ok(statistics)) = self.socket.as_ref().map(Socket::statistics) {
            let lost =
                statistics.receive_dropped - std::mem::replace(&mut self.kernel_dropped, statistics.receive_dropped);
            self.place.gauges.grant(self.place.queue, lost as u32);
        }
        Tally { kernel_dropped: self.kernel_dropped, lent: self.lent.len }
    }

    fn close(&mut self) {
        self.socket = None;
    }

    fn reclaim(self: Box<Self>, core: &mut Core) {
        assert!(self.socket.is_none(), "only a closed wire gives its frames back");
        // SAFETY: the socket is closed, and its queue has been bound again, which the kernel allows only after that.
        let (lent, in_flight) = unsafe { (self.lent.reclaim(), self.in_flight.reclaim()) };
        lent.for_each(|frame| core.frames.free(frame));
        in_flight.for_each(|frame| core.complete(frame, Err(Reason::SendFailed)));
    }
}
