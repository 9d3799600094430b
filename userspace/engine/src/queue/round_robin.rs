//! Round-robin rings in which sources take turns. Joining, leaving and choosing cost the same however many there are.

use foldhash::fast::FixedState;
use std::collections::HashMap;

/// A value with the links that let it be in one [`RoundRobin`] at a time.
#[derive(Default)]
pub(crate) struct RingNode<T> {
    previous: u32,
    next: u32,
    /// Its position in the [`RandomPicker`], when ties are random.
    position: u32,
    pub(crate) value: T,
}

/// A circular list of some of the nodes in a slice, which it knows by index.
#[derive(Clone, Copy, Default)]
pub(crate) struct RoundRobin {
    current: u32,
    len: u32,
    /// Messages left in the current turn. It outlasts a batch, so that weights hold at any pace.
    left: u32,
    /// Tells this ring from the others in the [`RandomPicker`].
    id: u32,
}

/// The node that sends now, and how many more messages it may.
pub(super) struct Turn {
    pub(super) node: u32,
    pub(super) left: u32,
}

/// Numbers the nodes of every ring densely, so that one can be picked at random without walking to it.
pub(crate) struct RandomPicker {
    /// By ring id and position.
    nodes: HashMap<(u32, u32), u32, FixedState>,
    random: fastrand::Rng,
}

impl RandomPicker {
    pub(super) fn new(nodes: usize, seed: u64) -> Self {
        // At no more than half full, the map cleans up in place and never allocates.
        let nodes = HashMap::with_capacity_and_hasher(2 * nodes, FixedState::with_seed(seed));
        Self { nodes, random: fastrand::Rng::with_seed(seed) }
    }

    #[cold]
    #[inline(never)]
    fn add<T>(&mut self, ring: RoundRobin, nodes: &mut [RingNode<T>], node: u32) {
        nodes[node as usize].position = ring.len;
        self.nodes.insert((ring.id, ring.len), node);
    }

    #[cold]
    #[inline(never)]
    fn remove<T>(&mut self, ring: RoundRobin, nodes: &mut [RingNode<T>], node: u32) {
        let position = nodes[node as usize].position;
        if let Some(last) = self.nodes.remove(&(ring.id, ring.len - 1)).filter(|&last| last != node) {
            nodes[last as usize].position = position;
            self.nodes.insert((ring.id, position), last);
        }
    }

    #[cold]
    #[inline(never)]
    fn pick(&mut self, ring: RoundRobin) -> u32 {
        self.nodes[&(ring.id, self.random.u32(..ring.len))]
    }
}

impl RoundRobin {
    pub(super) fn new(id: usize) -> Self {
        Self { id: id as u32, ..Self::default() }
    }

    #[inline]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn first(&self) -> Option<u32> {
        (self.len > 0).then_some(self.current)
    }

    pub(super) fn is_between_turns(&self) -> bool {
        self.left == 0
    }

    pub(super) fn after<T>(nodes: &[RingNode<T>], node: u32) -> u32 {
        nodes[node as usize].next
    }

    pub(super) fn iter<'a, T>(&self, nodes: &'a [RingNode<T>]) -> impl Iterator<Item = &'a T> + use<'a, T> {
        let ring = std::iter::successors(self.first(), |&node| Some(Self::after(nodes, node)));
        ring.take(self.len as usize).map(|node| &nodes[node as usize].value)
    }

    /// Adds a node as the last in turn.
    #[inline(always)]
    pub(crate) fn join<T>(&mut self, nodes: &mut [RingNode<T>], node: u32, picker: &mut Option<RandomPicker>) {
        if let Some(picker) = picker {
            picker.add(*self, nodes, node);
        }
        // Linking a node to itself first lets an empty ring take the same steps, without a branch to mispredict.
        nodes[node as usize].previous = node;
        let first = std::hint::select_unpredictable(self.len == 0, node, self.current);
        let last = std::mem::replace(&mut nodes[first as usize].previous, node);
        nodes[last as usize].next = node;
        nodes[node as usize].previous = last;
        nodes[node as usize].next = first;
        self.current = first;
        self.len += 1;
    }

    #[inline(always)]
    pub(crate) fn leave<T>(&mut self, nodes: &mut [RingNode<T>], node: u32, picker: &mut Option<RandomPicker>) {
        if let Some(picker) = picker {
            picker.remove(*self, nodes, node);
        }
        let RingNode { previous, next, .. } = nodes[node as usize];
        nodes[previous as usize].next = next;
        nodes[next as usize].previous = previous;
        self.len -= 1;
        if self.current == node {
            self.current = next;
            self.left = 0;
        }
    }

    /// The current turn of a ring that is not empty. `quantum` gives the length of a new one.
    #[inline(always)]
    pub(super) fn turn(&mut self, picker: &mut Option<RandomPicker>, quantum: impl FnOnce(u32) -> u32) -> Turn {
        if self.left == 0 {
            if let Some(picker) = picker {
                self.current = picker.pick(*self);
            }
            self.left = quantum(self.current);
        }
        Turn { node: self.current, left: self.left }
    }

    /// Ends the current turn early.
    pub(super) fn end_turn<T>(&mut self, nodes: &[RingNode<T>]) {
        self.charge(nodes, self.left);
    }

    /// Counts messages against the current turn, and passes it on when it is used up.
    #[inline(always)]
    pub(super) fn charge<T>(&mut self, nodes: &[RingNode<T>], messages: u32) {
        self.left -= messages;
        if self.left == 0 {
            self.current = Self::after(nodes, self.current);
        }
    }
}
