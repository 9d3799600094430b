//! A worker's way to a backend's servers.

mod flow_sockets;
mod gate;
mod resends;
mod return_delay;
mod server;
mod stream;
mod udp;

pub(super) use flow_sockets::FlowSockets;
pub(super) use resends::FrameCopy;
pub(super) use server::{Outlet, Server, ServerId};
pub(super) use stream::{StreamConnection, window_cost};
pub(super) use udp::{UdpOutlet, UdpPath, XskLink};

use crate::memory::Pipeline;
use crate::transport::{BackendChannel, BackendStatus, Egress, Transport, Wakeup, XskSockets};
use floodway_engine::forward::{Balance, Member, ServerState};
use floodway_engine::{BATCH, Engine, Gate, MAIN_LANE, Memory, Message, Reason};
use gate::{Dispatch, ServerGate};
use nix::sys::epoll::{Epoll, EpollEvent, EpollTimeout};
use resends::Resends;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use udp::UdpSender;

/// Nanoseconds for which a removed server may still acknowledge what it was sent.
const LAST_ACKS: u64 = 2_000_000_000;

/// An entry of a new list of servers.
pub(super) enum ListEntry {
    Kept(ServerId),
    New(Box<Member<Server>>),
}

pub(super) struct ServersEgress {
    backend: usize,
    gate: ServerGate,
    udp: UdpSender,
    /// It has every server's [`FlowSockets`].
    flow_sockets: Arc<Epoll>,
    /// Connections that get no more, each with the time when what is unconfirmed goes another way.
    closing: Vec<(StreamConnection, u64)>,
    resends: Resends,
    /// The backend's thread works until this is closed.
    channel: Arc<BackendChannel>,
}

impl ServersEgress {
    pub(super) fn new(
        backend: usize,
        balance: Balance,
        flow_sockets: Arc<Epoll>,
        channel: Arc<BackendChannel>,
    ) -> Self {
        Self {
            backend,
            gate: ServerGate::new(balance),
            udp: UdpSender::new(),
            flow_sockets,
            closing: Vec::new(),
            resends: Resends::default(),
            channel,
        }
    }

    /// None once it has been removed.
    pub(super) fn member(&mut self, id: ServerId) -> Option<&mut Member<Server>> {
        self.gate.member(id)
    }

    pub(super) fn set_list(&mut self, list: Vec<ListEntry>, now: u64) {
        let mut old = std::mem::take(&mut self.gate.balancer.members);
        for entry in list {
            self.gate.balancer.members.extend(match entry {
                ListEntry::Kept(id) => old.extract_if(.., |member| member.server.id == id).next(),
                ListEntry::New(member) => Some(*member),
            });
        }
        let removed = old.iter_mut().filter_map(|member| member.server.take_connection());
        self.closing.extend(removed.map(|connection| (connection, now + LAST_ACKS)));
        self.gate.set_rates();
    }

    /// Gives every server the backend's rate again.
    pub(super) fn reset_rates(&mut self) {
        self.gate.balancer.members.iter_mut().for_each(|member| member.server.own_rate = None);
        self.gate.set_rates();
    }

    /// A server's connection has broken or stalled. `unconfirmed` messages were written, and are sent again like the `copies`.
    pub(super) fn note_break(&mut self, id: ServerId, unconfirmed: usize, copies: Vec<FrameCopy>) {
        if let Some(Member { server, .. }) = self.member(id) {
            server.resent += (unconfirmed + copies.len()) as u64;
            let connection = server.take_connection();
            self.closing.extend(connection.map(|connection| (connection, 0)));
        }
        self.resends.add(copies);
    }

    fn connections(&self) -> impl Iterator<Item = &StreamConnection> {
        let open = self.gate.balancer.members.iter().filter_map(|member| member.server.connection());
        open.chain(self.closing.iter().map(|(connection, _)| connection))
    }

    fn each_connection(&mut self, visit: impl FnMut(&mut StreamConnection)) {
        let open = self.gate.balancer.members.iter_mut().filter_map(|member| member.server.connection_mut());
        open.chain(self.closing.iter_mut().map(|(connection, _)| connection)).for_each(visit);
    }

    fn awaits_acknowledgement(&self) -> bool {
        self.connections().any(|connection| connection.transport.has_unconfirmed())
    }

    fn has_flow_sockets(&self) -> bool {
        self.gate.balancer.members.iter().any(|member| member.server.udp().is_some_and(UdpOutlet::has_open_sockets))
    }

    fn receive_replies(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        let mut events = [EpollEvent::empty(); BATCH];
        let ready = self.flow_sockets.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
        let mut received = 0;
        for (id, slot) in events[..ready].iter().map(FlowSockets::socket_of) {
            let mut members = self.gate.balancer.members.iter_mut();
            if let Some(Outlet::Udp(outlet)) = members.find(|it| it.server.id == id).map(|it| &mut it.server.outlet) {
                received += self.udp.receive_replies(outlet, slot, self.backend, pipeline, now);
            }
        }
        received
    }
}

