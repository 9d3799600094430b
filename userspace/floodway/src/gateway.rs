//! A running gateway: how it starts and stops.

mod clock;
mod control;
mod crew;
mod doctor;
mod handover;
mod hatch;
mod line;
mod local;
mod news;
mod ordinary;
mod outlets;
mod plan;
mod port;
mod spool;
mod steering;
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
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use steering::Steering;
use watch::Watch;

/// How long a stopping gateway goes on delivering what it holds in memory.
const DELIVERY_DEADLINE: Duration = Duration::from_secs(3);
/// The same after a failure, which may have left nobody to deliver to.
const FAILED_DEADLINE: Duration = Duration::from_millis(250);
/// How long it waits for the disk.
const SPOOL_DEADLINE: Duration = Duration::from_secs(15);

/// Why the gateway should end: it was asked to, or something failed. The first word counts.
type Ending = Arc<OnceLock<Result<()>>>;

/// Steers traffic until it is stopped or dropped. It installs no signal handlers.
pub struct Gateway {
    control: Control,
    ending: Ending,
    running: Option<Running>,
}

struct Running {
    server: Option<Server>,
    outlets: Outlets,
    watches: [Watch; 2],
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

        let (clock, ending, table) = (Clock::new(), Ending::default(), Arc::new(config.rules.compile()));
        let (umem, mut cores) = memory::cores(&config.settings, &plan.layout, &table)?;
        tracing::info!(
            "pool of {} MiB on {}",
            umem.size() >> 20,
            match umem.pages() {
                af_xdp::Pages::Huge => "huge pages",
                af_xdp::Pages::Transparent => "transparent huge pages, as too few are reserved (vm.nr_hugepages)",
                af_xdp::Pages::Small => "small pages, as this kernel offers no huge ones",
            }
        );
        let steering =
            steers.then(|| Steering::load(&config, &plan, cores[0].router(), &table, umem, links)).transpose()?;
        let (crew, posts) = Crew::new(cores.len())?;
        let crew = Arc::new(crew);
        let mut outlets = Outlets::open(&config, &plan.layout, &mut cores, &crew, clock, handlers)?;
        let spool = spool::open(&config, &plan.layout, &mut cores, &crew)?;
        let context = worker::Context {
            clock,
            gauges: steering.as_ref().map(|steering| steering.gauges().clone()),
            spool: spool.as_ref().map(|spool| spool::Desk::new(&config, spool)),
            backends: config.settings.backends.len(),
        };
        crew.start(&plan.cpus, cores, posts, &context, &ending)?;

        let (socket, strangers) = (config.socket.clone(), outlets.strangers.clone());
        let control = Control::new(config, plan, steering, strangers, crew.clone(), clock, ending.clone());
        let wired = outlets.start(&crew, &control, &ending).and_then(|()| control.attach());
        match wired.and_then(|()| socket.map(|socket| Server::start(&socket, control.clone())).transpose()) {
            Ok(server) => {
                let (links, reporter, mut news) = (control.clone(), control.clone(), news::News::default());
                let watches = [
                    Watch::start("links", move || links.follow_links()),
                    Watch::start("news", move || reporter.report(&mut news)),
                ];
                Ok(Self { running: Some(Running { server, outlets, watches, crew, spool }), control, ending })
            }
            Err(error) => {
                control.detach();
                crew.dismiss();
                Err(error)
            }
        }
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Runs until [`Control::stop`] is called or a worker or handler fails, then stops as [`stop`](Self::stop) does.
    pub fn wait(self) -> Result<Stats> {
        self.ending.wait();
        self.stop()
    }

    /// Stops steering, writes what the sweeping priorities hold to disk, delivers the rest until a deadline, and
    /// gives the final account.
    pub fn stop(mut self) -> Result<Stats> {
        let stats = self.shut_down();
        self.ending.get().cloned().unwrap_or(Ok(()))?;
        stats
    }

    fn shut_down(&mut self) -> Result<Stats> {
        let Some(Running { server, outlets, watches, crew, spool }) = self.running.take() else {
            return Ok(Stats::default());
        };
        let started = Instant::now();
        drop(watches);
        self.control.stop_steering();
        let failed = matches!(self.ending.get(), Some(Err(_)));
        let stats = drain(&crew, started, if failed { FAILED_DEADLINE } else { DELIVERY_DEADLINE })
            .and_then(|()| self.control.stats());
        drop(server);
        // Not sooner, as some drivers send only while a program is attached; not later, as the sockets close next.
        self.control.detach();
        crew.dismiss();
        outlets.join();
        if let Some(spool) = spool {
            spool.close(started + SPOOL_DEADLINE).map_err(Error::cannot("close the spool"))?;
        }
        stats
    }
}

fn drain(crew: &Crew, started: Instant, delivery_deadline: Duration) -> Result<()> {
    let wait_for = |done: fn(&mut worker::Worker) -> bool, deadline: Duration| -> Result<()> {
        // Twice in a row, as a message may pass between two workers while they are asked.
        let mut times = 0;
        while times < 2 && started.elapsed() < deadline {
            std::thread::sleep(Duration::from_millis(2));
            times = if crew.ask_all(done)?.contains(&false) { 0 } else { times + 1 };
        }
        Ok(())
    };
    crew.ask_all(worker::Worker::wind_down)?;
    wait_for(worker::Worker::has_delivered, delivery_deadline)?;
    crew.ask_all(worker::Worker::recall)?;
    wait_for(|worker| worker.is_drained(floodway_engine::Engine::has_swept), SPOOL_DEADLINE)?;
    crew.ask_all(|worker| worker.core.each_engine(|engine, frames| engine.abandon(frames))).map(drop)
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if let Err(error) = self.shut_down() {
            tracing::error!("{error}");
        }
    }
}
