//! The real worker loop without the kernel, for `replay`, the engine benchmark and tests. Applications do not need it.
//!
//! The caller plays the NICs, and gives [`Worker::poll`] the time. Nothing here starts a thread or needs privileges.

pub use crate::drivers::Driver;
pub use crate::transport::{
    BackendStatus, Carrier, Egress, ReceiveCounters, Transport, Wakeup, XskSockets, driver_frames,
};
pub use crate::worker::{PollProgress, Worker};
pub use af_xdp::{SimulatedNic, SystemCalls};

use crate::memory::{self, Pipeline};
use crate::plan::MAX_QUEUES;
use crate::transport::{IN_FLIGHT, XskConfig, XskTransport};
use crate::worker::WorkerParts;
use crate::{Config, Error, Result};
use af_xdp::{RingSizes, Socket};
use floodway_engine::settings::EngineFeatures;
use floodway_engine::{BATCH, Direction, Layout, PerDirection};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

/// A worker with an AF_XDP socket on each of two NICs in memory. All backends are behind the second.
pub struct OfflineGateway {
    pub worker: Worker,
    pub terminals: SimulatedNic,
    pub backends: SimulatedNic,
    /// By the direction of what arrives there.
    pub ports: PerDirection<OfflinePort>,
}

/// What a worker shares with the XDP program and the thread that checks links, which the caller may play too.
pub struct OfflinePort {
    pub carrier: Arc<Carrier>,
    /// How many messages XDP has been allowed to steer here so far. It wraps.
    pub granted: Arc<AtomicU32>,
}

/// How a socket is bound to a NIC in memory.
#[derive(Clone, Copy, Debug)]
pub struct NicOptions {
    /// The most messages that XDP may steer before the worker takes any.
    pub ring: u32,
    /// Frames that are lent on top of `ring`. See [`driver_frames`].
    pub driver_frames: u32,
    pub zero_copy: bool,
    pub may_busy_poll: bool,
    /// The driver needs a `poll` before a busy-polling `sendto`.
    pub polls_to_send: bool,
}

impl NicOptions {
    pub fn copy_mode(ring: u32) -> Self {
        Self { ring, driver_frames: 0, zero_copy: false, may_busy_poll: false, polls_to_send: false }
    }

    fn frames(self) -> u32 {
        self.ring + self.driver_frames
    }
}

impl OfflineGateway {
    /// `rings` has the size of the RX ring for each direction's messages. Both NICs are in copy mode.
    ///
    /// # Safety
    /// As for [`memory::pipelines`].
    #[allow(unsafe_code)]
    pub unsafe fn new(config: &Config, rings: PerDirection<u32>) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        unsafe { Self::with_nics(config, in_copy_mode(rings)) }
    }

    /// `nics` has the options of the NIC that each direction's messages come in by.
    ///
    /// # Safety
    /// As for [`memory::pipelines`].
    #[allow(unsafe_code)]
    pub unsafe fn with_nics(config: &Config, nics: PerDirection<NicOptions>) -> Result<Self> {
        let mut settings = config.settings.clone();
        // Every backend is served like a bridged one, whatever its kind.
        settings.backends.iter_mut().for_each(|backend| backend.features = EngineFeatures::default());
        let layout = Layout::single(&settings, nics.receive.frames() + nics.transmit.frames());
        // SAFETY: the caller vouches for it.
        let (_, mut pipelines) = unsafe { memory::pipelines(&settings, &layout, &Arc::new(config.rules.compile())) }?;
        Self::assemble(pipelines.remove(0), settings.backends.len(), nics)
    }

    /// For a pipeline that owns an engine for each of so many `backends`, and has the rings' frames in its reserve.
    pub fn around(pipeline: Pipeline, backends: usize, rings: PerDirection<u32>) -> Result<Self> {
        Self::assemble(pipeline, backends, in_copy_mode(rings))
    }

    fn assemble(pipeline: Pipeline, backends: usize, nics: PerDirection<NicOptions>) -> Result<Self> {
        let egresses = (0..backends).map(|_| None).collect();
        let mut worker = Worker::new(pipeline, WorkerParts { egresses, ..WorkerParts::default() });
        let (terminals, receive) = add_nic(&mut worker, backends, Direction::Receive, nics.receive)?;
        let (backends, transmit) = add_nic(&mut worker, backends, Direction::Transmit, nics.transmit)?;
        Ok(Self { worker, terminals, backends, ports: PerDirection { receive, transmit } })
    }

    /// The NIC that messages of this direction come in by. They leave by the other.
    pub fn nic(&mut self, arriving: Direction) -> &mut SimulatedNic {
        match arriving {
            Direction::Receive => &mut self.terminals,
            Direction::Transmit => &mut self.backends,
        }
    }
}

fn in_copy_mode(rings: PerDirection<u32>) -> PerDirection<NicOptions> {
    PerDirection { receive: NicOptions::copy_mode(rings.receive), transmit: NicOptions::copy_mode(rings.transmit) }
}

fn add_nic(
    worker: &mut Worker,
    backends: usize,
    arriving: Direction,
    options: NicOptions,
) -> Result<(SimulatedNic, OfflinePort)> {
    let NicOptions { ring, driver_frames, zero_copy, may_busy_poll, polls_to_send } = options;
    let umem = worker.pipeline.frames.memory.umem().clone();
    let sizes = RingSizes { receive: options.frames().next_power_of_two(), transmit: IN_FLIGHT };
    let (mut socket, device) =
        Socket::in_memory(&umem, sizes, zero_copy).map_err(Error::cannot("get memory for rings"))?;
    if may_busy_poll {
        socket.busy_poll(BATCH as u32).expect("a socket in memory refuses nothing");
    }
    let id = arriving as usize * MAX_QUEUES as usize;
    let carrier = Arc::new(Carrier { up: true.into(), ..Carrier::default() });
    let config = XskConfig {
        id,
        interface: arriving as usize,
        ring,
        driver_frames,
        takes_jumbo: !zero_copy,
        may_busy_poll,
        polls_to_send,
        arriving,
        backends: (0..backends).collect(),
        carrier: carrier.clone(),
        xdp_queue: None,
        mac_samples: None,
    };
    let mut transport = XskTransport::new(socket, config, umem.frames());
    let granted = transport.count_grants();
    worker.replace_sockets(id..id + 1, vec![transport]);
    Ok((device, OfflinePort { carrier, granted }))
}

/// A worker for one backend, with no sockets: the transport of `egress` brings the messages, and takes them.
pub fn worker_with_egress(pipeline: Pipeline, egress: impl Egress) -> Worker {
    Worker::new(pipeline, WorkerParts { egresses: vec![Some(Box::new(egress))], ..WorkerParts::default() })
}
