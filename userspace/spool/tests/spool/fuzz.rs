//! Seeded mutations of a sound spool. `FLOODWAY_FUZZ_ROUNDS` makes the run longer.

use floodway_engine::batch::Batch;
use floodway_spool::MIN_SIZE;

use crate::rig::{self, HEADER, Image, PREAMBLE, Rig};

const BATCHES: u64 = 18;

fn batch(id: u64) -> Batch {
    rig::batch(id, 1 + id % 4, id as usize * 9)
}

/// Three runs, and so three segments.
fn sound() -> Image {
    let directory = tempfile::tempdir().unwrap();
    for first in (1..=BATCHES).step_by(6) {
        let (mut rig, _) = Rig::open(directory.path(), MIN_SIZE, 1);
        assert!((first..first + 6).all(|id| rig.write(0, batch(id))));
    }
    rig::image(directory.path())
}

fn rounds() -> std::ops::Range<u64> {
    0..std::env::var("FLOODWAY_FUZZ_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap())
}

fn mutate(rng: &mut fastrand::Rng, bytes: &mut Vec<u8>, donor: &[u8]) {
    let at = rng.usize(..=bytes.len());
    let from = rng.usize(..donor.len());
    let end = bytes.len().min(at + rng.usize(1..300));
    let piece = &donor[from..donor.len().min(from + rng.usize(..900))];
    match rng.u8(..7) {
        0 => bytes.truncate(at),
        1 => bytes[at..end].fill(rng.choice([0, 0xff]).unwrap()),
        2 => rng.fill(&mut bytes[at..end]),
        3 => drop(bytes.splice(at..end, piece.iter().copied())),
        4 => bytes.extend(piece),
        _ => bytes.iter_mut().skip(at).take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
    }
}

#[test]
fn untouched_batches_survive_and_the_rest_are_counted() {
    let sound = sound();
    let total: u64 = (1..=BATCHES).map(|id| u64::from(batch(id).summary.messages)).sum();
    for seed in rounds() {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut image = sound.clone();
        for _ in 0..rng.u8(1..6) {
            let bytes = rng.choice(image.values_mut()).unwrap();
            let donor = rng.choice(sound.values()).unwrap();
            mutate(&mut rng, bytes, donor);
        }
        let mut untouched = Vec::new();
        for (first, (before, after)) in (1..=BATCHES).step_by(6).zip(sound.values().zip(image.values())) {
            let mut at = PREAMBLE as usize;
            for id in first..first + 6 {
                let span = at..at + HEADER as usize + batch(id).body.len();
                at = span.end;
                untouched.extend((before.get(span.clone()) == after.get(span)).then_some(id));
            }
        }
        let expected: Vec<_> = untouched.iter().flat_map(|&id| rig::messages(&batch(id)).collect::<Vec<_>>()).collect();

        let directory = rig::restore(&image);
        let listing = floodway_spool::list(directory.path()).unwrap().remove(0).verify();
        assert!(listing.records().flatten().eq(expected), "seed {seed}");
        if image.last_key_value() == sound.last_key_value() {
            assert_eq!(listing.messages + listing.lost, total, "seed {seed}, with the cursor sound");
        }
        let (mut rig, found) = Rig::open(directory.path(), MIN_SIZE, 1);
        let read = rig::ids(&found, 0).into_iter().filter_map(|id| rig.read(0, id));
        assert!(read.eq(untouched.into_iter().map(batch)), "seed {seed}");
    }
}

/// Checksums keep random damage from the code behind them, so here they are made to match.
#[test]
fn wild_fields_under_good_checksums_cause_no_panic() {
    let sound = sound();
    for seed in rounds() {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut image = sound.clone();
        for (path, bytes) in &mut image {
            let len = if path.ends_with("cursor") { 44 } else { HEADER as usize - 4 };
            let checked = |&at: &usize| crc32c::crc32c(&bytes[at..at + len]).to_le_bytes() == bytes[at + len..][..4];
            let starts: Vec<_> = (0..=bytes.len() - len - 4).filter(checked).collect();
            for _ in 0..rng.u8(..4) {
                let (record, crc) = bytes[*rng.choice(&starts).unwrap()..].split_at_mut(len);
                let wild = [0, 1, rng.u64(..2000), u64::MAX, u64::MAX - 1, 1 << 63, rng.u64(..)];
                record[rng.usize(..len / 4 - 1) * 4..][..8].copy_from_slice(&rng.choice(wild).unwrap().to_le_bytes());
                crc[..4].copy_from_slice(&crc32c::crc32c(record).to_le_bytes());
            }
        }
        let directory = rig::restore(&image);
        let listing = floodway_spool::list(directory.path()).unwrap().remove(0);
        let (mut rig, found) = Rig::open(directory.path(), MIN_SIZE, 1);
        let ids = rig::ids(&found, 0);
        assert!(ids.is_sorted_by(|a, b| a < b) && ids.len() as u64 == listing.batches, "seed {seed}");
        let read = ids.into_iter().filter_map(|id| rig.read(0, id)).count();
        assert_eq!(read as u64, listing.verify().batches, "seed {seed}");
        rig.advance(0, u64::MAX, 1);
        rig.close();
    }
}
