//! The lock on the spool's folder, which counts only while that folder is at its path.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::Error;
use crate::folder::{self, Identity};
use crate::panics::lock;

pub struct Lock {
    folder: File,
    identity: Identity,
}

impl Lock {
    /// Creates the folder if need be. The lock is on the folder itself, so it needs no room on the disk.
    pub fn take(directory: &Path) -> Result<Self, Error> {
        let folder = folder::create(directory).and_then(|()| File::open(directory)).map_err(Error::at(directory))?;
        let identity = Identity::of(&folder.metadata().map_err(Error::at(directory))?);
        match folder.try_lock() {
            Ok(()) => Ok(Self { folder, identity }),
            Err(TryLockError::WouldBlock) => Err(Error::Held(directory.into())),
            Err(TryLockError::Error(cause)) => Err(Error::at(directory)(cause)),
        }
    }

    /// The inner error says why there is no folder, if the disk may yet allow one.
    pub fn take_if_possible(directory: &Path) -> Result<io::Result<Self>, Error> {
        use ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        let may_pass = |kind| matches!(kind, PermissionDenied | QuotaExceeded | ReadOnlyFilesystem | StorageFull);
        // A folder that cannot be looked for may hold a backlog.
        let is_absent = || matches!(directory.try_exists(), Ok(false));
        match Self::take(directory) {
            Err(Error::Io { cause, .. }) if may_pass(cause.kind()) && is_absent() => Ok(Err(cause)),
            taken => taken.map(Ok),
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child process, between fork and exec, shares the descriptor.
        let _ = self.folder.unlock();
    }
}

pub struct Hold {
    pub directory: PathBuf,
    lock: Mutex<Option<Lock>>,
}

impl Hold {
    pub fn new(directory: &Path, lock: Option<Lock>) -> Self {
        Self { directory: directory.into(), lock: Mutex::new(lock) }
    }

    /// Whether the folder at the path is ours. If not, it may be another gateway's, and nothing in it may change.
    pub fn is_held(&self) -> io::Result<bool> {
        let identity = lock(&self.lock).as_ref().map(|it| it.identity);
        identity.map_or(Ok(false), |it| it.is_at(&self.directory))
    }

    pub fn replace(&self, new: Option<Lock>) {
        let old = std::mem::replace(&mut *lock(&self.lock), new);
        // Letting go can touch the disk, so it comes after the mutex is free.
        drop(old);
    }
}
