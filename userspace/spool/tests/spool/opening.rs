//! Who may open a spool, under which names, and what a changed config does to it.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::time::Instant;

use floodway_engine::batch::{BATCH_BYTES, MAX_RECORD, SpoolReport, SpoolRequest};
use floodway_spool::{Error, MIN_SIZE};

use crate::rig::{self, PATIENCE, Rig, mode, queue};

#[test]
fn one_gateway_at_a_time() {
    let directory = tempfile::tempdir().unwrap();
    let (rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
    assert!(matches!(Rig::try_open(directory.path(), MIN_SIZE, &[]), Err(Error::Held(_))));
    rig.close();
    Rig::open(directory.path(), MIN_SIZE, 1);
}

#[test]
fn any_names_stay_inside_and_private() {
    let parent = tempfile::tempdir().unwrap();
    let directory = parent.path().join("spool");
    let long = "é".repeat(300);
    let names = [("..", ".."), ("../x", "/y"), ("", ""), ("a@b", "c"), ("a", "b@c"), ("%40", "\0\n"), (&long, &long)];
    let mut queues: Vec<_> = names.iter().map(|(backend, priority)| queue(backend, priority, 0)).collect();
    queues.push(queue(&long, &format!("{long}!"), 0));
    let (mut rig, _) = Rig::try_open(&directory, MIN_SIZE, &queues).unwrap();
    assert!((0..queues.len()).all(|queue| rig.write(queue, rig::batch(queue as u64 + 1, 1, 1))));
    rig.close();

    assert_eq!((fs::read_dir(parent.path()).unwrap().count(), mode(&directory)), (1, 0o700));
    assert!(rig::files(&directory).iter().all(|file| (mode(file), mode(file.parent().unwrap())) == (0o600, 0o700)));
    let listings = floodway_spool::list(&directory).unwrap();
    assert!(names[..6].iter().all(|name| listings.iter().any(|it| (&*it.backend, &*it.priority) == *name)));
    queues.reverse();
    let (_rig, found) = Rig::try_open(&directory, MIN_SIZE, &queues).unwrap();
    assert!((0..queues.len()).flat_map(|queue| rig::ids(&found, queue)).eq((1..=8).rev()));
}

#[test]
fn a_folder_with_other_uses_keeps_its_mode() {
    for (shared, expected) in [(false, 0o700), (true, 0o755)] {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(directory.path().join(if shared { "other" } else { "lost+found" })).unwrap();
        Rig::open(directory.path(), MIN_SIZE, 1);
        assert_eq!(mode(directory.path()), expected);
    }
}

#[test]
fn an_unconfigured_queue_is_kept_counted_and_reported() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::try_open(directory.path(), MIN_SIZE, &[queue("old", "bulk", 9)]).unwrap();
    assert!((1..=9).all(|id| rig.write(0, rig::batch(id, 10, 10_000))));
    rig.close();
    let before = rig::image(directory.path());

    let (mut rig, found) = Rig::open(directory.path(), MIN_SIZE, 1);
    let [old] = &found.unconfigured[..] else { panic!("one queue is unconfigured") };
    assert_eq!((&*old.backend, &*old.priority, old.batches, old.messages), ("old", "bulk", 9, 90));
    assert_eq!((old.oldest, old.newest), (Some(1000), Some(9009)));
    assert!(rig.write(0, rig::batch(1, 10, 10_000)) && !rig.write(0, rig::batch(2, 10, 10_000)));
    rig.close();
    let after = rig::image(directory.path());
    assert!(before.iter().all(|(path, bytes)| after[path] == *bytes));
}

#[test]
fn a_later_format_or_bad_settings_are_refused_without_a_change() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 2);
    assert!(rig.write(0, rig::batch(1, 1, 1)) && rig.write(1, rig::batch(1, 1, 1)));
    rig.close();
    let preamble = b"floodway\x03\0\0\0";
    let preamble = [&preamble[..], &crc32c::crc32c(preamble).to_le_bytes()].concat();
    rig::edit(&rig::segments(directory.path())[1]).write_all_at(&preamble, 0).unwrap();
    let before = rig::image(directory.path());

    let refusal = |max_size, queues: &[_]| Rig::try_open(directory.path(), max_size, queues).err().unwrap();
    assert!(matches!(refusal(MIN_SIZE, &rig::queues(2)), Error::Version { version: 3, .. }));
    assert!(matches!(refusal(MIN_SIZE - 1, &[]), Error::TooSmall(_)));
    assert!(matches!(refusal(MIN_SIZE, &[queue("a", "b", 0), queue("a", "b", 1)]), Error::Duplicate(_)));
    assert!(matches!(floodway_spool::list(directory.path()), Err(Error::Version { .. })));
    assert!(rig::image(directory.path()) == before);
}

#[test]
fn the_largest_batches_and_records_come_back() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
    for (id, messages, len) in [(1, 3, MAX_RECORD), (2, 4, BATCH_BYTES / 4 - 12)] {
        assert!(rig.write(0, rig::batch(id, messages, len)));
        assert!(rig.read(0, id) == Some(rig::batch(id, messages, len)));
    }
}

#[test]
fn closing_answers_all_that_was_submitted() {
    let directory = tempfile::tempdir().unwrap();
    let (Rig { spool, handle, reports, .. }, _) = Rig::open(directory.path(), 64 * MIN_SIZE, 1);
    (1..=250).for_each(|id| handle.submit(0, SpoolRequest::Write(rig::batch(id, 5, 100))).unwrap());
    handle.submit(0, SpoolRequest::Advance { id: 2, taken: 3 }).unwrap();
    spool.close(Instant::now() + PATIENCE).unwrap();
    assert_eq!(reports.try_iter().filter(|(_, report)| matches!(report, SpoolReport::Synced(_))).count(), 250);
    assert!(handle.submit(0, SpoolRequest::Advance { id: 9, taken: 0 }).is_err());
    let batches = Rig::open(directory.path(), 64 * MIN_SIZE, 1).1.backlogs.remove(0).batches;
    assert_eq!((batches.len(), batches[0].id, batches[0].taken), (249, 2, 3));
}
