//! Load tests for floodway, and comparisons with its peers.

pub mod accept;
pub mod compare;
pub mod cpus;
pub mod demo;
pub mod disk;
pub mod engine;
mod figures;
pub mod load;
mod messages;
mod options;
pub mod peers;
mod report;
mod results;
mod spool;
pub mod time;
mod traffic;
