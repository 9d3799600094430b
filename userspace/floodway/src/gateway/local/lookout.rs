//! The thread that watches a local service's sockets, and opens the gate as far as the service reads.

use super::Gate;
use super::window::{Look, Window};
use crate::gateway::clock::Clock;
use crate::gateway::crew::Bell;
use crate::host::{self, Link, Links, Listener, Sockets, Tap};
use floodway_engine::settings::Backend;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

/// Nanoseconds for which a look is trusted. A listener that ends loses no more than this much traffic.
const TRUST: u64 = 20_000_000;
/// Pauses between looks: when the listener has run dry while messages wait, when it is at work, when there is none,
/// and when there are no messages.
const EAGER: Duration = Duration::from_micros(50);
const STEADY: Duration = Duration::from_millis(1);
const PATIENT: Duration = Duration::from_millis(10);
const IDLE: Duration = Duration::from_millis(100);
/// It takes this many messages, and nanoseconds, to say that they go elsewhere.
const EVIDENCE: (u64, u64) = (50, 1_000_000_000);

pub(super) struct Lookout {
    backend: Backend,
    gate: Arc<Gate>,
    sockets: Sockets,
    tap: Arc<Tap>,
    links: Links,
    /// The terminals' interface as the TAP device is aimed at it, and when to look at it again.
    target: Link,
    next_link: u64,
    clock: Clock,
    bell: Bell,
    window: Window,
    sent: u64,
    listening: Option<bool>,
    has_listened: bool,
    /// Since when no message has been seen to reach the sockets: the time, messages sent, and datagrams read.
    /// `None` once the question is settled.
    doubt: Option<(u64, u64, u64)>,
}

impl Lookout {
    pub(super) fn new(
        backend: Backend,
        gate: Arc<Gate>,
        sockets: Sockets,
        (tap, links, target): (Arc<Tap>, Links, Link),
        clock: Clock,
        bell: Bell,
    ) -> Self {
        let doubt = host::datagrams_read().map(|read| (clock.now(), 0, read));
        let (window, next_link, sent, listening, has_listened) = (Window::default(), 0, 0, None, false);
        Self {
            backend,
            gate,
            sockets,
            tap,
            links,
            target,
            next_link,
            clock,
            bell,
            window,
            sent,
            listening,
            has_listened,
            doubt,
        }
    }

    /// Looks once, and pauses. Gives the time for which it may then sleep unless messages wait.
    pub(super) fn round(&mut self) -> Duration {
        let time = self.clock.now();
        self.follow_link(time);
        let (sent, paced) = (self.gate.sent.load(Acquire), self.gate.paced.load(Relaxed));
        let listeners = self.listeners(paced);
        let unread = listeners.iter().map(|listener| listener.unread).sum();
        let room = match listeners.iter().map(|listener| listener.buffer).min() {
            // The kernel redirects nothing to an interface without carrier.
            _ if !self.target.carrier => 0,
            Some(buffer) => self.window.room(Look { time, sent, unread, buffer }),
            // The service is out of sight, and the rate is all that there is to go by.
            None if paced && !self.has_listened => u32::MAX.into(),
            None => 0,
        };
        self.gate.limit.store(sent + room, Relaxed);
        self.gate.until.store(time + TRUST, Release);
        let wanted = self.gate.wanted.load(Relaxed);
        if wanted && room > 0 {
            self.gate.wanted.store(false, Relaxed);
            self.bell.ring();
        }
        if !paced {
            self.check_arrival(time, unread);
        }
        let moved = std::mem::replace(&mut self.sent, sent) != sent;
        std::thread::sleep(match (wanted, moved) {
            (false, false) => return IDLE,
            _ if room == 0 && unread == 0 => PATIENT,
            (true, _) if unread == 0 => EAGER,
            _ => STEADY,
        });
        Duration::ZERO
    }

    fn listeners(&mut self, paced: bool) -> Vec<Listener> {
        let Backend { name, ports, to, .. } = &self.backend;
        let mut listeners = self.sockets.listening(ports).unwrap_or_default();
        listeners.retain(|Listener { address, .. }| {
            address.is_unspecified() || (!address.is_loopback() && to.iter().any(|net| net.contains(address)))
        });
        let listening = !listeners.is_empty();
        self.has_listened |= listening;
        match (self.listening.replace(listening), listening) {
            (Some(false), true) => tracing::info!("{name:?} is listening"),
            (Some(true), false) => tracing::warn!("{name:?} has stopped listening; its messages wait"),
            (None, false) if !paced => tracing::warn!(
                "nothing listens on UDP ports {ports:?}, so messages for {name:?} wait; if DNAT takes them to a container, give this backend a `rate`"
            ),
            _ => {}
        }
        listeners
    }

    /// An empty socket may have a quick reader, or get nothing. The namespace's count of datagrams read tells which.
    fn check_arrival(&mut self, now: u64, unread: u64) {
        let Some((since, sent_before, read_before)) = self.doubt else { return };
        let sent = self.gate.messages.load(Relaxed);
        if unread > 0 {
            self.doubt = None;
        } else if sent - sent_before >= EVIDENCE.0 && now - since >= EVIDENCE.1 {
            self.doubt = host::datagrams_read().map(|read| (now, sent, read));
            if self.doubt.take_if(|(.., read)| read.saturating_sub(read_before) < (sent - sent_before) / 10).is_some() {
                let Backend { name, ports, .. } = &self.backend;
                tracing::warn!(
                    "messages for {name:?} never reach the socket on UDP ports {ports:?}, so it cannot set their pace; if DNAT takes them to a container, give this backend a `rate`, or else look at the firewall"
                );
            }
        }
    }

    fn follow_link(&mut self, now: u64) {
        if now >= self.next_link {
            self.next_link = now + TRUST / 2;
            let same = |link: &Link| (link.index, link.mac) == (self.target.index, self.target.mac);
            match self.links.named(&self.target.name) {
                Ok(link) if same(&link) || self.tap.aim(&self.links, &link).is_ok() => self.target = link,
                _ => self.target.carrier = false,
            }
        }
    }
}
