//! `floodway check`: the settings in effect, and what is worth knowing about the rules.

use crate::output::{list, print, table};
use floodway::config::{Ingress, show_rate};
use floodway::{Config, Result};
use floodway_engine::rules::hidden_rules;
use floodway_engine::settings::{Backend, any_address};
use floodway_engine::{FRAME_SIZE, Inhibit, PerDirection};
use ipnet::IpNet;
use std::path::Path;

pub fn run(path: &Path) -> Result<()> {
    let config = Config::load(path)?;
    let settings = &config.settings;
    let mut parts = vec![general(&config)];
    parts.extend((0..settings.backends.len()).map(|index| backend(&config, index)));
    if !settings.sources.is_empty() {
        let rows = settings
            .sources
            .iter()
            .map(|source| [source.name.clone(), source.weight.to_string(), networks(&source.from)]);
        parts.push(table(
            ["source", ">weight", "from"],
            rows.chain([["(unnamed)".into(), "1".into(), "all others".into()]]),
        ));
    }
    let priority = |at: usize| settings.priorities[at].name.clone();
    let rules = config.rules.list().iter().enumerate();
    let rows = rules.map(|(at, rule)| [rule.name.clone(), priority(rule.priority), config.rules.written(at).join(" ")]);
    let default = ["(no rule)".into(), priority(config.rules.default_priority()), String::new()];
    parts.push(table(["rule", "priority", "conditions"], rows.chain([default])));
    let warnings = warnings(&config);
    parts.extend((!warnings.is_empty()).then_some(warnings));
    print(&parts.join("\n"))
}

fn networks(networks: &[IpNet]) -> String {
    if any_address().iter().all(|all| networks.contains(all)) { "any address".into() } else { list(networks) }
}

fn general(config: &Config) -> String {
    let settings = &config.settings;
    let frames: u32 = settings.backends.iter().map(|backend| backend.frames).sum();
    let size = |bytes: u64| bytesize::ByteSize(bytes).display().iec().to_string();
    let lower = |value: &dyn std::fmt::Debug| format!("{value:?}").to_lowercase();
    let mut lines = vec![
        format!(
            "terminals: on {}, from {}, rate {}",
            match &config.ingress {
                Ingress::Interface(name) => name.clone(),
                Ingress::Listen(address) => format!("a socket at {address}"),
            },
            networks(&settings.from),
            show_rate(settings.terminals_rate)
        ),
        format!(
            "pool:      {frames} frames ({}), and the RX rings' on top",
            size(u64::from(frames) * FRAME_SIZE as u64)
        ),
        format!(
            "workers:   {}, XDP mode {}, {} ties",
            config.cpus.as_ref().map_or("on CPUs chosen at start".into(), |cpus| format!("on CPUs {}", list(cpus))),
            lower(&config.xdp_mode),
            lower(&settings.tie_break)
        ),
        format!("control:   {}", config.socket.as_deref().unwrap_or(Path::new("no socket")).display()),
    ];
    lines.extend(config.metrics.map(|address| format!("metrics:   http://{address}/metrics")));
    if config.sweeps() {
        let directory = config.spool_directory.display();
        let most = size(config.spool_size);
        let policy = settings.sweep;
        lines.push(format!(
            "sweep:     to {directory}, up to {most}; every {:?}, limit {}, keep {}",
            policy.interval, policy.limit, policy.keep
        ));
    }
    lines.join("\n") + "\n"
}

fn backend(config: &Config, index: usize) -> String {
    let place = config.kinds.describe(index);
    let backend = &config.settings.backends[index];
    let priorities = &config.settings.priorities;
    let Backend { name, frames, .. } = backend;
    let rows = priorities.iter().zip(&backend.inhibit).map(|(priority, inhibit)| {
        let PerDirection { receive, transmit } =
            inhibit.map(|Inhibit { start, release }| format!("{start} / {release}"));
        let max_age = priority.max_age.map_or("-".into(), |age| humantime::format_duration(age).to_string());
        let min_share = if priority.min_share > 0.0 {
            format!("{}%", (priority.min_share * 1e6).round() / 1e4)
        } else {
            "-".into()
        };
        [priority.name.clone(), receive, transmit, max_age, min_share, if priority.sweep { "yes" } else { "no" }.into()]
    });
    format!(
        "backend {name}: {place}, UDP ports {} of {}, rate {}\n{frames} frames, with a floor of {} for each priority; inhibit as start / release, in idle frames\n{}",
        list(&backend.ports),
        if config.kinds.is_host_only(index) { "this host's addresses".into() } else { networks(&backend.to) },
        show_rate(backend.rate),
        floodway_engine::floor(*frames, priorities.len()),
        table(["priority", ">receive inhibit", ">transmit inhibit", ">max_age", ">min_share", "sweep"], rows)
    )
}

fn warnings(config: &Config) -> String {
    let rules = config.rules.list();
    let hidden = |(later, earlier): (usize, usize)| {
        format!(
            "warning: the rule {:?} is hidden by the earlier rule {:?}, and never matches\n",
            rules[later].name, rules[earlier].name
        )
    };
    let mut text: String = hidden_rules(rules).into_iter().map(hidden).collect();
    let beyond = &rules[config.rules.compile().xdp_rules()..];
    if !beyond.is_empty() {
        text += &format!(
            "warning: XDP cannot decide these rules within its steps, so in a flood it sheds only what an earlier rule matches: {}\n",
            list(beyond.iter().map(|rule| &rule.name))
        );
    }
    text
}
