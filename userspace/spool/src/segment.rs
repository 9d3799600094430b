//! One segment file: appending to it, finding its batches, and reading one back.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use floodway_engine::batch::Batch;
use nix::fcntl::PosixFadviseAdvice::{self, POSIX_FADV_DONTNEED, POSIX_FADV_RANDOM, POSIX_FADV_WILLNEED};
use zerocopy::IntoBytes;

use crate::folder::{self, Folder, Identity};
use crate::format::{Checked, HEADER, Header, PREAMBLE, Preamble, SEGMENT_BATCHES, VERSION};
use crate::{Damage, Error};

/// The step in which the page cache is filled ahead of reads and emptied behind them.
const WINDOW: u64 = 2 << 20;
/// The step of a search for the next header. A bad sector hides no more than the page that it is in.
const PAGE: usize = 4096;

/// A segment's file name. The marker is kept here, where no flipped byte in the file can reach it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    /// That of the first batch.
    pub serial: u64,
    pub marker: u64,
}

impl Name {
    pub fn parse(text: &str) -> Option<Self> {
        let (serial, marker) = text.strip_suffix(".seg")?.split_once('-')?;
        let name = Self { serial: serial.parse().ok()?, marker: u64::from_str_radix(marker, 16).ok()? };
        (name.text() == text).then_some(name)
    }

    fn text(self) -> String {
        format!("{:012}-{:016x}.seg", self.serial, self.marker)
    }

    pub fn path(self, folder: &Folder) -> PathBuf {
        folder.0.join(self.text())
    }
}

/// A length of 0 means to the end of the file.
fn advise(file: &File, offset: u64, len: u64, advice: PosixFadviseAdvice) {
    // Only a hint: nothing depends on it.
    let _ = nix::fcntl::posix_fadvise(file, offset as _, len as _, advice);
}

/// Drops from the page cache the windows that end between two offsets. Returns whether there were any.
fn forget(file: &File, from: u64, to: u64) -> bool {
    let from = from - from % WINDOW;
    let to = to - to % WINDOW;
    if from < to {
        advise(file, from, to - from, POSIX_FADV_DONTNEED);
    }
    from < to
}

/// The segment that a queue is writing.
pub struct Open {
    pub name: Name,
    file: File,
    identity: Identity,
    headers: Vec<Header>,
    /// How many of the batches were reported as synced. Only those outlast the seal.
    kept: usize,
}

impl Open {
    /// Creates an empty file, with its entry in the folder synced.
    pub fn create(folder: &Folder, name: Name) -> io::Result<Self> {
        let file = folder::private_file().create_new(true).open(name.path(folder))?;
        folder::sync(&folder.0)?;
        let identity = Identity::of(&file.metadata()?);
        Ok(Self { name, file, identity, headers: Vec::new(), kept: 0 })
    }

    /// Writes to a deleted file succeed, so only this tells whether a later start would find them.
    pub fn is_in(&self, folder: &Folder) -> io::Result<bool> {
        self.identity.is_at(&self.name.path(folder))
    }

    fn end(&self) -> u64 {
        self.headers.last().map_or(PREAMBLE as u64, Header::end)
    }

    pub fn is_full(&self, size: u64) -> bool {
        self.end() >= size || self.headers.len() == SEGMENT_BATCHES
    }

    /// After a failure, only [`Self::sync`] and [`Self::seal`] may follow.
    pub fn append(&mut self, serial: u64, batch: &Batch) -> io::Result<()> {
        if self.headers.is_empty() {
            self.file.write_all_at(Checked::new(Preamble::CURRENT).as_bytes(), 0)?;
        }
        let at = self.end();
        let header = Header::new(self.name.marker, at, serial, batch);
        self.file.write_all_at(Checked::new(header).as_bytes(), at)?;
        self.file.write_all_at(&batch.body, at + HEADER as u64)?;
        self.headers.push(header);
        // On dirty pages this starts the writeback, so the disk works while the next batches are copied.
        forget(&self.file, at, header.end());
        Ok(())
    }

    /// The batches that are appended and not yet kept.
    pub fn fresh(&self) -> &[Header] {
        &self.headers[self.kept..]
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        if let Some(first) = self.fresh().first() {
            forget(&self.file, first.offset.get(), self.end());
        }
        Ok(())
    }

    /// Keeps the first of the fresh batches.
    pub fn keep(&mut self) {
        self.kept += 1;
    }

    /// Cuts off all that was not kept, and appends the index if there is room: it only makes the next start faster.
    pub fn seal(mut self) -> io::Result<()> {
        self.headers.truncate(self.kept);
        let end = if self.headers.is_empty() { 0 } else { self.end() };
        self.file.set_len(end)?;
        let index: Vec<_> = self.headers.iter().copied().map(Checked::new).collect();
        self.file.write_all_at(index.as_bytes(), end).or_else(|_| self.file.set_len(end))?;
        self.file.sync_data()?;
        advise(&self.file, 0, 0, POSIX_FADV_DONTNEED);
        Ok(())
    }
}

