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
    pub(crate) ip: usize,
    pub(crate) payload: usize,
    pub(crate) payload_len: usize,
    pub(crate) v6: bool,
    pub source_port: u16,
    pub destination_port: u16,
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
    pub fn parse(frame: &'a [u8]) -> Result<Self, NoMessage> {
        Self::parse_within(frame, frame.len())
    }

    /// Parses the frame in the first `len` of `bytes`.
    #[inline(always)]
    pub(crate) fn parse_within(bytes: &'a [u8], len: usize) -> Result<Self, NoMessage> {
        let frame = bytes.get(..len).ok_or(NoMessage::Other)?;
        // Untagged IPv4 without options has every field at a fixed place, which makes its checks few.
        let (ip, udp, end, v6) = match frame.first_chunk::<42>() {
            Some(plain @ [_, _, _, _, _, _, _, _, _, _, _, _, 0x08, 0x00, 0x45, ..])
                if plain[23] == UDP && be16(plain, 20)? & 0x3fff == 0 =>
            {
                (14, 34, 14 + usize::from(be16(plain, 16)?), false)
            }
            _ => headers(frame)?,
        };
        let header = array::<8>(frame, udp)?;
        let udp_len = usize::from(be16(header, 4)?);
        if end > len || udp_len < 8 || udp + udp_len > end {
            return Err(NoMessage::Other);
        }
        let (source_port, destination_port) = (be16(header, 0)?, be16(header, 2)?);
        Ok(Self { bytes, ip, payload: udp + 8, payload_len: udp_len - 8, v6, source_port, destination_port })
    }

    /// Without any Ethernet padding.
    #[inline]
    pub fn payload(&self) -> &'a [u8] {
        &self.bytes[self.payload..][..self.payload_len]
    }

    #[inline]
    pub fn source(&self) -> IpAddr {
        address(self.bytes, self.ip, self.v6, 0)
    }

    #[inline]
    pub fn destination(&self) -> IpAddr {
        address(self.bytes, self.ip, self.v6, 1)
    }

    #[inline]
    pub fn terminal(&self, direction: Direction) -> IpAddr {
        address(self.bytes, self.ip, self.v6, direction as usize)
    }

    #[inline]
    pub fn backend(&self, direction: Direction) -> IpAddr {
        address(self.bytes, self.ip, self.v6, 1 - direction as usize)
    }

    #[inline]
    pub fn backend_port(&self, direction: Direction) -> u16 {
        if direction == Direction::Receive { self.destination_port } else { self.source_port }
    }

    pub fn dscp(&self) -> u8 {
        let word = u16::from_be_bytes([self.bytes[self.ip], self.bytes[self.ip + 1]]);
        (word >> if self.v6 { 6 } else { 2 }) as u8 & 0x3f
    }

    /// The id in the outer tag.
    pub fn vlan(&self) -> Option<u16> {
        (self.ip > 14).then(|| u16::from_be_bytes([self.bytes[14], self.bytes[15]]) & 0xfff)
    }
}

/// The source (`which` is 0) or destination (1) address of an IP header that is known to be whole.
#[inline]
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
            let (mut next, mut at) = (header[6], ip + 40);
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
