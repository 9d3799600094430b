//! Ordinary UDP sockets as a worker's line, for NATS and handlers.
//!
//! They bring in what XDP had to pass, or everything with `terminals.listen`, and send what needs the kernel's routes,
//! neighbours or fragmentation. Datagrams get headers on the way in, so that the engine treats them like any others.

use super::line::{Line, Need, Tally};
use crate::config::Inlet;
use crate::host::UdpSocket;
use crate::memory::Core;
use crate::{Config, Error, Result};
use floodway_engine::{BATCH, Direction, Envelope, Message, NO_LINK, Packet, Reason, members};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::collections::{BTreeSet, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Nanoseconds between looks at sockets that were empty, beside a wire that carries nearly everything.
const GLANCE: u64 = 50_000;
/// How long a full send buffer may hold up all that is sent. Messages for terminals that do not answer ARP keep it
/// full for seconds.
const FULL_PATIENCE: Duration = Duration::from_millis(5);
/// More than a socket's buffer holds.
const LAST_READ: u32 = 1 << 15;

pub(super) struct Ordinary {
    backends: u64,
    /// In the order of their ports.
    sockets: Vec<UdpSocket>,
    ready: Epoll,
    glance: u64,
    next_look: u64,
    /// Datagrams from outside `terminals.from`.
    strangers: Arc<AtomicU64>,
    payload: Box<[u8]>,
    frame: Vec<u8>,
    unsent: VecDeque<Message>,
    full_since: Option<Instant>,
    /// What sockets that are closed had dropped.
    overflowed_before: u64,
}

impl Ordinary {
    /// Binds the ports of a set of backends.
    pub(super) fn open(config: &Config, backends: u64, strangers: Arc<AtomicU64>) -> Result<Self> {
        let ports: BTreeSet<u16> =
            members(backends).flat_map(|at| config.settings.backends[at].ports.clone()).collect();
        let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::cannot("make an epoll instance"))?;
        let bind = |(at, port): (u64, u16)| {
            let socket = match &config.inlet {
                Inlet::Listen(address) => {
                    let mut address = *address;
                    address.set_port(port);
                    UdpSocket::bind(address, 0)
                }
                Inlet::Interface(name) => {
                    let scope = nix::net::if_::if_nametoindex(name.as_str()).unwrap_or(0);
                    match UdpSocket::bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), scope) {
                        Err(Errno::EAFNOSUPPORT) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port).into(), scope),
                        bound => bound,
                    }
                }
            };
            let watched = socket.and_then(|it| ready.add(&it, EpollEvent::new(EpollFlags::EPOLLIN, at)).map(|()| it));
            watched.map_err(|error| {
                let remedy = match error {
                    Errno::EACCES => "grant CAP_NET_BIND_SERVICE, or choose a port above 1023",
                    Errno::EADDRNOTAVAIL => "choose an address of this host for `terminals.listen`",
                    _ => "stop what listens there (`ss -ulpn` shows it), or choose another port",
                };
                Error::Failure(format!("cannot listen on UDP port {port}: {}; {remedy}", error.desc()))
            })
        };
        Ok(Self {
            backends,
            sockets: (0..).zip(ports).map(bind).collect::<Result<_>>()?,
            ready,
            glance: if config.inlet.interface().is_some() { GLANCE } else { 0 },
            next_look: 0,
            strangers,
            payload: vec![0; 1 << 16].into(),
            frame: Vec::with_capacity(floodway_engine::batch::MAX_RECORD),
            unsent: VecDeque::with_capacity(BATCH),
            full_since: None,
            overflowed_before: 0,
        })
    }

    /// Reads up to `most` datagrams from one socket, and says how many.
    fn read(&mut self, socket: usize, most: u32, core: &mut Core, now: u64) -> u32 {
        for count in 0..most {
            let Some((envelope, len)) = self.sockets[socket].receive(&mut self.payload) else { return count };
            let backend = core
                .router()
                .backend_at(envelope.to.ip(), envelope.to.port())
                .filter(|backend| self.backends >> backend & 1 != 0);
            // An IPv6 datagram can claim an IPv4-mapped sender.
            let served = core.router().serves(envelope.from.ip()) && envelope.from.is_ipv4() == envelope.to.is_ipv4();
            match backend {
                Some(_) if !served => drop(self.strangers.fetch_add(1, Relaxed)),
                Some(backend) => {
                    self.frame.clear();
                    envelope.wrap(&NO_LINK, 0, &self.payload[..len], &mut self.frame);
                    core.offer(backend, Direction::Receive, &self.frame, None, now);
                }
                None => {}
            }
        }
        most
    }
}

impl Line for Ordinary {
    fn receive(&mut self, core: &mut Core, now: u64) -> u32 {
        if now < self.next_look {
            return 0;
        }
        let mut events = [EpollEvent::empty(); 8];
        let ready = self.ready.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        self.next_look = if ready == 0 { now + self.glance } else { now };
        events[..ready]
            .iter()
            .map(|event| self.read(event.data() as usize, (4 * BATCH / ready) as u32, core, now))
            .sum()
    }

    fn carries(&self, backend: usize, direction: Direction) -> bool {
        direction == Direction::Transmit && self.backends >> backend & 1 != 0
    }

    fn room(&mut self, _: u64) -> usize {
        BATCH - self.unsent.len()
    }

    fn send(&mut self, _: &mut Core, messages: &mut Vec<Message>) {
        self.unsent.extend(messages.drain(..));
    }

    fn flush(&mut self, core: &mut Core) {
        while let Some(message) = self.unsent.pop_front() {
            self.frame.clear();
            core.frames.copy(&message, &mut self.frame);
            let packet = Packet::parse(&self.frame).expect("floodway made its headers");
            let Envelope { from, to, .. } = packet.envelope();
            let socket = self.sockets.binary_search_by_key(&from.port(), |socket| socket.address.port());
            match socket.map(|socket| self.sockets[socket].send(from.ip(), to, packet.payload())) {
                Ok(Err(Errno::EAGAIN))
                    if self.full_since.get_or_insert_with(Instant::now).elapsed() < FULL_PATIENCE =>
                {
                    return self.unsent.push_front(message);
                }
                Ok(Ok(())) => {
                    self.full_since = None;
                    core.complete(message.frame, Ok(()));
                }
                _ => core.complete(message.frame, Err(Reason::SendFailed)),
            }
        }
    }

    fn need(&self) -> Need {
        if self.unsent.is_empty() { Need::Nothing } else { Need::Soon }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ready.0.as_fd())
    }

    fn tick(&mut self, _: &mut Core) -> Tally {
        let overflowed: u64 = self.sockets.iter().map(|socket| u64::from(socket.overflowed())).sum();
        Tally { kernel_dropped: self.overflowed_before + overflowed, lent: 0 }
    }

    /// Whatever a socket still got would be neither stored nor counted, so the ports close.
    fn recall(&mut self, core: &mut Core, now: u64) {
        self.unsent.drain(..).for_each(|message| core.put_back(message.frame));
        for socket in 0..self.sockets.len() {
            self.sockets[socket].stop_receiving();
            self.read(socket, LAST_READ, core, now);
        }
        self.overflowed_before = self.tick(core).kernel_dropped;
        self.sockets.clear();
    }
}
