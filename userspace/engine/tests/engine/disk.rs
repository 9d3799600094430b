//! A spool in memory, which is as slow, disorderly and faulty as the real one may be.

use crate::rig::{MS, Note, Rig};
use fastrand::Rng;
use floodway_engine::batch::{Batch, BatchSummary, SpoolReport, SpoolRequest};
use std::collections::{BTreeMap, VecDeque};

/// One kind of request. Each kind keeps its order, and none waits for another.
#[derive(Default)]
struct RequestStream {
    requests: VecDeque<(usize, SpoolRequest)>,
    reports: VecDeque<(usize, SpoolReport)>,
}

#[derive(Default)]
pub struct Disk {
    /// By priority and id. A damaged batch has no body.
    pub stored: BTreeMap<(usize, u64), Batch>,
    /// By priority: how far delivery came, and the next free id.
    checkpoints: BTreeMap<usize, ((u64, u32), u64)>,
    streams: [RequestStream; 3],
    pub refusing: bool,
    /// The percentage of chances to make a move that it lets go by.
    pub stall_percent: u8,
    random: Option<Rng>,
}

impl Disk {
    pub fn new(seed: u64) -> Self {
        Self { random: Some(Rng::with_seed(seed)), ..Self::default() }
    }

    fn makes_progress(&mut self) -> bool {
        self.random.as_mut().is_none_or(|random| random.u8(..100) >= self.stall_percent)
    }

    /// Lets time pass, and does a worker's ticking and sweeping.
    pub fn run(&mut self, rig: &mut Rig, nanos: u64) {
        for _ in 0..nanos.div_ceil(10 * MS) {
            let before = rig.now;
            rig.now += nanos.min(10 * MS);
            if rig.now / (10 * MS) != before / (10 * MS) {
                rig.workers[0].tick(rig.now);
            }
            rig.workers[0].each_engine(|engine, frames| while engine.sweep(frames) {});
            self.exchange(rig);
        }
    }

    pub fn exchange(&mut self, rig: &mut Rig) {
        while let Some((priority, request)) = rig.engine().next_request() {
            let stream = match request {
                SpoolRequest::Write(_) => 0,
                SpoolRequest::Read(_) => 1,
                SpoolRequest::Advance { .. } => 2,
            };
            self.streams[stream].requests.push_back((priority, request));
        }
        for stream in 0..3 {
            while self.makes_progress()
                && let Some((priority, request)) = self.streams[stream].requests.pop_front()
            {
                let report = self.answer(priority, request);
                self.streams[stream].reports.push_back((priority, report));
            }
            while self.makes_progress()
                && let Some((priority, report)) = self.streams[stream].reports.pop_front()
            {
                rig.engine().report(priority, report);
            }
        }
    }

    fn answer(&mut self, priority: usize, request: SpoolRequest) -> SpoolReport {
        let (checkpoint, next_id) = self.checkpoints.entry(priority).or_insert(((1, 0), 1));
        let report = match request {
            SpoolRequest::Write(batch) if self.refusing => SpoolReport::Refused(batch),
            SpoolRequest::Write(batch) => {
                assert_eq!(batch.records().count(), batch.summary.messages as usize);
                *next_id = (*next_id).max(batch.summary.id + 1);
                let copy = Batch { summary: batch.summary, body: batch.body.clone() };
                assert!(self.stored.insert((priority, batch.summary.id), copy).is_none(), "an id is used twice");
                SpoolReport::Synced(batch)
            }
            SpoolRequest::Read(mut batch) => match self.stored.get(&(priority, batch.summary.id)) {
                Some(stored) if !stored.body.is_empty() => {
                    batch.body.clone_from(&stored.body);
                    batch.summary = stored.summary;
                    SpoolReport::Read(batch)
                }
                _ => SpoolReport::Unreadable(batch),
            },
            SpoolRequest::Advance { id, taken } => {
                assert!((id, taken) > *checkpoint, "the checkpoint makes_progress forward");
                *checkpoint = (id, taken);
                *next_id = (*next_id).max(id + u64::from(taken > 0));
                SpoolReport::Advanced { id, taken }
            }
        };
        self.stored.retain(|&(of, id), batch| of != priority || (id, batch.summary.messages) > *checkpoint);
        report
    }

    /// Deletes a priority's oldest batch.
    pub fn evict(&mut self, priority: usize) {
        if let Some(&(_, id)) = self.stored.keys().find(|key| key.0 == priority) {
            self.stored.remove(&(priority, id));
            self.streams[0].reports.push_back((priority, SpoolReport::Evicted { first: id, last: id }));
        }
    }

    /// What a restart would find of a priority: each batch, and its messages beyond the checkpoint.
    pub fn backlog(&self, priority: usize) -> Vec<(BatchSummary, Vec<Note>)> {
        let found = |batch: &Batch| {
            let (id, taken) = self.checkpoints[&priority].0;
            let summary = BatchSummary { taken: if batch.summary.id == id { taken } else { 0 }, ..batch.summary };
            (summary, batch.records().skip(summary.taken as usize).map(|record| Note::read(record.bytes)).collect())
        };
        self.stored.range((priority, 0)..(priority + 1, 0)).map(|(_, batch)| found(batch)).collect()
    }

    /// Replaces the rig with a new one that has only what is on the disk.
    pub fn restart(&mut self, rig: &mut Rig) {
        let now = rig.now;
        let next_id = rig.next_id;
        *rig = Rig::new(rig.settings.clone());
        rig.now = now;
        rig.next_id = next_id;
        self.streams = Default::default();
        for (&priority, &(_, next_id)) in &self.checkpoints {
            let batches: Vec<BatchSummary> = self.backlog(priority).into_iter().map(|(summary, _)| summary).collect();
            rig.offered += batches.iter().map(|batch| u64::from(batch.messages - batch.taken)).sum::<u64>();
            rig.engine().adopt(priority, &batches, next_id, 0);
        }
    }

    /// Stops the engine as the gateway does, on a disk that answers.
    pub fn close(&mut self, rig: &mut Rig) {
        rig.engine().close();
        let deadline = rig.now + 5000 * MS;
        while !rig.engine().has_swept() {
            assert!(rig.now < deadline, "the engine never finishes sweeping");
            self.run(rig, 2 * MS);
        }
        rig.workers[0].each_engine(|engine, frames| engine.abandon(frames));
        assert_eq!(rig.audit()[0].held, 0);
    }
}
