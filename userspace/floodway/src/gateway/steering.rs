//! The XDP program and the ports that it is on, kept in step with the host's interfaces.

use super::bridged::Requests;
use super::crew::Crew;
use super::line::Line;
use super::plan::{MAX_QUEUES, Plan};
use super::port::Port;
use super::wire::{Place, Wire};
use super::worker::Worker;
use crate::config::XdpMode;
use crate::host::{self, Link, Links};
use crate::{Config, Error, Result};
use af_xdp::{Socket, Umem};
use floodway_engine::rules::Table;
use floodway_engine::{Direction, FRAME_SIZE, Layout, Router, members};
use floodway_xdp::{Gauges, Program};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Attaching resets some NICs, so a device that could not be served, and has not changed, is left alone this long.
const RETRY: Duration = Duration::from_secs(10);

pub(super) struct Steering {
    pub program: Program,
    pub ports: Vec<Port>,
    links: Links,
    umem: Arc<Umem>,
    layout: Layout,
    mode: XdpMode,
    busy_poll: bool,
    requests: Arc<Requests>,
    is_stopped: bool,
    /// What was last logged about a port that cannot be wired again, so that it is said once.
    complaint: String,
}

impl Steering {
    /// Loads the program. Nothing is attached yet.
    pub(super) fn load(
        config: &Config,
        plan: &Plan,
        router: &Router,
        table: &Table,
        umem: Arc<Umem>,
        links: Links,
        requests: Arc<Requests>,
    ) -> Result<Self> {
        let load = || {
            let mut program =
                Program::load(&config.settings, router, plan.ports.len() * MAX_QUEUES as usize, plan.cpus.len())?;
            members(config.terminated()).for_each(|backend| program.set_fail_closed(backend));
            program.set_table(table).map(|_| program)
        };
        Ok(Self {
            program: load().map_err(Error::cannot("load the XDP program, which needs Linux 6.1 or later"))?,
            ports: plan.ports.iter().cloned().enumerate().map(|(number, plan)| Port::new(number, plan)).collect(),
            links,
            umem,
            layout: plan.layout.clone(),
            mode: config.xdp_mode,
            busy_poll: config.busy_poll,
            requests,
            is_stopped: false,
            complaint: String::new(),
        })
    }

    pub(super) fn gauges(&self) -> &Gauges {
        self.program.gauges()
    }

    /// Starts steering on every port, the terminals' last, so that the way out is ready first.
    pub(super) fn plug_all(&mut self, crew: &Crew) -> Result<()> {
        let links = self.survey(true)?;
        let mut sockets: Vec<Vec<Socket>> = Vec::new();
        for (port, link) in links.into_iter().enumerate() {
            sockets.push(self.open(port, link, sockets.first().map(|first| &first[0]))?);
        }
        sockets.into_iter().enumerate().rev().try_for_each(|(port, sockets)| self.plug(port, sockets, crew))
    }

    /// From now on traffic goes across the bridge.
    pub(super) fn stop(&mut self) {
        self.is_stopped = true;
        (0..self.ports.len()).for_each(|port| self.program.clear_port(port));
    }

    /// Whether the terminals' messages are being steered.
    pub(super) fn is_steering(&self) -> bool {
        !self.is_stopped && self.ports[0].attachment.is_some() && self.ports[0].link.carrier
    }

    pub(super) fn detach(&mut self) {
        self.ports.iter_mut().for_each(|port| port.attachment = None);
    }

    /// Finds the ports' devices, and checks their bridge. Ports that join it later are no reason to stop.
    fn survey(&self, is_start: bool) -> Result<Vec<Link>> {
        let mut all = self.links.all().map_err(Error::cannot("list the interfaces"))?;
        let names: Vec<&str> = self.ports.iter().map(|port| port.plan.name.as_str()).collect();
        all.retain(|link| is_start || link.bridge.is_some() || names.contains(&link.name.as_str()));
        Ok(host::bridged(&all, &names)?.0.into_iter().cloned().collect())
    }

    fn open(&mut self, port: usize, link: Link, other: Option<&Socket>) -> Result<Vec<Socket>> {
        let port = &mut self.ports[port];
        port.link = link;
        if port.attachment.is_none() {
            port.attach(&self.program, self.mode)?;
        }
        // Counted after attaching, which makes some drivers change it.
        let (receive, transmit) =
            self.links.queues(&port.plan.name).map_err(Error::cannot("count an interface's queues"))?;
        let needed = members(port.plan.backends)
            .flat_map(|backend| &self.layout.owners[backend])
            .max()
            .map_or(0, |last| last + 1);
        if (receive.min(transmit) as usize) < needed {
            let name = &port.plan.name;
            return Err(Error::Failure(format!(
                "{name:?} now has too few queues for {needed} workers; add queues with `ethtool -L`, or restart floodway"
            )));
        }
        port.queues = receive;
        port.most_queues = receive.clamp(port.most_queues, MAX_QUEUES);
        port.bind(&self.umem, other, self.busy_poll)
    }

