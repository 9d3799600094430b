//! Which backend a message is for, and which source it counts toward.

mod prefix;

use crate::class::{Class, UNNAMED};
use crate::direction::Direction;
use crate::limits::{BUCKETS, MAX_JUMBO, MAX_MESSAGE};
use crate::packet::{Fragment, Packet};
use crate::set::BackendSet;
use crate::settings::Settings;
use ipnet::IpNet;
use prefix::PrefixMap;
use std::collections::HashMap;
use std::net::IpAddr;

/// Why traffic for a backend went to the kernel unranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PassReason {
    /// A later fragment that no socket can take, and whose datagram's first has not come.
    Fragment,
    Oversize,
    /// The terminal is outside `terminals.from`.
    Stranger,
    /// Broadcast too.
    Multicast,
    /// For the bridge's own host.
    Host,
    /// A worker has hung, or the queue has none.
    NoWorker,
    /// The bridge would send it out of another port than floodway would.
    OtherPort,
}

impl PassReason {
    pub const ALL: [Self; 7] =
        [Self::Fragment, Self::Oversize, Self::Stranger, Self::Multicast, Self::Host, Self::NoWorker, Self::OtherPort];

    /// Whether such traffic goes to the backend, and so must keep to its pace.
    pub fn is_policed(self) -> bool {
        matches!(self, Self::Oversize | Self::Stranger | Self::Multicast)
    }

    pub fn name(self) -> &'static str {
        ["fragment", "oversize", "outside_from", "multicast", "host", "no_worker", "other_port"][self as usize]
    }
}

/// What becomes of a frame that reaches the gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SteerDecision {
    Take {
        backend: usize,
    },
    Pass {
        backend: usize,
        reason: PassReason,
    },
    /// A later fragment for a backend's address. It has no port, so it shares the fate of its first, if that comes.
    FollowFirstFragment,
    /// It has nothing to do with any backend.
    Ignore,
}

pub struct Router {
    /// For each UDP port, the set of backends that have it. The XDP program shares this 16-bit form.
    ports: Box<[u16; 1 << 16]>,
    /// For each address, the set of backends whose `to` covers it.
    to: PrefixMap<u16>,
    to_prefixes: Vec<(IpNet, u16)>,
    from: PrefixMap<bool>,
    groups: PrefixMap<u16>,
    /// Backends that are behind a bridge, which floods multicast by itself.
    bridged: BackendSet,
    has_one_backend: bool,
    has_one_group: bool,
    /// Odd multipliers, drawn from the hash key.
    keys: [u64; 3],
}

impl Router {
    pub fn new(settings: &Settings) -> Self {
        let mut ports: Box<[u16; 1 << 16]> = vec![0; 1 << 16].try_into().expect("one for each port");
        let mut exact = HashMap::<IpNet, u16>::new();
        for (index, backend) in settings.backends.iter().enumerate() {
            for &port in &backend.ports {
                ports[usize::from(port)] |= 1 << index;
            }
            for net in &backend.to {
                *exact.entry(net.trunc()).or_default() |= 1 << index;
            }
        }
        // A prefix also belongs to the backends of every prefix that covers it.
        let backends_of = |net: IpNet| {
            let covering = std::iter::successors(Some(net), IpNet::supernet);
            covering.filter_map(|net| exact.get(&net)).fold(0, |all, backends| all | backends)
        };
        let to_prefixes: Vec<_> = exact.keys().map(|&net| (net, backends_of(net))).collect();
        let named = settings.sources.iter().zip(UNNAMED as u16 + 1..);
        let groups = named.flat_map(|(source, group)| source.from.iter().map(move |&net| (net, group)));
        let mut random = fastrand::Rng::with_seed(settings.hash_key);
        Self {
            ports,
            to: PrefixMap::new(to_prefixes.iter().copied(), 0),
            to_prefixes,
            from: PrefixMap::new(settings.from.iter().map(|&net| (net, true)), false),
            groups: PrefixMap::new(groups, UNNAMED as u16),
            bridged: BackendSet::from_flags(settings.backends.iter().map(|backend| backend.bridged)),
            has_one_backend: settings.backends.len() == 1,
            has_one_group: settings.sources.is_empty(),
            keys: std::array::from_fn(|_| random.u64(..) | 1),
        }
    }

