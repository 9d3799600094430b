//! Taking the spool's folder while running, because it was replaced or could not be made at the start.

use std::fs;

use crate::Error;
use crate::hold::Lock;
use crate::inventory::Inventory;
use crate::panics::lock;
use crate::segment::Name;
use crate::spool::Shared;

/// Makes the folder if need be, locks it, and returns the room in it. `is_ours` knows each queue's segments.
pub fn retake(shared: &Shared, is_ours: impl Fn(usize, Name) -> bool) -> Result<u64, Error> {
    let directory = &shared.hold.directory;
    let taken = Lock::take(directory)?;
    let folders: Vec<_> = shared.queues.iter().map(|(folder, _)| folder.clone()).collect();
    let Inventory { surveys, room, .. } = Inventory::of(directory, shared.max_size, &folders)?;

    let mut delivered = Vec::new();
    for (queue, survey) in surveys.iter().enumerate() {
        for segment in survey.segments.iter().filter(|it| !is_ours(queue, it.name)) {
            // Another run's ids clash with ours, and an engine adopts a backlog only at its start.
            if segment.first.is_some() {
                return Err(Error::Foreign(survey.folder.0.clone()));
            }
            delivered.push(segment.name.path(&survey.folder));
        }
    }
    // Under our cursor these could look undelivered.
    delivered.iter().try_for_each(|path| fs::remove_file(path).map_err(Error::at(path)))?;
    for (survey, (_, catalog)) in surveys.iter().zip(&shared.queues) {
        lock(catalog).outrank(&survey.cursor);
    }
    shared.hold.replace(Some(taken));
    Ok(room)
}
