//! The thread that listens and asks on the backends' ports, and follows the bridge.

use super::fdb::{BridgePort, Fdb};
use crate::gateway::crew::Crew;
use crate::gateway::plan::Plan;
use crate::gateway::threads::Ending;
use crate::gateway::watch::Watch;
use crate::host::{Changes, Heard, Links, Mac, Neighbours};
use crate::{Error, Result};
use crossbeam_queue::ArrayQueue;
use floodway_engine::{MAX_MESSAGE, Packet, Router};
use floodway_xdp::Stations;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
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

pub(in crate::gateway) enum Request {
    /// Find the MAC address of a backend's address, in the VLAN that the tags name.
    Resolve { backend: usize, address: IpAddr, tags: SmallVec<[u8; 8]> },
    /// A terminal has just sent to this address at this MAC address.
    Seen { address: IpAddr, mac: Mac },
}

impl Request {
    pub(super) fn resolve(backend: usize, address: IpAddr, tags: &[u8]) -> Self {
        Self::Resolve { backend, address, tags: SmallVec::from_slice(tags) }
    }
}

/// The workers' way to the monitor. What does not fit is asked again later.
pub(in crate::gateway) struct Requests {
    queue: ArrayQueue<Request>,
    samples: ArrayQueue<Request>,
    /// Frames to send, each with its backend.
    probes: ArrayQueue<(usize, SmallVec<[u8; MAX_MESSAGE]>)>,
    waker: EventFd,
}

impl Requests {
    pub(in crate::gateway) fn new() -> Result<Arc<Self>> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Arc::new(Self {
            queue: ArrayQueue::new(256),
            samples: ArrayQueue::new(256),
            probes: ArrayQueue::new(64),
            waker: waker.map_err(Error::cannot("make an eventfd"))?,
        }))
    }

    fn wake(&self) {
        // It fails only when it has been written 2^64 times already.
        let _ = self.waker.write(1);
    }

    pub(super) fn push(&self, request: Request) {
        self.queue.force_push(request);
        self.wake();
    }

    /// A gate has one probe out for each destination, and a lost one would count as having arrived.
    pub(super) fn push_probe(&self, backend: usize, frame: &[u8]) {
        self.probes.force_push((backend, SmallVec::from_slice(frame)));
        self.wake();
    }

    /// Takes a message that has just arrived. The monitor reads it when it next wakes.
    pub(in crate::gateway) fn sample(&self, frame: &[u8]) {
        if let (Ok(packet), Some(&mac)) = (Packet::parse(frame), frame.first_chunk()) {
            self.samples.force_push(Request::Seen { address: packet.destination(), mac });
        }
    }
}

/// An address that a gate has asked about.
struct Question {
    backend: usize,
    asked: Instant,
    is_open: bool,
}

pub(in crate::gateway) struct Monitor {
    requests: Arc<Requests>,
    crew: Arc<Crew>,
    router: Arc<Router>,
    /// By backend, the workers that have an engine for it.
    owners: Vec<Vec<usize>>,
    links: Links,
    changes: Changes,
    fdb: Fdb,
    ports: Vec<BridgePort>,
    /// By port, a socket and the index that it is bound to. The terminals' has none.
    sockets: Vec<Option<(u32, Option<Neighbours>)>>,
    questions: HashMap<IpAddr, Question>,
    /// For each address, the MAC addresses that terminals send to and when they last did, the latest first.
    in_use: HashMap<IpAddr, SmallVec<[(Mac, Instant); 2]>>,
    /// When the bridge was last read, when it may be again, and whether it has changed since.
    read: Instant,
    may_read: Instant,
    has_changed: bool,
}

impl Monitor {
    /// Returns once XDP knows the bridge.
    pub(in crate::gateway) fn start(
        plan: &Plan,
        requests: Arc<Requests>,
        stations: Stations,
        router: Arc<Router>,
        crew: Arc<Crew>,
        ending: &Ending,
    ) -> Result<Watch> {
        let port = |port: &crate::gateway::plan::PortPlan| BridgePort {
            name: port.name.clone(),
            backends: port.backends,
            link: None,
        };
        let mut monitor = Self {
            requests: requests.clone(),
            crew,
            router,
            owners: plan.layout.owners.clone(),
            links: Links::open().map_err(Error::cannot("open a netlink socket"))?,
            changes: Changes::open().map_err(Error::cannot("open a netlink socket"))?,
            fdb: Fdb::new(stations),
            ports: plan.ports.iter().map(port).collect(),
            sockets: plan.ports.iter().map(|_| None).collect(),
            questions: HashMap::new(),
            in_use: HashMap::new(),
            read: Instant::now(),
            may_read: Instant::now(),
            has_changed: false,
        };
        monitor.follow_bridge().map_err(Error::cannot("read the bridge's forwarding database"))?;
        Ok(Watch::start("bridge", ending, move || monitor.round())?.interrupted_by(move || requests.wake()))
    }

