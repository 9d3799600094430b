//! Waiting for as long as something moves, and giving up on Ctrl-C.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// What has not moved for this long is taken to be lost. An emulated NIC on a busy host needs most of it.
pub const PATIENCE: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Makes every wait fail from now on, so that the run unwinds and puts the interfaces back.
pub fn interrupt() {
    INTERRUPTED.store(true, Ordering::Relaxed);
}

pub fn ensure_not_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Reads a value until it `is_done`, or has not changed for `patience`. Returns the last reading.
pub fn watch<T: PartialEq>(
    patience: Duration,
    mut read: impl FnMut() -> Result<T>,
    is_done: impl Fn(&T) -> bool,
) -> Result<T> {
    let mut last = read()?;
    let mut changed = Instant::now();
    loop {
        ensure_not_interrupted()?;
        if is_done(&last) {
            return Ok(last);
        }
        // Judged before the reading, so that a stall of this process does not count as silence.
        let is_last_chance = changed.elapsed() >= patience;
        std::thread::sleep(POLL_INTERVAL);
        let reading = read()?;
        if reading != last {
            last = reading;
            changed = Instant::now();
        } else if is_last_chance {
            return Ok(last);
        }
    }
}
