//! A worker's way to one backend.

use super::Transport;
use super::xsk::XskSockets;
use crate::memory::Pipeline;
use crate::stats;
use floodway_engine::{Engine, Gate, Message};
use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

/// Every worker that owns an engine for a backend has one. Times are in nanoseconds since 1970.
pub trait Egress: Any + Send {
    /// What the backend's messages leave by. None stands for the AF_XDP socket on its interface.
    fn transport(&mut self) -> Option<&mut dyn Transport>;

    fn status(&mut self, now: u64) -> BackendStatus;

    /// What decides on each message before it leaves, if anything must. It is asked for before each batch.
    fn gate(&mut self, _engine: &mut Engine, _now: u64) -> Option<&mut dyn Gate> {
        None
    }

    /// Called before [`gate`](Self::gate), for one with a transport that also sends by the worker's AF_XDP sockets.
    fn note_sockets(&mut self, _sockets: &XskSockets<'_>) {}

    /// Gives its transport a batch.
    fn send_batch(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>, _sockets: XskSockets<'_>) {
        self.transport().expect("only one with a transport is given messages").send(pipeline, messages);
    }

    /// Readable when its transport has something to receive.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// When a message that it holds back, or waits to hear of, is worth another check.
    fn next_check(&self) -> Option<u64> {
        None
    }

    /// Whether messages wait for another process, which may in turn be waiting for the worker's core.
    fn waits_for_process(&self) -> bool {
        false
    }

    /// Called every few milliseconds, and when the settings have changed.
    fn tick(&mut self, _engine: &Engine, _now: u64) {}

    /// Whether messages have left whose fate is not known yet. A stopping gateway waits for those.
    fn has_unconfirmed(&self) -> bool {
        false
    }

    /// A stopping gateway has waited long enough. Puts what is not delivered back in its chains, and takes no more.
    fn recall(&mut self, _pipeline: &mut Pipeline) {}
}

/// What a worker knows of whether a backend is up.
#[derive(Clone, Debug, Default)]
pub struct BackendStatus {
    /// Why nothing can leave for it.
    pub down: Option<String>,
    /// Addresses whose messages wait, and why.
    pub unreachable: Vec<(SocketAddr, &'static str)>,
    pub servers: Vec<stats::Server>,
    /// The worker fills it in from the engine.
    pub pace: Option<stats::Pace>,
    /// It is down only because nothing is known of it yet, which is not worth a line in the log.
    pub is_starting: bool,
}
