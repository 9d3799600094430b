//! `floodway replay`: what the gateway would have made of a capture.

mod clock;
mod simulation;
mod spool;
mod steering;

use crate::capture::{Capture, CaptureEnd, CaptureWriter, CapturedFrame, as_ethernet, mirrored};
use crate::output::{print, print_json};
use clock::CaptureClock;
use floodway::config::show_rate;
use floodway::stats::Stats;
use floodway::{Config, Error, Result, RuleHits};
use floodway_engine::{Fragment, Packet, PassReason, Rate, SteerDecision};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use simulation::Simulation;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use steering::Steering;

#[derive(clap::Args)]
pub struct ReplayArgs {
    config: PathBuf,
    /// A pcap or pcapng file, gzipped or not
    capture: PathBuf,
    /// Write what was delivered to this file, with the times of departure
    #[arg(long, value_name = "PCAP")]
    output: Option<PathBuf>,
    /// Print the account as JSON
    #[arg(long)]
    json: bool,
}

/// The capture's frames. Each is offered, passed, policed, or counted in one of the four after `frames`.
#[derive(Default, Serialize)]
struct CaptureCounts {
    frames: u64,
    /// For no backend.
    unrelated: u64,
    /// A datagram counts as a message with its first fragment.
    later_fragments: u64,
    cut_by_snap_length: u64,
    unknown_link: u64,
    /// Frames that were taken out of VXLAN, GRE or ERSPAN.
    mirrored: u64,
    /// Those that had only the start of a datagram inside, and were left closed.
    cut_in_mirror: u64,
    /// Messages whose time was earlier than that of one before them.
    out_of_order: u64,
    cut_short: bool,
    damage: Option<String>,
}

#[derive(Serialize)]
struct ReplayReport {
    #[serde(flatten)]
    stats: Stats,
    rules: Vec<RuleHits>,
    capture: CaptureCounts,
}

/// The replies in a capture do not depend on what is sent, so nothing can be learned from them.
fn fix_learned_rates(config: &mut Config) {
    for backend in &mut config.settings.backends {
        if let Rate::Auto(range) = backend.rate {
            backend.rate = Rate::Messages(range.without_replies());
            eprintln!(
                "warning: a capture cannot show what {:?} can take, so it is replayed at {}; to try another, set `rate`",
                backend.name,
                show_rate(backend.rate)
            );
        }
    }
}

pub fn run(options: &ReplayArgs) -> Result<()> {
    let mut config = Config::load(&options.config)?;
    if !config.fixed_hash_key {
        config.settings.hash_key = 0;
    }
    fix_learned_rates(&mut config);
    let report = replay(&config, options)?;
    if options.json {
        print_json(&report)?;
    } else {
        report.show()?;
    }
    report.warn();
    let CaptureCounts { frames, damage: Some(damage), .. } = report.capture else { return Ok(()) };
    Err(Error::Failure(format!(
        "{} is damaged after frame {frames}, and the rest was not replayed: {damage}",
        options.capture.display()
    )))
}

fn open_capture(path: &Path) -> Result<Capture> {
    let file = File::open(path).map_err(Error::cannot(format!("open {}", path.display())))?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left");
    let bar = ProgressBar::new(file.metadata().map_or(0, |metadata| metadata.len()));
    let bar = bar.with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear);
    Capture::open(bar.wrap_read(file), path.display())
}

fn open_output(path: &Path, options: &ReplayArgs) -> Result<CaptureWriter> {
    let identity = |path: &Path| path.metadata().ok().map(|metadata| (metadata.dev(), metadata.ino()));
    match [&options.capture, &options.config].into_iter().find(|input| identity(input) == identity(path)) {
        Some(input) => Err(Error::Failure(format!("--output would overwrite {}; name another file", input.display()))),
        None => CaptureWriter::create(path),
    }
}

