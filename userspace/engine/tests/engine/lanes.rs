//! Destinations that close and open at random, behind a gate, with a disk that is slow at random.

use crate::disk::Disk;
use crate::rig::{MS, Note, Rig, assert_near, request, settings, sources};
use fastrand::Rng;
use floodway_engine::settings::{Settings, SweepPolicy, TieBreak};
use floodway_engine::{BATCH, Gate, GateCandidate, GateVerdict, LaneSet, MAIN_LANE, Memory, Origin, Rate};
use std::collections::{HashMap, HashSet};

const DESTINATIONS: usize = 3;

/// A note's length stands for its destination.
fn to(destination: usize, note: Note) -> Note {
    Note { len: 60 + destination, ..note }
}

fn destination(note: Note) -> usize {
    note.len - 60
}

#[derive(Default)]
struct Ports {
    closed: [bool; DESTINATIONS],
    in_use: LaneSet,
}

impl Gate for Ports {
    fn check(&mut self, candidate: GateCandidate<'_>) -> GateVerdict {
        let destination = destination(Note::read(candidate.frame));
        let lane = destination + 1;
        let is_closed = self.closed[destination];
        let must_follow = match candidate.origin {
            Origin::Lane(from) => from == MAIN_LANE && self.in_use.contains(lane),
            Origin::Spool { moving } => moving.contains(lane),
        };
        if candidate.origin == Origin::Lane(lane) && is_closed {
            GateVerdict::Wait
        } else if is_closed || must_follow {
            self.in_use.insert(lane);
            GateVerdict::Divert { lane, whole_destination: false }
        } else {
            GateVerdict::Send
        }
    }

    fn stalled(&self) -> LaneSet {
        (0..DESTINATIONS).filter(|&destination| self.closed[destination]).map(|destination| destination + 1).collect()
    }
}

/// Dequeues a batch. Those that `misses` picks are taken back, and the others are delivered and given.
fn send(rig: &mut Rig, ports: &mut Ports, room: usize, misses: impl Fn(Note) -> bool) -> Vec<Note> {
    ports.in_use = rig.engine().lanes_in_use();
    let mut out = Vec::new();
    let mut arrived = Vec::new();
    rig.workers[0].dequeue_through(ports, 0, room, rig.now, &mut out);
    for message in out.into_iter().rev() {
        let note = Note::read(rig.workers[0].frames.memory.message(&message));
        assert!(!ports.closed[destination(note)]);
        if misses(note) {
            let lane = destination(note) + 1;
            rig.workers[0].retry(message.frame, if ports.in_use.contains(lane) { lane } else { MAIN_LANE });
        } else {
            rig.complete(0, [message.frame], Ok(()));
            arrived.insert(0, note);
        }
    }
    arrived
}

fn run(seed: u64, frames: u32, sweeps: bool) -> Vec<Note> {
    let mut random = Rng::with_seed(seed);
    let tie_break = if random.bool() { TieBreak::Random } else { TieBreak::Weighted };
    let sweep = SweepPolicy { limit: 100, keep: 10, ..SweepPolicy::default() };
    let mut settings = Settings { sources: sources(&[2]), tie_break, sweep, ..settings(2, frames, Rate::Unlimited) };
    settings.backends[0].bridged = random.bool();
    settings.backends[0].priorities.iter_mut().for_each(|priority| priority.sweep = sweeps);
    let mut rig = Rig::new(settings);
    let mut disk = Disk::new(seed);
    let mut ports = Ports::default();
    let mut offered = Vec::new();
    let mut arrived = Vec::new();
    for step in 0..1500 {
        if random.u8(..100) == 0 {
            ports.closed[random.usize(..DESTINATIONS)] ^= true;
            disk.stall_percent = random.u8(..80);
        }
        for _ in 0..random.u8(..8) {
            let note = Note { group: random.u8(..2), terminal: random.u16(..4), ..request(random.usize(..2)) };
            offered.push(rig.offer_at(0, to(random.usize(..DESTINATIONS), note)));
        }
        let missing = random.usize(..20 * DESTINATIONS);
        arrived.extend(send(&mut rig, &mut ports, random.usize(..10), |note| destination(note) == missing));
        disk.run(&mut rig, 2 * MS);
        if step % 50 == 0 {
            rig.audit();
        }
    }
    // All that is not for a closed destination leaves, wherever it waits.
    for closed in [[true, false, false], [false; DESTINATIONS]] {
        ports.closed = closed;
        for _ in 0..1500 {
            arrived.extend(send(&mut rig, &mut ports, BATCH, |_| false));
            disk.run(&mut rig, 2 * MS);
        }
        let seen: HashSet<&Note> = arrived.iter().collect();
        let missing = offered.iter().filter(|note| !closed[destination(**note)] && !seen.contains(note)).count() as u64;
        assert!(missing <= rig.dropped(0) + rig.dropped(1), "seed {seed}: {missing} are held up");
        assert_eq!(seen.len(), arrived.len(), "seed {seed}: some came twice");
    }
    let served: u64 = rig.audit()[0].sources.iter().map(|source| source.served).sum();
    assert_eq!((served, rig.engine().lanes_in_use()), (arrived.len() as u64, LaneSet::default()), "seed {seed}");
    rig.finish();
    arrived
}

