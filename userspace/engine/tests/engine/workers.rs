//! Sixteen workers that stall at random, and feed one paced backend.

use crate::rig::{MS, Note, RESERVE, Rig, assert_near, reply, request, settings, sources};
use fastrand::Rng;
use floodway_engine::Direction::Receive;
use floodway_engine::settings::Settings;
use floodway_engine::{BATCH, PerDirection, Rate};
use std::collections::HashSet;

const WORKERS: usize = 16;

#[test]
fn order_weights_pace_and_account_hold_across_stalling_workers() {
    for seed in 0..3 {
        let mut random = Rng::with_seed(seed);
        let settings = Settings { sources: sources(&[3, 1]), ..settings(3, 4096, Rate::Messages(20_000.0)) };
        let mut rig = Rig::with_workers(settings, WORKERS);
        let mut stalled_until = [0; WORKERS];
        // Urgent messages, by the worker that has yet to hand them over, and those that have been.
        let mut unsent = vec![Vec::new(); WORKERS];
        let mut urgent = HashSet::new();
        let start = rig.now;
        let mut served = [0.0; 3];
        let mut overtaking = 0;
        for step in 0..60_000 {
            rig.now += MS / 50;
            let worker = random.usize(..WORKERS);
            if rig.now < stalled_until[worker] {
                continue;
            } else if random.u16(..200) == 0 {
                stalled_until[worker] = rig.now + random.u64(..if worker == 0 { 16 * MS } else { 100 * MS });
            }
            // As on a NIC, a terminal's messages all reach one worker. The heavier source is on only four of them.
            let group = if worker % 4 == 1 { 1 } else { 2 };
            let terminal = (worker + WORKERS * random.usize(..3)) as u16;
            for _ in 0..random.u32(..8).min(RESERVE - rig.workers[worker].handed_off()) {
                let priority = if random.u8(..200) == 0 { 0 } else { 2 };
                let note = rig.offer_at(worker, Note { group, terminal, ..request(priority) });
                unsent[worker].extend((priority == 0).then_some(note.id));
            }
            if random.bool() {
                rig.workers[worker].hand_off();
                urgent.extend(unsent[worker].drain(..));
            }
            if worker == 0 {
                rig.workers[0].collect();
                rig.workers[0].tick(rig.now);
                urgent.extend(unsent[0].drain(..));
                for note in rig.deliver_at(0, 0, Receive, BATCH) {
                    overtaking += usize::from(note.priority > 0 && !urgent.is_empty());
                    urgent.remove(&note.id);
                    served[if note.priority == 0 { 0 } else { note.group.into() }] += 1.0;
                }
            }
            if step % 100 == 0 {
                rig.audit();
            }
        }
        assert_eq!((overtaking, rig.dropped(0)), (0, 0));
        assert_near(served[1] / served[2], 3.0, 0.02);
        assert_near(served.iter().sum::<f64>() * 1e9 / (rig.now - start) as f64, 20_000.0, 0.01);
        while rig
            .workers
            .iter_mut()
            .map(|worker| worker.hand_off().bits() + u64::from(worker.handed_off()))
            .sum::<u64>()
            > 0
        {
            rig.workers[0].collect();
        }
        rig.discard(0);
        rig.finish();
    }
}

#[test]
fn an_urgent_message_passes_all_that_waited_for_a_stalled_owner() {
    let mut rig = Rig::with_workers(settings(2, 16_384, Rate::Unlimited), WORKERS);
    // More batches than the hand-off holds.
    for worker in (1..WORKERS).cycle().take(400 * (WORKERS - 1)) {
        rig.offer_at(worker, Note { terminal: worker as u16, ..request(1) });
        rig.workers[worker].hand_off();
    }
    let urgent = rig.offer_at(9, request(0));
    rig.workers[9].hand_off();
    rig.workers[0].collect();
    assert_eq!(rig.deliver()[0], urgent);
    while rig.workers[0].collect() + rig.workers.iter().map(|worker| worker.handed_off()).sum::<u32>() > 0 {
        rig.workers.iter_mut().for_each(|worker| _ = worker.hand_off());
    }
    rig.deliver();
    assert_eq!(rig.account(1).delivered, 400 * (WORKERS as u64 - 1));
    rig.finish();
}

#[test]
fn behind_a_stalled_owner_only_its_lesser_messages_are_shed() {
    let mut rig = Rig::with_workers(settings(2, 16_384, Rate::Unlimited), 2);
    for (note, room) in [(request(1), 2 * RESERVE), (request(0), RESERVE), (reply(0), 2 * RESERVE - 100)] {
        (0..room + 100).for_each(|_| _ = rig.offer_at(1, note));
    }
    assert_eq!(
        rig.workers[1].early_drops().remove(0).map(|drops| drops.shed),
        PerDirection { receive: vec![100, 100], transmit: vec![0, 0] }
    );
}

#[test]
fn no_two_workers_give_a_message_the_same_arrival_time() {
    let mut settings = settings(1, 16_384, Rate::Unlimited);
    settings.backends[0].features.unique_arrival_times = true;
    let mut rig = Rig::with_workers(settings, 3);
    for worker in (0..3).cycle().take(300) {
        rig.offer_at(worker, Note { terminal: worker as u16, ..request(0) });
        rig.workers[worker].hand_off();
    }
    rig.workers[0].collect();
    let frames = rig.dequeue(0, 0, Receive, 300);
    assert_eq!(frames.iter().map(|(_, frame)| rig.workers[0].arrival_of(frame)).collect::<HashSet<_>>().len(), 300);
}
