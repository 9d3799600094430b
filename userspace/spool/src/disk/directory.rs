//! The lock on the spool's folder, which counts only while that folder is at its path.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::files::{self, FileId};
use crate::Error;
use crate::mutex::lock;

pub struct DirectoryLock {
    folder: File,
    file_id: FileId,
}

impl DirectoryLock {
    /// Creates the folder if need be. The lock is on the folder itself, so it needs no room on the disk.
    pub fn take(directory: &Path) -> Result<Self, Error> {
        files::create_directory(directory).map_err(Error::at(directory))?;
        let folder = File::open(directory).map_err(Error::at(directory))?;
        let file_id = FileId::of(&folder.metadata().map_err(Error::at(directory))?);
        match folder.try_lock() {
            Ok(()) => Ok(Self { folder, file_id }),
            Err(TryLockError::WouldBlock) => Err(Error::Held(directory.into())),
            Err(TryLockError::Error(cause)) => Err(Error::at(directory)(cause)),
        }
    }

    /// The inner error says why there is no folder, if the disk may yet allow one.
    pub fn take_if_possible(directory: &Path) -> Result<io::Result<Self>, Error> {
        use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let is_temporary = |kind| matches!(kind, PermissionDenied | QuotaExceeded | ReadOnlyFilesystem | StorageFull);
        // A folder that cannot be looked for may hold a backlog.
        let is_absent = || matches!(directory.try_exists(), Ok(false));
        match Self::take(directory) {
            Err(Error::Io { cause, .. }) if is_temporary(cause.kind()) && is_absent() => Ok(Err(cause)),
            taken => taken.map(Ok),
        }
    }
}

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        // Closing is not enough while a child process, between fork and exec, shares the descriptor.
        let _ = self.folder.unlock();
    }
}

/// The spool's path, and the lock on the folder that was last found there.
pub struct SpoolDirectory {
    pub path: PathBuf,
    lock: Mutex<Option<DirectoryLock>>,
}

impl SpoolDirectory {
    pub fn new(directory: &Path, lock: Option<DirectoryLock>) -> Self {
        Self { path: directory.into(), lock: Mutex::new(lock) }
    }

    /// Whether the folder at the path is ours. If not, it may be another gateway's, and nothing in it may change.
    pub fn is_locked(&self) -> io::Result<bool> {
        let file_id = lock(&self.lock).as_ref().map(|it| it.file_id);
        file_id.map_or(Ok(false), |it| it.is_at(&self.path))
    }

    pub fn set_lock(&self, new: Option<DirectoryLock>) {
        let old = std::mem::replace(&mut *lock(&self.lock), new);
        // Unlocking can touch the disk, so it comes after the mutex is free.
        drop(old);
    }
}
