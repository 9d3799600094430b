//! Payloads that share their headers and size, side by side in one UDP GSO buffer for the kernel to split.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;

use crate::load::Class;
use crate::stamp::{STAMP_SIZE, Stamp};

/// The most datagrams that every kernel accepts in one buffer.
pub const MAX_BATCH: usize = 64;
const MAX_PAYLOADS_SIZE: usize = 65_000;

/// A way out for a load.
pub trait Sender: Send {
    fn send(&mut self, batch: &Batch) -> Result<()>;

    /// How many messages this host has dropped on their way out, ever.
    fn dropped(&self) -> Result<u64>;
}

pub struct Batch {
    /// Any of the classes that travel in this batch: they agree in all that shapes the headers.
    pub shape: Class,
    pub payloads: Vec<u8>,
    /// Which of the class's terminals it belongs to.
    turn: u32,
}

impl Batch {
    pub fn new(shape: &Class) -> Self {
        Self { shape: shape.clone(), payloads: Vec::new(), turn: 0 }
    }

    pub fn suits(&self, class: &Class) -> bool {
        let shape = |class: &Class| (class.size, class.port, class.dscp, class.first_terminal, class.terminals);
        shape(class) == shape(&self.shape)
    }

    pub fn len(&self) -> usize {
        self.payloads.len() / self.shape.size
    }

    pub fn is_full(&self) -> bool {
        self.payloads.len() + self.shape.size > MAX_PAYLOADS_SIZE
    }

    pub fn terminal(&self) -> IpAddr {
        match self.shape.first_terminal {
            IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits().wrapping_add(self.turn)).into(),
            IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits().wrapping_add(self.turn.into())).into(),
        }
    }

    pub fn push(&mut self, prefix: &[u8], stamp: &Stamp) {
        let stamp_offset = self.payloads.len() + self.shape.size - STAMP_SIZE;
        self.payloads.extend_from_slice(prefix);
        self.payloads.resize(stamp_offset, b' ');
        self.payloads.extend_from_slice(&stamp.to_bytes());
    }

    /// Sends what it holds, and starts anew with the next terminal.
    pub fn flush(&mut self, sender: &mut dyn Sender) -> Result<()> {
        if !self.payloads.is_empty() {
            sender.send(self)?;
            self.payloads.clear();
            self.turn = (self.turn + 1) % self.shape.terminals;
        }
        Ok(())
    }
}
