//! Sending to a UDP server. A message of one frame gets new headers where it lies, and leaves by AF_XDP. The kernel
//! takes what must be fragmented, and all on a route that AF_XDP cannot follow.

use super::flow_sockets::FlowSockets;
use crate::host::RawUdpSocket;
use crate::memory::Pipeline;
use crate::transport::{Transport, XskSockets};
use floodway_engine::batch::MAX_RECORD;
use floodway_engine::forward::{Flow, FlowTable, PortAllocator, PortEvent, ServerActivity};
use floodway_engine::{BATCH, Direction, Envelope, Frame, LinkHeader, Memory, Message, NO_LINK, Packet, Reason};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::vec::Drain;

/// Nanoseconds for which a server is left alone after the kernel had no room or no route for it.
const BACK_OFF: u64 = 1_000_000;
/// Nanoseconds in which a port that has refused is marked as closed.
const VERDICT_DELAY: u64 = 20_000_000;
/// Nanoseconds in which a route that has really gone is noticed, and after which such a failure is forgotten.
const ROUTE_GRACE: u64 = 300_000_000;
const ROUTE_MEMORY: u64 = 2_000_000_000;
/// Nanoseconds for which a full flow table is reported.
const SHORTAGE_MEMORY: u64 = 5_000_000_000;
const UDP_HEADER: usize = 8;

/// How a server is reached now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::backend::servers) struct UdpPath {
    /// The gateway's address on that route.
    pub source: IpAddr,
    pub mtu: u32,
    /// None if everything goes by the kernel.
    pub link: Option<XskLink>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::backend::servers) struct XskLink {
    /// Its place in the plan.
    pub interface: usize,
    pub header: LinkHeader,
}

/// What the gate has settled for one message.
#[derive(Clone, Copy)]
pub(super) enum UdpRoute {
    /// floodway writes its headers, with this source.
    From(SocketAddr),
    /// It leaves by the socket in this slot.
    Socket(u16),
}

pub(in crate::backend::servers) struct UdpOutlet {
    /// With the first of its ports.
    address: SocketAddr,
    /// Those that nothing listens on.
    pub closed_ports: Vec<u16>,
    flows: Arc<FlowTable>,
    activity: Arc<ServerActivity>,
    /// Both only where the server sees the gateway's address.
    pub ports: Option<PortAllocator>,
    pub sockets: Option<FlowSockets>,
    /// None without privileges.
    pub raw: Option<RawUdpSocket>,
    path: Option<UdpPath>,
    blocked_until: u64,
    /// The first and the last time, of late, that the kernel had no route for a message.
    route_failures: Option<(u64, u64)>,
    /// When a flow last found no port.
    last_shortage: Option<u64>,
    admitted: usize,
}

impl UdpOutlet {
    pub(in crate::backend::servers) fn new(
        address: SocketAddr,
        flows: Arc<FlowTable>,
        activity: Arc<ServerActivity>,
    ) -> Self {
        Self {
            address,
            closed_ports: Vec::new(),
            flows,
            activity,
            ports: None,
            sockets: None,
            raw: None,
            path: None,
            blocked_until: 0,
            route_failures: None,
            last_shortage: None,
            admitted: 0,
        }
    }

    pub(in crate::backend::servers) fn set_path(&mut self, path: UdpPath) {
        if self.path.replace(path).is_some_and(|old| old.source != path.source) {
            self.sockets.iter_mut().for_each(FlowSockets::close_all);
        }
    }

    #[inline]
    pub(super) fn is_ready(&self, now: u64) -> bool {
        self.path.is_some() && now >= self.blocked_until
    }

    /// The interface whose AF_XDP socket it sends by.
    #[inline]
    pub(super) fn interface(&self) -> Option<usize> {
        Some(self.path.as_ref()?.link.as_ref()?.interface)
    }

    pub(super) fn has_open_sockets(&self) -> bool {
        self.sockets.as_ref().is_some_and(FlowSockets::is_any_open)
    }

    pub(super) fn discarded_replies(&self) -> u64 {
        self.activity.discarded_replies.load(Relaxed)
    }

    /// Whether it listens for what a terminal has sent to this port.
    #[inline]
    pub(super) fn is_open(&self, asked_port: u16) -> bool {
        self.closed_ports.is_empty()
            || !self.closed_ports.contains(&self.flows.server_port((self.address.ip(), asked_port).into()))
    }

