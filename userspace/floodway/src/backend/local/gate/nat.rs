//! Finds out where the host's NAT takes a destination's messages.

use super::{HoldReason, LocalGate};
use crate::host::Route;
use floodway_engine::GateCandidate;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

/// In nanoseconds. How often NAT is asked about a destination that it translates, and tried for a closed port that it does not.
const NAT_RECHECK: u64 = 100_000_000;
const NAT_RETRY: u64 = 1_000_000_000;

impl LocalGate {
    /// Where a destination's messages really go.
    pub(in crate::backend::local) fn after_nat(&self, to: SocketAddr) -> SocketAddr {
        self.destinations.get(&to).and_then(|destination| destination.translation).unwrap_or(to)
    }

    /// Asks what NAT has made of a flow that was just written, unless that was asked lately.
    pub(in crate::backend::local) fn ask_nat(&mut self, from: SocketAddr, to: SocketAddr) {
        let Some(destination) = self.destinations.get_mut(&to) else { return };
        let may_translate = destination.translation.is_some() || self.host.has_nat.load(Relaxed);
        if may_translate && self.now >= destination.next_nat_query && self.host.ask_nat(from, to) {
            destination.asked = Some(self.now);
            destination.next_nat_query = self.now + NAT_RECHECK;
        }
    }

    /// NAT may take messages elsewhere, which only shows once one has been written.
    pub(super) fn try_nat(
        &mut self,
        candidate: &mut GateCandidate<'_>,
        from: SocketAddr,
        to: SocketAddr,
        hold_reason: HoldReason,
    ) {
        let now = self.now;
        let has_nat = self.host.has_nat.load(Relaxed);
        let destination = self.destination(to);
        if !has_nat && destination.translation.take().is_some() {
            destination.next_check = 0;
        }
        // Where a listener has been, it is more likely restarting than moved. Each try earns the terminal an ICMP error.
        let has_waited = destination.hold_reason.is_some_and(|(_, since, _)| now > since + 2 * NAT_RETRY);
        let pause = match hold_reason {
            // A host that forwards would pass each copy on to whoever has the address.
            HoldReason::NoAddress => (!destination.was_local).then_some(60 * NAT_RETRY),
            _ if destination.has_listened => has_waited.then_some(10 * NAT_RETRY),
            _ => Some(NAT_RETRY),
        };
        if let Some(pause) = pause.filter(|_| has_nat && now >= destination.next_nat_query) {
            destination.outage.start_probe(candidate, from.ip(), now);
            self.write_copy(candidate);
            self.ask_nat(from, to);
            self.destination(to).next_nat_query = now + pause;
        }
    }

    pub(super) fn take_nat_answers(&mut self) {
        let now = self.now;
        while let Some((to, translation)) = self.host.nat_answers.pop() {
            let Some(destination) = self.destinations.get_mut(&to) else { continue };
            destination.asked = None;
            if std::mem::replace(&mut destination.translation, translation) != translation {
                destination.next_check = 0;
                destination.vanished = 0;
                // The message that showed the way has arrived, unless it met a closed port.
                let is_closed = |real: SocketAddr| {
                    self.sockets.route(real.ip()) == Route::Local && self.sockets.query((real, real)).is_none()
                };
                if destination.hold_reason.is_some() && !is_closed(translation.unwrap_or(to)) {
                    destination.outage.note_arrival(now);
                }
            }
        }
    }
}
