//! An entry of the RX and TX rings.

/// A packet in a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor {
    /// Where the packet starts, in bytes from the start of the UMEM.
    pub address: u64,
    pub len: u32,
    /// The packet goes on in the next descriptor's frame. Only a multi-buffer socket has this.
    pub is_continued: bool,
}

impl From<libc::xdp_desc> for Descriptor {
    #[inline]
    fn from(entry: libc::xdp_desc) -> Self {
        Self { address: entry.addr, len: entry.len, is_continued: entry.options & libc::XDP_PKT_CONTD != 0 }
    }
}

impl From<Descriptor> for libc::xdp_desc {
    #[inline]
    fn from(packet: Descriptor) -> Self {
        Self {
            addr: packet.address,
            len: packet.len,
            options: if packet.is_continued { libc::XDP_PKT_CONTD } else { 0 },
        }
    }
}
