//! Payloads that share their headers and size, side by side in one UDP GSO buffer for the kernel to split.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use super::class::TrafficClass;
use crate::stamp::{STAMP_SIZE, Stamp};

/// The most datagrams that every kernel accepts in one buffer.
pub const MAX_BATCH: usize = 64;
const MAX_PAYLOADS_SIZE: usize = 65_000;

/// A way out for a load.
pub trait BatchSender: Send {
    fn send(&mut self, batch: &GsoBatch) -> Result<()>;

    /// How many messages this host has dropped on their way out, ever.
    fn dropped(&self) -> Result<u64>;
}

pub struct GsoBatch {
    /// Any of the classes that travel in this batch: they agree in all that shapes the headers.
    pub template: TrafficClass,
    pub payloads: Vec<u8>,
    /// Which of the class's terminals it belongs to.
    terminal_index: u32,
}

impl GsoBatch {
    pub fn new(template: &TrafficClass) -> Self {
        Self { template: template.clone(), payloads: Vec::new(), terminal_index: 0 }
    }

    pub fn accepts(&self, class: &TrafficClass) -> bool {
        let header_fields =
            |class: &TrafficClass| (class.size, class.port, class.dscp, class.first_terminal, class.terminals);
        header_fields(class) == header_fields(&self.template)
    }

    pub fn len(&self) -> usize {
        self.payloads.len() / self.template.size
    }

    pub fn is_full(&self) -> bool {
        self.payloads.len() + self.template.size > MAX_PAYLOADS_SIZE
    }

    pub fn terminal(&self) -> IpAddr {
        match self.template.first_terminal {
            IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits().wrapping_add(self.terminal_index)).into(),
            IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits().wrapping_add(self.terminal_index.into())).into(),
        }
    }

    pub fn push(&mut self, prefix: &[u8], stamp: &Stamp) {
        let stamp_offset = self.payloads.len() + self.template.size - STAMP_SIZE;
        self.payloads.extend_from_slice(prefix);
        self.payloads.resize(stamp_offset, b' ');
        self.payloads.extend_from_slice(&stamp.to_bytes());
    }

    /// Sends what it holds, and starts anew with the next terminal.
    pub fn flush(&mut self, sender: &mut dyn BatchSender) -> Result<()> {
        if !self.payloads.is_empty() {
            sender.send(self)?;
            self.payloads.clear();
            self.terminal_index = (self.terminal_index + 1) % self.template.terminals;
        }
        Ok(())
    }
}
