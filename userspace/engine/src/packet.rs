//! Finds the UDP datagram in an Ethernet frame. The XDP program does the same, and a test holds the two together.

mod checksum;
mod envelope;
mod fragment;
mod transaction;

pub use checksum::finish_checksum;
pub use envelope::{Envelope, LinkHeader, NO_LINK};
pub use fragment::{DatagramKey, Fragment, ethernet_frames, join_fragments};
pub use transaction::Transaction;

use crate::direction::Direction;
use crate::limits::MAX_EXTENSION_HEADERS;
use std::net::IpAddr;
use std::ops::Range;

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
const MAY_LEAD_TO_UDP: [u8; 6] = [UDP, HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS];

const IPV4_MORE_FRAGMENTS: u16 = 0x2000;

/// A frame is not UDP over IP, is broken, or has only a fragment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NotADatagram;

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
    bytes.get(at..at + N).and_then(|bytes| bytes.try_into().ok()).ok_or(NotADatagram)
}

#[inline]
fn be16(bytes: &[u8], at: usize) -> Result<u16, NotADatagram> {
    array(bytes, at).map(|&bytes| u16::from_be_bytes(bytes))
}

impl<'a> Packet<'a> {
    /// Fills a place until there is a packet for it.
    pub(crate) const EMPTY: Self = Self { bytes: &[], ip: 0, v6: false, payload: 0, payload_len: 0 };

    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Result<Self, NotADatagram> {
        Self::parse_plain(frame, frame.len()).map_or_else(|| Self::parse_within(frame, frame.len()), Ok)
    }

    /// Parses the start of a message, which may be a first fragment or the first part of a jumbo frame. The payload is
    /// as much of it as is there.
    #[inline]
    pub fn parse_start(bytes: &'a [u8]) -> Result<Self, NotADatagram> {
        let IpHeaders { ip, v6, end, udp, .. } = IpHeaders::find(bytes)?;
        let udp = udp.ok_or(NotADatagram)?;
        let declared = be16(bytes, udp + 4)?.checked_sub(8).ok_or(NotADatagram)?;
        let present = end.min(bytes.len()).checked_sub(udp + 8).ok_or(NotADatagram)?;
        Ok(Self { bytes, ip: ip as u8, v6, payload: udp as u32 + 8, payload_len: declared.min(present as u16) })
    }

    /// The length of the whole payload, of which [`parse_start`](Self::parse_start) may have found less.
    pub fn declared_len(&self) -> usize {
        usize::from(be16(self.bytes, self.payload_start() - 4).expect("the UDP header was checked")) - 8
    }

    /// Whether a message of `len` bytes in all has room for what its headers declare.
    pub(crate) fn fits_in(&self, len: usize) -> bool {
        IpHeaders::find(self.bytes)
            .is_ok_and(|it| it.end <= len && self.payload_start() + self.declared_len() <= it.end)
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
        let frame = bytes.get(..len).ok_or(NotADatagram)?;
        match IpHeaders::find(frame)? {
            IpHeaders { ip, v6, end, udp: Some(udp), fragment: None } => {
                Self::with_udp(bytes, len, HeaderOffsets { ip, udp, end, v6 })
            }
            _ => Err(NotADatagram),
        }
    }

