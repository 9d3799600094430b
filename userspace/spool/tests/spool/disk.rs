//! A small ext4 filesystem that fills, stalls and loses power. These tests need root.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

use floodway_engine::batch::{Batch, SpoolReport, SpoolRequest};
use floodway_spool::Error;

use crate::mount::Disk;
use crate::rig::{self, PATIENCE, Rig};

/// Far more than the disk has.
const MAX_SIZE: u64 = 64 << 20;

fn batch(id: u64) -> Batch {
    rig::batch(id, 20, 10_000)
}

#[test]
fn a_full_disk_refuses_keeps_delivering_and_recovers() {
    let disk = Disk::new();
    let (mut rig, _) = Rig::open(&disk.spool, MAX_SIZE, 2);
    let refused = (1..100).find(|&id| !rig.write(0, batch(id))).unwrap();
    assert!(refused > 20 && (0..20).all(|_| !rig.write(0, batch(refused))));
    // Another program takes the last blocks.
    let mut filler = File::create(disk.root.join("filler")).unwrap();
    while filler.write_all(&[1; 4096]).and_then(|()| filler.sync_all()).is_ok() {}
    assert!(!rig.write(1, rig::batch(1, 1, 1)));
    assert_eq!((disk.logged("No space left"), disk.logged("written again")), (1, 0));
    rig.advance(0, 2, 7);
    let listing = floodway_spool::list(&disk.spool).unwrap().remove(0).verify();
    assert_eq!((listing.messages, listing.damage), ((refused - 2) * 20 - 7, vec![]));

    assert!((2..refused).all(|id| rig.read(0, id) == Some(batch(id))));
    rig.advance(0, refused - 1, 0);
    rig::eventually("a write succeeds", || rig.write(0, batch(refused)));
    rig::eventually("the recovery is logged", || disk.logged("written again") == 1);
    assert_eq!(disk.logged("cannot write"), 1);

    while filler.write_all(&[1; 4096]).is_ok() {}
    rig.close();
    let (_rig, found) = Rig::open(&disk.spool, MAX_SIZE, 2);
    assert_eq!((rig::ids(&found, 0), found.damage), (vec![refused - 1, refused], vec![]));
}

#[test]
fn a_stalled_disk_holds_up_neither_submitting_nor_reading_nor_closing() {
    let disk = Disk::new();
    let (mut rig, _) = Rig::open(&disk.spool, MAX_SIZE, 1);
    assert!(rig.write(0, batch(1)));
    let frozen = disk.freeze();
    rig.handle.submit(0, SpoolRequest::Write(batch(2))).unwrap();
    rig::eventually("the stall is logged", || disk.logged("has stalled") == 1);
    assert!(rig.read(0, 1) == Some(batch(1)));
    drop(frozen);
    assert!(rig.answer().1 == SpoolReport::Synced(batch(2)));
    rig::eventually("the recovery is logged", || disk.logged("answering again") == 1);
    assert_eq!(disk.logged("has stalled"), 1);

    let frozen = disk.freeze();
    let queued =
        (3..5000).take_while(|&id| rig.handle.submit(0, SpoolRequest::Write(rig::batch(id, 1, 1))).is_ok()).count();
    assert!((1024..2000).contains(&queued));
    assert!(matches!(rig.spool.close(Instant::now() + Duration::from_millis(100)), Err(Error::Stalled(_))));
    assert!(matches!(Rig::try_open(&disk.spool, MAX_SIZE, &[]), Err(Error::Held(_))));
    drop(frozen);
    assert_eq!(rig.reports.iter().filter(|(_, report)| matches!(report, SpoolReport::Synced(_))).count(), queued);
}

#[test]
fn synced_batches_outlast_a_power_cut_and_a_dead_disk_still_gets_answers() {
    let disk = Disk::new();
    let mut rng = fastrand::Rng::with_seed(2);
    let batch = |id| rig::batch(id, 20, 2000);
    let mut owed = 0..0;
    for _cut in 0..8 {
        let (mut rig, found) = Rig::open(&disk.spool, MAX_SIZE / 8, 1);
        assert!(owed.all(|id| rig.read(0, id) == Some(batch(id))));
        assert_eq!(found.backlogs[0].lost, 0);
        let first = found.backlogs[0].next_id;
        rig.advance(0, first, 0);
        (first..first + 16).for_each(|id| rig.handle.submit(0, SpoolRequest::Write(batch(id))).unwrap());
        owed = first..first + rng.u64(1..=16);
        assert!(owed.clone().all(|id| rig.answer().1 == SpoolReport::Synced(batch(id))));
        disk.cut_power();
        // These prove nothing: ext4 may pass a sync that the cut interrupts, which after a real one nobody would hear.
        (owed.end..first + 16).for_each(|_| drop(rig.answer()));
        assert!(!rig.write(0, batch(first + 16)));
        rig.advance(0, first, 1);
        assert!(matches!(rig.spool.close(Instant::now() + PATIENCE), Err(Error::Io { .. })));
        disk.remount();
    }
    assert_eq!(disk.logged("cannot write"), 8);
}
