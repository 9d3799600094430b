//! Sets of priorities, backends, workers and lanes, each in one word.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{BitAnd, BitAndAssign, BitOr, BitOrAssign, Not, Sub, SubAssign};

/// Its first member is the most urgent.
pub type PrioritySet = BitSet<tag::Priority>;
pub type BackendSet = BitSet<tag::Backend>;
pub type WorkerSet = BitSet<tag::Worker>;
pub type LaneSet = BitSet<tag::Lane>;
/// Positions in a slice of at most 64 items, such as a batch.
pub(crate) type IndexSet = BitSet<tag::Index>;

mod tag {
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Priority {}
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Backend {}
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Worker {}
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Lane {}
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Index {}
}

/// A set of numbers below 64. `Tag` says what they number, so that sets of different things cannot be mixed.
///
/// `|` is the union, `&` the intersection, `-` the difference and `!` the complement.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct BitSet<Tag>(u64, PhantomData<Tag>);

impl<Tag> BitSet<Tag> {
    pub const EMPTY: Self = Self::from_bits(0);

    /// Bit `n` stands for member `n`.
    #[inline(always)]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits, PhantomData)
    }

    /// The positions at which `flags` is true.
    #[inline]
    pub fn from_flags(flags: impl IntoIterator<Item = bool>) -> Self {
        Self::from_bits(flags.into_iter().enumerate().map(|(at, flag)| u64::from(flag) << at).sum())
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    #[inline(always)]
    pub fn contains(self, member: usize) -> bool {
        self.0 >> member & 1 != 0
    }

    #[inline(always)]
    pub fn insert(&mut self, member: usize) {
        self.0 |= 1 << member;
    }

    #[inline(always)]
    pub fn remove(&mut self, member: usize) {
        self.0 &= !(1 << member);
    }

    /// Without a branch.
    #[inline(always)]
    pub(crate) fn insert_if(&mut self, member: usize, condition: bool) {
        self.0 |= u64::from(condition) << member;
    }

    /// Without a branch.
    #[inline(always)]
    pub(crate) fn remove_if(&mut self, member: usize, condition: bool) {
        self.0 &= !(u64::from(condition) << member);
    }

    /// Inserts or removes.
    #[inline(always)]
    pub(crate) fn set(&mut self, member: usize, is_member: bool) {
        self.remove(member);
        self.insert_if(member, is_member);
    }

    /// The lowest member.
    #[inline(always)]
    pub fn first(self) -> Option<usize> {
        (self.0 != 0).then(|| self.0.trailing_zeros() as usize)
    }

    /// The members, lowest first.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = usize> + use<Tag> {
        std::iter::successors(Some(self.0), |bits| Some(bits & bits.wrapping_sub(1)))
            .take_while(|&bits| bits != 0)
            .map(|bits| bits.trailing_zeros() as usize)
    }
}

impl PrioritySet {
    #[inline(always)]
    pub(crate) fn only_most_urgent(self) -> Self {
        Self::from_bits(self.0 & self.0.wrapping_neg())
    }

    #[inline(always)]
    pub(crate) fn without_most_urgent(self) -> Self {
        Self::from_bits(self.0 & self.0.wrapping_sub(1))
    }

    /// Every priority, member or not, that is less urgent than some member.
    #[inline(always)]
    pub(crate) fn outranked(self) -> Self {
        Self::from_bits(self.0 ^ self.0.wrapping_neg())
    }
}

impl<Tag> Default for BitSet<Tag> {
    #[inline]
    fn default() -> Self {
        Self::EMPTY
    }
}

impl<Tag> fmt::Debug for BitSet<Tag> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_set().entries(Self::from_bits(self.0).iter()).finish()
    }
}

impl<Tag> FromIterator<usize> for BitSet<Tag> {
    #[inline]
    fn from_iter<I: IntoIterator<Item = usize>>(members: I) -> Self {
        Self::from_bits(members.into_iter().fold(0, |bits, member| bits | 1 << member))
    }
}

impl<Tag> BitOr for BitSet<Tag> {
    type Output = Self;

    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self::from_bits(self.0 | other.0)
    }
}

impl<Tag> BitAnd for BitSet<Tag> {
    type Output = Self;

    #[inline(always)]
    fn bitand(self, other: Self) -> Self {
        Self::from_bits(self.0 & other.0)
    }
}

impl<Tag> Sub for BitSet<Tag> {
    type Output = Self;

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self::from_bits(self.0 & !other.0)
    }
}

impl<Tag> Not for BitSet<Tag> {
    type Output = Self;

    #[inline(always)]
    fn not(self) -> Self {
        Self::from_bits(!self.0)
    }
}

impl<Tag> BitOrAssign for BitSet<Tag> {
    #[inline(always)]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl<Tag> BitAndAssign for BitSet<Tag> {
    #[inline(always)]
    fn bitand_assign(&mut self, other: Self) {
        self.0 &= other.0;
    }
}

impl<Tag> SubAssign for BitSet<Tag> {
    #[inline(always)]
    fn sub_assign(&mut self, other: Self) {
        self.0 &= !other.0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urgency_is_judged_from_the_first_member() {
        let set = PrioritySet::from_iter([2, 5, 63]);
        assert!(set.only_most_urgent().iter().eq([2]));
        assert!(set.without_most_urgent().iter().eq([5, 63]));
        assert!(set.outranked().iter().eq(3..64));

        let none = PrioritySet::EMPTY;
        assert_eq!([none.only_most_urgent(), none.without_most_urgent(), none.outranked()], [none; 3]);
    }
}
