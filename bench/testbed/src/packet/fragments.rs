//! Cuts an Ethernet frame into IP fragments, sound or not. The engine's and the XDP program's tests use it too.

use std::ops::Range;

use etherparse::checksum::Sum16BitWords;

/// A frame with a whole IPv4 or IPv6 packet. IPv6 extension headers count as data.
pub struct Fragmenter<'a> {
    headers: &'a [u8],
    data: &'a [u8],
    ip: usize,
    id: u32,
}

impl<'a> Fragmenter<'a> {
    pub fn new(frame: &'a [u8], id: u32) -> Self {
        let be16 = |at: usize| usize::from(u16::from_be_bytes([frame[at], frame[at + 1]]));
        let ip = (14..).step_by(4).find(|ip| ![0x8100, 0x88a8].contains(&be16(ip - 2))).expect("tags end");
        let (data, end) = match frame[ip] >> 4 {
            4 => (ip + 4 * usize::from(frame[ip] & 15), ip + be16(ip + 2)),
            _ => (ip + 40, ip + 40 + be16(ip + 4)),
        };
        Self { headers: &frame[..data], data: &frame[data..end], ip, id }
    }

    /// The length of what there is to cut up.
    pub fn data_len(&self) -> usize {
        self.data.len()
    }

    /// The fragment with these bytes, and zeros for any beyond the end.
    pub fn fragment(&self, span: Range<usize>, is_last: bool) -> Vec<u8> {
        let mut frame = self.headers.to_vec();
        let header = &mut frame[self.ip..];
        if header[0] >> 4 == 4 {
            let len = (header.len() + span.len()) as u16;
            let flags = (span.start / 8) as u16 | u16::from(!is_last) << 13 | u16::from(header[6] & 0x40) << 8;
            header[2..8].copy_from_slice([len, self.id as u16, flags].map(u16::to_be_bytes).as_flattened());
            header[10..12].fill(0);
            let checksum = Sum16BitWords::new().add_slice(header).ones_complement();
            header[10..12].copy_from_slice(&checksum.to_ne_bytes());
        } else {
            header[4..6].copy_from_slice(&(8 + span.len() as u16).to_be_bytes());
            let next = std::mem::replace(&mut header[6], 44);
            frame.extend([next, 0]);
            frame.extend((span.start as u16 | u16::from(!is_last)).to_be_bytes());
            frame.extend(self.id.to_be_bytes());
        }
        frame.extend(span.map(|at| self.data.get(at).unwrap_or(&0)));
        frame
    }

    /// All of it in order, with so many bytes in each fragment. That must be a multiple of 8.
    pub fn every(&self, size: usize) -> Vec<Vec<u8>> {
        let len = self.data_len();
        (0..len).step_by(size).map(|start| self.fragment(start..len.min(start + size), start + size >= len)).collect()
    }
}
