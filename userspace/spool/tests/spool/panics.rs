//! A panic on a disk thread, caused through the callback.

use std::path::Path;
use std::sync::{Arc, Barrier};
use std::time::{Duration, Instant};

use floodway_engine::batch::{Batch, SpoolReport, SpoolRequest};
use floodway_spool::{Error, MIN_SIZE};

use crate::rig::{self, PATIENCE, Rig};

fn batch(id: u64) -> Batch {
    rig::batch(id, 10, 100)
}

fn notice_panic(rig: &Rig) {
    rig::eventually("the panic is noticed", || rig.handle.has_panicked());
    assert_eq!(rig.spool.stalled_for(), Duration::MAX);
}

/// Closes, and gives the ids that the next start finds.
fn close(rig: Rig, directory: &Path, thread: &str) -> Vec<u64> {
    let error = rig.spool.close(Instant::now() + PATIENCE).unwrap_err();
    assert!(matches!(error, Error::Panicked { .. }));
    assert!(error.to_string().contains(thread) && error.to_string().contains("on purpose"), "{error}");
    // This ends when every thread has.
    assert_eq!(rig.reports.iter().count(), 0);
    let (_rig, found) = Rig::open(directory, MIN_SIZE, 1);
    assert_eq!(found.damage, []);
    rig::ids(&found, 0)
}

#[test]
fn after_the_writer_panics_its_batches_can_be_recalled_and_reading_goes_on() {
    let directory = tempfile::tempdir().unwrap();
    let gate = Arc::new(Barrier::new(2));
    let inside = Arc::clone(&gate);
    let mut rig = Rig::with_hook(directory.path(), 1, move |count| match count {
        1 => drop(inside.wait()),
        // The fourth report comes from the recall.
        2 | 4 => panic!("on purpose, at report {count}"),
        _ => {}
    });
    assert!(rig.write(0, batch(1)) && !rig.handle.has_panicked());
    // These gather while the writer is held, and so share one sync.
    (2..=9).for_each(|id| rig.handle.submit(0, SpoolRequest::Write(batch(id))).unwrap());
    gate.wait();
    assert!(rig.answer().1 == SpoolReport::Synced(batch(2)));
    notice_panic(&rig);

    rig.handle.submit(0, SpoolRequest::Write(batch(10))).unwrap();
    rig.spool.recall();
    assert!(rig.arrived().into_iter().eq((3..=10).map(batch).map(SpoolReport::Refused)));
    assert!(rig.read(0, 1) == Some(batch(1)));
    rig.advance(0, 2, 0);
    assert!(matches!(Rig::try_open(directory.path(), MIN_SIZE, &[]), Err(Error::Held(_))));
    assert_eq!(close(rig, directory.path(), "spool-write"), [2]);
}

#[test]
fn after_the_reader_panics_writing_goes_on() {
    let directory = tempfile::tempdir().unwrap();
    let mut rig = Rig::with_hook(directory.path(), 1, |count| assert!(count != 2, "on purpose"));
    assert!(rig.write(0, batch(1)) && rig.read(0, 1).is_some());
    notice_panic(&rig);
    assert!(rig.write(0, batch(2)) && rig.write(0, batch(3)));
    assert_eq!(close(rig, directory.path(), "spool-read"), [1, 2, 3]);
}

#[test]
fn a_close_names_the_panic_while_the_other_thread_is_stuck() {
    let directory = tempfile::tempdir().unwrap();
    let gate = Arc::new(Barrier::new(2));
    let inside = Arc::clone(&gate);
    let mut rig = Rig::with_hook(directory.path(), 1, move |count| match count {
        1 => drop(inside.wait()),
        _ => panic!("on purpose"),
    });
    assert!(rig.write(0, batch(1)) && rig.read(0, 1).is_some());
    let closed = rig.spool.close(Instant::now() + 10 * PATIENCE);
    gate.wait();
    assert!(matches!(closed, Err(Error::Panicked { .. })));
    assert_eq!(rig.reports.iter().count(), 0);
}
