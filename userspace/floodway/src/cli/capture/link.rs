//! Gives the frames of other links the Ethernet header that the gateway would see.

use super::CapturedFrame;

const ETHERNET: u32 = 1;
/// BSD loopback, in the writer's byte order and in the network's.
const LOOPBACK: [u32; 2] = [0, 108];
/// Either version, under its number and two older ones; then IPv4 and IPv6.
const RAW_IP: [u32; 5] = [101, 12, 14, 228, 229];
const LINUX_COOKED: u32 = 113;
const LINUX_COOKED_2: u32 = 276;
const NFLOG: u32 = 239;
const NFLOG_HEADER: usize = 4;
/// The type of the attribute that has the IP packet.
const NFLOG_PAYLOAD: u16 = 9;

/// What a link's header said, and what followed it.
struct InnerPacket<'a> {
    ether_type: [u8; 2],
    to_many: bool,
    rest: &'a [u8],
}

/// None if the link is of an unknown type. A frame too short for its link's header comes back empty.
pub fn as_ethernet<'a>(frame: &CapturedFrame<'a>, scratch: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let inner = match frame.link_type {
        ETHERNET => return Some(frame.bytes),
        LINUX_COOKED => cooked::<16>(frame.bytes, 14, 1),
        LINUX_COOKED_2 => cooked::<20>(frame.bytes, 0, 10),
        NFLOG => nflog(frame.bytes).and_then(ip),
        // Each system has its own number for IPv6, so the IP header is the better witness.
        link if LOOPBACK.contains(&link) => frame.bytes.get(4..).and_then(ip),
        link if RAW_IP.contains(&link) => ip(frame.bytes),
        _ => return None,
    };
    Some(with_header(inner, scratch))
}

/// The same for a bare IP packet.
pub(super) fn ip_as_ethernet<'a>(packet: &[u8], scratch: &'a mut Vec<u8>) -> &'a [u8] {
    with_header(ip(packet), scratch)
}

fn with_header<'a>(inner: Option<InnerPacket<'_>>, scratch: &'a mut Vec<u8>) -> &'a [u8] {
    scratch.clear();
    if let Some(InnerPacket { ether_type, to_many, rest }) = inner {
        let destination = if to_many { [0xff; 6] } else { [2, 0, 0, 0, 0, 2] };
        [&destination[..], &[2, 0, 0, 0, 0, 1], &ether_type, rest].into_iter().for_each(|part| scratch.extend(part));
    }
    scratch
}

/// The packet among a frame's netlink attributes.
fn nflog(bytes: &[u8]) -> Option<&[u8]> {
    let mut rest = bytes.get(NFLOG_HEADER..)?;
    // They are in their writer's byte order. The first one's type is small, so it shows which.
    let read = if *rest.get(2)? == 0 { u16::from_be_bytes } else { u16::from_le_bytes };
    loop {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(read([a, b]));
        let value = rest.get(4..len.min(rest.len()))?;
        if read([c, d]) == NFLOG_PAYLOAD {
            return Some(value);
        }
        rest = rest.get(len.next_multiple_of(4)..)?;
    }
}

fn cooked<const LEN: usize>(bytes: &[u8], protocol: usize, packet_type: usize) -> Option<InnerPacket<'_>> {
    let (header, rest) = bytes.split_first_chunk::<LEN>()?;
    // Broadcast and multicast.
    let to_many = matches!(header[packet_type], 1 | 2);
    Some(InnerPacket { ether_type: [header[protocol], header[protocol + 1]], to_many, rest })
}

fn ip(rest: &[u8]) -> Option<InnerPacket<'_>> {
    match rest.first()? >> 4 {
        4 => Some(InnerPacket { ether_type: [0x08, 0x00], to_many: matches!(rest.get(16)?, 224..=239 | 255), rest }),
        6 => Some(InnerPacket { ether_type: [0x86, 0xdd], to_many: *rest.get(24)? == 0xff, rest }),
        _ => None,
    }
}
