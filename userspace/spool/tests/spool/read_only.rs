//! A spool that cannot be written at its start. These tests need root.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;
use std::time::Instant;

use floodway_engine::batch::Batch;
use floodway_spool::{Error, MIN_SIZE, RecoveredSpool};
use nix::unistd::{Uid, setfsuid};

use crate::log;
use crate::mount::Disk;
use crate::rig::{self, PATIENCE, Rig};

const NOBODY: u32 = 65534;

fn batch(id: u64) -> Batch {
    rig::batch(id, 10, 100)
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

/// Permissions do not bind root. The spool's threads inherit the user of the one that opens it.
fn open_as_nobody(spool: &Path) -> Result<(Rig, RecoveredSpool), Error> {
    let open = || {
        setfsuid(Uid::from_raw(NOBODY));
        Rig::try_open(spool, MIN_SIZE, &rig::queues(1))
    };
    std::thread::scope(|scope| scope.spawn(open).join().unwrap())
}

fn home_of_nobody() -> tempfile::TempDir {
    log::subscribe();
    let home = tempfile::tempdir().unwrap();
    chown(home.path(), Some(NOBODY), None).unwrap();
    home
}

/// Checks that batch `id` is refused until `allow`, and synced after it. Gives the ids that the next start finds.
fn recovers(mut rig: Rig, spool: &Path, id: u64, allow: impl FnOnce()) -> Vec<u64> {
    assert_eq!(log::count(spool, "sweeping waits"), 1);
    assert!(!rig.write(0, batch(id)));
    allow();
    rig::eventually("the folder is there", || spool.exists());
    assert!(rig.write(0, batch(id)));
    assert!(matches!(Rig::try_open(spool, MIN_SIZE, &[]), Err(Error::Held(_))));
    assert_eq!((rig::mode(spool), log::count(spool, "sweeping waits")), (0o700, 1));
    rig.close();
    let (_rig, found) = Rig::open(spool, MIN_SIZE, 1);
    assert_eq!(found.damage, []);
    rig::ids(&found, 0)
}

#[test]
fn a_read_only_disk_with_or_without_the_folder() {
    for there in [false, true] {
        let disk = Disk::new();
        if there {
            fs::create_dir_all(&disk.spool).unwrap();
        }
        disk.set_access("ro");
        let (rig, _) = Rig::open(&disk.spool, MIN_SIZE, 1);
        assert_eq!(recovers(rig, &disk.spool, 1, || disk.set_access("rw")), [1]);
    }
}

#[test]
fn a_read_only_disk_serves_its_backlog() {
    let disk = Disk::new();
    let (mut rig, _) = Rig::open(&disk.spool, MIN_SIZE, 1);
    assert!((1..=3).all(|id| rig.write(0, batch(id))));
    rig.close();
    disk.set_access("ro");
    let (mut rig, found) = Rig::open(&disk.spool, MIN_SIZE, 1);
    assert_eq!(rig::ids(&found, 0), [1, 2, 3]);
    assert!(matches!(Rig::try_open(&disk.spool, MIN_SIZE, &[]), Err(Error::Held(_))));
    assert!((1..=3).all(|id| rig.read(0, id) == Some(batch(id))));
    rig.advance(0, 3, 0);
    assert_eq!(recovers(rig, &disk.spool, 4, || disk.set_access("rw")), [3, 4]);
}

#[test]
fn closing_on_a_read_only_disk_fails_only_if_deliveries_will_repeat() {
    let disk = Disk::new();
    let (mut rig, _) = Rig::open(&disk.spool, MIN_SIZE, 1);
    assert!(rig.write(0, batch(1)));
    rig.close();
    disk.set_access("ro");
    Rig::open(&disk.root.join("absent"), MIN_SIZE, 1).0.close();
    Rig::open(&disk.spool, MIN_SIZE, 1).0.close();
    let (mut rig, _) = Rig::open(&disk.spool, MIN_SIZE, 1);
    rig.advance(0, 2, 0);
    assert!(matches!(rig.spool.close(Instant::now() + PATIENCE), Err(Error::Io { .. })));
}

#[test]
fn no_permission_to_make_the_folder() {
    let home = home_of_nobody();
    let spool = home.path().join("spool");
    set_mode(home.path(), 0o500);
    let (rig, _) = open_as_nobody(&spool).unwrap();
    assert_eq!(recovers(rig, &spool, 1, || set_mode(home.path(), 0o700)), [1]);
}

#[test]
fn no_permission_to_write_beside_a_backlog() {
    let home = home_of_nobody();
    let spool = home.path().join("spool");
    let (mut rig, _) = open_as_nobody(&spool).unwrap();
    assert!(rig.write(0, batch(1)));
    rig.close();
    let folders = [spool.clone(), spool.join("p0@b")];
    folders.iter().for_each(|folder| set_mode(folder, 0o555));
    let (mut rig, _) = open_as_nobody(&spool).unwrap();
    assert!(rig.read(0, 1) == Some(batch(1)));
    assert_eq!(recovers(rig, &spool, 2, || folders.iter().for_each(|folder| set_mode(folder, 0o755))), [1, 2]);
}

#[test]
fn an_unreadable_folder_and_a_file_are_errors() {
    let home = home_of_nobody();
    let closed = home.path().join("closed");
    let file = home.path().join("file");
    fs::create_dir_all(closed.join("inner")).unwrap();
    set_mode(&closed, 0o700);
    fs::write(&file, []).unwrap();
    for path in [closed.join("inner"), closed, file.join("inner"), file] {
        assert!(matches!(open_as_nobody(&path), Err(Error::Io { .. })), "{path:?}");
    }
}
