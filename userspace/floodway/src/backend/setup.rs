//! What a kind of backend is given when the gateway starts, and what it gives back.

use crate::Result;
use crate::plan::WorkerPlan;
use crate::thread::{PeriodicThread, Shutdown};
use crate::transport::{BackendChannel, Egress, ThreadedTransport};
use crate::worker::Workers;
use crate::xdp::Steering;
use floodway_engine::settings::Settings;
use floodway_engine::{Rate, Router};
use std::any::Any;
use std::sync::Arc;
use std::thread::JoinHandle;

/// The workers have not started yet, and XDP is loaded but not attached.
pub(crate) struct BackendSetup<'a> {
    pub settings: &'a Settings,
    pub plan: &'a WorkerPlan,
    pub router: &'a Arc<Router>,
    /// None with `terminals.listen`.
    pub steering: Option<&'a Steering>,
    pub workers: &'a Arc<Workers>,
    pub shutdown: &'a Shutdown,
    pub opened: OpenedBackends,
}

/// Live changes to a backend's servers. One is named as `stats` shows it, or by its host alone.
pub(crate) trait ServerControl: Send {
    /// Checks the servers of a reloaded config, and gives what puts them in force.
    fn prepare_reload<'a>(&'a mut self, kind: &'a dyn Any) -> Result<Box<dyn FnOnce() + 'a>>;

    /// Each gives the server's full name.
    fn set_paused(&self, server: &str, is_paused: bool) -> Result<String>;
    fn set_rate(&self, server: &str, rate: Rate) -> Result<String>;

    /// Gives every server the backend's rate again.
    fn reset_rates(&self);
}

pub(crate) struct OpenedBackends {
    /// By worker, then backend.
    pub egresses: Vec<Vec<Option<Box<dyn Egress>>>>,
    /// They start after the workers.
    pub threads: Vec<BackendThread>,
    /// They run until a stop has delivered all that it will.
    pub monitors: Vec<PeriodicThread>,
    /// The backends whose channels wait for the application's handlers.
    pub handler_channels: Vec<(usize, Arc<BackendChannel>)>,
    /// By backend, for those that forward to servers.
    pub server_controls: Vec<Option<Box<dyn ServerControl>>>,
}

impl OpenedBackends {
    pub(crate) fn new(workers: usize, backends: usize) -> Self {
        let egresses = (0..workers).map(|_| (0..backends).map(|_| None).collect()).collect();
        Self {
            egresses,
            threads: Vec::new(),
            monitors: Vec::new(),
            handler_channels: Vec::new(),
            server_controls: (0..backends).map(|_| None).collect(),
        }
    }
}

impl BackendSetup<'_> {
    /// The worker that has a backend's engine. Only an unlimited backend on a bridge has several.
    pub(super) fn owner(&self, backend: usize) -> usize {
        self.plan.layout.owners[backend][0]
    }

    pub(super) fn add_egress(&mut self, worker: usize, backend: usize, egress: impl Egress) {
        self.opened.egresses[worker][backend] = Some(Box::new(egress));
    }

    /// Adds an egress that passes messages to another thread, and gives that thread's end.
    pub(super) fn add_channel(&mut self, backend: usize, in_flight: u32) -> Arc<BackendChannel> {
        let owner = self.owner(backend);
        let channel = Arc::new(BackendChannel::new(self.workers.waker(owner)));
        self.add_egress(owner, backend, ThreadedTransport::new(backend, in_flight, channel.clone()));
        channel
    }
}

/// A backend's own thread, which works until its channel is closed.
pub(crate) struct BackendThread {
    pub name: String,
    pub channel: Arc<BackendChannel>,
    pub work: Box<dyn FnOnce() + Send>,
}

impl BackendThread {
    /// If it panics, the backend is down and the gateway ends.
    pub(crate) fn spawn(self, shutdown: &Shutdown) -> Result<JoinHandle<()>> {
        let Self { name, channel, work } = self;
        let what = format!("the backend {name:?}");
        let guard = shutdown.clone();
        shutdown.spawn(&name, move || {
            if !guard.catch_panic(&what, work) {
                channel.set_down_reason(Some("it has panicked".into()));
                channel.set_ready(false);
            }
        })
    }
}
