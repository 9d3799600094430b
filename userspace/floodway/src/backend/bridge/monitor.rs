//! The thread that listens and asks on the backends' ports, and follows the bridge.

use super::fdb::{BridgePort, Fdb};
use super::gate::BridgeGate;
use super::probes::{ProbeFrame, ProbeSchedule};
use super::queues::{MonitorQueues, ResolveRequest};
use crate::backend::BackendSetup;
use crate::host::{ChangeEvents, Interfaces, Mac, NeighbourEvent, NeighbourSocket};
use crate::plan::PortPlan;
use crate::thread::PeriodicThread;
use crate::transport::DestinationMacSamples;
use crate::worker::Workers;
use crate::{Error, Result};
use floodway_engine::{Router, ethernet_frames};
use nix::poll::{PollFd, PollFlags, ppoll};
use smallvec::SmallVec;
use std::collections::HashMap;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a neighbour may take to answer.
const ANSWER: Duration = Duration::from_millis(50);
/// The longest sleep. Not every change to a bridge is announced, so it is also read this often.
const ROUND: Duration = Duration::from_millis(250);
/// Reading a large bridge takes no more than this part of the time.
const DUTY: u32 = 20;
/// A MAC address that terminals have not used for this long, while they used another, is out of use.
const DISUSED: Duration = Duration::from_secs(1);
const MAX_ADDRESSES: usize = 4096;
/// The most frames taken from one port between two pauses, which keeps a flood of ICMP from the workers.
const FRAMES: usize = 64;
const PAUSE: Duration = Duration::from_millis(1);

/// An address that a gate has asked about.
struct MacLookup {
    backend: usize,
    asked: Instant,
    is_open: bool,
}

pub(super) struct BridgeMonitor {
    queues: Arc<MonitorQueues>,
    mac_samples: DestinationMacSamples,
    workers: Arc<Workers>,
    router: Arc<Router>,
    /// By backend, the workers that have an engine for it.
    owners: Vec<Vec<usize>>,
    interfaces: Interfaces,
    changes: ChangeEvents,
    fdb: Fdb,
    ports: Vec<BridgePort>,
    /// By port, a socket and the index that it is bound to. The terminals' has none.
    sockets: Vec<Option<(u32, Option<NeighbourSocket>)>>,
    lookups: HashMap<IpAddr, MacLookup>,
    probes: ProbeSchedule,
    /// For each address, the MAC addresses that terminals send to and when they last did, the latest first.
    in_use: HashMap<IpAddr, SmallVec<(Mac, Instant), 2>>,
    /// When the bridge was last read, when it may be again, and whether it has changed since.
    read: Instant,
    may_read: Instant,
    has_changed: bool,
}

impl BridgeMonitor {
    /// Returns once XDP knows the bridge.
    pub(super) fn start(setup: &BackendSetup<'_>, queues: Arc<MonitorQueues>) -> Result<PeriodicThread> {
        let plan = setup.plan;
        let steering = setup.steering.expect("a bridged backend needs XDP");
        let stations = steering.program.stations().map_err(Error::cannot("open a map of the XDP program"))?;
        let waker = queues.waker.clone();
        let port = |port: &PortPlan| BridgePort { name: port.name.clone(), backends: port.backends, link: None };
        let mut monitor = Self {
            queues,
            mac_samples: steering.mac_samples.clone(),
            workers: setup.workers.clone(),
            router: setup.router.clone(),
            owners: plan.layout.owners.clone(),
            interfaces: Interfaces::open().map_err(Error::cannot("open a netlink socket"))?,
            changes: ChangeEvents::of_links().map_err(Error::cannot("open a netlink socket"))?,
            fdb: Fdb::new(stations),
            ports: plan.ports.iter().map(port).collect(),
            sockets: plan.ports.iter().map(|_| None).collect(),
            lookups: HashMap::new(),
            probes: ProbeSchedule::default(),
            in_use: HashMap::new(),
            read: Instant::now(),
            may_read: Instant::now(),
            has_changed: false,
        };
        monitor.follow_bridge().map_err(Error::cannot("read the bridge's forwarding database"))?;
        PeriodicThread::start_with_waker("bridge", setup.shutdown, Some(waker), move || monitor.round())
    }

    fn round(&mut self) -> Duration {
        self.wait();
        self.queues.waker.reset();
        self.has_changed |= self.changes.take();
        if Instant::now() >= self.next_reading() {
            // What XDP knows stands until the next try.
            let _ = self.follow_bridge();
        }
        while let Some((address, mac)) = self.mac_samples.pop() {
            self.note_use(address, mac);
        }
        while let Some(request) = self.queues.resolves.pop() {
            self.solicit(request);
        }
        while let Some(probe) = self.queues.probes.pop() {
            self.probes.push(probe);
        }
        // Taken first, so that any ICMP that came before it is seen.
        let now = Instant::now();
        let events = self.listen();
        self.expire_lookups();
        for ProbeFrame { worker, backend, to, .. } in self.probes.take_passed(now) {
            self.notify_gate(worker, backend, move |gate, now| gate.note_arrival(to, now));
        }
        let mut probes = std::mem::take(&mut self.probes);
        probes.send(now, |probe| self.send_probe(probe));
        self.probes = probes;
        if events > 0 || self.has_changed { PAUSE } else { Duration::ZERO }
    }

    fn send_probe(&self, probe: &ProbeFrame) {
        let Some((socket, _)) = self.socket_of(probe.backend) else { return };
        for frame in ethernet_frames(&probe.frame) {
            // The gate readdresses only the first fragment.
            socket.send(&[&probe.frame[..size_of::<Mac>()], &frame[size_of::<Mac>()..]].concat());
        }
    }

