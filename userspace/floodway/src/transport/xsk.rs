//! An AF_XDP socket as a transport.
#![allow(unsafe_code)]

mod config;
mod frame_set;
mod long_sends;
mod samples;
#[cfg(test)]
mod tests;
mod tx_limit;

pub use config::{Carrier, driver_frames};
pub(crate) use config::{XdpQueue, XskConfig};
pub(crate) use samples::DestinationMacSamples;

use super::{ReceiveCounters, Transport, Wakeup};
use crate::memory::Pipeline;
use af_xdp::{Descriptor, KickResult, Socket};
use floodway_engine::{
    BATCH, Direction, Frame, MAX_JUMBO, MAX_MESSAGE, MAX_PARTS, Memory, Message, PartList, Reason, finish_checksum,
};
use frame_set::FrameSet;
use long_sends::{FrameLimits, LongSends};
use smallvec::SmallVec;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use tx_limit::TxLimit;

/// Sent frames that the device has yet to complete. The TX and completion rings are this long.
pub(crate) const IN_FLIGHT: u32 = 1024;
/// The most batches that one call takes from the RX ring.
const MAX_BATCHES: usize = 64;
/// After so many drops in a row the link is taken to be down, until it has been checked.
const MAX_DROPS_IN_A_ROW: u32 = 4;
/// For how many nanoseconds after a message more are expected.
const BUSY_POLL_TIME: u64 = 2_000_000;
/// Nanoseconds between two samples of the MAC address that terminals send to.
const SAMPLE_GAP: u64 = 2_000_000;
/// What a link carries beyond its MTU: the Ethernet header and one tag.
const LINK_HEADERS: usize = 18;

pub(crate) struct XskTransport {
    socket: Option<Socket>,
    config: XskConfig,
    /// The frames that the kernel has, to receive into and to send. It gives none back when a socket closes.
    lent: FrameSet,
    in_flight: FrameSet,
    long_sends: LongSends,
    tx_limit: TxLimit,
    /// Whether the last flush found as much in flight as may be.
    was_at_limit: bool,
    batch: Vec<Message>,
    /// The buffers that have come of a jumbo frame. A batch may end in the middle of one.
    jumbo: Option<PartList>,
    descriptors: Vec<Descriptor>,
    completed: Vec<Frame>,
    drops_in_a_row: u32,
    kernel_dropped: u64,
    last_arrival: u64,
    next_sample: u64,
    /// The driver's frames that are yet to be lent, without XDP being told. In zero-copy, what it sheds and passes
    /// arrives in our frames too, so if it could use them up, the NIC would drop blindly.
    to_withhold: u32,
    /// Counts the grants where there is no XDP program to take them.
    granted: Option<Arc<AtomicU32>>,
}

impl XskTransport {
    /// `frames` is the size of the socket's UMEM.
    pub(crate) fn new(socket: Socket, config: XskConfig, frames: usize) -> Self {
        Self {
            to_withhold: config.driver_frames,
            granted: None,
            socket: Some(socket),
            config,
            lent: FrameSet::new(frames),
            in_flight: FrameSet::new(frames),
            long_sends: LongSends::new(frames, IN_FLIGHT as usize),
            tx_limit: TxLimit::new(),
            was_at_limit: false,
            batch: Vec::with_capacity(BATCH),
            jumbo: None,
            descriptors: Vec::with_capacity(BATCH + MAX_PARTS as usize),
            completed: Vec::with_capacity(IN_FLIGHT as usize),
            drops_in_a_row: 0,
            kernel_dropped: 0,
            last_arrival: 0,
            next_sample: 0,
        }
    }

    /// For rings in memory: a count of the messages that XDP would have been allowed to steer here.
    pub(crate) fn count_grants(&mut self) -> Arc<AtomicU32> {
        self.granted.get_or_insert_default().clone()
    }

    pub(crate) fn id(&self) -> usize {
        self.config.id
    }

    /// Whether a backend's messages in this direction can leave by it.
    pub(crate) fn carries(&self, backend: usize, direction: Direction) -> bool {
        self.socket.is_some() && direction != self.config.arriving && self.config.backends.contains(backend)
    }

