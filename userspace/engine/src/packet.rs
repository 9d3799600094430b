//! Finds the UDP datagram in an Ethernet frame. The XDP program does the same, and a test holds the two together.

mod checksum;
mod envelope;

pub use checksum::finish_checksum;
pub use envelope::{Envelope, LinkHeader, NO_LINK};

use crate::direction::Direction;
use crate::limits::MAX_EXTENSION_HEADERS;
use std::net::IpAddr;

const ETHERTYPE_IPV4: u16 = 0x0800;
const ETHERTYPE_IPV6: u16 = 0x86dd;
const ETHERTYPE_VLAN: u16 = 0x8100;
const ETHERTYPE_QINQ: u16 = 0x88a8;

// IP protocol numbers.
const HOP_BY_HOP: u8 = 0;
const UDP: u8 = 17;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const AUTHENTICATION: u8 = 51;
const DESTINATION_OPTIONS: u8 = 60;

/// Why a frame holds no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NotADatagram {
    /// Not UDP over IP, or broken before the UDP header's end.
    Other,
    /// Part of a UDP datagram.
    Fragment { source: IpAddr, destination: IpAddr },
}

/// A whole UDP datagram in an Ethernet frame.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// May run on past the frame, which lets a key at its very end be read as a whole word.
    pub(crate) bytes: &'a [u8],
    /// Where the IP header and the payload start.
    ip: u8,
    pub(crate) v6: bool,
    payload: u32,
    payload_len: u16,
}

#[inline]
fn array<const N: usize>(bytes: &[u8], at: usize) -> Result<&[u8; N], NotADatagram> {
    bytes.get(at..at + N).and_then(|bytes| bytes.try_into().ok()).ok_or(NotADatagram::Other)
}

#[inline]
fn be16(bytes: &[u8], at: usize) -> Result<u16, NotADatagram> {
    array(bytes, at).map(|&bytes| u16::from_be_bytes(bytes))
}

impl<'a> Packet<'a> {
    /// Fills a place until there is a packet for it.
    pub(crate) const EMPTY: Self = Self { bytes: &[], ip: 0, v6: false, payload: 0, payload_len: 0 };

    #[inline]
    pub fn parse(frame: &'a [u8]) -> Result<Self, NotADatagram> {
        Self::parse_plain(frame, frame.len()).map_or_else(|| Self::parse_within(frame, frame.len()), Ok)
    }

    /// The sender of a frame, even if that is only the first part of a long message.
    #[inline]
    pub(crate) fn source_of(frame: &[u8]) -> Option<IpAddr> {
        let HeaderOffsets { ip, v6, .. } = find_headers(frame).ok()?;
        Some(address(frame, ip, v6, SOURCE))
    }

    /// Parses the first `len` of `bytes` if they are untagged IPv4 without options, where every field has a fixed place.
    #[inline(always)]
    pub(crate) fn parse_plain(bytes: &'a [u8], len: usize) -> Option<Self> {
        let plain = bytes.first_chunk::<42>()?;
        let word = |at| array(plain, at).map_or(0, |&bytes| u32::from_le_bytes(bytes));
        // Type, version and header length; then no fragment, and the protocol.
        if word(12) & 0x00ff_ffff != 0x0045_0008 || word(20) & 0xff00_ff3f != u32::from(UDP) << 24 || len > bytes.len()
        {
            return None;
        }
        let end = 14 + usize::from(be16(plain, 16).ok()?);
        Self::with_udp(bytes, len, HeaderOffsets { ip: 14, udp: 34, end, v6: false }).ok()
    }

    /// Parses any frame in the first `len` of `bytes`.
    #[inline]
    pub(crate) fn parse_within(bytes: &'a [u8], len: usize) -> Result<Self, NotADatagram> {
        let frame = bytes.get(..len).ok_or(NotADatagram::Other)?;
        Self::with_udp(bytes, len, find_headers(frame)?)
    }

    #[inline(always)]
    fn with_udp(bytes: &'a [u8], len: usize, offsets: HeaderOffsets) -> Result<Self, NotADatagram> {
        let HeaderOffsets { ip, udp, end, v6 } = offsets;
        match be16(bytes, udp + 4)?.checked_sub(8) {
            Some(payload_len) if udp + 8 + usize::from(payload_len) <= end && end <= len => {
                Ok(Self { bytes, ip: ip as u8, v6, payload: udp as u32 + 8, payload_len })
            }
            _ => Err(NotADatagram::Other),
        }
    }

    /// Where the IP header starts in the frame.
    #[inline]
    pub fn ip(&self) -> usize {
        self.ip.into()
    }

    /// Where the payload starts in the frame.
    #[inline]
    pub fn payload_start(&self) -> usize {
        self.payload as usize
    }

    #[inline]
    pub(crate) fn payload_len(&self) -> usize {
        self.payload_len.into()
    }

