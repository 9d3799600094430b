//! The sizes and counts that are fixed at compile time.

/// How many messages are received, or sent, at a time.
pub const BATCH: usize = 64;

pub const MAX_BACKENDS: usize = 16;
pub const MAX_PRIORITIES: usize = 64;
pub const MAX_SOURCES: usize = 256;
pub const MAX_WORKERS: usize = 64;
/// Hash buckets of terminal addresses in each group.
pub const BUCKETS: usize = 4096;

pub const FRAME_SIZE: usize = 2048;
/// Where the kernel starts a message in its frame. We do the same.
pub const HEADROOM: usize = 256;
/// The longest message, link headers included, that a frame holds.
pub const MAX_MESSAGE: usize = FRAME_SIZE - HEADROOM;
/// The longest Ethernet frame that is ranked. It is more than any NIC's jumbo frame.
pub const MAX_JUMBO: usize = 9 * MAX_MESSAGE;
/// The most frames of the pool that one message takes. The longest datagram takes 119 at an MTU of 576.
pub const MAX_PARTS: u32 = 128;
/// Traffic that cannot be ranked always gets one part in so many of its backend's pace.
pub const UNRANKED_PARTS: u64 = 20;
/// IPv6 extension headers that are skipped on the way to UDP.
pub const MAX_EXTENSION_HEADERS: usize = 8;
/// The destination MAC address, as a number, that XDP gives a server's reply.
pub const REPLY_MAC: u64 = 0x100;
