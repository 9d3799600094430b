//! Headers for a payload that has none: a handler's, or one from a UDP socket.

use super::checksum::{header_checksum, udp_header};
use super::{Packet, UDP};
use std::net::{IpAddr, SocketAddr};

const HOP_LIMIT: u8 = 64;
/// IPv6 demands that every link carries this, and IPv4 routers fragment.
const SAFE_PACKET: usize = 1280;

/// Ethernet addresses and up to two tags: all that comes before the type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkHeader {
    bytes: [u8; 20],
    len: u8,
}

/// For a datagram that came from the kernel, or must go by it.
pub const NO_LINK: LinkHeader = LinkHeader { bytes: [0; 20], len: 12 };

impl LinkHeader {
    /// One without tags.
    pub fn new(destination: [u8; 6], source: [u8; 6]) -> Self {
        let mut link = NO_LINK;
        link.bytes[..6].copy_from_slice(&destination);
        link.bytes[6..12].copy_from_slice(&source);
        link
    }

    #[inline]
    pub(crate) fn to_words(self) -> [u64; 3] {
        let mut bytes = [0; 24];
        bytes[..self.len.into()].copy_from_slice(&self.bytes[..self.len.into()]);
        bytes[23] = self.len;
        zerocopy::transmute!(bytes)
    }

    #[inline]
    pub(crate) fn from_words(words: [u64; 3]) -> Self {
        let [bytes @ .., _, _, _, len]: [u8; 24] = zerocopy::transmute!(words);
        Self { bytes, len }
    }

    /// Whether a frame has this destination.
    #[inline]
    pub fn starts(&self, frame: &[u8]) -> bool {
        frame.starts_with(&self.bytes[..6])
    }
}

/// A datagram's addresses, which are of one family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub dscp: u8,
}

impl Envelope {
    /// The longest payload.
    pub fn capacity(&self) -> usize {
        usize::from(u16::MAX) - if self.to.is_ipv4() { 28 } else { 8 }
    }

    /// The length of the IP packet around a payload, which is what an MTU limits.
    #[inline]
    pub fn packet_len(&self, payload_len: usize) -> usize {
        payload_len + if self.to.is_ipv4() { 28 } else { 48 }
    }

    /// Anything longer is left to the kernel, which alone knows a path's MTU and can fragment.
    #[inline]
    pub fn fits_any_path(&self, payload_len: usize) -> bool {
        self.packet_len(payload_len) <= SAFE_PACKET
    }

    /// Appends a whole frame. `id` lets a router fragment it.
    #[inline]
    pub fn wrap(&self, link: &LinkHeader, id: u16, payload: &[u8], out: &mut Vec<u8>) {
        self.push_headers(link, id, payload, out);
        out.extend_from_slice(payload);
    }

    /// Appends all of a frame but its payload.
    #[inline]
    pub(crate) fn push_headers(&self, link: &LinkHeader, id: u16, payload: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        let len = payload.len() as u16 + 8;
        let class = self.dscp << 2;
        let ports = [self.from.port(), self.to.port()];
        // Copies of a fixed size need no call.
        out.extend_from_slice(&link.bytes);
        out.truncate(start + usize::from(link.len));
        let udp = match (self.from.ip(), self.to.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                let [l0, l1] = (len + 20).to_be_bytes();
                let [i0, i1] = id.to_be_bytes();
                let mut ip =
                    [[0x45, class, l0, l1], [i0, i1, 0, 0], [HOP_LIMIT, UDP, 0, 0], from.octets(), to.octets()];
                [ip[2][2], ip[2][3]] = header_checksum(ip.as_flattened()).to_ne_bytes();
                out.extend_from_slice(&[0x08, 0x00]);
                out.extend_from_slice(ip.as_flattened());
                udp_header::<8>(&zerocopy::transmute!([from.octets(), to.octets()]), ports, payload)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                let [l0, l1] = len.to_be_bytes();
                let addresses = zerocopy::transmute!([from.octets(), to.octets()]);
                let udp = udp_header::<32>(&addresses, ports, payload);
                out.extend_from_slice(&[0x86, 0xdd, 0x60 | class >> 4, class << 4, 0, 0, l0, l1, UDP, HOP_LIMIT]);
                out.extend_from_slice(&addresses);
                udp
            }
            _ => panic!("an envelope's addresses are of one family"),
        };
        out.extend_from_slice(udp.as_flattened());
    }
}

impl Packet<'_> {
    #[inline]
    pub fn envelope(&self) -> Envelope {
        let from = (self.source(), self.source_port());
        let to = (self.destination(), self.destination_port());
        Envelope { from: from.into(), to: to.into(), dscp: self.dscp() }
    }

    /// The link header of a reply. One to a broadcast or multicast has none, as it needs a source from the kernel.
    #[inline]
    pub fn link_back(&self) -> LinkHeader {
        let mut link = NO_LINK;
        let len = self.ip() - 2;
        if self.bytes[0] & 1 == 0 {
            link.bytes[..6].copy_from_slice(&self.bytes[6..12]);
            link.bytes[6..12].copy_from_slice(&self.bytes[..6]);
            link.bytes[12..].copy_from_slice(&self.bytes[12..20]);
            link.len = len as u8;
        }
        link
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use etherparse::{NetSlice, SlicedPacket, TransportSlice};

    #[test]
    fn another_parser_agrees_with_a_wrapped_frame_and_any_flipped_bit_is_caught() {
        let mut random = fastrand::Rng::with_seed(6);
        for round in 0..500 {
            let mut address = || -> SocketAddr {
                let ip =
                    if round % 2 == 0 { IpAddr::V4(random.u32(..).into()) } else { IpAddr::V6(random.u128(..).into()) };
                (ip, random.u16(..)).into()
            };
            let envelope = Envelope { from: address(), to: address(), dscp: random.u8(..64) };
            let len = if round < 2 { envelope.capacity() } else { random.usize(1..2000) };
            let payload: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
            let mut frame = Vec::new();
            let link = LinkHeader { bytes: *b"\x02bcdef\x02hijkl\x81\x00\x00\x07    ", len: 16 };
            envelope.wrap(&link, 7, &payload, &mut frame);

            let sliced = SlicedPacket::from_ethernet(&frame).unwrap();
            let Some(TransportSlice::Udp(udp)) = sliced.transport else { panic!("no UDP") };
            let checksum = match sliced.net.unwrap() {
                NetSlice::Ipv4(ip) => {
                    let ip = ip.header().to_header();
                    assert_eq!(ip.header_checksum, ip.calc_header_checksum());
                    udp.to_header().calc_checksum_ipv4(&ip, &payload)
                }
                NetSlice::Ipv6(ip) => udp.to_header().calc_checksum_ipv6(&ip.header().to_header(), &payload),
                NetSlice::Arp(_) => panic!("no IP"),
            };
            assert_eq!((udp.checksum(), udp.payload()), (checksum.unwrap(), &payload[..]));
            let packet = Packet::verified(&frame).unwrap();
            assert_eq!(packet.envelope(), envelope);
            assert_eq!(packet.link_back().bytes[..16], *b"\x02hijkl\x02bcdef\x81\x00\x00\x07");

            // IPv6 protects nothing of its header but the addresses.
            let at = random.usize(if round % 2 == 0 { 18 } else { 26 }..frame.len().min(90));
            let mut frame = frame.clone();
            frame[at] ^= 1 << random.u8(..8);
            assert!(Packet::verified(&frame).is_none(), "round {round}, byte {at}");
        }
    }
}
