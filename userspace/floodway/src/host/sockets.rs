//! The UDP sockets of this network namespace, by sock_diag.

use super::netlink;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags, nlas::Nla};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_UDP, SockDiagMessage};
use std::io;
use std::net::IpAddr;

/// A bound socket. Its figures are in the bytes that the kernel charges, which include its own overhead.
pub(crate) struct Listener {
    pub address: IpAddr,
    pub unread: u64,
    pub buffer: u64,
}

pub(crate) struct Sockets(netlink_sys::Socket);

impl Sockets {
    pub(crate) fn open() -> io::Result<Self> {
        netlink::open(netlink_sys::protocols::NETLINK_SOCK_DIAG).map(Self)
    }

    pub(crate) fn listening(&self, ports: &[u16]) -> io::Result<Vec<Listener>> {
        let mut listeners = Vec::new();
        for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            // The kernel can pick out one port, or give all.
            let socket_id = SocketId { source_port: if let [only] = ports { *only } else { 0 }, ..socket_id };
            let (extensions, states) = (ExtensionFlags::SKMEMINFO, StateFlags::all());
            let request = InetRequest { family, protocol: IPPROTO_UDP, extensions, states, socket_id };
            let answers = netlink::ask(&self.0, SockDiagMessage::InetRequest(request), NLM_F_DUMP)?;
            listeners.extend(answers.iter().filter_map(|answer| {
                let SockDiagMessage::InetResponse(socket) = answer else { return None };
                let id = Some(&socket.header.socket_id).filter(|id| ports.contains(&id.source_port))?;
                let memory =
                    socket.nlas.iter().find_map(|nla| if let Nla::MemInfo(it) = nla { Some(it) } else { None })?;
                let (unread, buffer) = (memory.receive_queue.into(), memory.receive_queue_max.into());
                Some(Listener { address: id.source_address.to_canonical(), unread, buffer })
            }));
        }
        Ok(listeners)
    }
}

/// How many datagrams all sockets of the calling thread's namespace have read.
pub(crate) fn datagrams_read() -> Option<u64> {
    let count = |file: &str, label: &str| {
        let text = std::fs::read_to_string(format!("/proc/thread-self/net/{file}")).ok()?;
        text.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(count("snmp", "Udp:")? + count("snmp6", "Udp6InDatagrams").unwrap_or(0))
}
