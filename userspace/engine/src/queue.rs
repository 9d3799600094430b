//! Where messages wait, and what decides which leaves next, how fast, and when no more may enter.

mod arbiter;
mod chains;
mod gate;
mod pace;
mod round_robin;
mod thresholds;

pub use chains::QUANTUM;
pub use gate::{Gate, GateCandidate, GateVerdict, LANES, MAIN_LANE, Origin};
pub use thresholds::floor;

pub(crate) use arbiter::{Arbiter, SendGrant};
pub(crate) use chains::Chains;
pub(crate) use pace::{Pace, PaidUntil};
pub(crate) use thresholds::Thresholds;
