//! What a load test leaves: tables, JSON, histograms and a page.

mod charts;
mod histograms;
mod page;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::figures::table;
use crate::results::{ClassResult, LoadResult};

#[derive(Default, clap::Args)]
pub struct ReportOptions {
    /// Write report.html, report.json, and .hgrm and .hlog files into this folder
    #[arg(long, value_name = "FOLDER")]
    pub report: Option<PathBuf>,
}

/// The loads that took one path.
#[derive(Serialize)]
pub struct LoadSeries {
    pub name: String,
    pub runs: Vec<LoadResult>,
    /// The run that is shown in detail.
    pub featured: usize,
    pub finding: Option<String>,
    #[serde(rename = "highest_rate_without_loss")]
    pub highest: Option<f64>,
}

const CLASS_COLUMNS: [&str; 8] = ["priority", "sent", "delivered", "share", "p50", "p99", "p99.9", "max"];
const RUN_COLUMNS: [&str; 5] = ["offered/s", "delivered/s", "lost", "first priority's share", "its p99"];

impl LoadSeries {
    /// It features the last run.
    pub fn new(name: &str, runs: Vec<LoadResult>) -> Self {
        Self { name: name.into(), featured: runs.len() - 1, runs, finding: None, highest: None }
    }

    fn featured(&self) -> &LoadResult {
        &self.runs[self.featured]
    }

    fn heading(&self) -> String {
        let LoadResult { offered_per_second: offered, delivered_per_second: delivered, .. } = self.featured();
        format!("{}: {offered:.0} offered and {delivered:.0} delivered a second", self.name)
    }

    /// By offered load.
    fn rising(&self) -> Vec<&LoadResult> {
        let mut runs: Vec<_> = self.runs.iter().collect();
        runs.sort_by(|a, b| a.offered_per_second.total_cmp(&b.offered_per_second));
        runs
    }

    fn class_rows(&self) -> impl Iterator<Item = [String; 8]> {
        self.featured().classes.iter().map(|class| {
            let [p50, p99, p999, max] = latencies(class);
            [class.name.clone(), class.sent.to_string(), class.delivered.to_string(), share(class), p50, p99, p999, max]
        })
    }

    fn run_rows(&self) -> impl Iterator<Item = [String; 5]> {
        self.rising().into_iter().map(|run| {
            let limit = if run.generator_was_the_limit { " (the generator's limit)" } else { "" };
            let [_, p99, ..] = latencies(&run.classes[0]);
            let lost = run.sum(|class| class.lost).to_string();
            let delivered = format!("{:.0}", run.delivered_per_second);
            [format!("{:.0}{limit}", run.offered_per_second), delivered, lost, share(&run.classes[0]), p99]
        })
    }

    fn remarks(&self) -> impl Iterator<Item = String> {
        self.finding.clone().into_iter().chain(self.featured().caveats())
    }

    pub fn print_featured(&self) {
        println!("{}", table(CLASS_COLUMNS, self.class_rows()));
        for remark in self.remarks() {
            println!("{remark}");
        }
    }
}

/// Rounded down, so that 100% means all.
fn share(class: &ClassResult) -> String {
    class.percent().map_or("-".into(), |percent| format!("{:.1}%", (percent * 10.0).floor() / 10.0))
}

fn latencies(class: &ClassResult) -> [String; 4] {
    let all = class.latency_us.map(|at| [at.p50, at.p99, at.p999, at.max].map(time));
    all.unwrap_or(["-"; 4].map(String::from))
}

fn time(micros: f64) -> String {
    let (value, unit) = match micros {
        ..999.5 => (micros, "µs"),
        ..999_500.0 => (micros / 1e3, "ms"),
        _ => (micros / 1e6, "s"),
    };
    format!("{} {unit}", if value < 10.0 { (value * 10.0).round() / 10.0 } else { value.round() })
}

impl ReportOptions {
    /// Makes the folder, so that a wrong one costs no test. Says whether a report is wanted.
    pub fn prepare(&self) -> Result<bool> {
        let Some(folder) = &self.report else { return Ok(false) };
        let made = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        made.map(|_| true).with_context(|| format!("cannot write a report into {}", folder.display()))
    }

    pub fn publish(&self, all: &[LoadSeries], json: bool) -> Result<()> {
        if json {
            println!("{}", to_json(all));
        }
        for series in all.iter().filter(|_| !json) {
            if series.runs.len() > 1 {
                println!("\n{}\n\n{}", series.name, table(RUN_COLUMNS, series.run_rows()));
            }
            println!("\n{}\n", series.heading());
            series.print_featured();
        }
        self.write(all)
    }

    pub fn write(&self, all: &[LoadSeries]) -> Result<()> {
        let Some(folder) = &self.report else { return Ok(()) };
        let write = |name: &str, contents: &[u8]| {
            let path: &Path = &folder.join(name);
            std::fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
        };
        write("report.json", format!("{:#}\n", to_json(all)).as_bytes())?;
        for series in all {
            // Only the testbed has several, and their names are plain words.
            let prefix = if all.len() > 1 { format!("{}-", series.name) } else { String::new() };
            write(&format!("{prefix}latency.hlog"), &histograms::log(series)?)?;
            for class in series.featured().classes.iter().filter(|class| class.delivered > 0) {
                write(&format!("{prefix}{}.hgrm", class.name), histograms::percentiles(&class.latencies)?.as_bytes())?;
            }
        }
        if all.len() > 1 {
            write("comparison.svg", charts::comparison(all)?.as_bytes())?;
        }
        write("report.html", page::render(all)?.as_bytes())?;
        eprintln!("\nThe report is in {}", folder.join("report.html").display());
        Ok(())
    }
}

fn command_line() -> String {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into()).collect();
    format!("floodway-bench {}", shell_words::join(words))
}

fn to_json(all: &[LoadSeries]) -> serde_json::Value {
    serde_json::json!({"command": command_line(), "series": all})
}
