//! An AF_XDP socket as a transport.
#![allow(unsafe_code)]

mod frame_set;
mod samples;
#[cfg(test)]
mod tests;
mod tx_limit;

pub(crate) use samples::DestinationMacSamples;

use super::{ReceiveCounters, Transport, Wakeup};
use crate::memory::Pipeline;
use af_xdp::{KickResult, Socket};
use floodway_engine::{BATCH, BackendSet, Direction, Frame, Memory, Message, Reason, finish_checksum};
use floodway_xdp::SharedState;
use frame_set::FrameSet;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use tx_limit::TxLimit;

/// Sent messages that the device has yet to complete. The TX and completion rings are this long.
pub(crate) const IN_FLIGHT: u32 = 1024;
/// The most batches that one call takes from the RX ring.
const MAX_BATCHES: usize = 64;
/// After so many drops in a row the link is taken to be down, until it has been checked.
const MAX_DROPS_IN_A_ROW: u32 = 4;
/// For how many nanoseconds after a message more are expected.
const BUSY_POLL_TIME: u64 = 2_000_000;
/// Nanoseconds between two samples of the MAC address that terminals send to.
const SAMPLE_GAP: u64 = 2_000_000;

/// How many frames a zero-copy driver keeps for itself, if `ethtool -g` gives its RX ring this size.
pub fn driver_frames(hardware_ring: u32) -> u32 {
    // mlx5 refills 64 frames at a time, all or nothing, so it gets two such lots to spare.
    hardware_ring + 128
}

/// What the workers and the thread that checks links tell each other of a port.
#[derive(Debug, Default)]
pub struct Carrier {
    /// Whether the link is up. Workers clear it on suspicion, because the kernel tells of a lost carrier up to a
    /// second late and meanwhile drops whatever it is given.
    pub up: AtomicBool,
    /// The kernel has unbound a socket for good, as its device went away, if only for a moment.
    pub unbound: AtomicBool,
    /// The link's speed, or 0 if that is unknown.
    pub megabits: AtomicU32,
    /// A socket has a NAPI id, which older kernels give it only with its first packet.
    pub has_napi: AtomicBool,
    /// The device's interrupts are deferred, so the workers are to run its driver.
    pub busy_polls: AtomicBool,
    /// The thread that checks links.
    pub monitor: OnceLock<Thread>,
}

impl Carrier {
    fn wake_monitor(&self) {
        self.monitor.get().inspect(|monitor| monitor.unpark());
    }
}

/// What a socket is for.
pub(crate) struct XskConfig {
    /// Tells it from the worker's other sockets: its queue's number in the XDP program.
    pub id: usize,
    /// The most messages that XDP may steer here before the worker takes any.
    pub ring: u32,
    /// Frames that the driver keeps for itself, 0 in copy mode. They are lent on top of `ring`.
    pub driver_frames: u32,
    /// Whether [`Socket::busy_poll`] was called, so that a NAPI id is worth asking for.
    pub may_busy_poll: bool,
    /// The driver needs a `poll` before a busy-polling `sendto`.
    pub polls_to_send: bool,
    /// The direction of what arrives. What leaves has the other.
    pub arriving: Direction,
    /// The backends whose messages leave by it.
    pub backends: BackendSet,
    pub carrier: Arc<Carrier>,
    /// None for rings in memory, which no XDP program steers to.
    pub xdp_queue: Option<XdpQueue>,
    /// Only on the terminals' port of a bridge.
    pub mac_samples: Option<DestinationMacSamples>,
}

/// The XDP program's count of the room in one RX ring.
pub(crate) struct XdpQueue {
    pub shared: SharedState,
    pub number: usize,
}

pub(crate) struct XskTransport {
    socket: Option<Socket>,
    config: XskConfig,
    /// The frames that the kernel has, to receive into and to send. It gives none back when a socket closes.
    lent: FrameSet,
    in_flight: FrameSet,
    tx_limit: TxLimit,
    /// Whether the last flush found as much in flight as may be.
    was_at_limit: bool,
    batch: Vec<Message>,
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
            tx_limit: TxLimit::new(),
            was_at_limit: false,
            batch: Vec::with_capacity(BATCH),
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
    }

    /// Gives the frames of a closed socket back.
    ///
    /// # Safety
    /// Its queue has been bound again, which the kernel allows only once it has let go of the frames.
    pub(crate) unsafe fn reclaim(self, pipeline: &mut Pipeline) {
        assert!(self.socket.is_none(), "only a closed socket gives its frames back");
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

    /// Lets XDP steer so many more messages here.
    #[inline]
    fn grant(&self, messages: u32) {
        if let Some(queue) = &self.config.xdp_queue {
            queue.shared.grant(queue.number, messages);
        } else if let Some(granted) = &self.granted {
            granted.store(granted.load(Relaxed).wrapping_add(messages), Relaxed);
        }
    }

    /// How many more messages may be in flight, at the link's present speed.
    #[inline]
    fn room_in_flight(&self) -> u32 {
        self.tx_limit.room(self.in_flight.len(), self.config.carrier.megabits.load(Relaxed))
    }

    pub(crate) fn is_up(&self) -> bool {
        self.config.carrier.up.load(Relaxed)
    }
}

impl Transport for XskTransport {
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        let busy_polls = self.config.carrier.busy_polls.load(Relaxed);
        let mut received = 0;
        for _ in 0..MAX_BATCHES {
            let Some(socket) = &mut self.socket else { break };
            let count = socket.receive(BATCH as u32, |packet| {
                // SAFETY: the RX ring names each lent frame once.
                let message = unsafe { pipeline.frames.memory.received(packet) };
                self.lent.remove(&message.frame);
                self.batch.push(message);
            });
            if count > 0 {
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
        self.was_at_limit = self.in_flight.len() > 0 && self.room_in_flight() == 0;
        let Some(socket) = self.socket.as_mut().filter(|_| self.in_flight.len() > 0) else { return };
        let carrier = &self.config.carrier;
        // A zero-copy driver also needs the kick to complete what it has sent.
        let needs_kick = carrier.up.load(Relaxed) && (socket.unsent() > 0 || socket.is_zero_copy());
        let kick = if needs_kick { socket.kick(self.config.polls_to_send) } else { Ok(KickResult::Done) };
        let dropped = if let Ok(KickResult::Dropped(address)) = kick { address } else { None };
        socket.complete(|address| {
            // SAFETY: the completion ring names each sent frame once.
            let frame = unsafe { pipeline.frames.memory.reclaim(address) };
            self.in_flight.remove(&frame);
            if Some(address) == dropped {
                self.drops_in_a_row += 1;
                pipeline.complete(frame, Err(Reason::SendFailed));
            } else {
                self.drops_in_a_row = 0;
                self.completed.push(frame);
            }
        });
        pipeline.complete_all(self.completed.drain(..), Ok(()));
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
            Some(_) if self.is_up() && self.in_flight.len() > 0 => Wakeup::Soon,
            _ => Wakeup::OnEvent,
        }
    }
}
