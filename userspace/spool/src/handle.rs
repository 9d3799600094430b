//! Submitting requests to an open spool, from any thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::thread::Thread;

use floodway_engine::batch::SpoolRequest;

use crate::shared::channels::{QueuedRequest, QueuedWrite, RequestChannels};

/// A worker's way to the spool.
#[derive(Clone)]
pub struct Handle {
    pub(crate) channels: Arc<RequestChannels>,
    pub(crate) queues: usize,
    pub(crate) writer: Thread,
    pub(crate) reader: Thread,
}

impl Handle {
    /// Never blocks, locks or allocates. Gives the request back if the spool is closed or too many are waiting: there
    /// is room for 256 buffers a queue, up to 16,384 in all, and 16 advances a queue.
    pub fn submit(&self, queue: usize, request: SpoolRequest) -> Result<(), SpoolRequest> {
        assert!(queue < self.queues, "the spool has no queue {queue}");
        if self.channels.closed.load(Acquire) {
            return Err(request);
        }
        match request {
            SpoolRequest::Write(batch) => {
                let pushed = self.channels.writer.push(QueuedWrite { queue, batch });
                self.writer.unpark();
                pushed.map_err(|refused| SpoolRequest::Write(refused.batch))
            }
            request => {
                let pushed = self.channels.reader.push(QueuedRequest { queue, request });
                self.reader.unpark();
                pushed.map_err(|refused| refused.request)
            }
        }
    }

    /// Whether one of the spool's threads has panicked, after which requests may go unanswered. One atomic load.
    pub fn has_panicked(&self) -> bool {
        self.channels.first_panic.has_happened()
    }
}
