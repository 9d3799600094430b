//! Steering: the XDP program, the interfaces that it is attached to, and their AF_XDP sockets.

mod bind;
mod busy_poll;
mod changes;
mod deferral;
mod fragment_return;
mod port;

use crate::clock::Clock;
use crate::host::{self, Interfaces, Link};
use crate::memory::Pipeline;
use crate::plan::{MAX_QUEUES, TERMINALS_PORT, WorkerPlan, XdpOptions};
use crate::transport::DestinationMacSamples;
use crate::worker::Workers;
use crate::{Error, Result};
use af_xdp::Umem;
use bind::UmemRegistrations;
use floodway_engine::rules::Tables;
use floodway_engine::settings::Settings;
use floodway_engine::{Direction, Layout, Router};
use floodway_xdp::{Program, SharedState};
use fragment_return::{FragmentReturn, FragmentTap};
use port::Port;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

pub(crate) struct Steering {
    pub program: Program,
    /// One for each device, those of the terminals' interface first.
    pub ports: Vec<Port>,
    pub mac_samples: DestinationMacSamples,
    /// By interface.
    fragment_taps: Vec<FragmentTap>,
    interfaces: Interfaces,
    umem: Arc<Umem>,
    layout: Layout,
    options: XdpOptions,
    is_stopped: bool,
    /// When the NICs' own settings are next read, which is slow on some.
    next_nic_check: Instant,
    /// The last failure to serve a device, so that it is logged once.
    logged_failure: String,
}

impl Steering {
    /// Loads the program. Nothing is attached yet.
    pub(crate) fn load(
        settings: &Settings,
        options: XdpOptions,
        plan: &WorkerPlan,
        router: &Router,
        tables: &Tables,
        umem: Arc<Umem>,
        interfaces: Interfaces,
    ) -> Result<Self> {
        let mut ports = Vec::new();
        for (interface, plan) in plan.ports.iter().enumerate() {
            for _ in 0..plan.devices {
                ports.push(Port::new(ports.len(), interface, plan.clone()));
            }
        }
        let load = || {
            let mut program = Program::load(settings, router, ports.len() * MAX_QUEUES as usize, plan.cpus.len())?;
            program.set_terminal_ports(plan.ports[TERMINALS_PORT].devices);
            options.fail_closed.iter().for_each(|backend| program.set_fail_closed(backend));
            program.set_tables(tables).map(|_| program)
        };
        Ok(Self {
            program: load().map_err(Error::cannot("load the XDP program, which needs Linux 6.1 or later"))?,
            ports,
            mac_samples: DestinationMacSamples::new(),
            fragment_taps: plan.ports.iter().map(|port| FragmentTap::open(&interfaces, &port.name)).collect(),
            interfaces,
            umem,
            layout: plan.layout.clone(),
            options,
            is_stopped: false,
            next_nic_check: Instant::now(),
            logged_failure: String::new(),
        })
    }

    pub(crate) fn shared_state(&self) -> &SharedState {
        self.program.shared_state()
    }

    /// Lets the pipelines see what XDP does with fragments, and share their backends' paces with it.
    pub(crate) fn connect(&self, pipelines: &mut [Pipeline], clock: Clock) {
        let shared = self.shared_state();
        shared.set_clock_offset(clock.offset());
        for pipeline in pipelines {
            let taps = self.ports.iter().map(|port| self.fragment_taps[port.interface].device()).collect();
            pipeline.set_unsteered(Box::new(FragmentReturn { shared: shared.clone(), clock, taps }));
            pipeline.each_engine(|engine, _| engine.share_pace(Arc::new(shared.policer(engine.backend()))));
        }
    }

    /// Starts steering on every port, the terminals' last, so that the way out is ready first.
    pub(crate) fn start(&mut self, workers: &Workers) -> Result<()> {
        let all = self.interfaces.all().map_err(Error::cannot("list the interfaces"))?;
        let mut registrations = UmemRegistrations::default();
        for (interface, link) in self.find_links(&all)?.into_iter().enumerate() {
            self.fragment_taps[interface].follow(&self.interfaces, &link);
            let devices = self.interfaces.devices_of(&link).map_err(Error::cannot("list the interfaces"))?;
            for (number, device) in self.ports_of(interface).into_iter().zip(devices) {
                self.bind(number, device, &mut registrations, workers)?;
            }
        }
        self.ports.iter().rev().for_each(|port| self.publish(port));
        self.choose_sockets(workers);
        Ok(())
    }

