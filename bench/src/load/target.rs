//! Where a load goes: through a forwarder on the testbed, across real interfaces, or to a UDP address.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroU64;
use std::path::PathBuf;

use anyhow::{Context, Result};
use floodway_testbed::{BACKEND, Endpoint, Host, UdpClient};

use crate::options::parse_rate;
use crate::peers::Peer;
use crate::traffic::FIRST_TERMINAL;

/// In the range set aside for benchmarks.
const FIRST_V6_TERMINAL: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Where to send (by default, a testbed of private network namespaces)")]
pub struct TargetOptions {
    /// The forwarders on the testbed, one after another [default: floodway]
    #[arg(long, value_delimiter = ',', conflicts_with = "to")]
    pub through: Vec<Peer>,
    /// The pace of floodway and HTB on the testbed, in messages a second [default: unlimited]
    #[arg(long, value_parser = parse_rate, conflicts_with = "to")]
    pub pace: Option<NonZeroU64>,
    /// Make the testbed's backend a socket that is read at this rate [default: it takes everything]
    #[arg(long, value_parser = parse_rate, conflicts_with = "to")]
    pub backend_rate: Option<NonZeroU64>,
    /// Send to this UDP address instead, and count the answers, which must end as the requests do
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address)]
    pub to: Option<SocketAddr>,
    /// Count what arrives at this address, as the backend, and not answers
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address, requires = "to", conflicts_with = "send_on")]
    pub listen: Option<SocketAddr>,
    /// Send whole frames on this interface, from any address
    #[arg(long, value_name = "INTERFACE", requires_all = ["to", "receive_on"])]
    pub send_on: Option<String>,
    /// The interface on which those frames come back
    #[arg(long, value_name = "INTERFACE", requires = "send_on")]
    pub receive_on: Option<String>,
    /// Their destination [default: one that nobody has, which a bridge passes on]
    #[arg(long, value_name = "MAC", value_parser = Host::parse_mac, requires = "send_on")]
    pub to_mac: Option<[u8; 6]>,
    /// The first terminal's address [default: 198.18.0.0 or 2001:2::1; from an ordinary socket, the kernel's choice]
    #[arg(long, value_name = "ADDRESS")]
    pub from: Option<IpAddr>,
    /// The gateway's control socket, to chart its idle frames
    #[arg(long, value_name = "PATH", requires = "to")]
    pub socket: Option<PathBuf>,
}

fn address(text: &str) -> Result<SocketAddr> {
    text.parse().context("give an IP address and a port, such as 192.0.2.1:514 or [2001:db8::1]:514")
}

pub enum PathKind {
    Testbed(Peer),
    Interfaces { out: Endpoint, back: Endpoint, to: Host },
    Address(UdpClient),
}

/// One way from the generator to the sink, with its name in reports.
pub struct LoadPath {
    pub name: String,
    pub kind: PathKind,
}

impl TargetOptions {
    /// Whether loads leave through an ordinary socket.
    pub fn is_socket(&self) -> bool {
        self.to.is_some() && self.send_on.is_none()
    }

    pub fn first_terminal(&self) -> IpAddr {
        let is_ipv6 = self.to.is_some_and(|to| to.is_ipv6());
        self.from.unwrap_or(match (is_ipv6, self.is_socket()) {
            (false, false) => FIRST_TERMINAL.into(),
            (false, true) => Ipv4Addr::UNSPECIFIED.into(),
            (true, false) => FIRST_V6_TERMINAL.into(),
            (true, true) => Ipv6Addr::UNSPECIFIED.into(),
        })
    }

    pub fn paths(&self) -> Result<Vec<LoadPath>> {
        let Some(address) = self.to else {
            let peers = if self.through.is_empty() { &[Peer::Floodway] } else { &self.through[..] };
            let through = |&peer: &Peer| LoadPath { name: peer.to_string(), kind: PathKind::Testbed(peer) };
            return Ok(peers.iter().map(through).collect());
        };
        let (Some(out), Some(back)) = (&self.send_on, &self.receive_on) else {
            let kind = PathKind::Address(UdpClient::new(address.ip())?);
            return Ok(vec![LoadPath { name: address.to_string(), kind }]);
        };
        let mut to = Host { mac: self.to_mac.unwrap_or(BACKEND.sink().mac), ..BACKEND.sink() };
        match address.ip() {
            IpAddr::V4(v4) => to.v4 = v4,
            IpAddr::V6(v6) => to.v6 = v6,
        }
        let kind = PathKind::Interfaces { out: Endpoint::existing(out)?, back: Endpoint::existing(back)?, to };
        Ok(vec![LoadPath { name: format!("{out} to {back}"), kind }])
    }
}
