//! A worker's transports, and which of them each engine's messages leave by.

use crate::memory::Pipeline;
use crate::plan::MAX_QUEUES;
use crate::transport::{BackendStatus, Egress, ReceiveCounters, Transport, UdpTransport, XskSockets, XskTransport};
use floodway_engine::{BATCH, Direction, Memory, Message, NO_LINK};
use std::ops::Range;
use std::os::fd::BorrowedFd;

#[derive(Clone, Copy, PartialEq, Eq)]
enum TransportId {
    /// The one that this backend's egress has.
    Egress(usize),
    Udp,
    Xsk(usize),
}

/// How one engine's messages leave in one direction.
#[derive(Clone, Copy)]
pub(super) struct TxPath {
    pub backend: usize,
    pub direction: Direction,
    transport: TransportId,
    /// Beside an AF_XDP socket, the UDP sockets take what has no link address.
    has_udp_fallback: bool,
}

impl TxPath {
    pub(super) fn is_xsk(self) -> bool {
        matches!(self.transport, TransportId::Xsk(_))
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Sent {
    pub messages: usize,
    pub frames: usize,
}

pub(super) struct Transports {
    /// By backend.
    pub egresses: Vec<Option<Box<dyn Egress>>>,
    pub udp: Option<UdpTransport>,
    sockets: Vec<XskTransport>,
    pub paths: Vec<TxPath>,
    /// Engines that share a transport or a pace take turns at going first.
    first_path: usize,
    /// A number that differs between workers.
    pub spread: usize,
    batch: Vec<Message>,
    fallback_batch: Vec<Message>,
    /// What the kernel dropped on sockets that have been replaced.
    dropped_before: u64,
}

/// A function of the fields, so that the batch can be borrowed beside the result.
#[inline]
fn find<'a>(
    id: TransportId,
    egresses: &'a mut [Option<Box<dyn Egress>>],
    udp: &'a mut Option<UdpTransport>,
    sockets: &'a mut [XskTransport],
) -> &'a mut dyn Transport {
    let transport: Option<&mut dyn Transport> = match id {
        TransportId::Egress(backend) => egresses[backend].as_mut().and_then(|egress| egress.transport()),
        TransportId::Udp => udp.as_mut().map(|udp| udp as _),
        TransportId::Xsk(socket) => Some(&mut sockets[socket]),
    };
    transport.expect("a path names a transport that is there")
}

impl Transports {
    pub(super) fn new(
        egresses: Vec<Option<Box<dyn Egress>>>,
        udp: Option<UdpTransport>,
        pipeline: &mut Pipeline,
    ) -> Self {
        let mut transports = Self {
            egresses,
            udp,
            sockets: Vec::new(),
            paths: Vec::new(),
            first_path: 0,
            spread: 0,
            batch: Vec::with_capacity(BATCH),
            fallback_batch: Vec::with_capacity(BATCH),
            dropped_before: 0,
        };
        transports.find_paths(pipeline);
        transports
    }

    #[inline]
    pub(super) fn each(&mut self, mut visit: impl FnMut(&mut dyn Transport)) {
        for egress in self.egresses.iter_mut().flatten() {
            if let Some(transport) = egress.transport() {
                visit(transport);
            }
        }
        if let Some(udp) = &mut self.udp {
            visit(udp);
        }
        for socket in &mut self.sockets {
            visit(socket);
        }
    }

    pub(super) fn egress(&mut self, backend: usize) -> Option<&mut dyn Egress> {
        self.egresses[backend].as_deref_mut()
    }

