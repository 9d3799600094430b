//! Passes the engines' requests to the spool's threads.

use floodway_engine::Engine;
use floodway_spool::Handle;

#[derive(Clone)]
pub(crate) struct SpoolSubmitter {
    pub handle: Handle,
    /// The backend and priority of each of the spool's queues, in order.
    pub queues: Vec<(usize, usize)>,
}

impl SpoolSubmitter {
    #[inline]
    pub(super) fn submit_requests(&self, engine: &mut Engine) {
        while let Some((priority, request)) = engine.next_request() {
            let queue = self.queues.binary_search(&(engine.backend(), priority)).expect("only sweeping priorities ask");
            let submitted = self.handle.submit(queue, request);
            assert!(submitted.is_ok(), "the spool has room for all of an engine's buffers, and outlives the workers");
        }
    }
}
