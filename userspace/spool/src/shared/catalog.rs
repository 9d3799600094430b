//! Where a queue's undelivered batches are. Both disk threads use it, so nothing here touches the disk.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::disk::segment::SegmentName;
use crate::format::{BatchHeader, Cursor};

#[derive(Clone, Copy)]
pub struct BatchLocation {
    pub segment: SegmentName,
    pub offset: u64,
    id: u64,
    messages: u32,
}

#[derive(Default)]
pub struct Catalog {
    cursor: Cursor,
    /// In order of id.
    locations: VecDeque<BatchLocation>,
    /// The messages in `locations`, taken or not.
    messages: u64,
    /// How many of `locations` are in each segment.
    live: BTreeMap<SegmentName, u32>,
}

impl Catalog {
    pub fn new(cursor: Cursor) -> Self {
        Self { cursor, ..Self::default() }
    }

    /// Adds a synced batch, unless the cursor has passed it meanwhile.
    pub fn insert(&mut self, segment: SegmentName, header: &BatchHeader) {
        let location = BatchLocation {
            segment,
            offset: header.offset.get(),
            id: header.id.get(),
            messages: header.messages.get(),
        };
        self.cursor.reserve_numbers(header);
        if self.cursor.has_passed(location.id, location.messages) {
            return;
        }
        self.messages += u64::from(location.messages);
        *self.live.entry(segment).or_default() += 1;
        match self.position(location.id) {
            Ok(at) => {
                let replaced = std::mem::replace(&mut self.locations[at], location);
                self.release(replaced);
            }
            Err(at) => self.locations.insert(at, location),
        }
    }

    /// Undoes [`Self::insert`]. Returns whether the batch was there.
    pub fn remove(&mut self, segment: SegmentName, header: &BatchHeader) -> bool {
        let at = self.position(header.id.get()).ok().filter(|&at| self.locations[at].segment == segment);
        let Some(location) = at.and_then(|at| self.locations.remove(at)) else { return false };
        self.release(location);
        true
    }

    /// Where a batch is in `locations`, or else where it belongs.
    fn position(&self, id: u64) -> Result<usize, usize> {
        self.locations.binary_search_by_key(&id, |it| it.id)
    }

    fn release(&mut self, location: BatchLocation) {
        self.messages -= u64::from(location.messages);
        if let Entry::Occupied(mut live) = self.live.entry(location.segment) {
            *live.get_mut() -= 1;
            if *live.get() == 0 {
                live.remove();
            }
        }
    }

    pub fn find(&self, id: u64) -> Option<BatchLocation> {
        self.position(id).ok().map(|at| self.locations[at])
    }

    pub fn is_live(&self, segment: SegmentName) -> bool {
        self.live.contains_key(&segment)
    }

    pub fn live_segments(&self) -> Vec<SegmentName> {
        self.live.keys().copied().collect()
    }

    /// Moves the cursor, but never back.
    pub fn advance(&mut self, id: u64, taken: u32) {
        let cursor = &mut self.cursor;
        if (id, taken) > (cursor.id.get(), cursor.taken.get()) {
            cursor.id = id.into();
            cursor.taken = taken.into();
            // A new batch under an id that the cursor has touched would be skipped.
            let first_untouched = id.saturating_add(u64::from(taken > 0));
            cursor.next_id = cursor.next_id.max(first_untouched.into());
        }
        while let Some(location) = self.locations.pop_front_if(|it| self.cursor.has_passed(it.id, it.messages)) {
            self.release(location);
        }
    }

    /// Drops these segments' batches. Returns their ids in unbroken runs, since an id between two may be elsewhere.
    pub fn evict(&mut self, segments: &[SegmentName]) -> Vec<RangeInclusive<u64>> {
        let evicted: Vec<_> = self.locations.iter().filter(|it| segments.contains(&it.segment)).copied().collect();
        self.locations.retain(|it| !segments.contains(&it.segment));
        for &location in &evicted {
            self.release(location);
        }
        evicted.chunk_by(|a, b| a.id + 1 == b.id).map(|run| run[0].id..=run[run.len() - 1].id).collect()
    }

    /// The undelivered messages.
    pub fn waiting(&self) -> u64 {
        let taken = self.locations.front().map_or(0, |it| self.cursor.taken_of(it.id, it.messages));
        self.messages - u64::from(taken)
    }

    /// Makes later snapshots count for more than a cursor that was found on disk.
    pub fn raise_generation(&mut self, other: &Cursor) {
        self.cursor.generation = self.cursor.generation.max(other.generation);
    }

    /// The cursor to save now. Its generation is above all earlier ones.
    pub fn snapshot(&mut self) -> Cursor {
        self.cursor.waiting = self.waiting().into();
        self.cursor.generation = self.cursor.generation.get().saturating_add(1).into();
        self.cursor
    }

    /// Changes whenever there has been a snapshot.
    pub fn generation(&self) -> u64 {
        self.cursor.generation.get()
    }
}