    /// Without any Ethernet padding.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[self.payload_start()..][..self.payload_len()]
    }

    #[inline]
    pub fn source(&self) -> IpAddr {
        self.terminal(Direction::Receive)
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        self.terminal(Direction::Transmit)
    }

    #[inline(always)]
    pub fn terminal(&self, direction: Direction) -> IpAddr {
        address(self.bytes, self.ip(), self.v6, direction as usize)
    }

    #[inline(always)]
    pub fn backend(&self, direction: Direction) -> IpAddr {
        address(self.bytes, self.ip(), self.v6, direction.opposite() as usize)
    }

    #[inline]
    pub fn source_port(&self) -> u16 {
        self.backend_port(Direction::Transmit)
    }

    #[inline]
    pub fn destination_port(&self) -> u16 {
        self.backend_port(Direction::Receive)
    }

    #[inline]
    pub fn backend_port(&self, direction: Direction) -> u16 {
        be16(self.bytes, self.payload_start() - 6 - 2 * direction as usize).expect("the UDP header was checked")
    }

    pub fn dscp(&self) -> u8 {
        let word = u16::from_be_bytes([self.bytes[self.ip()], self.bytes[self.ip() + 1]]);
        (word >> if self.v6 { 6 } else { 2 }) as u8 & 0x3f
    }

    /// The id in the outer tag.
    pub fn vlan(&self) -> Option<u16> {
        (self.ip > 14).then(|| u16::from_be_bytes([self.bytes[14], self.bytes[15]]) & 0xfff)
    }
}

/// Where a frame's IP and UDP headers are.
#[derive(Clone, Copy)]
struct HeaderOffsets {
    ip: usize,
    udp: usize,
    /// The end of the IP packet, by its own header.
    end: usize,
    v6: bool,
}

const SOURCE: usize = 0;
const DESTINATION: usize = 1;

/// The [`SOURCE`] or [`DESTINATION`] address of an IP header that is known to be whole.
#[inline(always)]
fn address(frame: &[u8], ip: usize, v6: bool, which: usize) -> IpAddr {
    let whole = "the IP header was checked";
    if v6 {
        IpAddr::from(*array::<16>(frame, ip + 8 + 16 * which).expect(whole))
    } else {
        IpAddr::from(*array::<4>(frame, ip + 12 + 4 * which).expect(whole))
    }
}

#[inline(always)]
fn fragment(frame: &[u8], ip: usize, v6: bool) -> NotADatagram {
    NotADatagram::Fragment { source: address(frame, ip, v6, SOURCE), destination: address(frame, ip, v6, DESTINATION) }
}

fn find_headers(frame: &[u8]) -> Result<HeaderOffsets, NotADatagram> {
    let mut ip = 14;
    // Up to two tags.
    while ip < 22 && matches!(be16(frame, ip - 2)?, ETHERTYPE_VLAN | ETHERTYPE_QINQ) {
        ip += 4;
    }
    match be16(frame, ip - 2)? {
        ETHERTYPE_IPV4 => find_ipv4_headers(frame, ip),
        ETHERTYPE_IPV6 => find_ipv6_headers(frame, ip),
        _ => Err(NotADatagram::Other),
    }
}

#[inline(always)]
fn find_ipv4_headers(frame: &[u8], ip: usize) -> Result<HeaderOffsets, NotADatagram> {
    let header = array::<20>(frame, ip)?;
    if !(0x45..=0x4f).contains(&header[0]) || header[9] != UDP {
        return Err(NotADatagram::Other);
    }
    // The more-fragments flag, and the fragment offset.
    if be16(header, 6)? & 0x3fff != 0 {
        return Err(fragment(frame, ip, false));
    }
    let header_len = usize::from(header[0] & 0xf) * 4;
    let total_len = usize::from(be16(header, 2)?);
    Ok(HeaderOffsets { ip, udp: ip + header_len, end: ip + total_len, v6: false })
}

#[inline(always)]
fn find_ipv6_headers(frame: &[u8], ip: usize) -> Result<HeaderOffsets, NotADatagram> {
    let header = array::<40>(frame, ip)?;
    if header[0] >> 4 != 6 {
        return Err(NotADatagram::Other);
    }
    let mut next = header[6];
    let mut at = ip + 40;
    for _ in 0..=MAX_EXTENSION_HEADERS {
        let &[following, len, ..] = array::<8>(frame, at)?;
        at += match next {
            UDP => {
                let end = ip + 40 + usize::from(be16(header, 4)?);
                return Ok(HeaderOffsets { ip, udp: at, end, v6: true });
            }
            HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => (usize::from(len) + 1) * 8,
            AUTHENTICATION => (usize::from(len) + 2) * 4,
            FRAGMENT if following == UDP => return Err(fragment(frame, ip, true)),
            _ => break,
        };
        next = following;
    }
    Err(NotADatagram::Other)
}
