//! `floodway doctor`.

use crate::output::{print, table};
use floodway::{Config, Error, Finding, Result, Verdict};
use std::path::Path;

pub fn run(path: &Path) -> Result<()> {
    let config = Config::load(path)?;
    let mut findings = floodway::doctor(&config)?;
    if let Some(address) = config.metrics {
        let (verdict, text) = match crate::metrics::MetricsPort::open(address, &config) {
            Ok(_) => (Verdict::Good, format!("{address} is free")),
            Err(error) => (Verdict::Fatal, error.to_string()),
        };
        findings.push(Finding { topic: "metrics".into(), verdict, text });
    }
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
