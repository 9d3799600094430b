//! Whether each backend is up, and since when it is not.

use super::drop_log::LogLine;
use crate::stats;
use crate::transport::BackendStatus;
use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Instant;

/// The most unreachable addresses that are named for one backend.
const NAMED: usize = 16;

#[derive(Clone, Default)]
struct BackendState {
    /// The latest cause, and when it went down.
    down: Option<(String, Instant)>,
    unreachable: Vec<(SocketAddr, &'static str)>,
    servers: Vec<stats::Server>,
    pace: Option<stats::Pace>,
    is_starting: bool,
    /// What the log has last said of these.
    logged_servers: HashMap<String, String>,
    logged_down: Option<String>,
    logged_unreachable: Vec<SocketAddr>,
    logged_unanswered: HashSet<String>,
}

impl BackendState {
    fn server_changes(&mut self, name: &str) -> Vec<LogLine> {
        let mut lines = Vec::new();
        let mut logged = std::mem::take(&mut self.logged_servers);
        for stats::Server { address, down_reason, .. } in &self.servers {
            let before = logged.remove(address);
            match down_reason {
                None if before.is_some() => lines.push(LogLine::Info(format!("{name:?}: {address} is up"))),
                None => {}
                Some(cause) => {
                    if before.as_ref() != Some(cause) && cause != stats::Server::UNCHECKED {
                        lines.push(LogLine::Warning(format!("{name:?}: {address} is down: {cause}")));
                    }
                    self.logged_servers.insert(address.clone(), cause.clone());
                }
            }
        }
        lines
    }

    /// For the backend and its servers, where the rate is learned and no replies come.
    fn answer_changes(&mut self, name: &str) -> Vec<LogLine> {
        let own = self.pace.map(|pace| (format!("{name:?}"), pace, self.down.is_none()));
        let of_server = |it: &stats::Server| Some((format!("{name:?}: {}", it.address), it.pace?, it.up));
        let mut before = std::mem::take(&mut self.logged_unanswered);
        let mut lines = Vec::new();
        for (subject, pace, is_up) in own.into_iter().chain(self.servers.iter().filter_map(of_server)) {
            let was_logged = before.remove(&subject);
            match pace.per_second.filter(|_| pace.state == stats::PaceState::Unanswered) {
                Some(_) if was_logged => _ = self.logged_unanswered.insert(subject),
                Some(rate) if is_up => {
                    lines.push(LogLine::Warning(format!(
                        "{subject} is not seen to answer, so its rate cannot be learned and is {rate}/s for now; \
                         if it never answers, or its replies go another way, set `rate` to what it can take"
                    )));
                    self.logged_unanswered.insert(subject);
                }
                None if was_logged => lines.push(LogLine::Info(format!("{subject} answers, and its rate is learned"))),
                _ => {}
            }
        }
        lines
    }
}

pub(super) struct BackendStates(Vec<BackendState>);

impl BackendStates {
    pub(super) fn new(backends: usize) -> Self {
        Self(vec![BackendState::default(); backends])
    }

    /// Takes all that is known of a backend now. The first cause counts.
    pub(super) fn update(&mut self, backend: usize, statuses: impl Iterator<Item = BackendStatus>) {
        let state = &mut self.0[backend];
        let mut cause = None;
        state.unreachable.clear();
        for status in statuses {
            cause = cause.or(status.down);
            state.unreachable.extend(status.unreachable);
            state.servers = status.servers;
            state.pace = status.pace;
            state.is_starting = status.is_starting;
        }
        state.unreachable.sort_unstable();
        state.unreachable.dedup_by_key(|(address, _)| *address);
        state.unreachable.truncate(NAMED);
        let since = state.down.as_ref().map_or_else(Instant::now, |(_, since)| *since);
        state.down = cause.map(|cause| (cause, since));
    }

    pub(super) fn fill_in(&self, index: usize, backend: &mut stats::Backend) {
        let BackendState { down, unreachable, servers, pace, .. } = &self.0[index];
        backend.set_pace(*pace);
        backend.set_servers(servers.clone());
        backend.up = down.is_none();
        backend.down_reason = down.as_ref().map(|(cause, _)| cause.clone());
        backend.down_seconds = down.as_ref().map(|(_, since)| since.elapsed().as_secs_f64());
        let row = |&(address, reason): &(SocketAddr, &str)| stats::Unreachable { address, reason: reason.into() };
        backend.unreachable = unreachable.iter().map(row).collect();
    }

    /// Gives the lines that the log has yet to get.
    pub(super) fn changes(&mut self, backend: usize, name: &str) -> Vec<LogLine> {
        let state = &mut self.0[backend];
        if state.is_starting {
            return Vec::new();
        }
        let mut lines = state.server_changes(name);
        lines.extend(state.answer_changes(name));
        let cause = state.down.as_ref().map(|(cause, _)| cause.clone());
        if std::mem::replace(&mut state.logged_down, cause.clone()) != cause {
            lines.push(match &cause {
                Some(cause) => LogLine::Warning(format!("{name:?} is down, and its messages wait: {cause}")),
                None => LogLine::Info(format!("{name:?} is up")),
            });
        }
        // A backend that is down has said enough.
        if cause.is_none() {
            let now = state.unreachable.iter().map(|(address, _)| *address).collect();
            let before = std::mem::replace(&mut state.logged_unreachable, now);
            let new = state.unreachable.iter().filter(|(address, _)| !before.contains(address));
            lines.extend(
                new.map(|(address, cause)| LogLine::Warning(format!("{name:?}: messages for {address} wait: {cause}"))),
            );
            let over = before.iter().filter(|address| !state.logged_unreachable.contains(address));
            lines.extend(over.map(|address| LogLine::Info(format!("{name:?}: messages for {address} no longer wait"))));
        }
        lines
    }
}
