//! Measures the spool against the disk under it: `speed DIRECTORY [GIB]`. It cleans up after itself.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use floodway_engine::batch::{BATCH_BYTES, Batch, Record, Report, Request};
use floodway_spool::{Found, Queue, Spool};
use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};

/// A 200-byte payload with its Ethernet, IPv4 and UDP headers.
const RECORD: usize = 242;
const BUFFERS: u64 = 64;
const READS_AHEAD: u64 = 2;

struct Run {
    spool: Spool,
    reports: Receiver<Report>,
}

impl Run {
    fn open(directory: &Path, batches: u64) -> Result<(Self, Found)> {
        let queues = [Queue { backend: "speed".into(), priority: "bulk".into(), rank: 0 }];
        let (sender, reports) = channel();
        let max_size = batches * (BATCH_BYTES as u64 + 1024);
        let (spool, found) = Spool::open(directory, max_size, &queues, move |_, report| drop(sender.send(report)))?;
        Ok((Self { spool, reports }, found))
    }

    fn submit(&self, request: Request) -> Result<()> {
        self.spool.handle().submit(0, request).map_err(|_| anyhow!("the spool's inbox is full"))
    }

    /// Fills and writes batches until all are synced. Returns the messages.
    fn write(&self, batches: u64) -> Result<u64> {
        let (mut bytes, mut messages) = ([0; RECORD], 0);
        fastrand::fill(&mut bytes);
        let synced = || match self.reports.recv()? {
            Report::Synced(batch) => Ok(batch),
            _ => bail!("a batch was refused; is the disk full?"),
        };
        for id in 1..=batches {
            let mut batch = if id <= BUFFERS { Batch::with_room() } else { synced()? };
            batch.reset(id);
            while batch.fits(RECORD) {
                batch.push(Record { arrived: messages, bytes: &bytes });
                messages += 1;
            }
            self.submit(Request::Write(batch))?;
        }
        (0..BUFFERS).try_for_each(|_| synced().map(drop))?;
        Ok(messages)
    }

    /// Returns batches as an engine does, each after the advance past the one before. Returns the messages.
    fn read(&self, batches: u64) -> Result<u64> {
        let read = |id, mut batch: Batch| {
            batch.reset(id);
            if id <= batches { self.submit(Request::Read(batch)) } else { Ok(()) }
        };
        (1..=READS_AHEAD).try_for_each(|id| read(id, Batch::with_room()))?;
        let (mut ready, mut next, mut advancing, mut messages) = (std::collections::VecDeque::new(), 1, false, 0);
        while advancing || next <= batches {
            match self.reports.recv()? {
                Report::Read(batch) => ready.push_back(batch),
                Report::Advanced { .. } => advancing = false,
                _ => bail!("a batch was unreadable"),
            }
            if let Some(batch) = ready.pop_front_if(|_| !advancing) {
                for record in batch.records() {
                    ensure!(record.arrived == messages, "message {messages} is out of order");
                    messages += 1;
                }
                self.submit(Request::Advance { id: next + 1, taken: 0 })?;
                read(next + READS_AHEAD, batch)?;
                (next, advancing) = (next + 1, true);
            }
        }
        Ok(messages)
    }
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

/// Drops the files under a path from the page cache.
fn chill(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| chill(&entry?.path()));
    }
    Ok(posix_fadvise(File::open(path)?, 0, 0, POSIX_FADV_DONTNEED)?)
}

/// Bytes a second for writing one plain file with one `fdatasync`, and for reading it back.
fn disk_speed(path: &Path, mib: u64) -> Result<[f64; 2]> {
    let (mut block, mut file) = (vec![0; 1 << 20], File::create(path)?);
    fastrand::fill(&mut block);
    let ((), write) =
        timed(|| Ok((0..mib).try_for_each(|_| file.write_all(&block)).and_then(|()| file.sync_data())?))?;
    chill(path)?;
    let mut file = File::open(path)?;
    let ((), read) = timed(|| Ok((0..mib).try_for_each(|_| file.read_exact(&mut block))?))?;
    fs::remove_file(path)?;
    Ok([write, read].map(|seconds| (mib << 20) as f64 / seconds))
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let home = tempfile::tempdir_in(arguments.next().context("usage: speed DIRECTORY [GIB]")?)?;
    let gib = arguments.next().map_or(Ok(2), |it| it.parse::<std::num::NonZeroU64>().map(u64::from))?;
    let (directory, batches) = (home.path().join("spool"), (gib << 30) / BATCH_BYTES as u64);
    let disk = disk_speed(&home.path().join("plain"), gib.min(2) << 10)?;

    let (run, _) = Run::open(&directory, batches)?;
    let (written, write) = timed(|| run.write(batches))?;
    run.spool.close(Instant::now() + Duration::from_secs(60))?;
    chill(&directory)?;
    let ((run, found), start) = timed(|| Run::open(&directory, batches))?;
    let (returned, read) = timed(|| run.read(batches))?;
    ensure!(returned == written && found.backlogs[0].batches.len() as u64 == batches, "messages are missing");

    println!("start with {gib} GiB: {:.0} ms", start * 1e3);
    for (name, seconds, disk) in [("write", write, disk[0]), ("read", read, disk[1])] {
        let (messages, bytes) = (written as f64 / seconds / 1e6, (gib << 30) as f64 / seconds);
        let (share, bytes, disk) = (100.0 * bytes / disk, bytes / 1e6, disk / 1e6);
        println!("{name}: {messages:.2} M messages/s, {bytes:.0} MB/s, {share:.0}% of the disk's {disk:.0} MB/s");
    }
    Ok(())
}
