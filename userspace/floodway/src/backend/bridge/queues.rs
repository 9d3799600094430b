//! What workers ask of the bridge's monitor, without waiting or allocating.

use super::probes::ProbeFrame;
use crate::Result;
use crate::thread::FdWaker;
use crossbeam_queue::ArrayQueue;
use smallvec::SmallVec;
use std::net::IpAddr;
use std::sync::Arc;

/// Asks for the MAC address of a backend's address, in the VLAN that the tags name.
pub(super) struct ResolveRequest {
    pub backend: usize,
    pub address: IpAddr,
    pub tags: SmallVec<u8, 8>,
}

/// What does not fit is asked again later.
pub(super) struct MonitorQueues {
    pub resolves: ArrayQueue<ResolveRequest>,
    pub probes: ArrayQueue<ProbeFrame>,
    pub waker: FdWaker,
}

impl MonitorQueues {
    pub(super) fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self { resolves: ArrayQueue::new(256), probes: ArrayQueue::new(64), waker: FdWaker::new()? }))
    }

    pub(super) fn resolve(&self, backend: usize, address: IpAddr, tags: &[u8]) {
        self.resolves.force_push(ResolveRequest { backend, address, tags: SmallVec::from(tags) });
        self.waker.wake();
    }

    pub(super) fn push_probe(&self, probe: ProbeFrame) {
        self.probes.force_push(probe);
        self.waker.wake();
    }
}
