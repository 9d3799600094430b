//! What `rate = "auto"` has learned of a backend or a server.

use floodway_engine::PaceReport;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    pub state: PaceState,
    /// While it is open, what it was last limited to, if it ever was.
    pub per_second: Option<f64>,
    /// A running mean.
    pub reply_seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PaceState {
    /// It keeps up, so nothing is held back.
    Open,
    Limited,
    /// No replies are seen, so its rate is fixed.
    Unanswered,
}

impl From<PaceReport> for Pace {
    fn from(report: PaceReport) -> Self {
        let state = match report.state {
            floodway_engine::PaceState::Open => PaceState::Open,
            floodway_engine::PaceState::Limited => PaceState::Limited,
            floodway_engine::PaceState::Unanswered => PaceState::Unanswered,
        };
        Self { state, per_second: report.rate.map(f64::round), reply_seconds: report.reply_time }
    }
}