    /// What keeps some of its messages waiting while it is up.
    pub(super) fn troubles(&self, now: u64) -> impl Iterator<Item = (SocketAddr, &'static str)> {
        let is_short = self.last_shortage.is_some_and(|last| now < last + SHORTAGE_MEMORY);
        let shortage = is_short.then_some((self.address, "its flow table is full of requests that have had no answer"));
        let closed = |&port: &u16| {
            ((self.address.ip(), port).into(), "nothing listens there; any other server that does gets them")
        };
        self.closed_ports.iter().map(closed).chain(shortage)
    }

    /// Notes the flow of a request that leaves now. None if the flow table has no place for it.
    #[inline]
    pub(super) fn admit(&mut self, request: &Packet<'_>, priority: usize, now: u64) -> Option<UdpRoute> {
        let flow = Flow::of(request);
        self.activity.note(PortEvent::Request, self.flows.server_port(flow.asked));
        let path = self.path.as_ref()?;
        let route = match (&mut self.ports, &mut self.sockets) {
            (Some(ports), _) if path.link.is_some() => {
                ports.assign(&flow, priority, now).map(|it| UdpRoute::From((path.source, it.port).into()))
            }
            (_, Some(sockets)) => sockets.assign(&flow, priority, now).map(UdpRoute::Socket),
            _ => {
                self.admitted = self.admitted.wrapping_add(1);
                self.flows.remember(&flow, self.admitted);
                Some(UdpRoute::From(flow.terminal))
            }
        };
        if route.is_none() {
            self.last_shortage = Some(now);
        }
        route
    }

    #[inline]
    fn envelope(&self, request: &Packet<'_>, route: UdpRoute) -> Envelope {
        let Envelope { to: asked, dscp, .. } = request.envelope();
        let to = SocketAddr::new(self.address.ip(), self.flows.server_port(asked));
        Envelope { from: if let UdpRoute::From(from) = route { from } else { to }, to, dscp }
    }

    /// An error on a socket may be the ICMP that an earlier datagram has met. Says whether it will close the port.
    fn note_error(&self, error: &io::Error, port: u16) -> bool {
        error.kind() == io::ErrorKind::ConnectionRefused && self.activity.note(PortEvent::Refusal, port)
    }

    /// Whether a message that the kernel has refused may wait for another try.
    fn should_retry(&mut self, error: &io::Error, now: u64) -> bool {
        match error.raw_os_error() {
            Some(libc::EAGAIN | libc::ENOBUFS | libc::EMFILE | libc::ECONNREFUSED) => true,
            Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENETDOWN | libc::EADDRNOTAVAIL) => {
                let recent = self.route_failures.filter(|&(_, last)| now < last + ROUTE_MEMORY);
                let first = recent.map_or(now, |(first, _)| first);
                self.route_failures = Some((first, now));
                // If the server is still up by then, a rule refuses this terminal alone, and it must not block the rest.
                now < first + ROUTE_GRACE
            }
            _ => false,
        }
    }
}

/// What is used for all of a backend's UDP servers.
pub(super) struct UdpSender {
    /// Messages with their new headers, and the interface that they are for.
    staged: Vec<Message>,
    interface: usize,
    /// Those that the kernel could not take now, in order.
    refused: Vec<Frame>,
    /// A message as it came, or a reply's payload; and a frame with new headers.
    original: Vec<u8>,
    rewritten: Vec<u8>,
}

impl UdpSender {
    pub(super) fn new() -> Self {
        Self {
            staged: Vec::with_capacity(BATCH),
            interface: 0,
            refused: Vec::with_capacity(BATCH),
            original: Vec::with_capacity(MAX_RECORD),
            rewritten: Vec::with_capacity(MAX_RECORD),
        }
    }

