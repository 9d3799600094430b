//! For the tests of commands that need no network: frames, capture files and a way to replay them.
#![allow(dead_code, reason = "each test program uses a part")]

use anyhow::{Context, Result};
use etherparse::PacketBuilder;
use floodway_engine::Fragment;
use floodway_testbed::{StatsSnapshot, output_of};
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapReader, PcapTsResolution, PcapWriter};
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;

/// Frames, each with its time since 1970.
pub type Frames = Vec<(Duration, Vec<u8>)>;

pub const START: Duration = Duration::from_secs(1_772_366_400);
pub const BACKEND: [u8; 4] = [192, 0, 2, 200];

pub fn floodway() -> Command {
    Command::new(env!("CARGO_BIN_EXE_floodway"))
}

pub fn preset(name: &str) -> Result<String> {
    output_of(floodway().args(["init", name]))
}

pub fn udp(from: ([u8; 4], u16), to: ([u8; 4], u16), payload: &[u8]) -> Vec<u8> {
    let headers = PacketBuilder::ethernet2([2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]);
    let mut frame = Vec::new();
    headers.ipv4(from.0, to.0, 64).udp(from.1, to.1).write(&mut frame, payload).expect("the payload fits");
    frame
}

pub fn request(port: u16, payload: impl AsRef<[u8]>) -> Vec<u8> {
    udp(([192, 0, 2, 1], 40_000), (BACKEND, port), payload.as_ref())
}

pub fn spaced(gap: Duration, frames: impl IntoIterator<Item = Vec<u8>>) -> Frames {
    (0..).map(|at| START + gap * at).zip(frames).collect()
}

pub fn pcap(frames: &Frames) -> Vec<u8> {
    pcap_with(PcapHeader { ts_resolution: PcapTsResolution::NanoSecond, ..PcapHeader::default() }, frames)
}

/// Frames are cut to the header's snap length.
pub fn pcap_with(header: PcapHeader, frames: &Frames) -> Vec<u8> {
    let mut writer = PcapWriter::with_header(Vec::new(), header).unwrap();
    for (time, frame) in frames {
        let kept = &frame[..frame.len().min(header.snaplen as usize)];
        writer.write_packet(&PcapPacket::new(*time, frame.len() as u32, kept).unwrap()).unwrap();
    }
    writer.into_inner()
}

pub fn read_pcap(path: &Path) -> Result<Frames> {
    let packets = PcapReader::new(std::fs::File::open(path)?)?.into_iter();
    packets.map(|packet| Ok(packet.map(|packet| (packet.timestamp(), packet.data().to_vec()))?)).collect()
}

/// A folder with the files `config` and `capture`, and `floodway replay` of those, to be run in it.
pub fn prepare(config: &str, capture: &[u8]) -> Result<(TempDir, Command)> {
    let folder = TempDir::new()?;
    let mut command = floodway();
    std::fs::write(folder.path().join("config"), config)?;
    std::fs::write(folder.path().join("capture"), capture)?;
    command.current_dir(&folder).env("TMPDIR", folder.path()).args(["replay", "config", "capture"]);
    Ok((folder, command))
}

pub struct Replayed {
    pub account: StatsSnapshot,
    pub warnings: String,
    pub delivered: Frames,
}

/// Also checks what holds of every replay: all frames are accounted for, and nothing is left waiting or on disk.
pub fn replay(config: &str, capture: &[u8]) -> Result<Replayed> {
    let (folder, mut command) = prepare(config, capture)?;
    let output = command.args(["--json", "--output", "delivered"]).output()?;
    let warnings = String::from_utf8(output.stderr)?;
    anyhow::ensure!(output.status.success(), "replay failed: {warnings}");
    let account = StatsSnapshot::new(serde_json::from_slice(&output.stdout)?)?;
    let replayed = Replayed { account, warnings, delivered: read_pcap(&folder.path().join("delivered"))? };

    let Replayed { account, delivered, .. } = &replayed;
    let counts = |key: &str| account.0[key].as_object().unwrap().values().filter_map(|it| it.as_u64()).sum::<u64>();
    let others = ["unrelated", "later_fragments", "cut_by_snap_length", "unknown_link"].map(|it| replayed.count(it));
    let counted = account.sum(|flow| flow.offered) + counts("passed") + counts("policed") + others.iter().sum::<u64>();
    // A datagram without a first fragment is offered too.
    let incomplete = account.0["backends"].to_string().contains("incomplete");
    assert!(counted == replayed.count("frames") || (incomplete && counted > replayed.count("frames")), "{counted}");
    assert_eq!(account.sum(|flow| flow.queued + flow.swept), 0);
    let is_message = |frame: &[u8]| Fragment::parse(frame).is_none_or(|fragment| fragment.is_first());
    assert_eq!(
        account.sum(|flow| flow.delivered),
        delivered.iter().filter(|(_, frame)| is_message(frame)).count() as u64
    );
    assert!(delivered.is_sorted_by_key(|(time, _)| time));
    assert_eq!(folder.path().read_dir()?.count(), 3, "something was left in the temporary folder");
    Ok(replayed)
}

impl Replayed {
    /// One of the counts of the capture's frames.
    pub fn count(&self, name: &str) -> u64 {
        self.account.0["capture"][name].as_u64().expect("replay has this count")
    }
}

/// How many of a capture's frames pass each of tshark's display filters. A reassembled datagram shows in its last.
pub fn tshark_counts(capture: &Path, filters: &[String]) -> Result<Vec<u64>> {
    let mut tshark = Command::new("tshark");
    tshark.args(["-nq", "-o", "ip.defragment:TRUE", "-o", "ipv6.defragment:TRUE", "-r"]).arg(capture);
    let text = output_of(tshark.args(filters.iter().map(|filter| format!("-zio,phs,{filter}"))))?;
    // For each filter there is a tree of protocols, whose roots are not indented.
    let count = |filter: &String| {
        let (_, tree) = text.split_once(&format!("Filter: {filter}\n")).context("tshark left out a filter")?;
        let roots = tree.lines().take_while(|line| !line.starts_with('=')).filter(|line| !line.starts_with(' '));
        let frames = roots.flat_map(str::split_whitespace).filter_map(|word| word.strip_prefix("frames:"));
        Ok(frames.map(str::parse::<u64>).sum::<Result<_, _>>()?)
    };
    filters.iter().map(count).collect()
}
