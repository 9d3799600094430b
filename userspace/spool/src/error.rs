//! What stops a spool from opening or closing.

use std::io;
use std::path::{Path, PathBuf};

use crate::MIN_SIZE;
use crate::format::VERSION;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {path:?} for the spool: {cause}; check sweep.directory, its owner and its disk")]
    Io { path: PathBuf, cause: io::Error },
    #[error("another gateway holds the spool {0:?}; stop it, or choose another sweep.directory")]
    Held(PathBuf),
    #[error("{0:?} holds messages of another run; restart the gateway to deliver them, or move them away")]
    Foreign(PathBuf),
    #[error(
        "{path:?} has spool format {version}, and this floodway reads formats up to {VERSION}; use a newer floodway"
    )]
    Version { path: PathBuf, version: u32 },
    #[error("a spool of {0} bytes is too small; set sweep.max_size to at least {MIN_SIZE} bytes")]
    TooSmall(u64),
    #[error("two queues would share {0:?}; give each backend and priority its own name")]
    Duplicate(PathBuf),
    #[error("the disk under {0:?} did not finish in time; batches that it had not yet synced may be lost")]
    Stalled(PathBuf),
    #[error("the thread {thread} of the spool {path:?} panicked: {message}; this is a bug in floodway")]
    Panicked { path: PathBuf, thread: String, message: String },
}

impl Error {
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }

    /// For a log line that names the spool itself.
    pub(crate) fn into_cause(self) -> io::Error {
        match self {
            Self::Io { cause, .. } => cause,
            other => io::Error::other(other),
        }
    }
}
