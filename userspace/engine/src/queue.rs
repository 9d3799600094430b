//! Where messages wait, and what decides which leaves next, how fast, and when no more may enter.

mod arbiter;
mod chains;
mod gate;
mod pace;
mod round_robin;
mod thresholds;
mod unranked;

pub use chains::QUANTUM;
pub use gate::{Gate, GateCandidate, GateVerdict, LANES, MAIN_LANE, Origin};
pub use pace::PaidUntil;
pub use thresholds::floor;
pub use unranked::UnrankedPace;

pub(crate) use arbiter::{Arbiter, SendGrant};
pub(crate) use chains::Chains;
pub(crate) use pace::{Pace, new_paid_until};
pub(crate) use round_robin::{RingNode, RoundRobin};
pub(crate) use thresholds::Thresholds;
