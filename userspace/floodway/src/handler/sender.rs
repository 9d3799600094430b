//! How a handler sends.

use crate::Config;
use crate::transport::BackendChannel;
use floodway_engine::{Envelope, LinkHeader, NO_LINK};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

/// The most bytes, headers included, that wait for the worker to classify them.
const MAX_UNSENT: usize = 4 << 20;

/// Why nothing was sent. A refusal under the transmit thresholds comes later, to [`Handler::lost`](super::Handler::lost).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    #[error("a UDP datagram holds 65,507 bytes at most, or 65,527 over IPv6")]
    TooLong,
    #[error("the gateway has yet to take what was sent before; try again later")]
    Busy,
    #[error("the gateway has stopped")]
    Stopped,
}

/// Sends to terminals on behalf of one backend, from any thread. It never waits.
#[derive(Clone)]
pub struct Sender(Arc<SenderState>);

struct SenderState {
    channel: Arc<BackendChannel>,
    priorities: Vec<String>,
    port: u16,
}

impl Sender {
    pub(crate) fn new(config: &Config, backend: usize, channel: Arc<BackendChannel>) -> Self {
        let priorities =
            config.settings.backends[backend].priorities.iter().map(|priority| priority.name.clone()).collect();
        Self(Arc::new(SenderState { channel, priorities, port: config.settings.backends[backend].ports[0] }))
    }

    pub(super) fn channel(&self) -> &BackendChannel {
        &self.0.channel
    }

    pub(super) fn priority(&self, priority: usize) -> &str {
        &self.0.priorities[priority]
    }

    /// Sends from the backend's lowest port. What matches no rule has the first priority.
    pub fn send_to(&self, terminal: SocketAddr, payload: &[u8]) -> Result<(), SendError> {
        self.route((Ipv4Addr::UNSPECIFIED, self.0.port).into(), terminal, payload, 0)
    }

    /// Leaves finding the terminal to the kernel.
    pub(super) fn route(
        &self,
        mut from: SocketAddr,
        to: SocketAddr,
        payload: &[u8],
        priority: usize,
    ) -> Result<(), SendError> {
        let to = SocketAddr::new(to.ip().to_canonical(), to.port());
        if from.is_ipv4() != to.is_ipv4() {
            from.set_ip(if to.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() });
        }
        self.post(Envelope { from, to, dscp: 0 }, &NO_LINK, payload, priority)
    }

    pub(super) fn post(
        &self,
        envelope: Envelope,
        link: &LinkHeader,
        payload: &[u8],
        priority: usize,
    ) -> Result<(), SendError> {
        if payload.len() > envelope.capacity() {
            return Err(SendError::TooLong);
        } else if self.channel().is_closed() {
            return Err(SendError::Stopped);
        }
        let id = fastrand::u16(..);
        self.channel().post(|to_worker| {
            let has_room = to_worker.to_terminals.size() < MAX_UNSENT;
            has_room
                .then(|| to_worker.to_terminals.push(priority, |frame| envelope.wrap(link, id, payload, frame)))
                .ok_or(SendError::Busy)
        })
    }
}
