//! The service's sockets, each with its own window, and which of them gets a flow.

use super::monitor::HostState;
use super::window::SendWindow;
use crate::host::{KernelLookup, Route, SocketBuffer};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

const MAX_SOCKETS: usize = 256;
const FLOWS: usize = 4096;
/// In nanoseconds, like all that follow. A new socket can take over a flow, so its look-up is trusted only so long.
const FLOW_TRUST: u64 = 100_000_000;
/// The least and most time between two looks at a full socket.
const MIN_CHECK_GAP: u64 = 50_000;
const MAX_CHECK_GAP: u64 = 1_000_000;

/// A datagram's source, and its destination after NAT.
pub(super) type FlowAddresses = (SocketAddr, SocketAddr);

pub(super) struct ServiceSocket {
    pub window: SendWindow,
    /// One of its flows, by which it is found again.
    pub flow: FlowAddresses,
    pub next_check: u64,
    pub last_used: u64,
}

#[derive(Clone, Copy, Default)]
struct KnownFlow {
    hash: u64,
    cookie: u64,
    expires: u64,
}

pub(super) struct ServiceSockets {
    host: Arc<HostState>,
    lookup: KernelLookup,
    /// In the order of their cookies.
    all: Vec<ServiceSocket>,
    flows: Box<[KnownFlow]>,
    hasher: RandomState,
}

impl ServiceSockets {
    pub(super) fn new(host: Arc<HostState>, lookup: KernelLookup) -> Self {
        let flows = vec![KnownFlow::default(); FLOWS].into();
        Self { host, lookup, all: Vec::with_capacity(MAX_SOCKETS), flows, hasher: RandomState::new() }
    }

    pub(super) fn route(&self, address: IpAddr) -> Route {
        self.lookup.route(address, self.host.index.load(Relaxed))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &ServiceSocket> {
        self.all.iter()
    }

    fn position(&self, cookie: u64) -> Result<usize, usize> {
        self.all.binary_search_by_key(&cookie, |socket| socket.window.level().cookie)
    }

    pub(super) fn get(&self, cookie: u64) -> Option<&ServiceSocket> {
        self.position(cookie).ok().map(|at| &self.all[at])
    }

    pub(super) fn query(&self, (from, to): FlowAddresses) -> Option<SocketBuffer> {
        let other = || Some(self.host.bound_to.load(Relaxed)).filter(|&other| other != 0);
        self.lookup.socket(from, to, self.host.index.load(Relaxed)).or_else(|| self.lookup.socket(from, to, other()?))
    }

    /// The socket that would get a flow, with a level that is fresh enough.
    pub(super) fn find(&mut self, flow: FlowAddresses, now: u64) -> Option<&mut ServiceSocket> {
        let sender = self.host.depends_on_sender.load(Relaxed).then_some(flow.0);
        let hash = self.hasher.hash_one((sender, flow.1));
        let known = self.flows[hash as usize % FLOWS];
        let former = (known.hash == hash).then_some(known.cookie);
        let known = (known.hash == hash && now < known.expires).then(|| self.position(known.cookie).ok()).flatten();
        let at = match known.filter(|&at| now < self.all[at].next_check) {
            Some(at) => at,
            None => {
                let level = self.query(flow);
                // One that has closed must not pass for a sign of the service's life.
                if let Some(former) = former.filter(|&former| level.is_none_or(|level| level.cookie != former)) {
                    self.refresh(former, now);
                    self.flows[hash as usize % FLOWS] = KnownFlow::default();
                }
                let level = level?;
                self.flows[hash as usize % FLOWS] = KnownFlow { hash, cookie: level.cookie, expires: now + FLOW_TRUST };
                self.note(flow, level, now)
            }
        };
        self.all[at].last_used = now;
        Some(&mut self.all[at])
    }

    fn note(&mut self, flow: FlowAddresses, level: SocketBuffer, now: u64) -> usize {
        if self.position(level.cookie).is_err() && self.all.len() == MAX_SOCKETS {
            let oldest = (0..MAX_SOCKETS).min_by_key(|&at| self.all[at].last_used);
            self.all.remove(oldest.expect("it is full"));
        }
        let at = self.position(level.cookie).unwrap_or_else(|at| {
            self.all.insert(at, ServiceSocket { window: SendWindow::new(level), flow, next_check: 0, last_used: now });
            at
        });
        // Messages that have their room but are not written yet would be forgotten.
        if !self.all[at].window.has_unwritten() {
            self.all[at].update(flow, level, now);
        }
        at
    }

    /// Reads the levels of the sockets that were full, as no message may be waiting for them any more.
    pub(super) fn refresh_full(&mut self, now: u64) {
        for at in (0..self.all.len()).rev() {
            if self.all[at].window.full_for(now) > 0 && now >= self.all[at].next_check {
                self.refresh(self.all[at].window.level().cookie, now);
            }
        }
    }

    /// Reads a socket's level again. Gives the one before and the new one, or nothing if the socket has closed.
    pub(super) fn refresh(&mut self, cookie: u64, now: u64) -> Option<(SocketBuffer, SocketBuffer)> {
        let at = self.position(cookie).ok()?;
        let flow = self.all[at].flow;
        let before = self.all[at].window.level();
        let level = self.query(flow);
        match level.filter(|level| level.cookie == cookie) {
            Some(level) => self.all[at].update(flow, level, now),
            None => drop(self.all.remove(at)),
        }
        level.map(|level| (before, level))
    }
}

impl ServiceSocket {
    fn update(&mut self, flow: FlowAddresses, level: SocketBuffer, now: u64) {
        self.window.update(level, now);
        let pause = if self.window.is_crowded(now) { MIN_CHECK_GAP } else { self.window.full_for(now) / 8 };
        self.next_check = now + pause.clamp(MIN_CHECK_GAP, MAX_CHECK_GAP);
        self.flow = flow;
    }
}