    /// Readable when there is something to receive.
    pub(crate) fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // `poll` also transmits, and would hide a drop.
        self.socket.as_ref().filter(|socket| socket.unsent() == 0)?.fd().ok()
    }

    /// Tops up the fill ring and reads the kernel's counters. Call it every few milliseconds.
    pub(crate) fn tick(&mut self, pipeline: &mut Pipeline) -> ReceiveCounters {
        self.refill(pipeline, 1);
        self.look_for_napi_id();
        if self.socket.as_ref().is_some_and(Socket::was_unbound) {
            self.config.carrier.unbound.store(true, Relaxed);
        }
        if let Some(Ok(statistics)) = self.socket.as_ref().map(Socket::statistics) {
            // XDP has counted these against the ring, where they never took a place.
            self.grant((statistics.receive_dropped - self.kernel_dropped) as u32);
            self.kernel_dropped = statistics.receive_dropped;
        }
        ReceiveCounters { kernel_dropped: self.kernel_dropped, frames_lent: self.lent.len() }
    }

    /// Lets go of the device. The kernel may still write to the frames that it was lent.
    pub(crate) fn close(&mut self) {
        self.socket = None;
    }

    /// Counts what a closed socket has not sent as dropped. Only for a link that is down: the kernel may still read
    /// those frames, and would send whatever they hold by then.
    pub(crate) fn drop_unsent(&mut self, pipeline: &mut Pipeline) {
        assert!(self.socket.is_none(), "an open socket may still complete its frames");
        let unsent = std::mem::replace(&mut self.in_flight, FrameSet::new(0));
        // SAFETY: no ring will name these frames again, and the kernel never writes a frame that it was given to send.
        unsafe { unsent.reclaim() }.for_each(|frame| pipeline.complete(frame, Err(Reason::SendFailed)));
        self.long_sends.abandon(pipeline);
    }

    /// Gives the frames of a closed socket back.
    ///
    /// # Safety
    /// Its queue has been bound again, which the kernel allows only once it has let go of the frames.
    pub(crate) unsafe fn reclaim(mut self, pipeline: &mut Pipeline) {
        assert!(self.socket.is_none(), "only a closed socket gives its frames back");
        self.long_sends.abandon(pipeline);
        if let Some(buffers) = self.jumbo {
            let cut_short = pipeline.frames.finish(buffers);
            pipeline.frames.free_message(cut_short.frame);
        }
        // SAFETY: the caller vouches for it.
        unsafe { self.lent.reclaim() }.for_each(|frame| pipeline.frames.free(frame));
        // SAFETY: as above.
        unsafe { self.in_flight.reclaim() }.for_each(|frame| pipeline.complete(frame, Err(Reason::SendFailed)));
    }

    fn look_for_napi_id(&self) {
        let carrier = &self.config.carrier;
        if !self.config.may_busy_poll || carrier.has_napi.load(Relaxed) {
            return;
        }
        if self.socket.as_ref().is_some_and(|socket| socket.can_busy_poll().unwrap_or(false)) {
            carrier.has_napi.store(true, Relaxed);
            carrier.wake_monitor();
        }
    }

    /// Restocks the fill ring once it lacks `least` frames. Telling XDP costs its core a cache miss, hence the batching.
    #[inline]
    fn refill(&mut self, pipeline: &mut Pipeline, least: u32) {
        let lacking = self.config.ring + self.config.driver_frames - self.lent.len();
        let Some(socket) = self.socket.as_mut().filter(|_| lacking >= least) else { return };
        let wanted = lacking.min(socket.fill_room());
        let chunk_size = pipeline.frames.memory.umem().chunk_size();
        let mut filled = 0;
        while filled < wanted {
            let frames = pipeline.frames.take_in_order(wanted - filled).inspect(|frame| self.lent.insert(frame));
            if frames.len() == 0 {
                break;
            }
            filled += frames.len() as u32;
            // SAFETY: the frames are of this socket's UMEM, and their handles are given up.
            unsafe { socket.fill(frames.map(|frame| chunk_size.address(frame.lend()))) };
        }
        let withheld = filled.min(self.to_withhold);
        self.to_withhold -= withheld;
        self.grant(filled - withheld);
    }

    /// Lets XDP steer into so many more frames here.
    #[inline]
    fn grant(&self, frames: u32) {
        if let Some(queue) = &self.config.xdp_queue {
            queue.shared.grant(queue.number, frames);
        } else if let Some(granted) = &self.granted {
            granted.store(granted.load(Relaxed).wrapping_add(frames), Relaxed);
        }
    }

    #[inline]
    fn frames_in_flight(&self) -> u32 {
        self.in_flight.len() + self.long_sends.frames()
    }

    /// Like [`send`](Transport::send), where some of the messages may be long.
    #[inline(never)]
    fn send_any(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>) {
        let mtu = self.config.carrier.mtu.load(Relaxed) as usize;
        let longest = if mtu == 0 { usize::MAX } else { mtu + LINK_HEADERS };
        let limits = FrameLimits { longest, takes_jumbo: self.config.takes_jumbo };
        for message in messages.drain(..) {
            if pipeline.frames.is_long(&message) {
                self.long_sends.add(message, limits, pipeline, &mut self.descriptors);
            } else {
                self.in_flight.insert(&message.frame);
                self.descriptors.push(pipeline.frames.memory.lend(message));
            }
        }
        let socket = self.socket.as_mut().expect("a closed socket has no room");
        // SAFETY: the frames are of this socket's UMEM. Their handles are given up, or kept unused until they complete.
        unsafe { socket.transmit(self.descriptors.drain(..).inspect(|part| self.tx_limit.add(part.len as u16))) };
    }

    /// How many more frames may be in flight, at the link's present speed.
    #[inline]
    fn room_in_flight(&self) -> u32 {
        self.tx_limit.room(self.frames_in_flight(), self.config.carrier.megabits.load(Relaxed))
    }

    pub(crate) fn is_up(&self) -> bool {
        self.config.carrier.up.load(Relaxed)
    }
}

