//! What a whole spool has on disk, and how much of its size that leaves the configured queues.

use std::path::Path;

use super::listing::Listing;
use super::queue::QueueScan;
use crate::Error;
use crate::disk::folder::QueueFolder;
use crate::format::CURSOR_SLOT_SIZE;

pub struct SpoolScan {
    /// One for each configured queue.
    pub queues: Vec<QueueScan>,
    /// The other queues that hold segments.
    pub unconfigured: Vec<Listing>,
    /// The bytes that the configured queues' segments may take.
    pub capacity: u64,
}

impl SpoolScan {
    pub fn of(directory: &Path, max_size: u64, configured: &[QueueFolder]) -> Result<Self, Error> {
        Self::among(&QueueFolder::all(directory)?, max_size, configured)
    }

    /// Takes only the `present` folders to exist.
    pub fn among(present: &[QueueFolder], max_size: u64, configured: &[QueueFolder]) -> Result<Self, Error> {
        let others = present.iter().filter(|folder| !configured.contains(folder));
        let mut unconfigured = others.cloned().map(Listing::of).collect::<Result<Vec<_>, _>>()?;
        let cursor_bytes = (2 * CURSOR_SLOT_SIZE * (configured.len() + unconfigured.len())) as u64;
        unconfigured.retain(|listing| listing.bytes > 0);
        let unconfigured_bytes: u64 = unconfigured.iter().map(|listing| listing.bytes).sum();
        let capacity = max_size.saturating_sub(cursor_bytes + unconfigured_bytes);

        let mut queues = Vec::new();
        for folder in configured.iter().cloned() {
            queues.push(if present.contains(&folder) { QueueScan::of(folder)? } else { QueueScan::empty(folder) });
        }
        Ok(Self { queues, unconfigured, capacity })
    }
}
