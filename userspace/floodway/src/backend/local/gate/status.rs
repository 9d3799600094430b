//! Whether a local backend is up, from what its gate has seen.

use super::{Destination, HoldReason, LaneOwner, LocalGate};
use crate::backend::local::monitor::HostState;
use crate::backend::local::sockets::ServiceSocket;
use crate::transport::BackendStatus;
use std::sync::atomic::Ordering::Relaxed;

/// In nanoseconds. How long a socket must take nothing to count as not read.
const UNREAD: u64 = 5_000_000_000;
/// A socket that was used this lately shows that the service is more than the one that is not read.
const IN_USE: u64 = 60_000_000_000;

impl LocalGate {
    /// `is_anything_read` says whether any socket of this host has been read lately.
    pub(in crate::backend::local) fn status(&self, is_anything_read: bool) -> BackendStatus {
        let mut unreachable = Vec::new();
        for (_, owner) in self.lanes.owners() {
            unreachable.extend(match owner {
                LaneOwner::Destination(to) => {
                    self.destinations.get(&to).and_then(|it| it.hold_reason).map(|(hold_reason, ..)| {
                        let cause = match hold_reason {
                            HoldReason::NoAddress => "the address is not on this host",
                            HoldReason::NoListener => "nothing listens there",
                            HoldReason::Vanishing => "messages vanish before the socket",
                        };
                        (to, cause)
                    })
                }
                LaneOwner::ServiceSocket(cookie) => {
                    let socket = self.sockets.get(cookie).filter(|socket| socket.window.full_for(self.now) > UNREAD);
                    socket.map(|socket| (socket.flow.1, "a socket there is not read"))
                }
            });
        }
        BackendStatus { down: self.down(is_anything_read), unreachable, ..BackendStatus::default() }
    }

    /// An absent address is no reason: a health check may be what decides whether it comes back.
    fn down(&self, is_anything_read: bool) -> Option<String> {
        let HostState { interface, ports, .. } = &*self.host;
        let is_open = |destination: &&Destination| destination.hold_reason.is_none();
        let open = || self.destinations.values().filter(is_open);
        let is_vanishing = |(_, owner): (usize, LaneOwner)| {
            let LaneOwner::Destination(to) = owner else { return false };
            self.destinations.get(&to).and_then(|it| it.hold_reason).is_some_and(|(it, ..)| it == HoldReason::Vanishing)
        };
        let is_unread = |socket: &ServiceSocket| socket.window.full_for(self.now) > UNREAD;
        let is_in_use = |socket: &ServiceSocket| !is_unread(socket) && self.now < socket.last_used + IN_USE;
        let is_unread = self.sockets.iter().any(is_unread) && !self.sockets.iter().any(is_in_use);
        if !self.host.has_carrier.load(Relaxed) {
            Some(format!("{interface:?} has no carrier"))
        } else if !self.host.is_redirected() {
            Some("its TAP device is down or gone".into())
        } else if self.host.listeners.load(Relaxed) == 0 && !open().any(|destination| destination.translation.is_some())
        {
            Some(format!("nothing listens on UDP ports {ports:?}"))
        } else if self.lanes.owners().any(is_vanishing) && open().all(|it| self.now > it.last_sent + UNREAD) {
            Some("messages vanish before its socket; look at the firewall and at rp_filter".into())
        } else {
            (is_unread && !is_anything_read).then(|| "it has stopped reading its socket".into())
        }
    }
}
