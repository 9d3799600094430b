//! A worker's way to a local service: its gate, the TAP device, and the check that messages have arrived.

use super::delivery::DeliveryTracker;
use super::gate::LocalGate;
use super::monitor::HostState;
use super::unranked::UnrankedWindow;
use crate::host::{KernelLookup, ReplySocket, UdpInCounter};
use crate::memory::Pipeline;
use crate::thread::PeriodicThread;
use crate::transport::{BackendStatus, Egress, Transport};
use crate::{Error, Result};
use floodway_engine::batch::MAX_RECORD;
use floodway_engine::{BATCH, Engine, Gate, Memory, Message, Rate};
use floodway_xdp::BackendPolicer;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// The most replies that one round of the worker's loop looks at.
const REPLIES_PER_ROUND: usize = 4 * BATCH;

pub(super) struct LocalEgress {
    backend: usize,
    host: Arc<HostState>,
    gate: LocalGate,
    tracker: DeliveryTracker,
    /// The service's replies leave through the kernel, and a rate that is learned needs to see them.
    replies: ReplySocket,
    /// A long message is written as one frame, so it does not depend on the kernel having room to reassemble it.
    datagram: Vec<u8>,
    /// It ends with the worker, which a stop waits for only so long.
    _monitor: PeriodicThread,
}

impl LocalEgress {
    pub(super) fn open(
        backend: usize,
        host: Arc<HostState>,
        monitor: PeriodicThread,
        policer: BackendPolicer,
    ) -> Result<Self> {
        let lookup = KernelLookup::open().map_err(Error::cannot("open a netlink socket"))?;
        let datagrams_read = UdpInCounter::open().map_err(Error::cannot("read /proc/net/snmp"))?;
        Ok(Self {
            backend,
            replies: ReplySocket::open(&host.ports).map_err(Error::cannot("open a packet socket"))?,
            gate: LocalGate::new(host.clone(), lookup, UnrankedWindow::new(policer)),
            tracker: DeliveryTracker::new(datagrams_read),
            datagram: Vec::with_capacity(MAX_RECORD),
            host,
            _monitor: monitor,
        })
    }
}

impl Transport for LocalEgress {
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        let (engine, _) = pipeline.engine(self.backend).expect("only an owner has an egress");
        for _ in 0..REPLIES_PER_ROUND {
            let Some(frame) = self.replies.receive() else { break };
            engine.note_reply(frame, now);
        }
        0
    }

    fn room(&self) -> usize {
        if self.host.is_ready() { BATCH.min(self.tracker.room()) } else { 0 }
    }

    fn send(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>) {
        self.tracker.prepare(self.gate.now());
        let mut written = 0;
        self.host.write_with(|tap| {
            for (message, cleared) in messages.iter_mut().zip(self.gate.cleared()) {
                let frame = if pipeline.frames.is_long(message) {
                    self.datagram.clear();
                    pipeline.frames.copy_datagram(message, &mut self.datagram);
                    &mut self.datagram
                } else {
                    pipeline.frames.memory.message_mut(message)
                };
                if !tap.write(frame, cleared.keeps_mac()) {
                    break;
                }
                written += 1;
            }
        });
        self.tracker.note_written(&mut self.gate, pipeline, messages, written);
    }

    fn flush(&mut self, pipeline: &mut Pipeline) {
        self.tracker.review(&mut self.gate, pipeline, self.host.is_ready());
        self.gate.end();
    }
}

impl Egress for LocalEgress {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        Some(self)
    }

    fn status(&mut self, _: u64) -> BackendStatus {
        self.gate.status(self.tracker.is_anything_read(self.gate.now()))
    }

    fn gate(&mut self, _: &mut Engine, now: u64) -> Option<&mut dyn Gate> {
        self.gate.begin(now);
        Some(&mut self.gate)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.replies.descriptor()
    }

    fn next_check(&self) -> Option<u64> {
        [self.gate.next_check(), self.gate.unranked.next_check(), self.tracker.next_check()].into_iter().flatten().min()
    }

    fn waits_for_process(&self) -> bool {
        self.gate.next_check().is_some()
    }

    fn tick(&mut self, engine: &Engine, _: u64) {
        self.host.is_paced.store(engine.is_paced(), Relaxed);
        if matches!(engine.rate(), Rate::Auto(_)) {
            self.replies.listen_on(self.host.index.load(Relaxed));
        } else {
            self.replies.stop_reading();
        }
        self.gate.tick(engine.lanes_in_use());
    }

    fn has_unconfirmed(&self) -> bool {
        self.tracker.next_check().is_some()
    }

    fn recall(&mut self, pipeline: &mut Pipeline) {
        self.tracker.close(&mut self.gate, pipeline);
    }
}
