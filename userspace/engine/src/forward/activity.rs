//! What the workers have seen of a UDP server, for whoever judges its health.

use super::liveness::{Evidence, WATCHED_PORTS};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64};

/// What a worker can see on a port.
#[derive(Clone, Copy)]
pub enum PortEvent {
    Request,
    Answer,
    Refusal,
}

const EVENTS: [fn(u16) -> Evidence; 3] = [Evidence::Request, Evidence::Answer, Evidence::PortUnreachable];

#[derive(Default)]
pub struct ServerActivity {
    ports: Vec<u16>,
    /// A bit for each event on each port.
    seen: AtomicU16,
    /// Replies that were damaged, or for no known flow.
    pub discarded_replies: AtomicU64,
}

impl ServerActivity {
    pub fn new(ports: &[u16]) -> Self {
        Self { ports: ports.iter().copied().take(WATCHED_PORTS).collect(), ..Self::default() }
    }

    /// Says whether the port is one whose health is judged.
    #[inline]
    pub fn note(&self, event: PortEvent, port: u16) -> bool {
        let Some(place) = self.ports.iter().position(|&watched| watched == port) else { return false };
        let bit = 1 << (event as usize * WATCHED_PORTS + place);
        // Read first, so that workers do not fight over the cache line.
        if self.seen.load(Relaxed) & bit == 0 {
            self.seen.fetch_or(bit, Relaxed);
        }
        true
    }

    /// What has been seen since the last call.
    pub fn take(&self) -> impl Iterator<Item = Evidence> {
        let seen = self.seen.swap(0, Relaxed);
        let bits = (0..EVENTS.len() * WATCHED_PORTS).filter(move |bit| seen >> bit & 1 != 0);
        bits.map(|bit| EVENTS[bit / WATCHED_PORTS](self.ports[bit % WATCHED_PORTS]))
    }
}
