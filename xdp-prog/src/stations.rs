//! XDP's copy of a bridge's forwarding database.

use crate::layout::{MAX_STATIONS, STATION_HOST, STATION_TERMINALS};
use crate::shared_state::SharedState;
use floodway_engine::BackendSet;
use libbpf_rs::{Error, MapCore, MapFlags, MapHandle};
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// Where a bridge has a MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Station {
    Host,
    Terminals,
    /// Behind the port of this set of backends.
    Backends(BackendSet),
    OtherPort,
}

/// Tells XDP which bridge port each MAC address is behind.
pub struct Stations {
    map: MapHandle,
    shared_state: SharedState,
}

fn key(mac: [u8; 6]) -> u64 {
    mac.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Stations {
    /// The most addresses that it holds.
    pub const MAX: usize = MAX_STATIONS;

    pub(crate) fn new(map: MapHandle, shared_state: SharedState) -> Self {
        Self { map, shared_state }
    }

    /// A frame for this address is steered only if floodway would send it where the bridge does.
    pub fn set(&self, mac: [u8; 6], station: Station) -> Result<(), Error> {
        let value: u32 = match station {
            Station::Host => STATION_HOST,
            Station::Terminals => STATION_TERMINALS,
            Station::Backends(backends) => backends.bits() as u32,
            Station::OtherPort => 0,
        };
        self.map.update(key(mac).as_bytes(), value.as_bytes(), MapFlags::ANY)
    }

    pub fn remove(&self, mac: [u8; 6]) -> Result<(), Error> {
        self.map.delete(key(mac).as_bytes())
    }

    /// While the bridge has ports that are not floodway's, frames for unknown addresses are left to it.
    pub fn set_other_ports(&self, any: bool) {
        self.shared_state.global().has_other_ports.store(any.into(), Relaxed);
    }
}
