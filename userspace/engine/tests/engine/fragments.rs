//! Long messages: putting their fragments together, and what they take of the pace and the pool.

use crate::disk::Disk;
use crate::fragmenter::Fragmenter;
use crate::ram::arrive_in;
use crate::rig::{MS, Note, Rig, assert_near, request, settings};
use crate::wire::{Datagram, pick};
use fastrand::Rng;
use floodway_engine::Direction::{self, Receive};
use floodway_engine::rules::{Action, Condition, Key, Rule, Table, Tables};
use floodway_engine::{BATCH, MAX_PARTS, Packet, REASSEMBLY_FRAMES, REASSEMBLY_TIMEOUT, Rate, Reason};

fn unlimited() -> Rig {
    Rig::new(settings(2, 4096, Rate::Unlimited))
}

fn arrive(rig: &mut Rig, worker: usize, direction: Direction, frame: &[u8]) {
    let message = arrive_in(&mut rig.workers, worker, frame);
    rig.workers[worker].receive(direction, &mut vec![message], rig.now);
}

/// What the first worker sends next: each message's frames, and its datagram.
fn departures(rig: &mut Rig, direction: Direction) -> Vec<[Vec<u8>; 2]> {
    let mut messages = Vec::new();
    rig.workers[0].dequeue(0, direction, 1 << 20, rig.now, &mut messages);
    let mut left = Vec::new();
    for message in messages {
        let [mut frames, mut datagram] = [vec![], vec![]];
        rig.workers[0].frames.copy_frames(&message, &mut frames);
        rig.workers[0].frames.copy_datagram(&message, &mut datagram);
        rig.offered += 1;
        rig.complete(0, [message.frame], Ok(()));
        left.push([frames, datagram]);
    }
    left
}

fn wait(rig: &mut Rig, time: u64) {
    rig.now += time;
    for worker in 0..rig.workers.len() {
        rig.workers[worker].tick(rig.now);
        rig.workers[worker].hand_off();
    }
    rig.workers[0].collect();
}

/// Checks that so many datagrams of each priority were given up, and that no frame is lost.
fn finish(mut rig: Rig, incomplete: [u64; 2]) {
    (0..3).for_each(|_| wait(&mut rig, REASSEMBLY_TIMEOUT + 1));
    rig.offered += incomplete.iter().sum::<u64>();
    assert_eq!([0, 1].map(|priority| rig.account(priority).dropped[Reason::Incomplete as usize]), incomplete);
    rig.finish();
}

fn long(priority: usize, terminal: u16, len: usize) -> Vec<u8> {
    Note { terminal, len, ..request(priority) }.bytes()
}

#[test]
fn fragments_of_any_make_leave_as_they_came_whatever_their_order_and_worker() {
    let random = &mut Rng::with_seed(1);
    let mut rig = Rig::with_workers(settings(2, 4096, Rate::Unlimited), 3);
    let mut duplicates = 0;
    for id in 0..1500 {
        let mut datagram = Datagram::random(random, &[1000]);
        let longest = pick(random, &[3000, 3000, 20_000, 65_300]);
        datagram.payload.resize_with(random.usize(200..longest), || random.u8(..));
        let whole = datagram.frame(random).0;
        let fragmenter = Fragmenter::new(&whole, id);
        let size = pick(random, &[144, 552, 1480, 8976]).min(fragmenter.data_len() - 1) / 8 * 8;
        let fragments = fragmenter.every(size.max(fragmenter.data_len() / 800 * 8));
        // The fragment header is one more, and no more than eight are followed.
        if Packet::parse_start(&fragments[0]).is_err() {
            continue;
        }

        let mut arriving = fragments.clone();
        random.shuffle(&mut arriving);
        arriving.iter_mut().for_each(|frame| frame.extend(vec![0xee; pick(random, &[0, 0, 0, 18, 2000])]));
        let is_spread = random.bool();
        if !is_spread && random.bool() {
            arriving.insert(random.usize(1..arriving.len()), arriving[0].clone());
            duplicates += 1;
        }
        let direction = pick(random, &Direction::BOTH);
        let worker = random.usize(..3);
        for frame in arriving {
            arrive(&mut rig, if is_spread { random.usize(..3) } else { worker }, direction, &frame);
        }
        (0..2).for_each(|_| wait(&mut rig, 10 * MS));
        let [[frames, joined]] = &departures(&mut rig, direction)[..] else { panic!("datagram {id} is missing") };
        assert!(*frames == fragments.concat());
        assert_eq!(Datagram::read(joined), Some(datagram));
    }
    assert!(rig.offered > 1000);
    assert_eq!(rig.workers.iter().map(|worker| worker.ignored_fragments()).sum::<u64>(), duplicates);
    finish(rig, [0, 0]);
}