fn replay(config: &Config, options: &ReplayArgs) -> Result<ReplayReport> {
    let capture = open_capture(&options.capture)?;
    let output = options.output.as_deref().map(|path| open_output(path, options)).transpose()?;
    let mut simulation = Simulation::new(config, output)?;
    let mut steering = Steering::new(simulation.router());
    let mut clock = CaptureClock::default();
    let mut counts = CaptureCounts::default();
    let mut scratch = Vec::new();
    let mut inner_scratch = Vec::new();
    let mut unknown_link = 0;
    let end = capture.read(|frame: CapturedFrame<'_>| {
        counts.frames += 1;
        let Some(mut bytes) = as_ethernet(&frame, &mut scratch) else {
            (counts.unknown_link, unknown_link) = (counts.unknown_link + 1, frame.link_type);
            return Ok(());
        };
        let mut decision = steering.decide(bytes);
        // A backend may have the tunnel's own port.
        if decision.0 == SteerDecision::Ignore
            && let Some(inner) = mirrored(bytes, &mut inner_scratch)
        {
            if is_cut(inner) {
                counts.cut_in_mirror += 1;
            } else if Fragment::parse(bytes).is_none() {
                counts.mirrored += 1;
                bytes = inner;
                decision = steering.decide(inner);
            }
        }
        if decision.0 == SteerDecision::Ignore && frame.bytes.len() < frame.whole_len as usize {
            counts.cut_by_snap_length += 1;
            return Ok(());
        }
        steering.carry_out(bytes, decision, &mut simulation, || clock.arrival(frame.time))
    })?;
    if counts.frames > 0 && counts.unknown_link == counts.frames {
        return Err(Error::Failure(format!(
            "{} has link type {unknown_link}; capture on an Ethernet, Linux cooked, NFLOG, raw IP or loopback link",
            options.capture.display()
        )));
    }
    counts.out_of_order = clock.out_of_order;
    match end {
        CaptureEnd::Whole => {}
        CaptureEnd::CutShort => counts.cut_short = true,
        CaptureEnd::Damaged(why) => counts.damage = Some(why),
    }
    steering.release_early(u64::MAX, &mut simulation)?;
    counts.unrelated = steering.unrelated;
    counts.later_fragments = steering.later_fragments;
    let (stats, hits) = simulation.finish(|why| steering.unranked[why as usize])?;
    Ok(ReplayReport { stats, rules: RuleHits::rows(config, hits), capture: counts })
}

fn is_cut(frame: &[u8]) -> bool {
    Packet::parse(frame).is_err() && Packet::parse_start(frame).is_ok() && Fragment::parse(frame).is_none()
}

impl ReplayReport {
    fn show(&self) -> Result<()> {
        crate::show::stats(&self.stats, false)?;
        let CaptureCounts { frames, unrelated, .. } = self.capture;
        let rules = crate::rules::tables(&self.rules, ["rule", "priority", ">hits"], |name, action, rule| {
            [name, action, rule.hits.to_string()]
        });
        print(&format!("frames in the capture: {frames}, {unrelated} of them for no backend\n\n{rules}"))
    }

    /// Says why the account may not be what was expected.
    fn warn(&self) {
        let CaptureCounts { frames, unrelated, cut_by_snap_length, unknown_link, out_of_order, cut_short, .. } =
            self.capture;
        let unranked = [&self.stats.passed, &self.stats.policed];
        let strangers = unranked.into_iter().filter_map(|counts| counts.get(PassReason::Stranger.name())).sum();
        let counts = [
            (cut_by_snap_length, "were cut by the snap length and left out; capture whole frames, with `tcpdump -s 0`"),
            (
                self.capture.cut_in_mirror,
                "are mirrors with only the start of a datagram; raise the mirror's MTU or length",
            ),
            (unknown_link, "were left out, as their link is not Ethernet, Linux cooked, NFLOG, raw IP or loopback"),
            (out_of_order, "have times out of order, and were replayed in the order of the file"),
            (strangers, "passed unranked; add their terminals to `terminals.from`, or set it to [\"any\"]"),
            (if unrelated == frames { frames } else { 0 }, "are for no backend; check `udp_ports` and `to`"),
        ];
        for (count, what) in counts.into_iter().filter(|&(count, _)| count > 0) {
            eprintln!("warning: {count} of {frames} frames {what}");
        }
        if cut_short {
            eprintln!("warning: the capture is cut short after frame {frames}");
        }
    }
}
