//! How a worker's messages come in and leave.
//!
//! A [`Transport`] moves messages. An [`Egress`] is a worker's way to one backend: it knows whether that is up and
//! what it can take, and may have a transport of its own. No call here blocks, and each does a bounded amount of work.

mod egress;
mod threaded;
mod udp;
mod xsk;

pub use egress::{BackendStatus, Egress};
pub(crate) use threaded::{BackendChannel, MessageInfo, ThreadedTransport, ToBackend};
pub(crate) use udp::{UdpBinding, UdpTransport};
pub use xsk::{Carrier, XskSockets, driver_frames};
pub(crate) use xsk::{DestinationMacSamples, IN_FLIGHT, XdpQueue, XskConfig, XskTransport};

use crate::memory::Pipeline;
use floodway_engine::Message;

/// One way in, out or both, used by one worker.
pub trait Transport: Send {
    /// Gives what has arrived to the pipeline, and says how many messages that was.
    fn receive(&mut self, _pipeline: &mut Pipeline, _now: u64) -> u32 {
        0
    }

    /// How many frames it would take now, and one long message may go beyond. Nothing overtakes in a transport, so this
    /// is about a batch at most.
    fn room(&self) -> usize;

    /// Takes all of `messages`, which are no more than there was room for.
    fn send(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>);

    /// Pushes out what it has taken, and completes in the pipeline what has left.
    fn flush(&mut self, pipeline: &mut Pipeline);

    /// Asked before the worker sleeps.
    fn wakeup(&self) -> Wakeup {
        Wakeup::OnEvent
    }
}

/// When a transport needs its worker next. A later variant is more pressing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wakeup {
    /// When its socket is readable, or another thread wakes the worker.
    OnEvent,
    /// Messages are in flight, and nothing signals their end.
    Soon,
    Now,
}

/// What a socket adds to the account.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReceiveCounters {
    pub kernel_dropped: u64,
    /// Frames that the kernel holds for reception.
    pub frames_lent: u32,
}
