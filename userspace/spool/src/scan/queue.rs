//! What one queue has on disk, found without reading a body or changing a byte.

use std::collections::BTreeMap;

use floodway_engine::batch::BatchSummary;

use super::segment::{self, SegmentContents};
use crate::disk::files;
use crate::disk::folder::{LoadedCursor, QueueFolder};
use crate::disk::segment::SegmentName;
use crate::format::{BatchHeader, Cursor};
use crate::{Damage, Error};

/// The most gaps in the ids that one report of a loss names.
const NAMED_GAPS: usize = 16;

#[derive(Debug)]
pub struct ScannedSegment {
    pub name: SegmentName,
    pub bytes: u64,
    pub sealed: bool,
    /// Its undelivered batch with the lowest id.
    pub first: Option<BatchSummary>,
}

pub struct QueueScan {
    pub folder: QueueFolder,
    pub segments: Vec<ScannedSegment>,
    /// As saved, but with ids and serials beyond all that were found.
    pub cursor: Cursor,
    pub damage: Vec<Damage>,
    saved: Cursor,
}

/// An undelivered batch.
pub struct StoredBatch {
    pub segment: SegmentName,
    pub header: BatchHeader,
    pub summary: BatchSummary,
}

impl StoredBatch {
    pub fn undelivered_messages(&self) -> u64 {
        (self.summary.messages - self.summary.taken).into()
    }
}

impl QueueScan {
    /// A queue that has no folder yet.
    pub fn empty(folder: QueueFolder) -> Self {
        let cursor = Cursor { next_id: 1.into(), ..Cursor::default() };
        Self { folder, segments: Vec::new(), cursor, damage: Vec::new(), saved: cursor }
    }

    pub fn of(folder: QueueFolder) -> Result<Self, Error> {
        let mut scan = Self::empty(folder);
        let LoadedCursor { cursor: saved, damage } = scan.folder.load_cursor();
        scan.saved = saved.unwrap_or(scan.saved);
        scan.cursor = scan.saved;
        let entries = files::entries(&scan.folder.path)?;
        let plain_files = entries.iter().filter(|entry| entry.kind.is_file());
        let names: Vec<_> = plain_files.filter_map(|file| SegmentName::parse(&file.name)).collect();
        if let Some(damage) = damage {
            scan.damage.push(damage);
        } else if saved.is_none() && !names.is_empty() {
            let path = scan.folder.cursor_path();
            scan.damage.push(Damage::new(&path, None, "lost; some messages may be delivered again"));
        }
        for name in names {
            let SegmentContents { bytes, sealed, headers, damage } = segment::contents(&scan.folder, name)?;
            for header in &headers {
                scan.cursor.reserve_numbers(header);
            }
            let first = headers.iter().filter_map(|header| scan.undelivered(header)).min_by_key(|it| it.id);
            scan.segments.push(ScannedSegment { name, bytes, sealed, first });
            scan.damage.extend(damage);
        }
        Ok(scan)
    }

    fn undelivered(&self, header: &BatchHeader) -> Option<BatchSummary> {
        let id = header.id.get();
        let messages = header.messages.get();
        (!self.saved.has_passed(id, messages)).then(|| header.summary(self.saved.taken_of(id, messages)))
    }

    /// The undelivered batches in order of id. Only the headers of segments whose ids overlap are in memory at once.
    pub fn batches(&self) -> impl Iterator<Item = Result<StoredBatch, Error>> {
        let mut unread: Vec<_> = self.segments.iter().filter_map(|it| Some((it.first?.id, it.name))).collect();
        unread.sort_by(|a, b| b.cmp(a));
        let mut ahead = BTreeMap::<u64, StoredBatch>::new();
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
                        ahead.insert(summary.id, StoredBatch { segment, header, summary });
                    }
                }
            }
            ahead.pop_first().map(|(_, stored)| Ok(stored))
        })
    }

    /// Visits the undelivered batches, and returns how many messages the cursor expected beyond those.
    pub fn visit_batches(&mut self, mut visit: impl FnMut(&StoredBatch)) -> Result<u64, Error> {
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
                lost = lost.saturating_sub(stored.undelivered_messages());
            }
            gap(expected, stored.summary.id);
            expected = stored.summary.id.saturating_add(1);
            visit(&stored);
        }
        gap(expected, self.saved.next_id.get());
        // What a running gateway delivered meanwhile is not lost.
        let cursor_has_moved =
            || self.folder.load_cursor().cursor.is_some_and(|now| now.generation != self.saved.generation);
        if lost == 0 || cursor_has_moved() {
            return Ok(0);
        }
        let what = format!("missing or damaged; {lost} messages are lost");
        self.damage.push(Damage { path: self.folder.path.clone(), batches: gaps, what });
        Ok(lost)
    }
}
