//! The real worker loop without the kernel, for `replay`, the engine benchmark and tests. Applications do not need it.
//!
//! The caller plays the NICs, and gives [`Worker::poll`] the time. Nothing here starts a thread or needs privileges.

pub use crate::transport::{BackendStatus, Carrier, Egress, ReceiveCounters, Transport, Wakeup, driver_frames};
pub use crate::worker::{PollProgress, Worker};
pub use af_xdp::SimulatedNic;

use crate::memory::{self, Pipeline};
use crate::plan::MAX_QUEUES;
use crate::transport::{IN_FLIGHT, XskConfig, XskTransport};
use crate::worker::WorkerParts;
use crate::{Config, Error, Result};
use af_xdp::{RingSizes, Socket};
use floodway_engine::settings::EngineFeatures;
use floodway_engine::{Direction, Layout, PerDirection};
use std::sync::Arc;

/// A worker with an AF_XDP socket on each of two NICs in memory. All backends are behind the second.
pub struct OfflineGateway {
    pub worker: Worker,
    pub terminals: SimulatedNic,
    pub backends: SimulatedNic,
}

impl OfflineGateway {
    /// `rings` has the size of the RX ring for each direction's messages, a power of two.
    ///
    /// # Safety
    /// As for [`memory::pipelines`].
    #[allow(unsafe_code)]
    pub unsafe fn new(config: &Config, rings: PerDirection<u32>) -> Result<Self> {
        let mut settings = config.settings.clone();
        // Every backend is served like a bridged one, whatever its kind.
        settings.backends.iter_mut().for_each(|backend| backend.features = EngineFeatures::default());
        let layout = Layout::single(&settings, rings.receive + rings.transmit);
        // SAFETY: the caller vouches for it.
        let (_, mut pipelines) = unsafe { memory::pipelines(&settings, &layout, &Arc::new(config.rules.compile())) }?;
        Self::around(pipelines.remove(0), settings.backends.len(), rings)
    }

    /// For a pipeline that owns an engine for each of so many `backends`, and has the rings' frames in its reserve.
    pub fn around(pipeline: Pipeline, backends: usize, rings: PerDirection<u32>) -> Result<Self> {
        let egresses = (0..backends).map(|_| None).collect();
        let mut worker = Worker::new(pipeline, WorkerParts { egresses, ..WorkerParts::default() });
        let terminals = add_nic(&mut worker, backends, Direction::Receive, rings.receive)?;
        let backends = add_nic(&mut worker, backends, Direction::Transmit, rings.transmit)?;
        Ok(Self { worker, terminals, backends })
    }

    /// The NIC that messages of this direction come in by. They leave by the other.
    pub fn nic(&mut self, arriving: Direction) -> &mut SimulatedNic {
        match arriving {
            Direction::Receive => &mut self.terminals,
            Direction::Transmit => &mut self.backends,
        }
    }
}

fn add_nic(worker: &mut Worker, backends: usize, arriving: Direction, ring: u32) -> Result<SimulatedNic> {
    let umem = worker.pipeline.frames.memory.umem().clone();
    let sizes = RingSizes { receive: ring, transmit: IN_FLIGHT };
    let (socket, device) = Socket::in_memory(&umem, sizes).map_err(Error::cannot("get memory for rings"))?;
    let id = arriving as usize * MAX_QUEUES as usize;
    let config = XskConfig {
        id,
        ring,
        driver_frames: 0,
        may_busy_poll: false,
        polls_to_send: false,
        arriving,
        backends: (0..backends).collect(),
        carrier: Arc::new(Carrier { up: true.into(), ..Carrier::default() }),
        xdp_queue: None,
        mac_samples: None,
    };
    worker.replace_sockets(id..id + 1, vec![XskTransport::new(socket, config, umem.frames())]);
    Ok(device)
}

/// A worker for one backend, with no sockets: the transport of `egress` brings the messages, and takes them.
pub fn worker_with_egress(pipeline: Pipeline, egress: impl Egress) -> Worker {
    Worker::new(pipeline, WorkerParts { egresses: vec![Some(Box::new(egress))], ..WorkerParts::default() })
}
