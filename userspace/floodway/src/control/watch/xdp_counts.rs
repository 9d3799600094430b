//! What XDP has counted on one port.

use floodway_engine::{MAX_PRIORITIES, PassReason};
use floodway_xdp::SharedState;
use std::ops::Range;

/// In the order of [`PassReason::ALL`].
pub(super) type ByReason = [u64; PassReason::ALL.len()];

#[derive(Clone, Copy, Default)]
pub(super) struct XdpCounts {
    /// Steered, shed or blocked. It wraps, so it tells only whether there were any more.
    pub ranked: u64,
    pub passed: ByReason,
}

pub(super) struct XdpCounters {
    shared: SharedState,
    queues: Range<usize>,
}

impl XdpCounters {
    pub(super) fn of(shared: &SharedState, queues: Range<usize>) -> Self {
        Self { shared: shared.clone(), queues }
    }

    pub(super) fn read(&self, backends: usize) -> XdpCounts {
        let mut counts = XdpCounts::default();
        for queue in self.queues.clone() {
            counts.ranked += u64::from(self.shared.steered(queue));
            for backend in 0..backends {
                counts.ranked += self.shared.blocked(queue, backend);
                counts.ranked +=
                    (0..MAX_PRIORITIES).map(|priority| self.shared.shed(queue, backend, priority)).sum::<u64>();
            }
            for why in PassReason::ALL {
                counts.passed[why as usize] += self.shared.passed_on(queue, why);
            }
        }
        counts
    }
}
