//! The state of an open spool, which its threads share.

pub mod catalog;
pub mod channels;
pub mod health;
pub mod in_flight;
mod panic;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};

use floodway_engine::batch::SpoolReport;

use crate::disk::directory::SpoolDirectory;
use crate::disk::files;
use crate::disk::folder::{DiskThread, QueueFolder};
use crate::mutex::lock;
use catalog::Catalog;
use channels::RequestChannels;
use health::DiskHealth;
use in_flight::InFlightWrites;

pub struct SpoolQueueState {
    pub folder: QueueFolder,
    pub catalog: Mutex<Catalog>,
}

pub struct SpoolState {
    pub queues: Vec<SpoolQueueState>,
    pub channels: Arc<RequestChannels>,
    pub directory: SpoolDirectory,
    pub max_size: u64,
    pub in_flight: InFlightWrites,
    pub reader_done: AtomicBool,
    pub health: DiskHealth,
    pub report: Box<dyn Fn(usize, SpoolReport) + Send + Sync>,
}

impl SpoolState {
    /// Writes a queue's cursor as it is now, without a sync. A failure is only logged.
    pub fn save_cursor(&self, queue: usize, thread: DiskThread) {
        let SpoolQueueState { folder, catalog } = &self.queues[queue];
        let cursor = lock(catalog).snapshot();
        let save = |locked| if locked { folder.save_cursor(thread, cursor).map(drop) } else { Ok(()) };
        match self.directory.is_locked().and_then(save) {
            // Without a folder nothing is on disk. The writer saves the cursor when it makes one.
            Err(error) if !files::is_gone(&error) => self.health.record_failing(&error),
            _ => {}
        }
    }

    /// Whether it is the writer's turn to end. A reader that has panicked is done before the close.
    pub fn is_closing(&self) -> bool {
        self.channels.closed.load(Acquire) && self.reader_done.load(Acquire)
    }
}
