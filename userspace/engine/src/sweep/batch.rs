//! Swept messages in bulk, and what an engine and the spool say to each other about them.

/// The bytes that a batch is filled to. Only a batch of one larger message would pass it, and none is that large.
pub const BATCH_BYTES: usize = 256 * 1024;
/// The longest message that a batch takes: a 64 KiB datagram, with the headers of all its fragments.
pub const MAX_RECORD: usize = 80 * 1024;
/// A record starts with its length (`u32`) and its arrival time (`u64`), both little-endian.
const RECORD_HEADER: usize = 12;

/// What is known of a batch without reading it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BatchSummary {
    /// Rises from batch to batch within one backend and priority. The first is 1.
    pub id: u64,
    pub messages: u32,
    /// How many of the first messages have left already.
    pub taken: u32,
    /// The earliest and latest arrival, in nanoseconds since 1970.
    pub oldest: u64,
    pub newest: u64,
}

/// Messages of one priority, in the order in which they will return. Buffers go round, so none is allocated twice.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Batch {
    pub summary: BatchSummary,
    pub body: Vec<u8>,
}

/// One swept message: its [Ethernet frames](crate::ethernet_frames).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub arrived: u64,
    pub bytes: &'a [u8],
}

impl Batch {
    pub fn with_room() -> Self {
        Self { summary: BatchSummary::default(), body: Vec::with_capacity(BATCH_BYTES) }
    }

    /// Empties the batch, to be filled again under `id`.
    pub fn reset(&mut self, id: u64) {
        self.summary = BatchSummary { id, oldest: u64::MAX, ..BatchSummary::default() };
        self.body.clear();
    }

    pub fn fits(&self, len: usize) -> bool {
        len <= MAX_RECORD && self.body.len() + RECORD_HEADER + len <= BATCH_BYTES
    }

    pub fn push(&mut self, record: Record<'_>) {
        debug_assert!(self.fits(record.bytes.len()));
        self.body.extend_from_slice(&(record.bytes.len() as u32).to_le_bytes());
        self.body.extend_from_slice(&record.arrived.to_le_bytes());
        self.body.extend_from_slice(record.bytes);
        self.summary.messages += 1;
        self.summary.oldest = self.summary.oldest.min(record.arrived);
        self.summary.newest = self.summary.newest.max(record.arrived);
    }

    /// The record that starts at byte `at` of the body, and where the next one starts.
    pub fn record(&self, at: usize) -> Option<(Record<'_>, usize)> {
        let (len, rest) = self.body.get(at..)?.split_first_chunk()?;
        let (arrived, rest) = rest.split_first_chunk()?;
        let bytes = rest.get(..u32::from_le_bytes(*len) as usize)?;
        Some((Record { arrived: u64::from_le_bytes(*arrived), bytes }, at + RECORD_HEADER + bytes.len()))
    }

    /// The byte of the body at which the record with this index starts.
    pub(crate) fn offset_of(&self, index: u32) -> Option<usize> {
        (0..index).try_fold(0, |at, _| self.record(at).map(|(_, next)| next))
    }

    /// Every record, those already taken included.
    pub fn records(&self) -> impl Iterator<Item = Record<'_>> {
        std::iter::successors(self.record(0), |&(_, next)| self.record(next)).map(|(record, _)| record)
    }
}

/// What an engine asks of the spool, for one priority.
#[derive(Debug, PartialEq, Eq)]
pub enum SpoolRequest {
    /// Append and sync the batch. Answered by [`SpoolReport::Synced`] or [`SpoolReport::Refused`].
    Write(Batch),
    /// Fill the buffer with the synced batch that its summary names. Answered by [`SpoolReport::Read`] or
    /// [`SpoolReport::Unreadable`].
    Read(Batch),
    /// Every batch before `id`, and the first `taken` messages of that one, have left for good.
    /// Answered by [`SpoolReport::Advanced`] once a crash of the process would remember it.
    Advance { id: u64, taken: u32 },
}

/// What the spool tells an engine, for one priority. Every buffer that was lent comes back in one of these.
#[derive(Debug, PartialEq, Eq)]
pub enum SpoolReport {
    Synced(Batch),
    /// The disk is full or failing, and the batch is not on it. It may be written again later.
    Refused(Batch),
    Read(Batch),
    /// The batch that the summary names is damaged or gone.
    Unreadable(Batch),
    Advanced {
        id: u64,
        taken: u32,
    },
    /// The synced batches with these ids, both ends included, were deleted to make room for more urgent ones.
    Evicted {
        first: u64,
        last: u64,
    },
    /// The files of the synced batches with these ids, both ends included, have been deleted by someone else.
    Lost {
        first: u64,
        last: u64,
    },
}
