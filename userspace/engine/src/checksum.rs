//! Verifying checksums, and finishing those that a sender left for a NIC.

use crate::packet::Packet;

/// The ones'-complement sum of `bytes`, in memory order, not yet folded.
#[inline]
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<4>();
    let mut last = [0; 4];
    last.iter_mut().zip(rest).for_each(|(to, from)| *to = *from);
    words.iter().chain([&last]).map(|&word| u64::from(u32::from_ne_bytes(word))).sum()
}

#[inline]
fn fold(sum: u64) -> u16 {
    // Ones'-complement arithmetic is arithmetic modulo 0xffff, in which a sum that is not empty is never 0.
    (sum.wrapping_sub(1) % 0xffff + 1) as u16
}

impl Packet<'_> {
    #[inline]
    fn datagram(&self) -> &[u8] {
        &self.bytes[self.payload_start() - 8..][..self.payload_len() + 8]
    }

    #[inline]
    fn pseudo_header(&self) -> u64 {
        let addresses =
            if self.v6 { sum(&self.bytes[self.ip() + 8..][..32]) } else { sum(&self.bytes[self.ip() + 12..][..8]) };
        addresses + u64::from(17u16.to_be()) + u64::from((self.payload_len() as u16 + 8).to_be())
    }

    #[inline]
    fn stored_checksum(&self) -> u16 {
        u16::from_ne_bytes([self.datagram()[6], self.datagram()[7]])
    }

    /// A sender on this host, or in a guest of it, leaves only the pseudo-header's sum in the field.
    #[inline]
    fn is_unfinished(&self) -> bool {
        self.stored_checksum() == fold(self.pseudo_header())
    }
}

/// Finishes the frame's UDP checksum if its sender did not. Any other checksum, right or wrong, stays as it is.
#[inline]
pub fn finish_checksum(frame: &mut [u8]) {
    if let Ok(packet) = Packet::parse(frame)
        && packet.is_unfinished()
    {
        let (at, checksum) = (packet.payload_start() - 2, !fold(sum(packet.datagram())));
        frame[at..at + 2].copy_from_slice(&if checksum == 0 { 0xffff } else { checksum }.to_ne_bytes());
    }
}

/// Writes the sum that [`finish_checksum`] knows an unfinished checksum by.
#[inline]
pub(crate) fn leave_unfinished(frame: &mut [u8]) {
    let packet = Packet::parse(frame).expect("the frame holds a datagram");
    let (at, sum) = (packet.payload_start() - 2, fold(packet.pseudo_header()));
    frame[at..at + 2].copy_from_slice(&sum.to_ne_bytes());
}

/// An IPv4 header's checksum, in memory order. That of a header with a right one in it is 0.
#[inline]
pub(crate) fn header_checksum(header: &[u8]) -> u16 {
    !fold(sum(header))
}

impl<'a> Packet<'a> {
    /// The datagram in a frame, unless the kernel would discard it for a checksum.
    #[inline]
    pub fn verified(frame: &'a [u8]) -> Option<Self> {
        Self::parse(frame).ok().filter(|packet| {
            let header = packet.v6 || header_checksum(&frame[packet.ip()..packet.payload_start() - 8]) == 0;
            let right = || packet.is_unfinished() || fold(packet.pseudo_header() + sum(packet.datagram())) == 0xffff;
            // Only IPv4 may go without.
            header && if packet.stored_checksum() == 0 { !packet.v6 } else { right() }
        })
    }
}