    /// Gives a port's sockets to the workers and, once they have stocked the rings, has XDP steer to them.
    fn plug(&mut self, number: usize, sockets: Vec<Socket>, crew: &Crew) -> Result<()> {
        let port = &self.ports[number];
        let ring = port.plan.ring(port.queues);
        let backends = port.plan.backends;
        let mut lines: Vec<Vec<Box<dyn Line>>> = self.layout.reserves.iter().map(|_| Vec::new()).collect();
        for (queue, socket) in (0..).zip(sockets) {
            let worker = queue as usize % port.plan.workers;
            let queue = port.queue_number(queue);
            self.program.set_queue(
                queue,
                ring,
                worker,
                (0..self.layout.owners.len()).map(|backend| self.layout.owner(backend, worker)),
            );
            self.program.set_socket(queue, socket.as_fd()).map_err(Error::cannot("give a socket to XDP"))?;
            let arriving = arriving(number);
            let carrier = port.carrier.clone();
            let gauges = self.gauges().clone();
            let samples = (number == 0 && self.ports.len() > 1).then(|| self.requests.clone());
            let place = Place { port: number, queue, ring, arriving, backends, carrier, gauges, samples };
            lines[worker].push(Box::new(Wire::new(socket, place, self.umem.size() / FRAME_SIZE)));
        }
        crew.ask_each(lines.into_iter().map(|lines| move |worker: &mut Worker| worker.plug(Some(number), lines)))?;
        self.publish(port);
        self.program.set_port(number, port.link.index, port.queue_number(0), port.queues as usize, backends as u32);
        let crate::stats::Interface { name, queues, xdp_mode, zero_copy, busy_polling, .. } = port.stats();
        let copy = if zero_copy { "zero-copy" } else { "copy mode" };
        let busy = if busy_polling { ", busy polling" } else { "" };
        tracing::info!(
            "{name:?}: steering {queues} queue{} of {ring} frames, {} XDP, {copy}{busy}",
            if queues == 1 { "" } else { "s" },
            xdp_mode.unwrap_or_default()
        );
        Ok(())
    }

    /// Tells the workers of a port's carrier, and XDP of its MTU.
    fn publish(&self, port: &Port) {
        let leaving =
            if arriving(port.number) == Direction::Receive { Direction::Transmit } else { Direction::Receive };
        members(port.plan.backends).for_each(|backend| self.program.set_mtu(backend, leaving, port.link.mtu));
        port.publish_carrier();
    }

    /// Looks at every port's device, and follows what has changed.
    pub(super) fn follow_links(&mut self, crew: &Crew) {
        for number in 0..self.ports.len() {
            let port = &mut self.ports[number];
            let name = port.plan.name.clone();
            let seen = self.links.named(&port.plan.name).ok();
            let same = |link: &Link| {
                port.serves(link) && self.links.queues(&name).is_ok_and(|(queues, _)| queues == port.queues)
            };
            let now = seen.clone().filter(|link| port.attachment.is_some() && same(link));
            let now = now.unwrap_or_else(|| Link { carrier: false, ..port.link.clone() });
            match (port.link.carrier, now.carrier, &seen) {
                (true, false, None) => tracing::warn!("{name:?} is gone; its messages wait until it is back"),
                (true, false, Some(Link { carrier: false, .. })) => {
                    tracing::warn!("{name:?} has no carrier; its messages wait")
                }
                (false, true, _) => tracing::info!("{name:?} has its carrier back"),
                _ => {}
            }
            let gone = seen.is_none();
            let replaced = seen.is_some_and(|link| port.attachment.is_none() || !same(&link));
            if gone {
                // A device that was moved to another namespace takes the program along.
                port.attachment = None;
            }
            port.link = now;
            self.publish(&self.ports[number]);
            if replaced
                && !self.is_stopped
                && let Err(error) = self.rewire(number, crew)
                && self.complaint != error.to_string()
            {
                tracing::warn!("{name:?} has changed and cannot be served yet: {error}");
                self.complaint = error.to_string();
            }
        }
    }

    /// Gives a port new sockets, after its device has returned or its queues have changed.
    fn rewire(&mut self, number: usize, crew: &Crew) -> Result<()> {
        let link = self.survey(false)?.swap_remove(number);
        let state = (link.index, link.mtu, self.links.queues(&link.name).ok());
        if self.ports[number].failed.is_some_and(|(when, failed)| failed == state && when.elapsed() < RETRY) {
            return Ok(());
        }
        let port = &mut self.ports[number];
        if link.index == port.link.index && !port.carrier.unbound.load(Relaxed) {
            // The program stays, and counts what passes meanwhile.
            self.program.set_port(number, link.index, port.queue_number(0), 0, port.plan.backends as u32);
        } else {
            self.program.clear_port(number);
            port.attachment = None;
        }
        crew.ask_all(move |worker| worker.unplug(number))?;
        let plugged = self.open(number, link, None).and_then(|sockets| self.plug(number, sockets, crew));
        self.ports[number].failed = plugged.is_err().then(|| (Instant::now(), state));
        match plugged {
            Ok(()) => self.complaint.clear(),
            Err(_) => (self.ports[number].attachment, self.ports[number].link.carrier) = (None, false),
        }
        plugged
    }

    /// What XDP has shed of a backend's messages.
    pub(super) fn shed(&self, backend: usize, direction: Direction, priority: usize) -> u64 {
        let ports = self.ports.iter().filter(|port| arriving(port.number) == direction);
        let queues = ports.flat_map(|port| (0..port.most_queues).map(|queue| port.queue_number(queue)));
        queues.map(|queue| self.gauges().shed(queue, backend, priority)).sum()
    }
}

/// The direction of what arrives at a port.
fn arriving(port: usize) -> Direction {
    if port == 0 { Direction::Receive } else { Direction::Transmit }
}
