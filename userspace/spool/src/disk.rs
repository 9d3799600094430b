//! The spool's files: a locked directory, a folder in it for each queue, and that queue's cursor and segments.

pub mod directory;
pub mod files;
pub mod folder;
pub mod page_cache;
pub mod segment;