    /// For each UDP port, the set of backends that have it.
    pub fn ports(&self) -> &[u16; 1 << 16] {
        &self.ports
    }

    /// The longest of these that holds an address gives the set of backends that have it.
    pub fn to_prefixes(&self) -> &[(IpNet, u16)] {
        &self.to_prefixes
    }

    /// What the XDP program decides, less what depends on the host and on earlier frames: for frames that do not come
    /// through it. A first fragment stands for its datagram.
    pub fn steer(&self, frame: &[u8], direction: Direction) -> SteerDecision {
        let packet = match Fragment::parse(frame) {
            None => Packet::parse(frame),
            Some(fragment) if fragment.frame_len() > frame.len() => return SteerDecision::Ignore,
            Some(fragment) if fragment.is_first() => Packet::parse_start(frame),
            Some(fragment) if frame.len() > MAX_JUMBO || fragment.data_start() > MAX_MESSAGE => {
                return SteerDecision::Ignore;
            }
            Some(fragment) if self.first_backend_at(fragment.key().backend(direction)).is_some() => {
                return SteerDecision::FollowFirstFragment;
            }
            Some(_) => return SteerDecision::Ignore,
        };
        let Ok(packet) = packet else { return SteerDecision::Ignore };
        let Some(backend) = self.lookup(&packet, direction) else { return SteerDecision::Ignore };
        let pass = |reason| SteerDecision::Pass { backend, reason };
        if !self.from.get(packet.terminal(direction)) {
            pass(PassReason::Stranger)
        } else if frame[0] & 1 != 0 && self.bridged.contains(backend) {
            pass(PassReason::Multicast)
        } else if frame.len() > MAX_JUMBO || packet.payload_start() > MAX_MESSAGE {
            pass(PassReason::Oversize)
        } else {
            SteerDecision::Take { backend }
        }
    }

    /// The first backend that has an address, on any port.
    pub(crate) fn first_backend_at(&self, address: IpAddr) -> Option<usize> {
        BackendSet::from_bits(self.to.get(address).into()).first()
    }

    #[inline]
    fn lookup(&self, packet: &Packet<'_>, direction: Direction) -> Option<usize> {
        self.backend_at(packet.backend(direction), packet.backend_port(direction))
    }

    /// Whether `terminals.from` has this terminal.
    pub fn serves(&self, terminal: IpAddr) -> bool {
        self.from.get(terminal)
    }

    #[inline]
    pub fn backend_at(&self, address: IpAddr, port: u16) -> Option<usize> {
        let backends = self.ports[usize::from(port)] & self.to.get(address);
        (backends != 0).then(|| backends.trailing_zeros() as usize)
    }

    /// The class of a message that was steered, with priority 0.
    #[inline(always)]
    pub(crate) fn class(&self, packet: &Packet<'_>, direction: Direction) -> Option<Class> {
        let terminal = packet.terminal(direction);
        let backend = if self.has_one_backend { 0 } else { self.lookup(packet, direction)? };
        Some(self.class_at(backend, direction, terminal))
    }

    #[inline(always)]
    pub(crate) fn class_at(&self, backend: usize, direction: Direction, terminal: IpAddr) -> Class {
        let group = if self.has_one_group { UNNAMED } else { self.groups.get(terminal).into() };
        Class::new(backend, direction, 0, group, self.bucket(terminal))
    }

    /// Terminals of one group that share a bucket share their turns.
    #[inline(always)]
    pub fn bucket(&self, terminal: IpAddr) -> usize {
        let mix = |word: u64, key: u64| {
            let product = word.wrapping_mul(key);
            product ^ product >> 32
        };
        let [high_key, low_key, last_key] = self.keys;
        let mixed = match terminal {
            IpAddr::V4(address) => mix(u32::from_le_bytes(address.octets()).into(), low_key),
            IpAddr::V6(address) => {
                mix(mix((address.to_bits() >> 64) as u64, high_key) ^ address.to_bits() as u64, low_key)
            }
        };
        (mixed.wrapping_mul(last_key) >> (64 - BUCKETS.ilog2())) as usize
    }
}
