//! Ordinary UDP sockets, for the backends whose datagrams end in floodway.
//!
//! They bring in what XDP had to pass, or everything with `terminals.listen`, and send what needs the kernel's routes,
//! neighbours or fragmentation. Datagrams get headers on the way in, so that the engine treats them like any others.

use super::{Transport, Wakeup};
use crate::host::UdpSocket;
use crate::memory::Pipeline;
use crate::{Error, Result};
use floodway_engine::{BATCH, BackendSet, Direction, Envelope, Message, NO_LINK, Packet, Reason};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use std::collections::{BTreeSet, VecDeque};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Nanoseconds between polls of sockets that were empty, where AF_XDP carries nearly everything.
const POLL_GAP: u64 = 50_000;
/// How long a full send buffer may hold up all that is sent. Messages for terminals that do not answer ARP keep it
/// full for seconds.
const FULL_TIMEOUT: Duration = Duration::from_millis(5);
/// More than a socket's buffer holds.
const LAST_READ: u32 = 1 << 15;

pub(crate) struct UdpTransport {
    backends: BackendSet,
    /// In the order of their ports.
    sockets: Vec<UdpSocket>,
    ready: Epoll,
    poll_gap: u64,
    next_poll: u64,
    strangers: Arc<AtomicU64>,
    payload: Box<[u8]>,
    frame: Vec<u8>,
    unsent: VecDeque<Message>,
    full_since: Option<Instant>,
    /// What sockets that are closed had dropped.
    overflowed_before: u64,
}

/// Where the sockets are bound.
#[derive(Clone, Copy)]
pub(crate) enum UdpBinding<'a> {
    /// To this address. Its port is ignored.
    Address(SocketAddr),
    /// To every address, beside XDP on this interface.
    BesideXdp(&'a str),
}

impl UdpBinding<'_> {
    fn bind(self, port: u16) -> nix::Result<UdpSocket> {
        match self {
            Self::Address(mut address) => {
                address.set_port(port);
                UdpSocket::bind(address, 0)
            }
            Self::BesideXdp(interface) => {
                let scope = nix::net::if_::if_nametoindex(interface).unwrap_or(0);
                match UdpSocket::bind(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), scope) {
                    Err(Errno::EAFNOSUPPORT) => UdpSocket::bind((Ipv4Addr::UNSPECIFIED, port).into(), scope),
                    bound => bound,
                }
            }
        }
    }
}

fn cannot_listen(port: u16, error: Errno) -> Error {
    let remedy = match error {
        Errno::EACCES => "grant CAP_NET_BIND_SERVICE, or choose a port above 1023",
        Errno::EADDRNOTAVAIL => "choose an address of this host for `terminals.listen`",
        _ => "stop what listens there (`ss -ulpn` shows it), or choose another port",
    };
    Error::Failure(format!("cannot listen on UDP port {port}: {}; {remedy}", error.desc()))
}

