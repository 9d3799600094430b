//! What an AF_XDP transport is told of its socket and its port.

use super::samples::DestinationMacSamples;
use floodway_engine::{BackendSet, Direction};
use floodway_xdp::SharedState;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;

/// How many frames a zero-copy driver keeps for itself, if `ethtool -g` gives its RX ring this size.
pub fn driver_frames(hardware_ring: u32) -> u32 {
    // mlx5 refills 64 frames at a time, all or nothing, so it gets two such lots to spare.
    hardware_ring + 128
}

/// What the workers and the thread that checks links tell each other of a port.
#[derive(Debug, Default)]
pub struct Carrier {
    /// Whether the link is up. Workers clear it on suspicion, because the kernel tells of a lost carrier up to a
    /// second late and meanwhile drops whatever it is given.
    pub up: AtomicBool,
    /// The kernel has unbound a socket for good, as its device went away, if only for a moment.
    pub unbound: AtomicBool,
    /// The link's speed, or 0 if that is unknown.
    pub megabits: AtomicU32,
    /// The link's MTU, or 0 if it has none.
    pub mtu: AtomicU32,
    /// A socket has a NAPI id, which older kernels give it only with its first packet.
    pub has_napi: AtomicBool,
    /// The device's interrupts are deferred, so the workers are to run its driver.
    pub busy_polls: AtomicBool,
    /// The thread that checks links.
    pub monitor: OnceLock<Thread>,
}

impl Carrier {
    pub(super) fn wake_monitor(&self) {
        self.monitor.get().inspect(|monitor| monitor.unpark());
    }
}

/// What a socket is for.
pub(crate) struct XskConfig {
    /// Tells it from the worker's other sockets: its queue's number in the XDP program.
    pub id: usize,
    /// Its interface's place in the plan.
    pub interface: usize,
    /// The most frames that XDP may fill here before the worker takes any.
    pub ring: u32,
    /// Frames that the driver keeps for itself, 0 in copy mode. They are lent on top of `ring`.
    pub driver_frames: u32,
    /// A packet may have several frames.
    pub takes_jumbo: bool,
    /// Whether `Socket::busy_poll` was called, so that a NAPI id is worth asking for.
    pub may_busy_poll: bool,
    /// The driver needs a `poll` before a busy-polling `sendto`.
    pub polls_to_send: bool,
    /// The direction of what arrives. What leaves has the other.
    pub arriving: Direction,
    /// The backends whose messages leave by it.
    pub backends: BackendSet,
    pub carrier: Arc<Carrier>,
    /// None for rings in memory, which no XDP program steers to.
    pub xdp_queue: Option<XdpQueue>,
    /// Only on the terminals' port of a bridge.
    pub mac_samples: Option<DestinationMacSamples>,
}

/// The XDP program's count of the room in one RX ring.
pub(crate) struct XdpQueue {
    pub shared: SharedState,
    pub number: usize,
}
