//! What workers ask of the bridge's monitor, without waiting or allocating.

use super::probes::Probe;
use crate::host::Mac;
use crate::{Error, Result};
use crossbeam_queue::ArrayQueue;
use floodway_engine::Packet;
use nix::sys::eventfd::{EfdFlags, EventFd};
use smallvec::SmallVec;
use std::net::IpAddr;
use std::sync::Arc;

pub(in crate::gateway) enum Request {
    /// Find the MAC address of a backend's address, in the VLAN that the tags name.
    Resolve { backend: usize, address: IpAddr, tags: SmallVec<[u8; 8]> },
    /// A terminal has just sent to this address at this MAC address.
    Seen { address: IpAddr, mac: Mac },
}

impl Request {
    pub(super) fn resolve(backend: usize, address: IpAddr, tags: &[u8]) -> Self {
        Self::Resolve { backend, address, tags: SmallVec::from_slice(tags) }
    }
}

/// The workers' way to the monitor. What does not fit is asked again later.
pub(in crate::gateway) struct Requests {
    pub(super) queue: ArrayQueue<Request>,
    pub(super) samples: ArrayQueue<Request>,
    pub(super) probes: ArrayQueue<Probe>,
    pub(super) waker: EventFd,
}

impl Requests {
    pub(in crate::gateway) fn new() -> Result<Arc<Self>> {
        let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Arc::new(Self {
            queue: ArrayQueue::new(256),
            samples: ArrayQueue::new(256),
            probes: ArrayQueue::new(64),
            waker: waker.map_err(Error::cannot("make an eventfd"))?,
        }))
    }

    pub(super) fn wake(&self) {
        // It fails only when it has been written 2^64 times already.
        let _ = self.waker.write(1);
    }

    pub(super) fn push(&self, request: Request) {
        self.queue.force_push(request);
        self.wake();
    }

    pub(super) fn push_probe(&self, probe: Probe) {
        self.probes.force_push(probe);
        self.wake();
    }

    /// Takes a message that has just arrived. The monitor reads it when it next wakes.
    pub(in crate::gateway) fn sample(&self, frame: &[u8]) {
        if let (Ok(packet), Some(&mac)) = (Packet::parse(frame), frame.first_chunk()) {
            self.samples.force_push(Request::Seen { address: packet.destination(), mac });
        }
    }
}
