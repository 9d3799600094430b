//! How many messages XDP has steered from each RX queue, read from floodway's own map. The drivers' counters would
//! not do: each names them differently, and some leave out what XDP takes.

use anyhow::{Context, Result};
use floodway_testbed::Namespace;
use libbpf_rs::btf::Btf;
use libbpf_rs::btf::types::{MemberAttr, Struct};
use libbpf_rs::query::{ProgInfoIter, ProgInfoQueryOptions};
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use serde_json::Value;

pub struct SteeredCounts {
    queues: MapHandle,
    /// Where the count is in a queue's state.
    offset: usize,
}

impl SteeredCounts {
    /// Of the terminals' interface, whose queues come first in the map.
    pub fn open(namespace: &Namespace, interface: &str) -> Result<Self> {
        let link: Value = serde_json::from_str(&namespace.ip(&format!("-json link show dev {interface}"))?)?;
        let program = link[0]["xdp"]["prog"]["id"].as_u64().context("the interface has no XDP program")? as u32;
        let queues = map_of(program).context("the XDP program has no map of queues")?;
        let offset = offset_in(&Btf::from_prog_id(program)?).context("the XDP program counts no steered messages")?;
        Ok(Self { queues, offset })
    }

    /// Of the first so many queues.
    pub fn read(&self, queues: usize) -> Result<Vec<u32>> {
        let count = |queue: u32| {
            let state = self.queues.lookup(&queue.to_ne_bytes(), MapFlags::ANY)?;
            let bytes = state.and_then(|state| state.get(self.offset..)?.first_chunk().copied());
            bytes.map(u32::from_ne_bytes).with_context(|| format!("the XDP program has no queue {queue}"))
        };
        (0..queues as u32).map(count).collect()
    }
}

fn map_of(program: u32) -> Option<MapHandle> {
    let mut programs = ProgInfoIter::with_query_opts(ProgInfoQueryOptions::default().include_map_ids(true));
    let maps = programs.find(|info| info.id == program)?.map_ids;
    maps.into_iter().flat_map(MapHandle::from_map_id).find(|map| map.name() == "queues")
}

/// From the program's own type information, which is right for whichever floodway is running.
fn offset_in(types: &Btf<'_>) -> Option<usize> {
    let state = types.type_by_kind::<Struct<'_>>().find(|it| it.name().is_some_and(|name| name == "QueueState"))?;
    let member = state.iter().find(|member| member.name.is_some_and(|name| name == "steered"))?;
    let MemberAttr::Normal { offset: bits } = member.attr else { return None };
    Some(bits as usize / 8)
}