/// A worker's AF_XDP sockets, for an egress that chooses an interface for each message.
pub struct XskSockets<'a>(pub(crate) &'a mut [XskTransport]);

impl XskSockets<'_> {
    /// The first queue of the interface, or of the first member of its bond that is up.
    fn position(&self, interface: usize) -> Option<usize> {
        self.0.iter().position(|it| it.config.interface == interface && it.socket.is_some() && it.is_up())
    }

    pub(crate) fn room(&self, interface: usize) -> usize {
        self.position(interface).map_or(0, |at| self.0[at].room())
    }

    pub(crate) fn on(&mut self, interface: usize) -> Option<&mut XskTransport> {
        self.position(interface).map(|at| &mut self.0[at])
    }
}

/// Makes one message of each jumbo frame's buffers. `continued` has a bit for each of `batch`, the last one's lowest.
/// `unfinished` has the buffers of a frame that runs over from one batch into the next.
#[cold]
fn join_buffers(batch: &mut Vec<Message>, continued: u64, unfinished: &mut Option<PartList>, pipeline: &mut Pipeline) {
    let buffers = SmallVec::<Message, BATCH>::from_iter(batch.drain(..));
    for (bit, buffer) in (0..buffers.len()).rev().zip(buffers) {
        if continued >> bit & 1 != 0 {
            *unfinished = Some(pipeline.frames.add_buffer(unfinished.take(), buffer));
        } else if unfinished.is_some() {
            let all = pipeline.frames.add_buffer(unfinished.take(), buffer);
            batch.push(pipeline.finish_jumbo(all));
        } else {
            batch.push(buffer);
        }
    }
}

