//! What the gates of local and bridged backends share: lanes for destinations that take nothing, and outages.

mod lanes;
mod outage;

pub(super) use lanes::{Claim, Lanes};
pub(super) use outage::{Outage, Timing};

use std::net::SocketAddr;

/// The most destinations that a gate keeps track of.
pub(super) const MAX_DESTINATIONS: usize = 1024;

/// What a worker knows of a backend's state.
#[derive(Clone, Debug, Default)]
pub(super) struct Condition {
    /// Why nothing can leave for it.
    pub down: Option<String>,
    /// Addresses whose messages wait, and why.
    pub unreachable: Vec<(SocketAddr, &'static str)>,
}
