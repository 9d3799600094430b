//! An ordinary socket for each flow, where a server sees the gateway's address and XDP would not see its replies.

use floodway_engine::Envelope;
use floodway_engine::forward::{Flow, FlowTable, PortAllocator, PortAssignment};
use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use socket2::{Domain, Socket, Type};
use std::io::{self, Read};
use std::sync::Arc;

/// Flows get a slot here in the way that they get a port elsewhere.
pub(in crate::backend::servers) struct FlowSockets {
    slots: PortAllocator,
    sockets: Vec<Option<Socket>>,
    is_any_open: bool,
    epoll: Arc<Epoll>,
    /// Its server's id.
    owner: u32,
}

impl FlowSockets {
    pub(in crate::backend::servers) fn new(
        table: FlowTable,
        count: u16,
        priorities: usize,
        epoll: Arc<Epoll>,
        owner: u32,
    ) -> Self {
        let slots =
            PortAllocator::new(Arc::new(table), (0..count).collect(), priorities, Arc::default(), fastrand::u64(..));
        Self { slots, sockets: (0..count).map(|_| None).collect(), is_any_open: false, epoll, owner }
    }

    /// The server and slot of a socket that is readable.
    pub(super) fn socket_of(event: &EpollEvent) -> (u32, u16) {
        ((event.data() >> 16) as u32, event.data() as u16)
    }

    pub(super) fn is_any_open(&self) -> bool {
        self.is_any_open
    }

    pub(super) fn assign(&mut self, flow: &Flow, priority: usize, now: u64) -> Option<u16> {
        let PortAssignment { port: slot, is_new } = self.slots.assign(flow, priority, now)?;
        if is_new {
            // A new socket has a new port, so a late reply to the old flow reaches nobody.
            self.sockets[usize::from(slot)] = None;
        }
        Some(slot)
    }

    /// Each is bound to the source address that the route had when it was opened.
    pub(super) fn close_all(&mut self) {
        self.sockets.fill_with(|| None);
        self.is_any_open = false;
    }

    pub(super) fn send(&mut self, slot: u16, envelope: &Envelope, payload: &[u8]) -> io::Result<()> {
        let socket = match &self.sockets[usize::from(slot)] {
            Some(socket) => socket,
            None => {
                let socket = self.open(slot, envelope)?;
                self.is_any_open = true;
                self.sockets[usize::from(slot)].insert(socket)
            }
        };
        socket.send(payload).map(drop)
    }

    fn open(&self, slot: u16, &Envelope { to, dscp, .. }: &Envelope) -> io::Result<Socket> {
        let socket = Socket::new(Domain::for_address(to), Type::DGRAM.nonblocking(), None)?;
        match u32::from(dscp) << 2 {
            0 => {}
            class if to.is_ipv4() => socket.set_tos_v4(class)?,
            class => socket.set_tclass_v6(class)?,
        }
        socket.connect(&to.into())?;
        self.epoll.add(&socket, EpollEvent::new(EpollFlags::EPOLLIN, u64::from(self.owner) << 16 | u64::from(slot)))?;
        Ok(socket)
    }

    /// The flow of a socket.
    pub(super) fn flow(&self, slot: u16) -> Option<Flow> {
        self.slots.table().get(slot)
    }

    /// Reads a reply, and gives its length.
    pub(super) fn receive(&self, slot: u16, payload: &mut [u8]) -> io::Result<usize> {
        let len = self.sockets[usize::from(slot)].as_ref().ok_or(io::ErrorKind::WouldBlock)?.read(payload)?;
        self.slots.table().answer(slot);
        Ok(len)
    }
}
