//! File operations that keep the spool private and durable, and tell a missing file from a failing disk.

use std::fs::{self, DirBuilder, File, FileType, Metadata, OpenOptions, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::{AccessFlags, faccessat};

use crate::Error;

/// Tells files apart. An open file keeps its number even when it is deleted, so no other can pass for it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileId {
    device: u64,
    inode: u64,
}

impl FileId {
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
pub fn create_directory(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = path.ancestors().take_while(|folder| !folder.exists()).count();
    // On a frozen filesystem even a needless `mkdir` hangs.
    if missing > 0 {
        DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
    }
    path.ancestors().skip(1).take(missing).try_for_each(sync)
}

/// Makes sure that the spool's folder can be written, and is private.
pub fn prepare_directory(directory: &Path) -> Result<(), Error> {
    // Asked first, as a change of mode would undo a ban on writing.
    let access = faccessat(AT_FDCWD, directory, AccessFlags::W_OK, AtFlags::AT_EACCESS);
    access.map_err(io::Error::from).map_err(Error::at(directory))?;
    make_private(directory)
}

/// Closes the folder to other users, unless it has other uses: it could be `/tmp`.
fn make_private(directory: &Path) -> Result<(), Error> {
    if entries(directory)?.iter().all(|FolderEntry { name, .. }| name.contains('@') || name == "lost+found") {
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

pub struct FolderEntry {
    pub name: String,
    pub kind: FileType,
}

/// What a folder holds, in order of name.
pub fn entries(path: &Path) -> Result<Vec<FolderEntry>, Error> {
    let mut entries = Vec::new();
    for entry in fs::read_dir(path).map_err(Error::at(path))? {
        let entry = entry.map_err(Error::at(path))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let kind = entry.file_type().map_err(Error::at(path))?;
        entries.push(FolderEntry { name, kind });
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}
