//! What the engine asks of the allocator.

use crate::fragmenter::Fragmenter;
use crate::ram::{arrive, arrive_in};
use crate::rig::{MS, Note, Rig, backend, request, settings, sources};
use allocation_counter::measure;
use fastrand::Rng;
use floodway_engine::settings::{Settings, TieBreak};
use floodway_engine::{BATCH, BUCKETS, Direction, FRAME_SIZE, MAX_SOURCES, Rate, Reason};
use std::time::Duration;

#[test]
fn the_data_path_allocates_nothing() {
    for tie_break in [TieBreak::Weighted, TieBreak::Random] {
        let mut settings = Settings { sources: sources(&[2]), tie_break, ..settings(3, 1024, Rate::Messages(2e4)) };
        settings.backends[0].priorities[1].max_age = Some(Duration::from_millis(30));
        settings.backends[0].priorities[2].min_share = 0.1;
        let mut rig = Rig::with_workers(settings, 2);
        let mut random = Rng::with_seed(1);
        let note =
            |at: u16| Note { group: at as u8 % 2, terminal: at * (at % 5).min(1), ..request(usize::from(at % 3)) };
        let frames =
            Direction::BOTH.map(|direction| Vec::from_iter((0..5000).map(|at| Note { direction, ..note(at) }.bytes())));
        let mut batch = Vec::with_capacity(BATCH);
        let allocated = measure(|| {
            for step in 0..8000 {
                let now = rig.now + step * MS / 4;
                let direction = Direction::BOTH[random.usize(..2)];
                let worker = &mut rig.workers[random.usize(..2)];
                for _ in 0..random.usize(..=BATCH) {
                    batch.push(arrive(worker, random.choice(&frames[direction as usize]).unwrap()));
                }
                worker.receive(direction, &mut batch, now);
                worker.hand_off();
                let owner = &mut rig.workers[0];
                owner.collect();
                owner.dequeue(0, direction, random.usize(..=BATCH), now, &mut batch);
                owner.complete_all(batch.drain(..).map(|message| message.frame), Ok(()));
                owner.tick(now);
            }
        });
        assert_eq!(allocated.count_total, 0);
        let receive = &rig.workers[0].snapshots()[0].accounts[1].receive;
        assert!(receive.dropped.iter().filter(|&&count| count > 0).count() >= 2, "{:?}", receive.dropped);
    }
}

#[test]
fn nor_does_reassembly_whatever_the_fragments() {
    let mut rig = Rig::with_workers(settings(2, 1024, Rate::Messages(2e4)), 2);
    let mut random = Rng::with_seed(1);
    let fragments = |at: u16| Fragmenter::new(&Note { terminal: at, len: 3000, ..request(1) }.bytes(), 0).every(1480);
    let fragments = Vec::from_iter((0..20_000).map(fragments));
    let mut batch = Vec::with_capacity(BATCH);
    let allocated = measure(|| {
        for step in 0..200_000 {
            let now = rig.now + step * MS / 50;
            let worker = random.usize(..2);
            let among = if random.bool() { 3 } else { fragments.len() };
            batch.push(arrive_in(&mut rig.workers, worker, &fragments[random.usize(..among)][random.usize(..3)]));
            rig.workers[worker].receive(Direction::Receive, &mut batch, now);
            rig.workers[worker].hand_off();
            let owner = &mut rig.workers[0];
            owner.collect();
            owner.dequeue(0, Direction::Receive, BATCH, now, &mut batch);
            batch.drain(..).for_each(|message| owner.complete(message.frame, Ok(())));
            if step % 500 == 0 {
                rig.workers.iter_mut().for_each(|worker| worker.tick(now));
            }
        }
    });
    assert_eq!(allocated.count_total, 0);
    let account = &rig.workers[0].snapshots()[0].accounts[1].receive;
    assert!(account.delivered > 1000 && account.dropped[Reason::Incomplete as usize] > 10_000, "{account:?}");
}

#[test]
fn memory_does_not_grow_with_the_number_of_possible_sources() {
    let backends = 4;
    let priorities = 16;
    let settings = Settings {
        backends: (0..backends as u16).map(|number| backend(number, priorities, 4096, Rate::Unlimited)).collect(),
        sources: sources(&[1; MAX_SOURCES]),
        tie_break: TieBreak::Random,
        ..settings(priorities, 4096, Rate::Unlimited)
    };
    let mut pool = 0;
    let allocated = measure(|| {
        let mut rig = Rig::new(settings);
        pool = rig.layout.frames(&rig.settings) as usize * FRAME_SIZE;
        (0..20_000)
            .for_each(|at| rig.offer(1, Note { group: at as u8, terminal: at, ..request(usize::from(at % 13)) }));
    });
    let beside_pool = allocated.bytes_max as usize - pool;
    let possible = backends * priorities * MAX_SOURCES * BUCKETS;
    assert!(beside_pool < possible / 4, "{beside_pool} bytes for {possible} possible queues");
}