impl Transport for ServersEgress {
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        self.each_connection(|connection| _ = connection.transport.receive(pipeline, now));
        let is_over = |(connection, deadline): &mut (StreamConnection, u64)| {
            now >= *deadline || !connection.transport.has_unconfirmed()
        };
        self.closing.extract_if(.., is_over).for_each(|(connection, _)| connection.transport.take_back(pipeline));
        self.resends.offer_some(self.backend, self.room() > 0, pipeline, now);
        if self.has_flow_sockets() { self.receive_replies(pipeline, now) } else { 0 }
    }

    fn room(&self) -> usize {
        let is_open = self.gate.balancer.members.iter().any(Member::is_in_service) && !self.channel.is_closed();
        if is_open { BATCH } else { 0 }
    }

    fn send(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>) {
        self.send_batch(pipeline, messages, XskSockets(&mut []));
    }

    fn flush(&mut self, pipeline: &mut Pipeline) {
        self.each_connection(|connection| connection.flush(pipeline));
    }

    fn wakeup(&self) -> Wakeup {
        self.connections().map(|connection| connection.transport.wakeup()).max().unwrap_or(Wakeup::OnEvent)
    }
}

impl Egress for ServersEgress {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        Some(self)
    }

    fn status(&mut self, now: u64) -> BackendStatus {
        let members = &self.gate.balancer.members;
        let servers = Vec::from_iter(members.iter().map(|member| Server::stats(member, self.gate.rate, now)));
        let causes = servers.iter().filter_map(|it| Some(format!("{}: {}", it.address, it.down_reason.as_ref()?)));
        let serving = members.iter().filter(|member| member.is_in_service()).filter_map(|member| member.server.udp());
        let is_down = servers.iter().all(|server| !server.up);
        BackendStatus {
            down: is_down.then(|| format!("no server is up ({})", Vec::from_iter(causes).join("; "))),
            unreachable: serving.flat_map(|outlet| outlet.troubles(now)).collect(),
            is_starting: members.is_empty() || members.iter().any(|member| member.state() == ServerState::Unknown),
            servers,
            pace: None,
        }
    }

    fn note_sockets(&mut self, sockets: &XskSockets<'_>) {
        self.gate.note_sockets(sockets);
    }

    fn gate(&mut self, engine: &mut Engine, now: u64) -> Option<&mut dyn Gate> {
        self.gate.begin(engine, now);
        Some(&mut self.gate)
    }

    fn send_batch(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>, mut sockets: XskSockets<'_>) {
        let ServerGate { balancer, cleared, now, .. } = &mut self.gate;
        for (message, dispatch) in messages.drain(..).zip(cleared.drain(..)) {
            match dispatch {
                Dispatch::Drop => pipeline.complete(message.frame, Err(Reason::SendFailed)),
                Dispatch::Stream(server) => {
                    let server = &mut balancer.members[server].server;
                    server.sent += 1;
                    server.connection_mut().expect("it had room").add(message);
                }
                Dispatch::Udp(server, route, ticket) => {
                    let Server { outlet: Outlet::Udp(outlet), id, sent, .. } = &mut balancer.members[server].server
                    else {
                        unreachable!("the gate goes by the outlet")
                    };
                    if let Some(ticket) = ticket {
                        let (engine, frames) = pipeline.engine(self.backend).expect("only an owner has an egress");
                        engine.expect_reply(frames.memory.message(&message), *id, ticket);
                    }
                    *sent += u64::from(self.udp.send(outlet, route, message, pipeline, &mut sockets, *now));
                }
            }
        }
        self.udp.finish(pipeline, &mut sockets).rev().for_each(|frame| pipeline.retry(frame, MAIN_LANE));
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.has_flow_sockets().then(|| self.flow_sockets.0.as_fd())
    }

    fn next_check(&self) -> Option<u64> {
        self.gate.next_check.into_iter().chain(self.resends.next_batch()).min()
    }

    /// The thread that writes the streams may have no other core.
    fn waits_for_process(&self) -> bool {
        self.awaits_acknowledgement()
    }

    fn tick(&mut self, engine: &Engine, now: u64) {
        self.gate.tick(engine, now);
    }

    fn has_unconfirmed(&self) -> bool {
        self.awaits_acknowledgement() || (self.resends.next_batch().is_some() && self.room() > 0)
    }

    fn recall(&mut self, pipeline: &mut Pipeline) {
        self.channel.close();
        self.each_connection(|connection| connection.transport.recall(pipeline));
        self.resends.offer_all(self.backend, pipeline, self.gate.now);
    }
}

impl Drop for ServersEgress {
    fn drop(&mut self) {
        self.channel.close();
    }
}
