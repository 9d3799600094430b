//! Whether what was written has reached a socket.
//!
//! Mostly it is seen there. An empty socket has a quick reader or gets nothing, and the count of the datagrams that
//! this host has read tells which.

use super::gate::{ClearedRequest, LocalGate};
use crate::backend::outage::ProbeTiming;
use crate::host::{SocketBuffer, UdpInCounter};
use crate::memory::Pipeline;
use floodway_engine::{BATCH, Frame, Message};
use smallvec::SmallVec;
use std::net::SocketAddr;

/// The most messages that wait for a sign of their arrival.
const UNCONFIRMED: usize = 512;
/// So many in a row must vanish for an outage. Fewer are taken for a firewall's choice.
const VANISHED_FOR_OUTAGE: u32 = 32;
/// In nanoseconds, like all that follow. How often the count is read while messages wait for it.
const COUNT_GAP: u64 = 1_000_000;
/// A count that is older than this may have risen for other reasons.
const COUNT_TRUST: u64 = 100_000_000;
/// How long a message may take to show, and how long NAT may take to answer.
const ARRIVAL_TIMEOUT: u64 = 50_000_000;
const NAT_TIMEOUT: u64 = 1_000_000_000;
const PROBES: ProbeTiming = ProbeTiming { verdict: 20_000_000, retry: 200_000_000 };
/// A host that has read nothing for this long is not reading.
const QUIET: u64 = 5_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ArrivalState {
    Arrived,
    Unknown,
    /// Its address or socket has gone.
    Missed,
}

/// A socket before and after a batch, unless it has closed.
type BufferChange = Option<(SocketBuffer, SocketBuffer)>;

struct UnconfirmedMessage {
    frame: Frame,
    cleared: ClearedRequest,
    /// Where NAT was thought to take it.
    real: SocketAddr,
    written: u64,
}

pub(super) struct DeliveryTracker {
    /// Oldest first.
    unconfirmed: Vec<UnconfirmedMessage>,
    datagrams_read: UdpInCounter,
    /// The count, when it was read, and when it had last risen.
    count: u64,
    counted: u64,
    rose: u64,
    is_closed: bool,
}

impl DeliveryTracker {
    pub(super) fn new(datagrams_read: UdpInCounter) -> Self {
        let unconfirmed = Vec::with_capacity(UNCONFIRMED);
        Self { unconfirmed, datagrams_read, count: 0, counted: 0, rose: 0, is_closed: false }
    }

    pub(super) fn room(&self) -> usize {
        if self.is_closed { 0 } else { UNCONFIRMED - self.unconfirmed.len() }
    }

    pub(super) fn next_check(&self) -> Option<u64> {
        (!self.unconfirmed.is_empty()).then_some(self.counted + COUNT_GAP)
    }

    /// Reads the count, and says whether it has risen.
    fn recount(&mut self, now: u64) -> bool {
        let count = self.datagrams_read.count();
        let has_risen = std::mem::replace(&mut self.count, count) != count;
        self.counted = now;
        if has_risen {
            self.rose = now;
        }
        has_risen
    }

    pub(super) fn is_anything_read(&mut self, now: u64) -> bool {
        self.prepare(now);
        now < self.rose + QUIET
    }

    /// Call it before writing.
    pub(super) fn prepare(&mut self, now: u64) {
        if self.unconfirmed.is_empty() && now > self.counted + COUNT_TRUST {
            self.recount(now);
        }
    }

    /// Takes all that the gate let through, of which the first `written` went into the TAP device.
    pub(super) fn note_written(
        &mut self,
        gate: &mut LocalGate,
        pipeline: &mut Pipeline,
        messages: &mut Vec<Message>,
        written: usize,
    ) {
        let batch = SmallVec::<ClearedRequest, BATCH>::from(gate.cleared());
        let mut fates = SmallVec::<ArrivalState, BATCH>::new();
        let mut levels = SmallVec::<BufferChange, BATCH>::new();
        for (at, cleared) in batch.iter().enumerate() {
            // A second look at a socket would show no change.
            let same_socket = batch[..at].iter().position(|other| other.socket == cleared.socket);
            let look = || gate.sockets.refresh(cleared.socket?, gate.now());
            levels.push(same_socket.map_or_else(look, |earlier| levels[earlier]));
            let alike = batch[..at].iter().position(|other| (other.to, other.socket) == (cleared.to, cleared.socket));
            fates.push(alike.map_or_else(|| self.judge(gate, pipeline, cleared, levels[at]), |earlier| fates[earlier]));
        }
        fates[written..].fill(ArrivalState::Missed);
        let first_new = self.unconfirmed.len();
        // From the last, as each that is taken back goes to the front of its queue.
        for ((message, cleared), fate) in messages.drain(..).zip(batch).zip(fates).rev() {
            let frame = message.frame;
            match fate {
                ArrivalState::Arrived => pipeline.complete(frame, Ok(())),
                ArrivalState::Missed => pipeline.retry(frame, gate.lane_for_retry(&cleared)),
                ArrivalState::Unknown => self.unconfirmed.push(UnconfirmedMessage {
                    frame,
                    cleared,
                    real: gate.after_nat(cleared.to),
                    written: gate.now(),
                }),
            }
        }
        self.unconfirmed[first_new..].reverse();
    }

