//! Keeps up with this host's own addresses, for XDP, and with the ports of its own sockets, which no flow may have.

use crate::backend::servers::config::Protocol;
use crate::backend::servers::monitor::BackendContext;
use crate::host::{self, ChangeEvents, SockDiag};
use crate::{Error, Result};
use floodway_engine::forward::{PortSet, SourceAddress};
use floodway_xdp::ForwardingMaps;
use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

const ADDRESS_INTERVAL: Duration = Duration::from_millis(50);
/// The ports are looked up once in so many rounds.
const PORT_ROUNDS: u32 = 20;

pub(super) struct HostWatch {
    context: Arc<BackendContext>,
    events: ChangeEvents,
    /// Those that XDP knows of.
    addresses: BTreeSet<IpAddr>,
    sockets: SockDiag,
    taken_ports: Arc<PortSet>,
}

impl HostWatch {
    /// None without XDP.
    pub(super) fn start(context: Arc<BackendContext>, taken_ports: Arc<PortSet>) -> Result<Option<Self>> {
        let Some(xdp) = &context.xdp else { return Ok(None) };
        if context.options.is_host_only {
            xdp.maps.set_host_only(context.backend);
        }
        let events = ChangeEvents::of_addresses().map_err(Error::cannot("open a netlink socket"))?;
        let sockets = SockDiag::open().map_err(Error::cannot("open a netlink socket"))?;
        let mut addresses = BTreeSet::new();
        copy_addresses(&mut addresses, &xdp.maps)?;
        Ok(Some(Self { context, events, addresses, sockets, taken_ports }))
    }

    pub(super) async fn run(mut self) {
        let xdp = self.context.xdp.as_ref().expect("it was started");
        let has_flows = self.context.options.protocol == Protocol::Udp(SourceAddress::Gateway);
        for round in (0..PORT_ROUNDS).cycle() {
            if self.events.take()
                && let Err(error) = copy_addresses(&mut self.addresses, &xdp.maps)
            {
                tracing::warn!("{error}");
            }
            // If it fails, the last list is the best there is.
            if has_flows
                && round == 0
                && let Ok(sockets) = self.sockets.all()
            {
                self.taken_ports.replace(sockets.iter().map(|socket| socket.address.port()));
            }
            tokio::time::sleep(ADDRESS_INTERVAL).await;
        }
    }
}

/// `known` are those that XDP has.
fn copy_addresses(known: &mut BTreeSet<IpAddr>, maps: &ForwardingMaps) -> Result<()> {
    let present = host::host_addresses().map_err(Error::cannot("list this host's addresses"))?;
    known.extract_if(.., |address| !present.contains(address)).for_each(|gone| maps.remove_host_address(gone));
    for address in &present - known {
        maps.add_host_address(address).map_err(Error::cannot(format!("tell XDP of the address {address}")))?;
        known.insert(address);
    }
    Ok(())
}
