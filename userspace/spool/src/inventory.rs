//! What a whole spool has on disk, found without changing a byte.

use std::path::Path;

use crate::folder::Folder;
use crate::format::SLOT;
use crate::survey::Survey;
use crate::{Error, Listing};

pub struct Inventory {
    /// One for each configured queue.
    pub surveys: Vec<Survey>,
    /// The other queues that hold segments.
    pub unconfigured: Vec<Listing>,
    /// What the configured queues' segments may take.
    pub room: u64,
}

impl Inventory {
    pub fn of(directory: &Path, max_size: u64, configured: &[Folder]) -> Result<Self, Error> {
        Self::among(&Folder::all(directory)?, max_size, configured)
    }

    /// Takes only the `present` folders to exist.
    pub fn among(present: &[Folder], max_size: u64, configured: &[Folder]) -> Result<Self, Error> {
        let others = present.iter().filter(|folder| !configured.contains(folder));
        let mut unconfigured = others.cloned().map(Listing::of).collect::<Result<Vec<_>, _>>()?;
        let cursors = (2 * SLOT * (configured.len() + unconfigured.len())) as u64;
        unconfigured.retain(|listing| listing.bytes > 0);
        let room = max_size.saturating_sub(cursors + unconfigured.iter().map(|it| it.bytes).sum::<u64>());
        let survey = |it: Folder| if present.contains(&it) { Survey::of(it) } else { Ok(Survey::empty(it)) };
        let surveys = configured.iter().cloned().map(survey).collect::<Result<_, _>>()?;
        Ok(Self { surveys, unconfigured, room })
    }
}
