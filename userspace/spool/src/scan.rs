//! Finding what is on disk without changing a byte: in a segment, a queue and a whole spool.

pub mod listing;
pub mod queue;
mod segment;
pub mod spool;
