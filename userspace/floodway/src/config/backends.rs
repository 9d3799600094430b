//! Checks the `[[backend]]` tables: what all kinds have in common, and how they share ports and the pool.

use super::file::{self, File};
use super::priorities::BackendPriorities;
use super::{Ingress, thresholds};
use crate::backend::{BackendKind, BackendKinds, BackendTable, KindKeys, refuse_rate};
use crate::parse::{ParseError, ParseResult, ensure, within};
use floodway_engine::Rate;
use floodway_engine::settings::{Backend, any_address};
use ipnet::IpNet;
use toml::Spanned;

/// The least share of the pool in which thresholds and floors have room.
const MIN_SHARE: u32 = 64;

pub(super) fn resolve(
    file: &File,
    kind_keys: &[KindKeys<'_>],
    ingress: &Ingress,
    names: &[String],
    priorities: &[BackendPriorities<'_>],
) -> ParseResult<(Vec<Backend>, BackendKinds)> {
    let pool = within(&file.pool.frames, MIN_SHARE..=1 << 24)?.unwrap_or(65_536);
    let default_share = default_share(&file.backend)?;
    let mut backends = Vec::new();
    let mut kinds = Vec::new();
    for (at, table) in file.backend.iter().enumerate() {
        let name = &names[at];
        let priorities = &priorities[at];
        let mut to = table.get_ref().to.as_ref().map_or_else(any_address, |to| to.0.clone());
        to.sort_unstable();
        let ports = ports(table, &to, default_ports(file, table.get_ref(), ingress), &backends)?;

        let kind = BackendTable {
            keys: &kind_keys[at],
            span: table.span(),
            name,
            preset: table.get_ref().preset().map(|chosen| chosen.preset),
            priorities: &priorities.names,
            terminals_interface: ingress.interface(),
            listen: if let Ingress::Listen(address) = ingress { Some(address.ip()) } else { None },
            udp_ports: &ports,
            has_to: table.get_ref().to.is_some(),
            earlier: &kinds,
        }
        .parse()?;
        let bridged = kind.interface().is_some();
        let rate = rate(table, &*kind, priorities.settings.iter().any(|priority| priority.sweep))?;

        let share = table.get_ref().pool_share.as_ref().map_or(default_share, |share| share.get_ref().0);
        let frames = (f64::from(pool) * share + 1e-6) as u32;
        let advice =
            format!("this backend gets {frames} frames and needs {MIN_SHARE}; raise `pool.frames` or its `pool_share`");
        ensure(frames >= MIN_SHARE, table, advice)?;
        backends.push(Backend {
            name: name.clone(),
            ports,
            to,
            bridged,
            rate,
            spread: bridged && rate == Rate::Unlimited,
            frames,
            priorities: priorities.settings.clone(),
            inhibit: thresholds::resolve(priorities.tables, frames, name)?,
            features: kind.features(),
        });
        kinds.push(kind);
    }
    Ok((backends, BackendKinds(kinds)))
}

/// The share of the pool for each backend that names none.
fn default_share(tables: &[Spanned<file::Backend>]) -> ParseResult<f64> {
    let chosen: Vec<_> = tables.iter().filter_map(|table| table.get_ref().pool_share.as_ref()).collect();
    let left = 1.0 - chosen.iter().map(|share| share.get_ref().0).sum::<f64>();
    if let Some(last) = chosen.last() {
        ensure(left > -1e-9, last, "the backends' `pool_share`s add up to more than 100%")?;
    }
    Ok(left / (tables.len() - chosen.len()) as f64)
}

/// For a backend without `udp_ports`. The port of `terminals.listen` wins over a preset's where no other backend can have it.
fn default_ports(file: &File, backend: &file::Backend, ingress: &Ingress) -> Vec<u16> {
    let of_preset = backend.preset().and_then(|chosen| chosen.keys.udp_ports.clone()).map(Spanned::into_inner);
    let Ingress::Listen(address) = ingress else { return of_preset.unwrap_or_default() };
    of_preset.filter(|ports| file.backend.len() > 1 || ports.contains(&address.port())).unwrap_or(vec![address.port()])
}

/// A backend's UDP ports, in order. None of the `earlier` backends may have one of them at the same address.
fn ports(
    table: &Spanned<file::Backend>,
    to: &[IpNet],
    default: Vec<u16>,
    earlier: &[Backend],
) -> ParseResult<Vec<u16>> {
    let written = table.get_ref().udp_ports.clone().unwrap_or(Spanned::new(table.span(), default));
    let mut ports = written.get_ref().clone();
    ports.sort_unstable();
    let advice = "list the backend's UDP ports, from 1 to 65535, like `udp_ports = [514]`";
    ensure(ports.first().is_some_and(|&port| port > 0), &written, advice)?;
    for other in earlier.iter().filter(|other| overlap(&other.to, to)) {
        if let Some(port) = ports.iter().find(|port| other.ports.binary_search(port).is_ok()) {
            let message = format!(
                "the backend {:?} has port {port} too; give each its own ports, or its own addresses in `to`",
                other.name
            );
            return Err(ParseError::at(&written, message));
        }
    }
    Ok(ports)
}

/// Whether two sorted lists of networks share an address.
fn overlap(some: &[IpNet], others: &[IpNet]) -> bool {
    let covered = |net: &IpNet, by: &[IpNet]| {
        std::iter::successors(Some(*net), IpNet::supernet).any(|net| by.binary_search(&net).is_ok())
    };
    some.iter().any(|net| covered(net, others)) || others.iter().any(|net| covered(net, some))
}

fn rate(table: &Spanned<file::Backend>, kind: &dyn BackendKind, sweeps: bool) -> ParseResult<Rate> {
    let Some(written) = &table.get_ref().rate else {
        let advice = "UDP pushes nothing back, so this backend needs a `rate`: \"auto\" if it answers, what it can take, like \"50000/s\", or \"unlimited\"";
        return ensure(!kind.needs_rate(), table, advice).map(|()| Rate::Unlimited);
    };
    let rate = written.get_ref().0;
    refuse_rate(kind, rate, sweeps).map_or(Ok(rate), |advice| Err(ParseError::at(written, advice)))
}
