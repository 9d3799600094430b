//! The worker loop. The gateway, `replay` and the engine benchmark all run [`Worker::poll`].
//!
//! Times are in nanoseconds since 1970. They come in as arguments, so a simulation can bring its own clock.

mod sleep;
mod spool;
mod stopping;
mod threads;
mod transports;
mod xdp_updates;

pub(crate) use spool::SpoolSubmitter;
pub(crate) use threads::Workers;
pub(crate) use xdp_updates::XdpUpdates;

use crate::memory::Pipeline;
use crate::thread::FdWaker;
use crate::transport::{BackendStatus, Egress, ReceiveCounters, UdpTransport, XskTransport};
use floodway_engine::BATCH;
use floodway_engine::settings::Settings;
use std::any::Any;
use std::ops::Range;
use transports::{Sent, Transports};

/// The time between ticks, and so the longest sleep.
const TICK: u64 = 10_000_000;

/// What a worker is made of, beside its pipeline. AF_XDP sockets come and go with their devices, so they come later.
#[derive(Default)]
pub(crate) struct WorkerParts {
    /// By backend. Only a backend's owners have one.
    pub egresses: Vec<Option<Box<dyn Egress>>>,
    pub udp: Option<UdpTransport>,
    /// Without it, the engines' requests stay with them for the caller to answer.
    pub spool: Option<SpoolSubmitter>,
    pub xdp: Option<XdpUpdates>,
    /// By worker, to tell it of a hand-off.
    pub wakers: Vec<FdWaker>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct WorkerCounters {
    /// Messages from its own transports, and from other workers.
    pub received: u64,
    pub collected: u64,
    pub sent: u64,
    /// Time spent on messages, without spinning and sleeping.
    pub busy: u64,
}

/// What one [`Worker::poll`] has done.
#[derive(Clone, Copy, Debug)]
pub struct PollProgress {
    pub received: u32,
    pub sent: usize,
    pub has_more_to_sweep: bool,
}

impl PollProgress {
    pub fn is_idle(self) -> bool {
        self.received == 0 && self.sent == 0 && !self.has_more_to_sweep
    }
}

/// One pipeline, and the transports around it.
pub struct Worker {
    pub pipeline: Pipeline,
    pub(crate) counters: WorkerCounters,
    transports: Transports,
    spool: Option<SpoolSubmitter>,
    xdp: Option<XdpUpdates>,
    wakers: Vec<FdWaker>,
    /// The last time that it was given.
    now: u64,
    next_tick: u64,
    state: RunState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum RunState {
    Running,
    /// It has panicked twice, and only carries out commands.
    Broken,
    Exiting,
}

impl Worker {
    pub(crate) fn new(mut pipeline: Pipeline, parts: WorkerParts) -> Self {
        let WorkerParts { egresses, udp, spool, xdp, wakers } = parts;
        Self {
            transports: Transports::new(egresses, udp, &mut pipeline),
            pipeline,
            counters: WorkerCounters::default(),
            spool,
            xdp,
            wakers,
            now: 0,
            next_tick: 0,
            state: RunState::Running,
        }
    }

    /// One round of the loop, which starts at `now`. Each phase does a bounded amount of work.
    #[inline]
    pub fn poll(&mut self, now: u64, clock: impl FnMut() -> u64) -> PollProgress {
        self.now = now;
        let received = self.receive();
        let sent = if received > 0 { self.send_as_long_as_received(clock) } else { self.send().messages };
        let has_more_to_sweep = self.sweep();
        if now >= self.next_tick {
            self.tick(now);
        }
        PollProgress { received, sent, has_more_to_sweep }
    }

    /// Empties the RX rings and the hand-off, so that whatever is most urgent is there to be chosen.
    #[inline]
    fn receive(&mut self) -> u32 {
        let received = self.transports.receive(&mut self.pipeline, self.now);
        self.pipeline.follow_early_fragments(self.now);
        for owner in self.pipeline.hand_off().iter() {
            self.wakers[owner].wake();
        }
        let collected = self.pipeline.collect();
        self.counters.received += u64::from(received);
        self.counters.collected += u64::from(collected);
        received + collected
    }

