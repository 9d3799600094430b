//! Which worker serves which queue, and owns which engine.

use crate::host::{self, Interfaces, QueueCounts};
use crate::{Error, Result};
use floodway_engine::settings::Settings;
use floodway_engine::{BackendSet, Layout};

/// Room is kept for this many RX queues on each interface.
pub(crate) const MAX_QUEUES: u32 = 128;
/// The terminals' interface is the first port.
pub(crate) const TERMINALS_PORT: usize = 0;
/// RX ring entries for all of the terminals' queues together, and the most and least for one queue. The deepest rides
/// out 20 ms at 600,000 messages a second before anything is shed.
const RINGS: u32 = 32_768;
const DEEPEST: u32 = 16_384;
const SHALLOWEST: u32 = 1024;
const LEAST_HAND_OFF: u32 = 256;

/// What the config asks for.
pub(crate) struct PlanRequest<'a> {
    pub settings: &'a Settings,
    /// Each interface, the terminals' first, with the backends whose traffic passes it.
    pub ports: Vec<(&'a str, BackendSet)>,
    /// The backends whose datagrams end in floodway.
    pub terminated: BackendSet,
    pub ring: Option<u32>,
    pub cpus: Option<&'a [usize]>,
}

#[derive(Clone, Debug)]
pub(crate) struct WorkerPlan {
    /// By worker.
    pub cpus: Vec<usize>,
    pub layout: Layout,
    pub ports: Vec<PortPlan>,
}

/// One interface that XDP is attached to.
#[derive(Clone, Debug)]
pub(crate) struct PortPlan {
    pub name: String,
    /// The backends whose traffic passes it.
    pub backends: BackendSet,
    /// The first this many workers serve its queues in turn.
    pub workers: usize,
    /// How many of those also have a queue to send on.
    senders: usize,
    /// The frames that each of those workers has for its rings.
    pub reserve: u32,
}

impl PortPlan {
    /// The size of each RX ring, when the interface has this many queues.
    pub(crate) fn ring(&self, queues: u32) -> u32 {
        1 << (self.reserve / queues.div_ceil(self.workers as u32)).max(1).ilog2()
    }
}

impl PlanRequest<'_> {
    /// Fits the request to this host's interfaces and CPUs.
    pub(crate) fn plan(&self, interfaces: &Interfaces) -> Result<WorkerPlan> {
        let names: Vec<&str> = self.ports.iter().map(|&(name, _)| name).collect();
        host::find_bridge(&interfaces.all().map_err(Error::cannot("list the interfaces"))?, &names)?;
        let count =
            |name: &&str| interfaces.queues(name).map_err(Error::cannot(format!("count the queues of {name:?}")));
        let queues = names.iter().map(count).collect::<Result<Vec<_>>>()?;
        let most_queues = queues.iter().map(|queues| queues.receive).max().unwrap_or(1);
        let cpus = host::cpus(self.cpus, most_queues as usize)?;

        let ports: Vec<PortPlan> = (0..names.len()).map(|port| self.port(port, queues[port], cpus.len())).collect();
        let reserves = (0..cpus.len()).map(|worker| self.reserve(worker, &ports)).collect();
        // Together they ride out as long a stall of an owner as a ring does of its own worker.
        let backends = self.settings.backends.len() as u32;
        let hand_off = ports.first().map_or(0, |port| port.reserve / backends).max(LEAST_HAND_OFF);
        let layout = Layout { reserves, hand_off, owners: self.owners(&ports) };
        Ok(WorkerPlan { cpus, layout, ports })
    }

    fn port(&self, port: usize, queues: QueueCounts, cpus: usize) -> PortPlan {
        let (name, backends) = self.ports[port];
        let depth = (1 << (RINGS / queues.receive).max(1).ilog2()).min(DEEPEST);
        // Replies come at the backends' pace, not in floods.
        let depth = if port == TERMINALS_PORT { depth } else { depth / 4 };
        let workers = cpus.min(queues.receive as usize);
        let reserve = self.ring.unwrap_or(depth.max(SHALLOWEST)) * queues.receive.div_ceil(workers as u32);
        PortPlan { name: name.to_owned(), backends, workers, senders: workers.min(queues.transmit as usize), reserve }
    }

    /// By backend, the workers that get an engine for it.
    fn owners(&self, ports: &[PortPlan]) -> Vec<Vec<usize>> {
        let mut owners = Vec::new();
        let mut next_owner = 0;
        for (index, backend) in self.settings.backends.iter().enumerate() {
            // An owner needs a socket that can send on each of the backend's interfaces.
            let passed = ports.iter().filter(|port| port.backends.contains(index));
            let able = passed.map(|port| port.senders).min().unwrap_or(1);
            if self.terminated.contains(index) {
                // They share the UDP sockets, which the first worker serves.
                owners.push(vec![0]);
            } else if backend.spread {
                owners.push((0..able).collect());
            } else {
                owners.push(vec![next_owner % able]);
                next_owner += 1;
            }
        }
        owners
    }

    /// The frames that a worker keeps outside the engines.
    fn reserve(&self, worker: usize, ports: &[PortPlan]) -> u32 {
        let rings: u32 = ports.iter().filter(|port| worker < port.workers).map(|port| port.reserve).sum();
        let long_messages = self.terminated.len() as u32 * floodway_engine::long_reserve(self.settings);
        if worker == 0 { rings + long_messages } else { rings }
    }
}
