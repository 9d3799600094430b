//! What goes to a backend unranked keeps to its pace.

use crate::rig::{Fate, Rig};
use crate::steering::{frame, ranking_by_key};
use floodway_engine::Direction::{self, Receive, Transmit};
use floodway_engine::{PassReason, UNRANKED_PARTS, UnrankedPace};
use std::sync::atomic::Ordering::Relaxed;

/// So long that the test's own time is nothing beside it.
const HOUR: u64 = 3_600_000_000_000;
const PACE: UnrankedPace = UnrankedPace {
    nanos_per_unit: HOUR as f64,
    counts_bytes: false,
    reserve: HOUR,
    burst: 10 * HOUR,
    has_backlog: false,
};

/// How many of a hundred broadcasts pass, so many hours from the start.
fn passing(rig: &mut Rig, direction: Direction, hours: u64) -> u64 {
    rig.program.shared_state().set_clock_offset((100_000 + hours) * HOUR);
    let mut broadcast = frame(0);
    broadcast[..6].fill(0xff);
    let passes = |_: &u32| match rig.run(&broadcast, direction) {
        Fate::Passed(PassReason::Multicast) => true,
        Fate::Policed(PassReason::Multicast) => false,
        fate => panic!("{fate:?}"),
    };
    (0..100).filter(passes).count() as u64
}

#[test]
fn unranked_traffic_takes_the_tokens_that_are_left_and_its_share() {
    let mut rig = ranking_by_key(1);
    let policer = rig.program.shared_state().policer(0);
    assert_eq!(passing(&mut rig, Receive, 0), 100);
    policer.set_pace(Some(PACE));
    // The burst and the token that is due now, and one on its share.
    assert_eq!(passing(&mut rig, Receive, 0), 12);
    assert_eq!(passing(&mut rig, Transmit, 0), 100);
    let in_an_hour_each =
        |rig: &mut Rig, hours: std::ops::Range<u64>| hours.map(|at| passing(rig, Receive, at)).sum::<u64>();
    assert!((99..=101).contains(&in_an_hour_each(&mut rig, 1..101)));

    // It pays into the bucket that the workers use.
    let before = policer.load(Relaxed);
    policer.set_pace(Some(UnrankedPace { has_backlog: true, ..PACE }));
    in_an_hour_each(&mut rig, 101..121);
    assert_eq!(in_an_hour_each(&mut rig, 121..321), 200 / UNRANKED_PARTS);
    assert!(policer.load(Relaxed) > before + 150 * HOUR);

    let by_bytes = UnrankedPace { nanos_per_unit: HOUR as f64 / frame(0).len() as f64, counts_bytes: true, ..PACE };
    policer.set_pace(Some(by_bytes));
    passing(&mut rig, Receive, 400);
    assert!((99..=101).contains(&in_an_hour_each(&mut rig, 401..501)));
}

#[test]
fn it_stops_at_the_limit_of_a_window() {
    let mut rig = ranking_by_key(1);
    let policer = rig.program.shared_state().policer(0);
    policer.set_window_limit(Some(7));
    assert_eq!((passing(&mut rig, Receive, 0), policer.window().used, policer.window().refused), (7, 7, 93));
    policer.set_window_limit(None);
    assert_eq!(passing(&mut rig, Receive, 0), 100);
}
