//! The spool alone, and the disk under it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use floodway_engine::batch::{BATCH_BYTES, Batch, Record, SpoolReport, SpoolRequest};
use floodway_spool::{Queue, RecoveredSpool, Spool};
use nix::fcntl::{PosixFadviseAdvice::POSIX_FADV_DONTNEED, posix_fadvise};

use crate::disk::DiskOptions;
use crate::figures::timed;
use crate::traffic::{HEADERS_SIZE, LOG_SIZE};

const RECORD: usize = HEADERS_SIZE + LOG_SIZE;
const BUFFERS: u64 = 64;
const READS_AHEAD: u64 = 2;

struct SpoolDriver {
    spool: Spool,
    reports: Receiver<SpoolReport>,
}

impl SpoolDriver {
    fn open(directory: &Path, batches: u64) -> Result<(Self, RecoveredSpool)> {
        let queues = [Queue { backend: "speed".into(), priority: "bulk".into(), rank: 0 }];
        let (sender, reports) = channel();
        let max_size = batches * (BATCH_BYTES as u64 + 1024);
        let (spool, found) = Spool::open(directory, max_size, &queues, move |_, report| drop(sender.send(report)))?;
        Ok((Self { spool, reports }, found))
    }

    fn close(self) -> Result<()> {
        self.spool.close(Instant::now() + Duration::from_secs(60))?;
        Ok(())
    }

    fn submit(&self, request: SpoolRequest) -> Result<()> {
        self.spool.handle().submit(0, request).map_err(|_| anyhow!("the spool's inbox is full"))
    }

    /// Fills and writes batches until all are synced. Returns the messages.
    fn write(&self, batches: u64) -> Result<u64> {
        let mut bytes = [0; RECORD];
        let mut messages = 0;
        fastrand::fill(&mut bytes);
        let synced = || match self.reports.recv()? {
            SpoolReport::Synced(batch) => Ok(batch),
            _ => bail!("a batch was refused; is the disk full?"),
        };
        for id in 1..=batches {
            let mut batch = if id <= BUFFERS { Batch::with_room() } else { synced()? };
            batch.reset(id);
            while batch.fits(RECORD) {
                batch.push(Record { arrived: messages, bytes: &bytes });
                messages += 1;
            }
            self.submit(SpoolRequest::Write(batch))?;
        }
        (0..BUFFERS.min(batches)).try_for_each(|_| synced().map(drop))?;
        Ok(messages)
    }

    /// Returns batches as an engine does, each after the advance past the one before. Returns the messages.
    fn read(&self, batches: u64) -> Result<u64> {
        let read = |id, mut batch: Batch| {
            batch.reset(id);
            if id <= batches { self.submit(SpoolRequest::Read(batch)) } else { Ok(()) }
        };
        (1..=READS_AHEAD).try_for_each(|id| read(id, Batch::with_room()))?;
        let mut ready = std::collections::VecDeque::new();
        let mut next = 1;
        let mut advancing = false;
        let mut messages = 0;
        while advancing || next <= batches {
            match self.reports.recv()? {
                SpoolReport::Read(batch) => ready.push_back(batch),
                SpoolReport::Advanced { .. } => advancing = false,
                _ => bail!("a batch was unreadable"),
            }
            if let Some(batch) = ready.pop_front_if(|_| !advancing) {
                for record in batch.records() {
                    ensure!(record.arrived == messages, "message {messages} is out of order");
                    messages += 1;
                }
                self.submit(SpoolRequest::Advance { id: next + 1, taken: 0 })?;
                read(next + READS_AHEAD, batch)?;
                next += 1;
                advancing = true;
            }
        }
        Ok(messages)
    }
}

/// Drops the files under a path from the page cache.
fn drop_from_cache(path: &Path) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| drop_from_cache(&entry?.path()));
    }
    Ok(posix_fadvise(File::open(path)?, 0, 0, POSIX_FADV_DONTNEED)?)
}

/// Bytes a second for writing one plain file with one `fdatasync`, and for reading it back.
fn disk_speed(path: &Path, mib: u64) -> Result<[f64; 2]> {
    let mut block = vec![0; 1 << 20];
    fastrand::fill(&mut block);
    let write = || {
        let mut file = File::create(path)?;
        timed(|| Ok((0..mib).try_for_each(|_| file.write_all(&block)).and_then(|()| file.sync_data())?))
    };
    // In a virtual machine, the first use of the page cache's memory can cost more than the disk.
    let write = write()?.1.min(write()?.1);
    drop_from_cache(path)?;
    let mut file = File::open(path)?;
    let ((), read) = timed(|| Ok((0..mib).try_for_each(|_| file.read_exact(&mut block))?))?;
    fs::remove_file(path)?;
    Ok([write, read].map(|seconds| (mib << 20) as f64 / seconds))
}

/// In one direction, writing or reading.
pub struct Throughput {
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    /// That of a plain file.
    pub disk_bytes_per_second: f64,
}

/// One round.
pub struct SpoolSpeed {
    pub messages: u64,
    pub writing: Throughput,
    pub reading: Throughput,
}

/// Writes `mib` MiB and reads them back from a cold cache, as a plain file and then as a spool.
pub fn speed(disk: &DiskOptions, mib: u64) -> Result<SpoolSpeed> {
    let folder = disk.folder()?;
    let [disk_write, disk_read] = disk_speed(&folder.path().join("plain"), mib)?;
    let directory = folder.path().join("spool");
    let batches = batches_in(mib);
    let (messages, write) = fill(&directory, batches)?;
    let (driver, _) = open_cold(&directory, batches)?;
    let (returned, read) = timed(|| driver.read(batches))?;
    ensure!(returned == messages, "{returned} of {messages} messages came back");
    driver.close()?;
    let throughput = |seconds: f64, disk_bytes_per_second| Throughput {
        messages_per_second: messages as f64 / seconds,
        bytes_per_second: (mib << 20) as f64 / seconds,
        disk_bytes_per_second,
    };
    Ok(SpoolSpeed { messages, writing: throughput(write, disk_write), reading: throughput(read, disk_read) })
}

/// The seconds that each of `runs` openings of one spool of `mib` MiB takes, from a cold cache.
pub fn start_up(disk: &DiskOptions, mib: u64, runs: usize) -> Result<Vec<f64>> {
    let folder = disk.folder()?;
    let directory = folder.path().join("spool");
    let batches = batches_in(mib);
    fill(&directory, batches)?;
    let open = |_| open_cold(&directory, batches).and_then(|(driver, seconds)| driver.close().map(|()| seconds));
    (0..runs).map(open).collect()
}

fn batches_in(mib: u64) -> u64 {
    (mib << 20) / BATCH_BYTES as u64
}

/// Returns the messages, and the seconds until all were synced.
fn fill(directory: &Path, batches: u64) -> Result<(u64, f64)> {
    let (driver, _) = SpoolDriver::open(directory, batches)?;
    let written = timed(|| driver.write(batches))?;
    driver.close().map(|()| written)
}

fn open_cold(directory: &Path, batches: u64) -> Result<(SpoolDriver, f64)> {
    drop_from_cache(directory)?;
    let ((driver, found), seconds) = timed(|| SpoolDriver::open(directory, batches))?;
    ensure!(found.backlogs[0].batches.len() as u64 == batches, "batches are missing from the spool");
    Ok((driver, seconds))
}
