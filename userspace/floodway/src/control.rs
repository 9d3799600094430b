//! Looking into a running gateway, and changing it. A change is in force when its call returns.

mod drop_log;
mod report;
mod request;
mod rules;
mod server;
mod states;
mod watch;

pub(crate) use drop_log::DropLog;
pub use request::Request;
pub use rules::RuleHits;
pub(crate) use server::ControlServer;

use crate::backend::{ServerControl, refuse_rate};
use crate::clock::Clock;
use crate::config::show_rate;
use crate::plan::WorkerPlan;
use crate::thread::{Shutdown, lock};
use crate::worker::Workers;
use crate::xdp::Steering;
use crate::{Config, Error, Result};
use floodway_engine::Rate;
use floodway_engine::settings::Settings;
use states::BackendStates;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;
use watch::{TrafficChecker, TrafficWatch};

/// A handle on a running gateway, for any thread.
#[derive(Clone)]
pub struct Control {
    /// Locked in this order. Only the first is held while a file is read or written, and a worker that waits for its
    /// link depends only on the last.
    edits: Arc<Mutex<()>>,
    state: Arc<Mutex<ControlState>>,
    /// None with `terminals.listen`, where the socket counts the strangers in its place.
    steering: Arc<Mutex<Option<Steering>>>,
    watch: Arc<TrafficWatch>,
    workers: Arc<Workers>,
    clock: Clock,
    shutdown: Shutdown,
}

/// What opening the backends has left for the control.
pub(crate) struct BackendHandles {
    /// Datagrams that reached a UDP socket from outside `terminals.from`.
    pub strangers: Arc<AtomicU64>,
    /// By backend.
    pub servers: Vec<Option<Box<dyn ServerControl>>>,
}

struct ControlState {
    config: Config,
    plan: WorkerPlan,
    backends: BackendStates,
    handles: BackendHandles,
    /// The rules' hits under earlier tables, in the order of the present ones.
    earlier_hits: Vec<u64>,
}

impl Control {
    pub(crate) fn new(
        config: Config,
        plan: WorkerPlan,
        steering: Option<Steering>,
        handles: BackendHandles,
        workers: Arc<Workers>,
        clock: Clock,
        shutdown: Shutdown,
    ) -> Self {
        let earlier_hits = vec![0; config.rules.hit_order().count()];
        let backends = BackendStates::new(config.settings.backends.len());
        Self {
            edits: Arc::default(),
            state: Arc::new(Mutex::new(ControlState { config, plan, backends, handles, earlier_hits })),
            steering: Arc::new(Mutex::new(steering)),
            watch: Arc::default(),
            workers,
            clock,
            shutdown,
        }
    }

