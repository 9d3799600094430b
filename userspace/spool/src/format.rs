//! The structures on disk, in version 2 of the format.

use floodway_engine::batch::{BATCH_BYTES, Batch, BatchSummary};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Version 1 differs only in that no record has IP fragments, so it is read as it is.
pub const VERSION: u32 = 2;
const MAGIC: [u8; 8] = *b"floodway";
/// The sizes on disk, checksums included.
pub const PREAMBLE_SIZE: usize = size_of::<Checksummed<Preamble>>();
pub const HEADER_SIZE: usize = size_of::<Checksummed<BatchHeader>>();
pub const CURSOR_SLOT_SIZE: usize = size_of::<Checksummed<Cursor>>();
/// Bounds a segment's index, and so the memory that reading one takes.
pub const MAX_SEGMENT_BATCHES: usize = 4096;

/// A value followed by its CRC-32C.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Checksummed<T> {
    value: T,
    crc: U32,
}

impl<T: FromBytes + IntoBytes + Immutable> Checksummed<T> {
    pub fn new(value: T) -> Self {
        Self { crc: crc32c::crc32c(value.as_bytes()).into(), value }
    }

    pub fn parse(bytes: &[u8]) -> Option<T> {
        let Self { value, crc } = Self::read_from_bytes(bytes).ok()?;
        (crc == crc32c::crc32c(value.as_bytes())).then_some(value)
    }
}

/// Starts every segment, in this format and all later ones.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Preamble {
    magic: [u8; 8],
    version: U32,
}

impl Preamble {
    pub const CURRENT: Self = Self { magic: MAGIC, version: U32::new(VERSION) };

    pub fn version(bytes: &[u8]) -> Option<u32> {
        Checksummed::<Self>::parse(bytes).filter(|it| it.magic == MAGIC).map(|it| it.version.get())
    }
}

/// Precedes a batch's body, and is repeated in the segment's index.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct BatchHeader {
    /// The segment's random number. A sender cannot know it, so no payload passes for a header.
    pub marker: U64,
    /// Where the batch starts, which tells the header from any copy of it.
    pub offset: U64,
    /// Rises in the order of writing, which ids need not.
    pub serial: U64,
    pub id: U64,
    pub oldest: U64,
    pub newest: U64,
    pub messages: U32,
    pub len: U32,
    pub body_crc: U32,
}

impl BatchHeader {
    pub fn new(marker: u64, offset: u64, serial: u64, Batch { summary, body }: &Batch) -> Self {
        Self {
            marker: marker.into(),
            offset: offset.into(),
            serial: serial.into(),
            id: summary.id.into(),
            oldest: summary.oldest.into(),
            newest: summary.newest.into(),
            messages: summary.messages.into(),
            len: (body.len() as u32).into(),
            body_crc: crc32c::crc32c(body).into(),
        }
    }

    pub fn parse(bytes: &[u8], marker: u64) -> Option<Self> {
        Checksummed::<Self>::parse(bytes).filter(|it| it.marker == marker && it.len.get() as usize <= BATCH_BYTES)
    }

    /// Where the next batch starts.
    pub fn end(&self) -> u64 {
        self.offset.get().saturating_add(HEADER_SIZE as u64 + u64::from(self.len.get()))
    }

    pub fn summary(&self, taken: u32) -> BatchSummary {
        let Self { id, messages, oldest, newest, .. } = self;
        BatchSummary { id: id.get(), messages: messages.get(), taken, oldest: oldest.get(), newest: newest.get() }
    }
}

/// How far a queue has been delivered, and what should be on disk beyond that point.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Cursor {
    /// Of a file's two slots, the one with the higher generation counts.
    pub generation: U64,
    pub id: U64,
    pub taken: U32,
    pub next_id: U64,
    pub next_serial: U64,
    /// The undelivered messages in batches with serials below `next_serial`. Finding fewer proves a loss.
    pub waiting: U64,
}

impl Cursor {
    /// How many of a batch's messages have left.
    pub fn taken_of(&self, id: u64, messages: u32) -> u32 {
        match id.cmp(&self.id.get()) {
            std::cmp::Ordering::Less => messages,
            std::cmp::Ordering::Equal => self.taken.get().min(messages),
            std::cmp::Ordering::Greater => 0,
        }
    }

    /// Whether a batch has left whole.
    pub fn has_passed(&self, id: u64, messages: u32) -> bool {
        (self.id.get(), self.taken.get()) >= (id, messages.max(1))
    }

    /// Makes sure that a batch's id and serial are never given out again.
    pub fn reserve_numbers(&mut self, header: &BatchHeader) {
        let next_id = header.id.get().saturating_add(1);
        let next_serial = header.serial.get().saturating_add(1);
        self.next_id = self.next_id.max(next_id.into());
        self.next_serial = self.next_serial.max(next_serial.into());
    }
}
