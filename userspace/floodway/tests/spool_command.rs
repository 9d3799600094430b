//! `floodway spool list` and `floodway spool export`.

mod offline;

use anyhow::Result;
use floodway_engine::batch::{Batch, Record, SpoolReport, SpoolRequest};
use floodway_spool::{Queue, Spool};
use floodway_testbed::output_of;
use offline::{Frames, floodway, read_pcap, request, spaced};
use serde_json::Value;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;

/// A folder whose `spool` has the frames in batches of ten, and is held as by a gateway.
struct Rig {
    _spool: Spool,
    folder: TempDir,
}

impl Rig {
    fn new(frames: &Frames) -> Result<Self> {
        let folder = TempDir::new()?;
        let (report, reports) = std::sync::mpsc::channel();
        let queues = [Queue { backend: "collector".into(), priority: "bulk".into(), rank: 0 }];
        let (spool, _) =
            Spool::open(&folder.path().join("spool"), 1 << 30, &queues, move |_, it| drop(report.send(it)))?;
        for (id, frames) in (1..).zip(frames.chunks(10)) {
            let mut batch = Batch::default();
            batch.reset(id);
            frames.iter().for_each(|(time, bytes)| batch.push(Record { arrived: time.as_nanos() as u64, bytes }));
            spool.handle().submit(0, SpoolRequest::Write(batch)).unwrap();
            assert!(matches!(reports.recv()?, SpoolReport::Synced(_)));
        }
        Ok(Self { _spool: spool, folder })
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = floodway();
        command.current_dir(&self.folder).arg("spool").args(arguments);
        command
    }

    fn listed(&self) -> Result<Value> {
        Ok(serde_json::from_str::<Value>(&output_of(&mut self.command(&["list", "spool", "--json"]))?)?[0].take())
    }

    fn segment(&self) -> Result<PathBuf> {
        let mut paths = self.folder.path().join("spool/bulk@collector").read_dir()?.map(|entry| entry.unwrap().path());
        Ok(paths.find(|path| path.extension().is_some_and(|extension| extension == "seg")).unwrap())
    }
}

fn thirty() -> Frames {
    spaced(Duration::from_nanos(1_000_000_001), (0..30).map(|at| request(514, format!("message {at:02}"))))
}

#[test]
fn list_shows_what_waits() -> Result<()> {
    let rig = Rig::new(&thirty())?;
    let text = output_of(&mut rig.command(&["list", "spool"]))?;
    let row: Vec<_> = text.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(row[..4], ["collector", "bulk", "30", "3"]);
    assert_eq!(row[6..], ["0", "2026-03-01T12:00:00Z", "2026-03-01T12:00:29Z"]);
    Ok(())
}

#[test]
fn export_is_private() -> Result<()> {
    let rig = Rig::new(&thirty())?;
    let pcap = rig.folder.path().join("out.pcap");
    for _new_then_existing in 0..2 {
        output_of(&mut rig.command(&["export", "spool", "out.pcap"]))?;
        assert_eq!((read_pcap(&pcap)?, pcap.metadata()?.permissions().mode() & 0o777), (thirty(), 0o600));
        std::fs::set_permissions(&pcap, Permissions::from_mode(0o644))?;
    }
    assert_eq!(rig.listed()?["messages"], 30);
    Ok(())
}

#[test]
fn damage_is_named_and_costs_only_its_batch() -> Result<()> {
    let frames = thirty();
    let rig = Rig::new(&thirty())?;
    let segment = rig.segment()?;
    let mut bytes = std::fs::read(rig.segment()?)?;
    let at = bytes.windows(10).position(|window| window == b"message 15").unwrap();
    bytes[at] ^= 1;
    std::fs::write(&segment, bytes)?;

    let listed = rig.listed()?;
    assert_eq!((&listed["messages"], &listed["lost"]), (&20.into(), &10.into()));
    for arguments in [&["list", "spool"][..], &["export", "spool", "out.pcap"]] {
        let output = rig.command(arguments).output()?;
        let named = format!("{}, batch 2", segment.file_name().unwrap().display());
        assert!(output.status.success() && String::from_utf8(output.stderr)?.contains(&named));
    }
    assert_eq!(read_pcap(&rig.folder.path().join("out.pcap"))?, [&frames[..10], &frames[20..]].concat());
    Ok(())
}

#[test]
fn a_missing_spool_and_an_export_over_the_spool_are_refused() -> Result<()> {
    let rig = Rig::new(&thirty())?;
    let refusal = |arguments: &[&str]| output_of(&mut rig.command(arguments)).unwrap_err().to_string();
    assert!(refusal(&["list", "nowhere"]).contains("cannot read the spool nowhere"));
    assert!(refusal(&["export", "spool", rig.segment()?.to_str().unwrap()]).contains("is a file in the spool"));
    assert_eq!(rig.listed()?["messages"], 30);
    Ok(())
}