    fn state(&self) -> MutexGuard<'_, ControlState> {
        lock(&self.state)
    }

    fn steering(&self) -> MutexGuard<'_, Option<Steering>> {
        lock(&self.steering)
    }

    pub(crate) fn attach(&self) -> Result<()> {
        match &mut *self.steering() {
            Some(steering) => steering.start(&self.workers)?,
            None => return Ok(()),
        }
        let checker = TrafficChecker::new(&self.state().config, self.steering.clone(), self.shutdown.clone())?;
        self.watch.start(checker)
    }

    pub(crate) fn stop_steering(&self) {
        self.steering().iter_mut().for_each(Steering::stop);
    }

    pub(crate) fn detach(&self) {
        self.watch.stop();
        self.steering().iter_mut().for_each(Steering::detach);
    }

    /// Says when to call it again, unless a worker suspects a link sooner.
    pub(crate) fn follow_links(&self) -> Duration {
        self.steering().as_mut().map_or(Duration::from_secs(1), |steering| steering.follow_links(&self.workers))
    }

    /// Makes [`Gateway::wait`](crate::Gateway::wait) stop the gateway.
    pub fn stop(&self) {
        self.shutdown.stop();
    }

    /// The same, and it then gives this error.
    pub fn fail(&self, cause: impl Into<String>) {
        self.shutdown.fail(cause.into());
    }

    /// Reads the config file again. Refuses the whole of it if it is wrong or changes what only a restart can.
    pub fn reload(&self) -> Result<()> {
        let _editing = lock(&self.edits);
        let mut new = Config::load(self.file()?)?;
        let state = &mut *self.state();
        if let Some(setting) = state.config.needs_restart(&new) {
            return Err(Error::Failure(format!("{setting} has changed, which takes a restart; nothing was reloaded")));
        }
        new.settings.hash_key = state.config.settings.hash_key;
        check_rates(state, &new.settings)?;
        // Nothing changes unless the rules and all servers can be had.
        let servers = &mut state.handles.servers;
        let lists = servers.iter_mut().zip(new.kinds.iter()).filter_map(|(list, kind)| Some((list.as_mut()?, kind)));
        let changes = lists.map(|(list, kind)| list.prepare_reload(kind)).collect::<Result<Vec<_>>>()?;
        self.install_rules(new.rules, &mut state.config.rules, &mut state.earlier_hits)?;
        changes.into_iter().for_each(|change| change());
        servers.iter().flatten().for_each(|list| list.reset_rates());
        state.config.kinds = new.kinds;
        self.retune(state, new.settings)?;
        tracing::info!("reloaded; {} rules are in force", state.config.rules.count());
        Ok(())
    }

    fn file(&self) -> Result<std::path::PathBuf> {
        let path = self.state().config.path.clone();
        path.ok_or_else(|| Error::Failure("this gateway's config did not come from a file".into()))
    }

    fn retune(&self, state: &mut ControlState, settings: Settings) -> Result<()> {
        state.config.settings = settings.clone();
        let settings = Arc::new(settings);
        self.workers.ask_all(move |worker| worker.retune(&settings)).map(drop)
    }

    /// Sets a backend's pace. `backend` may be left out where there is only one.
    pub fn set_rate(&self, backend: Option<&str>, rate: Rate) -> Result<()> {
        let state = &mut *self.state();
        let backend = state.config.chosen_backend(backend)?;
        let mut settings = state.config.settings.clone();
        settings.backends[backend].rate = rate;
        check_rates(state, &settings)?;
        tracing::info!("{:?} now has a rate of {}", settings.backends[backend].name, show_rate(rate));
        state.handles.servers[backend].iter().for_each(|list| list.reset_rates());
        self.retune(state, settings)
    }

    /// Sets the pace of one of a backend's servers, which is named by its URL or its host.
    pub fn set_server_rate(&self, backend: Option<&str>, server: &str, rate: Rate) -> Result<()> {
        let state = &*self.state();
        let backend = state.config.chosen_backend(backend)?;
        check_rate(&state.config, backend, rate)?;
        let server = state.servers_of(backend)?.set_rate(server, rate)?;
        tracing::info!(
            "{:?}: {server} now has a rate of {}",
            state.config.settings.backends[backend].name,
            show_rate(rate)
        );
        self.workers.ask_all(|_| ()).map(drop)
    }

    /// Takes one of a backend's servers out of use, or back. The others get its terminals meanwhile.
    pub fn set_server_paused(&self, backend: Option<&str>, server: &str, paused: bool) -> Result<()> {
        let state = &*self.state();
        let backend = state.config.chosen_backend(backend)?;
        let server = state.servers_of(backend)?.set_paused(server, paused)?;
        let name = &state.config.settings.backends[backend].name;
        tracing::info!("{name:?}: {server} is {}", if paused { "paused" } else { "resumed" });
        self.workers.ask_all(|_| ()).map(drop)
    }

    /// Holds back, or lets go, what is for a backend. Replies pass either way.
    pub fn set_paused(&self, backend: Option<&str>, paused: bool) -> Result<()> {
        let config = &self.state().config;
        let backend = config.chosen_backend(backend)?;
        self.workers
            .ask_all(move |worker| worker.pipeline.engine(backend).map(|(engine, _)| engine.set_paused(paused)))?;
        tracing::info!("{:?} is {}", config.settings.backends[backend].name, if paused { "paused" } else { "resumed" });
        Ok(())
    }

    /// Drops what waits at a priority and below, in memory and on disk, and says how many messages that was.
    pub fn discard(&self, backend: Option<&str>, priority: &str) -> Result<u64> {
        let config = &self.state().config;
        let backend = config.chosen_backend(backend)?;
        let first = config.priority_named(backend, priority)?;
        let counts = self.workers.ask_all(move |worker| {
            worker.pipeline.engine(backend).map(|(engine, frames)| engine.discard(first, frames))
        })?;
        let discarded = counts.into_iter().flatten().sum();
        tracing::info!(
            "{discarded} messages for {:?} at {priority:?} and below were discarded",
            config.settings.backends[backend].name
        );
        Ok(discarded)
    }
}

impl ControlState {
    fn servers_of(&self, backend: usize) -> Result<&dyn ServerControl> {
        let name = &self.config.settings.backends[backend].name;
        self.handles.servers[backend].as_deref().ok_or_else(|| Error::Failure(format!("{name:?} has no `servers`")))
    }
}

fn check_rates(state: &ControlState, settings: &Settings) -> Result<()> {
    for (index, (backend, owners)) in settings.backends.iter().zip(&state.plan.layout.owners).enumerate() {
        let name = &backend.name;
        if backend.rate != Rate::Unlimited && owners.len() > 1 {
            let cause =
                format!("{name:?} started unlimited, with an engine on every worker, and a pace needs a single one");
            return Err(Error::Failure(format!("{cause}; set backend.rate in the config, which takes a restart")));
        }
        check_rate(&state.config, index, backend.rate)?;
    }
    Ok(())
}

fn check_rate(config: &Config, backend: usize, rate: Rate) -> Result<()> {
    let name = &config.settings.backends[backend].name;
    let refusal = refuse_rate(&*config.kinds.0[backend], rate, config.settings.backends[backend].sweeps());
    refusal.map_or(Ok(()), |advice| Err(Error::Failure(format!("{name:?}: {advice}"))))
}
