//! Taking writes back from a disk that does not answer.

use std::ops::RangeInclusive;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use floodway_engine::batch::{Batch, SpoolReport, SpoolRequest};

use crate::mount::Disk;
use crate::rig::{self, PATIENCE, Rig};

const MAX_SIZE: u64 = 64 << 20;

fn batch(id: u64) -> Batch {
    rig::batch(id, 10, 100)
}

fn submit(rig: &Rig, ids: RangeInclusive<u64>) {
    ids.for_each(|id| rig.handle.submit(0, SpoolRequest::Write(batch(id))).unwrap());
}

fn refused(ids: RangeInclusive<u64>) -> Vec<SpoolReport> {
    ids.map(batch).map(SpoolReport::Refused).collect()
}

/// Closes, and checks that nothing more is reported and that exactly these batches are on disk.
fn leaves(rig: Rig, directory: &std::path::Path, ids: &[u64]) {
    rig.spool.close(Instant::now() + PATIENCE).unwrap();
    assert_eq!(rig.reports.iter().count(), 0);
    let (_rig, found) = Rig::open(directory, MAX_SIZE, 1);
    assert_eq!((&rig::ids(&found, 0)[..], found.damage), (ids, vec![]));
}

#[test]
fn a_frozen_disk_gives_every_batch_back_once_and_keeps_none() {
    let disk = Disk::new();
    let (mut rig, _) = Rig::open(&disk.spool, MAX_SIZE, 1);
    assert!(rig.write(0, batch(1)));
    rig::eventually("the threads are idle", || rig.spool.stalled_for().is_zero());
    let frozen = disk.freeze();
    submit(&rig, 2..=200);
    rig::eventually("the writer is stuck", || rig.spool.stalled_for() > Duration::from_millis(300));
    rig.spool.recall();
    assert!(rig.arrived() == refused(2..=200));

    submit(&rig, 201..=203);
    rig.spool.recall();
    rig.spool.recall();
    assert!(rig.arrived() == refused(201..=203));
    assert!(rig.read(0, 1) == Some(batch(1)));
    drop(frozen);
    assert!(!rig.write(0, batch(204)));
    leaves(rig, &disk.spool, &[1]);
}

#[test]
fn batches_that_were_synced_and_not_yet_reported_leave_the_disk() {
    let directory = tempfile::tempdir().unwrap();
    let gate = Arc::new(Barrier::new(2));
    let inside = Arc::clone(&gate);
    let mut rig = Rig::with_hook(directory.path(), 1, move |count| {
        if count <= 2 {
            inside.wait();
        }
    });
    submit(&rig, 1..=1);
    assert!(rig.answer().1 == SpoolReport::Synced(batch(1)));
    // These gather while the writer is held, and so share one sync.
    submit(&rig, 2..=9);
    gate.wait();
    assert!(rig.answer().1 == SpoolReport::Synced(batch(2)));
    rig.spool.recall();
    let arrived = rig.arrived();
    gate.wait();
    assert!(arrived == refused(3..=9));
    leaves(rig, directory.path(), &[1, 2]);
}

#[test]
fn a_recall_at_any_moment_leaves_each_batch_on_disk_or_gives_it_back() {
    for head_start in 0..40 {
        let directory = tempfile::tempdir().unwrap();
        let (rig, _) = Rig::open(directory.path(), MAX_SIZE, 1);
        submit(&rig, 1..=300);
        std::thread::sleep(Duration::from_micros(200 * head_start));
        rig.spool.recall();
        let arrived = rig.arrived();
        let synced = arrived.iter().filter(|it| matches!(it, SpoolReport::Synced(_))).count() as u64;
        let expected = (1..=synced).map(batch).map(SpoolReport::Synced).chain(refused(synced + 1..=300));
        assert!(arrived.into_iter().eq(expected));
        leaves(rig, directory.path(), &Vec::from_iter(1..=synced));
    }
}

#[test]
fn a_write_returns_the_very_buffer_that_it_lent() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MAX_SIZE, 1);
    let lent = batch(1);
    let address = lent.body.as_ptr();
    rig.handle.submit(0, SpoolRequest::Write(lent)).unwrap();
    assert!(matches!(rig.answer().1, SpoolReport::Synced(back) if back.body.as_ptr() == address));
}
