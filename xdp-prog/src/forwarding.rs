//! What XDP must know where floodway forwards to servers: this host's addresses, and the servers'.

use crate::layout::{IpPrefix, ServerEntry, ServerKey};
use crate::shared_state::SharedState;
use floodway_engine::forward::SourceAddress;
use ipnet::IpNet;
use libbpf_rs::{Error, MapCore, MapFlags, MapHandle};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use zerocopy::IntoBytes;

pub struct ForwardingMaps {
    pub(crate) host_addresses: MapHandle,
    pub(crate) servers: MapHandle,
    pub(crate) shared_state: SharedState,
}

fn prefix(address: IpAddr) -> IpPrefix {
    IpNet::from(address).into()
}

fn server_key(address: IpAddr, udp_port: u16) -> ServerKey {
    ServerKey { address: prefix(address), udp_port: udp_port.into() }
}

impl ForwardingMaps {
    /// Of all that a backend's `to` covers, steers only what is for this host.
    pub fn set_host_only(&self, backend: usize) {
        self.shared_state.global().host_only.fetch_or(1 << backend, Relaxed);
    }

    pub fn add_host_address(&self, address: IpAddr) -> Result<(), Error> {
        self.host_addresses.update(prefix(address).as_bytes(), 1u32.as_bytes(), MapFlags::ANY)
    }

    pub fn remove_host_address(&self, address: IpAddr) {
        // It fails only if another backend has removed it already.
        let _ = self.host_addresses.delete(prefix(address).as_bytes());
    }

    /// Steers a server's replies where they come in by one of the set of `ports`.
    pub fn set_server(
        &self,
        address: IpAddr,
        udp_ports: &[u16],
        source: SourceAddress,
        ports: u64,
    ) -> Result<(), Error> {
        let global = self.shared_state.global();
        global.has_udp_servers.store(1, Relaxed);
        for port in udp_ports {
            global.server_ports[usize::from(port / 8)].fetch_or(1 << (port % 8), Relaxed);
        }
        let entry = ServerEntry { ports, sees_gateway: (source == SourceAddress::Gateway).into() };
        let set =
            |&port: &u16| self.servers.update(server_key(address, port).as_bytes(), entry.as_bytes(), MapFlags::ANY);
        udp_ports.iter().chain(&[0]).try_for_each(set)
    }

    pub fn remove_server(&self, address: IpAddr, udp_ports: &[u16]) {
        // It fails only for a server that was never set.
        let remove = |port: u16| _ = self.servers.delete(server_key(address, port).as_bytes());
        udp_ports.iter().copied().for_each(remove);
        let own = prefix(address);
        if self.servers.keys().filter(|key| key.starts_with(own.as_bytes())).count() == 1 {
            remove(0);
        }
    }
}
