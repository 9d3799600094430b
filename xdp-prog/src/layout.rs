//! The keys and values of the XDP program's maps. `build.rs` generates their C definitions from this file.

use floodway_engine::{MAX_BACKENDS, MAX_PRIORITIES, MAX_WORKERS, PassReason};
use ipnet::IpNet;
use std::mem::offset_of;
use std::sync::atomic::{AtomicI32, AtomicU8, AtomicU16, AtomicU32, AtomicU64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The devices that the program can steer on: the terminals' interface and the backends', or their bonds' members.
pub const MAX_PORTS: usize = 40;
pub const UDP_PORTS: usize = 1 << 16;
pub const UDP_PORT_BYTES: usize = UDP_PORTS / 8;

/// The most MAC addresses in the `stations` map.
pub const MAX_STATIONS: usize = 65_536;
/// A value in the `stations` map is one of these two flags or, in the bits below them, the set of backends whose
/// bridge port has the address. Zero is any other bridge port.
pub const STATION_TERMINALS: u32 = 1 << MAX_BACKENDS;
pub const STATION_HOST: u32 = 2 << MAX_BACKENDS;

/// The size of the `fragments` map, and of each of its buckets.
pub const FRAGMENT_BUCKETS: usize = 8192;
pub const FRAGMENT_WAYS: usize = 4;
/// A datagram is remembered for about as long as Linux waits for its fragments. A second here is 2^30 nanoseconds.
pub const FRAGMENT_MEMORY_SECONDS: u16 = 30;
pub const FRAGMENT_CLOCK_SHIFT: u32 = 30;
/// A first fragment's fate is one of these, or the port that it passed on.
pub const FATE_DROPPED: u16 = 1000;
pub const FATE_STEERED: u16 = 1001;

/// [`Policer::nanos_per_unit`] has so many binary places.
pub const POLICER_FRACTION_BITS: u32 = 16;
/// A message takes one unit of a policer's window, and one more for each so many bytes.
pub const WINDOW_UNIT_BYTES: u32 = 1024;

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

/// The key of the `servers` map. Each address also has an entry with port 0, for fragments.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ServerKey {
    pub address: IpPrefix,
    pub udp_port: u32,
}

#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ServerEntry {
    /// The set of ports that its replies may come in by.
    pub ports: u64,
    /// Whether it replies to the gateway's address, not the terminal's.
    pub sees_gateway: u64,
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

/// A datagram whose first fragment has come, and some of whose later ones have not.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct FragmentSlot {
    /// A hash of its addresses, VLANs and id. Zero if the slot is empty.
    pub tag: AtomicU64,
    /// The sum of the balances of the fragments that have come.
    pub balance: AtomicI32,
    /// When the first came, by the monotonic clock.
    pub second: AtomicU16,
    pub fate: AtomicU16,
}

/// A value of the `fragments` map: one cache line.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct FragmentBucket {
    pub slots: [FragmentSlot; FRAGMENT_WAYS],
}

/// How much may go to one backend unranked. The engine's `UnrankedPace` explains the fields of the pace.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Policer {
    /// The token bucket of the backend's pace, and that of the guaranteed share, by the workers' clock.
    pub paid_until: AtomicU64,
    pub share_paid_until: AtomicU64,
    /// Zero if the backend has no rate.
    pub nanos_per_unit: AtomicU64,
    pub reserve: AtomicU64,
    pub burst: AtomicU64,
    pub counts_bytes: AtomicU32,
    pub has_backlog: AtomicU32,
    /// The units that have ever passed, and how far that count may go. A local service's socket sets the limit.
    pub window_used: AtomicU64,
    pub window_limit: AtomicU64,
    /// The messages that were dropped at that limit.
    pub window_refused: AtomicU64,
    padding: [AtomicU64; 7],
}

/// The one value of the `shared` map: all that does not belong to one queue.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct GlobalState {
    /// By backend. They are written often, so they come first and fill their cache lines.
    pub policers: [Policer; MAX_BACKENDS],
    /// What to add to `CLOCK_MONOTONIC` for the workers' clock.
    pub clock_offset: AtomicU64,
    /// Keys the hash of the `fragments` map.
    pub fragment_seed: AtomicU64,
    /// By backend.
    pub priority_counts: [AtomicU32; MAX_BACKENDS],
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
    /// The set of backends that take only this host's own addresses.
    pub host_only: AtomicU32,
    pub has_udp_servers: AtomicU32,
    pub ports: [PortConfig; MAX_PORTS],
    /// By direction, then backend: the MTU of the way out.
    pub mtu: [[AtomicU32; MAX_BACKENDS]; 2],
    /// When each worker last showed life, in nanoseconds of `CLOCK_MONOTONIC`.
    pub heartbeats: [AtomicU64; MAX_WORKERS],
    pub backends_by_udp_port: [AtomicU16; UDP_PORTS],
    /// A bit for each port that a server has ever had. It spares most requests a look-up.
    pub server_ports: [AtomicU8; UDP_PORT_BYTES],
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
    /// Whether its socket takes a frame in several buffers.
    pub takes_jumbo: AtomicU8,
    padding: [AtomicU8; 38],
    pub steered: AtomicU32,
    pub passed: PassedCounters,
    /// What would have passed, but was beyond its backend's pace.
    pub policed: PassedCounters,
    /// Frames that could not be ranked, and were dropped as the ring was full or nearly so.
    pub no_room: AtomicU64,
    /// By backend, the messages that a rule has dropped.
    pub blocked: [AtomicU64; MAX_BACKENDS],
    /// By backend, then priority.
    pub shed: [[AtomicU64; MAX_PRIORITIES]; MAX_BACKENDS],
}

// Userspace writes the fields before `steered` and XDP the rest, so the two must not share a cache line.
const CACHE_LINE: usize = 64;
const _: () = assert!(offset_of!(QueueState, steered).is_multiple_of(CACHE_LINE));
const _: () = assert!(size_of::<Policer>().is_multiple_of(CACHE_LINE));
const _: () = assert!(size_of::<QueueState>().is_multiple_of(CACHE_LINE));

/// Messages for a backend that were not steered, by reason.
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
