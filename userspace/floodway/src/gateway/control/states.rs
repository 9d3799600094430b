//! Whether each backend is up, and since when it is not.

use crate::gateway::destinations::Condition;
use crate::stats;
use std::net::SocketAddr;
use std::time::Instant;

/// The most unreachable addresses that are named for one backend.
const NAMED: usize = 16;

#[derive(Clone, Default)]
struct State {
    /// The latest cause, and when it went down.
    down: Option<(String, Instant)>,
    unreachable: Vec<(SocketAddr, &'static str)>,
    /// What the log has last said of both.
    logged_down: Option<String>,
    logged_unreachable: Vec<SocketAddr>,
}

pub(super) struct States(Vec<State>);

impl States {
    pub(super) fn new(backends: usize) -> Self {
        Self(vec![State::default(); backends])
    }

    /// Takes all that is known of a backend now. The first cause counts.
    pub(super) fn update(&mut self, backend: usize, conditions: impl Iterator<Item = Condition>) {
        let state = &mut self.0[backend];
        let mut cause = None;
        state.unreachable.clear();
        for condition in conditions {
            cause = cause.or(condition.down);
            state.unreachable.extend(condition.unreachable);
        }
        state.unreachable.sort_unstable();
        state.unreachable.dedup_by_key(|(address, _)| *address);
        state.unreachable.truncate(NAMED);
        let since = state.down.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        state.down = cause.map(|cause| (cause, since));
    }

    pub(super) fn fill_in(&self, index: usize, backend: &mut stats::Backend) {
        let State { down, unreachable, .. } = &self.0[index];
        backend.up = down.is_none();
        backend.down_reason = down.as_ref().map(|(cause, _)| cause.clone());
        backend.down_seconds = down.as_ref().map(|(_, since)| since.elapsed().as_secs_f64());
        let row = |&(address, reason): &(SocketAddr, &str)| stats::Unreachable { address, reason: reason.into() };
        backend.unreachable = unreachable.iter().map(row).collect();
    }

    /// Gives the lines that the log has yet to get, each with whether it is a warning.
    pub(super) fn changes(&mut self, backend: usize, name: &str) -> Vec<(bool, String)> {
        let state = &mut self.0[backend];
        let mut lines = Vec::new();
        let cause = state.down.as_ref().map(|(cause, _)| cause.clone());
        if std::mem::replace(&mut state.logged_down, cause.clone()) != cause {
            lines.push(match &cause {
                Some(cause) => (true, format!("{name:?} is down, and its messages wait: {cause}")),
                None => (false, format!("{name:?} is up")),
            });
        }
        // A backend that is down has said enough.
        if cause.is_none() {
            let now = state.unreachable.iter().map(|(address, _)| *address).collect();
            let before = std::mem::replace(&mut state.logged_unreachable, now);
            let new = state.unreachable.iter().filter(|(address, _)| !before.contains(address));
            lines.extend(new.map(|(address, cause)| (true, format!("{name:?}: messages for {address} wait: {cause}"))));
            let over = before.iter().filter(|address| !state.logged_unreachable.contains(address));
            lines.extend(over.map(|address| (false, format!("{name:?}: messages for {address} no longer wait"))));
        }
        lines
    }
}
