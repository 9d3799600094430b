//! The account, for people.

use crate::output::{list, print, print_json, table};
use floodway::Result;
use floodway::config::plain;
use floodway::stats::{Backend, Flow, Interface, Pace, PaceState, Reasons, Server, Stats, Unreachable};
use std::time::Duration;

pub fn stats(stats: &Stats, json: bool) -> Result<()> {
    if json {
        return print_json(stats);
    }
    let mut parts: Vec<String> = stats.backends.iter().flat_map(backend).collect();
    if !stats.workers.is_empty() {
        let rows = stats.workers.iter().enumerate().map(|(index, worker)| {
            let [received, collected, sent] =
                [worker.received, worker.collected, worker.sent].map(|count| count.to_string());
            [
                index.to_string(),
                worker.cpu.to_string(),
                received,
                collected,
                sent,
                seconds(worker.busy_seconds),
                list(&worker.backends),
            ]
        });
        parts.push(table(["worker", ">cpu", ">received", ">collected", ">sent", ">busy", "engines"], rows));
    }
    let passed = if stats.passed.is_empty() { "none".into() } else { reasons(&stats.passed) };
    let mut host = format!("passed unranked: {passed}\n");
    if !stats.policed.is_empty() {
        host += &format!("unranked, and dropped beyond the pace: {}\n", reasons(&stats.policed));
    }
    host += &format!("dropped by the kernel: {}\n", stats.kernel_dropped);
    if !stats.interfaces.is_empty() {
        let drops = stats.interfaces.iter().map(|it| format!("{} on {}", it.nic_dropped, plain(&it.name)));
        host += &format!("dropped by the NICs: {}\n", list(drops));
    }
    host.extend(stats.interfaces.iter().flat_map(unranked).map(|fault| plain(&fault) + "\n"));
    parts.push(host);
    print(&parts.join("\n"))
}

fn reasons(counts: &Reasons) -> String {
    list(counts.iter().map(|(reason, count)| format!("{count} {reason}")))
}

pub fn seconds(seconds: f64) -> String {
    format!("{:.1?}", Duration::from_secs_f64(seconds))
}

/// For a backend that is down, how long and why.
pub fn down(backend: &Backend) -> Option<String> {
    Some(format!("down for {}: {}", seconds(backend.down_seconds?), backend.down_reason.as_ref()?))
}

/// The rate as it was set, and what has been learned.
pub fn rate(rate: &str, pace: Option<Pace>) -> String {
    let Some(Pace { state, per_second, reply_seconds }) = pace else { return rate.into() };
    let limit = match (state, per_second) {
        (PaceState::Open, _) => "keeps up".into(),
        (PaceState::Unanswered, Some(rate)) => format!("NO REPLIES, held at {rate}/s"),
        (_, Some(rate)) => format!("{rate}/s"),
        (_, None) => "being measured".into(),
    };
    let replies = reply_seconds.map_or(String::new(), |time| format!(", replies in {}", seconds(time)));
    format!("{rate} ({limit}{replies})")
}

pub fn server_state(server: &Server) -> String {
    let state = match server.down_seconds.zip(server.down_reason.as_ref()) {
        Some((time, cause)) => format!("down for {}: {}", seconds(time), plain(cause)),
        None => "up".into(),
    };
    if server.paused { format!("paused, {state}") } else { state }
}

/// The ways in which an interface's traffic goes unranked. The log has the remedies.
pub fn unranked(Interface { name, all_passed, unseen, .. }: &Interface) -> Vec<String> {
    let passed = all_passed.as_ref().map(|reason| format!("{name} passes all unranked ({reason})"));
    passed.into_iter().chain(unseen.then(|| format!("{name} has traffic that XDP does not see"))).collect()
}

fn backend(backend: &Backend) -> Vec<String> {
    let Backend { name, idle, frames, .. } = backend;
    let own_rate = rate(&backend.rate, backend.pace);
    let mut text = format!(
        "{name}: rate {own_rate}{}, {idle} of {frames} frames idle\n",
        if backend.paused { ", paused" } else { "" }
    );
    if let Some(down) = down(backend) {
        text += &format!("{}\n", plain(&down));
    }
    for Unreachable { address, reason } in &backend.unreachable {
        text += &format!("messages for {address} wait: {reason}\n");
    }
    if let Some(age) = backend.swept_age() {
        let swept: u64 = backend.priorities.iter().map(|priority| priority.receive.swept).sum();
        let drain = backend.drain_seconds.map_or(String::new(), |drain| format!(", {} to drain", seconds(drain)));
        text += &format!("backlog on disk: {swept} messages, the oldest {} old{drain}\n", seconds(age));
    }
    let row = |name: &str, direction: &str, flow: &Flow| {
        let [offered, delivered, queued, swept, dropped] =
            [flow.offered, flow.delivered, flow.queued, flow.swept, flow.dropped_in_all()]
                .map(|count| count.to_string());
        let [p50, p99] = [flow.wait.p50_us, flow.wait.p99_us]
            .map(|micros| if flow.delivered > 0 { seconds(micros / 1e6) } else { "-".into() });
        let notes = reasons(&flow.dropped) + if flow.inhibited { " (inhibited now)" } else { "" };
        [name.to_owned(), direction.to_owned(), offered, delivered, queued, swept, dropped, p50, p99, notes]
    };
    let replied = backend.priorities.iter().filter(|priority| priority.transmit.offered > 0);
    let rows = backend.priorities.iter().map(|priority| row(&priority.name, "receive", &priority.receive));
    let rows = rows.chain(replied.map(|priority| row(&priority.name, "transmit", &priority.transmit)));
    let headings =
        ["priority", "direction", ">offered", ">delivered", ">queued", ">swept", ">dropped", ">wait p50", ">p99", ""];
    let mut parts = vec![text + &table(headings, rows)];

    if !backend.servers.is_empty() {
        let rows = backend.servers.iter().map(|server| {
            [
                server.address.clone(),
                rate(&server.rate, server.pace),
                server.sent.to_string(),
                server.resent.to_string(),
                server_state(server),
            ]
        });
        parts.push(table(["server", "rate", ">sent", ">resent", ""], rows));
    }
    if backend.sources.len() > 1 {
        let rows = backend.sources.iter().map(|source| {
            let [weight, served, waiting, refused] =
                [source.weight.into(), source.served, source.waiting, source.refused].map(|count| count.to_string());
            let highest = source
                .indicator
                .as_ref()
                .map_or(String::new(), |highest| format!("{} {}", highest.waiting, highest.priority));
            [source.name.clone().unwrap_or("(unnamed)".into()), weight, served, waiting, refused, highest]
        });
        parts.push(table(["source", ">weight", ">served", ">waiting", ">refused", "most urgent waiting"], rows));
    }
    if !backend.top_terminals.is_empty() {
        let rows = backend
            .top_terminals
            .iter()
            .map(|top| [top.address.to_string(), top.priority.clone(), top.waiting.to_string()]);
        parts.push(table(["terminal", "priority", ">waiting"], rows));
    }
    parts
}
