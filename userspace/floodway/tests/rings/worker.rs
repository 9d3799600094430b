//! A NIC that outruns the worker, stalls, or gives slots and frames back late.

use crate::rig::{BULK, MILLISECOND, REPLY_RING, Rig, URGENT, transmit};
use floodway_engine::{BATCH, Reason};

#[test]
fn a_nic_that_outruns_the_worker_leaves_it_time_to_send() {
    // In nanoseconds: sending a message takes as long as receiving one.
    const COST: u64 = 20;
    let mut rig = Rig::new(8192, 65_536);
    let mut received = 0;
    while received < 500_000 {
        rig.offer(BULK, u32::MAX);
        let Rig { gateway, sent, now, .. } = &mut rig;
        // The first reading comes after a reception, which takes half of this ring. Each later one follows a batch.
        let mut worked = BATCH as u64 * 64;
        let progress = gateway.worker.poll(*now, || {
            *now += COST * (std::mem::take(&mut worked) + u64::from(transmit(&mut gateway.backends, u32::MAX, sent)));
            gateway.backends.complete();
            *now
        });
        assert_eq!(progress.received, 4096, "the ring never runs empty");
        received += progress.received as usize;
    }
    // One batch for each ring would be a 64th.
    let sent = rig.sent[1].len();
    assert!(sent >= received * 9 / 10, "{sent} of {received}");
    rig.drain();
    rig.assert_account_matches_the_nics();
}

#[test]
fn behind_a_tx_ring_that_does_not_drain_an_urgent_message_waits_for_one_batch() {
    let mut rig = Rig::new(1024, 4096);
    for _ in 0..100 {
        assert_eq!(rig.offer(BULK, 500), 500, "reception goes on");
        rig.poll();
    }
    assert_eq!(rig.offer(URGENT, 10), 10);
    assert_eq!(rig.poll(), 0);
    assert!(rig.account(1).dropped[Reason::Inhibited as usize] > 40_000);

    assert_eq!(rig.transmit(u32::MAX), BATCH as u32);
    rig.poll();
    rig.transmit(10);
    assert_eq!((rig.sent[0].len(), rig.sent[1].len()), (10, BATCH));
    rig.drain();
    rig.assert_account_matches_the_nics();
}

#[test]
fn a_starved_fill_ring_is_stocked_again_in_one_round() {
    let mut rig = Rig::new(1024, 4096);
    let frames = rig.frames();
    for _ in 0..20 {
        assert_eq!(rig.offer(BULK, 5000), 1024);
        assert_eq!(rig.offer(URGENT, 1), 0);
        rig.poll();
    }
    rig.drain();
    rig.assert_account_matches_the_nics();
    assert_eq!(rig.frames(), frames);
}

#[test]
fn a_fill_ring_whose_slots_are_freed_late_loses_no_frame() {
    let mut rig = Rig::new(256, 4096);
    let frames = rig.frames();
    assert_eq!(rig.offer_keeping_fill_slots(URGENT, 1000), 256);
    rig.poll();
    assert_eq!(rig.gateway.worker.receive_counters().frames_lent, REPLY_RING, "the terminals' ring has no room yet");
    assert_eq!(rig.frames(), frames);
    rig.drain();
    assert_eq!(rig.offer(URGENT, 1000), 256);
    rig.drain();
    assert_eq!(rig.sent[0].len(), 512);
    assert_eq!(rig.frames(), frames);
}

#[test]
fn a_message_counts_as_delivered_only_once_the_nic_has_completed_it() {
    let mut rig = Rig::new(2048, 4096);
    rig.offer(URGENT, 2000);
    while rig.poll() > 0 {
        rig.transmit(u32::MAX);
    }
    assert_eq!(rig.sent[0].len(), 1024 - 128, "the completion ring must still hold a long message");
    assert_eq!((rig.account(0).delivered, rig.account(0).queued), (0, 2000));

    let mut every_other = [true, false].into_iter().cycle();
    rig.gateway.backends.complete_some(|| every_other.next() == Some(true));
    rig.poll();
    assert_eq!(rig.account(0).delivered, 448);
    rig.drain();
    assert_eq!(rig.sent[0].len(), 2000);
    rig.assert_account_matches_the_nics();
}

#[test]
fn nics_that_stall_and_complete_out_of_order_cost_no_urgent_message_and_no_frame() {
    for seed in 0..40 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(128 << random.u32(..5), random.u32(4096..8192));
        let frames = rig.frames();
        for _ in 0..1500 {
            match random.u8(..7) {
                0 => drop(rig.offer(BULK, random.u32(..400))),
                1 => drop(rig.offer_keeping_fill_slots(BULK, random.u32(..400))),
                2 => drop(rig.offer(URGENT, random.u32(..4))),
                3 => drop(rig.transmit(random.u32(..100))),
                4 => rig.gateway.backends.complete_some(|| random.u8(..4) == 0),
                _ => drop(rig.poll()),
            }
            rig.now += random.u64(..MILLISECOND);
        }
        assert_eq!(rig.frames(), frames, "seed {seed}");
        rig.drain();
        assert_eq!(rig.sent[0], rig.accepted[0], "seed {seed}");
        assert!(rig.sent[1].len() < rig.accepted[1].len(), "seed {seed} never overloads it");
        rig.assert_account_matches_the_nics();
        assert_eq!(rig.frames(), frames, "seed {seed}");
    }
}