#[test]
fn a_closed_destination_holds_up_no_other_in_memory_or_on_disk() {
    (0..12).for_each(|seed| drop(run(seed, if seed % 2 == 0 { 256 } else { 16_384 }, seed % 3 > 0)));
}

#[test]
fn each_flow_keeps_its_order_through_its_lane() {
    for seed in 0..6 {
        let mut last = HashMap::new();
        for note in run(seed, 16_384, false) {
            assert!(last.insert(Note { id: 0, ..note }, note.id) < Some(note.id), "seed {seed}: {note:?}");
        }
    }
}

#[test]
fn a_backlog_that_is_moved_behind_another_keeps_its_order_and_is_always_on_disk() {
    let mut settings = settings(1, 16_384, Rate::Unlimited);
    settings.backends[0].priorities[0].sweep = true;
    let mut rig = Rig::new(settings);
    let mut disk = Disk::new(1);
    let offered: Vec<Note> = (0..12_000).map(|at| rig.offer_at(0, to(at % 2, request(0)))).collect();
    disk.run(&mut rig, 2000 * MS);
    disk.stall_percent = 70;
    let mut ports = Ports { closed: [true, false, false], ..Ports::default() };
    let mut arrived = Vec::new();
    for step in 0..1000 {
        // It opens again in the middle of the move.
        ports.closed[0] &= arrived.len() < 3000;
        arrived.extend(send(&mut rig, &mut ports, BATCH, |_| false));
        disk.run(&mut rig, 2 * MS);
        if step % 5 == 0 && arrived.len() < offered.len() {
            let stored = disk.backlog(0).into_iter().flat_map(|(_, notes)| notes);
            assert_eq!(stored.chain(arrived.iter().copied()).collect::<HashSet<_>>().len(), offered.len());
        }
    }
    for wanted in 0..2 {
        let of = |notes: &[Note]| -> Vec<u64> {
            notes.iter().filter(|note| destination(**note) == wanted).map(|note| note.id).collect()
        };
        assert_eq!(of(&arrived), of(&offered));
    }
}

#[test]
fn sources_share_a_lane_by_weight() {
    let mut rig = Rig::new(Settings { sources: sources(&[3]), ..settings(1, 16_384, Rate::Unlimited) });
    rig.offer(3000, request(0));
    (0..3000).for_each(|at| _ = rig.offer_at(0, Note { group: 1, terminal: at % 50, ..request(0) }));
    let mut ports = Ports { closed: [true, false, false], ..Ports::default() };
    (0..20).for_each(|_| assert!(send(&mut rig, &mut ports, BATCH, |_| false).is_empty()));
    ports.closed[0] = false;
    let arrived: Vec<Note> = (0..320).flat_map(|_| send(&mut rig, &mut ports, 5, |_| false)).collect();
    assert_near(arrived.iter().filter(|note| note.group == 1).count() as f64, 1200.0, 0.01);
}