    /// Says whether the message is on its way.
    #[inline]
    pub(super) fn send(
        &mut self,
        outlet: &mut UdpOutlet,
        route: UdpRoute,
        mut message: Message,
        pipeline: &mut Pipeline,
        sockets: &mut XskSockets<'_>,
        now: u64,
    ) -> bool {
        // It must not overtake one that was refused.
        let Some(path) = outlet.path.filter(|_| outlet.is_ready(now)) else {
            self.refused.push(message.frame);
            return false;
        };
        if let Some(link) = &path.link
            && !pipeline.frames.is_long(&message)
            && let Some(request) = Packet::verified(pipeline.frames.memory.message(&message))
            && let envelope = outlet.envelope(&request, route)
            && envelope.packet_len(request.payload().len()) <= path.mtu as usize
        {
            if link.interface != self.interface {
                self.hand_over(pipeline, sockets);
                self.interface = link.interface;
            }
            pipeline.readdress(&mut message, &envelope, &link.header);
            self.staged.push(message);
            return true;
        }
        // Nor may it overtake what is in a TX ring.
        self.hand_over(pipeline, sockets);
        if let Some(socket) = outlet.interface().and_then(|interface| sockets.on(interface)) {
            socket.flush(pipeline);
        }
        let outcome = match self.send_by_kernel(outlet, route, &message, pipeline) {
            Err(error) if outlet.should_retry(&error, now) => {
                let is_closed = error.kind() == io::ErrorKind::ConnectionRefused;
                outlet.blocked_until = now + if is_closed { VERDICT_DELAY } else { BACK_OFF };
                self.refused.push(message.frame);
                return false;
            }
            sent => sent.unwrap_or(Err(Reason::SendFailed)),
        };
        pipeline.complete(message.frame, outcome);
        outcome.is_ok()
    }

    /// Ends a batch. Gives the messages that must be sent again.
    pub(super) fn finish(&mut self, pipeline: &mut Pipeline, sockets: &mut XskSockets<'_>) -> Drain<'_, Frame> {
        self.hand_over(pipeline, sockets);
        self.refused.drain(..)
    }

    fn hand_over(&mut self, pipeline: &mut Pipeline, sockets: &mut XskSockets<'_>) {
        match sockets.on(self.interface) {
            _ if self.staged.is_empty() => {}
            Some(socket) => socket.send(pipeline, &mut self.staged),
            // The link has failed since the gate looked, and their own headers are gone.
            None => pipeline.complete_all(self.staged.drain(..).map(|message| message.frame), Err(Reason::SendFailed)),
        }
    }

    #[inline(never)]
    fn send_by_kernel(
        &mut self,
        outlet: &mut UdpOutlet,
        route: UdpRoute,
        message: &Message,
        pipeline: &Pipeline,
    ) -> io::Result<Result<(), Reason>> {
        self.original.clear();
        pipeline.frames.copy_datagram(message, &mut self.original);
        let Some(request) = Packet::verified(&self.original) else { return Ok(Err(Reason::BadChecksum)) };
        let envelope = outlet.envelope(&request, route);
        let payload = request.payload();
        if payload.len() > envelope.capacity() {
            return Ok(Err(Reason::SendFailed));
        }
        let mut send = |outlet: &mut UdpOutlet| match route {
            UdpRoute::Socket(slot) => outlet.sockets.as_mut().expect("it gave the slot").send(slot, &envelope, payload),
            UdpRoute::From(_) => {
                self.rewritten.clear();
                envelope.wrap(&NO_LINK, 0, payload, &mut self.rewritten);
                let datagram = &self.rewritten[self.rewritten.len() - payload.len() - UDP_HEADER..];
                outlet.raw.as_ref().expect("only a gateway with XDP writes headers").send(&envelope, datagram)
            }
        };
        let sent = match send(outlet) {
            Err(error) if outlet.note_error(&error, envelope.to.port()) => Err(error),
            // It may be about an earlier datagram, and has been cleared now.
            Err(_) => send(outlet),
            sent => sent,
        };
        sent.map(Ok)
    }

    /// Ranks the replies that wait in one flow's socket, and says how many.
    pub(super) fn receive_replies(
        &mut self,
        outlet: &UdpOutlet,
        slot: u16,
        backend: usize,
        pipeline: &mut Pipeline,
        now: u64,
    ) -> u32 {
        let Some((sockets, flow)) = outlet.sockets.as_ref().and_then(|it| Some((it, it.flow(slot)?))) else { return 0 };
        self.original.resize(u16::MAX.into(), 0);
        for count in 0..BATCH as u32 {
            let len = match sockets.receive(slot, &mut self.original) {
                Ok(len) => len,
                Err(error) => {
                    outlet.note_error(&error, outlet.flows.server_port(flow.asked));
                    return count;
                }
            };
            outlet.activity.note(PortEvent::Answer, outlet.flows.server_port(flow.asked));
            let (envelope, link) = flow.reply(0, len);
            if len > envelope.capacity() {
                outlet.activity.discarded_replies.fetch_add(1, Relaxed);
                continue;
            }
            self.rewritten.clear();
            envelope.wrap(&link, fastrand::u16(..), &self.original[..len], &mut self.rewritten);
            pipeline.offer(backend, Direction::Transmit, &self.rewritten, None, now);
        }
        BATCH as u32
    }
}
