//! Locking the spool's folder while running, because it was replaced or could not be made at the start.

use std::fs;

use crate::Error;
use crate::disk::directory::DirectoryLock;
use crate::disk::segment::SegmentName;
use crate::mutex::lock;
use crate::scan::spool::SpoolScan;
use crate::shared::SpoolState;

/// Makes the folder if need be, locks it, and returns its capacity. `is_ours` knows each queue's segments.
pub fn relock_directory(shared: &SpoolState, is_ours: impl Fn(usize, SegmentName) -> bool) -> Result<u64, Error> {
    let directory = &shared.directory.path;
    let new_lock = DirectoryLock::take(directory)?;
    let folders: Vec<_> = shared.queues.iter().map(|queue| queue.folder.clone()).collect();
    let SpoolScan { queues: scans, capacity, .. } = SpoolScan::of(directory, shared.max_size, &folders)?;

    let mut delivered = Vec::new();
    for (queue, scan) in scans.iter().enumerate() {
        for segment in scan.segments.iter().filter(|it| !is_ours(queue, it.name)) {
            // Another run's ids clash with ours, and an engine adopts a backlog only at its start.
            if segment.first.is_some() {
                return Err(Error::Foreign(scan.folder.path.clone()));
            }
            delivered.push(segment.name.path(&scan.folder));
        }
    }
    // Under our cursor these could look undelivered.
    for path in &delivered {
        fs::remove_file(path).map_err(Error::at(path))?;
    }
    for (scan, queue) in scans.iter().zip(&shared.queues) {
        lock(&queue.catalog).raise_generation(&scan.cursor);
    }
    shared.directory.set_lock(Some(new_lock));
    Ok(capacity)
}
