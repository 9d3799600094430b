//! Which worker serves which queue, and owns which engine.

use crate::config::Config;
use crate::host::{self, Links};
use crate::{Error, Result};
use floodway_engine::{Layout, members};

/// Room is kept for this many RX queues on each interface.
pub(super) const MAX_QUEUES: u32 = 128;
/// RX ring entries for all of the terminals' queues together, and the most and least for one queue. The deepest rides
/// out 20 ms at 600,000 messages a second before anything is shed.
const RINGS: u32 = 32_768;
const DEEPEST: u32 = 16_384;
const SHALLOWEST: u32 = 1024;
const LEAST_HAND_OFF: u32 = 256;

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// By worker.
    pub cpus: Vec<usize>,
    pub layout: Layout,
    /// The terminals' interface first.
    pub ports: Vec<PortPlan>,
}

#[derive(Clone, Debug)]
pub(super) struct PortPlan {
    pub name: String,
    /// The set of backends whose traffic passes it.
    pub backends: u64,
    /// The first this many workers serve its queues in turn, and each has so many frames for their rings.
    pub workers: usize,
    pub reserve: u32,
}

impl PortPlan {
    /// The size of each RX ring, when the interface has this many queues.
    pub(super) fn ring(&self, queues: u32) -> u32 {
        1 << (self.reserve / queues.div_ceil(self.workers as u32)).max(1).ilog2()
    }
}

impl Plan {
    pub(super) fn new(config: &Config, links: &Links) -> Result<Self> {
        let names = host::interface_names(config);
        host::bridged(&links.all().map_err(Error::cannot("list the interfaces"))?, &names)?;
        let count = |name: &&str| links.queues(name).map_err(Error::cannot(format!("count the queues of {name:?}")));
        let queues = names.iter().map(count).collect::<Result<Vec<_>>>()?;
        let most = queues.iter().map(|&(receive, _)| receive).max().unwrap_or(1);
        Ok(Self::arrange(config, &names, &queues, host::cpus(config.cpus.as_deref(), most as usize)?))
    }

    fn arrange(config: &Config, names: &[&str], queues: &[(u32, u32)], cpus: Vec<usize>) -> Self {
        let port = |(at, (name, &(queues, _))): (usize, (&&str, &(u32, u32)))| {
            let behind = config.outlets.iter().map(|outlet| at == 0 || outlet.interface() == Some(name));
            // Replies come at the backends' pace, not in floods.
            let depth = (1 << (RINGS / queues).max(1).ilog2()).min(DEEPEST) / if at == 0 { 1 } else { 4 };
            let workers = cpus.len().min(queues as usize);
            let reserve = config.ring.unwrap_or(depth.max(SHALLOWEST)) * queues.div_ceil(workers as u32);
            PortPlan { name: (*name).to_owned(), backends: floodway_engine::set_of(behind), workers, reserve }
        };
        let ports: Vec<PortPlan> = names.iter().zip(queues).enumerate().map(port).collect();
        let mut turn = 0;
        let owners = |(index, backend): (usize, &floodway_engine::settings::Backend)| {
            // An owner needs a socket that can send on each of the backend's interfaces.
            let passed =
                ports.iter().zip(queues).filter(|(port, _)| members(port.backends).any(|member| member == index));
            let able = passed.map(|(port, &(_, transmit))| port.workers.min(transmit as usize)).min().unwrap_or(1);
            // They share the ordinary sockets, which the first worker serves.
            if config.outlets[index].terminates() {
                return vec![0];
            }
            turn += usize::from(!backend.spread);
            if backend.spread { (0..able).collect() } else { vec![(turn - 1) % able] }
        };
        let long = config.terminated().count_ones() * floodway_engine::long_reserve(&config.settings);
        let reserve = |worker: usize| {
            let rings = ports.iter().filter(|port| worker < port.workers).map(|port| port.reserve);
            rings.sum::<u32>() + if worker == 0 { long } else { 0 }
        };
        let owners = config.settings.backends.iter().enumerate().map(owners).collect();
        // Together they ride out as long a stall of an owner as a ring does of its own worker.
        let hand_off = ports.first().map_or(0, |port| port.reserve / config.outlets.len() as u32).max(LEAST_HAND_OFF);
        Self { layout: Layout { reserves: (0..cpus.len()).map(reserve).collect(), hand_off, owners }, cpus, ports }
    }
}