    fn judge(
        &mut self,
        gate: &mut LocalGate,
        pipeline: &mut Pipeline,
        cleared: &ClearedRequest,
        levels: BufferChange,
    ) -> ArrivalState {
        if gate.after_nat(cleared.to) != cleared.to {
            gate.ask_nat(cleared.from, cleared.to);
        }
        let Some(socket) = cleared.socket else { return ArrivalState::Arrived };
        let is_seen = levels.is_some_and(|(before, after)| after.unread > before.unread);
        let has_changed = levels.is_some_and(|(before, after)| after.unread > 0 && after != before);
        match gate.is_local(cleared.to) && levels.is_some() {
            // If the address went during the batch, some may have arrived. They come twice rather than never.
            false if !is_seen || gate.cleared().len() > 1 => ArrivalState::Missed,
            _ if has_changed => {
                self.confirm(gate, pipeline, |message| message.cleared.socket == Some(socket));
                gate.destinations.entry(cleared.to).and_modify(|destination| destination.vanished = 0);
                ArrivalState::Arrived
            }
            _ => ArrivalState::Unknown,
        }
    }

    fn confirm(
        &mut self,
        gate: &mut LocalGate,
        pipeline: &mut Pipeline,
        has_arrived: impl Fn(&UnconfirmedMessage) -> bool,
    ) {
        for message in self.unconfirmed.extract_if(.., |message| has_arrived(message)) {
            gate.destinations.entry(message.cleared.to).and_modify(|destination| destination.vanished = 0);
            pipeline.complete(message.frame, Ok(()));
        }
    }

    /// Confirms what has shown since, and takes back what has vanished.
    pub(super) fn review(&mut self, gate: &mut LocalGate, pipeline: &mut Pipeline, is_ready: bool) {
        let now = gate.now();
        if (self.unconfirmed.is_empty() && gate.probe.is_none()) || now < self.counted + COUNT_GAP {
            return;
        }
        let is_counted_lately = now < self.counted + COUNT_TRUST;
        let has_risen = self.recount(now);
        self.review_probe(gate, has_risen && is_counted_lately);
        if has_risen {
            return self.confirm(gate, pipeline, |_| true);
        }
        let Some(&UnconfirmedMessage { cleared, real, written, .. }) = self.unconfirmed.first() else { return };
        let is_seen =
            |socket: u64| gate.sockets.refresh(socket, now).is_some_and(|(before, after)| after.unread > before.unread);
        if cleared.socket.is_some_and(is_seen) || gate.after_nat(cleared.to) != real {
            return self.confirm(gate, pipeline, |message| message.cleared.socket == cleared.socket);
        }
        // A proxy's socket may stand on the port, while NAT takes the messages to a container.
        gate.ask_nat(cleared.from, cleared.to);
        let asked = gate.destinations.get(&cleared.to).and_then(|destination| destination.asked);
        if !is_ready {
            self.take_back(gate, pipeline, |_| true);
        } else if now >= written + ARRIVAL_TIMEOUT && asked.is_none_or(|asked| now >= asked + NAT_TIMEOUT) {
            self.note_vanished(gate, pipeline, cleared.to);
        }
    }

    fn note_vanished(&mut self, gate: &mut LocalGate, pipeline: &mut Pipeline, to: SocketAddr) {
        let now = gate.now();
        let is_overdue =
            |message: &UnconfirmedMessage| message.cleared.to == to && now >= message.written + ARRIVAL_TIMEOUT;
        let destination = gate.destinations.entry(to).or_default();
        let waiting = || self.unconfirmed.iter().filter(|message| message.cleared.to == to);
        let mut is_outage = false;
        if destination.vanished + waiting().count() as u32 >= VANISHED_FOR_OUTAGE {
            waiting().for_each(|it| is_outage = destination.outage.note_refusal(it.cleared.from.ip(), PROBES, now));
        }
        if is_outage {
            return self.take_back(gate, pipeline, |message| message.cleared.to == to);
        }
        for message in self.unconfirmed.extract_if(.., |message| is_overdue(message)) {
            destination.vanished = destination.vanished.saturating_add(1).min(VANISHED_FOR_OUTAGE);
            pipeline.complete(message.frame, Ok(()));
        }
    }

    fn take_back(
        &mut self,
        gate: &LocalGate,
        pipeline: &mut Pipeline,
        has_missed: impl Fn(&UnconfirmedMessage) -> bool,
    ) {
        self.unconfirmed.reverse();
        for message in self.unconfirmed.extract_if(.., |message| has_missed(message)) {
            pipeline.retry(message.frame, gate.lane_for_retry(&message.cleared));
        }
        self.unconfirmed.reverse();
    }

    fn review_probe(&self, gate: &mut LocalGate, is_anything_read: bool) {
        let Some((to, flow, unread)) = gate.probe else { return };
        let now = gate.now();
        let has_arrived = is_anything_read || gate.sockets.query(flow).is_some_and(|level| level.unread > unread);
        let destination = gate.destinations.entry(to).or_default();
        match destination.outage.probe(now) {
            Some(_) if has_arrived => {
                destination.vanished = 0;
                destination.outage.note_arrival(now);
            }
            Some((terminal, true)) => _ = destination.outage.note_refusal(terminal, PROBES, now),
            Some((_, false)) => return,
            None => {}
        }
        gate.probe = None;
    }

    /// Takes back all that has not shown, and nothing more from now on.
    pub(super) fn close(&mut self, gate: &mut LocalGate, pipeline: &mut Pipeline) {
        self.is_closed = true;
        if self.recount(gate.now()) {
            self.confirm(gate, pipeline, |_| true);
        }
        self.take_back(gate, pipeline, |_| true);
    }
}
