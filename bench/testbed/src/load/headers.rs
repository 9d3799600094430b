//! What goes before a batch on a packet socket: how to split it, and its Ethernet, IP and UDP headers.

use std::net::IpAddr;

use anyhow::Result;
use etherparse::{EtherType, Ethernet2Header, IpDscp, IpNumber, Ipv4Header, Ipv6Header, UdpHeader, checksum};

use super::batch::GsoBatch;
use crate::network::{BACKEND, Host};

const TERMINAL_PORT: u16 = 40_000;

// From linux/virtio_net.h.
const VNET_HEADER_SIZE: usize = 10;
const VNET_NEEDS_CHECKSUM: u8 = 1;
const VNET_GSO_UDP_L4: u8 = 5;
const UDP_CHECKSUM_OFFSET: u16 = 6;

pub struct HeaderBuilder {
    from: Host,
    to: Host,
    bytes: Vec<u8>,
}

impl HeaderBuilder {
    pub fn new(from: Host, to: Host) -> Self {
        Self { from, to, bytes: Vec::new() }
    }

    /// Source and destination: the backend's end sends replies.
    fn oriented<T>(&self, terminal: T, backend: T) -> (T, T) {
        if self.from == BACKEND { (backend, terminal) } else { (terminal, backend) }
    }

    pub fn of(&mut self, batch: &GsoBatch) -> Result<&[u8]> {
        let backend = if self.from == BACKEND { self.from } else { self.to };
        let length = u16::try_from(UdpHeader::LEN + batch.payloads.len())?;
        let dscp = IpDscp::try_new(batch.template.dscp)?;
        let ethernet = |ether_type| Ethernet2Header { source: self.from.mac, destination: self.to.mac, ether_type };
        let ethernet_v4 = ethernet(EtherType::IPV4);
        let ethernet_v6 = ethernet(EtherType::IPV6);
        let mut sum = checksum::Sum16BitWords::new().add_2bytes([0, IpNumber::UDP.0]).add_2bytes(length.to_be_bytes());

        self.bytes.clear();
        self.bytes.resize(VNET_HEADER_SIZE, 0);
        let pseudo_header = match batch.terminal() {
            IpAddr::V4(terminal) => {
                let (source, destination) = self.oriented(terminal.octets(), backend.v4.octets());
                ethernet_v4.write(&mut self.bytes)?;
                Ipv4Header { dscp, ..Ipv4Header::new(length, 64, IpNumber::UDP, source, destination)? }
                    .write(&mut self.bytes)?;
                sum.add_4bytes(source).add_4bytes(destination)
            }
            IpAddr::V6(terminal) => {
                let (source, destination) = self.oriented(terminal.octets(), backend.v6.octets());
                ethernet_v6.write(&mut self.bytes)?;
                Ipv6Header {
                    traffic_class: dscp.value() << 2,
                    payload_length: length,
                    next_header: IpNumber::UDP,
                    hop_limit: 64,
                    source,
                    destination,
                    ..Ipv6Header::default()
                }
                .write(&mut self.bytes)?;
                sum.add_slice(&source).add_slice(&destination)
            }
        };

        let udp_offset = (self.bytes.len() - VNET_HEADER_SIZE) as u16;
        let (source_port, destination_port) = self.oriented(TERMINAL_PORT, batch.template.port);
        // The kernel finishes each datagram's checksum from the pseudo-header's sum.
        let checksum = !pseudo_header.ones_complement().to_be();
        UdpHeader { source_port, destination_port, length, checksum }.write(&mut self.bytes)?;

        let vnet = [
            [VNET_NEEDS_CHECKSUM, if batch.len() > 1 { VNET_GSO_UDP_L4 } else { 0 }],
            (udp_offset + UdpHeader::LEN_U16).to_ne_bytes(),
            (batch.template.size as u16).to_ne_bytes(),
            udp_offset.to_ne_bytes(),
            UDP_CHECKSUM_OFFSET.to_ne_bytes(),
        ];
        self.bytes[..VNET_HEADER_SIZE].copy_from_slice(vnet.as_flattened());
        Ok(&self.bytes)
    }
}
