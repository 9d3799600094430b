//! The messages that the broker has yet to acknowledge.

use crate::transport::MessageInfo;
use async_nats::header::NATS_MESSAGE_ID;
use async_nats::{HeaderMap, HeaderName};
use bytes::Bytes;
use floodway_engine::{Packet, PrioritySet, Reason};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::{Duration, Instant, SystemTime};

const TERMINAL: HeaderName = HeaderName::from_static("Floodway-Terminal");
const ARRIVED: HeaderName = HeaderName::from_static("Floodway-Arrived");

#[derive(Clone, Copy)]
enum PublishState {
    Unsent,
    /// With the time at which it is sent again.
    Sent(Instant),
    Refused(Instant),
}

pub(super) struct UnackedMessage {
    info: MessageInfo,
    terminal: SocketAddr,
    payload: Bytes,
    state: PublishState,
    /// It has been refused, or gone unanswered.
    has_failed: bool,
}

impl UnackedMessage {
    pub(super) fn priority(&self) -> usize {
        self.info.priority
    }

    pub(super) fn payload(&self) -> Bytes {
        self.payload.clone()
    }

    /// The id is made of what the spool keeps, so it is the same after a restart. No two of a terminal's messages
    /// have the same arrival time.
    pub(super) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let terminal = self.terminal.to_string();
        let arrived = SystemTime::UNIX_EPOCH + Duration::from_nanos(self.info.arrived);
        headers.insert(NATS_MESSAGE_ID, format!("{}-{terminal}", self.info.arrived));
        headers.insert(ARRIVED, humantime::format_rfc3339_nanos(arrived).to_string());
        headers.insert(TERMINAL, terminal);
        headers
    }

    pub(super) fn sent(&mut self, retry: Instant) {
        self.has_failed |= !matches!(self.state, PublishState::Unsent);
        self.state = PublishState::Sent(retry);
    }

    pub(super) fn refused(&mut self, retry: Instant) {
        self.state = PublishState::Refused(retry);
        self.has_failed = true;
    }
}

/// Messages are numbered as they enter, and published in that order.
#[derive(Default)]
pub(super) struct UnackedMessages {
    next: u64,
    pending: BTreeMap<u64, UnackedMessage>,
    /// Ids and outcomes that the worker has yet to get.
    pub outcomes: Vec<(u32, Result<(), Reason>)>,
}

impl UnackedMessages {
    /// The number that the next message gets.
    pub(super) fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn push(&mut self, info: MessageInfo, frame: &[u8]) {
        let Some(packet) = Packet::verified(frame) else {
            return self.outcomes.push((info.id, Err(Reason::BadChecksum)));
        };
        let terminal = packet.envelope().from;
        let payload = Bytes::copy_from_slice(packet.payload());
        self.pending.insert(
            self.next,
            UnackedMessage { info, terminal, payload, state: PublishState::Unsent, has_failed: false },
        );
        self.next += 1;
    }

    /// A message that still needs an answer.
    pub(super) fn get(&mut self, number: u64) -> Option<&mut UnackedMessage> {
        self.pending.get_mut(&number)
    }

    pub(super) fn end(&mut self, number: u64, outcome: Result<(), Reason>) {
        self.outcomes.extend(self.pending.remove(&number).map(|pending| (pending.info.id, outcome)));
    }

    /// The messages from number `first` on that are to be sent now.
    pub(super) fn due(&mut self, first: u64, now: Instant) -> impl Iterator<Item = (&u64, &mut UnackedMessage)> {
        self.pending.range_mut(first..).filter(move |(_, pending)| match pending.state {
            PublishState::Unsent => true,
            PublishState::Sent(retry) | PublishState::Refused(retry) => retry <= now,
        })
    }

    pub(super) fn is_unanswered(&self, now: Instant) -> bool {
        self.pending.values().any(|pending| matches!(pending.state, PublishState::Sent(retry) if retry <= now))
    }

    /// The priorities with a message that the broker does not take.
    pub(super) fn stuck(&self) -> PrioritySet {
        self.pending.values().filter(|pending| pending.has_failed).map(UnackedMessage::priority).collect()
    }

    /// No answer will come by an earlier connection.
    pub(super) fn restart(&mut self) {
        self.pending.values_mut().for_each(|pending| pending.state = PublishState::Unsent);
    }
}
