//! How a backend says, message by message, what it can take now.
//!
//! One backend can have several destinations: addresses, ports, sockets. Messages for one that cannot take them are
//! diverted into a *lane*, a set of chains that takes turns by itself, so that they hold up no other destination.

use crate::set::LaneSet;

/// Lanes in an engine, the main one included.
pub const LANES: usize = 16;
/// Where every message starts.
pub const MAIN_LANE: usize = 0;

/// Where a message has been waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Lane(usize),
    /// The `moving` lanes' messages are going to the end of the spool. To keep their order, divert this one too if it
    /// is of such a lane.
    Spool {
        moving: LaneSet,
    },
}

/// The message whose turn it is.
pub struct GateCandidate<'a> {
    /// Its Ethernet frame, or its [fragments](crate::ethernet_frames). The gate may change the destination MAC
    /// address at the start, which then holds for them all.
    pub frame: &'a mut [u8],
    pub priority: usize,
    pub arrived: u64,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateVerdict {
    Send,
    /// It waits where it is, and so does the rest of its priority in its lane, until the next dequeue.
    Wait,
    /// The same, but the next source has the turn then.
    Skip,
    /// It waits in another lane. `whole_destination` says that every message to its address and port would.
    Divert {
        lane: usize,
        whole_destination: bool,
    },
    /// A copy of it has arrived already.
    Delivered,
}

pub trait Gate {
    fn check(&mut self, candidate: GateCandidate<'_>) -> GateVerdict;

    /// The lanes whose destinations have taken nothing for so long that others should not wait behind them on disk.
    fn stalled(&self) -> LaneSet;
}
