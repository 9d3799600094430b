//! How one interface is served: by how many sockets and workers, in which mode, and with how many frames.

use super::{PlanRequest, TERMINALS_PORT};
use crate::drivers::Driver;
use crate::host::{self, Interfaces, Link, NicSettings, QueueCounts};
use crate::transport::driver_frames;
use crate::{Error, Result};
use af_xdp::ChunkSize;
use floodway_engine::{BackendSet, MAX_MESSAGE};
use serde::{Deserialize, Serialize};

/// RX ring entries for all of the terminals' queues together, and the most and least for one queue. The deepest rides
/// out 20 ms at 600,000 messages a second before anything is shed.
const RINGS: u32 = 32_768;
const DEEPEST: u32 = 16_384;
const SHALLOWEST: u32 = 1024;
/// The longest MTU whose frames fit, with Ethernet's header and checksum and two tags.
const MAX_MTU: u32 = MAX_MESSAGE as u32 - 26;
/// With fewer queues, narrowing RSS saves too little memory to be worth a change to the NIC.
const LEAST_QUEUES_TO_NARROW: u32 = 4;

pub(crate) fn fits_a_frame(mtu: u32) -> bool {
    mtu <= MAX_MTU
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum XdpMode {
    #[default]
    Auto,
    Native,
    Generic,
}

/// What the config says of XDP.
#[derive(Clone, Copy)]
pub(crate) struct XdpOptions {
    pub mode: XdpMode,
    pub zero_copy: Option<bool>,
    pub busy_poll: bool,
    /// The backends that the kernel cannot reach, so that passing their messages to it is no fallback.
    pub fail_closed: BackendSet,
}

impl XdpOptions {
    /// The least chunks with which zero-copy is tried on a device, or why it is not.
    pub(crate) fn zero_copy_chunks(self, link: &Link, nic: &NicSettings) -> Result<ChunkSize, String> {
        if self.mode == XdpMode::Generic {
            Err("zero-copy needs native XDP".into())
        } else if !fits_a_frame(link.mtu) {
            Err(format!("zero-copy needs an MTU of {MAX_MTU} at most"))
        } else if host::xdp_features(link.index).is_ok_and(|features| !features.zero_copy) {
            Err("the driver has no zero-copy".into())
        } else {
            Driver::named(&nic.driver).zero_copy_chunks(self.zero_copy)
        }
    }
}

/// An interface of the config, or one toward servers. The counts are for each of its devices.
#[derive(Clone, Debug)]
pub(crate) struct PortPlan {
    pub name: String,
    /// The backends whose traffic passes it.
    pub backends: BackendSet,
    /// How many devices it can have at once: one, or a bond's members.
    pub devices: usize,
    /// Those that it has at the start.
    pub device_names: Vec<String>,
    pub is_bond: bool,
    pub sockets: u32,
    /// The first this many workers serve the sockets in turn.
    pub workers: usize,
    /// How many of those also have a queue to send on.
    pub(super) senders: usize,
    /// It is a bridge's port, so RSS may be narrowed without slowing the host's own traffic.
    pub is_bridged: bool,
    /// The frames that each of those workers has for its RX rings, and for the driver to keep.
    pub(super) ring_frames: u32,
    driver_frames: u32,
    deepest_ring: u32,
}

impl PortPlan {
    /// How many of a device's first queues need a socket. RSS must then be narrowed to those.
    pub(crate) fn queues_to_serve(&self, queues: u32, nic: &NicSettings) -> u32 {
        let workers = self.workers as u32;
        let is_worth_it = queues >= LEAST_QUEUES_TO_NARROW.max(2 * workers);
        let is_possible = self.is_bridged && nic.rss_queues.is_some_and(|spread| spread >= workers);
        if is_worth_it && is_possible { workers } else { queues }
    }

    /// The size of each RX ring, with this many sockets, each of which also lends `driver_frames`.
    pub(crate) fn ring(&self, sockets: u32, driver_frames: u32) -> u32 {
        let each = sockets.div_ceil(self.workers as u32);
        let left = (self.ring_frames + self.driver_frames).saturating_sub(each * driver_frames).min(self.ring_frames);
        (1 << (left / each).max(1).ilog2()).min(self.deepest_ring)
    }

    pub(super) fn has_zero_copy(&self) -> bool {
        self.driver_frames > 0
    }

    /// The frames that each of its workers keeps for it.
    pub(super) fn reserve(&self) -> u32 {
        self.devices as u32 * (self.ring_frames + self.driver_frames)
    }
}

struct SurveyedDevice {
    name: String,
    queues: QueueCounts,
    nic: NicSettings,
    /// If zero-copy will be tried.
    chunk_size: Option<ChunkSize>,
}

/// An interface as it is at the start.
pub(super) struct SurveyedInterface {
    name: String,
    is_bond: bool,
    devices: Vec<SurveyedDevice>,
}

impl SurveyedInterface {
    pub(super) fn new(link: &Link, interfaces: &Interfaces, options: XdpOptions) -> Result<Self> {
        let survey = |link: Link| {
            let name = &link.name;
            let queues = interfaces.queues(name).map_err(Error::cannot(format!("count the queues of {name:?}")))?;
            let nic = link.nic_settings().map_err(Error::cannot(format!("read the settings of {name:?}")))?;
            let chunk_size = options.zero_copy_chunks(&link, &nic).ok();
            Ok(SurveyedDevice { name: link.name, queues, nic, chunk_size })
        };
        let devices = interfaces.devices_of(link).map_err(Error::cannot("list the interfaces"))?;
        Ok(Self {
            name: link.name.clone(),
            is_bond: link.bond.is_some(),
            devices: devices.into_iter().map(survey).collect::<Result<_>>()?,
        })
    }

    /// Every worker needs a queue on every device, whichever is active.
    pub(super) fn fewest_queues(&self) -> u32 {
        self.devices.iter().map(|device| device.queues.receive).min().unwrap_or(1)
    }

    pub(super) fn chunk_size(&self) -> Option<ChunkSize> {
        self.devices.iter().filter_map(|device| device.chunk_size).max()
    }

    pub(super) fn plan(&self, request: &PlanRequest<'_>, port: usize, cpus: usize) -> PortPlan {
        // Only replies come in by an interface that is served for its servers.
        let backends = request.ports.get(port).map_or(BackendSet::EMPTY, |&(_, backends)| backends);
        let workers = cpus.min(self.fewest_queues() as usize);
        let transmit_queues = self.devices.iter().map(|device| device.queues.transmit).min().unwrap_or(1);
        let mut plan = PortPlan {
            name: self.name.clone(),
            backends,
            // A bond may have lost a member that will be back.
            devices: if self.is_bond { self.devices.len().max(2) } else { 1 },
            device_names: self.devices.iter().map(|device| device.name.clone()).collect(),
            is_bond: self.is_bond,
            sockets: 0,
            workers,
            senders: workers.min(transmit_queues as usize),
            is_bridged: request.ports.len() > 1 && port < request.ports.len(),
            ring_frames: 0,
            driver_frames: 0,
            deepest_ring: request.ring.unwrap_or(DEEPEST),
        };
        let sockets = |device: &SurveyedDevice| plan.queues_to_serve(device.queues.receive, &device.nic);
        plan.sockets = self.devices.iter().map(sockets).max().unwrap_or(1);

        let depth = (1 << (RINGS / plan.sockets).max(1).ilog2()).min(DEEPEST);
        // Replies come at the backends' pace, not in floods.
        let depth = if port == TERMINALS_PORT { depth } else { depth / 4 };
        let each = plan.sockets.div_ceil(workers as u32);
        plan.ring_frames = each * request.ring.unwrap_or(depth.max(SHALLOWEST));
        let zero_copy = self.devices.iter().filter(|device| device.chunk_size.is_some());
        plan.driver_frames = each * zero_copy.map(|device| driver_frames(device.nic.hardware_ring)).max().unwrap_or(0);
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Config;

    /// A NIC on a bridge, with RSS over all its queues.
    fn plan(driver: &str, queues: u32, hardware_ring: u32, cpus: usize) -> PortPlan {
        let config = Config::builder().listen("127.0.0.1:7".parse().unwrap()).handler("h").priority("p");
        let config = config.build().unwrap();
        let ports = vec![("in", BackendSet::EMPTY), ("out", BackendSet::EMPTY)];
        let xdp = config.xdp_options();
        let terminated = BackendSet::EMPTY;
        let request = PlanRequest {
            settings: &config.settings,
            ports,
            servers: Vec::new(),
            terminated,
            xdp,
            ring: None,
            cpus: None,
        };
        let device = SurveyedDevice {
            name: "in".into(),
            queues: QueueCounts { receive: queues, transmit: queues },
            nic: NicSettings { driver: driver.into(), hardware_ring, rss_queues: Some(queues) },
            chunk_size: Driver::named(driver).zero_copy_chunks(None).ok(),
        };
        SurveyedInterface { name: "in".into(), is_bond: false, devices: vec![device] }.plan(
            &request,
            TERMINALS_PORT,
            cpus,
        )
    }

    #[test]
    fn sockets_never_lend_more_than_their_worker_has_however_the_nic_changes() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..2000 {
            let plan = plan("ice", random.u32(1..=64), 256 << random.u32(..6), random.usize(1..=16));
            let sockets = random.u32(plan.workers as u32..=64);
            let kept = driver_frames(256 << random.u32(..6));
            let ring = plan.ring(sockets, kept);
            // A ring of one is what says that zero-copy does not fit.
            assert!(ring == 1 || sockets.div_ceil(plan.workers as u32) * (ring + kept) <= plan.reserve(), "{plan:?}");
        }
    }

    #[test]
    fn a_driver_s_own_ring_costs_the_rx_ring_nothing() {
        for hardware_ring in [512, 2048, 8192] {
            let plan = plan("mlx5_core", 64, hardware_ring, 2);
            assert_eq!((plan.sockets, plan.ring(2, driver_frames(hardware_ring))), (2, DEEPEST));
        }
        assert_eq!(plan("igb", 2, 4096, 2).reserve(), DEEPEST, "in copy mode the driver keeps none");
    }
}
