//! Damage on disk, which is reported and does not stop a spool.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// Something wrong on disk. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    /// The file, or the queue's folder when the file is gone or not known.
    pub path: PathBuf,
    /// The ids of the batches concerned, where they are known.
    pub batches: Vec<RangeInclusive<u64>>,
    pub what: String,
}

impl Damage {
    pub(crate) fn new(path: &Path, batch: Option<u64>, what: impl ToString) -> Self {
        let batches = Vec::from_iter(batch.map(|id| id..=id));
        Self { path: path.into(), batches, what: what.to_string() }
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        for ids in &self.batches {
            match (ids.start(), ids.end()) {
                (first, last) if first == last => write!(f, ", batch {first}")?,
                (first, last) => write!(f, ", batches {first} to {last}")?,
            }
        }
        write!(f, ": {}", self.what)
    }
}
