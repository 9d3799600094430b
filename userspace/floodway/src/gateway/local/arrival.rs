//! Whether what was written has reached a socket.
//!
//! Mostly it is seen there. An empty socket has a quick reader or gets nothing, and the count of the datagrams that
//! this host has read tells which.

use super::gate::{Leaving, LocalGate};
use crate::gateway::destinations::Timing;
use crate::host::{DatagramsRead, Level};
use crate::memory::Core;
use floodway_engine::{BATCH, Frame, Message};
use smallvec::SmallVec;
use std::net::SocketAddr;

/// The most messages that wait for a sign of their arrival.
const UNCONFIRMED: usize = 512;
/// So many in a row must vanish for an outage. Fewer are taken for a firewall's choice.
const EVIDENCE: u32 = 32;
/// In nanoseconds, like all that follow. How often the count is read while messages wait for it.
const COUNT_GAP: u64 = 1_000_000;
/// A count that is older than this may have risen for other reasons.
const COUNT_TRUST: u64 = 100_000_000;
/// How long a message may take to show, and how long NAT may take to answer.
const PATIENCE: u64 = 50_000_000;
const NAT_PATIENCE: u64 = 1_000_000_000;
const PROBES: Timing = Timing { verdict: 20_000_000, retry: 200_000_000 };
/// A host that has read nothing for this long is not reading.
const QUIET: u64 = 5_000_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Arrived,
    Unknown,
    /// Its address or socket has gone.
    Missed,
}

/// A socket before and after a batch, unless it has closed.
type Levels = Option<(Level, Level)>;

struct Unconfirmed {
    frame: Frame,
    leaving: Leaving,
    /// Where NAT was thought to take it.
    real: SocketAddr,
    written: u64,
}

pub(super) struct Arrivals {
    /// Oldest first.
    unconfirmed: Vec<Unconfirmed>,
    datagrams_read: DatagramsRead,
    /// The count, when it was read, and when it had last risen.
    count: u64,
    counted: u64,
    rose: u64,
    is_closed: bool,
}

impl Arrivals {
    pub(super) fn new(datagrams_read: DatagramsRead) -> Self {
        let unconfirmed = Vec::with_capacity(UNCONFIRMED);
        Self { unconfirmed, datagrams_read, count: 0, counted: 0, rose: 0, is_closed: false }
    }

    pub(super) fn room(&self) -> usize {
        if self.is_closed { 0 } else { UNCONFIRMED - self.unconfirmed.len() }
    }

    pub(super) fn next_look(&self) -> Option<u64> {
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
        core: &mut Core,
        messages: &mut Vec<Message>,
        written: usize,
    ) {
        let batch = SmallVec::<[Leaving; BATCH]>::from_slice(gate.leaving());
        let mut fates = SmallVec::<[Fate; BATCH]>::new();
        let mut levels = SmallVec::<[Levels; BATCH]>::new();
        for (at, leaving) in batch.iter().enumerate() {
            // A second look at a socket would show no change.
            let same_socket = batch[..at].iter().position(|other| other.socket == leaving.socket);
            let look = || gate.sockets.look(leaving.socket?, gate.now());
            levels.push(same_socket.map_or_else(look, |earlier| levels[earlier]));
            let alike = batch[..at].iter().position(|other| (other.to, other.socket) == (leaving.to, leaving.socket));
            fates.push(alike.map_or_else(|| self.judge(gate, core, leaving, levels[at]), |earlier| fates[earlier]));
        }
        fates[written..].fill(Fate::Missed);
        let first_new = self.unconfirmed.len();
        // From the last, as each that is taken back goes to the front of its queue.
        for ((message, leaving), fate) in messages.drain(..).zip(batch).zip(fates).rev() {
            let frame = message.frame;
            match fate {
                Fate::Arrived => core.complete(frame, Ok(())),
                Fate::Missed => core.retry(frame, gate.lane_for_retry(&leaving)),
                Fate::Unknown => self.unconfirmed.push(Unconfirmed {
                    frame,
                    leaving,
                    real: gate.real(leaving.to),
                    written: gate.now(),
                }),
            }
        }
        self.unconfirmed[first_new..].reverse();
    }

