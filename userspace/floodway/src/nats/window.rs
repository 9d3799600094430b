//! The messages that the broker has yet to acknowledge.

use crate::gateway::Label;
use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName};
use bytes::Bytes;
use floodway_engine::{Packet, Reason};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

const TERMINAL: HeaderName = HeaderName::from_static("Floodway-Terminal");
const ARRIVED: HeaderName = HeaderName::from_static("Floodway-Arrived");

#[derive(Clone, Copy)]
enum State {
    Unsent,
    /// With the time at which it is sent again.
    Sent(Instant),
    Refused(Instant),
}

pub(super) struct Pending {
    label: Label,
    terminal: SocketAddr,
    payload: Bytes,
    state: State,
    /// It has been refused, or gone unanswered.
    troubled: bool,
}

impl Pending {
    pub(super) fn priority(&self) -> usize {
        self.label.priority
    }

    pub(super) fn payload(&self) -> Bytes {
        self.payload.clone()
    }

    /// The id is made of what the spool keeps, so it is the same after a restart. No two of a terminal's messages
    /// have the same arrival time.
    pub(super) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let terminal = self.terminal.to_string();
        let arrived = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.label.arrived);
        headers.insert(NATS_MESSAGE_ID, format!("{}-{terminal}", self.label.arrived));
        headers.insert(ARRIVED, humantime::format_rfc3339_nanos(arrived).to_string());
        headers.insert(TERMINAL, terminal);
        headers
    }

    pub(super) fn sent(&mut self, retry: Instant) {
        self.troubled |= !matches!(self.state, State::Unsent);
        self.state = State::Sent(retry);
    }

    pub(super) fn refused(&mut self, retry: Instant) {
        self.state = State::Refused(retry);
        self.troubled = true;
    }
}

/// Messages are numbered as they enter, and published in that order.
#[derive(Default)]
pub(super) struct Window {
    next: u64,
    pending: BTreeMap<u64, Pending>,
    /// Tickets and outcomes that the worker has yet to get.
    pub done: Vec<(u32, Result<(), Reason>)>,
}

impl Window {
    /// The number that the next message gets.
    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn push(&mut self, label: Label, frame: &[u8]) {
        let Some(packet) = Packet::verified(frame) else {
            return self.done.push((label.ticket, Err(Reason::BadChecksum)));
        };
        let terminal = packet.envelope().from;
        let payload = Bytes::copy_from_slice(packet.payload());
        self.pending.insert(self.next, Pending { label, terminal, payload, state: State::Unsent, troubled: false });
        self.next += 1;
    }

    /// A message that still needs an answer.
    pub(super) fn get(&mut self, number: u64) -> Option<&mut Pending> {
        self.pending.get_mut(&number)
    }

    pub(super) fn end(&mut self, number: u64, outcome: Result<(), Reason>) {
        self.done.extend(self.pending.remove(&number).map(|pending| (pending.label.ticket, outcome)));
    }

    /// The messages from number `first` on that are to be sent now.
    pub(super) fn due(&mut self, first: u64, now: Instant) -> impl Iterator<Item = (&u64, &mut Pending)> {
        self.pending.range_mut(first..).filter(move |(_, pending)| match pending.state {
            State::Unsent => true,
            State::Sent(retry) | State::Refused(retry) => retry <= now,
        })
    }

    pub(super) fn is_unanswered(&self, now: Instant) -> bool {
        self.pending.values().any(|pending| matches!(pending.state, State::Sent(retry) if retry <= now))
    }

    /// The set of priorities with a message that the broker does not take.
    pub(super) fn stuck(&self) -> u64 {
        self.pending.values().fold(0, |set, pending| set | u64::from(pending.troubled) << pending.priority())
    }

    /// No answer will come by an earlier connection.
    pub(super) fn restart(&mut self) {
        self.pending.values_mut().for_each(|pending| pending.state = State::Unsent);
    }
}
