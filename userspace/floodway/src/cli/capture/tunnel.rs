//! Opens the tunnels in which switches and clouds send a copy of their traffic.

use super::link::ip_as_ethernet;
use etherparse::{IpNumber, LaxSlicedPacket};
use floodway_engine::{Fragment, Packet};

/// IANA's, and Linux's default.
const VXLAN_PORTS: [u16; 2] = [4789, 8472];
const VXLAN_HEADER: usize = 8;
const VXLAN_HAS_ID: u8 = 0x08;

/// In a GRE header's first byte. Each adds four bytes.
const GRE_CHECKSUM: u8 = 0x80;
const GRE_KEY: u8 = 0x20;
const GRE_SEQUENCE: u8 = 0x10;

const IPV4: u16 = 0x0800;
const IPV6: u16 = 0x86dd;
const ETHERNET: u16 = 0x6558;
const ERSPAN_1_OR_2: u16 = 0x88be;
const ERSPAN_3: u16 = 0x22eb;

/// The Ethernet frame inside one of VXLAN, GRE or ERSPAN, as far as it was captured.
pub fn mirrored<'a>(frame: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    if let Ok(udp) = Packet::parse_start(frame) {
        let is_vxlan = VXLAN_PORTS.contains(&udp.destination_port()) && udp.payload().first()? & VXLAN_HAS_ID != 0;
        return udp.payload().get(VXLAN_HEADER..).filter(|_| is_vxlan);
    }
    let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
    let is_start = Fragment::parse(frame).is_none_or(|fragment| fragment.is_first());
    gre(packet.ip_payload().filter(|payload| payload.ip_number == IpNumber::GRE && is_start)?.payload, scratch)
}

fn gre<'a>(bytes: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let (&[flags, 0, high, low], rest) = bytes.split_first_chunk()? else { return None };
    let rest = rest.get(4 * (flags & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE)).count_ones() as usize..)?;
    match u16::from_be_bytes([high, low]) {
        IPV4 | IPV6 => Some(ip_as_ethernet(rest, scratch)),
        ETHERNET => Some(rest),
        // Type I has no sequence number, and no header of its own.
        ERSPAN_1_OR_2 => rest.get(if flags & GRE_SEQUENCE == 0 { 0 } else { 8 }..),
        ERSPAN_3 => erspan_3(rest, scratch),
        _ => None,
    }
}

fn erspan_3<'a>(bytes: &'a [u8], scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let (&[.., frame_type, flags], rest) = bytes.split_first_chunk::<12>()?;
    // The last flag announces a header of the platform's.
    let rest = rest.get(8 * usize::from(flags & 1)..)?;
    match frame_type >> 2 & 0x1f {
        0 => Some(rest),
        2 => Some(ip_as_ethernet(rest, scratch)),
        _ => None,
    }
}
