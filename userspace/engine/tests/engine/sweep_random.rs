//! Sweeping under random load, commands, disks and restarts.

use crate::disk::Disk;
use crate::rig::{MS, Note, Rig, both_directions, request, settings, sources};
use crate::wire::pick;
use fastrand::Rng;
use floodway_engine::Direction::{self, Receive, Transmit};
use floodway_engine::settings::{SweepPolicy, TieBreak};
use floodway_engine::{BATCH, Frame, PerDirection, PrioritySet, Rate, Reason};
use std::collections::{HashMap, HashSet};
use std::time::Duration;

const PRIORITIES: usize = 3;

struct Run {
    random: Rng,
    rig: Rig,
    disk: Disk,
    /// Whether messages may be lost to anything but a crash.
    lossy: bool,
    audits_always: bool,
    sweeping: PrioritySet,
    in_flight: Vec<Frame>,
    /// Of the sweeping priorities: what has left, and what must yet.
    seen: HashSet<u64>,
    owed: HashSet<u64>,
    newest: HashMap<Note, u64>,
    /// When each message arrived, and by priority the first id that was not discarded since the last restart.
    arrived: HashMap<u64, u64>,
    kept_from: [u64; PRIORITIES],
    drops: [u64; Reason::ALL.len()],
}

impl Run {
    fn new(seed: u64, lossy: bool) -> Self {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let frames = pick(&mut random, &[64, 256, 1024]);
        let rate = pick(&mut random, &[1000.0, 4000.0]);
        let mut settings = settings(PRIORITIES, frames, Rate::Messages(rate));
        let sweeping = PrioritySet::from_bits(random.u64(1..8));
        for (at, priority) in settings.backends[0].priorities.iter_mut().enumerate() {
            priority.sweep = sweeping.contains(at);
            priority.min_share = pick(&mut random, &[0.0, 0.0, 0.3]);
            priority.max_age = (lossy && random.u8(..4) == 0).then(|| Duration::from_millis(random.u64(50..3000)));
        }
        let (limit, keep) = pick(&mut random, &[(1, 0), (20, 20), (100, 10), (4096, 256)]);
        settings.sweep = SweepPolicy { limit, keep, ..SweepPolicy::default() };
        settings.sources = sources(&[2]);
        settings.tie_break = pick(&mut random, &[TieBreak::Weighted, TieBreak::Random]);
        let rig = Rig::new(settings);
        let disk = Disk::new(seed);
        let audits_always = seed.is_multiple_of(2);
        Self {
            random,
            rig,
            disk,
            lossy,
            audits_always,
            sweeping,
            in_flight: Vec::new(),
            seen: HashSet::new(),
            owed: HashSet::new(),
            newest: HashMap::new(),
            arrived: HashMap::new(),
            kept_from: [0; PRIORITIES],
            drops: [0; Reason::ALL.len()],
        }
    }

    fn sweeps(&self, note: Note) -> bool {
        note.direction == Receive && self.sweeping.contains(note.priority)
    }

    /// A stretch of one load, one state of the disk and at most one event.
    fn phase(&mut self) {
        let random = &mut self.random;
        let terminals = pick(random, &[1, 4, 300]);
        // With long messages, even a sound disk may be too slow for the smallest pools.
        let longest = pick(random, if self.lossy { &[60, 60, 1514, 9000, 65_549][..] } else { &[60, 60, 1514] });
        let load = pick(random, &[0, 3, 20, 100]);
        let room = PerDirection::from_fn(|_| pick(random, &[0, 3, BATCH, BATCH]));
        let loud = random.usize(..PRIORITIES);
        let steps = pick(random, &[2, 10, 40, 40, if load < 20 { 250 } else { 80 }]);
        self.disk.stall_percent = pick(random, if self.lossy { &[0, 50, 90, 100] } else { &[0, 30, 60] });
        self.disk.refusing = self.lossy && random.u8(..4) == 0;
        self.rig.engine().set_paused(random.u8(..5) == 0);
        for _ in 0..steps {
            let random = &mut self.random;
            let count = random.usize(..=load);
            let note = |_| Note {
                direction: if random.u8(..8) == 0 { Transmit } else { Receive },
                group: random.u8(..2),
                terminal: if random.bool() { 0 } else { random.u16(..terminals) },
                len: if longest > 1514 && random.u8(..8) > 0 { 60 } else { random.usize(60..=longest) },
                ..request(if random.bool() { loud } else { random.usize(..PRIORITIES) })
            };
            let mut notes: Vec<Note> = (0..count).map(note).collect();
            self.rig.offer_all(0, &mut notes);
            for note in notes {
                self.arrived.insert(note.id, self.rig.now);
                self.owed.extend(self.sweeps(note).then_some(note.id));
            }
            self.step(room);
        }
        let priority = self.random.usize(..PRIORITIES);
        match self.random.u8(..if self.lossy { 14 } else { 8 }) {
            0 => self.restart(),
            1 => self.close(),
            8 => {
                self.rig.discard(priority);
                self.kept_from[priority..].fill(self.rig.next_id);
            }
            9..12 => self.disk.evict(priority),
            12.. => _ = self.disk.stored.values_mut().nth(self.random.usize(..6)).map(|batch| batch.body.clear()),
            _ => {}
        }
    }

