//! One segment file: appending batches to it, and reading one back.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use floodway_engine::batch::Batch;
use zerocopy::IntoBytes;

use super::files::{self, FileId};
use super::folder::QueueFolder;
use super::page_cache;
use crate::format::{BatchHeader, Checksummed, HEADER_SIZE, MAX_SEGMENT_BATCHES, PREAMBLE_SIZE, Preamble};

/// A segment's file name. The marker is kept here, where no flipped byte in the file can reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SegmentName {
    /// That of the first batch.
    pub serial: u64,
    pub marker: u64,
}

impl SegmentName {
    pub fn parse(text: &str) -> Option<Self> {
        let (serial, marker) = text.strip_suffix(".seg")?.split_once('-')?;
        let name = Self { serial: serial.parse().ok()?, marker: u64::from_str_radix(marker, 16).ok()? };
        (name.text() == text).then_some(name)
    }

    fn text(self) -> String {
        format!("{:012}-{:016x}.seg", self.serial, self.marker)
    }

    pub fn path(self, folder: &QueueFolder) -> PathBuf {
        folder.path.join(self.text())
    }
}

/// The segment that a queue is writing.
pub struct OpenSegment {
    pub name: SegmentName,
    file: File,
    file_id: FileId,
    headers: Vec<BatchHeader>,
    /// How many of the batches were reported as synced. Only those outlast the seal.
    confirmed: usize,
}

impl OpenSegment {
    /// Creates an empty file, with its entry in the folder synced.
    pub fn create(folder: &QueueFolder, name: SegmentName) -> io::Result<Self> {
        let file = files::private_file().create_new(true).open(name.path(folder))?;
        files::sync(&folder.path)?;
        let file_id = FileId::of(&file.metadata()?);
        Ok(Self { name, file, file_id, headers: Vec::new(), confirmed: 0 })
    }

    /// Writes to a deleted file succeed, so only this tells whether a later start would find them.
    pub fn is_in(&self, folder: &QueueFolder) -> io::Result<bool> {
        self.file_id.is_at(&self.name.path(folder))
    }

    fn end(&self) -> u64 {
        self.headers.last().map_or(PREAMBLE_SIZE as u64, BatchHeader::end)
    }

    pub fn is_full(&self, size: u64) -> bool {
        self.end() >= size || self.headers.len() == MAX_SEGMENT_BATCHES
    }

    /// After a failure, only [`Self::sync`] and [`Self::seal`] may follow.
    pub fn append(&mut self, serial: u64, batch: &Batch) -> io::Result<()> {
        if self.headers.is_empty() {
            self.file.write_all_at(Checksummed::new(Preamble::CURRENT).as_bytes(), 0)?;
        }
        let at = self.end();
        let header = BatchHeader::new(self.name.marker, at, serial, batch);
        self.file.write_all_at(Checksummed::new(header).as_bytes(), at)?;
        self.file.write_all_at(&batch.body, at + HEADER_SIZE as u64)?;
        self.headers.push(header);
        // On dirty pages this starts the writeback, so the disk works while the next batches are copied.
        page_cache::drop_chunks(&self.file, at, header.end());
        Ok(())
    }

    /// The batches that are appended and not yet confirmed.
    pub fn unconfirmed(&self) -> &[BatchHeader] {
        &self.headers[self.confirmed..]
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        if let Some(first) = self.unconfirmed().first() {
            page_cache::drop_chunks(&self.file, first.offset.get(), self.end());
        }
        Ok(())
    }

    /// Marks the first unconfirmed batch as reported, so that it outlasts the seal.
    pub fn confirm_next(&mut self) {
        self.confirmed += 1;
    }

    /// Cuts off all that was not confirmed, and appends the index if there is room: it only makes the next start faster.
    pub fn seal(mut self) -> io::Result<()> {
        self.headers.truncate(self.confirmed);
        let end = if self.headers.is_empty() { 0 } else { self.end() };
        self.file.set_len(end)?;
        let index: Vec<_> = self.headers.iter().copied().map(Checksummed::new).collect();
        if self.file.write_all_at(index.as_bytes(), end).is_err() {
            self.file.set_len(end)?;
        }
        self.file.sync_data()?;
        page_cache::drop_file(&self.file);
        Ok(())
    }
}

/// Fills `batch` from the one at `offset`, and checks it. `taken` stays as it was.
pub fn read(folder: &QueueFolder, name: SegmentName, offset: u64, batch: &mut Batch) -> io::Result<()> {
    let damaged = || io::Error::new(ErrorKind::InvalidData, "the checksum does not match");
    let file = File::open(name.path(folder))?;
    let mut bytes = [0; HEADER_SIZE];
    file.read_exact_at(&mut bytes, offset)?;
    let header = BatchHeader::parse(&bytes, name.marker).filter(|it| it.id == batch.summary.id).ok_or_else(damaged)?;
    batch.body.resize(header.len.get() as usize, 0);
    file.read_exact_at(&mut batch.body, offset + HEADER_SIZE as u64)?;
    if page_cache::drop_chunks(&file, offset, header.end()) {
        page_cache::read_ahead(&file, header.end());
    }
    if header.body_crc != crc32c::crc32c(&batch.body) {
        return Err(damaged());
    }
    batch.summary = header.summary(batch.summary.taken);
    Ok(())
}
