//! Finds the UDP datagram in an Ethernet frame. The XDP program does the same, and a test holds the two together.

use crate::class::Direction;
use std::net::IpAddr;

const UDP: u8 = 17;
const MAX_EXTENSION_HEADERS: usize = 8;

/// Why a frame holds no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoMessage {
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
fn array<const N: usize>(bytes: &[u8], at: usize) -> Result<&[u8; N], NoMessage> {
    bytes.get(at..at + N).and_then(|bytes| bytes.try_into().ok()).ok_or(NoMessage::Other)
}

#[inline]
fn be16(bytes: &[u8], at: usize) -> Result<u16, NoMessage> {
    array(bytes, at).map(|&bytes| u16::from_be_bytes(bytes))
}

impl<'a> Packet<'a> {
    /// Fills a place until there is a packet for it.
    pub(crate) const EMPTY: Self = Self { bytes: &[], ip: 0, v6: false, payload: 0, payload_len: 0 };

    #[inline]
    pub fn parse(frame: &'a [u8]) -> Result<Self, NoMessage> {
        Self::parse_plain(frame, frame.len()).map_or_else(|| Self::parse_within(frame, frame.len()), Ok)
    }

    /// The sender of a frame, even if that is only the first part of a long message.
    #[inline]
    pub(crate) fn source_of(frame: &[u8]) -> Option<IpAddr> {
        headers(frame).ok().map(|(ip, _, _, v6)| address(frame, ip, v6, 0))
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
        Self::with_udp(bytes, len, (14, 34, 14 + usize::from(be16(plain, 16).ok()?), false)).ok()
    }

    /// Parses any frame in the first `len` of `bytes`.
    #[inline]
    pub(crate) fn parse_within(bytes: &'a [u8], len: usize) -> Result<Self, NoMessage> {
        Self::with_udp(bytes, len, headers(bytes.get(..len).ok_or(NoMessage::Other)?)?)
    }

    #[inline(always)]
    fn with_udp(
        bytes: &'a [u8],
        len: usize,
        (ip, udp, end, v6): (usize, usize, usize, bool),
    ) -> Result<Self, NoMessage> {
        match be16(bytes, udp + 4)?.checked_sub(8) {
            Some(payload_len) if udp + 8 + usize::from(payload_len) <= end && end <= len => {
                Ok(Self { bytes, ip: ip as u8, v6, payload: udp as u32 + 8, payload_len })
            }
            _ => Err(NoMessage::Other),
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
        address(self.bytes, self.ip(), self.v6, 1 - direction as usize)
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

/// The source (`which` is 0) or destination (1) address of an IP header that is known to be whole.
#[inline(always)]
fn address(frame: &[u8], ip: usize, v6: bool, which: usize) -> IpAddr {
    let whole = "the IP header was checked";
    if v6 {
        IpAddr::from(*array::<16>(frame, ip + 8 + 16 * which).expect(whole))
    } else {
        IpAddr::from(*array::<4>(frame, ip + 12 + 4 * which).expect(whole))
    }
}

/// Where IP starts, where UDP starts, where IP ends, and whether it is IPv6.
fn headers(frame: &[u8]) -> Result<(usize, usize, usize, bool), NoMessage> {
    let mut ip = 14;
    while ip < 22 && matches!(be16(frame, ip - 2)?, 0x8100 | 0x88a8) {
        ip += 4;
    }
    let fragment =
        |v6| NoMessage::Fragment { source: address(frame, ip, v6, 0), destination: address(frame, ip, v6, 1) };
    match be16(frame, ip - 2)? {
        0x0800 => {
            let header = array::<20>(frame, ip)?;
            if !(0x45..=0x4f).contains(&header[0]) || header[9] != UDP {
                return Err(NoMessage::Other);
            }
            if be16(header, 6)? & 0x3fff != 0 {
                return Err(fragment(false));
            }
            Ok((ip, ip + usize::from(header[0] & 0xf) * 4, ip + usize::from(be16(header, 2)?), false))
        }
        0x86dd => {
            let header = array::<40>(frame, ip).ok().filter(|header| header[0] >> 4 == 6).ok_or(NoMessage::Other)?;
            let mut next = header[6];
            let mut at = ip + 40;
            for _ in 0..=MAX_EXTENSION_HEADERS {
                let &[following, len, ..] = array::<8>(frame, at)?;
                at += match next {
                    UDP => return Ok((ip, at, ip + 40 + usize::from(be16(header, 4)?), true)),
                    // Hop-by-hop options, routing, destination options.
                    0 | 43 | 60 => (usize::from(len) + 1) * 8,
                    // Authentication.
                    51 => (usize::from(len) + 2) * 4,
                    44 if following == UDP => return Err(fragment(true)),
                    _ => break,
                };
                next = following;
            }
            Err(NoMessage::Other)
        }
        _ => Err(NoMessage::Other),
    }
}
