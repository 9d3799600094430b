//! Random requests and restarts, compared with a map of what should be there.

use std::collections::BTreeMap;
use std::path::Path;

use floodway_engine::batch::{Batch, BatchSummary, SpoolReport, SpoolRequest};
use floodway_spool::{MIN_SIZE, RecoveredSpool};

use crate::rig::{self, Rig};

const QUEUES: usize = 3;

#[derive(Default)]
struct Model {
    /// The count and length of the messages in each undelivered batch.
    held: BTreeMap<u64, (u64, usize)>,
    cursor: (u64, u32),
    next_id: u64,
    /// Ids that were given out and are not on disk.
    late: Vec<u64>,
}

impl Model {
    fn batch(&self, id: u64) -> Option<Batch> {
        self.held.get(&id).map(|&(messages, len)| rig::batch(id, messages, len))
    }

    fn drop_delivered(&mut self) {
        self.held.retain(|&id, &mut (messages, _)| (id, messages as u32) > self.cursor);
    }

    fn pick_id(&mut self, rng: &mut fastrand::Rng) -> u64 {
        if !self.late.is_empty() && rng.u8(..4) == 0 {
            return self.late.swap_remove(rng.usize(..self.late.len()));
        }
        if rng.u8(..6) == 0 {
            self.late.push(self.next_id);
            self.next_id += 1;
        }
        self.next_id += 1;
        self.next_id - 1
    }
}

/// Checks a start, and the view from outside, against the models.
fn compare(directory: &Path, found: &RecoveredSpool, models: &mut [Model]) {
    assert_eq!(found.damage, []);
    let listings = floodway_spool::list(directory).unwrap();
    for (queue, (backlog, model)) in found.backlogs.iter().zip(models).enumerate() {
        let mut summaries = Vec::new();
        let mut messages = Vec::new();
        for batch in model.held.keys().filter_map(|&id| model.batch(id)) {
            let taken = if batch.summary.id == model.cursor.0 { model.cursor.1 } else { 0 };
            summaries.push(BatchSummary { taken, ..batch.summary });
            messages.extend(rig::messages(&batch).skip(taken as usize));
        }
        assert_eq!((&backlog.batches, backlog.lost), (&summaries, 0));
        let listing = listings.iter().find(|listing| listing.priority == format!("p{queue}"));
        assert_eq!(listing.map_or(0, |listing| listing.messages), messages.len() as u64);
        assert!(listing.iter().flat_map(|listing| listing.records()).map(Result::unwrap).eq(messages));
        assert!(model.held.keys().all(|&id| id < backlog.next_id));
        // A queue that never had a batch on disk has no cursor to remember.
        let cursor = if listing.is_some() { model.cursor } else { (0, 0) };
        assert!((backlog.next_id, 0) >= cursor.max((1, 0)), "a new batch would be skipped");
        model.next_id = backlog.next_id;
        model.cursor = cursor;
        model.late = Vec::new();
    }
}

/// Submits a few writes at once, and perhaps an advance that overtakes them.
fn burst(rig: &mut Rig, rng: &mut fastrand::Rng, queue: usize, model: &mut Model) -> usize {
    let shapes = (0..rng.u8(1..6)).map(|_| (model.pick_id(rng), (rng.u64(1..30), rng.choice([0, 40, 8000]).unwrap())));
    let shapes: BTreeMap<_, _> = shapes.collect();
    for (&id, &(messages, len)) in &shapes {
        rig.handle.submit(queue, SpoolRequest::Write(rig::batch(id, messages, len))).unwrap();
    }
    let overtake = rng.u8(..20) == 0;
    if overtake {
        model.cursor = model.cursor.max((model.next_id - 1, 0));
        rig.handle.submit(queue, SpoolRequest::Advance { id: model.cursor.0, taken: model.cursor.1 }).unwrap();
    }
    let mut refused = 0;
    for _ in 0..shapes.len() + usize::from(overtake) {
        match rig.answer().1 {
            SpoolReport::Synced(batch) => drop(model.held.insert(batch.summary.id, shapes[&batch.summary.id])),
            SpoolReport::Refused(batch) => {
                model.late.push(batch.summary.id);
                refused += 1;
            }
            other => assert!(matches!(other, SpoolReport::Advanced { .. })),
        }
    }
    refused
}

#[test]
fn the_spool_holds_what_the_model_does() {
    let mut refusals = 0;
    let mut evictions = 0;
    for seed in 0..12 {
        println!("seed {seed}");
        let mut rng = fastrand::Rng::with_seed(seed);
        let directory = tempfile::tempdir().unwrap();
        let max_size = MIN_SIZE << (seed % 3 * 2);
        let mut models: [Model; QUEUES] = Default::default();
        for _restart in 0..6 {
            let (mut rig, found) = Rig::open(directory.path(), max_size, QUEUES);
            compare(directory.path(), &found, &mut models);
            for _ in 0..rng.u8(..50) {
                let queue = rng.usize(..QUEUES);
                let model = &mut models[queue];
                let first = model.held.keys().next().copied().unwrap_or(model.next_id);
                match rng.u8(..10) {
                    0..4 => refusals += burst(&mut rig, &mut rng, queue, model),
                    4..7 => {
                        let id = first.saturating_sub(1) + rng.u64(..6);
                        assert!(rig.read(queue, id) == model.batch(id), "batch {id}");
                    }
                    _ => {
                        let moves = [(first + 1, 0), (first + 1, 0), (first, rng.u32(..35)), (first + 5, 0), (1, 0)];
                        let (id, taken) = rng.choice(moves).unwrap();
                        rig.advance(queue, id, taken);
                        model.cursor = model.cursor.max((id, taken));
                    }
                }
                model.drop_delivered();
                for (victim, id) in rig.evicted.drain(..) {
                    assert!(victim > queue && models[victim].held.remove(&id).is_some());
                    evictions += 1;
                }
            }
            rig.close();
            assert!(rig::size(directory.path()) <= max_size);
        }
    }
    assert!(refusals > 0 && evictions > 0, "the spool never filled");
}
