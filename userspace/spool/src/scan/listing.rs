//! Looking into a spool from outside: no lock is taken and nothing is changed.

use std::io::ErrorKind;
use std::path::Path;

use floodway_engine::batch::Batch;

use super::queue::{QueueScan, StoredBatch};
use crate::disk::folder::{QueueFolder, QueueNames};
use crate::disk::segment;
use crate::{Damage, Error};

/// One queue on disk.
pub struct Listing {
    pub backend: String,
    pub priority: String,
    /// Batches and messages not yet delivered.
    pub batches: u64,
    pub messages: u64,
    /// The size of its segments.
    pub bytes: u64,
    /// The earliest and latest arrival in those batches, in nanoseconds since 1970.
    pub oldest: Option<u64>,
    pub newest: Option<u64>,
    /// Undelivered messages known to be lost to damage. They are not among `messages`.
    pub lost: u64,
    pub damage: Vec<Damage>,
    scan: QueueScan,
}

/// One undelivered message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredMessage {
    pub arrived: u64,
    pub bytes: Vec<u8>,
}

/// Lists every queue from its headers alone. [`Listing::verify`] also finds damage within batches.
pub fn list(directory: &Path) -> Result<Vec<Listing>, Error> {
    QueueFolder::all(directory)?.into_iter().map(Listing::of).collect()
}

impl Listing {
    pub(crate) fn of(folder: QueueFolder) -> Result<Self, Error> {
        let QueueNames { backend, priority } = folder.names();
        let mut scan = QueueScan::of(folder)?;
        let mut batches = 0;
        let mut messages = 0;
        let mut oldest = None::<u64>;
        let mut newest = None;
        let lost = scan.visit_batches(|stored| {
            let summary = stored.summary;
            batches += 1;
            messages += stored.undelivered_messages();
            oldest = Some(summary.oldest.min(oldest.unwrap_or(u64::MAX)));
            newest = newest.max(Some(summary.newest));
        })?;
        let bytes = scan.segments.iter().map(|segment| segment.bytes).sum();
        let damage = std::mem::take(&mut scan.damage);
        Ok(Self { backend, priority, batches, messages, bytes, oldest, newest, lost, damage, scan })
    }

    /// Reads every batch, and moves those that fail their checksum to `lost` and `damage`.
    pub fn verify(mut self) -> Self {
        for UnreadableBatch { damage, messages } in read_batches(&self.scan).filter_map(Result::err) {
            self.batches = self.batches.saturating_sub(1);
            self.messages = self.messages.saturating_sub(messages);
            self.lost += messages;
            self.damage.push(damage);
        }
        self
    }

    /// The undelivered messages in the order of their return. An error stands for one batch, and more may follow.
    pub fn records(&self) -> impl Iterator<Item = Result<StoredMessage, Damage>> {
        read_batches(&self.scan).flat_map(|batch| match batch {
            Ok(batch) => {
                let left = batch.records().skip(batch.summary.taken as usize);
                left.map(|record| Ok(StoredMessage { arrived: record.arrived, bytes: record.bytes.into() })).collect()
            }
            Err(UnreadableBatch { damage, .. }) => vec![Err(damage)],
        })
    }
}

struct UnreadableBatch {
    damage: Damage,
    /// The undelivered messages that it costs.
    messages: u64,
}

/// Reads each undelivered batch.
fn read_batches(scan: &QueueScan) -> impl Iterator<Item = Result<Batch, UnreadableBatch>> {
    scan.batches().filter_map(|stored| match stored {
        Ok(stored) => read_batch(&scan.folder, &stored).transpose(),
        Err(error) => Some(Err(UnreadableBatch { damage: Damage::new(&scan.folder.path, None, error), messages: 0 })),
    })
}

/// `None` if a running gateway has just delivered it.
fn read_batch(folder: &QueueFolder, stored: &StoredBatch) -> Result<Option<Batch>, UnreadableBatch> {
    let mut batch = Batch { summary: stored.summary, body: Vec::new() };
    match segment::read(folder, stored.segment, stored.header.offset.get(), &mut batch) {
        Ok(()) => Ok(Some(batch)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => {
            let damage = Damage::new(&stored.segment.path(folder), Some(stored.summary.id), error);
            Err(UnreadableBatch { damage, messages: stored.undelivered_messages() })
        }
    }
}