    fn judge(&mut self, gate: &mut LocalGate, core: &mut Core, leaving: &Leaving, levels: Levels) -> Fate {
        if gate.real(leaving.to) != leaving.to {
            gate.ask_nat(leaving.from, leaving.to);
        }
        let Some(socket) = leaving.socket else { return Fate::Arrived };
        let is_seen = levels.is_some_and(|(before, after)| after.unread > before.unread);
        let is_stirred = levels.is_some_and(|(before, after)| after.unread > 0 && after != before);
        match gate.is_local(leaving.to) && levels.is_some() {
            // If the address went during the batch, some may have arrived. They come twice rather than never.
            false if !is_seen || gate.leaving().len() > 1 => Fate::Missed,
            _ if is_stirred => {
                self.confirm(gate, core, |message| message.leaving.socket == Some(socket));
                gate.destinations.entry(leaving.to).and_modify(|destination| destination.vanished = 0);
                Fate::Arrived
            }
            _ => Fate::Unknown,
        }
    }

    fn confirm(&mut self, gate: &mut LocalGate, core: &mut Core, has_arrived: impl Fn(&Unconfirmed) -> bool) {
        for message in self.unconfirmed.extract_if(.., |message| has_arrived(message)) {
            gate.destinations.entry(message.leaving.to).and_modify(|destination| destination.vanished = 0);
            core.complete(message.frame, Ok(()));
        }
    }

    /// Confirms what has shown since, and takes back what has vanished.
    pub(super) fn review(&mut self, gate: &mut LocalGate, core: &mut Core, is_ready: bool) {
        let now = gate.now();
        if (self.unconfirmed.is_empty() && gate.probe.is_none()) || now < self.counted + COUNT_GAP {
            return;
        }
        let is_counted_lately = now < self.counted + COUNT_TRUST;
        let has_risen = self.recount(now);
        self.review_probe(gate, has_risen && is_counted_lately);
        if has_risen {
            return self.confirm(gate, core, |_| true);
        }
        let Some(&Unconfirmed { leaving, real, written, .. }) = self.unconfirmed.first() else { return };
        let is_seen =
            |socket: u64| gate.sockets.look(socket, now).is_some_and(|(before, after)| after.unread > before.unread);
        if leaving.socket.is_some_and(is_seen) || gate.real(leaving.to) != real {
            return self.confirm(gate, core, |message| message.leaving.socket == leaving.socket);
        }
        // A proxy's socket may stand on the port, while NAT takes the messages to a container.
        gate.ask_nat(leaving.from, leaving.to);
        let asked = gate.destinations.get(&leaving.to).and_then(|destination| destination.asked);
        if !is_ready {
            self.take_back(gate, core, |_| true);
        } else if now >= written + PATIENCE && asked.is_none_or(|asked| now >= asked + NAT_PATIENCE) {
            self.note_vanished(gate, core, leaving.to);
        }
    }

    fn note_vanished(&mut self, gate: &mut LocalGate, core: &mut Core, to: SocketAddr) {
        let now = gate.now();
        let is_overdue = |message: &Unconfirmed| message.leaving.to == to && now >= message.written + PATIENCE;
        let destination = gate.destinations.entry(to).or_default();
        let waiting = || self.unconfirmed.iter().filter(|message| message.leaving.to == to);
        let mut is_outage = false;
        if destination.vanished + waiting().count() as u32 >= EVIDENCE {
            waiting().for_each(|it| is_outage = destination.outage.note_refusal(it.leaving.from.ip(), PROBES, now));
        }
        if is_outage {
            return self.take_back(gate, core, |message| message.leaving.to == to);
        }
        for message in self.unconfirmed.extract_if(.., |message| is_overdue(message)) {
            destination.vanished = destination.vanished.saturating_add(1).min(EVIDENCE);
            core.complete(message.frame, Ok(()));
        }
    }

    fn take_back(&mut self, gate: &LocalGate, core: &mut Core, has_missed: impl Fn(&Unconfirmed) -> bool) {
        self.unconfirmed.reverse();
        for message in self.unconfirmed.extract_if(.., |message| has_missed(message)) {
            core.retry(message.frame, gate.lane_for_retry(&message.leaving));
        }
        self.unconfirmed.reverse();
    }

    fn review_probe(&self, gate: &mut LocalGate, is_anything_read: bool) {
        let Some((to, flow, unread)) = gate.probe else { return };
        let now = gate.now();
        let has_arrived = is_anything_read || gate.sockets.ask(flow).is_some_and(|level| level.unread > unread);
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
    pub(super) fn close(&mut self, gate: &mut LocalGate, core: &mut Core) {
        self.is_closed = true;
        if self.recount(gate.now()) {
            self.confirm(gate, core, |_| true);
        }
        self.take_back(gate, core, |_| true);
    }
}
