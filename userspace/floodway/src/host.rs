//! This host's kernel, by netlink, ethtool and sockets. Nothing here knows of workers or of the config.

mod addresses;
mod bridge;
mod capabilities;
mod counters;
mod drop_table;
mod ethtool;
mod events;
mod fdb;
mod features;
mod findings;
mod interfaces;
mod lookup;
mod nat;
mod neighbours;
mod netlink;
mod packet_socket;
mod probe;
mod raw_udp;
mod reply_socket;
mod resources;
mod routes;
mod sock_diag;
mod stacking;
mod tap;
mod tcp;
mod udp;
mod udp_counter;
mod udp_filter;

pub(crate) use addresses::{ephemeral_ports, host_addresses, sysctl};
pub(crate) use bridge::{find_bridge, find_links};
pub(crate) use capabilities::{keep_capabilities, keep_no_capabilities, privileges, steering_capabilities};
pub(crate) use counters::NicDrops;
pub(crate) use ethtool::{NicSettings, QueueCounts};
pub(crate) use events::ChangeEvents;
pub(crate) use fdb::FdbTarget;
pub(crate) use features::xdp_features;
pub(crate) use findings::Findings;
pub use findings::{Finding, Verdict};
pub(crate) use interfaces::{Interfaces, Link};
pub(crate) use lookup::{KernelLookup, Route, SocketBuffer};
pub(crate) use nat::NatLookup;
pub(crate) use neighbours::{IcmpUnreachable, Mac, NeighbourEvent, NeighbourSocket};
pub(crate) use probe::ProbeSockets;
pub(crate) use raw_udp::RawUdpSocket;
pub(crate) use reply_socket::ReplySocket;
pub(crate) use resources::{cpus, memlock};
pub(crate) use routes::HostRoute;
pub(crate) use sock_diag::{Listener, SockDiag, UdpInCounter};
pub(crate) use tap::Tap;
pub(crate) use tcp::TcpProgress;
pub(crate) use udp::UdpSocket;
pub(crate) use udp_counter::UdpCounter;
pub(crate) use udp_filter::UdpDestinations;

use crate::{Error, Result};

/// Something that keeps the gateway from running here.
#[derive(Debug)]
pub(crate) struct HostProblem {
    pub cause: String,
    pub remedy: String,
}

impl From<HostProblem> for Error {
    fn from(HostProblem { cause, remedy }: HostProblem) -> Self {
        Self::Failure(format!("{cause}; {remedy}"))
    }
}

fn problem<T>(cause: impl Into<String>, remedy: impl Into<String>) -> Result<T, HostProblem> {
    Err(HostProblem { cause: cause.into(), remedy: remedy.into() })
}

/// A name as one word of a shell command.
pub(crate) fn shell_quote(name: &str) -> String {
    shlex::try_quote(name).map_or_else(|_| format!("{name:?}"), Into::into)
}