/// Fills `batch` from the one at `offset`, and checks it. `taken` stays as it was.
pub fn read(folder: &Folder, name: Name, offset: u64, batch: &mut Batch) -> io::Result<()> {
    let damaged = || io::Error::new(ErrorKind::InvalidData, "the checksum does not match");
    let file = File::open(name.path(folder))?;
    let mut bytes = [0; HEADER];
    file.read_exact_at(&mut bytes, offset)?;
    let header = Header::parse(&bytes, name.marker).filter(|it| it.id == batch.summary.id).ok_or_else(damaged)?;
    batch.body.resize(header.len.get() as usize, 0);
    file.read_exact_at(&mut batch.body, offset + HEADER as u64)?;
    if forget(&file, offset, header.end()) {
        advise(&file, header.end(), 2 * WINDOW, POSIX_FADV_WILLNEED);
    }
    if header.body_crc != crc32c::crc32c(&batch.body) {
        return Err(damaged());
    }
    batch.summary = header.summary(batch.summary.taken);
    Ok(())
}

/// What a segment holds, going by its headers.
#[derive(Default)]
pub struct Contents {
    pub bytes: u64,
    pub sealed: bool,
    pub headers: Vec<Header>,
    pub damage: Vec<Damage>,
}

pub fn contents(folder: &Folder, name: Name) -> Result<Contents, Error> {
    let path = name.path(folder);
    let file = match File::open(&path) {
        // A running gateway has just delivered it.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Contents::default()),
        file => file.map_err(Error::at(&path))?,
    };
    advise(&file, 0, 0, POSIX_FADV_RANDOM);
    let scan = Scan { len: file.metadata().map_err(Error::at(&path))?.len(), file, marker: name.marker };
    let mut found = Contents { bytes: scan.len, ..Contents::default() };
    match Preamble::version(&scan.bytes(0, PREAMBLE)) {
        Some(VERSION) => {}
        Some(version) => return Err(Error::Version { path, version }),
        None if scan.len == 0 => {}
        None => found.damage.push(Damage::new(&path, None, "the preamble is damaged")),
    }
    match scan.index() {
        Some(headers) => (found.headers, found.sealed) = (headers, true),
        None => scan.walk(&path, &mut found),
    }
    Ok(found)
}

struct Scan {
    file: File,
    len: u64,
    marker: u64,
}

impl Scan {
    /// What cannot be read comes back as zeros, and so is damage like any other.
    fn bytes(&self, at: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let _ = self.file.read_exact_at(&mut bytes, at);
        bytes
    }

    fn header(&self, at: u64) -> Option<Header> {
        Header::parse(&self.bytes(at, HEADER), self.marker)
    }

    /// The index, if it is sound and accounts for every byte before it.
    fn index(&self) -> Option<Vec<Header>> {
        let start = self.header(self.len.checked_sub(HEADER as u64)?)?.end();
        let len = self.len.checked_sub(start).filter(|&len| 0 < len && len <= (SEGMENT_BATCHES * HEADER) as u64)?;
        let mut at = PREAMBLE as u64;
        let entry = |bytes| Header::parse(bytes, self.marker).filter(|it| it.offset == at).inspect(|it| at = it.end());
        self.bytes(start, len as usize).chunks(HEADER).map(entry).collect()
    }

    /// Steps from header to header.
    fn walk(&self, path: &Path, found: &mut Contents) {
        let mut at = PREAMBLE as u64;
        while at < self.len {
            let Some(header) = self.header(at).filter(|it| it.offset == at) else {
                let next = self.search(at).unwrap_or(self.len);
                let after = found.headers.last().map(|it| format!(", after batch {},", it.id)).unwrap_or_default();
                found.damage.push(Damage::new(path, None, format!("bytes {at} to {next}{after} are not a batch")));
                at = next;
                continue;
            };
            at = header.end();
            if at > self.len {
                found.damage.push(Damage::new(path, Some(header.id.get()), "cut short"));
            } else {
                found.headers.push(header);
            }
        }
    }

    /// Where the first true header after `from` starts.
    fn search(&self, from: u64) -> Option<u64> {
        let marker = self.marker.to_le_bytes();
        let is_header = |&at: &u64| at > from && self.header(at).is_some_and(|it| it.offset == at);
        (from - from % PAGE as u64..self.len).step_by(PAGE).find_map(|page| {
            let bytes = self.bytes(page, PAGE + marker.len() - 1);
            memchr::memmem::find_iter(&bytes, &marker).map(|at| page + at as u64).find(is_header)
        })
    }
}
