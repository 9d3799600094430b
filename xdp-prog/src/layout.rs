//! The keys and values of the XDP program's maps. `build.rs` generates their C definitions from this file.

use floodway_engine::{MAX_BACKENDS, MAX_PRIORITIES, MAX_WORKERS, PassReason};
use ipnet::IpNet;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The devices that the program can steer on: the terminals' interface and the backends', or their bonds' members.
pub const MAX_PORTS: usize = 40;
pub const UDP_PORTS: usize = 1 << 16;

/// The most MAC addresses in the `stations` map.
pub const MAX_STATIONS: usize = 65_536;
/// A value in the `stations` map is one of these two flags or, in the bits below them, the set of backends whose
/// bridge port has the address. Zero is any other bridge port.
pub const STATION_TERMINALS: u32 = 1 << MAX_BACKENDS;
pub const STATION_HOST: u32 = 2 << MAX_BACKENDS;

/// The address family counts as the start of an [`IpPrefix`], so that one trie holds both.
pub const FAMILY_BITS: u32 = 32;

/// The key of the `from` and `to` maps. An address is a prefix of full length.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct IpPrefix {
    prefix_len: u32,
    is_v6: u32,
    /// In network order. IPv4 uses the first word.
    address: [u32; 4],
}

impl From<IpNet> for IpPrefix {
    fn from(net: IpNet) -> Self {
        let address = match net {
            IpNet::V4(net) => u128::from(net.network().to_bits()) << 96,
            IpNet::V6(net) => net.network().to_bits(),
        };
        Self {
            prefix_len: FAMILY_BITS + u32::from(net.prefix_len()),
            is_v6: net.addr().is_ipv6().into(),
            address: zerocopy::transmute!(address.to_be_bytes()),
        }
    }
}

/// One interface that the program is attached to.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct PortConfig {
    pub ifindex: AtomicU32,
    pub first_queue: AtomicU32,
    pub queue_count: AtomicU32,
    /// The set of backends whose traffic is steered here.
    pub backends: AtomicU32,
}

/// The one value of the `shared` map: all that does not belong to one queue.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct GlobalState {
    pub priority_count: AtomicU32,
    /// Whether every address counts as a terminal.
    pub any_from: AtomicU32,
    /// The set of backends that take any address.
    pub any_to: AtomicU32,
    /// The set of backends behind a bridge.
    pub bridged: AtomicU32,
    /// The set of backends that the kernel cannot reach.
    pub fail_closed: AtomicU32,
    /// Whether the bridge has ports that are not floodway's.
    pub has_other_ports: AtomicU32,
    /// So many of the first ports face the terminals.
    pub terminal_ports: AtomicU32,
    padding: AtomicU32,
    pub ports: [PortConfig; MAX_PORTS],
    /// By direction, then backend: the MTU of the way out.
    pub mtu: [[AtomicU32; MAX_BACKENDS]; 2],
    /// When each worker last showed life, in nanoseconds of `CLOCK_MONOTONIC`.
    pub heartbeats: [AtomicU64; MAX_WORKERS],
    pub backends_by_udp_port: [AtomicU16; UDP_PORTS],
}

/// A value of the `queues` map: one RX queue. Its room is `limit - steered`.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct QueueState {
    /// Frames ever lent for reception, plus packets that were steered but never took one.
    pub limit: AtomicU32,
    /// The room at which shedding starts.
    pub shed_below: AtomicU32,
    pub worker: AtomicU8,
    /// By backend, the worker that the messages end up with.
    pub owners: [AtomicU8; MAX_BACKENDS],
    padding: [AtomicU8; 39],
    pub steered: AtomicU32,
    pub passed: PassedCounters,
    /// By backend, then priority.
    pub shed: [[AtomicU64; MAX_PRIORITIES]; MAX_BACKENDS],
}

// Userspace writes the fields before `steered` and XDP the rest, so the two must not share a cache line.
const CACHE_LINE: usize = 64;
const _: () = assert!(offset_of!(QueueState, steered).is_multiple_of(CACHE_LINE));
const _: () = assert!(size_of::<QueueState>().is_multiple_of(CACHE_LINE));

/// Frames for a backend that went to the kernel instead, by reason.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct PassedCounters {
    fragment: AtomicU64,
    oversize: AtomicU64,
    stranger: AtomicU64,
    multicast: AtomicU64,
    host: AtomicU64,
    no_worker: AtomicU64,
    other_port: AtomicU64,
}

impl PassedCounters {
    pub(crate) fn counter(&self, reason: PassReason) -> &AtomicU64 {
        match reason {
            PassReason::Fragment => &self.fragment,
            PassReason::Oversize => &self.oversize,
            PassReason::Stranger => &self.stranger,
            PassReason::Multicast => &self.multicast,
            PassReason::Host => &self.host,
            PassReason::NoWorker => &self.no_worker,
            PassReason::OtherPort => &self.other_port,
        }
    }
}
