//! Tells XDP how much may go to one backend unranked. `bpf/police.h` is the other side.

use crate::layout::{POLICER_FRACTION_BITS, Policer};
use crate::shared_state::SharedState;
use floodway_engine::UnrankedPace;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// It dereferences to the token bucket that XDP and the backend's engines share.
#[derive(Clone)]
pub struct BackendPolicer {
    shared: SharedState,
    backend: usize,
}

/// What has come up to a policer's window so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WindowCounts {
    /// In units, of which a message takes one, and one more for each KiB.
    pub used: u64,
    /// In messages.
    pub refused: u64,
}

impl SharedState {
    pub fn policer(&self, backend: usize) -> BackendPolicer {
        BackendPolicer { shared: self.clone(), backend }
    }

    /// The workers' clock is `CLOCK_MONOTONIC` plus this.
    pub fn set_clock_offset(&self, offset: u64) {
        self.global().clock_offset.store(offset, Relaxed);
    }
}

impl BackendPolicer {
    fn state(&self) -> &Policer {
        &self.shared.global().policers[self.backend]
    }

    /// None stands for a backend without a rate.
    pub fn set_pace(&self, pace: Option<UnrankedPace>) {
        let state = self.state();
        let scaled = pace.map_or(0, |pace| (pace.nanos_per_unit * f64::from(1 << POLICER_FRACTION_BITS)).ceil() as u64);
        if let Some(pace) = pace {
            state.reserve.store(pace.reserve, Relaxed);
            state.burst.store(pace.burst, Relaxed);
            state.counts_bytes.store(pace.counts_bytes.into(), Relaxed);
            state.has_backlog.store(pace.has_backlog.into(), Relaxed);
        }
        if state.nanos_per_unit.swap(scaled, Relaxed) != scaled {
            // A debt run up at a slow rate would silence a fast one for long.
            state.share_paid_until.store(0, Relaxed);
        }
    }

    pub fn window(&self) -> WindowCounts {
        WindowCounts {
            used: self.state().window_used.load(Relaxed),
            refused: self.state().window_refused.load(Relaxed),
        }
    }

    /// Nothing more passes once [`WindowCounts::used`] has reached the limit.
    pub fn set_window_limit(&self, limit: Option<u64>) {
        self.state().window_limit.store(limit.unwrap_or(u64::MAX), Relaxed);
    }
}

impl Deref for BackendPolicer {
    type Target = AtomicU64;

    fn deref(&self) -> &AtomicU64 {
        &self.state().paid_until
    }
}