impl Transport for XskTransport {
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        let busy_polls = self.config.carrier.busy_polls.load(Relaxed);
        let mut received = 0;
        for _ in 0..MAX_BATCHES {
            let Some(socket) = &mut self.socket else { break };
            let mut continued = 0;
            let count = socket.receive(BATCH as u32, |packet| {
                // SAFETY: the RX ring names each lent frame once.
                let message = unsafe { pipeline.frames.memory.received(packet) };
                self.lent.remove(&message.frame);
                self.batch.push(message);
                continued = continued << 1 | u64::from(packet.is_continued);
            });
            if continued != 0 || self.jumbo.is_some() {
                join_buffers(&mut self.batch, continued, &mut self.jumbo, pipeline);
            }
            if !self.batch.is_empty() {
                self.last_arrival = now;
                let memory = &mut pipeline.frames.memory;
                if let Some(samples) = self.config.mac_samples.as_ref().filter(|_| now >= self.next_sample) {
                    self.next_sample = now + SAMPLE_GAP;
                    samples.push(memory.message(&self.batch[0]));
                }
                // Now, while the headers are in the cache anyway.
                self.batch.iter_mut().for_each(|message| finish_checksum(memory.message_mut(message)));
                pipeline.receive(self.config.arriving, &mut self.batch, now);
            }
            // With busy polling the backlog is in the NIC, which drops blindly, so that is what must be emptied.
            let expects_more = now.saturating_sub(self.last_arrival) < BUSY_POLL_TIME;
            let has_more = count == BATCH as u32 || socket.wake(busy_polls && expects_more) >= BATCH as u32 / 2;
            self.refill(pipeline, (self.config.ring / 64).max(BATCH as u32));
            received += count;
            if !has_more {
                break;
            }
        }
        received
    }

    fn room(&self) -> usize {
        let Some(socket) = self.socket.as_ref().filter(|_| self.is_up()) else { return 0 };
        let in_tx_ring = (BATCH as u32).saturating_sub(socket.unsent());
        in_tx_ring.min(self.room_in_flight()) as usize
    }

    fn send(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>) {
        if pipeline.holds_long() {
            return self.send_any(pipeline, messages);
        }
        let socket = self.socket.as_mut().expect("a closed socket has no room");
        let packets = messages.drain(..).map(|message| {
            // After a wait in the chains it is out of the cache, and in copy mode the kernel is about to read it.
            pipeline.frames.memory.prefetch(&message);
            self.in_flight.insert(&message.frame);
            self.tx_limit.add(message.len);
            pipeline.frames.memory.lend(message)
        });
        // SAFETY: the frames are of this socket's UMEM, and their handles are given up.
        unsafe { socket.transmit(packets) };
    }

    fn flush(&mut self, pipeline: &mut Pipeline) {
        let has_in_flight = self.frames_in_flight() > 0;
        self.was_at_limit = has_in_flight && self.room_in_flight() == 0;
        let Some(socket) = self.socket.as_mut().filter(|_| has_in_flight) else { return };
        let carrier = &self.config.carrier;
        // A zero-copy driver also needs the kick to complete what it has sent.
        let needs_kick = carrier.up.load(Relaxed) && (socket.unsent() > 0 || socket.is_zero_copy());
        let kick = if needs_kick { socket.kick(self.config.polls_to_send) } else { Ok(KickResult::Done) };
        let dropped = if let Ok(KickResult::Dropped(address)) = kick { address } else { None };
        let chunk_size = pipeline.frames.memory.umem().chunk_size();
        let has_long = self.long_sends.frames() > 0;
        let completions = socket.complete(|address| {
            let is_dropped = Some(address) == dropped;
            if has_long && self.long_sends.take_completion(chunk_size.index(address), is_dropped) {
                return;
            }
            // SAFETY: the completion ring names each sent frame once.
            let frame = unsafe { pipeline.frames.memory.reclaim(address) };
            self.in_flight.remove(&frame);
            if is_dropped {
                pipeline.complete(frame, Err(Reason::SendFailed));
            } else {
                self.completed.push(frame);
            }
        });
        // A dropped packet is the last that a kick takes, so any other completion came before it.
        let most_per_packet = if has_long { (MAX_JUMBO / MAX_MESSAGE) as u32 } else { 1 };
        if completions > dropped.map_or(0, |_| most_per_packet) {
            self.drops_in_a_row = 0;
        }
        self.drops_in_a_row += u32::from(dropped.is_some());
        pipeline.complete_all(self.completed.drain(..), Ok(()));
        self.long_sends.complete(pipeline);
        if kick.is_err() || self.drops_in_a_row >= MAX_DROPS_IN_A_ROW {
            self.drops_in_a_row = 0;
            carrier.up.store(false, Relaxed);
            carrier.wake_monitor();
        }
    }

    fn wakeup(&self) -> Wakeup {
        match &self.socket {
            Some(socket) if self.is_up() && socket.unsent() > 0 => Wakeup::Now,
            // ice completes only once its queue is empty, so the link would idle for the rest of a sleep.
            Some(_) if self.is_up() && self.was_at_limit => Wakeup::Now,
            Some(_) if self.is_up() && self.frames_in_flight() > 0 => Wakeup::Soon,
            _ => Wakeup::OnEvent,
        }
    }
}