    #[inline(always)]
    fn with_udp(bytes: &'a [u8], len: usize, offsets: HeaderOffsets) -> Result<Self, NotADatagram> {
        let HeaderOffsets { ip, udp, end, v6 } = offsets;
        match be16(bytes, udp + 4)?.checked_sub(8) {
            Some(payload_len) if udp + 8 + usize::from(payload_len) <= end && end <= len => {
                Ok(Self { bytes, ip: ip as u8, v6, payload: udp as u32 + 8, payload_len })
            }
            _ => Err(NotADatagram),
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

    /// Starts to bring a part of the payload into the cache, as far as the payload has it.
    #[inline(always)]
    pub(crate) fn prefetch_payload(&self, part: Range<usize>) {
        const CACHE_LINE: usize = 64;
        let end = self.payload_start() + part.end.min(self.payload_len());
        // The line that the payload starts in came with the headers.
        for at in ((self.payload_start() + part.start).next_multiple_of(CACHE_LINE)..end).step_by(CACHE_LINE) {
            prefetch_index::prefetch_index(self.bytes, at);
        }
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

/// What the IP headers of a UDP datagram, or of what may be a fragment of one, say.
#[derive(Clone, Copy)]
struct IpHeaders {
    ip: usize,
    v6: bool,
    /// The end of the IP packet, by its own header.
    end: usize,
    /// Where the UDP header is, if this packet has it.
    udp: Option<usize>,
    fragment: Option<FragmentHeader>,
}

/// The fields that place a fragment in its datagram.
#[derive(Clone, Copy)]
struct FragmentHeader {
    id: u32,
    offset: u16,
    is_last: bool,
    /// Where the fragment's data starts in the frame.
    data: usize,
    /// In IPv6, where the byte is that announces the fragment header.
    announced_at: usize,
}

impl IpHeaders {
    fn find(frame: &[u8]) -> Result<Self, NotADatagram> {
        let mut ip = 14;
        // Up to two tags.
        while ip < 22 && matches!(be16(frame, ip - 2)?, ETHERTYPE_VLAN | ETHERTYPE_QINQ) {
            ip += 4;
        }
        match be16(frame, ip - 2)? {
            ETHERTYPE_IPV4 => Self::find_ipv4(frame, ip),
            ETHERTYPE_IPV6 => Self::find_ipv6(frame, ip),
            _ => Err(NotADatagram),
        }
    }

    #[inline(always)]
    fn find_ipv4(frame: &[u8], ip: usize) -> Result<Self, NotADatagram> {
        let header = array::<20>(frame, ip)?;
        if !(0x45..=0x4f).contains(&header[0]) || header[9] != UDP {
            return Err(NotADatagram);
        }
        let data = ip + usize::from(header[0] & 0xf) * 4;
        let flags = be16(header, 6)?;
        let offset = flags << 3;
        let is_last = flags & IPV4_MORE_FRAGMENTS == 0;
        let fragment = FragmentHeader { id: be16(header, 4)?.into(), offset, is_last, data, announced_at: 0 };
        Ok(Self {
            ip,
            v6: false,
            end: ip + usize::from(be16(header, 2)?),
            udp: (offset == 0).then_some(data),
            fragment: (offset != 0 || !is_last).then_some(fragment),
        })
    }

    #[inline(always)]
    fn find_ipv6(frame: &[u8], ip: usize) -> Result<Self, NotADatagram> {
        let header = array::<40>(frame, ip)?;
        if header[0] >> 4 != 6 {
            return Err(NotADatagram);
        }
        let mut found = Self { ip, v6: true, end: ip + 40 + usize::from(be16(header, 4)?), udp: None, fragment: None };
        let mut announced_at = ip + 6;
        let mut at = ip + 40;
        for _ in 0..=MAX_EXTENSION_HEADERS {
            let Ok(&[following, len, flags_high, flags_low, id @ ..]) = array::<8>(frame, at) else { break };
            let flags = u16::from_be_bytes([flags_high, flags_low]);
            let offset = flags & !7;
            let is_last = flags & 1 == 0;
            let header_len = match frame[announced_at] {
                UDP => return Ok(Self { udp: Some(at), ..found }),
                HOP_BY_HOP | ROUTING | DESTINATION_OPTIONS => (usize::from(len) + 1) * 8,
                AUTHENTICATION => (usize::from(len) + 2) * 4,
                // An atomic fragment is a whole datagram.
                FRAGMENT if offset == 0 && is_last => 8,
                FRAGMENT if found.fragment.is_none() && MAY_LEAD_TO_UDP.contains(&following) => {
                    let id = u32::from_be_bytes(id);
                    found.fragment = Some(FragmentHeader { id, offset, is_last, data: at + 8, announced_at });
                    if offset != 0 {
                        break;
                    }
                    8
                }
                _ => break,
            };
            announced_at = at;
            at += header_len;
        }
        found.fragment.map(|_| found).ok_or(NotADatagram)
    }
}
