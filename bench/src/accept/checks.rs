//! The checks, in the order in which they run.

mod account;
mod burst;
mod cable;
mod finding;
mod flood;
mod process;
mod queues;
mod sizes;
mod stall;
mod tcp;

use anyhow::Result;

use super::report::{CheckResult, Report, Verdict};
use super::rig::Rig;
use super::waiting::ensure_not_interrupted;
use finding::Finding;

type Check = fn(&mut Rig<'_>) -> Result<Finding>;

/// On a slow link `flood` restarts floodway with smaller rings, so all that can do without them comes before it.
const CHECKS: [(&str, Check); 9] = [
    ("cable", cable::check),
    ("start", process::start),
    ("sizes", sizes::check),
    ("queues", queues::check),
    ("tcp", tcp::check),
    ("flood", flood::check),
    ("stall", stall::check),
    ("account", account::check),
    ("stop", process::stop),
];

/// Fails only if it is interrupted. An error in a check is that check's failure.
pub fn run(mut rig: Rig<'_>, report: &mut Report) -> Result<()> {
    let mut goes_on = true;
    for (name, check) in CHECKS {
        if !goes_on {
            report.checks.push(CheckResult { name, result: Verdict::NotRun, figures: String::new() });
            continue;
        }
        eprintln!("checking: {name}");
        // Busy polling may start only once traffic has flowed, so the first reading is not the last.
        if ["sizes", "flood"].contains(&name) {
            report.mode = rig.mode().or(report.mode.take());
        }
        let finding = check(&mut rig).unwrap_or_else(|error| Finding::new(false, format!("{error:#}")));
        ensure_not_interrupted()?;
        let finding = if finding.passed { finding } else { process::death(&mut rig).unwrap_or(finding) };
        goes_on = !finding.ends_the_run;
        let result = if finding.passed { Verdict::Pass } else { Verdict::Fail };
        report.checks.push(CheckResult { name, result, figures: finding.figures });
    }
    if !report.passed() {
        report.log = rig.log;
    }
    Ok(())
}
