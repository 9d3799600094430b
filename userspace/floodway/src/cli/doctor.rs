//! `floodway doctor`.

use crate::output::{print, table};
use floodway::{Config, Error, Finding, Result, Verdict};
use std::path::Path;

pub fn run(path: &Path) -> Result<()> {
    let findings = floodway::doctor(&Config::load(path)?)?;
    let fatal = findings.iter().filter(|finding| finding.verdict == Verdict::Fatal).count();
    let row = |Finding { topic, verdict, text }| {
        let mark = match verdict {
            Verdict::Good => "ok",
            Verdict::Warning => "warning",
            Verdict::Fatal => "PROBLEM",
        };
        [topic, mark.into(), text]
    };
    print(&table(["check", "result", ""], findings.into_iter().map(row)))?;
    if fatal == 0 {
        Ok(())
    } else {
        Err(Error::Failure(format!("{fatal} of the checks found what keeps the gateway from starting")))
    }
}
