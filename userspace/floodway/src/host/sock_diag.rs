//! The UDP sockets of this network namespace, by sock_diag.

use super::netlink;
use netlink_packet_core::NLM_F_DUMP;
use netlink_packet_sock_diag::inet::{ExtensionFlags, InetRequest, SocketId, StateFlags};
use netlink_packet_sock_diag::{AF_INET, AF_INET6, IPPROTO_UDP, SockDiagMessage};
use std::fs::File;
use std::io;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;

/// A bound socket.
pub(crate) struct Listener {
    pub address: SocketAddr,
    pub is_v6: bool,
    pub is_connected: bool,
    /// The interface that it is bound to, or 0.
    pub interface: u32,
}

pub(crate) struct SockDiag(netlink_sys::Socket);

impl SockDiag {
    pub(crate) fn open() -> io::Result<Self> {
        netlink::open(libc::NETLINK_SOCK_DIAG).map(Self)
    }

    pub(crate) fn listening(&self, ports: &[u16]) -> io::Result<Vec<Listener>> {
        // The kernel can pick out one port, or give all.
        let mut listeners = self.bound_to(if let [only] = ports { *only } else { 0 })?;
        listeners.retain(|listener| ports.contains(&listener.address.port()));
        Ok(listeners)
    }

    pub(crate) fn all(&self) -> io::Result<Vec<Listener>> {
        self.bound_to(0)
    }

    /// Port 0 stands for any.
    fn bound_to(&self, source_port: u16) -> io::Result<Vec<Listener>> {
        let mut listeners = Vec::new();
        for (family, socket_id) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            let socket_id = SocketId { source_port, ..socket_id };
            let extensions = ExtensionFlags::empty();
            let states = StateFlags::all();
            let request = InetRequest { family, protocol: IPPROTO_UDP, extensions, states, socket_id };
            let answers = netlink::ask_0_9(&self.0, SockDiagMessage::InetRequest(request), NLM_F_DUMP)?;
            listeners.extend(answers.iter().filter_map(|answer| {
                let SockDiagMessage::InetResponse(socket) = answer else { return None };
                let id = &socket.header.socket_id;
                Some(Listener {
                    address: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
                    is_v6: family == AF_INET6,
                    is_connected: id.destination_port != 0,
                    interface: id.interface_id,
                })
            }));
        }
        Ok(listeners)
    }
}

/// The count of the datagrams that all sockets of a namespace have read.
pub(crate) struct UdpInCounter {
    /// Each file with the text that its count follows.
    files: Vec<(File, &'static str)>,
    text: Box<[u8]>,
}

impl UdpInCounter {
    /// For the calling thread's namespace.
    pub(crate) fn open() -> io::Result<Self> {
        let mut files = vec![(File::open("/proc/thread-self/net/snmp")?, "Udp:")];
        // A kernel without IPv6 has no such file.
        files.extend(File::open("/proc/thread-self/net/snmp6").ok().map(|file| (file, "Udp6InDatagrams")));
        Ok(Self { files, text: vec![0; 16 << 10].into() })
    }

    pub(crate) fn count(&mut self) -> u64 {
        let count = |(file, label): &(File, &str)| {
            let len = file.read_at(&mut self.text, 0).ok()?;
            let mut lines = str::from_utf8(&self.text[..len]).ok()?.lines();
            lines.find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse::<u64>().ok())
        };
        self.files.iter().filter_map(count).sum()
    }
}
