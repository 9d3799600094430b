//! Checks a config as it is written, and fills in its defaults.

use super::file::{self, File, distinct_names, missing};
use super::{Config, DEFAULT_SOCKET, Ingress, Rules, backends, priorities};
use crate::backend::KindKeys;
use crate::backend::handler::HandlerBackend;
use crate::parse::units::Name;
use crate::parse::{ParseError, ParseResult, ensure, within};
use floodway_engine::settings::{Settings, Source, SweepPolicy, TieBreak, any_address};
use floodway_engine::{MAX_BACKENDS, MAX_SOURCES, MAX_WORKERS, Rate};
use std::collections::{HashMap, HashSet};
use toml::Spanned;

/// `source` is the text that `file` was read from.
pub(super) fn resolve(file: File, kind_keys: &[KindKeys<'_>], source: &str) -> ParseResult<Config> {
    let table = file.terminals.as_ref().ok_or_else(|| missing("a [terminals] table"))?;
    let terminals = table.get_ref();
    let ingress = Ingress::resolve(table)?;
    let backend_names = distinct_names("backend", &file.backend, MAX_BACKENDS, file::Backend::name)?;
    if backend_names.is_empty() {
        return Err(missing("at least one [[backend]]"));
    }
    let priorities = priorities::resolve(&file)?;
    let (backends, kinds) = backends::resolve(&file, kind_keys, &ingress, &backend_names, &priorities)?;
    let rules = Rules::resolve(&file, &priorities, source)?;
    let advice =
        "steered messages skip the host's firewall, so [terminals] needs `from`: the terminals' networks, or [\"any\"]";
    let skips_firewall = kinds.iter().any(|kind| kind.terminates_udp() || kind.interface().is_some());
    let is_firewalled = ingress.interface().is_none() || !skips_firewall;
    let from = terminals.from.as_ref().map(|from| from.0.clone()).or_else(|| is_firewalled.then(any_address));
    let from = from.ok_or_else(|| ParseError::at(table, advice))?;
    if let (Ingress::Listen(address), Some(listen)) = (&ingress, &terminals.listen) {
        let served = backends.iter().any(|backend| backend.ports.contains(&address.port()));
        ensure(served, listen, "no backend has this port; add it to `udp_ports`, or leave `udp_ports` out")?;
    }
    let embedded = kinds.position::<HandlerBackend>().is_some();
    let settings = Settings {
        from,
        terminals_rate: terminals.rate.as_ref().map_or(Rate::Unlimited, |pace| pace.0),
        backends,
        sources: sources(&file.source)?,
        tie_break: if matches!(file.tie_break, Some(file::TieBreak::Random)) {
            TieBreak::Random
        } else {
            TieBreak::Weighted
        },
        hash_key: file.hash_key.unwrap_or_else(|| getrandom::u64().expect("Linux has getrandom")),
        sweep: sweep(&file.sweep)?,
    };
    if let Some(ring) = &file.pool.ring {
        ensure(ring.get_ref().is_power_of_two(), ring, "a ring's size is a power of two, like 16384")?;
    }
    if let Some(cpus) = &file.workers.cpus {
        let distinct = cpus.get_ref().iter().collect::<HashSet<_>>().len();
        let valid = distinct == cpus.get_ref().len() && (1..=MAX_WORKERS).contains(&distinct);
        ensure(valid, cpus, format!("list 1 to {MAX_WORKERS} CPUs, each once"))?;
    }
    if let Some(socket) = &file.control.socket {
        ensure((1..108).contains(&socket.get_ref().0.as_os_str().len()), socket, "a socket's path has 1 to 107 bytes")?;
    }
    if let Some(size) = &file.sweep.max_size {
        ensure(
            size.get_ref().0 >= floodway_spool::MIN_SIZE,
            size,
            "the spool needs at least \"1 MiB\"; give the size with its unit",
        )?;
    }
    Ok(Config {
        path: None,
        settings,
        rules,
        fixed_hash_key: file.hash_key.is_some(),
        ingress,
        xdp_mode: terminals.xdp_mode,
        zero_copy: terminals.zero_copy,
        kinds,
        ring: within(&file.pool.ring, 256..=1 << 18)?,
        cpus: file.workers.cpus.map(Spanned::into_inner),
        busy_poll: file.workers.busy_poll.unwrap_or(true),
        socket: file
            .control
            .socket
            .map(|socket| socket.into_inner().0)
            .or_else(|| (!embedded).then(|| DEFAULT_SOCKET.into())),
        metrics: file.control.metrics.map(|address| address.0),
        spool_directory: file.sweep.directory.map_or("/var/lib/floodway".into(), |directory| directory.0),
        spool_size: file.sweep.max_size.map_or(10 << 30, |size| size.get_ref().0),
    })
}

fn sources(tables: &[Spanned<file::Source>]) -> ParseResult<Vec<Source>> {
    let mut sources = Vec::new();
    let mut owners = HashMap::new();
    let names = distinct_names("source", tables, MAX_SOURCES, |source| Ok(Name::in_place(&source.get_ref().name)))?;
    for (name, table) in names.into_iter().zip(tables) {
        let file::Source { from, weight, .. } = table.get_ref();
        for net in &from.get_ref().0 {
            if let Some(other) = owners.insert(net, name.clone()) {
                return Err(ParseError::at(
                    from,
                    format!("{net} is in the source {other:?} too; keep it in one of them"),
                ));
            }
        }
        sources.push(Source { name, from: from.get_ref().0.clone(), weight: within(weight, 1..=1000)?.unwrap_or(1) });
    }
    Ok(sources)
}

fn sweep(table: &file::Sweep) -> ParseResult<SweepPolicy> {
    let default = SweepPolicy::default();
    let limit = within(&table.limit, 1..=1 << 24)?.unwrap_or(default.limit);
    let keep = within(&table.keep, 0..=limit)?.unwrap_or(default.keep.min(limit));
    Ok(SweepPolicy { interval: table.interval.map_or(default.interval, |time| time.0), limit, keep })
}
