//! Samples of the MAC addresses that terminals send to, from the workers to the thread that follows the bridge.

use crate::host::Mac;
use crossbeam_queue::ArrayQueue;
use floodway_engine::Packet;
use std::net::IpAddr;
use std::sync::Arc;

/// When it is full the oldest sample goes.
#[derive(Clone)]
pub(crate) struct DestinationMacSamples(Arc<ArrayQueue<(IpAddr, Mac)>>);

impl DestinationMacSamples {
    pub(crate) fn new() -> Self {
        Self(Arc::new(ArrayQueue::new(256)))
    }

    /// Takes a message that has just arrived.
    pub(super) fn push(&self, frame: &[u8]) {
        if let (Ok(packet), Some(&mac)) = (Packet::parse_start(frame), frame.first_chunk()) {
            self.0.force_push((packet.destination(), mac));
        }
    }

    /// An address, and the MAC address at which a terminal has lately sent to it.
    pub(crate) fn pop(&self) -> Option<(IpAddr, Mac)> {
        self.0.pop()
    }
}
