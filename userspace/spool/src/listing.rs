//! Looking into a spool from outside: no lock is taken and nothing is changed.

use std::io::ErrorKind;
use std::path::Path;

use floodway_engine::batch::Batch;

use crate::folder::Folder;
use crate::survey::{Stored, Survey};
use crate::{Damage, Error, segment};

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
    survey: Survey,
}

/// One undelivered message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub arrived: u64,
    pub bytes: Vec<u8>,
}

/// Lists every queue from its headers alone. [`Listing::verify`] also finds damage within batches.
pub fn list(directory: &Path) -> Result<Vec<Listing>, Error> {
    Folder::all(directory)?.into_iter().map(Listing::of).collect()
}

impl Listing {
    pub(crate) fn of(folder: Folder) -> Result<Self, Error> {
        let (backend, priority) = folder.names();
        let mut survey = Survey::of(folder)?;
        let mut batches = 0;
        let mut messages = 0;
        let mut oldest = None::<u64>;
        let mut newest = None;
        let lost = survey.tally(|Stored { summary, .. }| {
            batches += 1;
            messages += u64::from(summary.messages - summary.taken);
            oldest = Some(summary.oldest.min(oldest.unwrap_or(u64::MAX)));
            newest = newest.max(Some(summary.newest));
        })?;
        let bytes = survey.segments.iter().map(|segment| segment.bytes).sum();
        let damage = std::mem::take(&mut survey.damage);
        Ok(Self { backend, priority, batches, messages, bytes, oldest, newest, lost, damage, survey })
    }

    /// Reads every batch, and moves those that fail their checksum to `lost` and `damage`.
    pub fn verify(mut self) -> Self {
        for (damage, messages) in bodies(&self.survey).filter_map(Result::err) {
            self.batches = self.batches.saturating_sub(1);
            self.messages = self.messages.saturating_sub(messages);
            self.lost += messages;
            self.damage.push(damage);
        }
        self
    }

    /// The undelivered messages in the order of their return. An error stands for one batch, and more may follow.
    pub fn records(&self) -> impl Iterator<Item = Result<Message, Damage>> {
        bodies(&self.survey).flat_map(|batch| match batch {
            Ok(batch) => {
                let left = batch.records().skip(batch.summary.taken as usize);
                left.map(|record| Ok(Message { arrived: record.arrived, bytes: record.bytes.into() })).collect()
            }
            Err((damage, _)) => vec![Err(damage)],
        })
    }
}

/// Each undelivered batch, or what is wrong with it and how many messages that costs.
fn bodies(survey: &Survey) -> impl Iterator<Item = Result<Batch, (Damage, u64)>> {
    survey.batches().filter_map(|stored| {
        let Stored { segment, header, summary } = match stored {
            Ok(stored) => stored,
            Err(error) => return Some(Err((Damage::new(&survey.folder.0, None, error), 0))),
        };
        let mut batch = Batch { summary, body: Vec::new() };
        match segment::read(&survey.folder, segment, header.offset.get(), &mut batch) {
            Ok(()) => Some(Ok(batch)),
            // A running gateway has just delivered it.
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => {
                let damage = Damage::new(&segment.path(&survey.folder), Some(summary.id), error);
                Some(Err((damage, (summary.messages - summary.taken).into())))
            }
        }
    })
}
