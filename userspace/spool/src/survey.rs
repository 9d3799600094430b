//! What one queue has on disk, found without reading a body or changing a byte.

use std::collections::BTreeMap;

use floodway_engine::batch::Summary;

use crate::folder::{self, Folder};
use crate::format::{Cursor, Header};
use crate::segment::{self, Name};
use crate::{Damage, Error};

/// The most gaps in the ids that one report of a loss names.
const NAMED_GAPS: usize = 16;

#[derive(Debug)]
pub struct Segment {
    pub name: Name,
    pub bytes: u64,
    pub sealed: bool,
    /// Its undelivered batch with the lowest id.
    pub first: Option<Summary>,
}

pub struct Survey {
    pub folder: Folder,
    pub segments: Vec<Segment>,
    /// As saved, but with ids and serials beyond all that were found.
    pub cursor: Cursor,
    pub damage: Vec<Damage>,
    saved: Cursor,
}

/// An undelivered batch.
pub struct Stored {
    pub segment: Name,
    pub header: Header,
    pub summary: Summary,
}

impl Survey {
    /// A queue that has no folder yet.
    pub fn empty(folder: Folder) -> Self {
        let cursor = Cursor { next_id: 1.into(), ..Cursor::default() };
        Self { folder, segments: Vec::new(), cursor, damage: Vec::new(), saved: cursor }
    }

    pub fn of(folder: Folder) -> Result<Self, Error> {
        let mut survey = Self::empty(folder);
        let (saved, damage) = survey.folder.load();
        survey.saved = saved.unwrap_or(survey.saved);
        survey.cursor = survey.saved;
        let files = folder::entries(&survey.folder.0)?.into_iter().filter(|(_, kind)| kind.is_file());
        let names: Vec<_> = files.filter_map(|(name, _)| Name::parse(&name)).collect();
        let missing = || Damage::new(&survey.folder.cursor_path(), None, "lost; some messages may be delivered again");
        survey.damage.extend(damage.or_else(|| (saved.is_none() && !names.is_empty()).then(missing)));
        for name in names {
            let segment::Contents { bytes, sealed, headers, damage } = segment::contents(&survey.folder, name)?;
            headers.iter().for_each(|header| survey.cursor.cover(header));
            let first = headers.iter().filter_map(|header| survey.undelivered(header)).min_by_key(|it| it.id);
            survey.segments.push(Segment { name, bytes, sealed, first });
            survey.damage.extend(damage);
        }
        Ok(survey)
    }

    fn undelivered(&self, header: &Header) -> Option<Summary> {
        let id = header.id.get();
        let messages = header.messages.get();
        (!self.saved.passed(id, messages)).then(|| header.summary(self.saved.taken_of(id, messages)))
    }

    /// The undelivered batches in order of id. Only the headers of segments whose ids overlap are in memory at once.
    pub fn batches(&self) -> impl Iterator<Item = Result<Stored, Error>> {
        let mut unread: Vec<_> = self.segments.iter().filter_map(|it| Some((it.first?.id, it.name))).collect();
        unread.sort_by(|a, b| b.cmp(a));
        let mut ahead = BTreeMap::<u64, Stored>::new();
        std::iter::from_fn(move || {
            while let Some((_, segment)) =
                unread.pop_if(|(first, _)| ahead.keys().next().is_none_or(|id| *first <= *id))
            {
                let headers = match segment::contents(&self.folder, segment) {
                    Ok(contents) => contents.headers,
                    Err(error) => return Some(Err(error)),
                };
                for header in headers {
                    let Some(summary) = self.undelivered(&header) else { continue };
                    // A failing disk can keep a refused batch beside its retry. The later one was synced.
                    if ahead.get(&summary.id).is_none_or(|other| other.header.serial < header.serial) {
                        ahead.insert(summary.id, Stored { segment, header, summary });
                    }
                }
            }
            ahead.pop_first().map(|(_, stored)| Ok(stored))
        })
    }

    /// Visits the undelivered batches, and returns how many messages the cursor expected beyond those.
    pub fn tally(&mut self, mut visit: impl FnMut(&Stored)) -> Result<u64, Error> {
        let mut lost = self.saved.waiting.get();
        let mut expected = self.saved.id.get().max(1);
        let mut gaps = Vec::new();
        let mut gap = |first: u64, next: u64| {
            if first < next && gaps.len() < NAMED_GAPS {
                gaps.push(first..=next - 1);
            }
        };
        for stored in self.batches() {
            let stored = stored?;
            if stored.header.serial < self.saved.next_serial {
                lost = lost.saturating_sub((stored.summary.messages - stored.summary.taken).into());
            }
            gap(expected, stored.summary.id);
            expected = stored.summary.id.saturating_add(1);
            visit(&stored);
        }
        gap(expected, self.saved.next_id.get());
        // What a running gateway delivered meanwhile is not lost.
        if lost == 0 || self.folder.load().0.is_some_and(|now| now.generation != self.saved.generation) {
            return Ok(0);
        }
        let what = format!("missing or damaged; {lost} messages are lost");
        self.damage.push(Damage { path: self.folder.0.clone(), batches: gaps, what });
        Ok(lost)
    }
}
