//! The kinds of message that a load mixes.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use crate::network::TERMINAL;
use crate::stamp::STAMP_SIZE;

/// One kind of message. Its payload is the prefix, then spaces, then the stamp.
#[derive(Clone, Debug)]
pub struct TrafficClass {
    /// What senders and sinks count it under. Loads that run at once should not share one.
    pub id: u8,
    /// Its part of the mix. Classes are interleaved as evenly as their weights allow.
    pub weight: u32,
    pub prefix: Vec<u8>,
    /// Bytes of UDP payload.
    pub size: usize,
    /// The backend's port: the destination of requests, the source of replies.
    pub port: u16,
    pub dscp: u8,
    /// Also chooses between IPv4 and IPv6.
    pub first_terminal: IpAddr,
    /// How many consecutive addresses take turns, a batch each.
    pub terminals: u32,
}

impl TrafficClass {
    /// Weight 1, from [`TERMINAL`] over IPv4 to port 514, in the shortest frame of at least 60 bytes.
    pub fn new(id: u8, prefix: impl Into<Vec<u8>>) -> Self {
        let prefix = prefix.into();
        let size = prefix.len().max(8) + STAMP_SIZE;
        Self { id, weight: 1, prefix, size, port: 514, dscp: 0, first_terminal: TERMINAL.v4.into(), terminals: 1 }
    }

    pub(super) fn check(&self, mtu: u32) -> Result<()> {
        let Self { id, size, .. } = *self;
        let least = self.prefix.len() + STAMP_SIZE;
        let headers = if self.first_terminal.is_ipv4() { 28 } else { 48 };
        let most = mtu as usize - headers;
        ensure!(size >= least, "class {id} needs a payload of at least {least} bytes for its prefix and stamp");
        ensure!(size <= most, "a payload has {size} bytes with its stamp, but the link carries at most {most}");
        ensure!(self.terminals > 0, "class {id} needs at least one terminal");
        Ok(())
    }
}
