//! Inputs that are nearly right.

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use floodway_testbed::setting;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

/// However slow the machine, so many inputs are tried.
const LEAST: u64 = 1000;
const CORPUS: usize = 512;
const LONGEST: usize = 8192;

fn mutate(rng: &mut Rng, input: &mut Vec<u8>, corpus: &[Vec<u8>], words: &[&[u8]]) {
    let at = rng.usize(..=input.len());
    let some = at..input.len().min(at + rng.usize(..12));
    let word = words[rng.usize(..words.len())];
    // The run of digits or letters at that place, so that a whole value or key is replaced.
    let is_word = |byte: &&u8| byte.is_ascii_alphanumeric();
    let token =
        at - input[..at].iter().rev().take_while(is_word).count()..at + input[at..].iter().take_while(is_word).count();
    let (range, with) = match rng.u8(..9) {
        0 if at < input.len() => (at..at + 1, vec![input[at] ^ 1 << rng.u8(..8)]),
        1 => (some.clone(), some.map(|_| rng.u8(..)).collect()),
        2 => (some, Vec::new()),
        3 => (at..input.len(), Vec::new()),
        4 => (at..at, word.to_vec()),
        5 => (at..input.len().min(at + word.len()), word.to_vec()),
        6 => {
            let other = &corpus[rng.usize(..corpus.len())];
            let lines: Vec<_> = other.split_inclusive(|&byte| byte == b'\n').collect();
            let start = input[..at].iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
            (start..start, rng.choice(lines).unwrap_or_default().to_vec())
        }
        _ => (token, word.to_vec()),
    };
    input.splice(range, with);
    input.truncate(LONGEST);
}

/// Feeds `target` the seeds, then mutations of them and of whatever it has accepted. It says whether it accepts an input.
pub fn fuzz(seeds: Vec<Vec<u8>>, words: &[&[u8]], mut target: impl FnMut(&[u8]) -> Result<bool>) -> Result<()> {
    let mut rng = Rng::with_seed(setting("FLOODWAY_SEED", 1)?);
    let deadline = Instant::now() + Duration::from_secs(setting("FLOODWAY_FUZZ_SECONDS", 2)?);
    let mut accepts = |input: &[u8]| {
        let verdict = catch_unwind(AssertUnwindSafe(|| target(input))).unwrap_or_else(|_| Err(anyhow!("it panicked")));
        verdict.with_context(|| format!("on b\"{}\"", input.escape_ascii()))
    };
    for seed in &seeds {
        ensure!(accepts(seed)?, "a seed is refused: {}", seed.escape_ascii());
    }
    let kept = seeds.len();
    let mut corpus = seeds;
    let mut tried = 0;
    let mut accepted = 0;
    while tried < LEAST || Instant::now() < deadline {
        let among = if rng.bool() { kept } else { corpus.len() };
        let mut input = corpus[rng.usize(..among)].clone();
        (0..rng.u8(1..4)).for_each(|_| mutate(&mut rng, &mut input, &corpus, words));
        tried += 1;
        if accepts(&input)? {
            accepted += 1;
            corpus.push(input);
            if corpus.len() > CORPUS {
                corpus.swap_remove(rng.usize(kept..CORPUS));
            }
        }
    }
    println!("{tried} inputs, {accepted} accepted");
    ensure!(accepted > 0 && accepted < tried, "the mutations reach only one side of the target");
    Ok(())
}
