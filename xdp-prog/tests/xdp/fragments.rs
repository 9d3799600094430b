//! How a datagram's fragments stay together in XDP.

use crate::fragmenter::Fragmenter;
use crate::naive::{holds, rules_near};
use crate::rig::{Fate, LET_IN, PORTS, RING, Rig, monotonic, settings};
use crate::steering::ranking_by_key;
use crate::wire::{Datagram, pick};
use fastrand::Rng;
use floodway_engine::Direction::Receive;
use floodway_engine::rules::{Action, Table};
use floodway_engine::{FirstFragmentFate, Fragment, Packet, PassReason};

/// Three fragments whose payload starts with `key`.
fn fragments(random: &mut Rng, port: u16, key: u8) -> Vec<Vec<u8>> {
    loop {
        let datagram = Datagram { payload: vec![key; 3500], ..Datagram::random(random, &[port]) };
        let fragments = Fragmenter::new(&datagram.frame(random).0, random.u32(..)).every(1480);
        if Packet::parse_start(&fragments[0]).is_ok() {
            return fragments;
        }
    }
}

fn fate_for_a_worker(rig: &Rig, frame: &[u8]) -> Option<FirstFragmentFate> {
    let key = Fragment::parse(frame).unwrap().key();
    rig.program.shared_state().first_fragment_fate(&key, || monotonic().as_nanos() as u64)
}

#[test]
fn later_fragments_follow_a_first_that_is_shed_or_for_another_port() {
    let random = &mut Rng::with_seed(1);
    let mut rig = ranking_by_key(2);
    rig.program.shared_state().grant(0, RING / 8);
    let cases = [
        (514, 1, Fate::Shed { backend: 0, priority: 1 }, Fate::Followed, FirstFragmentFate::Dropped),
        (53, 1, Fate::Ignored, Fate::Ignored, FirstFragmentFate::Passed { port: 0 }),
    ];
    for _ in 0..500 {
        let (port, key, first, later, remembered) = pick(random, &cases);
        let fragments = fragments(random, port, key);
        let [one, other] = pick(random, &[[1, 2], [2, 1]]).map(|at| &fragments[at]);
        assert_eq!(rig.run(&fragments[0], Receive), first);
        assert_eq!(rig.run(one, Receive), later);
        assert_eq!(fate_for_a_worker(&rig, other), Some(remembered));
        if random.bool() {
            assert_eq!(rig.run(other, Receive), later);
        } else {
            let other = Fragment::parse(other).unwrap();
            rig.program.shared_state().settle_fragments(&other.key(), other.balance());
        }
        // The id is free again, so a fragment that has it is for the worker.
        assert_eq!((fate_for_a_worker(&rig, one), rig.run(one, Receive)), (None, LET_IN));
    }
}

#[test]
fn a_flood_of_first_fragments_for_a_backend_does_not_break_up_another_services_datagram() {
    let random = &mut Rng::with_seed(2);
    let mut rig = ranking_by_key(2);
    let other = fragments(random, 53, 0);
    assert_eq!(rig.run(&other[0], Receive), Fate::Ignored);
    let whole = crate::steering::frame(1);
    for id in 0..60_000 {
        rig.program.dry_run(&Fragmenter::new(&whole, id).fragment(0..16, false)).unwrap();
    }
    assert_eq!(rig.program.shared_state().shed(0, 0, 1), 60_000);
    assert_eq!(fate_for_a_worker(&rig, &other[1]), Some(FirstFragmentFate::Passed { port: 0 }));
}

#[test]
fn a_strangers_stray_fragments_go_as_soon_as_anything_is_shed() {
    let mut settings = settings(8);
    settings.from = vec!["10.0.0.1/32".parse().unwrap()];
    let mut rig = Rig::new(&settings);
    let of_terminal = Fragmenter::new(&crate::steering::frame(0), 1).fragment(8..16, false);
    let mut of_stranger = of_terminal.clone();
    of_stranger[29] = 9;
    let mut fates = Vec::new();
    for more_room in [RING / 32, RING / 8, RING / 2] {
        rig.program.shared_state().grant(0, more_room);
        fates.push([&of_terminal, &of_stranger].map(|frame| rig.run(frame, Receive)));
    }
    assert_eq!(fates, [[Fate::NoRoom; 2], [LET_IN, Fate::NoRoom], [LET_IN; 2]]);
}

#[test]
fn without_multi_buffer_sockets_jumbo_frames_pass() {
    let random = &mut Rng::with_seed(3);
    let mut rig = ranking_by_key(2);
    rig.program.set_takes_jumbo(0, false);
    let whole = Datagram { payload: vec![0; 9000], ..Datagram::random(random, &PORTS) }.frame(random).0;
    let fragments = Fragmenter::new(&whole, 1).every(4000);
    let fates = [&whole, &fragments[1], &fragments[0], &fragments[2]].map(|frame| rig.run(frame, Receive));
    let [oversize, fragment] = [PassReason::Oversize, PassReason::Fragment].map(Fate::Passed);
    assert_eq!(fates, [oversize, fragment, oversize, Fate::Ignored]);
}

#[test]
fn a_first_fragment_is_shed_only_at_the_priority_of_its_whole_datagram() {
    let mut rig = Rig::new(&settings(64));
    let [mut shed, mut undecided] = [0, 0];
    for seed in 0..150 {
        let random = &mut Rng::with_seed(seed);
        let datagrams = Vec::from_iter((0..3).map(|_| Datagram::random(random, &PORTS)));
        let count = pick(random, &[1, 3, 10]);
        let rules = rules_near(random, &datagrams, count, 1);
        rig.program.set_tables(&Table::new(&rules, 40).into()).unwrap();
        for datagram in datagrams.iter().cycle().take(150) {
            let whole = datagram.frame(random).0;
            let fragmenter = Fragmenter::new(&whole, 0);
            let first = fragmenter.fragment(0..random.usize(..=fragmenter.data_len()), false);
            let action =
                rules.iter().find(|rule| holds(rule, datagram, Receive)).map_or(Action::Rank(40), |it| it.action);
            match rig.run(&first, Receive) {
                Fate::Ignored => assert!(Packet::parse_start(&first).is_err()),
                Fate::NoRoom => undecided += 1,
                fate => {
                    assert_eq!(fate, Fate::of(0, action), "{rules:?} {first:02x?}");
                    shed += 1;
                }
            }
        }
    }
    assert!(shed > 5000 && undecided > 500, "{shed} shed, {undecided} undecided");
}