    fn step(&mut self, room: PerDirection<usize>) {
        let done = if self.random.bool() { self.in_flight.len() } else { self.random.usize(..=self.in_flight.len()) };
        self.rig.complete(0, self.in_flight.drain(..done), Ok(()));
        for direction in Direction::BOTH {
            for (note, frame) in self.rig.dequeue(0, 0, direction, room[direction]) {
                let age = self.rig.now - self.arrived[&note.id];
                let max_age = self.rig.settings.backends[0].priorities[note.priority].max_age;
                assert!(max_age.is_none_or(|most| Duration::from_nanos(age) <= most), "{note:?} is too old");
                assert!(note.id >= self.kept_from[note.priority], "{note:?} was discarded");
                self.in_flight.push(frame);
                if self.sweeps(note) && self.seen.insert(note.id) {
                    // Across restarts too, unless a crash brings back what was dropped.
                    assert!(self.newest.insert(note.flow(), note.id) < Some(note.id) || self.lossy, "{note:?}");
                    self.owed.remove(&note.id);
                }
            }
        }
        self.disk.run(&mut self.rig, 5 * MS);
        if self.audits_always || self.random.u8(..30) == 0 {
            self.rig.audit();
        }
    }

    /// Counts the drops of an engine that is about to end.
    fn tally(&mut self) {
        for priority in self.sweeping.iter() {
            let dropped = self.rig.account(priority).dropped;
            assert!(self.lossy || dropped == [0; Reason::ALL.len()], "priority {priority} lost {dropped:?}");
            self.drops = std::array::from_fn(|reason| self.drops[reason] + dropped[reason]);
        }
    }

    /// Restarts from the disk, and checks that at most one of a priority's batches has a repeat.
    fn restart(&mut self) {
        self.tally();
        self.owed.clear();
        for priority in self.sweeping.iter() {
            let backlog = self.disk.backlog(priority);
            let repeats = |notes: &[Note]| notes.iter().any(|note| self.seen.contains(&note.id));
            assert!(backlog.iter().filter(|(_, notes)| repeats(notes)).count() <= 1, "priority {priority}");
            let on_disk = backlog.iter().flat_map(|(_, notes)| notes).map(|note| note.id);
            assert!(self.lossy || on_disk.clone().count() as u64 >= self.rig.account(priority).swept);
            self.owed.extend(on_disk.filter(|id| !self.seen.contains(id)));
        }
        self.in_flight.clear();
        self.kept_from = [0; PRIORITIES];
        self.disk.restart(&mut self.rig);
    }

    fn close(&mut self) {
        self.rig.complete(0, self.in_flight.drain(..), Ok(()));
        self.disk.stall_percent = self.disk.stall_percent.min(60);
        self.disk.close(&mut self.rig);
        for (_, notes) in self.sweeping.iter().flat_map(|priority| self.disk.backlog(priority)) {
            assert_eq!(notes.into_iter().find(|&note| self.rig.has_sent(note)), None, "it would leave again");
        }
        let owed = self.owed.clone();
        self.restart();
        assert!(self.lossy || self.owed == owed, "all that is owed is on the disk");
    }

    /// With no more input, everything leaves about as fast as the pace and the disk allow.
    fn drain(mut self) -> [u64; Reason::ALL.len()] {
        self.disk.stall_percent = 0;
        self.disk.refusing = self.lossy && self.random.bool();
        self.rig.engine().set_paused(false);
        let left = |rig: &mut Rig| both_directions(&rig.audit()[0].accounts).map(|it| it.queued + it.swept).sum();
        let mut least = u64::MAX;
        let mut progress = self.rig.now;
        while least > 0 {
            self.step(PerDirection::from_fn(|_| BATCH));
            let left = left(&mut self.rig);
            if left < least {
                least = left;
                progress = self.rig.now;
            }
            assert!(self.rig.now - progress < 500 * MS, "{left} messages are stuck");
        }
        self.disk.run(&mut self.rig, 100 * MS);
        self.tally();
        assert!(self.lossy || self.owed.is_empty(), "{} messages never came", self.owed.len());
        assert_eq!((self.disk.stored.len(), self.rig.engine().swept_priorities()), (0, PrioritySet::EMPTY));
        self.rig.finish();
        self.drops
    }
}

fn run(seed: u64, lossy: bool) -> [u64; Reason::ALL.len()] {
    let mut run = Run::new(seed, lossy);
    (0..16).for_each(|_| run.phase());
    run.drain()
}

#[test]
fn on_a_sound_disk_all_comes_back_in_order_through_closes_and_crashes() {
    (0..30).for_each(|seed| _ = run(seed, false));
}

#[test]
fn on_a_faulty_disk_order_and_account_hold_and_the_backlog_drains() {
    let drops: Vec<_> = (0..60).map(|seed| run(seed, true)).collect();
    for reason in Reason::ALL.into_iter().filter(|reason| {
        ![Reason::Shed, Reason::SendFailed, Reason::BadChecksum, Reason::Incomplete, Reason::Blocked].contains(reason)
    }) {
        assert!(drops.iter().any(|drops| drops[reason as usize] > 0), "no run tried {reason:?}");
    }
}
