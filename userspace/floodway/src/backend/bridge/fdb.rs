//! Keeps XDP's copy of the bridge's forwarding database, so that it steers only what the bridge would send to the
//! port that floodway sends it to.

use crate::host::{FdbTarget, Interfaces, Link, Mac};
use floodway_engine::BackendSet;
use floodway_xdp::{Station, Stations};
use std::collections::HashMap;
use std::io;

/// One of the gateway's ports. The first faces the terminals.
pub(super) struct BridgePort {
    pub name: String,
    /// The backends whose traffic passes it.
    pub backends: BackendSet,
    pub link: Option<Link>,
}

pub(super) struct Fdb {
    stations: Stations,
    known: HashMap<Mac, Station>,
    other_ports: Vec<String>,
}

impl Fdb {
    pub(super) fn new(stations: Stations) -> Self {
        Self { stations, known: HashMap::new(), other_ports: Vec::new() }
    }

    /// Whether the bridge has seen a MAC address behind a backend's port.
    pub(super) fn is_behind(&self, mac: Mac, backend: usize) -> bool {
        matches!(self.known.get(&mac), Some(Station::Backends(backends)) if backends.contains(backend))
    }

    /// Finds the ports' devices, and tells XDP what has changed.
    pub(super) fn follow(&mut self, interfaces: &Interfaces, ports: &mut [BridgePort]) -> io::Result<()> {
        let all = interfaces.all()?;
        ports.iter_mut().for_each(|port| port.link = all.iter().find(|link| link.name == port.name).cloned());
        // A bridge that is being rebuilt is no reason to change anything.
        let Some(bridge) = ports.iter().find_map(|port| port.link.as_ref()?.controller) else { return Ok(()) };
        let position =
            |index: u32| ports.iter().position(|port| port.link.as_ref().is_some_and(|it| it.index == index));
        let others = all.iter().filter(|link| link.controller == Some(bridge) && position(link.index).is_none());
        self.note_other_ports(others.map(|link| link.name.clone()).collect());

        // Steered frames teach the bridge nothing, so it forgets a backend that only answers.
        let mut stations = self.known.clone();
        stations.retain(|_, station| matches!(station, Station::Backends(_)) && self.known.len() < Stations::MAX / 2);
        let mut entries = interfaces.fdb(bridge)?;
        entries.sort_by_key(|(_, egress)| *egress == FdbTarget::Host);
        stations.extend(entries.into_iter().map(|(mac, egress)| match egress {
            FdbTarget::Host => (mac, Station::Host),
            FdbTarget::Port(index) => match position(index) {
                Some(0) => (mac, Station::Terminals),
                Some(port) => (mac, Station::Backends(ports[port].backends)),
                None => (mac, Station::OtherPort),
            },
        }));
        self.known.retain(|&mac, _| stations.contains_key(&mac) || self.stations.remove(mac).is_err());
        let mut changed: Vec<_> = stations.into_iter().filter(|(mac, it)| self.known.get(mac) != Some(it)).collect();
        // If the map fills, the terminals matter least: frames for unknown addresses are steered like theirs.
        changed.sort_by_key(|(_, station)| *station == Station::Terminals);
        self.known.extend(changed.into_iter().filter(|&(mac, station)| self.stations.set(mac, station).is_ok()));
        Ok(())
    }

    fn note_other_ports(&mut self, names: Vec<String>) {
        self.stations.set_other_ports(!names.is_empty());
        for name in names.iter().filter(|name| !self.other_ports.contains(name)) {
            tracing::warn!(
                "the bridge has a new port, {name:?}; its traffic is not ranked, nor are frames for unknown MAC addresses, \
                 and floodway will not start again beside it"
            );
        }
        self.other_ports = names;
    }
}
