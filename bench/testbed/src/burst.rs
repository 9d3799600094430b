//! Datagrams that share their headers and size, laid out as one UDP GSO buffer for the kernel to split.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use etherparse::{EtherType, Ethernet2Header, IpDscp, IpNumber, Ipv4Header, Ipv6Header, UdpHeader, checksum};

use crate::load::Class;
use crate::network::{BACKEND, Host};
use crate::stamp::{STAMP_SIZE, Stamp};

/// The most datagrams that every kernel accepts in one buffer.
pub const MAX_BURST: usize = 64;
const MAX_PAYLOADS_SIZE: usize = 65_000;
const TERMINAL_PORT: u16 = 40_000;

// From linux/virtio_net.h.
const VNET_HEADER_SIZE: usize = 10;
const VNET_NEEDS_CHECKSUM: u8 = 1;
const VNET_GSO_UDP_L4: u8 = 5;
const UDP_CHECKSUM_OFFSET: u16 = 6;

pub struct Burst {
    /// Any of the classes that travel in this burst: they agree in all that shapes the headers.
    shape: Class,
    from: Host,
    to: Host,
    /// Which of the class's terminals the next buffer belongs to.
    turn: u32,
    headers: Vec<u8>,
    payloads: Vec<u8>,
}

impl Burst {
    pub fn new(shape: &Class, from: Host, to: Host) -> Self {
        Self { shape: shape.clone(), from, to, turn: 0, headers: Vec::new(), payloads: Vec::new() }
    }

    pub fn suits(&self, class: &Class) -> bool {
        let shape = |class: &Class| (class.size, class.port, class.dscp, class.first_terminal, class.terminals);
        shape(class) == shape(&self.shape)
    }

    pub fn is_empty(&self) -> bool {
        self.payloads.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.payloads.len() + self.shape.size > MAX_PAYLOADS_SIZE
    }

    pub fn push(&mut self, prefix: &[u8], stamp: &Stamp) {
        let stamp_offset = self.payloads.len() + self.shape.size - STAMP_SIZE;
        self.payloads.extend_from_slice(prefix);
        self.payloads.resize(stamp_offset, b' ');
        self.payloads.extend_from_slice(&stamp.to_bytes());
    }

    /// Hands the headers and the payloads to `send`, and starts anew with the next terminal.
    pub fn flush(&mut self, send: impl FnOnce(&[u8], &[u8]) -> Result<()>) -> Result<()> {
        self.write_headers()?;
        send(&self.headers, &self.payloads)?;
        self.payloads.clear();
        self.turn = (self.turn + 1) % self.shape.terminals;
        Ok(())
    }

    /// Source and destination: the backend's end sends replies.
    fn oriented<T>(&self, terminal: T, backend: T) -> (T, T) {
        if self.from == BACKEND { (backend, terminal) } else { (terminal, backend) }
    }

    fn write_headers(&mut self) -> Result<()> {
        let backend = if self.from == BACKEND { self.from } else { self.to };
        let length = u16::try_from(UdpHeader::LEN + self.payloads.len())?;
        let dscp = IpDscp::try_new(self.shape.dscp)?;
        let ethernet = |ether_type| Ethernet2Header { source: self.from.mac, destination: self.to.mac, ether_type };
        let (ethernet_v4, ethernet_v6) = (ethernet(EtherType::IPV4), ethernet(EtherType::IPV6));
        let mut sum = checksum::Sum16BitWords::new().add_2bytes([0, IpNumber::UDP.0]).add_2bytes(length.to_be_bytes());

        self.headers.clear();
        self.headers.resize(VNET_HEADER_SIZE, 0);
        let pseudo_header = match self.shape.first_terminal {
            IpAddr::V4(first) => {
                let terminal = Ipv4Addr::from_bits(first.to_bits().wrapping_add(self.turn));
                let (source, destination) = self.oriented(terminal.octets(), backend.v4.octets());
                ethernet_v4.write(&mut self.headers)?;
                Ipv4Header { dscp, ..Ipv4Header::new(length, 64, IpNumber::UDP, source, destination)? }
                    .write(&mut self.headers)?;
                sum.add_4bytes(source).add_4bytes(destination)
            }
            IpAddr::V6(first) => {
                let terminal = Ipv6Addr::from_bits(first.to_bits().wrapping_add(self.turn.into()));
                let (source, destination) = self.oriented(terminal.octets(), backend.v6.octets());
                ethernet_v6.write(&mut self.headers)?;
                Ipv6Header {
                    traffic_class: dscp.value() << 2,
                    payload_length: length,
                    next_header: IpNumber::UDP,
                    hop_limit: 64,
                    source,
                    destination,
                    ..Ipv6Header::default()
                }
                .write(&mut self.headers)?;
                sum.add_slice(&source).add_slice(&destination)
            }
        };

        let udp_offset = (self.headers.len() - VNET_HEADER_SIZE) as u16;
        let (source_port, destination_port) = self.oriented(TERMINAL_PORT, self.shape.port);
        // The kernel finishes each datagram's checksum from the pseudo-header's sum.
        let checksum = !pseudo_header.ones_complement().to_be();
        UdpHeader { source_port, destination_port, length, checksum }.write(&mut self.headers)?;

        let several = self.payloads.len() > self.shape.size;
        let vnet = [
            [VNET_NEEDS_CHECKSUM, if several { VNET_GSO_UDP_L4 } else { 0 }],
            (udp_offset + UdpHeader::LEN_U16).to_ne_bytes(),
            (self.shape.size as u16).to_ne_bytes(),
            udp_offset.to_ne_bytes(),
            UDP_CHECKSUM_OFFSET.to_ne_bytes(),
        ];
        self.headers[..VNET_HEADER_SIZE].copy_from_slice(vnet.as_flattened());
        Ok(())
    }
}
