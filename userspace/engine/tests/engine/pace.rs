//! How fast messages leave.

use crate::rig::{MS, Note, Rig, assert_near, backend, reply, request, settings};
use fastrand::Rng;
use floodway_engine::Direction::{Receive, Transmit};
use floodway_engine::{BATCH, Layout, Rate};

fn backlogged(rate: f64, priority: usize) -> Rig {
    let mut rig = Rig::new(settings(2, 8192, Rate::Messages(rate)));
    rig.offer(3000, request(priority));
    rig
}

#[test]
fn the_pace_holds_in_messages_and_in_bits_for_a_worker_that_sleeps_until_it_is_due() {
    let messages = [0.5, 333.0, 50_000.0, 3e7].map(Rate::Messages);
    let bits = [9600.0, 4e8, 1e11].map(Rate::Bits);
    for (rate, priority) in messages.into_iter().chain(bits).flat_map(|rate| [(rate, 0), (rate, 1)]) {
        let mut rig = Rig::new(settings(2, 1024, rate));
        let mut random = Rng::with_seed(1);
        let mut note = || Note { len: random.usize(60..=1514), ..request(priority) };
        (0..400).for_each(|_| rig.offer(1, note()));
        // The first burst is not part of the pace.
        rig.deliver().iter().for_each(|_| rig.offer(1, note()));
        let start = rig.now;
        let mut sent = 0;
        let mut bytes = 0;
        while sent < 8000 {
            let due = rig.engine().due(Receive).unwrap();
            rig.now = rig.now.max(due) + if sent % 7 == 0 { 3000 } else { 2 };
            let out = rig.deliver();
            assert!(!out.is_empty(), "nothing leaves when due at {rate:?}");
            out.iter().for_each(|_| rig.offer(1, note()));
            sent += out.len();
            bytes += out.iter().map(|note| note.len).sum::<usize>();
        }
        let seconds = (rig.now - start) as f64 / 1e9;
        match rate {
            Rate::Messages(rate) => assert_near(sent as f64 / seconds, rate, 0.01),
            Rate::Bits(rate) => assert_near(8.0 * bytes as f64 / seconds, rate, 0.01),
            Rate::Unlimited | Rate::Auto(_) => unreachable!(),
        }
    }
}

#[test]
fn only_the_most_urgent_priority_borrows_a_batch_and_it_is_paid_back() {
    let mut rig = backlogged(1000.0, 1);
    rig.deliver();
    rig.offer(200, request(0));
    assert_eq!(Vec::from_iter(rig.deliver().iter().map(|note| note.priority)), [0; BATCH]);
    let mut later = 0;
    for _ in 0..500 {
        rig.now += MS;
        later += rig.deliver().len();
    }
    assert_eq!(later, 500 - BATCH);
}

#[test]
fn a_stall_is_made_up_for_up_to_20_ms() {
    let mut rig = backlogged(50_000.0, 1);
    rig.deliver();
    for (stall, expected) in [(5, 250.0), (20, 1000.0), (3000, 1000.0)] {
        rig.now += stall * MS;
        assert_near(rig.deliver().len() as f64, expected, 0.01);
    }
}

#[test]
fn neither_idleness_nor_a_pause_earns_more_than_a_batch() {
    let mut rig = backlogged(1e6, 1);
    let burst_after_a_second = |rig: &mut Rig| {
        assert_eq!(rig.deliver(), []);
        rig.now += 1000 * MS;
        rig.engine().set_paused(false);
        rig.offer(1000, request(1));
        assert!((1..=BATCH + 1).contains(&rig.deliver().len()));
    };
    rig.deliver();
    rig.engine().set_paused(true);
    burst_after_a_second(&mut rig);
    rig.discard(0);
    burst_after_a_second(&mut rig);
}

#[test]
fn a_new_rate_is_in_force_at_once() {
    let mut rig = backlogged(0.1, 0);
    rig.deliver();
    rig.settings.backends[0].rate = Rate::Messages(50_000.0);
    rig.retune();
    rig.deliver();
    rig.now += 10 * MS;
    assert_near(rig.deliver().len() as f64, 500.0, 0.01);
}

#[test]
fn all_engines_share_the_pace_toward_terminals() {
    let mut settings = settings(2, 4096, Rate::Unlimited);
    settings.terminals_rate = Rate::Messages(20_000.0);
    settings.backends.push(backend(1, 2, 4096, Rate::Unlimited));
    let mut rig =
        Rig::with_layout(settings, Layout { reserves: vec![1; 2], hand_off: 64, owners: vec![vec![0, 1], vec![1]] });
    let mut random = Rng::with_seed(1);
    let mut sent = 0;
    for _ in 0..20_000 {
        rig.now += MS / 20;
        let (worker, backend) = [(0, 0), (1, 0), (1, 1)][random.usize(..3)];
        (0..3).for_each(|_| _ = rig.offer_at(worker, Note { backend, terminal: worker as u16, ..reply(1) }));
        sent += rig.deliver_at(worker, backend, Transmit, BATCH).len();
    }
    assert_near(sent as f64, 20_000.0, 0.01);
    rig.audit();
}
