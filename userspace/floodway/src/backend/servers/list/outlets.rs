//! Makes what a worker needs for a new server, so that the worker itself allocates and opens none of it.

use crate::backend::servers::config::{Protocol, ServerOptions};
use crate::backend::servers::egress::{FlowSockets, Outlet, Server, UdpOutlet};
use crate::backend::servers::monitor::ServerHandle;
use crate::host::{self, RawUdpSocket};
use crate::{Error, Result};
use floodway_engine::forward::{
    FlowTable, Member, PortAllocator, PortSet, ReplySource, ServerActivity, ServerState, SourceAddress,
};
use ipnet::IpNet;
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::net::SocketAddr;
use std::sync::Arc;

/// The host's ephemeral ports are left to it, unless fewer than so many others remain.
const LEAST_PORTS: usize = 16_384;
/// The most flows of one server that have a socket each.
const MAX_FLOW_SOCKETS: u64 = 4096;

pub(super) struct NewServer {
    pub handle: Arc<ServerHandle>,
    pub member: Box<Member<Server>>,
    pub activity: Arc<ServerActivity>,
    /// For a UDP server, where there is XDP.
    pub replies: Option<ReplySource>,
}

pub(super) struct OutletFactory {
    pub flow_sockets: Arc<Epoll>,
    /// The ports that the host's own sockets have.
    pub taken_ports: Arc<PortSet>,
    /// The backend's.
    to: Vec<IpNet>,
    /// How many files the flows of all servers may keep open.
    descriptors: u64,
}

fn gateway_ports() -> Vec<u16> {
    let ephemeral = host::ephemeral_ports();
    let all = 1024..=u16::MAX;
    let others =
        Vec::from_iter(all.clone().filter(|port| ephemeral.as_ref().is_none_or(|range| !range.contains(port))));
    if others.len() >= LEAST_PORTS { others } else { all.collect() }
}

fn random_key() -> u64 {
    getrandom::u64().expect("Linux has getrandom")
}

impl OutletFactory {
    pub(super) fn new(options: &ServerOptions, to: &[IpNet], backends: usize) -> Result<Self> {
        let flow_sockets =
            Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map_err(Error::cannot("make an epoll instance"))?;
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).map_err(Error::cannot("read the limit on open files"))?;
        if options.protocol == Protocol::Udp(SourceAddress::Gateway) {
            setrlimit(Resource::RLIMIT_NOFILE, most, most).map_err(Error::cannot("raise the limit on open files"))?;
        }
        // Servers that are added one by one can come to four times this, and all backends together must leave half.
        let descriptors = most / 8 / backends as u64;
        Ok(Self { flow_sockets: Arc::new(flow_sockets), taken_ports: Arc::default(), to: to.to_vec(), descriptors })
    }

    /// It is one of so many `servers`.
    pub(super) fn make(&self, handle: Arc<ServerHandle>, state: ServerState, servers: usize) -> Result<NewServer> {
        let activity = Arc::new(ServerActivity::new(&handle.url.ports(&handle.context.options.udp_ports)));
        let (outlet, replies, only_v6) = match handle.context.options.protocol {
            Protocol::Stream(_) => (Outlet::Stream(None), None, None),
            Protocol::Udp(source) => {
                let (outlet, replies) = self.udp(&handle, source, &activity, servers)?;
                let only_v6 = (source == SourceAddress::Terminal).then_some(replies.address.is_ipv6());
                (Outlet::Udp(Box::new(outlet)), handle.context.xdp.is_some().then_some(replies), only_v6)
            }
        };
        let url = handle.url.to_string();
        let member = Box::new(Member::new(&url, only_v6, state, Server::new(handle.id, url.clone(), outlet)));
        Ok(NewServer { handle, member, activity, replies })
    }

    fn udp(
        &self,
        ServerHandle { id, url, context, .. }: &ServerHandle,
        source: SourceAddress,
        activity: &Arc<ServerActivity>,
        servers: usize,
    ) -> Result<(UdpOutlet, ReplySource)> {
        let udp_ports = &context.options.udp_ports;
        let address = url.probed(udp_ports).expect("it is a UDP server");
        let own = self.to.iter().find(|net| net.addr().is_ipv4() == address.is_ipv4()).unwrap_or(&self.to[0]);
        let new_table = || FlowTable::new(url.port, SocketAddr::new(own.addr(), udp_ports[0]), random_key());
        let flows = Arc::new(new_table());
        let mut outlet = UdpOutlet::new(address, flows.clone(), activity.clone());
        if context.xdp.is_some() {
            outlet.raw =
                Some(RawUdpSocket::open(address.ip()).map_err(Error::cannot(format!("open a socket for {url}")))?);
        }
        if source == SourceAddress::Gateway {
            let ports = || {
                PortAllocator::new(
                    flows.clone(),
                    gateway_ports(),
                    context.priorities,
                    self.taken_ports.clone(),
                    random_key(),
                )
            };
            outlet.ports = context.xdp.is_some().then(ports);
            let count = (self.descriptors / servers as u64).clamp(1, MAX_FLOW_SOCKETS) as u16;
            outlet.sockets =
                Some(FlowSockets::new(new_table(), count, context.priorities, self.flow_sockets.clone(), *id));
        }
        let ports = url.ports(udp_ports);
        let activity = activity.clone();
        Ok((outlet, ReplySource { backend: context.backend, address: address.ip(), ports, source, flows, activity }))
    }
}
