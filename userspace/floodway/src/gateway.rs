//! A running gateway: how it starts and stops.

mod bridged;
mod clock;
mod control;
mod crew;
mod destinations;
mod doctor;
mod handover;
mod hatch;
mod line;
mod local;
mod ordinary;
mod outlets;
mod plan;
mod port;
mod spool;
mod steering;
mod stop;
mod threads;
mod watch;
mod wire;
mod worker;

pub use control::{Control, RuleEdit, RuleHits};
pub use doctor::{Finding, Verdict, doctor};
pub(crate) use hatch::{Hatch, Inbox, Label};

use crate::config::Outlet;
use crate::host::{self, Links};
use crate::remote::Server;
use crate::stats::Stats;
use crate::{Config, Error, Handler, Result, memory};
use clock::Clock;
use crew::Crew;
use floodway_engine::FRAME_SIZE;
use floodway_spool::Spool;
use outlets::Outlets;
use plan::Plan;
use std::sync::Arc;
use std::time::Instant;
use steering::Steering;
use stop::Stop;
use threads::Ending;
use watch::Watch;

/// Steers traffic until it is stopped or dropped. It installs no signal handlers.
pub struct Gateway {
    control: Control,
    ending: Ending,
    running: Option<Running>,
}

struct Running {
    server: Option<Server>,
    outlets: Outlets,
    /// The threads that end when a stop begins, and those that delivery still needs.
    reporters: Vec<Watch>,
    monitors: Vec<Watch>,
    crew: Arc<Crew>,
    spool: Option<Spool>,
}

impl Gateway {
    /// Returns once traffic is being steered. If it fails, the host is as it was.
    pub fn start(config: Config) -> Result<Self> {
        Self::with_handlers(config, [])
    }

    /// Starts a gateway whose config has one backend with `handler = true`.
    pub fn with_handler(config: Config, handler: impl Handler) -> Result<Self> {
        let backend = config.outlets.iter().position(|outlet| matches!(outlet, Outlet::Handler { .. }));
        let backend =
            backend.ok_or_else(|| Error::Config("the config needs a backend with `handler = true`".into()))?;
        let name = config.settings.backends[backend].name.clone();
        Self::with_handlers(config, [(name.as_str(), Box::new(handler) as _)])
    }

    /// Starts a gateway with a handler for each backend that has `handler = true`, by the backend's name.
    pub fn with_handlers<'a>(
        config: Config,
        handlers: impl IntoIterator<Item = (&'a str, Box<dyn Handler>)>,
    ) -> Result<Self> {
        let handlers = handlers.into_iter().map(|(name, handler)| (name.to_owned(), handler)).collect();
        let links = Links::open().map_err(Error::cannot("open a netlink socket"))?;
        let plan = Plan::new(&config, &links)?;
        let steers = !plan.ports.is_empty();
        if steers {
            host::privileges()?;
            host::memlock(u64::from(plan.layout.frames(&config.settings)) * FRAME_SIZE as u64)?;
        }
        config.socket.as_deref().map_or(Ok(()), Server::check_free)?;

        let clock = Clock::new();
        let ending = Ending::default();
        let table = Arc::new(config.rules.compile());
        // SAFETY: frames move only between this gateway's own workers and sockets.
        #[allow(unsafe_code)]
        let (umem, mut cores) = unsafe { memory::cores(&config.settings, &plan.layout, &table) }?;
        tracing::info!(
            "pool of {} MiB on {}",
            umem.size() >> 20,
            match umem.pages() {
                af_xdp::Pages::Huge => "huge pages",
                af_xdp::Pages::Transparent => "transparent huge pages, as too few are reserved (vm.nr_hugepages)",
                af_xdp::Pages::Small => "small pages, as this kernel offers no huge ones",
            }
        );
        let router = cores[0].router().clone();
        let requests = bridged::Requests::new()?;
        let steering = steers.then(|| Steering::load(&config, &plan, &router, &table, umem, links, requests.clone()));
        let steering = steering.transpose()?;
        let (crew, posts) = Crew::new(cores.len())?;
        let crew = Arc::new(crew);
        let mut outlets = Outlets::open(&config, &plan.layout, &mut cores, &crew, &ending, handlers)?;
        let spool = spool::open(&config, &plan.layout, &mut cores, &crew)?;
        let context = worker::Context {
            clock,
            gauges: steering.as_ref().map(|steering| steering.gauges().clone()),
            spool: spool.as_ref().map(|spool| spool::Desk::new(&config, spool)),
            backends: config.settings.backends.len(),
            bridged: floodway_engine::set_of(config.settings.backends.iter().map(|backend| backend.bridged)),
            requests: requests.clone(),
        };
        let mut monitors = Vec::new();
        if let Some(steering) = steering.as_ref().filter(|_| context.bridged != 0) {
            let stations = steering.program.stations().map_err(Error::cannot("open a map of the XDP program"))?;
            monitors.push(bridged::Monitor::start(&plan, requests, stations, router, crew.clone(), &ending)?);
        }
        crew.start(&plan.cpus, cores, posts, &context, &ending)?;

        let socket = config.socket.clone();
        let strangers = outlets.strangers.clone();
        let control = Control::new(config, plan, steering, strangers, crew.clone(), clock, ending.clone());
        let mut start = || {
            outlets.start(&crew, &control, &ending)?;
            control.attach()?;
            let links = control.clone();
            let reporter = control.clone();
            let mut news = control::News::default();
            monitors.push(Watch::start("links", &ending, move || links.follow_links())?);
            let mut reporters = vec![Watch::start("news", &ending, move || reporter.report(&mut news))?];
            reporters.extend(spool.as_ref().map(|spool| spool::watch(spool, &ending)).transpose()?);
            Ok((reporters, socket.as_ref().map(|socket| Server::start(socket, control.clone())).transpose()?))
        };
        match start() {
            Ok((reporters, server)) => {
                let running = Running { server, outlets, reporters, monitors, crew, spool };
                Ok(Self { running: Some(running), control, ending })
            }
            Err(error) => {
                drop(monitors);
                control.detach();
                crew.dismiss();
                Err(error)
            }
        }
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Runs until [`Control::stop`] is called or one of its threads fails, then stops as [`stop`](Self::stop) does.
    pub fn wait(self) -> Result<Stats> {
        self.ending.wait();
        self.stop()
    }

    /// Stops steering, writes what the sweeping priorities hold to disk, delivers the rest until a deadline, and
    /// logs and gives the final account.
    pub fn stop(mut self) -> Result<Stats> {
        let stats = self.shut_down();
        self.ending.outcome()?;
        stats
    }

    fn shut_down(&mut self) -> Result<Stats> {
        let Some(Running { server, outlets, reporters, monitors, crew, spool }) = self.running.take() else {
            return Ok(Stats::default());
        };
        let started = Instant::now();
        self.ending.stop();
        self.control.stop_steering();
        let has_failed = self.ending.outcome().is_err();
        let deadline = Stop { crew: &crew, spool: spool.as_ref(), started, has_failed }.drain();
        let (stats, answered) = self.control.final_stats(stop::PATIENCE);
        stop::log_account(&stats);
        drop((server, reporters, monitors));
        // Not sooner, as some drivers send only while a program is attached; not later, as the sockets close next.
        self.control.detach();
        crew.dismiss();
        outlets.join();
        if let Some(spool) = spool {
            spool.close(deadline).map_err(Error::cannot("close the spool"))?;
        }
        answered.map(|()| stats)
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::error!("{error}");
        }
    }
}

#[cfg(test)]
mod tests;
