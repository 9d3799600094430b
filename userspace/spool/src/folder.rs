//! The spool's folder, the queues' folders within it, and their cursor files.

use std::fs::{self, DirBuilder, File, FileType, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use zerocopy::IntoBytes;

use crate::format::{Checked, Cursor, SLOT};
use crate::{Damage, Error};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
/// Two names of this length, with their checksums, fit the 255 bytes of a file name.
const LONGEST_NAME: usize = 116;

/// Tells files apart. An open file keeps its number even when it is deleted, so no other can pass for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }

    /// Whether the path still leads to this file.
    pub fn is_at(self, path: &Path) -> io::Result<bool> {
        match path.metadata() {
            Err(error) if is_gone(&error) => Ok(false),
            metadata => Ok(Self::of(&metadata?) == self),
        }
    }
}

/// Whether the error proves that nothing is at the path. That of a failing disk does not.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// Creates a private folder, and any missing above it, so that they outlast a power cut.
pub fn create(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    // On a frozen filesystem even a needless `mkdir` hangs.
    if missing > 0 {
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    }
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Makes sure that the spool's folder can be written, and is private.
pub fn prepare(directory: &Path) -> Result<(), Error> {
    // Asked first, as a change of mode would undo a ban on writing.
    let access = faccessat(AT_FDCWD, directory, AccessFlags::W_OK, AtFlags::AT_EACCESS);
    access.map_err(io::Error::from).map_err(Error::at(directory))?;
    make_private(directory)
}

/// Closes the folder to other users, unless it has other uses: it could be `/tmp`.
fn make_private(directory: &Path) -> Result<(), Error> {
    if entries(directory)?.iter().all(|(name, _)| name.contains('@') || name == "lost+found") {
        fs::set_permissions(directory, Permissions::from_mode(0o700)).map_err(Error::at(directory))?;
    }
    Ok(())
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.write(true).mode(0o600);
    options
}

/// What a folder holds, in order of name.
pub fn entries(path: &Path) -> Result<Vec<(String, FileType)>, Error> {
    let describe = |entry: fs::DirEntry| Ok((entry.file_name().to_string_lossy().into_owned(), entry.file_type()?));
    let all = fs::read_dir(path).and_then(|all| all.map(|entry| describe(entry?)).collect::<io::Result<Vec<_>>>());
    let mut all = all.map_err(Error::at(path))?;
    all.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(all)
}

/// The folder of one queue. Its name carries the queue's, so no damage to a file can hide whose it is.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Folder(pub PathBuf);

/// Each disk thread has its own slot in a cursor file, so neither waits for the other.
#[derive(Clone, Copy)]
pub enum Slot {
    Reader,
    Writer,
}

impl Folder {
    pub fn new(directory: &Path, backend: &str, priority: &str) -> Self {
        let escape = |name| match utf8_percent_encode(name, ESCAPED).to_string() {
            short if short.len() <= LONGEST_NAME => short,
            long => format!("{}~{:08x}", &long[..LONGEST_NAME], crc32c::crc32c(long.as_bytes())),
        };
        Self(directory.join(format!("{}@{}", escape(priority), escape(backend))))
    }

    pub fn all(directory: &Path) -> Result<Vec<Self>, Error> {
        let is_queue = |(name, kind): &(String, FileType)| kind.is_dir() && name.contains('@');
        Ok(entries(directory)?.into_iter().filter(is_queue).map(|(name, _)| Self(directory.join(name))).collect())
    }

    /// The backend and the priority.
    pub fn names(&self) -> (String, String) {
        let name = self.0.file_name().unwrap_or_default().to_string_lossy();
        let (priority, backend) = name.split_once('@').unwrap_or_default();
        let unescape = |name| percent_decode_str(name).decode_utf8_lossy().into_owned();
        (unescape(backend), unescape(priority))
    }

    pub fn cursor_path(&self) -> PathBuf {
        self.0.join("cursor")
    }

    /// The newest sound slot, and whether another is damaged.
    pub fn load(&self) -> (Option<Cursor>, Option<Damage>) {
        let path = self.cursor_path();
        let mut bytes = Vec::new();
        let read = File::open(&path).and_then(|file| file.take(2 * SLOT as u64).read_to_end(&mut bytes));
        let used = bytes.chunks(SLOT).filter(|slot| slot.iter().any(|&byte| byte != 0));
        let slots: Vec<_> = used.map(Checked::<Cursor>::parse).collect();
        let damaged = slots.iter().any(Option::is_none) || read.is_err_and(|it| it.kind() != ErrorKind::NotFound);
        let damage = damaged.then(|| Damage::new(&path, None, "damaged; some messages may be delivered again"));
        (slots.into_iter().flatten().max_by_key(|cursor| cursor.generation), damage)
    }

    /// Overwrites a slot in place, which a full disk allows. Returns the file, not yet synced.
    pub fn save(&self, slot: Slot, cursor: Cursor) -> io::Result<File> {
        let file = private_file().create(true).open(self.cursor_path())?;
        file.write_all_at(Checked::new(cursor).as_bytes(), slot as u64 * SLOT as u64)?;
        Ok(file)
    }
}
