//! What floodway is measured against. A forwarder is a module here and a variant of [`Peer`].

pub mod acl_sched;
mod bare;
pub mod daemon;
pub mod dnsdist;
pub mod floodway;
pub mod freeradius;
mod htb;
pub mod kamailio;
mod nginx;
pub mod router;
pub mod rsyslog;
pub mod rsyslog_relay;
pub mod sipp;
pub mod softirq;
mod testpmd;
pub mod unbound;

use std::fmt;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use floodway_testbed::{GATEWAY, Host, Testbed};

use crate::disk::DiskOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Peer {
    /// The `floodway` beside this program
    Floodway,
    /// The same, forwarding to a server by address with `source = "terminal"`
    FloodwayRouted,
    /// The same with `source = "gateway"`
    FloodwayProxy,
    /// A spinning AF_XDP loop that looks at no frame
    Bare,
    /// dpdk-testpmd's io forwarding on the af_xdp driver
    Testpmd,
    /// The bridge, with tc's HTB and a u32 filter for the urgent key
    Htb,
    /// nginx's UDP proxy, which has no priorities
    Nginx,
    /// The kernel's routing with an nftables DNAT rule, which has no priorities
    Dnat,
    /// The bridge alone
    Bridge,
}

impl Peer {
    /// Returns once the peer forwards from the terminals to the backend.
    pub fn start(self, testbed: &Testbed, forwarder_config: &ForwarderConfig) -> Result<Box<dyn Forwarder>> {
        Ok(match self {
            Self::Floodway => Box::new(floodway::Floodway::start(testbed, forwarder_config)?),
            Self::FloodwayRouted => Box::new(floodway::Floodway::to_server(testbed, forwarder_config, "terminal")?),
            Self::FloodwayProxy => Box::new(floodway::Floodway::to_server(testbed, forwarder_config, "gateway")?),
            Self::Dnat => Box::new(router::Dnat::start(testbed, forwarder_config)?),
            Self::Bare => Box::new(bare::Bare::start(testbed, forwarder_config.cpu)?),
            Self::Testpmd => Box::new(testpmd::Testpmd::start(testbed, forwarder_config.cpu)?),
            Self::Htb => Box::new(htb::Htb::start(testbed, forwarder_config)?),
            Self::Nginx => Box::new(nginx::Nginx::start(testbed, forwarder_config)?),
            Self::Bridge => Box::new(Bridge),
        })
    }

    /// Whom terminals must address, if not the backend.
    pub fn proxy(self) -> Option<Host> {
        matches!(self, Self::FloodwayRouted | Self::FloodwayProxy | Self::Nginx | Self::Dnat).then_some(GATEWAY)
    }

    pub fn is_floodway(self) -> bool {
        matches!(self, Self::Floodway | Self::FloodwayRouted | Self::FloodwayProxy)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.to_possible_value().expect("no peer is hidden").get_name())
    }
}

/// What a forwarder is asked to do. Each takes the parts that it is capable of.
pub struct ForwarderConfig {
    pub cpu: usize,
    /// Messages a second toward the backend.
    pub pace: Option<u64>,
    pub ports: Vec<u16>,
    pub rules: floodway::RuleSource,
    /// What urgent payloads start with, for a peer that cannot read the rules.
    pub key: Vec<u8>,
    /// For a peer whose pace is in bytes.
    pub frame_size: usize,
    pub disk: DiskOptions,
}

impl ForwarderConfig {
    /// Without a pace, for the smallest frames to port 514.
    pub fn new(cpu: usize, rules: floodway::RuleSource) -> Self {
        Self {
            cpu,
            pace: None,
            ports: vec![514],
            rules,
            key: b"ALARM".into(),
            frame_size: 60,
            disk: DiskOptions::default(),
        }
    }

    fn only_port(&self) -> Result<u16> {
        ensure!(self.ports.len() == 1, "it takes a mix with one port");
        Ok(self.ports[0])
    }
}

/// A running peer. Dropping it stops it too.
pub trait Forwarder {
    /// An error if it failed meanwhile: the bridge would have carried the traffic in its place.
    fn stop(self: Box<Self>) -> Result<()>;

    /// floodway's control socket.
    fn socket(&self) -> Option<PathBuf> {
        None
    }
}

/// The testbed's own, so there is nothing to start or stop.
struct Bridge;

impl Forwarder for Bridge {
    fn stop(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
