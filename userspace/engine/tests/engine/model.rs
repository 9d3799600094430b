//! One terminal's messages in the engine, step by step beside a plain model of it.

use crate::rig::{MS, Note, Rig, both_directions, request, settings};
use crate::wire::pick;
use fastrand::Rng;
use floodway_engine::Direction::{self, Receive};
use floodway_engine::{Frame, Inhibit, PerDirection, Rate, Reason, floor};
use std::collections::VecDeque;
use std::time::Duration;

/// One priority in one direction.
#[derive(Clone, Default)]
struct ModelQueue {
    waiting: VecDeque<(Note, u64)>,
    held: u32,
    inhibited: bool,
    dropped: [u64; Reason::ALL.len()],
}

struct Model {
    queues: Vec<PerDirection<ModelQueue>>,
    frames: u32,
    inhibit: Vec<PerDirection<Inhibit>>,
    max_age: Vec<Option<Duration>>,
    paused: bool,
}

impl Model {
    fn review(&mut self) {
        let idle = self.frames.saturating_sub(both_directions(&self.queues).map(|queue| queue.held).sum());
        for (queue, inhibit) in
            self.queues.iter_mut().flat_map(PerDirection::iter_mut).zip(both_directions(&self.inhibit))
        {
            queue.inhibited = idle <= inhibit.start || (queue.inhibited && idle < inhibit.release);
        }
    }

    fn queue(&mut self, note: Note) -> &mut ModelQueue {
        &mut self.queues[note.priority][note.direction]
    }

    fn offer(&mut self, note: Note, now: u64) {
        let floor = floor(self.frames, self.queues.len());
        let refused = self.queue(note).inhibited && self.queue(note).held >= floor;
        let spare = |pair: &PerDirection<ModelQueue>| pair.receive.held > floor && !pair.receive.waiting.is_empty();
        let victim = self.queues.iter().rposition(spare).filter(|&victim| refused && note.priority == 0 && victim > 0);
        if refused && victim.is_none() {
            self.queue(note).dropped[Reason::Inhibited as usize] += 1;
            return;
        }
        self.queue(note).waiting.push_back((note, now));
        self.queue(note).held += 1;
        self.review();
        if let Some((oldest, _)) = victim.and_then(|victim| self.queues[victim].receive.waiting.pop_front()) {
            self.complete(oldest, Err(Reason::Displaced));
        }
    }

    fn complete(&mut self, note: Note, outcome: Result<(), Reason>) {
        self.queue(note).held -= 1;
        outcome.unwrap_or_else(|reason| self.queue(note).dropped[reason as usize] += 1);
        self.review();
    }

    fn is_stale(&self, (note, arrived): (Note, u64), now: u64) -> bool {
        self.max_age[note.priority].is_some_and(|age| Duration::from_nanos(now - arrived) > age)
    }

    fn dequeue(&mut self, direction: Direction, room: usize, now: u64) -> Vec<Note> {
        let mut out = Vec::new();
        while out.len() < room
            && !(self.paused && direction == Receive)
            && let Some(next) = self.queues.iter_mut().find_map(|pair| pair[direction].waiting.pop_front())
        {
            if self.is_stale(next, now) { self.complete(next.0, Err(Reason::Expired)) } else { out.push(next.0) }
        }
        out
    }

    fn drop_waiting(&mut self, reason: Reason, discarded: impl Fn(&Self, (Note, u64)) -> bool) -> u64 {
        let waiting = both_directions(&self.queues).flat_map(|queue| queue.waiting.iter().copied());
        let discarded: Vec<_> = waiting.filter(|&it| discarded(self, it)).collect();
        for &(note, arrived) in &discarded {
            assert_eq!(self.queue(note).waiting.pop_front(), Some((note, arrived)));
            self.complete(note, Err(reason));
        }
        discarded.len() as u64
    }
}

/// Valid thresholds, each chosen with a chance of `chosen` in 4.
fn choose_thresholds(
    random: &mut Rng,
    priorities: usize,
    frames: u32,
    chosen: u8,
) -> Vec<PerDirection<Option<Inhibit>>> {
    let mut receive = 0;
    let mut transmit = 0;
    let step = (2 * frames / priorities as u32).max(2);
    let pair = |_| {
        receive = (receive + random.u32(..step)).min(frames - 1);
        transmit = random.u32(transmit..=receive);
        PerDirection { receive, transmit }.map(|start| {
            let release = (start + 1 + random.u32(..frames / 4)).min(frames);
            (random.u8(..4) < chosen).then_some(Inhibit { start, release })
        })
    };
    (0..priorities).map(pair).collect()
}

