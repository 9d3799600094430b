//! Where a message belongs: backend, direction, priority and source.

use crate::direction::Direction;
use crate::limits::{BUCKETS, MAX_PRIORITIES};

/// The group in which messages that return from the spool take their turns.
pub(crate) const RETURNED: usize = 0;
/// The group of terminals that no named source covers. The named ones follow it.
pub(crate) const UNNAMED: usize = 1;

/// Messages of one class share a chain. From the top: backend (4 bits), group (9), bucket (12), direction (1)
/// and priority (6).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Class(u32);

impl Class {
    #[inline]
    pub(crate) fn new(backend: usize, direction: Direction, priority: usize, group: usize, bucket: usize) -> Self {
        Self((backend << 28 | group << 19 | bucket << 7 | (direction as usize) << 6 | priority) as u32)
    }

    /// For a class that was made with priority 0.
    #[inline]
    pub(crate) fn with_priority(self, priority: usize) -> Self {
        Self(self.0 | priority as u32)
    }

    /// The key of its queue in a lane. An engine has one backend, so its keys use those bits for the lane.
    #[inline]
    pub(crate) fn in_lane(self, lane: usize) -> Self {
        Self(self.0 ^ (lane as u32) << 28)
    }

    /// The lane of a queue's key, in an engine for `backend`.
    #[inline]
    pub(crate) fn lane(self, backend: usize) -> usize {
        self.backend() ^ backend
    }

    #[inline]
    pub(crate) fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    #[inline]
    pub(crate) fn bits(self) -> u32 {
        self.0
    }

    #[inline]
    pub(crate) fn backend(self) -> usize {
        self.0 as usize >> 28
    }

    #[inline]
    pub(crate) fn direction(self) -> Direction {
        if self.0 >> 6 & 1 == 0 { Direction::Receive } else { Direction::Transmit }
    }

    #[inline]
    pub(crate) fn priority(self) -> usize {
        self.0 as usize & (MAX_PRIORITIES - 1)
    }

    /// True of equal classes too.
    #[inline]
    pub(crate) fn differs_only_in_bucket(self, other: Self) -> bool {
        (self.0 ^ other.0) & !((BUCKETS as u32 - 1) << 7) == 0
    }

    /// A number for its bucket, group and backend together.
    #[inline]
    pub(crate) fn source(self) -> usize {
        self.0 as usize >> 7
    }

    #[inline]
    pub(crate) fn group(self) -> usize {
        self.0 as usize >> 19 & 511
    }

    #[inline]
    pub(crate) fn bucket(self) -> usize {
        self.0 as usize >> 7 & (BUCKETS - 1)
    }
}
