//! Rings in which sources take turns. Joining, leaving and choosing cost the same however many there are.

use foldhash::fast::FixedState;
use std::collections::HashMap;

/// Something that can be in one ring at a time.
#[derive(Default)]
pub(crate) struct Seat<T> {
    previous: u32,
    next: u32,
    /// Its place in the [`Draw`], when ties are random.
    ticket: u32,
    pub(crate) holder: T,
}

/// A ring of some of the seats in a slice.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turns {
    current: u32,
    len: u32,
    /// Messages left in the current turn. It outlasts a batch, so that weights hold at any pace.
    left: u32,
    /// Tells this ring from the others in the [`Draw`].
    name: u32,
}

/// Numbers the seats of every ring densely, so that one can be drawn at random without walking to it.
pub(crate) struct Draw {
    seats: HashMap<(u32, u32), u32, FixedState>,
    random: fastrand::Rng,
}

impl Draw {
    pub(crate) fn new(seats: usize, seed: u64) -> Self {
        // At no more than half full, the map cleans up in place and never allocates.
        let seats = HashMap::with_capacity_and_hasher(2 * seats, FixedState::with_seed(seed));
        Self { seats, random: fastrand::Rng::with_seed(seed) }
    }

    #[cold]
    #[inline(never)]
    fn enter<T>(&mut self, ring: Turns, seats: &mut [Seat<T>], seat: u32) {
        seats[seat as usize].ticket = ring.len;
        self.seats.insert((ring.name, ring.len), seat);
    }

    #[cold]
    #[inline(never)]
    fn withdraw<T>(&mut self, ring: Turns, seats: &mut [Seat<T>], seat: u32) {
        let ticket = seats[seat as usize].ticket;
        if let Some(last) = self.seats.remove(&(ring.name, ring.len - 1)).filter(|&last| last != seat) {
            seats[last as usize].ticket = ticket;
            self.seats.insert((ring.name, ticket), last);
        }
    }

    #[cold]
    #[inline(never)]
    fn pick(&mut self, ring: Turns) -> u32 {
        self.seats[&(ring.name, self.random.u32(..ring.len))]
    }
}

impl Turns {
    pub(crate) fn new(name: usize) -> Self {
        Self { name: name as u32, ..Self::default() }
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<u32> {
        (self.len > 0).then_some(self.current)
    }

    pub(crate) fn is_between_turns(&self) -> bool {
        self.left == 0
    }

    pub(crate) fn after<T>(seats: &[Seat<T>], seat: u32) -> u32 {
        seats[seat as usize].next
    }

    pub(crate) fn iter<'a, T>(&self, seats: &'a [Seat<T>]) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let ring = std::iter::successors(self.first(), |&seat| Some(Self::after(seats, seat)));
        ring.take(self.len as usize).map(|seat| &seats[seat as usize].holder)
    }

    /// Seats a newcomer last.
    #[inline(always)]
    pub(crate) fn join<T>(&mut self, seats: &mut [Seat<T>], seat: u32, draw: &mut Option<Draw>) {
        if let Some(draw) = draw {
            draw.enter(*self, seats, seat);
        }
        // Linking a seat to itself first lets an empty ring take the same steps, without a branch to mispredict.
        seats[seat as usize].previous = seat;
        let first = std::hint::select_unpredictable(self.len == 0, seat, self.current);
        let last = std::mem::replace(&mut seats[first as usize].previous, seat);
        seats[last as usize].next = seat;
        seats[seat as usize].previous = last;
        seats[seat as usize].next = first;
        self.current = first;
        self.len = self.len + 1;
    }

    #[inline(always)]
    pub(crate) fn leave<T>(&mut self, seats: &mut [Seat<T>], seat: u32, draw: &mut Option<Draw>) {
        if let Some(draw) = draw {
            draw.withdraw(*self, seats, seat);
        }
        let Seat { previous, next, .. } = seats[seat as usize];
        seats[previous as usize].next = next;
        seats[next as usize].previous = previous;
        self.len -= 1;
        if self.current == seat {
            self.current = next;
            self.left = 0;
        }
    }

    /// Whose turn it is in a ring that is not empty, and for how many more messages.
    #[inline(always)]
    pub(crate) fn turn(&mut self, draw: &mut Option<Draw>, quantum: impl FnOnce(u32) -> u32) -> (u32, u32) {
        if self.left == 0 {
            if let Some(draw) = draw {
                self.current = draw.pick(*self);
            }
            self.left = quantum(self.current);
        }
        (self.current, self.left)
    }

    /// Ends the current turn early.
    pub(crate) fn pass<T>(&mut self, seats: &[Seat<T>]) {
        self.used(seats, self.left);
    }

    /// Counts messages against the current turn, and passes it on when it is used up.
    #[inline(always)]
    pub(crate) fn used<T>(&mut self, seats: &[Seat<T>], messages: u32) {
        self.left -= messages;
        if self.left == 0 {
            self.current = Self::after(seats, self.current);
        }
    }
}
