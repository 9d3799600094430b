//! How a worker with nothing to do sleeps.

use super::Worker;
use crate::thread::FdWaker;
use crate::transport::Wakeup;
use nix::poll::{PollFd, PollFlags, ppoll};
use smallvec::SmallVec;
use std::os::fd::AsFd;
use std::time::Duration;

/// The shortest sleep in nanoseconds, which is also how long messages that only wait for the pace are left to gather.
const SHORTEST: u64 = 200_000;

impl Worker {
    /// Sleeps until a frame arrives, `waker` is woken, the pace allows a message, or a tick is due.
    pub(super) fn sleep(&mut self, waker: &FdWaker, now: u64) {
        let Some(until) = self.sleep_deadline(now) else { return };
        if self.pipeline.sleep() {
            let descriptors = self.transports.descriptors().chain([waker.as_fd()]);
            let mut watched: SmallVec<_, 64> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let timeout = Duration::from_nanos(until.saturating_sub(now).max(SHORTEST));
            // An interruption only cuts the sleep short.
            let _ = ppoll(&mut watched, Some(timeout.into()), None);
            if watched.last().is_some_and(|waker| waker.any() == Some(true)) {
                waker.reset();
            }
        }
        self.pipeline.woke();
    }

    /// None if it must not sleep at all.
    fn sleep_deadline(&mut self, now: u64) -> Option<u64> {
        let mut wakeup = Wakeup::OnEvent;
        self.transports.each(|transport| wakeup = wakeup.max(transport.wakeup()));
        if wakeup == Wakeup::Now {
            return None;
        } else if wakeup == Wakeup::Soon || self.pipeline.has_unsent() {
            return Some(now);
        }
        let due = self.transports.next_due(&mut self.pipeline);
        let checks = self.transports.egresses.iter().flatten().filter_map(|egress| egress.next_check());
        Some(checks.chain(due).fold(self.next_tick, u64::min))
    }

    /// Whether it should yield its core while it spins.
    pub(super) fn waits_for_process(&self) -> bool {
        self.transports.egresses.iter().flatten().any(|egress| egress.waits_for_process())
    }
}