#[test]
fn a_rule_sees_the_whole_payload_however_it_is_cut() {
    let rule =
        |key| Rule { name: "late".into(), action: Action::Rank(0), conditions: vec![Condition { key, not: false }] };
    let keys = [
        (Key::Contains { text: b"4711".into(), within: u16::MAX, ignore_case: false }, 7000),
        (Key::Text { offset: 1470, text: b"4711".into(), ignore_case: false }, 1470),
        (Key::Decimal { offset: 1470, mask: u64::MAX, range: 4711..=4711 }, 1470),
    ];
    for (key, at) in keys {
        let mut rig = unlimited();
        rig.workers[0].set_tables(Tables::from(Table::new(&[rule(key)], 1)).into());
        for text in [b"4711 ", b"4712 "] {
            let mut whole = long(0, 0, 8000);
            whole[42 + at..][..5].copy_from_slice(text);
            let cut = [80, 1480, 4000].map(|size| Fragmenter::new(&whole, 0).every(size));
            cut.concat().iter().chain([&whole]).for_each(|frame| arrive(&mut rig, 0, Receive, frame));
        }
        assert_eq!(departures(&mut rig, Receive).len(), 8);
        assert_eq!([0, 1].map(|priority| rig.account(priority).delivered), [4, 4]);
    }
}

#[test]
fn a_datagram_whose_fragments_disagree_is_dropped_and_counted_once() {
    let whole = long(0, 0, 34 + 4000);
    let piece = |span, is_last| Fragmenter::new(&whole, 0).fragment(span, is_last);
    let [first, second, last] = [piece(0..1480, false), piece(1480..2960, false), piece(2960..4000, true)];
    let cases = [
        ("an overlap", vec![first.clone(), piece(1472..2960, false), second.clone(), last.clone()]),
        ("two ends", vec![first.clone(), last.clone(), piece(4000..4008, true), second.clone()]),
        ("an early end", vec![first.clone(), second.clone(), piece(1480..2000, true), last.clone()]),
        ("an empty one", vec![first.clone(), piece(1480..1480, false), second.clone(), last.clone()]),
        ("an odd length", vec![first.clone(), piece(1480..2961, false), last.clone()]),
        ("too little for its UDP length", vec![first.clone(), piece(1480..2960, true)]),
        ("too much for IP", [&[first.clone()][..], &[piece(1480..9000, false), piece(65_528..65_600, true)]].concat()),
        ("too many", Fragmenter::new(&whole, 0).every(24)),
        ("one missing", vec![first.clone(), last.clone()]),
    ];
    assert!(cases[7].1.len() > MAX_PARTS as usize);
    for (name, frames) in cases {
        let mut rig = unlimited();
        frames.iter().for_each(|frame| arrive(&mut rig, 0, Receive, frame));
        assert_eq!(departures(&mut rig, Receive).len(), 0, "{name}");
        finish(rig, [1, 0]);
    }

    // Without its first fragment a datagram has no rank, and a damaged fragment is as good as missing.
    let mut rig = unlimited();
    let mut damaged = first.clone();
    damaged[22] ^= 1;
    [damaged, second, last].iter().for_each(|frame| arrive(&mut rig, 0, Receive, frame));
    assert_eq!((departures(&mut rig, Receive).len(), rig.workers[0].ignored_fragments()), (0, 1));
    finish(rig, [0, 1]);
}

#[test]
fn a_lost_fragment_does_not_spoil_the_next_datagram_with_its_id() {
    let mut rig = unlimited();
    let cut = |id: u32, fill: u64| Fragmenter::new(&Note { id: fill, len: 2500, ..request(0) }.bytes(), id).every(1480);
    arrive(&mut rig, 0, Receive, &cut(0, 1)[1]);
    for id in (1..3000).chain([0]) {
        cut(id, 2).iter().for_each(|frame| arrive(&mut rig, 0, Receive, frame));
        assert_eq!(departures(&mut rig, Receive)[0][0], cut(id, 2).concat());
    }
    finish(rig, [0, 1]);
}

/// Sends a datagram with so many first fragments of others between each two of its own. Says whether it arrived.
fn survives(flooders: u16, between: u32) -> bool {
    let mut rig = unlimited();
    let wholes = Vec::from_iter((1..=flooders).map(|terminal| long(1, terminal, 100)));
    let mut sent = 0;
    let mut flood = |rig: &mut Rig, count: u32| {
        for _ in 0..count {
            let whole = &wholes[sent as usize % wholes.len()];
            arrive(rig, 0, Receive, &Fragmenter::new(whole, sent / u32::from(flooders)).fragment(0..16, false));
            assert!(rig.workers[0].incomplete_frames() <= REASSEMBLY_FRAMES);
            sent += 1;
        }
    };
    flood(&mut rig, 2 * REASSEMBLY_FRAMES);
    for fragment in Fragmenter::new(&long(0, 0, 6000), 0).every(1480) {
        arrive(&mut rig, 0, Receive, &fragment);
        flood(&mut rig, between);
    }
    let has_arrived = departures(&mut rig, Receive).len() == 1;
    if has_arrived {
        finish(rig, [0, sent.into()]);
    }
    has_arrived
}

