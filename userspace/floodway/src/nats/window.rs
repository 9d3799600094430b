//! The messages that the broker has yet to acknowledge.

use crate::gateway::Label;
use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName};
use bytes::Bytes;
use floodway_engine::{Packet, Reason};
use std::collections::VecDeque;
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
    Done(Result<(), Reason>),
}

pub(super) struct Pending {
    label: Label,
    terminal: SocketAddr,
    payload: Bytes,
    state: State,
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
        let (mut headers, terminal) = (HeaderMap::new(), self.terminal.to_string());
        let arrived = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.label.arrived);
        headers.insert(NATS_MESSAGE_ID, format!("{}-{terminal}", self.label.arrived));
        headers.insert(ARRIVED, humantime::format_rfc3339_nanos(arrived).to_string());
        headers.insert(TERMINAL, terminal);
        headers
    }

    pub(super) fn sent(&mut self, retry: Instant) {
        self.state = State::Sent(retry);
    }

    pub(super) fn refused(&mut self, retry: Instant) {
        self.state = State::Refused(retry);
    }

    pub(super) fn end(&mut self, outcome: Result<(), Reason>) {
        self.state = State::Done(outcome);
    }

    fn is_done(&self) -> bool {
        matches!(self.state, State::Done(_))
    }
}

/// Messages are numbered as they enter, and leave in that order, because the spool remembers only how many left.
#[derive(Default)]
pub(super) struct Window {
    first: u64,
    pending: VecDeque<Pending>,
}

impl Window {
    /// The number that the next message gets.
    pub(super) fn end(&self) -> u64 {
        self.first + self.pending.len() as u64
    }

    pub(super) fn push(&mut self, label: Label, frame: &[u8]) {
        let (terminal, payload, state) = match Packet::verified(frame) {
            Some(packet) => (packet.envelope().from, Bytes::copy_from_slice(packet.payload()), State::Unsent),
            None => (([0; 4], 0).into(), Bytes::new(), State::Done(Err(Reason::BadChecksum))),
        };
        self.pending.push_back(Pending { label, terminal, payload, state });
    }

    /// A message that still needs an answer.
    pub(super) fn get(&mut self, number: u64) -> Option<&mut Pending> {
        self.pending.get_mut(number.checked_sub(self.first)? as usize).filter(|pending| !pending.is_done())
    }

    /// The messages from number `first` on that are to be sent now.
    pub(super) fn due(&mut self, first: u64, now: Instant) -> impl Iterator<Item = (u64, &mut Pending)> {
        let first = first.max(self.first);
        (first..).zip(self.pending.range_mut((first - self.first) as usize..)).filter(move |(_, pending)| match pending
            .state
        {
            State::Unsent => true,
            State::Sent(retry) | State::Refused(retry) => retry <= now,
            State::Done(_) => false,
        })
    }

    pub(super) fn is_unanswered(&self, now: Instant) -> bool {
        self.pending.iter().any(|pending| matches!(pending.state, State::Sent(retry) if retry <= now))
    }

    /// No answer will come by an earlier connection.
    pub(super) fn restart(&mut self) {
        self.pending.iter_mut().filter(|pending| !pending.is_done()).for_each(|pending| pending.state = State::Unsent);
    }

    pub(super) fn has_done(&self) -> bool {
        self.pending.front().is_some_and(Pending::is_done)
    }

    /// The oldest message's ticket and outcome, if it has one.
    pub(super) fn pop_done(&mut self) -> Option<(u32, Result<(), Reason>)> {
        let State::Done(outcome) = self.pending.front()?.state else { return None };
        self.first += 1;
        Some((self.pending.pop_front()?.label.ticket, outcome))
    }
}
