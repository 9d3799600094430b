//! `floodway spool`: looking into a spool, whether or not a gateway holds it.

use crate::capture::CaptureWriter;
use crate::output::{print, print_json, table};
use floodway::{Error, Result};
use floodway_engine::ethernet_frames;
use floodway_spool::{Damage, Listing, StoredMessage};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

#[derive(clap::Subcommand)]
pub enum SpoolCommand {
    /// Check every batch, and print what waits for each backend and priority
    List {
        directory: PathBuf,
        #[arg(long)]
        json: bool,
    },
    /// Copy the waiting messages to a pcap file, with their times of arrival
    Export { directory: PathBuf, pcap: PathBuf },
}

impl SpoolCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::List { directory, json } => list(&directory, json),
            Self::Export { directory, pcap } => export(&directory, &pcap),
        }
    }
}

/// The spool's real path, and its queues.
fn open(directory: &Path) -> Result<(PathBuf, Vec<Listing>)> {
    let real = directory.canonicalize().map_err(Error::cannot(format!("read the spool {}", directory.display())))?;
    Ok((real, floodway_spool::list(directory).map_err(|error| Error::Failure(error.to_string()))?))
}

fn warn(damage: &Damage) {
    eprintln!("warning: damage in {damage}");
}

fn date(nanos: Option<u64>) -> Option<String> {
    nanos.map(|nanos| humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(nanos)).to_string())
}

fn list(directory: &Path, json: bool) -> Result<()> {
    let queues: Vec<Listing> = open(directory)?.1.into_iter().map(Listing::verify).collect();
    if json {
        let object = |queue: &Listing| {
            serde_json::json!({
                "backend": queue.backend,
                "priority": queue.priority,
                "messages": queue.messages,
                "batches": queue.batches,
                "bytes": queue.bytes,
                "lost": queue.lost,
                "oldest": date(queue.oldest),
                "newest": date(queue.newest),
                "damage": queue.damage.iter().map(Damage::to_string).collect::<Vec<_>>(),
            })
        };
        print_json(&queues.iter().map(object).collect::<Vec<_>>())?;
    } else {
        let row = |queue: &Listing| {
            // Names on disk need not have come from a config.
            let [backend, priority] = [&queue.backend, &queue.priority].map(|name| name.replace(char::is_control, " "));
            let [messages, batches, lost] = [queue.messages, queue.batches, queue.lost].map(|count| count.to_string());
            let [oldest, newest] = [queue.oldest, queue.newest].map(|time| date(time).unwrap_or("-".into()));
            let size = bytesize::ByteSize(queue.bytes).display().iec().to_string();
            [backend, priority, messages, batches, size, lost, oldest, newest]
        };
        let headings = ["backend", "priority", ">messages", ">batches", ">size", ">lost", "oldest", "newest"];
        print(&table(headings, queues.iter().map(row)))?;
    }
    queues.iter().flat_map(|queue| &queue.damage).for_each(warn);
    Ok(())
}

fn export(directory: &Path, pcap: &Path) -> Result<()> {
    let (spool, queues) = open(directory)?;
    if pcap.canonicalize().is_ok_and(|path| path.starts_with(&spool)) {
        return Err(Error::Failure(format!("{} is a file in the spool; name one outside it", pcap.display())));
    }
    let mut writer = CaptureWriter::create_private(pcap)?;
    let mut exported = 0u64;
    for queue in &queues {
        queue.damage.iter().for_each(warn);
        for record in queue.records() {
            match record {
                Ok(StoredMessage { arrived, bytes }) => {
                    ethernet_frames(&bytes).try_for_each(|frame| writer.write(arrived, frame))?;
                    exported += 1;
                }
                Err(damage) => warn(&damage),
            }
        }
    }
    writer.finish()?;
    eprintln!("exported {exported} messages to {}", pcap.display());
    Ok(())
}
