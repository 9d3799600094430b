//! Loads the XDP program into the kernel, with the settings that never change while it runs.

mod attach;
mod dry_run;
mod ports;
mod rule_table;

pub use attach::{AttachMode, Attachment};
pub use dry_run::XdpVerdict;

use crate::forwarding::ForwardingMaps;
use crate::layout::{FRAGMENT_BUCKETS, GlobalState, IpPrefix};
use crate::shared_state::SharedState;
use crate::stations::Stations;
use floodway_engine::Router;
use floodway_engine::settings::{Settings, any_address};
use ipnet::IpNet;
use libbpf_rs::{Error, MapCore, MapFlags, MapHandle, Object, ObjectBuilder, OpenObject, PrintLevel};
use rule_table::RuleHitCounters;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

static OBJECT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/steer.bpf.o"));

/// The loaded XDP program and its maps.
pub struct Program {
    program: OwnedFd,
    /// All of them, by name, for programs that are bound to one device.
    maps: HashMap<OsString, MapHandle>,
    sockets: MapHandle,
    tables: MapHandle,
    /// Those of the table that XDP has now.
    hit_counters: Option<RuleHitCounters>,
    workers: usize,
    shared_state: SharedState,
}

impl Program {
    /// Loads the program for so many RX queues and workers in all. It steers nothing until it has ports and sockets.
    pub fn load(settings: &Settings, router: &Router, queues: usize, workers: usize) -> Result<Self, Error> {
        libbpf_rs::set_print(Some((PrintLevel::Warn, |_, line| tracing::debug!("{}", line.trim_end()))));
        let mut open = open_object(OBJECT)?;
        for mut map in open.maps_mut() {
            match map.name().to_str() {
                Some("queues" | "sockets") => map.set_max_entries(queues as u32)?,
                Some("fragments") => map.set_max_entries(FRAGMENT_BUCKETS as u32)?,
                Some("from") => map.set_max_entries(settings.from.len() as u32)?,
                Some("to") => map.set_max_entries(router.to_prefixes().len() as u32)?,
                _ => {}
            }
        }
        let object = open.load()?;

        let terminal_prefixes = settings.from.iter().map(|&net| (net, 1));
        let backend_prefixes = router.to_prefixes().iter().map(|&(net, backends)| (net, backends.into()));
        insert_prefixes(&find_map(&object, "from")?, terminal_prefixes)?;
        insert_prefixes(&find_map(&object, "to")?, backend_prefixes)?;

        let map = |name: &str| find_map(&object, name);
        let shared_state = SharedState::new(&map("shared")?, &map("queues")?, &map("fragments")?, queues)?;
        write_settings(shared_state.global(), settings, router);
        shared_state.global().terminal_ports.store(1, Relaxed);

        let maps = object.maps().map(|map| Ok((map.name().to_owned(), MapHandle::try_from(&map)?)));
        Ok(Self {
            program: only_program(&object)?,
            maps: maps.collect::<Result<_, Error>>()?,
            sockets: find_map(&object, "sockets")?,
            tables: find_map(&object, "tables")?,
            hit_counters: None,
            workers,
            shared_state,
        })
    }

    pub fn shared_state(&self) -> &SharedState {
        &self.shared_state
    }

    pub fn stations(&self) -> Result<Stations, Error> {
        Ok(Stations::new(self.map("stations")?, self.shared_state.clone()))
    }

    pub fn forwarding_maps(&self) -> Result<ForwardingMaps, Error> {
        let shared_state = self.shared_state.clone();
        Ok(ForwardingMaps { host_addresses: self.map("host_addresses")?, servers: self.map("servers")?, shared_state })
    }

    fn map(&self, name: &str) -> Result<MapHandle, Error> {
        MapHandle::try_from(&self.maps[OsStr::new(name)])
    }
}

fn open_object(bytes: &[u8]) -> Result<OpenObject, Error> {
    ObjectBuilder::default().name("floodway")?.open_memory(bytes)
}

fn find_map(object: &Object, name: &str) -> Result<MapHandle, Error> {
    let map = object.maps().find(|map| map.name() == name).expect("the program has this map");
    MapHandle::try_from(&map)
}

fn only_program(object: &Object) -> io::Result<OwnedFd> {
    let program = object.progs().next().expect("there is one program");
    program.as_fd().try_clone_to_owned()
}

fn insert_prefixes(map: &MapHandle, prefixes: impl Iterator<Item = (IpNet, u32)>) -> Result<(), Error> {
    for (net, value) in prefixes {
        map.update(IpPrefix::from(net).as_bytes(), value.as_bytes(), MapFlags::ANY)?;
    }
    Ok(())
}

fn write_settings(global: &GlobalState, settings: &Settings, router: &Router) {
    let is_any = |nets: &[IpNet]| any_address().iter().all(|all| nets.contains(all));
    global.any_from.store(is_any(&settings.from).into(), Relaxed);
    for (index, backend) in settings.backends.iter().enumerate() {
        global.priority_counts[index].store(backend.priorities.len() as u32, Relaxed);
        global.any_to.fetch_or(u32::from(is_any(&backend.to)) << index, Relaxed);
        global.bridged.fetch_or(u32::from(backend.bridged) << index, Relaxed);
    }
    global.fragment_seed.store(settings.hash_key, Relaxed);
    for policer in &global.policers {
        policer.window_limit.store(u64::MAX, Relaxed);
    }
    for mtu in global.mtu.as_flattened() {
        mtu.store(u32::MAX, Relaxed);
    }
    for (entry, &backends) in global.backends_by_udp_port.iter().zip(router.ports()) {
        entry.store(backends, Relaxed);
    }
}
