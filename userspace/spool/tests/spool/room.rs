//! `max_size`, and the return of space.

use floodway_spool::MIN_SIZE;

use crate::rig::{self, Rig};

/// Ten of these fit the smallest spool, each in its own segment.
fn write(rig: &mut Rig, queue: usize, id: u64) -> bool {
    rig.write(queue, rig::batch(id, 10, 10_000))
}

#[test]
fn the_least_urgent_and_oldest_make_room_and_only_for_the_more_urgent() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 3);
    assert!((1..=5).all(|id| write(&mut rig, 1, id) && write(&mut rig, 2, id)));
    rig.close();

    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 3);
    assert!(!write(&mut rig, 2, 6) && rig.evicted.is_empty());
    assert!((1..=7).all(|id| write(&mut rig, 0, id)));
    assert_eq!(rig.evicted, [(2, 1), (2, 2), (2, 3), (2, 4), (2, 5), (1, 1), (1, 2)]);
    assert!(!write(&mut rig, 1, 6) && rig.read(1, 2).is_none() && rig.read(1, 3).is_some());
    rig.advance(0, 2, 0);
    assert!(write(&mut rig, 1, 6), "delivered space is there for the next write");
    rig.close();

    let (_rig, found) = Rig::open(directory.path(), MIN_SIZE, 3);
    assert_eq!((rig::ids(&found, 1), &found.damage), (vec![3, 4, 5, 6], &vec![]));
}

#[test]
fn nothing_is_evicted_if_that_would_not_be_enough() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 2);
    assert!(rig.write(1, rig::batch(1, 1, 100)) && (1..=10).all(|id| write(&mut rig, 0, id)));
    assert!(!write(&mut rig, 0, 11) && rig.read(1, 1).is_some());
}

#[test]
fn a_spool_over_a_lowered_max_size_keeps_everything() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), 4 * MIN_SIZE, 1);
    assert!((1..=30).all(|id| write(&mut rig, 0, id)));
    rig.close();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
    assert!(!write(&mut rig, 0, 31) && (1..=30).all(|id| rig.read(0, id).is_some()));
}

#[test]
fn space_returns_with_no_further_request() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
    assert!((1..=10).all(|id| write(&mut rig, 0, id)));
    rig.advance(0, 6, 0);
    rig::eventually("half is given back", || rig::segments(directory.path()).len() == 5);
    rig.advance(0, 11, 0);
    rig::eventually("only the cursor is left", || rig::size(directory.path()) < 100);
    assert!(write(&mut rig, 0, 11) && rig.read(0, 11).is_some());
}
