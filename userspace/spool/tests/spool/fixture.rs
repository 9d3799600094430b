//! `tests/format-1` was written by the first release, and every later one must open it. Never write it anew.

use std::path::Path;

use floodway_spool::MIN_SIZE;

use crate::rig::{self, Rig, queue};

#[test]
fn a_spool_of_format_1_opens() {
    let directory = rig::restore(&rig::image(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1")));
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
