//! Steering: the XDP program, the interfaces that it is attached to, and their AF_XDP sockets.

mod changes;
mod deferral;
mod port;

pub(crate) use port::fits_a_frame;

use crate::host::{self, Interfaces, Link};
use crate::plan::{MAX_QUEUES, TERMINALS_PORT, WorkerPlan};
use crate::transport::{DestinationMacSamples, XdpQueue, XskConfig, XskTransport};
use crate::worker::{Worker, Workers};
use crate::{Error, Result, stats};
use af_xdp::{Socket, Umem};
use floodway_engine::rules::Table;
use floodway_engine::settings::Settings;
use floodway_engine::{BackendSet, Direction, FRAME_SIZE, Layout, Router};
use floodway_xdp::{Program, SharedState};
use port::Port;
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XdpMode {
    #[default]
    Auto,
    Native,
    Generic,
}

/// What the config says of XDP.
#[derive(Clone, Copy)]
pub(crate) struct XdpOptions {
    pub mode: XdpMode,
    pub busy_poll: bool,
    /// The backends that the kernel cannot reach, so that passing their messages to it is no fallback.
    pub fail_closed: BackendSet,
}

pub(crate) struct Steering {
    pub program: Program,
    pub ports: Vec<Port>,
    pub mac_samples: DestinationMacSamples,
    interfaces: Interfaces,
    umem: Arc<Umem>,
    layout: Layout,
    options: XdpOptions,
    is_stopped: bool,
    /// The last failure to bind a port again, so that it is logged once.
    logged_failure: String,
}

impl Steering {
    /// Loads the program. Nothing is attached yet.
    pub(crate) fn load(
        settings: &Settings,
        options: XdpOptions,
        plan: &WorkerPlan,
        router: &Router,
        table: &Table,
        umem: Arc<Umem>,
        interfaces: Interfaces,
    ) -> Result<Self> {
        let load = || {
            let mut program = Program::load(settings, router, plan.ports.len() * MAX_QUEUES as usize, plan.cpus.len())?;
            options.fail_closed.iter().for_each(|backend| program.set_fail_closed(backend));
            program.set_table(table).map(|_| program)
        };
        Ok(Self {
            program: load().map_err(Error::cannot("load the XDP program, which needs Linux 6.1 or later"))?,
            ports: plan.ports.iter().cloned().enumerate().map(|(number, plan)| Port::new(number, plan)).collect(),
            mac_samples: DestinationMacSamples::new(),
            interfaces,
            umem,
            layout: plan.layout.clone(),
            options,
            is_stopped: false,
            logged_failure: String::new(),
        })
    }

    pub(crate) fn shared_state(&self) -> &SharedState {
        self.program.shared_state()
    }

    /// Starts steering on every port, the terminals' last, so that the way out is ready first.
    pub(crate) fn start(&mut self, workers: &Workers) -> Result<()> {
        let all = self.interfaces.all().map_err(Error::cannot("list the interfaces"))?;
        let mut sockets: Vec<Vec<Socket>> = Vec::new();
        for (port, link) in self.find_links(&all)?.into_iter().enumerate() {
            sockets.push(self.bind(port, link, sockets.first().map(|first| &first[0]))?);
        }
        sockets.into_iter().enumerate().rev().try_for_each(|(port, sockets)| self.steer_to(port, sockets, workers))
    }

    /// From now on traffic goes across the bridge.
    pub(crate) fn stop(&mut self) {
        self.is_stopped = true;
        (0..self.ports.len()).for_each(|port| self.program.clear_port(port));
    }

    /// Whether the terminals' messages are being steered.
    pub(crate) fn is_steering(&self) -> bool {
        let port = &self.ports[TERMINALS_PORT];
        !self.is_stopped && port.attachment.is_some() && port.link.carrier
    }

    pub(crate) fn detach(&mut self) {
        self.ports.iter_mut().for_each(|port| port.attachment = None);
    }

    /// What XDP has shed of a backend's messages.
    pub(crate) fn shed(&self, backend: usize, direction: Direction, priority: usize) -> u64 {
        let ports = self.ports.iter().filter(|port| port.arriving() == direction);
        let queues = ports.flat_map(|port| (0..port.most_queues).map(|queue| port.queue_number(queue)));
        queues.map(|queue| self.shared_state().shed(queue, backend, priority)).sum()
    }