impl UdpTransport {
    /// Binds the `ports` of some backends.
    pub(crate) fn open(binding: UdpBinding<'_>, backends: BackendSet, ports: BTreeSet<u16>) -> Result<Self> {
        let ready = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::cannot("make an epoll instance"))?;
        let mut sockets = Vec::new();
        for port in ports {
            let socket = binding.bind(port).map_err(|error| cannot_listen(port, error))?;
            let event = EpollEvent::new(EpollFlags::EPOLLIN, sockets.len() as u64);
            ready.add(&socket, event).map_err(|error| cannot_listen(port, error))?;
            sockets.push(socket);
        }
        Ok(Self {
            backends,
            sockets,
            ready,
            poll_gap: if matches!(binding, UdpBinding::BesideXdp(_)) { POLL_GAP } else { 0 },
            next_poll: 0,
            strangers: Arc::default(),
            payload: vec![0; 1 << 16].into(),
            frame: Vec::with_capacity(floodway_engine::batch::MAX_RECORD),
            unsent: VecDeque::with_capacity(BATCH),
            full_since: None,
            overflowed_before: 0,
        })
    }

    /// The count of the datagrams from outside `terminals.from`.
    pub(crate) fn strangers(&self) -> Arc<AtomicU64> {
        self.strangers.clone()
    }

    /// Whether a backend's messages in this direction can leave by it.
    pub(crate) fn carries(&self, backend: usize, direction: Direction) -> bool {
        direction == Direction::Transmit && self.backends.contains(backend)
    }

    /// Readable when there is something to receive.
    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.ready.0.as_fd()
    }

    pub(crate) fn kernel_dropped(&self) -> u64 {
        self.overflowed_before + self.sockets.iter().map(|socket| u64::from(socket.overflowed())).sum::<u64>()
    }

    /// For a stop. Whatever a socket still got would be neither stored nor counted, so the ports close.
    pub(crate) fn close(&mut self, pipeline: &mut Pipeline, now: u64) {
        self.unsent.drain(..).for_each(|message| pipeline.put_back(message.frame));
        for socket in 0..self.sockets.len() {
            self.sockets[socket].stop_receiving();
            self.read(socket, LAST_READ, pipeline, now);
        }
        self.overflowed_before = self.kernel_dropped();
        self.sockets.clear();
    }

    /// Reads up to `most` datagrams from one socket, and says how many.
    fn read(&mut self, socket: usize, most: u32, pipeline: &mut Pipeline, now: u64) -> u32 {
        for count in 0..most {
            let Some((envelope, len)) = self.sockets[socket].receive(&mut self.payload) else { return count };
            let backend = pipeline
                .router()
                .backend_at(envelope.to.ip(), envelope.to.port())
                .filter(|backend| self.backends.contains(*backend));
            // An IPv6 datagram can claim an IPv4-mapped sender.
            let served =
                pipeline.router().serves(envelope.from.ip()) && envelope.from.is_ipv4() == envelope.to.is_ipv4();
            match backend {
                Some(_) if !served => drop(self.strangers.fetch_add(1, Relaxed)),
                Some(backend) => {
                    self.frame.clear();
                    envelope.wrap(&NO_LINK, 0, &self.payload[..len], &mut self.frame);
                    pipeline.offer(backend, Direction::Receive, &self.frame, None, now);
                }
                None => {}
            }
        }
        most
    }
}

impl Transport for UdpTransport {
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        if now < self.next_poll {
            return 0;
        }
        let mut events = [EpollEvent::empty(); 8];
        let ready = self.ready.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        self.next_poll = if ready == 0 { now + self.poll_gap } else { now };
        events[..ready]
            .iter()
            .map(|event| self.read(event.data() as usize, (4 * BATCH / ready) as u32, pipeline, now))
            .sum()
    }

    fn room(&self) -> usize {
        BATCH - self.unsent.len()
    }

    fn send(&mut self, _: &mut Pipeline, messages: &mut Vec<Message>) {
        self.unsent.extend(messages.drain(..));
    }

    fn flush(&mut self, pipeline: &mut Pipeline) {
        while let Some(message) = self.unsent.pop_front() {
            self.frame.clear();
            pipeline.frames.copy_datagram(&message, &mut self.frame);
            let packet = Packet::parse(&self.frame).expect("floodway made its headers");
            let Envelope { from, to, .. } = packet.envelope();
            let socket = self.sockets.binary_search_by_key(&from.port(), |socket| socket.address.port());
            match socket.map(|socket| self.sockets[socket].send(from.ip(), to, packet.payload())) {
                Ok(Err(Errno::EAGAIN)) if self.full_since.get_or_insert_with(Instant::now).elapsed() < FULL_TIMEOUT => {
                    return self.unsent.push_front(message);
                }
                Ok(Ok(())) => {
                    self.full_since = None;
                    pipeline.complete(message.frame, Ok(()));
                }
                _ => pipeline.complete(message.frame, Err(Reason::SendFailed)),
            }
        }
    }

    fn wakeup(&self) -> Wakeup {
        if self.unsent.is_empty() { Wakeup::OnEvent } else { Wakeup::Soon }
    }
}