    fn round(&mut self) -> Duration {
        self.wait();
        // It fails only when nobody has asked for anything.
        let _ = self.requests.waker.read();
        self.has_changed |= self.changes.take();
        if Instant::now() >= self.next_reading() {
            // What XDP knows stands until the next try.
            let _ = self.follow_bridge();
        }
        while let Some(request) = self.requests.samples.pop().or_else(|| self.requests.queue.pop()) {
            self.serve(request);
        }
        while let Some((backend, frame)) = self.requests.probes.pop() {
            self.socket_of(backend).inspect(|(socket, _)| socket.send(&frame));
        }
        let heard = self.listen();
        self.close_questions();
        if heard > 0 || self.has_changed { PAUSE } else { Duration::ZERO }
    }

    fn next_reading(&self) -> Instant {
        if self.has_changed { self.may_read } else { self.may_read.max(self.read + ROUND) }
    }

    fn wait(&self) {
        let open = self.questions.values().filter(|question| question.is_open);
        let until = open.map(|question| question.asked + ANSWER).fold(self.next_reading(), Instant::min);
        let sockets = self.sockets.iter().flatten().filter_map(|(_, socket)| Some(socket.as_ref()?.as_fd()));
        let descriptors = sockets.chain([self.requests.waker.as_fd(), self.changes.as_fd()]);
        let mut watched: Vec<PollFd<'_>> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An interruption only cuts the sleep short.
        let _ = ppoll(&mut watched, Some(until.saturating_duration_since(Instant::now()).into()), None);
    }

    fn follow_bridge(&mut self) -> std::io::Result<()> {
        (self.read, self.has_changed) = (Instant::now(), false);
        let outcome = self.fdb.follow(&self.links, &mut self.ports);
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
    fn socket_of(&self, backend: usize) -> Option<(&Neighbours, Mac)> {
        let port = (1..self.ports.len()).find(|&port| self.ports[port].backends >> backend & 1 != 0)?;
        Some((self.sockets[port].as_ref()?.1.as_ref()?, self.ports[port].link.as_ref()?.mac))
    }

    fn serve(&mut self, request: Request) {
        let now = Instant::now();
        match request {
            Request::Resolve { backend, address, tags } => {
                self.socket_of(backend).inspect(|(socket, own)| socket.solicit(address, *own, &tags));
                self.questions.insert(address, Question { backend, asked: now, is_open: true });
            }
            Request::Seen { address, mac } => {
                if self.in_use.len() >= MAX_ADDRESSES {
                    self.in_use.clear();
                }
                let macs = self.in_use.entry(address).or_default();
                macs.retain(|(other, seen)| *other != mac && now < *seen + DISUSED);
                macs.truncate(1);
                macs.insert(0, (mac, now));
            }
        }
    }

    /// Passes on what the ports have heard, and says how many frames said anything.
    fn listen(&mut self) -> usize {
        let mut heard = Vec::new();
        for (port, socket) in self.ports.iter().zip(&self.sockets) {
            let Some((_, Some(socket))) = socket else { continue };
            heard.extend(socket.receive(FRAMES).map(|it| (port.backends, it)));
        }
        for &(backends, heard) in &heard {
            let is_there = |backend: &usize| backends >> backend & 1 != 0;
            match heard {
                Heard::Neighbour(address, mac) => {
                    let Some(question) = self.questions.get_mut(&address).filter(|it| is_there(&it.backend)) else {
                        continue;
                    };
                    question.is_open = false;
                    self.answer(address, Some(mac));
                }
                Heard::Refusal { terminal, to, what } => {
                    let backend = self.router.backend_at(to.ip(), to.port()).filter(is_there);
                    let Some(backend) = backend.filter(|_| self.router.serves(terminal)) else { continue };
                    for &owner in &self.owners[backend] {
                        self.crew.tell(owner, move |worker| {
                            let now = worker.now();
                            worker
                                .bridge_gate(backend)
                                .into_iter()
                                .for_each(|it| it.note_refusal(terminal, to, what, now));
                        });
                    }
                }
            }
        }
        heard.len()
    }

    /// An address that does not answer is behind a router. The terminals know which, if they all use the same.
    fn close_questions(&mut self) {
        let mut answers = Vec::new();
        self.questions.retain(|&address, question| {
            if question.is_open && question.asked.elapsed() >= ANSWER {
                question.is_open = false;
                let only = self.in_use.get(&address).filter(|macs| macs.len() == 1).map(|macs| macs[0].0);
                answers.push((address, only.filter(|&mac| self.fdb.is_behind(mac, question.backend))));
            }
            question.asked.elapsed() < DISUSED || answers.last().is_some_and(|(last, _)| *last == address)
        });
        answers.into_iter().for_each(|(address, mac)| self.answer(address, mac));
    }

    /// Backends may share an address, so all hear it.
    fn answer(&self, address: IpAddr, mac: Option<Mac>) {
        for (backend, owners) in self.owners.iter().enumerate() {
            for &owner in owners {
                self.crew.tell(owner, move |worker| {
                    let now = worker.now();
                    worker.bridge_gate(backend).into_iter().for_each(|gate| gate.note_mac(address, mac, now));
                });
            }
        }
    }
}

fn open_socket(name: &str, index: u32) -> Option<Neighbours> {
    let warn = |error: &std::io::Error| {
        tracing::warn!(
            "cannot listen for ICMP and ARP on {name:?}: {error}; a closed port or a new MAC address there will go \
             unnoticed; add AF_PACKET to any RestrictAddressFamilies"
        )
    };
    Neighbours::open(index).inspect_err(warn).ok()
}