#[test]
fn default_thresholds_are_valid_alone_and_around_chosen_ones() {
    for seed in 0..4000 {
        let random = &mut Rng::with_seed(seed);
        let priorities = random.usize(1..=64);
        let frames = pick(random, &[64, 65, 1000, 65_536, 1 << 24]);
        let chosen = choose_thresholds(random, priorities, frames, seed as u8 % 4);
        let all = Inhibit::complete(&chosen, frames);
        for (inhibit, chosen) in both_directions(&all).zip(both_directions(&chosen)) {
            assert!(inhibit.start < inhibit.release && inhibit.release <= frames, "seed {seed}: {inhibit:?}");
            assert!(chosen.is_none_or(|chosen| chosen == *inhibit));
        }
        assert!(
            Direction::BOTH.into_iter().all(|direction| all.is_sorted_by_key(|pair| pair[direction].start)),
            "seed {seed}: {all:?}"
        );
        assert!(
            all.iter().all(|PerDirection { receive, transmit }| receive.start >= transmit.start),
            "seed {seed}: {all:?}"
        );
        assert!(seed % 4 > 0 || all[0].receive.start > all[priorities - 1].transmit.release, "seed {seed}: {all:?}");
    }
}

#[test]
fn the_engine_does_what_the_model_does() {
    let mut drops = [0; Reason::ALL.len()];
    for seed in 0..100 {
        println!("seed {seed}");
        let random = &mut Rng::with_seed(seed);
        let priorities = random.usize(1..=5);
        let frames = pick(random, &[64, 100, 400]);
        let mut settings = settings(priorities, frames, Rate::Unlimited);
        for priority in &mut settings.backends[0].priorities {
            priority.max_age = (random.u8(..3) == 0).then(|| Duration::from_millis(random.u64(1..300)));
        }
        let mut model = Model {
            queues: vec![Default::default(); priorities],
            frames,
            inhibit: settings.backends[0].inhibit.clone(),
            max_age: settings.backends[0].priorities.iter().map(|priority| priority.max_age).collect(),
            paused: false,
        };
        let mut rig = Rig::new(settings);
        let mut in_flight = Vec::new();
        for round in 1..=500 {
            step(random, &mut rig, &mut model, &mut in_flight);
            if seed % 2 == 0 && round % 25 != 0 {
                continue;
            }
            let snapshot = rig.audit().remove(0);
            for (account, queue) in both_directions(&snapshot.accounts).zip(both_directions(&model.queues)) {
                assert_eq!(
                    (account.queued, account.inhibited, account.dropped),
                    (queue.held.into(), queue.inhibited, queue.dropped)
                );
            }
        }
        for queue in both_directions(&model.queues) {
            drops = std::array::from_fn(|reason| drops[reason] + queue.dropped[reason]);
        }
        rig.complete(0, in_flight.into_iter().map(|(_, frame)| frame), Ok(()));
        rig.workers[0].each_engine(|engine, frames| engine.abandon(frames));
        rig.finish();
    }
    assert_eq!(drops.iter().filter(|&&count| count > 1000).count(), 5, "every way to drop is tried: {drops:?}");
}

fn step(random: &mut Rng, rig: &mut Rig, model: &mut Model, in_flight: &mut Vec<(Note, Frame)>) {
    let priorities = model.queues.len();
    let direction = pick(random, &Direction::BOTH);
    let priority = random.usize(..priorities);
    let count = random.usize(..model.frames as usize / 4);
    rig.now += random.u64(..3) * MS;
    match random.u8(..100) {
        0..45 => {
            let note =
                |_| Note { direction, ..request(if random.bool() { priority } else { random.usize(..priorities) }) };
            let mut notes: Vec<Note> = (0..count).map(note).collect();
            rig.offer_all(0, &mut notes);
            notes.into_iter().for_each(|note| model.offer(note, rig.now));
        }
        45..70 => {
            let out = rig.dequeue(0, 0, direction, count);
            assert_eq!(Vec::from_iter(out.iter().map(|it| it.0)), model.dequeue(direction, count, rig.now));
            in_flight.extend(out);
        }
        70..92 => {
            random.shuffle(in_flight);
            let (notes, frames): (Vec<_>, Vec<_>) = in_flight.drain(..in_flight.len().min(2 * count)).unzip();
            let outcome = if random.u8(..10) == 0 { Err(Reason::SendFailed) } else { Ok(()) };
            rig.complete(0, frames, outcome);
            notes.into_iter().for_each(|note| model.complete(note, outcome));
        }
        92..95 => {
            rig.now += 100 * MS;
            rig.workers[0].tick(rig.now);
            model.drop_waiting(Reason::Expired, |model, waiting| model.is_stale(waiting, rig.now));
        }
        95 => {
            let discarded = model.drop_waiting(Reason::Discarded, |_, (note, _)| note.priority >= priority);
            assert_eq!(rig.discard(priority), discarded);
        }
        96 => {
            model.inhibit = Inhibit::complete(&choose_thresholds(random, priorities, model.frames, 3), model.frames);
            model.review();
            rig.settings.backends[0].inhibit.clone_from(&model.inhibit);
            rig.retune();
        }
        _ => {
            model.paused = random.u8(..3) == 0;
            rig.engine().set_paused(model.paused);
        }
    }
}
