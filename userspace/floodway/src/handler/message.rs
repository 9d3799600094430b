//! What a handler is given.

use super::sender::{SendError, Sender};
use crate::transport::MessageInfo;
use floodway_engine::{Direction, Envelope, LinkHeader, Loss, NO_LINK, Packet, Reason};
use smallvec::SmallVec;
use std::fmt;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

/// One datagram from a terminal, with its checksum verified. Dropping it tells the gateway that it is dealt with.
pub struct Message {
    payload: SmallVec<u8, 64>,
    envelope: Envelope,
    /// The way back, if it came by AF_XDP.
    link: LinkHeader,
    info: MessageInfo,
    sender: Sender,
}

impl Message {
    pub(super) fn new(info: MessageInfo, packet: &Packet<'_>, sender: Sender) -> Self {
        let payload = SmallVec::from(packet.payload());
        Self { payload, envelope: packet.envelope(), link: packet.link_back(), info, sender }
    }

    pub fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// Who sent it.
    pub fn terminal(&self) -> SocketAddr {
        self.envelope.from
    }

    /// Where it was sent to.
    pub fn destination(&self) -> SocketAddr {
        self.envelope.to
    }

    /// The name of its priority.
    pub fn priority(&self) -> &str {
        self.sender.priority(self.info.priority)
    }

    /// When it reached the gateway.
    pub fn arrived(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_nanos(self.info.arrived)
    }

    /// Answers the terminal, any number of times. A reply that matches no rule has this message's priority.
    pub fn reply(&self, payload: &[u8]) -> Result<(), SendError> {
        let envelope = Envelope { from: self.destination(), to: self.terminal(), dscp: 0 };
        let fits = envelope.fits_any_path(payload.len()) || payload.len() <= self.payload.len();
        self.sender.post(envelope, if fits { &self.link } else { &NO_LINK }, payload, self.info.priority)
    }

    /// Sends to another terminal, from the address that this message was sent to. What matches no rule has this
    /// message's priority.
    pub fn send_to(&self, terminal: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        self.sender.route(self.destination(), terminal, payload, self.info.priority)
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        let outcome = if std::thread::panicking() { Err(Reason::SendFailed) } else { Ok(()) };
        self.sender.channel().post(|to_worker| to_worker.outcomes.push((self.info.id, outcome)));
    }
}

/// Leaves out the payload, which may be confidential.
impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes from {} at priority {:?}", self.payload.len(), self.terminal(), self.priority())
    }
}

/// A message that will never be handled, or never reach its terminal.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Lost<'a> {
    /// `Transmit` for what the handler sent.
    pub direction: Direction,
    pub reason: Reason,
    pub priority: &'a str,
    /// Whom it was from, or for.
    pub terminal: SocketAddr,
    pub payload: &'a [u8],
}

impl<'a> Lost<'a> {
    pub(super) fn new(&Loss { direction, priority, reason }: &Loss, packet: &Packet<'a>, sender: &'a Sender) -> Self {
        let Envelope { from, to, .. } = packet.envelope();
        let terminal = if direction == Direction::Receive { from } else { to };
        Self { direction, reason, priority: sender.priority(priority), terminal, payload: packet.payload() }
    }
}