    fn next_reading(&self) -> Instant {
        if self.has_changed { self.may_read } else { self.may_read.max(self.read + ROUND) }
    }

    fn wait(&self) {
        let open = self.lookups.values().filter(|lookup| lookup.is_open);
        let until =
            open.map(|lookup| lookup.asked + ANSWER).chain(self.probes.due()).fold(self.next_reading(), Instant::min);
        let sockets = self.sockets.iter().flatten().filter_map(|(_, socket)| Some(socket.as_ref()?.as_fd()));
        let descriptors = sockets.chain([self.queues.waker.as_fd(), self.changes.as_fd()]);
        let mut watched: Vec<PollFd<'_>> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interruption only cuts the sleep short.
        let _ = ppoll(&mut watched, Some(until.saturating_duration_since(Instant::now()).into()), None);
    }

    fn follow_bridge(&mut self) -> std::io::Result<()> {
        self.read = Instant::now();
        self.has_changed = false;
        let outcome = self.fdb.follow(&self.interfaces, &mut self.ports);
        self.may_read = Instant::now() + (self.read.elapsed() * DUTY).saturating_sub(ANSWER).max(PAUSE);
        for (port, socket) in self.ports.iter().zip(&mut self.sockets).skip(1) {
            let index = port.link.as_ref().map(|link| link.index);
            if index != socket.as_ref().map(|(index, _)| *index) {
                *socket = index.map(|index| (index, open_socket(&port.name, index)));
            }
        }
        outcome
    }

    /// The socket on a backend's port, with the port's MAC address.
    fn socket_of(&self, backend: usize) -> Option<(&NeighbourSocket, Mac)> {
        let port = (1..self.ports.len()).find(|&port| self.ports[port].backends.contains(backend))?;
        Some((self.sockets[port].as_ref()?.1.as_ref()?, self.ports[port].link.as_ref()?.mac))
    }

    fn solicit(&mut self, ResolveRequest { backend, address, tags }: ResolveRequest) {
        self.socket_of(backend).inspect(|(socket, own)| socket.solicit(address, *own, &tags));
        self.lookups.insert(address, MacLookup { backend, asked: Instant::now(), is_open: true });
    }

    /// A terminal has just sent to this address at this MAC address.
    fn note_use(&mut self, address: IpAddr, mac: Mac) {
        let now = Instant::now();
        if self.in_use.len() >= MAX_ADDRESSES {
            self.in_use.clear();
        }
        let macs = self.in_use.entry(address).or_default();
        macs.retain(|(other, seen)| *other != mac && now < *seen + DISUSED);
        macs.truncate(1);
        macs.insert(0, (mac, now));
    }

    /// Passes on what the ports have received, and says how many frames said anything.
    fn listen(&mut self) -> usize {
        let mut events = Vec::new();
        for (port, socket) in self.ports.iter().zip(&self.sockets) {
            let Some((_, Some(socket))) = socket else { continue };
            events.extend(socket.receive(FRAMES).map(|it| (port.backends, it)));
        }
        for &(backends, event) in &events {
            let is_there = |backend: &usize| backends.contains(*backend);
            match event {
                NeighbourEvent::Neighbour(address, mac) => {
                    let Some(lookup) = self.lookups.get_mut(&address).filter(|it| is_there(&it.backend)) else {
                        continue;
                    };
                    lookup.is_open = false;
                    self.answer(address, Some(mac));
                }
                NeighbourEvent::Refusal { terminal, to, what } => {
                    let backend = self.router.backend_at(to.ip(), to.port()).filter(is_there);
                    let Some(backend) = backend.filter(|_| self.router.serves(terminal)) else { continue };
                    self.probes.note_refusal(terminal, to);
                    for &owner in &self.owners[backend] {
                        self.notify_gate(owner, backend, move |gate, now| gate.note_refusal(terminal, to, what, now));
                    }
                }
            }
        }
        events.len()
    }

    /// An address that does not answer is behind a router. The terminals know which, if they all use the same.
    fn expire_lookups(&mut self) {
        let mut answers = Vec::new();
        self.lookups.retain(|&address, lookup| {
            if lookup.is_open && lookup.asked.elapsed() >= ANSWER {
                lookup.is_open = false;
                let only = self.in_use.get(&address).filter(|macs| macs.len() == 1).map(|macs| macs[0].0);
                answers.push((address, only.filter(|&mac| self.fdb.is_behind(mac, lookup.backend))));
            }
            lookup.asked.elapsed() < DISUSED || answers.last().is_some_and(|(last, _)| *last == address)
        });
        answers.into_iter().for_each(|(address, mac)| self.answer(address, mac));
    }

    /// Backends may share an address, so all hear it.
    fn answer(&self, address: IpAddr, mac: Option<Mac>) {
        for (backend, owners) in self.owners.iter().enumerate() {
            for &owner in owners {
                self.notify_gate(owner, backend, move |gate, now| gate.note_mac(address, mac, now));
            }
        }
    }

    /// Has a worker do something with its gate for a backend, and the time.
    fn notify_gate(&self, worker: usize, backend: usize, notify: impl FnOnce(&mut BridgeGate, u64) + Send + 'static) {
        self.workers.send(worker, move |worker| {
            let now = worker.now();
            if let Some(gate) = worker.egress::<BridgeGate>(backend) {
                notify(gate, now);
            }
        });
    }
}

fn open_socket(name: &str, index: u32) -> Option<NeighbourSocket> {
    let warn = |error: &std::io::Error| {
        tracing::warn!(
            "cannot listen for ICMP and ARP on {name:?}: {error}; a closed port or a new MAC address there will go \
             unnoticed; add AF_PACKET to any RestrictAddressFamilies"
        )
    };
    NeighbourSocket::open(index).inspect_err(warn).ok()
}
