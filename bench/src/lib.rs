//! Load tests for floodway, and comparisons with its peers.

pub mod compare;
pub mod demo;
pub mod disk;
pub mod engine;
mod figures;
pub mod load;
mod messages;
mod options;
pub mod peers;
mod report;
mod spool;
pub mod time;
mod traffic;

use options::{Machine, amount, length};
