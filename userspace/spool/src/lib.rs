//! floodway's swept batches on disk. `docs/spool-format.md` describes the files and what they guarantee.
//!
//! A gateway opens a [`Spool`], and its workers send it an engine's requests through a [`Handle`]. [`list`] looks
//! into a spool from outside, whether or not a gateway holds it.

// From the bottom up: `format` is the bytes, `disk` the files, `scan` finds what they hold, `shared` is the state of
// an open spool, `threads` does its I/O, and `spool` opens and closes it.
mod damage;
mod disk;
mod error;
mod format;
mod handle;
mod mutex;
mod recovery;
mod scan;
mod shared;
mod spool;
mod threads;

pub use damage::Damage;
pub use error::Error;
pub use handle::Handle;
pub use recovery::{Backlog, RecoveredSpool};
pub use scan::listing::{Listing, StoredMessage, list};
pub use spool::{Queue, Spool};

/// The least `max_size`: room for a few full batches.
pub const MIN_SIZE: u64 = 1 << 20;
