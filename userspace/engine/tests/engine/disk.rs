//! A spool in memory, which is as slow, disorderly and faulty as the real one may be.

use crate::rig::{MS, Note, Rig};
use fastrand::Rng;
use floodway_engine::batch::{Batch, Report, Request, Summary};
use std::collections::{BTreeMap, VecDeque};

/// One kind of request. Each kind keeps its order, and none waits for another.
#[derive(Default)]
struct Lane {
    requests: VecDeque<(usize, Request)>,
    reports: VecDeque<(usize, Report)>,
}

#[derive(Default)]
pub struct Disk {
    /// By priority and id. A damaged batch has no body.
    pub stored: BTreeMap<(usize, u64), Batch>,
    /// By priority: how far delivery came, and the next free id.
    marks: BTreeMap<usize, ((u64, u32), u64)>,
    lanes: [Lane; 3],
    pub refusing: bool,
    /// The percentage of chances to make a move that it lets go by.
    pub sloth: u8,
    random: Option<Rng>,
}

impl Disk {
    pub fn new(seed: u64) -> Self {
        Self { random: Some(Rng::with_seed(seed)), ..Self::default() }
    }

    fn moves(&mut self) -> bool {
        self.random.as_mut().is_none_or(|random| random.u8(..100) >= self.sloth)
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
            let lane = match request {
                Request::Write(_) => 0,
                Request::Read(_) => 1,
                Request::Advance { .. } => 2,
            };
            self.lanes[lane].requests.push_back((priority, request));
        }
        for lane in 0..3 {
            while self.moves()
                && let Some((priority, request)) = self.lanes[lane].requests.pop_front()
            {
                let report = self.answer(priority, request);
                self.lanes[lane].reports.push_back((priority, report));
            }
            while self.moves()
                && let Some((priority, report)) = self.lanes[lane].reports.pop_front()
            {
                rig.engine().report(priority, report);
            }
        }
    }

    fn answer(&mut self, priority: usize, request: Request) -> Report {
        let (mark, next_id) = self.marks.entry(priority).or_insert(((1, 0), 1));
        let report = match request {
            Request::Write(batch) if self.refusing => Report::Refused(batch),
            Request::Write(batch) => {
                assert_eq!(batch.records().count(), batch.summary.messages as usize);
                *next_id = (*next_id).max(batch.summary.id + 1);
                let copy = Batch { summary: batch.summary, body: batch.body.clone() };
                assert!(self.stored.insert((priority, batch.summary.id), copy).is_none(), "an id is used twice");
                Report::Synced(batch)
            }
            Request::Read(mut batch) => match self.stored.get(&(priority, batch.summary.id)) {
                Some(stored) if !stored.body.is_empty() => {
                    batch.body.clone_from(&stored.body);
                    batch.summary = stored.summary;
                    Report::Read(batch)
                }
                _ => Report::Unreadable(batch),
            },
            Request::Advance { id, taken } => {
                assert!((id, taken) > *mark, "the mark moves forward");
                *mark = (id, taken);
                *next_id = (*next_id).max(id + u64::from(taken > 0));
                Report::Advanced { id, taken }
            }
        };
        self.stored.retain(|&(of, id), batch| of != priority || (id, batch.summary.messages) > *mark);
        report
    }

    /// Deletes a priority's oldest batch.
    pub fn evict(&mut self, priority: usize) {
        if let Some(&(_, id)) = self.stored.keys().find(|key| key.0 == priority) {
            self.stored.remove(&(priority, id));
            self.lanes[0].reports.push_back((priority, Report::Evicted { first: id, last: id }));
        }
    }

    /// What a restart would find of a priority: each batch, and its messages beyond the mark.
    pub fn backlog(&self, priority: usize) -> Vec<(Summary, Vec<Note>)> {
        let found = |batch: &Batch| {
            let (id, taken) = self.marks[&priority].0;
            let summary = Summary { taken: if batch.summary.id == id { taken } else { 0 }, ..batch.summary };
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
        self.lanes = Default::default();
        for (&priority, &(_, next_id)) in &self.marks {
            let batches: Vec<Summary> = self.backlog(priority).into_iter().map(|(summary, _)| summary).collect();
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