    /// They are readable when there is something to receive.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let of_egresses = self.egresses.iter().flatten().filter_map(|egress| egress.descriptor());
        let of_sockets = self.sockets.iter().filter_map(XskTransport::descriptor);
        self.udp.iter().map(UdpTransport::descriptor).chain(of_egresses).chain(of_sockets)
    }

    #[inline]
    pub(super) fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        let mut received = 0;
        self.each(|transport| received += transport.receive(pipeline, now));
        received
    }

    #[inline]
    pub(super) fn room(&mut self, path: TxPath) -> usize {
        let room = find(path.transport, &mut self.egresses, &mut self.udp, &mut self.sockets).room();
        self.udp.as_ref().filter(|_| path.has_udp_fallback).map_or(room, |udp| room.min(udp.room()))
    }

    /// Whether any path has a message to send, now or later.
    #[inline]
    pub(super) fn has_waiting(&self, pipeline: &mut Pipeline) -> bool {
        let mut due = |path: &TxPath| pipeline.engine(path.backend)?.0.due(path.direction);
        self.paths.iter().any(|path| due(path).is_some())
    }

    /// When a path that has room will next have a message to send. The time may have passed.
    pub(super) fn next_due(&mut self, pipeline: &mut Pipeline) -> Option<u64> {
        let mut earliest = None;
        for at in 0..self.paths.len() {
            let path = self.paths[at];
            let due = pipeline.engine(path.backend).and_then(|(engine, _)| engine.due(path.direction));
            if let Some(due) = due.filter(|_| self.room(path) > 0) {
                earliest = Some(due.min(earliest.unwrap_or(u64::MAX)));
            }
        }
        earliest
    }

    /// Sends at most one batch on each path.
    #[inline]
    pub(super) fn send(&mut self, pipeline: &mut Pipeline, now: u64) -> Sent {
        let mut sent = Sent::default();
        let first = self.first_path;
        for at in (first..self.paths.len()).chain(0..first) {
            let batch = self.send_batch(self.paths[at], pipeline, now);
            if batch.messages > 0 && sent.messages == 0 {
                self.first_path = if at + 1 < self.paths.len() { at + 1 } else { 0 };
            }
            sent.messages += batch.messages;
            sent.frames += batch.frames;
        }
        self.each(|transport| transport.flush(pipeline));
        sent
    }

    #[inline]
    fn send_batch(&mut self, path: TxPath, pipeline: &mut Pipeline, now: u64) -> Sent {
        let TxPath { backend, direction, .. } = path;
        let room = self.room(path);
        let is_own = matches!(path.transport, TransportId::Egress(_));
        let mut egress = self.egresses[backend].as_mut().filter(|_| direction == Direction::Receive);
        if let Some(egress) = egress.as_mut().filter(|_| is_own) {
            egress.note_sockets(&XskSockets(&mut self.sockets));
        }
        let gate = egress.zip(pipeline.engine(backend)).and_then(|(egress, (engine, _))| egress.gate(engine, now));
        let frames = match gate {
            Some(gate) => pipeline.dequeue_through(gate, backend, room, now, &mut self.batch),
            None => pipeline.dequeue(backend, direction, room, now, &mut self.batch),
        };
        let sent = Sent { messages: self.batch.len(), frames };
        if sent.messages == 0 {
            return sent;
        }
        if let Some(egress) = self.egresses[backend].as_mut().filter(|_| is_own) {
            egress.send_batch(pipeline, &mut self.batch, XskSockets(&mut self.sockets));
            return sent;
        }
        if let Some(udp) = self.udp.as_mut().filter(|_| path.has_udp_fallback) {
            let memory = &pipeline.frames.memory;
            self.fallback_batch.extend(self.batch.extract_if(.., |message| NO_LINK.starts(memory.message(message))));
            udp.send(pipeline, &mut self.fallback_batch);
        }
        find(path.transport, &mut self.egresses, &mut self.udp, &mut self.sockets).send(pipeline, &mut self.batch);
        sent
    }

    /// What a panic left half sent stays in the account as queued.
    pub(super) fn forget_batches(&mut self) {
        self.batch.clear();
        self.fallback_batch.clear();
    }

    pub(super) fn tick(&mut self, pipeline: &mut Pipeline, now: u64) {
        pipeline.each_engine(|engine, _| {
            if let Some(egress) = &mut self.egresses[engine.backend()] {
                egress.tick(engine, now);
            }
        });
        for socket in &mut self.sockets {
            socket.tick(pipeline);
        }
    }

    pub(super) fn statuses(&mut self, pipeline: &mut Pipeline, now: u64) -> Vec<Option<BackendStatus>> {
        let status = |(backend, egress): (usize, &mut Option<Box<dyn Egress>>)| {
            let pace = pipeline.engine(backend).and_then(|(engine, _)| engine.pace_report()).map(Into::into);
            Some(BackendStatus { pace, ..egress.as_mut()?.status(now) })
        };
        self.egresses.iter_mut().enumerate().map(status).collect()
    }

    pub(super) fn receive_counters(&mut self, pipeline: &mut Pipeline) -> ReceiveCounters {
        let kernel_dropped = self.dropped_before + self.udp.as_ref().map_or(0, UdpTransport::kernel_dropped);
        let mut sum = ReceiveCounters { kernel_dropped, frames_lent: 0 };
        for socket in &mut self.sockets {
            let counters = socket.tick(pipeline);
            sum.kernel_dropped += counters.kernel_dropped;
            sum.frames_lent += counters.frames_lent;
        }
        sum
    }

    pub(super) fn close_sockets(&mut self, ids: Range<usize>, pipeline: &mut Pipeline, now: u64) {
        for socket in self.sockets.iter_mut().filter(|socket| ids.contains(&socket.id())) {
            while socket.receive(pipeline, now) > 0 {}
            socket.flush(pipeline);
            socket.tick(pipeline);
            socket.close();
        }
        self.find_paths(pipeline);
    }

    pub(super) fn drop_unsent(&mut self, ids: Range<usize>, pipeline: &mut Pipeline) {
        for socket in self.sockets.iter_mut().filter(|socket| ids.contains(&socket.id())) {
            socket.drop_unsent(pipeline);
        }
    }

    #[allow(unsafe_code)]
    pub(super) fn replace_sockets(&mut self, ids: Range<usize>, sockets: Vec<XskTransport>, pipeline: &mut Pipeline) {
        for mut old in self.sockets.extract_if(.., |socket| ids.contains(&socket.id())) {
            self.dropped_before += old.tick(pipeline).kernel_dropped;
            // SAFETY: its device has new sockets, or has gone.
            unsafe { old.reclaim(pipeline) };
        }
        for mut socket in sockets {
            socket.tick(pipeline);
            self.sockets.push(socket);
        }
        self.sockets.sort_by_key(XskTransport::id);
        self.find_paths(pipeline);
    }

    pub(super) fn find_paths(&mut self, pipeline: &mut Pipeline) {
        self.paths.clear();
        self.first_path = 0;
        for backend in (0..self.egresses.len()).filter(|&backend| pipeline.engine(backend).is_some()) {
            let has_own = self.egress(backend).is_some_and(|egress| egress.transport().is_some());
            for direction in Direction::BOTH {
                let socket = self.choose_socket(backend, direction);
                let has_udp = self.udp.as_ref().is_some_and(|udp| udp.carries(backend, direction));
                let transport = match socket {
                    Some(socket) => TransportId::Xsk(socket),
                    None if direction == Direction::Receive && has_own => TransportId::Egress(backend),
                    None if has_udp => TransportId::Udp,
                    None => continue,
                };
                let has_udp_fallback = has_udp && socket.is_some();
                self.paths.push(TxPath { backend, direction, transport, has_udp_fallback });
            }
        }
    }

    /// An engine sends on one device, which keeps its flows in order. Engines are spread over a bond's members.
    fn choose_socket(&self, backend: usize, direction: Direction) -> Option<usize> {
        let mut candidates =
            Vec::from_iter((0..self.sockets.len()).filter(|&at| self.sockets[at].carries(backend, direction)));
        // A worker's first queue on a device is the one that is sure to have a TX ring.
        candidates.dedup_by_key(|&mut at| self.sockets[at].id() / MAX_QUEUES as usize);
        let up = Vec::from_iter(candidates.iter().filter(|&&at| self.sockets[at].is_up()));
        let turn = (backend + self.spread).checked_rem(up.len());
        turn.map(|turn| *up[turn]).or(candidates.first().copied())
    }
}