    /// From now on traffic goes across the bridge.
    pub(crate) fn stop(&mut self) {
        self.is_stopped = true;
        (0..self.ports.len()).for_each(|port| self.program.clear_port(port));
    }

    /// Whether the terminals' messages are being steered.
    pub(crate) fn is_steering(&self) -> bool {
        !self.is_stopped && self.ports.iter().any(|port| port.interface == TERMINALS_PORT && port.is_usable())
    }

    /// Why nothing can leave by an interface, if that is so.
    pub(crate) fn fault_of(&self, interface: &str) -> Option<&'static str> {
        let ports = || self.ports.iter().filter(|port| port.plan.name == interface);
        if ports().any(Port::is_usable) {
            None
        } else if ports().all(|port| port.attachment.is_none()) {
            Some("is gone, or cannot be served")
        } else {
            Some("has no carrier")
        }
    }

    /// Leaves out the places that a bond has no member for.
    pub(crate) fn devices(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| !port.is_vacant())
    }

    pub(crate) fn detach(&mut self) {
        self.ports.iter_mut().for_each(|port| port.attachment = None);
    }

    /// What XDP has shed of a backend's messages.
    pub(crate) fn shed(&self, backend: usize, direction: Direction, priority: usize) -> u64 {
        self.queues(direction).map(|queue| self.shared_state().shed(queue, backend, priority)).sum()
    }

    /// How many messages a backend's rules have had dropped in XDP.
    pub(crate) fn blocked(&self, backend: usize, direction: Direction) -> u64 {
        self.queues(direction).map(|queue| self.shared_state().blocked(queue, backend)).sum()
    }

    fn queues(&self, arriving: Direction) -> impl Iterator<Item = usize> {
        let ports = self.ports.iter().filter(move |port| port.arriving() == arriving);
        ports.flat_map(|port| (0..port.most_sockets).map(|queue| port.queue_number(queue)))
    }

    /// By interface, its name and the set of its ports.
    pub(crate) fn interfaces(&self) -> Vec<(String, u64)> {
        let describe = |ports: &[Port]| (ports[0].plan.name.clone(), ports.iter().map(|port| 1 << port.number).sum());
        self.ports.chunk_by(|a, b| a.interface == b.interface).map(describe).collect()
    }

    /// The numbers of an interface's ports.
    fn ports_of(&self, interface: usize) -> Vec<usize> {
        self.ports.iter().filter(|port| port.interface == interface).map(|port| port.number).collect()
    }

    /// Picks out the plan's interfaces, and checks their bridge.
    fn find_links(&self, all: &[Link]) -> Result<Vec<Link>> {
        let names = |is_bridged: bool| {
            let ports = self.ports.iter().filter(|port| port.plan.is_bridged == is_bridged);
            let mut names = Vec::from_iter(ports.map(|port| port.plan.name.as_str()));
            names.dedup();
            names
        };
        Ok(host::find_links(all, &names(true), &names(false))?.into_iter().cloned().collect())
    }

    /// Tells the workers whether they can send on a port, and XDP whether to steer there.
    fn publish(&self, port: &Port) {
        port.publish_carrier();
        if port.attachment.is_none() {
            return;
        }
        port.carrier.mtu.store(port.link.mtu, Relaxed);
        for backend in port.plan.backends.iter() {
            self.program.set_mtu(backend, port.arriving().opposite(), port.link.mtu);
        }
        // A bond drops what a standby member receives, which may be copies of what the active one does.
        if port.link.is_standby {
            self.program.clear_port(port.number);
        } else if !self.is_stopped {
            self.steer_to(port, port.sockets);
        }
    }

    /// What arrives on a later queue is passed, and counted.
    fn steer_to(&self, port: &Port, sockets: u32) {
        self.program.set_port(port.number, port.link.index, port.queue_number(0), sockets as usize, port.plan.backends);
    }

    /// Has each worker choose again which of a bond's members it sends on.
    fn choose_sockets(&self, workers: &Workers) {
        for worker in 0..self.layout.reserves.len() {
            workers.send(worker, move |it| it.choose_sockets(worker));
        }
    }
}
