//! kill -9 at random points of sweeping and returning.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use floodway_engine::batch::{Batch, SpoolReport, SpoolRequest};

use crate::rig::{self, PATIENCE, Rig};

const CHILD: &str = "FLOODWAY_TEST_SPOOL";
const MAX_SIZE: u64 = 32 << 20;

fn batch(id: u64) -> Batch {
    rig::batch(id, 1 + id % 23, [10, 300, 9000][id as usize % 3])
}

/// Sweeps and returns as an engine does, telling each step on standard error, until it is killed.
fn engine(directory: &Path) {
    let (mut rig, found) = Rig::open(directory, MAX_SIZE, 1);
    let mut swept: BTreeSet<_> = rig::ids(&found, 0).into_iter().collect();
    let mut next_id = found.backlogs[0].next_id;
    let mut writing = 0;
    let mut returning = false;
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        while writing < 4 && swept.len() < 40 {
            rig.handle.submit(0, SpoolRequest::Write(batch(next_id))).unwrap();
            next_id += 1;
            writing += 1;
        }
        if swept.len() > next_id as usize % 20 && !std::mem::replace(&mut returning, true) {
            let mut buffer = Batch::default();
            buffer.reset(swept.pop_first().unwrap());
            rig.handle.submit(0, SpoolRequest::Read(buffer)).unwrap();
        }
        match rig.answer().1 {
            SpoolReport::Synced(batch) => {
                tell("synced", batch.summary.id);
                swept.insert(batch.summary.id);
                writing -= 1;
            }
            SpoolReport::Read(read) => {
                assert!(read == batch(read.summary.id));
                tell("delivered", read.summary.id);
                rig.handle.submit(0, SpoolRequest::Advance { id: read.summary.id + 1, taken: 0 }).unwrap();
            }
            SpoolReport::Advanced { .. } => returning = false,
            _ => panic!("a batch was refused or unreadable"),
        }
    }
}

/// One write, so that a kill never leaves half a line.
fn tell(what: &str, id: u64) {
    let line = format!("{what} {id}\n");
    eprint!("{line}");
}

#[test]
fn kills_lose_nothing_synced_and_repeat_at_most_one_batch() {
    if let Some(directory) = std::env::var_os(CHILD) {
        return engine(Path::new(&directory));
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let directory = tempfile::tempdir().unwrap();
    let mut owed = BTreeSet::new();
    let mut last_delivered = 0;
    for kill in 0..200 {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--nocapture", "--exact", "crash::kills_lose_nothing_synced_and_repeat_at_most_one_batch"]);
        let mut child =
            command.env(CHILD, directory.path()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        // With no line awaited, the kill falls in the start.
        let early: Vec<_> = lines.by_ref().take(rng.usize(..40).saturating_sub(5)).collect();
        std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
        child.kill().unwrap();
        child.wait().unwrap();

        let mut may_repeat = true;
        for line in early.into_iter().chain(lines) {
            match line.split_once(' ').and_then(|(what, id)| Some((what, id.parse::<u64>().ok()?))) {
                Some(("synced", id)) => assert!(id > last_delivered && owed.insert(id), "id {id} was used twice"),
                Some(("delivered", id)) => {
                    assert!(id > last_delivered || (may_repeat && id == last_delivered), "kill {kill}: {id} again");
                    last_delivered = id;
                    may_repeat = false;
                    owed.remove(&id);
                }
                _ => panic!("the child said: {line}"),
            }
        }
        // Looking from outside leaves the recovery to the next child.
        let mut kept = BTreeSet::new();
        for listing in floodway_spool::list(directory.path()).unwrap() {
            assert_eq!(listing.lost, 0, "kill {kill}");
            kept.extend(listing.records().map(|message| message.unwrap().arrived / 1000));
        }
        assert!(owed.is_subset(&kept), "kill {kill}: lost {:?}", owed.difference(&kept));
        assert!(owed.first().is_none_or(|&id| id > last_delivered), "kill {kill}: out of order");
    }
    assert!(last_delivered > 200);
}