    /// Picks out the ports' devices, and checks their bridge.
    fn find_links(&self, all: &[Link]) -> Result<Vec<Link>> {
        let names: Vec<&str> = self.ports.iter().map(|port| port.plan.name.as_str()).collect();
        let (links, _) = host::find_bridge(all, &names)?;
        Ok(links.into_iter().cloned().collect())
    }

    /// Attaches the program to a port's device if need be, and binds a socket to each of its queues.
    fn bind(&mut self, port: usize, link: Link, other: Option<&Socket>) -> Result<Vec<Socket>> {
        let port = &mut self.ports[port];
        port.link = link;
        if port.attachment.is_none() {
            port.attach(&self.program, self.options.mode)?;
        }
        // Counted after attaching, which makes some drivers change it.
        let name = &port.plan.name;
        let queues = self.interfaces.queues(name).map_err(Error::cannot("count an interface's queues"))?;
        let owners = port.plan.backends.iter().flat_map(|backend| &self.layout.owners[backend]);
        let needed = owners.max().map_or(0, |last| last + 1);
        if (queues.receive.min(queues.transmit) as usize) < needed {
            return Err(Error::Failure(format!(
                "{name:?} now has too few queues for {needed} workers; add queues with `ethtool -L`, or restart floodway"
            )));
        }
        port.queues = queues.receive;
        port.most_queues = queues.receive.clamp(port.most_queues, MAX_QUEUES);
        port.bind(&self.umem, other, self.options.busy_poll)
    }

    /// Gives a port's sockets to the workers and, once they have stocked the rings, has XDP steer to them.
    fn steer_to(&mut self, number: usize, sockets: Vec<Socket>, workers: &Workers) -> Result<()> {
        let port = &self.ports[number];
        let ring = port.plan.ring(port.queues);
        let is_sampled = number == TERMINALS_PORT && self.ports.len() > 1;
        let mut by_worker: Vec<Vec<XskTransport>> = self.layout.reserves.iter().map(|_| Vec::new()).collect();
        for (queue, socket) in (0..).zip(sockets) {
            let worker = queue as usize % port.plan.workers;
            let queue = port.queue_number(queue);
            let owners = (0..self.layout.owners.len()).map(|backend| self.layout.owner(backend, worker));
            self.program.set_queue(queue, ring, worker, owners);
            let fd = socket.fd().expect("it is bound to a device");
            self.program.set_socket(queue, fd).map_err(Error::cannot("give a socket to XDP"))?;
            let config = XskConfig {
                port: number,
                ring,
                arriving: port.arriving(),
                backends: port.plan.backends,
                carrier: port.carrier.clone(),
                xdp_queue: Some(XdpQueue { shared: self.shared_state().clone(), number: queue }),
                mac_samples: is_sampled.then(|| self.mac_samples.clone()),
            };
            by_worker[worker].push(XskTransport::new(socket, config, self.umem.size() / FRAME_SIZE));
        }
        let command = |sockets| move |worker: &mut Worker| worker.replace_sockets(number, sockets);
        workers.ask_each(by_worker.into_iter().map(command))?;
        self.publish(port);
        self.program.set_port(number, port.link.index, port.queue_number(0), port.queues as usize, port.plan.backends);
        log_steering(port.stats(), ring);
        Ok(())
    }

    /// Tells the workers of a port's carrier, and XDP of its MTU.
    fn publish(&self, port: &Port) {
        for backend in port.plan.backends.iter() {
            self.program.set_mtu(backend, port.arriving().opposite(), port.link.mtu);
        }
        port.publish_carrier();
    }
}

fn log_steering(interface: stats::Interface, ring: u32) {
    let stats::Interface { name, queues, xdp_mode, zero_copy, busy_polling, .. } = interface;
    let plural = if queues == 1 { "" } else { "s" };
    let mode = xdp_mode.unwrap_or_default();
    let copy = if zero_copy { "zero-copy" } else { "copy mode" };
    let busy = if busy_polling { ", busy polling" } else { "" };
    tracing::info!("{name:?}: steering {queues} queue{plural} of {ring} frames, {mode} XDP, {copy}{busy}");
}
