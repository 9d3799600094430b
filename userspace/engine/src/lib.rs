//! floodway's pool, chains, rules, thresholds, arbiter, pace, sweep policy and account.
//!
//! Nothing here does I/O, reads a clock or starts a thread. Frames and time (nanoseconds since 1970) are arguments,
//! so the gateway, `replay`, the simulations and the benchmark all drive the same [`Worker`].

mod account;
mod arbiter;
pub mod batch;
mod chains;
mod checksum;
mod class;
mod classify;
mod engine;
mod envelope;
mod frame;
mod gate;
mod handoff;
mod idle;
mod pace;
mod packet;
mod pool;
mod prefix;
mod route;
pub mod rules;
pub mod settings;
mod spooled;
mod thresholds;
mod tray;
mod turns;
mod worker;

pub use account::{Account, Holder, Reason, Snapshot, SourceAccount};
pub use chains::QUANTUM;
pub use checksum::finish_checksum;
pub use class::{BUCKETS, Direction, MAX_BACKENDS, MAX_PRIORITIES, MAX_SOURCES, members, set_of};
pub use engine::{Engine, Loss, long_reserve};
pub use envelope::{Envelope, LinkHeader, NO_LINK};
pub use frame::{FRAME_SIZE, Frame, HEADROOM, MAX_MESSAGE, Memory, Message};
pub use gate::{Candidate, Gate, LANES, LaneSet, MAIN_LANE, Origin, Verdict};
pub use pace::Rate;
pub use packet::{NoMessage, Packet};
pub use pool::Frames;
pub use route::{Passed, Router, Steer};
pub use thresholds::{Inhibit, floor};
pub use tray::Tray;
pub use worker::{Layout, MAX_WORKERS, Worker};

/// How many messages are received, or sent, at a time.
pub const BATCH: usize = 64;
