//! Noticing that someone else has deleted segments with undelivered batches.

use floodway_engine::batch::SpoolReport;

use crate::disk::files;
use crate::disk::folder::DiskThread;
use crate::mutex::lock;
use crate::shared::{SpoolQueueState, SpoolState};

/// Drops, logs and reports a queue's batches whose files are gone. Both disk threads look, and only one finds each.
pub fn report_deleted_segments(shared: &SpoolState, queue: usize, thread: DiskThread) {
    let SpoolQueueState { folder, catalog } = &shared.queues[queue];
    let mut gone = lock(catalog).live_segments();
    gone.retain(|name| {
        shared.health.begin_step(thread);
        name.path(folder).metadata().is_err_and(|error| files::is_gone(&error))
    });
    if gone.is_empty() {
        return;
    }
    let mut catalog = lock(catalog);
    let before = catalog.waiting();
    let lost = catalog.evict(&gone);
    let messages = before - catalog.waiting();
    drop(catalog);
    if lost.is_empty() {
        return;
    }
    let what = match gone[..] {
        [name] => format!("the spool's file {:?} was", name.path(folder)),
        _ => format!("{} of the spool's files in {:?} were", gone.len(), folder.path),
    };
    tracing::error!("{what} deleted or moved; {messages} messages are lost");
    // The cursor no longer expects them, so the next start does not count them again.
    shared.save_cursor(queue, thread);
    for ids in lost {
        (shared.report)(queue, SpoolReport::Lost { first: *ids.start(), last: *ids.end() });
    }
}
