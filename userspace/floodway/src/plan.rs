//! Which worker serves which queue, and owns which engine.

mod port;

pub use port::XdpMode;
pub(crate) use port::{PortPlan, XdpOptions, fits_a_frame};

use crate::host::{self, Interfaces, Link};
use crate::{Error, Result};
use af_xdp::ChunkSize;
use floodway_engine::settings::Settings;
use floodway_engine::{BackendSet, Layout};
use floodway_xdp::MAX_PORTS;
use port::SurveyedInterface;
use std::net::IpAddr;

/// Room is kept for this many RX queues on each interface.
pub(crate) const MAX_QUEUES: u32 = 128;
/// The terminals' interface is the first port.
pub(crate) const TERMINALS_PORT: usize = 0;
/// What the kernel keeps for every frame of the UMEM, once for each socket: a `struct xdp_buff_xsk`.
const KERNEL_BYTES_PER_FRAME: u64 = 128;
const LEAST_HAND_OFF: u32 = 256;

/// What the config asks for.
pub(crate) struct PlanRequest<'a> {
    pub settings: &'a Settings,
    /// Each interface, the terminals' first, with the backends whose traffic passes it.
    pub ports: Vec<(&'a str, BackendSet)>,
    /// The UDP servers that messages are forwarded to. The interfaces that reach them are served too.
    pub servers: Vec<IpAddr>,
    /// The backends whose datagrams end in floodway.
    pub terminated: BackendSet,
    pub xdp: XdpOptions,
    pub ring: Option<u32>,
    pub cpus: Option<&'a [usize]>,
}

#[derive(Clone, Debug)]
pub(crate) struct WorkerPlan {
    /// By worker.
    pub cpus: Vec<usize>,
    pub layout: Layout,
    /// In the UMEM, and the room that each takes there.
    pub frames: u32,
    pub chunk_size: ChunkSize,
    pub ports: Vec<PortPlan>,
}

impl WorkerPlan {
    /// The size of the UMEM, all of which is locked.
    pub(crate) fn pool_bytes(&self) -> u64 {
        u64::from(self.frames) * self.chunk_size.bytes() as u64
    }

    pub(crate) fn sockets(&self) -> u32 {
        self.ports.iter().map(|port| port.devices as u32 * port.sockets).sum()
    }

    /// What the kernel takes for these sockets, beside the pool.
    pub(crate) fn kernel_bytes(&self) -> u64 {
        let of_port = |port: &PortPlan| {
            // In copy mode a socket takes the UMEM to be of small chunks.
            let chunk_size = if port.has_zero_copy() { self.chunk_size } else { ChunkSize::Small };
            port.devices as u64 * u64::from(port.sockets) * (self.pool_bytes() / chunk_size.bytes() as u64)
        };
        self.ports.iter().map(of_port).sum::<u64>() * KERNEL_BYTES_PER_FRAME
    }

    /// The memory that the gateway takes in all.
    pub(crate) fn describe_memory(&self) -> String {
        let [pool, kernel] = [self.pool_bytes(), self.kernel_bytes()].map(|bytes| bytes >> 20);
        let sockets = self.sockets();
        format!("{} MiB in all: {pool} for the pool, and {kernel} in the kernel for {sockets} sockets", pool + kernel)
    }

    /// How to take less, if the sockets take more than the pool.
    pub(crate) fn memory_advice(&self) -> Option<String> {
        let port = self.ports.iter().max_by_key(|port| port.devices as u32 * port.sockets)?;
        let queues = (port.sockets / 2).clamp(1, port.workers.min(4) as u32);
        let commands = self.ports.iter().filter(|port| port.sockets > queues).flat_map(|port| &port.device_names);
        let commands = commands.map(|name| format!("ethtool -L {} combined {queues}", host::shell_quote(name)));
        let commands = Vec::from_iter(commands).join(" && ");
        (self.kernel_bytes() > self.pool_bytes()).then(|| format!("each queue costs memory; lower it with: {commands}"))
    }
}

impl PlanRequest<'_> {
    /// Fits the request to this host's interfaces and CPUs.
    pub(crate) fn plan(&self, interfaces: &Interfaces) -> Result<WorkerPlan> {
        let names: Vec<&str> = self.ports.iter().map(|&(name, _)| name).collect();
        let all = interfaces.all().map_err(Error::cannot("list the interfaces"))?;
        let toward_servers = self.toward_servers(interfaces, &all, &names);
        let links = host::find_links(&all, &names, &Vec::from_iter(toward_servers.iter().map(String::as_str)))?;
        let survey = |link| SurveyedInterface::new(link, interfaces, self.xdp);
        let surveyed = links.into_iter().map(survey).collect::<Result<Vec<_>>>()?;
        let most_queues = surveyed.iter().map(SurveyedInterface::fewest_queues).max().unwrap_or(1);
        let cpus = host::cpus(self.cpus, most_queues as usize)?;
        let chunk_size = surveyed.iter().filter_map(SurveyedInterface::chunk_size).max().unwrap_or(ChunkSize::Small);

        let port = |(port, interface): (usize, &SurveyedInterface)| interface.plan(self, port, cpus.len());
        let ports: Vec<PortPlan> = surveyed.iter().enumerate().map(port).collect();
        let devices: usize = ports.iter().map(|port| port.devices).sum();
        if devices > MAX_PORTS {
            return Err(Error::Failure(format!(
                "the interfaces and their bonds' members are {devices} devices, and floodway serves {MAX_PORTS}"
            )));
        }
        let reserves = (0..cpus.len()).map(|worker| reserve(worker, &ports)).collect();
        // Together they ride out as long a stall of an owner as a ring does of its own worker.
        let backends = self.settings.backends.len() as u32;
        let hand_off = ports.first().map_or(0, |port| port.ring_frames / backends).max(LEAST_HAND_OFF);
        let layout = Layout { reserves, hand_off, owners: self.owners(&ports) };
        Ok(WorkerPlan { cpus, frames: layout.frames(self.settings), chunk_size, layout, ports })
    }

    /// The interfaces that servers are reached by now, less those that the config has `named`.
    fn toward_servers(&self, interfaces: &Interfaces, all: &[Link], named: &[&str]) -> Vec<String> {
        let routes = self.servers.iter().filter_map(|&server| interfaces.route_to(server).ok());
        let mut names = Vec::from_iter(routes.filter(|route| route.suits_xdp(all)).map(|route| route.link.name));
        names.retain(|name| !named.is_empty() && !named.contains(&name.as_str()));
        names.sort_unstable();
        names.dedup();
        names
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
}

/// The frames that a worker keeps for its rings.
fn reserve(worker: usize, ports: &[PortPlan]) -> u32 {
    ports.iter().filter(|port| worker < port.workers).map(PortPlan::reserve).sum()
}
