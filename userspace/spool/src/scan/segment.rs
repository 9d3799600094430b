//! Finding a segment's batches: from its index, or else from header to header and past any damage.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::disk::folder::QueueFolder;
use crate::disk::page_cache;
use crate::disk::segment::SegmentName;
use crate::format::{BatchHeader, HEADER_SIZE, MAX_SEGMENT_BATCHES, PREAMBLE_SIZE, Preamble, VERSION};
use crate::{Damage, Error};

/// The step of a search for the next header. A bad sector hides no more than the page that it is in.
const PAGE: usize = 4096;

/// What a segment holds, going by its headers.
#[derive(Default)]
pub struct SegmentContents {
    pub bytes: u64,
    pub sealed: bool,
    pub headers: Vec<BatchHeader>,
    pub damage: Vec<Damage>,
}

pub fn contents(folder: &QueueFolder, name: SegmentName) -> Result<SegmentContents, Error> {
    let path = name.path(folder);
    let file = match File::open(&path) {
        // A running gateway has just delivered it.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(SegmentContents::default()),
        file => file.map_err(Error::at(&path))?,
    };
    page_cache::disable_read_ahead(&file);
    let len = file.metadata().map_err(Error::at(&path))?.len();
    let scanner = SegmentScanner { file, len, marker: name.marker };
    let mut found = SegmentContents { bytes: scanner.len, ..SegmentContents::default() };
    match Preamble::version(&scanner.bytes(0, PREAMBLE_SIZE)) {
        Some(1..=VERSION) => {}
        Some(version) => return Err(Error::Version { path, version }),
        None if scanner.len == 0 => {}
        None => found.damage.push(Damage::new(&path, None, "the preamble is damaged")),
    }
    match scanner.index() {
        Some(headers) => {
            found.headers = headers;
            found.sealed = true;
        }
        None => scanner.walk(&path, &mut found),
    }
    Ok(found)
}

struct SegmentScanner {
    file: File,
    len: u64,
    marker: u64,
}

impl SegmentScanner {
    /// What cannot be read comes back as zeros, and so is damage like any other.
    fn bytes(&self, at: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        let _ = self.file.read_exact_at(&mut bytes, at);
        bytes
    }

    fn header(&self, at: u64) -> Option<BatchHeader> {
        BatchHeader::parse(&self.bytes(at, HEADER_SIZE), self.marker)
    }

    /// The index, if it is sound and accounts for every byte before it.
    fn index(&self) -> Option<Vec<BatchHeader>> {
        let last_entry = self.header(self.len.checked_sub(HEADER_SIZE as u64)?)?;
        let start = last_entry.end();
        let len = self.len.checked_sub(start)?;
        if len == 0 || len > (MAX_SEGMENT_BATCHES * HEADER_SIZE) as u64 {
            return None;
        }
        let mut headers = Vec::new();
        let mut at = PREAMBLE_SIZE as u64;
        for entry in self.bytes(start, len as usize).chunks(HEADER_SIZE) {
            let header = BatchHeader::parse(entry, self.marker).filter(|it| it.offset == at)?;
            at = header.end();
            headers.push(header);
        }
        Some(headers)
    }

    /// Steps from header to header.
    fn walk(&self, path: &Path, found: &mut SegmentContents) {
        let mut at = PREAMBLE_SIZE as u64;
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
