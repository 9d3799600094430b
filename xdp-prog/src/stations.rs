//! XDP's copy of a bridge's forwarding database.

use crate::{Error, Gauges};
use floodway_engine::MAX_BACKENDS;
use libbpf_rs::{MapCore, MapFlags, MapHandle};
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

/// Where a bridge has a MAC address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Station {
    Host,
    Terminals,
    /// Behind the port of this set of backends.
    Backends(u16),
    OtherPort,
}

pub struct Stations {
    map: MapHandle,
    gauges: Gauges,
}

fn key(mac: [u8; 6]) -> u64 {
    mac.iter().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl Stations {
    /// `MAX_STATIONS` in `steer.bpf.c`.
    pub const MAX: usize = 65_536;

    pub(crate) fn new(map: MapHandle, gauges: Gauges) -> Self {
        Self { map, gauges }
    }

    /// A frame for this address is steered only if floodway would send it where the bridge does.
    pub fn set(&self, mac: [u8; 6], station: Station) -> Result<(), Error> {
        let value: u32 = match station {
            Station::Host => 2 << MAX_BACKENDS,
            Station::Terminals => 1 << MAX_BACKENDS,
            Station::Backends(backends) => backends.into(),
            Station::OtherPort => 0,
        };
        self.map.update(key(mac).as_bytes(), value.as_bytes(), MapFlags::ANY)
    }

    pub fn remove(&self, mac: [u8; 6]) -> Result<(), Error> {
        self.map.delete(key(mac).as_bytes())
    }

    /// While the bridge has ports that are not floodway's, frames for unknown addresses are left to it.
    pub fn set_other_ports(&self, any: bool) {
        self.gauges.shared().has_other_ports.store(any.into(), Relaxed);
    }
}
