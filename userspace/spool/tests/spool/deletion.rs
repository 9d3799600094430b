//! Files and folders that are deleted or moved while the spool runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier};
use std::time::Instant;

use floodway_engine::batch::{Batch, SpoolReport, SpoolRequest};
use floodway_spool::{Error, MIN_SIZE};
use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};

use crate::log;
use crate::rig::{self, PATIENCE, Rig};

/// Four of these fill a segment of the smallest spool.
fn batch(id: u64) -> Batch {
    rig::batch(id, 10, 2000)
}

fn home() -> (tempfile::TempDir, PathBuf) {
    log::subscribe();
    let home = tempfile::tempdir().unwrap();
    let spool = home.path().join("spool");
    (home, spool)
}

fn of_first_queue(ids: impl Iterator<Item = u64>) -> Vec<(usize, u64)> {
    ids.map(|id| (0, id)).collect()
}

/// In one step, so that the spool never sees half of it.
fn swap(one: &Path, other: &Path) {
    renameat2(AT_FDCWD, one, AT_FDCWD, other, RenameFlags::RENAME_EXCHANGE).unwrap();
}

/// Closes, checks that no loss is counted again, and gives the ids that the next start finds.
fn restart(rig: Rig, spool: &Path) -> Vec<u64> {
    rig.spool.close(Instant::now() + PATIENCE).unwrap();
    assert_eq!((rig.reports.iter().count(), rig.lost), (0, vec![]));
    let (_rig, found) = Rig::open(spool, MIN_SIZE, 1);
    assert_eq!((found.backlogs[0].lost, &found.damage), (0, &vec![]));
    rig::ids(&found, 0)
}

/// Each takes away a spool's only segment.
const WAYS: [fn(&Path); 6] = [
    |spool| fs::remove_file(&rig::segments(spool)[0]).unwrap(),
    |spool| rig::eventually("deleted", || fs::remove_dir_all(spool.join("p0@b")).is_ok()),
    |spool| rig::eventually("deleted", || fs::remove_dir_all(spool).is_ok()),
    |spool| fs::rename(&rig::segments(spool)[0], spool.with_file_name("away")).unwrap(),
    |spool| fs::rename(spool.join("p0@b"), spool.with_file_name("away")).unwrap(),
    |spool| fs::rename(spool, spool.with_file_name("away")).unwrap(),
];

#[test]
fn an_idle_spool_reports_a_loss_once() {
    for take_away in WAYS {
        let (_home, spool) = home();
        let (mut rig, _) = Rig::open(&spool, MIN_SIZE, 1);
        assert!((1..=3).all(|id| rig.write(0, batch(id))));
        rig.advance(0, 2, 3);
        take_away(&spool);
        assert_eq!(rig.await_lost(2), of_first_queue(2..=3));
        assert_eq!(restart(rig, &spool), []);
        assert_eq!((log::count(&spool, "are lost"), log::count(&spool, "; 17 messages are lost")), (1, 1));
    }
}

#[test]
fn new_batches_go_to_files_that_exist_in_a_private_folder_that_is_held() {
    for take_away in WAYS {
        let (_home, spool) = home();
        let (mut rig, _) = Rig::open(&spool, MIN_SIZE, 1);
        assert!(rig.write(0, batch(1)));
        take_away(&spool);
        assert!((2..=9).all(|id| rig.write(0, batch(id))));
        assert_eq!(rig.await_lost(1), [(0, 1)]);
        assert_eq!((rig::mode(&spool), rig::mode(&spool.join("p0@b"))), (0o700, 0o700));
        assert!(matches!(Rig::try_open(&spool, MIN_SIZE, &[]), Err(Error::Held(_))));
        assert_eq!(restart(rig, &spool), Vec::from_iter(2..=9));
    }
}

