//! IP fragments: where each belongs, and putting a whole set together.

use super::checksum::header_checksum;
use super::{DESTINATION, FragmentHeader, IPV4_MORE_FRAGMENTS, IpHeaders, SOURCE, address, be16};
use crate::direction::Direction;
use std::net::IpAddr;
use std::ops::Range;

const IPV6_HEADER: usize = 40;
const IPV6_FRAGMENT_HEADER: usize = 8;

/// What the fragments of one datagram have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DatagramKey {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub id: u32,
    /// The outer VLAN id in the low 12 bits, and the inner one above. Two VLANs may use the same addresses.
    pub vlans: u32,
}

impl DatagramKey {
    pub fn terminal(&self, direction: Direction) -> IpAddr {
        if direction == Direction::Receive { self.source } else { self.destination }
    }

    pub fn backend(&self, direction: Direction) -> IpAddr {
        self.terminal(direction.opposite())
    }
}

/// An Ethernet frame with a fragment of what may be a UDP datagram. Only its headers need to be there.
#[derive(Clone, Copy)]
pub struct Fragment<'a> {
    bytes: &'a [u8],
    ip: IpHeaders,
    header: FragmentHeader,
}

impl<'a> Fragment<'a> {
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let ip = IpHeaders::find(bytes).ok()?;
        let header = ip.fragment.filter(|header| header.data <= ip.end.min(bytes.len()))?;
        Some(Self { bytes, ip, header })
    }

    pub fn key(&self) -> DatagramKey {
        let IpHeaders { ip, v6, .. } = self.ip;
        let vlan = |tag: usize| be16(self.bytes, tag).ok().filter(|_| tag < ip).map_or(0, |id| u32::from(id & 0xfff));
        DatagramKey {
            source: address(self.bytes, ip, v6, SOURCE),
            destination: address(self.bytes, ip, v6, DESTINATION),
            id: self.header.id,
            vlans: vlan(14) | vlan(18) << 12,
        }
    }

    pub fn is_first(&self) -> bool {
        self.header.offset == 0
    }

    pub(crate) fn is_last(&self) -> bool {
        self.header.is_last
    }

    /// The bytes of the datagram that it has, counted from the end of the IP headers that every fragment repeats.
    pub(crate) fn span(&self) -> Range<usize> {
        let start = usize::from(self.header.offset);
        start..start + self.ip.end - self.header.data
    }

    /// Where its data starts in its frame.
    pub(crate) fn data_start(&self) -> usize {
        self.header.data
    }

    /// The length of its frame, without any padding.
    pub fn frame_len(&self) -> usize {
        self.ip.end
    }

    /// Those of all the fragments of a datagram add up to zero.
    pub fn balance(&self) -> i32 {
        let span = self.span();
        if self.is_last() { -(span.start as i32) } else { span.len() as i32 }
    }

    /// Whether a receiver would drop this frame before looking at what it belongs to.
    pub(crate) fn is_damaged(&self) -> bool {
        !self.ip.v6 && header_checksum(&self.bytes[self.ip.ip..self.header.data]) != 0
    }

    /// What the IP header's length field would count beside the data, if the datagram were whole.
    pub(crate) fn counted_header_len(&self) -> usize {
        let headers = self.header.data - self.ip.ip;
        if self.ip.v6 { headers - IPV6_HEADER - IPV6_FRAGMENT_HEADER } else { headers }
    }
}

/// The Ethernet frames of a message as it came: its fragments, which are in order and unpadded, or its only one.
pub fn ethernet_frames(mut message: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let len = Fragment::parse(message).map_or(message.len(), |fragment| fragment.frame_len().min(message.len()));
        message.split_off(..len).filter(|frame| !frame.is_empty())
    })
}

/// If the message from `start` on is in fragments, makes it one frame with the whole datagram.
#[inline]
pub fn join_fragments(bytes: &mut Vec<u8>, start: usize) {
    let Some(first) = Fragment::parse(&bytes[start..]).filter(Fragment::is_first) else { return };
    let Fragment { ip: IpHeaders { ip, v6, .. }, header, .. } = first;
    let counted_header_len = first.counted_header_len();
    let message = &mut bytes[start..];
    let mut data_start = header.data;
    // The fragment header goes, so the header before it must announce what follows it.
    let mut following = 0;
    if v6 {
        data_start -= IPV6_FRAGMENT_HEADER;
        following = message[data_start];
    }

    let mut written = data_start;
    let mut read = 0;
    while let Some(fragment) = Fragment::parse(&message[read..]).filter(|it| read + it.frame_len() <= message.len()) {
        let data = read + fragment.data_start()..read + fragment.frame_len();
        read = data.end;
        message.copy_within(data.clone(), written);
        written += data.len();
    }

    let len = ((counted_header_len + written - data_start) as u16).to_be_bytes();
    if v6 {
        message[header.announced_at] = following;
        message[ip + 4..ip + 6].copy_from_slice(&len);
    } else {
        let header = &mut message[ip..data_start];
        header[2..4].copy_from_slice(&len);
        header[6] &= !IPV4_MORE_FRAGMENTS.to_be_bytes()[0];
        header[10..12].fill(0);
        let checksum = header_checksum(header);
        header[10..12].copy_from_slice(&checksum.to_ne_bytes());
    }
    bytes.truncate(start + written);
}
