//! Checks a config as it is written, and fills in its defaults.

use super::file::{self, File, Optional};
use super::units::Name;
use super::{Config, DEFAULT_SOCKET, Fault, Inlet, Outlet, Rules, position};
use floodway_engine::settings::{Backend, Priority, Settings, Source, SweepPolicy, TieBreak, any_address};
use floodway_engine::{Inhibit, MAX_BACKENDS, MAX_PRIORITIES, MAX_SOURCES, MAX_WORKERS, Rate};
use ipnet::IpNet;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use toml::Spanned;

pub(super) type Result<T> = std::result::Result<T, Fault>;

/// The least share of the pool in which thresholds and floors have room.
const MIN_SHARE: u32 = 64;

fn missing(what: &str) -> Fault {
    Fault {
        span: 0..0,
        message: format!("the config needs {what}; `floodway init syslog` prints a whole one to start from"),
    }
}

pub(super) fn ensure<T>(holds: bool, at: &Spanned<T>, message: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Fault::at(at, message)) }
}

pub(super) fn within(value: &Optional<u32>, range: RangeInclusive<u32>) -> Result<Option<u32>> {
    let Some(value) = value else { return Ok(None) };
    ensure(
        range.contains(value.get_ref()),
        value,
        format!("choose a number from {} to {}", range.start(), range.end()),
    )?;
    Ok(Some(*value.get_ref()))
}

/// The names of a list of tables, which must differ, and be no more than `most`.
fn names<T>(
    kind: &str,
    tables: &[Spanned<T>],
    most: usize,
    name: impl Fn(&T) -> &Spanned<Name>,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for table in tables {
        ensure(names.len() < most, table, format!("there may be {most} [[{kind}]] tables at most"))?;
        let name = name(table.get_ref());
        ensure(
            !names.contains(&name.get_ref().0),
            name,
            format!("an earlier {kind} has this name; give each its own"),
        )?;
        names.push(name.get_ref().0.clone());
    }
    Ok(names)
}