    /// So a flood that the worker cannot keep up with leaves it half its time to send, and is shed in XDP.
    #[inline]
    fn send_as_long_as_received(&mut self, mut clock: impl FnMut() -> u64) -> usize {
        let began = std::mem::replace(&mut self.now, clock());
        let until = self.now + (self.now - began);
        let mut sent = 0;
        loop {
            let batch = self.send();
            sent += batch.messages;
            if batch.frames < BATCH || !self.transports.has_waiting(&mut self.pipeline) {
                return sent;
            }
            self.now = clock();
            if self.now >= until {
                return sent;
            }
        }
    }

    /// Sends at most one batch on each transport.
    #[inline]
    fn send(&mut self) -> Sent {
        let sent = self.transports.send(&mut self.pipeline, self.now);
        self.counters.sent += sent.messages as u64;
        sent
    }

    #[inline]
    fn sweep(&mut self) -> bool {
        let mut has_more = false;
        self.pipeline.each_engine(|engine, frames| {
            has_more |= engine.sweep(frames);
            if let Some(spool) = &self.spool {
                spool.submit_requests(engine);
            }
        });
        has_more
    }

    fn tick(&mut self, now: u64) {
        self.next_tick = now + TICK;
        if let Some(xdp) = &self.xdp {
            xdp.publish(&mut self.pipeline, now);
        }
        self.pipeline.tick(now);
        self.transports.tick(&mut self.pipeline, now);
        self.sweep();
    }

    pub(crate) fn now(&self) -> u64 {
        self.now
    }

    /// When expiry and the sweep monitor are next due.
    pub fn next_tick(&self) -> u64 {
        self.next_tick
    }

    /// Its egress for a backend, if it has one of this type.
    pub fn egress<T: Egress>(&mut self, backend: usize) -> Option<&mut T> {
        let egress: &mut dyn Any = self.transports.egress(backend)?;
        egress.downcast_mut()
    }

    /// By backend, what this worker knows of whether it is up.
    pub(crate) fn statuses(&mut self) -> Vec<Option<BackendStatus>> {
        self.transports.statuses(&mut self.pipeline, self.now)
    }

    pub fn receive_counters(&mut self) -> ReceiveCounters {
        let mut counters = self.transports.receive_counters(&mut self.pipeline);
        counters.kernel_dropped += self.pipeline.strays();
        counters
    }

    pub(crate) fn retune(&mut self, settings: &Settings) {
        self.pipeline.each_engine(|engine, _| engine.retune(settings));
        self.transports.tick(&mut self.pipeline, self.now);
        // XDP hears of a new rate then.
        self.next_tick = 0;
    }

    /// Closes sockets that XDP no longer steers to, after taking what they have received.
    pub(crate) fn close_sockets(&mut self, ids: Range<usize>) {
        self.transports.close_sockets(ids, &mut self.pipeline, self.now);
    }

    /// The same for a device that is down and may never be back. What it has not sent is dropped.
    pub(crate) fn abandon_sockets(&mut self, ids: Range<usize>) {
        self.close_sockets(ids.clone());
        self.transports.drop_unsent(ids, &mut self.pipeline);
    }

    /// Takes on newly bound sockets in place of closed ones, and stocks their rings.
    pub(crate) fn replace_sockets(&mut self, ids: Range<usize>, sockets: Vec<XskTransport>) {
        self.transports.replace_sockets(ids, sockets, &mut self.pipeline);
    }

    /// Sends on devices that are up. Workers with different values of `spread` prefer different ones.
    pub(crate) fn choose_sockets(&mut self, spread: usize) {
        self.transports.spread = spread;
        self.transports.find_paths(&mut self.pipeline);
    }

    #[cfg(test)]
    pub(crate) fn replace_egress(&mut self, backend: usize, egress: Box<dyn Egress>) {
        self.transports.egresses[backend] = Some(egress);
    }
}
