//! floodway's swept batches on disk. `docs/spool-format.md` describes the files and what they guarantee.
//!
//! A gateway opens a [`Spool`], and its workers send it an engine's requests through a [`Handle`]. [`list`] looks
//! into a spool from outside, whether or not a gateway holds it.

mod catalog;
mod error;
mod folder;
mod format;
mod health;
mod hold;
mod inventory;
mod ledger;
mod listing;
mod loss;
mod panics;
mod reader;
mod retake;
mod segment;
mod spool;
mod survey;
mod threads;
mod writer;

pub use error::{Damage, Error};
pub use listing::{Listing, Message, list};
pub use spool::{Backlog, Found, Handle, MIN_SIZE, Queue, Spool};
