//! Where a queue's undelivered batches are. Both disk threads use it, so nothing here touches the disk.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

use crate::format::{Cursor, Header};
use crate::segment::Name;

#[derive(Clone, Copy)]
pub struct Place {
    pub segment: Name,
    pub offset: u64,
    id: u64,
    messages: u32,
}

#[derive(Default)]
pub struct Catalog {
    cursor: Cursor,
    /// In order of id.
    places: VecDeque<Place>,
    /// The messages in `places`, taken or not.
    messages: u64,
    /// How many of `places` are in each segment.
    live: BTreeMap<Name, u32>,
}

impl Catalog {
    pub fn new(cursor: Cursor) -> Self {
        Self { cursor, ..Self::default() }
    }

    /// Adds a synced batch, unless the cursor has passed it meanwhile.
    pub fn insert(&mut self, segment: Name, header: &Header) {
        let place =
            Place { segment, offset: header.offset.get(), id: header.id.get(), messages: header.messages.get() };
        self.cursor.cover(header);
        if self.cursor.passed(place.id, place.messages) {
            return;
        }
        self.messages += u64::from(place.messages);
        *self.live.entry(segment).or_default() += 1;
        match self.places.binary_search_by_key(&place.id, |it| it.id) {
            Ok(at) => {
                let replaced = std::mem::replace(&mut self.places[at], place);
                self.release(replaced);
            }
            Err(at) => self.places.insert(at, place),
        }
    }

    /// Undoes [`Self::insert`]. Returns whether the batch was there.
    pub fn remove(&mut self, segment: Name, header: &Header) -> bool {
        let at = self.places.binary_search_by_key(&header.id.get(), |it| it.id).ok();
        let at = at.filter(|&at| self.places[at].segment == segment);
        let Some(place) = at.and_then(|at| self.places.remove(at)) else { return false };
        self.release(place);
        true
    }

    fn release(&mut self, place: Place) {
        self.messages -= u64::from(place.messages);
        if let Entry::Occupied(mut live) = self.live.entry(place.segment) {
            *live.get_mut() -= 1;
            if *live.get() == 0 {
                live.remove();
            }
        }
    }

    pub fn find(&self, id: u64) -> Option<Place> {
        self.places.binary_search_by_key(&id, |it| it.id).ok().map(|at| self.places[at])
    }

    pub fn is_live(&self, segment: Name) -> bool {
        self.live.contains_key(&segment)
    }

    pub fn live_segments(&self) -> Vec<Name> {
        self.live.keys().copied().collect()
    }

    /// Moves the cursor, but never back.
    pub fn advance(&mut self, id: u64, taken: u32) {
        let cursor = &mut self.cursor;
        if (id, taken) > (cursor.id.get(), cursor.taken.get()) {
            cursor.id = id.into();
            cursor.taken = taken.into();
            // A new batch under an id that the cursor has touched would be skipped.
            cursor.next_id = cursor.next_id.max(id.saturating_add(u64::from(taken > 0)).into());
        }
        while let Some(place) = self.places.pop_front_if(|it| self.cursor.passed(it.id, it.messages)) {
            self.release(place);
        }
    }

    /// Drops these segments' batches. Returns their ids in unbroken runs, since an id between two may be elsewhere.
    pub fn evict(&mut self, segments: &[Name]) -> Vec<RangeInclusive<u64>> {
        let evicted: Vec<_> = self.places.iter().filter(|it| segments.contains(&it.segment)).copied().collect();
        self.places.retain(|it| !segments.contains(&it.segment));
        evicted.iter().for_each(|&place| self.release(place));
        evicted.chunk_by(|a, b| a.id + 1 == b.id).map(|run| run[0].id..=run[run.len() - 1].id).collect()
    }

    /// The undelivered messages.
    pub fn waiting(&self) -> u64 {
        let taken = self.places.front().map_or(0, |it| self.cursor.taken_of(it.id, it.messages));
        self.messages - u64::from(taken)
    }

    /// Makes later snapshots count for more than a cursor that was found on disk.
    pub fn outrank(&mut self, other: &Cursor) {
        self.cursor.generation = self.cursor.generation.max(other.generation);
    }

    /// The cursor to save now. It outranks all earlier ones.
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