/// `source` is the text that `file` was read from.
pub(super) fn resolve(file: File, source: &str) -> Result<Config> {
    let table = file.terminals.as_ref().ok_or_else(|| missing("a [terminals] table"))?;
    let terminals = table.get_ref();
    let inlet = Inlet::resolve(table)?;
    let advice =
        "steered messages skip the host's firewall, so [terminals] needs `from`: the terminals' networks, or [\"any\"]";
    let firewalled = inlet.interface().is_none() || file.backend.iter().all(|backend| backend.get_ref().local);
    let from = terminals.from.as_ref().map(|from| from.0.clone()).or_else(|| firewalled.then(any_address));
    let from = from.ok_or_else(|| Fault::at(table, advice))?;
    let priority_names = names("priority", &file.priority, MAX_PRIORITIES, |priority| &priority.name)?;
    let default_priority = match &file.default_priority {
        Some(name) => {
            position("priority", priority_names.iter(), name.get_ref()).map_err(|message| Fault::at(name, message))?
        }
        None => priority_names.len().checked_sub(1).ok_or_else(|| missing("at least one [[priority]]"))?,
    };
    let (backends, outlets) = backends(&file, &inlet, &priority_names)?;
    if let (Inlet::Listen(address), Some(listen)) = (&inlet, &terminals.listen) {
        let served = backends.iter().any(|backend| backend.ports.contains(&address.port()));
        ensure(served, listen, "no backend has this port; add it to `udp_ports`, or leave `udp_ports` out")?;
    }
    let embedded = outlets.iter().any(|outlet| matches!(outlet, Outlet::Handler { .. }));
    let settings = Settings {
        from,
        terminals_rate: terminals.rate.as_ref().map_or(Rate::Unlimited, |pace| pace.0),
        backends,
        priorities: priorities(&file.priority)?,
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
        rules: Rules::resolve(&file.rule, &priority_names, default_priority, source)?,
        fixed_hash_key: file.hash_key.is_some(),
        inlet,
        xdp_mode: terminals.xdp_mode,
        outlets,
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

fn priorities(tables: &[Spanned<file::Priority>]) -> Result<Vec<Priority>> {
    let mut shares = 0.0;
    let priority = |table: &file::Priority| {
        if let Some(share) = &table.min_share {
            shares += share.get_ref().0;
            ensure(shares < 1.0, share, "the priorities' `min_share`s must add up to less than 100%")?;
        }
        Ok(Priority {
            name: table.name.get_ref().0.clone(),
            max_age: table.max_age.map(|time| time.0),
            min_share: table.min_share.as_ref().map_or(0.0, |share| share.get_ref().0),
            sweep: table.sweep,
        })
    };
    tables.iter().map(Spanned::get_ref).map(priority).collect()
}

fn sources(tables: &[Spanned<file::Source>]) -> Result<Vec<Source>> {
    let mut sources = Vec::new();
    let mut owners = HashMap::new();
    for (name, table) in names("source", tables, MAX_SOURCES, |source| &source.name)?.into_iter().zip(tables) {
        let file::Source { from, weight, .. } = table.get_ref();
        for net in &from.get_ref().0 {
            if let Some(other) = owners.insert(net, name.clone()) {
                return Err(Fault::at(from, format!("{net} is in the source {other:?} too; keep it in one of them")));
            }
        }
        sources.push(Source { name, from: from.get_ref().0.clone(), weight: within(weight, 1..=1000)?.unwrap_or(1) });
    }
    Ok(sources)
}

fn sweep(table: &file::Sweep) -> Result<SweepPolicy> {
    let default = SweepPolicy::default();
    let limit = within(&table.limit, 1..=1 << 24)?.unwrap_or(default.limit);
    let keep = within(&table.keep, 0..=limit)?.unwrap_or(default.keep.min(limit));
    Ok(SweepPolicy { interval: table.interval.map_or(default.interval, |time| time.0), limit, keep })
}

/// Whether two sorted lists of networks share an address.
fn overlap(some: &[IpNet], others: &[IpNet]) -> bool {
    let covered = |net: &IpNet, by: &[IpNet]| {
        std::iter::successors(Some(*net), IpNet::supernet).any(|net| by.binary_search(&net).is_ok())
    };
    some.iter().any(|net| covered(net, others)) || others.iter().any(|net| covered(net, some))
}

fn backends(file: &File, inlet: &Inlet, priorities: &[String]) -> Result<(Vec<Backend>, Vec<Outlet>)> {
    let names = names("backend", &file.backend, MAX_BACKENDS, |backend| &backend.name)?;
    if names.is_empty() {
        return Err(missing("at least one [[backend]]"));
    }
    let pool = within(&file.pool.frames, MIN_SHARE..=1 << 24)?.unwrap_or(65_536);
    let chosen: Vec<_> = file.backend.iter().filter_map(|table| table.get_ref().pool_share.as_ref()).collect();
    let left = 1.0 - chosen.iter().map(|share| share.get_ref().0).sum::<f64>();
    if let Some(last) = chosen.last() {
        ensure(left > -1e-9, last, "the backends' `pool_share`s add up to more than 100%")?;
    }
    let sweeps = file.priority.iter().any(|priority| priority.get_ref().sweep);
    let mut backends = Vec::<Backend>::new();
    let mut outlets = Vec::new();
    for (name, table) in names.into_iter().zip(&file.backend) {
        let file::Backend { udp_ports, to, pool_share, .. } = table.get_ref();
        let default = if let Inlet::Listen(address) = inlet { vec![address.port()] } else { Vec::new() };
        let udp_ports = &udp_ports.clone().unwrap_or(Spanned::new(table.span(), default));
        let mut ports = udp_ports.get_ref().clone();
        let mut to = to.as_ref().map_or_else(any_address, |to| to.0.clone());
        ports.sort_unstable();
        to.sort_unstable();
        ensure(
            ports.first().is_some_and(|&port| port > 0),
            udp_ports,
            "list the backend's UDP ports, from 1 to 65535, like `udp_ports = [514]`",
        )?;
        for other in backends.iter().filter(|other| overlap(&other.to, &to)) {
            if let Some(port) = ports.iter().find(|port| other.ports.binary_search(port).is_ok()) {
                let message = format!(
                    "the backend {:?} has port {port} too; give each its own ports, or its own addresses in `to`",
                    other.name
                );
                return Err(Fault::at(udp_ports, message));
            }
        }

        let outlet = Outlet::resolve(table, inlet, priorities)?;
        let rate = outlet.rate(table, sweeps)?;
        let bridged = outlet.interface().is_some();
        outlets.push(outlet);

        let share =
            pool_share.as_ref().map_or(left / (file.backend.len() - chosen.len()) as f64, |share| share.get_ref().0);
        let frames = (f64::from(pool) * share + 1e-6) as u32;
        let advice =
            format!("this backend gets {frames} frames and needs {MIN_SHARE}; raise `pool.frames` or its `pool_share`");
        ensure(frames >= MIN_SHARE, table, advice)?;
        let inhibit = thresholds(&file.priority, frames, &name)?;
        backends.push(Backend {
            name,
            ports,
            to,
            bridged,
            rate,
            spread: bridged && rate == Rate::Unlimited,
            frames,
            inhibit,
        });
    }
    Ok((backends, outlets))
}

/// Every priority's thresholds, for a backend with a share of `frames`.
fn thresholds(priorities: &[Spanned<file::Priority>], frames: u32, backend: &str) -> Result<Vec<[Inhibit; 2]>> {
    let mut chosen: Vec<[Option<Inhibit>; 2]> = Vec::new();
    for table in priorities.iter().map(Spanned::get_ref) {
        chosen.push([None; 2]);
        for (side, written) in [&table.receive_inhibit, &table.transmit_inhibit].into_iter().enumerate() {
            let Some(written) = written else { continue };
            let start = written.get_ref().start.of(frames);
            let release = written.get_ref().release.of(frames);
            ensure(
                release > start,
                written,
                format!("`release` ({release} idle frames) must be above `start` ({start})"),
            )?;
            ensure(
                release <= frames,
                written,
                format!("the backend {backend:?} has only {frames} frames; lower `release`"),
            )?;
            for (earlier, pair) in priorities.iter().zip(&chosen) {
                let name = &earlier.get_ref().name.get_ref().0;
                // Receive must stop no later than any earlier threshold, transmit than any earlier transmit one.
                if let Some(other) = pair[side..].iter().flatten().find(|other| other.start > start) {
                    let message = format!(
                        "the more urgent {name:?} stops at {} idle frames; raise this `start` to at least that",
                        other.start
                    );
                    return Err(Fault::at(written, message));
                }
            }
            let own = chosen.last_mut().expect("it was just pushed");
            let receive = own[0].map_or(u32::MAX, |receive| receive.start);
            ensure(
                start <= receive,
                written,
                format!("transmit may not stop before receive does; lower this `start` to {receive} frames or less"),
            )?;
            own[side] = Some(Inhibit { start, release });
        }
    }
    Ok(Inhibit::complete(&chosen, frames))
}
