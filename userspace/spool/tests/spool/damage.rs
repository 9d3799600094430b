//! Each kind of damage costs only the batches that it touches.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use floodway_engine::batch::{Batch, Record};
use floodway_spool::{Damage, MIN_SIZE};

use crate::rig::{self, HEADER, PREAMBLE, Rig};

const MESSAGES: u64 = 10;
/// A batch on disk. Four of them fill a segment of the smallest spool.
const BATCH: u64 = HEADER + MESSAGES * (12 + 2000);

fn batch(id: u64) -> Batch {
    rig::batch(id, MESSAGES, 2000)
}

/// Batches 1 to 12 in three segments.
struct Sample {
    directory: tempfile::TempDir,
    segments: Vec<PathBuf>,
}

impl Sample {
    fn new(cursor: (u64, u32)) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
        assert!((1..=12).all(|id| rig.write(0, batch(id))));
        let segments = rig::segments(directory.path());
        assert_eq!(segments.len(), 3);
        rig.advance(0, cursor.0, cursor.1);
        rig.close();
        Self { directory, segments }
    }

    fn cut(&self, segment: usize, len: u64) {
        rig::edit(&self.segments[segment]).set_len(len).unwrap();
    }

    /// Checks that from `first` on exactly the batches `gone` are lost, from outside and at a start, and that the
    /// messages are counted once. Returns what the view from outside named.
    fn costs(&self, first: u64, gone: &[u64], lost: u64) -> Vec<Damage> {
        let kept: Vec<_> = (first..=12).filter(|id| !gone.contains(id)).collect();
        let listing = floodway_spool::list(self.directory.path()).unwrap().remove(0).verify();
        assert_eq!((listing.batches, listing.lost), (kept.len() as u64, lost));
        assert_eq!(listing.records().flatten().count() as u64, listing.messages);
        let named: Vec<_> = listing.damage.iter().flat_map(|damage| damage.batches.clone()).flatten().collect();
        assert!(gone.iter().all(|id| named.contains(id)) && named.iter().all(|id| gone.contains(id)), "{named:?}");

        let (mut rig, found) = Rig::open(self.directory.path(), MIN_SIZE, 1);
        let (read, unreadable): (Vec<_>, Vec<_>) = rig::ids(&found, 0)
            .into_iter()
            .partition(|&id| rig.read(0, id).inspect(|it| assert!(*it == batch(id))).is_some());
        assert_eq!((read, found.backlogs[0].lost + MESSAGES * unreadable.len() as u64), (kept, lost));
        assert_eq!(found.backlogs[0].next_id, 13);
        assert!(rig.write(0, batch(13)));
        rig.close();
        assert_eq!(Rig::open(self.directory.path(), MIN_SIZE, 1).1.backlogs[0].lost, 0);
        listing.damage
    }
}

#[test]
fn a_torn_tail() {
    for (len, gone) in
        [(PREAMBLE + 4 * BATCH - 1, &[12][..]), (PREAMBLE + 2 * BATCH + 9, &[11, 12]), (3, &[9, 10, 11, 12])]
    {
        let sample = Sample::new((1, 0));
        sample.cut(2, len);
        assert_eq!(sample.costs(1, gone, gone.len() as u64 * MESSAGES)[0].path, sample.segments[2]);
    }
}

#[test]
fn a_flipped_byte_in_a_batch() {
    for sealed in [true, false] {
        for at in [0, 9, 25, 53, HEADER - 1, HEADER, BATCH - 1] {
            let sample = Sample::new((1, 0));
            if !sealed {
                sample.cut(1, PREAMBLE + 4 * BATCH);
            }
            rig::flip(&sample.segments[1], PREAMBLE + BATCH + at);
            assert_eq!(sample.costs(1, &[6], MESSAGES)[0].path, sample.segments[1]);
        }
    }
}

#[test]
fn a_flipped_byte_in_a_preamble_or_an_index_costs_nothing() {
    for at in [0, 8, 15, PREAMBLE + 4 * BATCH + 30, PREAMBLE + 4 * (BATCH + HEADER) - 1] {
        let sample = Sample::new((1, 0));
        rig::flip(&sample.segments[0], at);
        assert_eq!(sample.costs(1, &[], 0)[0].path, sample.segments[0]);
    }
}

#[test]
fn a_missing_segment_is_counted_without_what_had_been_delivered() {
    for (segment, gone, lost) in [(0, &[2, 3, 4][..], 27), (1, &[5, 6, 7, 8], 40), (2, &[9, 10, 11, 12], 40)] {
        let sample = Sample::new((2, 3));
        fs::remove_file(&sample.segments[segment]).unwrap();
        let said = sample.costs(2, gone, lost)[0].to_string();
        assert!(said.contains(&format!("p0@b, batches {} to {}: ", gone[0], gone[gone.len() - 1])), "{said}");
    }
}

#[test]
fn a_lost_cursor_repeats_and_loses_nothing() {
    let ways: [fn(&PathBuf); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| fs::write(path, []).unwrap(),
        |path| [12, 60].into_iter().for_each(|at| rig::flip(path, at)),
    ];
    for lose in ways {
        let sample = Sample::new((7, 2));
        let cursor = sample.segments[0].with_file_name("cursor");
        lose(&cursor);
        assert_eq!(sample.costs(5, &[], 0)[0].path, cursor);
    }
}

#[test]
fn a_segment_that_goes_while_running_is_unreadable() {
    let sample = Sample::new((1, 0));
    let (mut rig, _) = Rig::open(sample.directory.path(), MIN_SIZE, 1);
    fs::remove_file(&sample.segments[1]).unwrap();
    assert!((1..=12).filter(|&id| rig.read(0, id).is_none()).eq(5..=8));
    rig.advance(0, 13, 0);
    rig.close();
    assert_eq!(rig::segments(sample.directory.path()).len(), 0);
}

#[test]
fn headers_within_a_payload_are_not_taken_for_batches() {
    let directory = tempfile::tempdir().unwrap();
    let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
    let first = rig::batch(1, 1, 5);
    let second = PREAMBLE + HEADER + first.body.len() as u64;
    assert!(rig.write(0, first));
    let path = rig::segments(directory.path()).remove(0);
    let genuine = fs::read(&path).unwrap().split_off(PREAMBLE as usize);

    // Batch 99, right in all but the marker, and batch 98, right in all but the offset.
    let forge = |id: u64, change: &dyn Fn(&mut [u8])| {
        let mut bytes = genuine.clone();
        change(&mut bytes);
        bytes[24..32].copy_from_slice(&id.to_le_bytes());
        let crc = crc32c::crc32c(&bytes[..60]);
        bytes[60..64].copy_from_slice(&crc.to_le_bytes());
        bytes
    };
    let guessed = forge(99, &|bytes| {
        bytes[7] ^= 1;
        bytes[8..16].copy_from_slice(&(second + HEADER + 12).to_le_bytes());
    });
    let mut carrier = rig::batch(2, 0, 0);
    carrier.push(Record { arrived: 2, bytes: &[guessed, forge(98, &|_| ())].concat() });
    assert!(rig.write(0, carrier) && rig.write(0, rig::batch(3, 1, 5)));
    let unsealed = path.metadata().unwrap().len();
    rig.close();

    rig::edit(&path).set_len(unsealed).unwrap();
    rig::edit(&path).write_all_at(&[0; HEADER as usize], second).unwrap();
    let (_rig, found) = Rig::open(directory.path(), MIN_SIZE, 1);
    assert_eq!((rig::ids(&found, 0), found.backlogs[0].lost, found.backlogs[0].next_id), (vec![1, 3], 1, 4));
}
