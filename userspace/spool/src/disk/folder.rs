//! One queue's folder: its name, and the cursor file in it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use zerocopy::IntoBytes;

use super::files;
use crate::format::{CURSOR_SLOT_SIZE, Checksummed, Cursor};
use crate::{Damage, Error};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// Two names of this length, with their checksums, fit the 255 bytes of a file name.
const LONGEST_NAME: usize = 116;

/// The folder of one queue. Its name carries the queue's, so no damage to a file can hide whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct QueueFolder {
    pub path: PathBuf,
}

pub struct QueueNames {
    pub backend: String,
    pub priority: String,
}

/// What a cursor file held.
pub struct LoadedCursor {
    /// From the newest sound slot.
    pub cursor: Option<Cursor>,
    /// Set if either slot is damaged.
    pub damage: Option<Damage>,
}

/// Each disk thread has its own slot in a cursor file, so neither waits for the other.
#[derive(Clone, Copy)]
pub enum DiskThread {
    Reader,
    Writer,
}

impl QueueFolder {
    pub fn new(directory: &Path, backend: &str, priority: &str) -> Self {
        let escape = |name| match utf8_percent_encode(name, ESCAPED).to_string() {
            short if short.len() <= LONGEST_NAME => short,
            long => format!("{}~{:08x}", &long[..LONGEST_NAME], crc32c::crc32c(long.as_bytes())),
        };
        let name = format!("{}@{}", escape(priority), escape(backend));
        Self { path: directory.join(name) }
    }

    pub fn all(directory: &Path) -> Result<Vec<Self>, Error> {
        let mut entries = files::entries(directory)?;
        entries.retain(|entry| entry.kind.is_dir() && entry.name.contains('@'));
        Ok(entries.iter().map(|entry| Self { path: directory.join(&entry.name) }).collect())
    }

    pub fn names(&self) -> QueueNames {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let (priority, backend) = name.split_once('@').unwrap_or_default();
        let unescape = |name| percent_decode_str(name).decode_utf8_lossy().into_owned();
        QueueNames { backend: unescape(backend), priority: unescape(priority) }
    }

    pub fn cursor_path(&self) -> PathBuf {
        self.path.join("cursor")
    }

    pub fn load_cursor(&self) -> LoadedCursor {
        let path = self.cursor_path();
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|file| file.take(2 * CURSOR_SLOT_SIZE as u64).read_to_end(&mut bytes));
        let used = bytes.chunks(CURSOR_SLOT_SIZE).filter(|slot| slot.iter().any(|&byte| byte != 0));
        let slots: Vec<_> = used.map(Checksummed::<Cursor>::parse).collect();
        let unreadable = read.is_err_and(|error| error.kind() != ErrorKind::NotFound);
        let damaged = unreadable || slots.iter().any(Option::is_none);
        let damage = damaged.then(|| Damage::new(&path, None, "damaged; some messages may be delivered again"));
        let cursor = slots.into_iter().flatten().max_by_key(|cursor| cursor.generation);
        LoadedCursor { cursor, damage }
    }

    /// Overwrites the thread's slot in place, which a full disk allows. Returns the file, not yet synced.
    pub fn save_cursor(&self, thread: DiskThread, cursor: Cursor) -> io::Result<File> {
        let file = files::private_file().create(true).open(self.cursor_path())?;
        file.write_all_at(Checksummed::new(cursor).as_bytes(), thread as u64 * CURSOR_SLOT_SIZE as u64)?;
        Ok(file)
    }
}