#[test]
fn a_batch_whose_file_goes_before_the_sync_is_refused() {
    let (_home, spool) = home();
    let gate = Arc::new(Barrier::new(2));
    let inside = Arc::clone(&gate);
    let mut rig = Rig::with_hook(&spool, 2, move |count| {
        if count <= 2 {
            inside.wait();
        }
    });
    assert!(rig.write(0, batch(1)));
    // Both are appended before either is synced, and the writer is held again between the two syncs.
    rig.handle.submit(0, SpoolRequest::Write(batch(2))).unwrap();
    rig.handle.submit(1, SpoolRequest::Write(batch(1))).unwrap();
    gate.wait();
    assert!(rig.answer() == (0, SpoolReport::Synced(batch(2))));
    fs::remove_file(&rig::segments(&spool)[1]).unwrap();
    gate.wait();
    assert!(rig.answer() == (1, SpoolReport::Refused(batch(1))));
    assert!(rig.write(1, batch(1)) && rig.read(1, 1) == Some(batch(1)));
    assert_eq!(restart(rig, &spool), [1, 2]);
}

#[test]
fn a_read_that_meets_the_loss_first_reports_it_once() {
    let (_home, spool) = home();
    let (mut rig, _) = Rig::open(&spool, MIN_SIZE, 1);
    assert!((1..=12).all(|id| rig.write(0, batch(id))));
    fs::remove_file(&rig::segments(&spool)[1]).unwrap();
    assert!((1..=12).filter(|&id| rig.read(0, id).is_none()).eq(5..=8));
    assert_eq!(rig.await_lost(4), of_first_queue(5..=8));
    assert_eq!(restart(rig, &spool), [1, 2, 3, 4, 9, 10, 11, 12]);
    assert_eq!((log::count(&spool, ""), log::count(&spool, "; 40 messages are lost")), (1, 1));
}

#[test]
fn the_room_of_lost_batches_is_free_at_once() {
    let (home, spool) = home();
    let (mut rig, _) = Rig::open(&spool, MIN_SIZE, 2);
    let mut write = |queue, id| rig.write(queue, rig::batch(id, 10, 10_000));
    assert!((1..=10).all(|id| write(0, id)) && !write(1, 1));
    fs::rename(spool.join("p0@b"), home.path().join("away")).unwrap();
    assert!((1..=10).all(|id| write(1, id)) && !write(1, 11));
    assert_eq!(rig.await_lost(10), of_first_queue(1..=10));
}

#[test]
fn a_folder_of_another_gateway_is_left_alone_and_so_is_its_backlog() {
    let (home, spool) = home();
    let other = home.path().join("other");
    let (mut second, _) = Rig::open(&other, MIN_SIZE, 1);
    assert!((1..=50).all(|id| second.write(0, rig::batch(id, 1, 1))));
    second.close();
    let holder = fs::File::open(&other).unwrap();
    holder.lock().unwrap();
    let before = rig::image(&other);

    let (mut rig, _) = Rig::open(&spool, MIN_SIZE, 1);
    assert!(rig.write(0, batch(1)));
    swap(&spool, &other);
    assert!(!rig.write(0, batch(2)));
    assert_eq!(rig.await_lost(1), [(0, 1)]);
    rig.advance(0, 2, 0);
    assert_eq!(log::count(&spool, "another gateway holds"), 1);

    holder.unlock().unwrap();
    assert!(!rig.write(0, batch(2)));
    rig.close();
    assert!(rig::image(&spool) == before);
}

#[test]
fn the_cursor_that_another_gateway_left_hides_no_new_batch() {
    let (home, spool) = home();
    let other = home.path().join("other");
    let (mut second, _) = Rig::open(&other, MIN_SIZE, 1);
    assert!(second.write(0, batch(1)));
    (2..100).for_each(|id| second.advance(0, id, 0));
    second.close();

    let (mut rig, _) = Rig::open(&spool, MIN_SIZE, 1);
    swap(&spool, &other);
    assert!(rig.write(0, batch(1)));
    assert_eq!(restart(rig, &spool), [1]);
}
