//! `floodway health`: one line and an exit status, for keepalived or a BGP speaker.

use crate::output::{list, print};
use crate::show;
use floodway::Request;
use floodway::config::plain;
use floodway::stats::{Backend, Stats};
use floodway::{Error, Result};
use std::path::Path;
use std::process::ExitCode;

pub fn run(socket: &Path, backend: Option<&str>) -> Result<ExitCode> {
    let verdict = Request::Stats.send::<Stats>(socket).and_then(|stats| judge(&stats, backend));
    let (line, status) = match verdict {
        Ok(line) => (format!("healthy: {line}"), ExitCode::SUCCESS),
        Err(cause) => (format!("unhealthy: {cause}"), ExitCode::FAILURE),
    };
    print(&(plain(&line) + "\n")).map(|()| status)
}

fn judge(stats: &Stats, name: Option<&str>) -> Result<String> {
    let chosen: Vec<&Backend> = stats.backends.iter().filter(|it| name.is_none_or(|name| it.name == name)).collect();
    if let Some(name) = name.filter(|_| chosen.is_empty()) {
        let known: Vec<&String> = stats.backends.iter().map(|backend| &backend.name).collect();
        return Err(Error::Failure(format!("there is no backend named {name:?}; use one of {known:?}")));
    }
    let down = chosen.iter().filter_map(|backend| Some(format!("{:?} is {}", backend.name, show::down(backend)?)));
    let faults: Vec<String> = not_steering(stats).into_iter().chain(down).collect();
    if !faults.is_empty() {
        return Err(Error::Failure(faults.join("; ")));
    }
    Ok(list(chosen.iter().map(|backend| format!("{:?} is up", backend.name))))
}

fn not_steering(stats: &Stats) -> Option<String> {
    match stats.interfaces.first() {
        _ if stats.steering => None,
        Some(terminals) if !terminals.carrier => Some(format!("{:?} is gone or has no carrier", terminals.name)),
        _ => Some("the gateway is stopping".into()),
    }
}