#[test]
fn floods_of_first_fragments_push_out_their_own() {
    for flooders in [1, 2, 100] {
        assert!(survives(flooders, 3 * REASSEMBLY_FRAMES), "{flooders}");
    }
    // Among forged addresses nothing tells the two apart, but a datagram's fragments come close together.
    assert!(survives(60_000, REASSEMBLY_FRAMES / 2));
    assert!(!survives(60_000, 2 * REASSEMBLY_FRAMES));
}

#[test]
fn a_rate_in_bits_counts_every_frame_of_a_message() {
    for len in [3000, 9000, 60_000] {
        let mut rig = Rig::new(settings(2, 4096, Rate::Bits(80e6)));
        let mut bytes = 0;
        for _ in 0..2000 {
            rig.offer(5, Note { len, ..request(1) });
            bytes += rig.deliver().into_iter().flat_map(Note::frames).map(|frame| frame.len()).sum::<usize>();
            rig.now += MS;
        }
        assert_near(bytes as f64, 20e6, 0.01);
    }
}

#[test]
fn a_batch_has_about_as_many_frames_as_there_is_room_for() {
    let mut rig = unlimited();
    rig.offer(30, Note { len: 60_000, ..request(1) });
    rig.offer(100, Note { len: 4000, ..request(0) });
    let mut out = Vec::new();
    let frames = std::iter::repeat_with(|| rig.workers[0].dequeue(0, Receive, BATCH, rig.now, &mut out));
    let batches = Vec::from_iter(frames.take_while(|&frames| frames > 0));
    assert!(batches[..batches.len() - 1].iter().all(|frames| (BATCH..BATCH + 67).contains(frames)), "{batches:?}");
    assert_eq!(out.len(), 130);
}

#[test]
fn long_messages_take_the_pool_neither_from_urgent_ones_nor_from_their_equals() {
    for loud_priority in [0, 1] {
        let mut rig = Rig::new(settings(2, 4096, Rate::Unlimited));
        for round in 0..300 {
            rig.offer(2, Note { terminal: 1, len: 30_000, ..request(loud_priority) });
            rig.offer(1, Note { terminal: 2, len: if round % 10 == 0 { 9000 } else { 60 }, ..request(0) });
        }
        assert!(rig.dropped(loud_priority) > 300);
        assert_eq!(rig.deliver().iter().filter(|note| note.terminal == 2).count(), 300);
        rig.finish();
    }
}

#[test]
fn long_messages_are_swept_and_return_whole_across_a_restart() {
    let mut settings = settings(2, 1024, Rate::Unlimited);
    settings.backends[0].priorities[1].sweep = true;
    let mut rig = Rig::new(settings);
    let mut disk = Disk::new(1);
    let random = &mut Rng::with_seed(1);
    rig.engine().set_paused(true);
    for _ in 0..1000 {
        let longest = pick(random, &[100, 9000, 65_549]);
        rig.offer(1, Note { len: random.usize(60..=longest), ..request(1) });
        disk.run(&mut rig, 5 * MS);
    }
    disk.close(&mut rig);
    disk.restart(&mut rig);
    let mut delivered = 0;
    for _ in 0..1000 {
        delivered += rig.deliver().len();
        disk.run(&mut rig, 5 * MS);
    }
    assert_eq!(delivered, 1000);
    rig.finish();
}

#[test]
fn unranked_traffic_gets_what_ranked_messages_leave_and_a_twentieth_at_least() {
    for (ranked_per_second, expected) in [(0, 10_000.0), (4000, 6000.0), (9800, 500.0), (100_000, 500.0)] {
        let mut rig = Rig::new(settings(2, 1024, Rate::Messages(10_000.0)));
        let [mut ranked, mut unranked] = [0, 0];
        for step in 0..500_000_u64 {
            rig.now += MS / 100;
            rig.offer(
                ((step + 1) * ranked_per_second / 100_000 - step * ranked_per_second / 100_000) as usize,
                request(1),
            );
            let now = rig.now;
            unranked += usize::from(rig.engine().admit_unranked(100, now));
            ranked += rig.deliver().len();
        }
        assert_near(unranked as f64 / 5.0, expected, 0.03);
        assert_near((ranked + unranked) as f64 / 5.0, 10_000.0, 0.01);
    }
}
