//! `floodway check`: the settings in effect, and what is worth knowing about the rules.

use crate::output::{list, print, table};
use floodway::config::{Ingress, RuleSet, show_rate};
use floodway::{Config, Result, RuleHits};
use floodway_engine::rules::{Condition, Key, hidden_rules};
use floodway_engine::settings::{Backend, any_address};
use floodway_engine::{FRAME_SIZE, Inhibit, PerDirection};
use ipnet::IpNet;
use std::path::Path;

const DNS_PORT: u16 = 53;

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
    let rules = RuleHits::rows(&config, std::iter::repeat(0));
    parts.push(crate::rules::tables(&rules, ["rule", "priority", "conditions"], |name, action, rule| {
        [name, action, rule.conditions.join(" ")]
    }));
    let warnings: String = config.rules.sets().iter().flat_map(|set| warnings(&config, set)).collect();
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
    let priorities = &backend.priorities;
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

fn warnings(config: &Config, set: &RuleSet) -> Vec<String> {
    let rules = set.list();
    let mut warnings = Vec::new();
    // To take a preset's rule's place is what a backend's own are for.
    for (later, earlier) in hidden_rules(rules).into_iter().filter(|&(later, _)| !set.written(later).is_from_preset) {
        let [later, earlier] = [&rules[later].name, &rules[earlier].name];
        warnings.push(format!("the rule {later:?} is hidden by the earlier rule {earlier:?}, and never matches"));
    }
    let beyond = &rules[set.compile().xdp_rules()..];
    if !beyond.is_empty() {
        warnings.push(format!(
            "XDP cannot decide these rules within its steps, so in a flood it sheds only what an earlier rule matches: {}",
            list(beyond.iter().map(|rule| &rule.name))
        ));
    }
    let backends = || set.backends().iter().map(|backend| &config.settings.backends[backend]);
    if backends().all(|backend| backend.ports == [DNS_PORT]) {
        let mistaken = rules.iter().filter(|rule| rule.conditions.iter().any(searches_for_dot));
        let advice = "searches for a dot, but a name in a DNS message has none; use `dns_zone`";
        warnings.extend(mistaken.map(|rule| format!("the rule {:?} {advice}", rule.name)));
    }
    let whose = list(backends().map(|backend| format!("{:?}", backend.name)));
    let place = if config.rules.sets().len() > 1 { format!("for {whose}, ") } else { String::new() };
    warnings.into_iter().map(|warning| format!("warning: {place}{warning}\n")).collect()
}

fn searches_for_dot(condition: &Condition) -> bool {
    matches!(&condition.key, Key::Contains { text, .. } if text.contains(&b'.') && text.iter().all(u8::is_ascii_graphic))
}
