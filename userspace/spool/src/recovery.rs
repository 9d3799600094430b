//! Recovery at the start: turning what is on disk into catalogs, and into backlogs for the engines.

use std::io;
use std::path::Path;

use floodway_engine::batch::BatchSummary;

use crate::disk::files;
use crate::disk::folder::DiskThread;
use crate::scan::queue::QueueScan;
use crate::shared::catalog::Catalog;
use crate::{Damage, Error, Listing};

/// What a configured queue had on disk at the start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// In order of id. Only the first can have messages taken.
    pub batches: Vec<BatchSummary>,
    pub next_id: u64,
    /// Undelivered messages that damage has cost since the last run. Damage within a batch shows when it is read.
    pub lost: u64,
}

/// What was on disk at the start. None of it has been logged.
#[derive(Default)]
pub struct RecoveredSpool {
    /// One for each configured queue.
    pub backlogs: Vec<Backlog>,
    pub damage: Vec<Damage>,
    /// Queues that hold segments and are not configured. They stay as they are, and count toward `max_size`.
    pub unconfigured: Vec<Listing>,
}

/// Builds a queue's catalog, and adds its backlog and damage to `found`.
pub fn recover(scan: &mut QueueScan, found: &mut RecoveredSpool) -> Result<Catalog, Error> {
    let mut catalog = Catalog::new(scan.cursor);
    let mut batches = Vec::new();
    let lost = scan.visit_batches(|stored| {
        catalog.insert(stored.segment, &stored.header);
        batches.push(stored.summary);
    })?;
    found.backlogs.push(Backlog { batches, next_id: scan.cursor.next_id.get(), lost });
    found.damage.append(&mut scan.damage);
    Ok(catalog)
}

/// Records what was found, so that a loss is counted once, and syncs what a killed gateway left in the page cache.
pub fn persist(directory: &Path, scan: &QueueScan, catalog: &mut Catalog) -> io::Result<()> {
    for segment in scan.segments.iter().filter(|segment| !segment.sealed) {
        files::sync(&segment.name.path(&scan.folder))?;
    }
    files::sync(directory)?;
    for thread in [DiskThread::Writer, DiskThread::Reader] {
        scan.folder.save_cursor(thread, catalog.snapshot())?;
    }
    Ok(())
}
