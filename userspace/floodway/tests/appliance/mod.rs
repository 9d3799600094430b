//! What the tests of the installed product share: the syslog preset, written out and filled in as a new user would, and a load for it.

use anyhow::Result;
use floodway_testbed::{Load, TO_BACKEND, TO_TERMINALS, TrafficClass, output_of};
use std::path::Path;
use std::process::Command;

pub const FLOODWAY: &str = env!("CARGO_BIN_EXE_floodway");

/// With the spool in `directory`, and a small pool, so that an overload is soon reached.
pub fn syslog(binary: impl AsRef<Path>, directory: &Path, rate: &str) -> Result<String> {
    let preset = output_of(Command::new(binary.as_ref()).args(["init", "--expand", "syslog"]))?;
    let spool = directory.join("spool").display().to_string();
    let blanks = [("eth1", TO_TERMINALS), ("eth2", TO_BACKEND), ("50000/s", rate), ("/var/lib/floodway", &spool)];
    Ok(blanks.iter().fold(preset, |text, (blank, value)| text.replace(blank, value)) + "[pool]\nframes = 8192\n")
}

/// One line in a hundred is critical, and the rest are debug.
pub fn lines(rate: u64, count: u64) -> Load {
    let mix = [TrafficClass::new(0, "<10>app:"), TrafficClass { weight: 99, ..TrafficClass::new(1, "<15>app:") }];
    Load { rate: Some(rate), count, cpu: Some(0), ..Load::new(mix) }
}
