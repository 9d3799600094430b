//! The two directions in which messages travel, and a value for each.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From a terminal to a backend.
    Receive,
    /// Toward a terminal.
    Transmit,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Receive, Self::Transmit];

    pub fn name(self) -> &'static str {
        match self {
            Self::Receive => "receive",
            Self::Transmit => "transmit",
        }
    }

    #[inline]
    pub fn opposite(self) -> Self {
        match self {
            Self::Receive => Self::Transmit,
            Self::Transmit => Self::Receive,
        }
    }
}

/// One value for each [`Direction`]. Its methods visit receive first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerDirection<T> {
    pub receive: T,
    pub transmit: T,
}

impl<T> PerDirection<T> {
    #[inline]
    pub fn from_fn(mut value: impl FnMut(Direction) -> T) -> Self {
        Self { receive: value(Direction::Receive), transmit: value(Direction::Transmit) }
    }

    #[inline]
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> PerDirection<U> {
        PerDirection { receive: convert(self.receive), transmit: convert(self.transmit) }
    }

    #[inline]
    pub fn iter(&self) -> std::array::IntoIter<&T, 2> {
        [&self.receive, &self.transmit].into_iter()
    }

    #[inline]
    pub fn iter_mut(&mut self) -> std::array::IntoIter<&mut T, 2> {
        [&mut self.receive, &mut self.transmit].into_iter()
    }
}

impl<T> Index<Direction> for PerDirection<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, direction: Direction) -> &T {
        match direction {
            Direction::Receive => &self.receive,
            Direction::Transmit => &self.transmit,
        }
    }
}

impl<T> IndexMut<Direction> for PerDirection<T> {
    #[inline(always)]
    fn index_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Receive => &mut self.receive,
            Direction::Transmit => &mut self.transmit,
        }
    }
}
