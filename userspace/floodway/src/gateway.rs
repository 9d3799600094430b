//! A running gateway, and how it stops.

mod capabilities;
mod drain;
mod spool;
mod start;

pub use capabilities::keep_needed_capabilities;

use crate::backend::handler::HandlerBackend;
use crate::control::{Control, ControlServer};
use crate::stats::Stats;
use crate::thread::{PeriodicThread, Shutdown, wait_for_threads};
use crate::worker::Workers;
use crate::{Config, Error, Handler, Result};
use drain::ShutdownDrain;
use floodway_spool::Spool;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a stop waits for a backend's thread, which may be stuck in the application's code.
const BACKEND_THREAD_TIMEOUT: Duration = Duration::from_secs(1);

/// Steers traffic until it is stopped or dropped. It installs no signal handlers.
pub struct Gateway {
    control: Control,
    shutdown: Shutdown,
    running: Option<GatewayThreads>,
}

/// Everything that has a thread.
struct GatewayThreads {
    workers: Arc<Workers>,
    backend_threads: Vec<JoinHandle<()>>,
    periodic_threads: Vec<PeriodicThread>,
    server: Option<ControlServer>,
    spool: Option<Spool>,
}

impl Gateway {
    /// Returns once traffic is being steered. If it fails, the host is as it was.
    pub fn start(config: Config) -> Result<Self> {
        Self::with_handlers(config, [])
    }

    /// Starts a gateway whose config has one backend with `handler = true`.
    pub fn with_handler(config: Config, handler: impl Handler) -> Result<Self> {
        let backend = config.kinds.position::<HandlerBackend>();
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
        start::start(config, handlers)
    }

    pub fn control(&self) -> Control {
        self.control.clone()
    }

    /// Runs until [`Control::stop`] is called or one of its threads fails, then stops as [`stop`](Self::stop) does.
    pub fn wait(self) -> Result<Stats> {
        self.shutdown.wait();
        self.stop()
    }

    /// Stops steering, writes what the sweeping priorities hold to disk, delivers the rest until a deadline, and
    /// logs and gives the final account.
    pub fn stop(mut self) -> Result<Stats> {
        let stats = self.shut_down();
        self.shutdown.outcome()?;
        stats
    }

    fn shut_down(&mut self) -> Result<Stats> {
        let Some(GatewayThreads { workers, backend_threads, periodic_threads, server, spool }) = self.running.take()
        else {
            return Ok(Stats::default());
        };
        let started = Instant::now();
        self.shutdown.stop();
        self.control.stop_steering();
        let has_failed = self.shutdown.outcome().is_err();
        let deadline = ShutdownDrain { workers: &workers, spool: spool.as_ref(), started, has_failed }.run();
        let (stats, answered) = self.control.final_stats(drain::ANSWER_TIMEOUT);
        drain::log_account(&stats);
        drop(server);
        drop(periodic_threads);
        // Not sooner, as some drivers send only while a program is attached; not later, as the sockets close next.
        self.control.detach();
        workers.join();
        wait_for_threads(&backend_threads, BACKEND_THREAD_TIMEOUT);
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
