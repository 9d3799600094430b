//! What a worker tells the XDP program on every tick.

use crate::clock::Clock;
use crate::memory::Pipeline;
use floodway_xdp::SharedState;

pub(crate) struct XdpUpdates {
    pub shared: SharedState,
    pub worker: usize,
    pub clock: Clock,
}

impl XdpUpdates {
    /// Shows that the worker is alive, and says how much of each backend's pace is left for unranked traffic.
    pub(super) fn publish(&self, pipeline: &mut Pipeline, now: u64) {
        self.shared.heartbeat(self.worker, self.clock.monotonic(now));
        pipeline.each_engine(|engine, _| {
            let policer = self.shared.policer(engine.backend());
            engine.note_unranked(policer.window().used);
            policer.set_pace(engine.unranked_pace());
        });
    }
}
