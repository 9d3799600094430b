//! Verifying checksums, and finishing those that a sender left for a NIC.

use super::Packet;

/// The ones'-complement sum of `bytes`, in memory order, not yet folded.
#[inline(always)]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
    let word = |&word: &[u8; 4]| u64::from(u32::from_ne_bytes(word));
    words.iter().map(word).sum::<u64>() + word(&last)
}

#[inline(always)]
fn fold(sum: u64) -> u16 {
    // Adding a number to its own halves swapped leaves their sum, with the carry brought round, in the upper half.
    let half = (sum.wrapping_add(sum.rotate_left(32)) >> 32) as u32;
    (half.wrapping_add(half.rotate_left(16)) >> 16) as u16
}

/// `addresses` are the source and the destination, side by side.
#[inline(always)]
fn pseudo_header<const N: usize>(addresses: &[u8; N], datagram_len: u16) -> u64 {
    sum(addresses) + u64::from(17u16.to_be()) + u64::from(datagram_len.to_be())
}

/// What goes in the field, for this sum of all that it covers. Zero would mean that there is none.
#[inline(always)]
fn field(sum: u64) -> [u8; 2] {
    match !fold(sum) {
        0 => [0xff; 2],
        checksum => checksum.to_ne_bytes(),
    }
}

/// A whole UDP header.
#[inline(always)]
pub(crate) fn udp_header<const N: usize>(addresses: &[u8; N], ports: [u16; 2], payload: &[u8]) -> [[u8; 2]; 4] {
    let len = payload.len() as u16 + 8;
    let mut header = [ports[0], ports[1], len, 0].map(u16::to_be_bytes);
    header[3] = field(pseudo_header(addresses, len) + sum(header.as_flattened()) + sum(payload));
    header
}

impl Packet<'_> {
    #[inline]
    fn datagram(&self) -> &[u8] {
        &self.bytes[self.payload_start() - 8..][..self.payload_len() + 8]
    }

    #[inline(always)]
    fn pseudo_header(&self) -> u64 {
        let header = &self.bytes[self.ip()..];
        let len = u16::from_be_bytes([self.datagram()[4], self.datagram()[5]]);
        if self.v6 {
            pseudo_header::<32>(header[8..].first_chunk().expect("it was parsed"), len)
        } else {
            pseudo_header::<8>(header[12..].first_chunk().expect("it was parsed"), len)
        }
    }

    #[inline]
    fn stored_checksum(&self) -> u16 {
        u16::from_ne_bytes([self.datagram()[6], self.datagram()[7]])
    }

    /// A sender on this host, or in a guest of it, leaves only the pseudo-header's sum in the field.
    #[inline(always)]
    pub(crate) fn is_unfinished(&self) -> bool {
        self.stored_checksum() == fold(self.pseudo_header())
    }
}

/// Finishes the frame's UDP checksum if its sender did not. Any other checksum, right or wrong, stays as it is.
#[inline(always)]
pub fn finish_checksum(frame: &mut [u8]) {
    if let Ok(packet) = Packet::parse(frame)
        && packet.is_unfinished()
    {
        let at = packet.payload_start() - 2;
        let checksum = field(sum(packet.datagram()));
        frame[at..at + 2].copy_from_slice(&checksum);
    }
}

/// An IPv4 header's checksum, in memory order. That of a header with a right one in it is 0.
#[inline(always)]
pub(crate) fn header_checksum(header: &[u8]) -> u16 {
    !fold(sum(header))
}

impl<'a> Packet<'a> {
    /// The datagram in a frame, unless the kernel would discard it for a checksum.
    #[inline]
    pub fn verified(frame: &'a [u8]) -> Option<Self> {
        Self::parse(frame).ok().filter(|packet| {
            if !packet.v6 && header_checksum(&frame[packet.ip()..packet.payload_start() - 8]) != 0 {
                return false;
            }
            if packet.stored_checksum() == 0 {
                // Only IPv4 may go without.
                return !packet.v6;
            }
            fold(packet.pseudo_header() + sum(packet.datagram())) == 0xffff
        })
    }
}
