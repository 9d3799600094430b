//! Each `tests/format-N` was written by the first release of that format, and every later one must open it. Never write
//! one anew.

use std::path::Path;

use floodway_spool::MIN_SIZE;

use crate::rig::{self, Rig, queue};

fn copy_of(fixture: &str) -> tempfile::TempDir {
    rig::restore(&rig::image(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(fixture)))
}

#[test]
fn a_spool_of_format_1_opens() {
    let directory = copy_of("format-1");
    let queues = [queue("collector", "bulk", 1), queue("collector", "alarm/é", 0)];
    let (mut rig, found) = Rig::try_open(directory.path(), MIN_SIZE, &queues).unwrap();
    assert_eq!(found.damage, []);
    // The first has a sealed segment, then an unsealed one with its ids out of order, and a partly delivered batch.
    for (queue, ids, taken, next_id) in [(0, &[2, 3, 4, 6][..], 1, 7), (1, &[1], 0, 2)] {
        let backlog = &found.backlogs[queue];
        assert_eq!((&rig::ids(&found, queue)[..], backlog.batches[0].taken, backlog.next_id), (ids, taken, next_id));
        assert!(ids.iter().all(|&id| rig.read(queue, id) == Some(rig::batch(id, 3, 20))));
    }
}

#[test]
fn a_spool_of_format_2_opens() {
    let directory = copy_of("format-2");
    let (mut rig, found) = Rig::try_open(directory.path(), MIN_SIZE, &[queue("collector", "bulk", 0)]).unwrap();
    assert_eq!(found.damage, []);
    let backlog = &found.backlogs[0];
    assert_eq!((&rig::ids(&found, 0)[..], backlog.batches[0].taken, backlog.next_id), (&[2, 3][..], 1, 4));
    assert!(rig.read(0, 2) == Some(rig::batch(2, 3, 20)));
    assert!(rig.read(0, 3) == Some(rig::batch(3, 1, 9000)));
}
