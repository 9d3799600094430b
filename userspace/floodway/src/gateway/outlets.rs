//! The lines and threads of the backends that are not on a wire.

use super::Control;
use super::crew::Crew;
use super::handover::Handover;
use super::hatch::Hatch;
use super::line::Line;
use super::local::Local;
use super::ordinary::Ordinary;
use super::threads::Ending;
use crate::config::Outlet;
use crate::memory::Core;
use crate::{Config, Error, Handler, Result, handler};
use floodway_engine::{Layout, members};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a stopping gateway waits for a backend's thread to end.
const THREAD_DEADLINE: Duration = Duration::from_secs(1);

/// Handlers by the names of their backends.
pub(super) type Handlers = Vec<(String, Box<dyn Handler>)>;
/// What a backend's thread does until its hatch is closed.
type Job = Box<dyn FnOnce(Control) + Send>;

#[derive(Default)]
pub(super) struct Outlets {
    /// Each with the worker that it is for.
    lines: Vec<(usize, Box<dyn Line>)>,
    jobs: Vec<(String, Arc<Hatch>, Job)>,
    threads: Vec<JoinHandle<()>>,
    /// Datagrams that reached an ordinary socket from outside `terminals.from`.
    pub strangers: Arc<AtomicU64>,
}

impl Outlets {
    /// Opens the lines, and readies the engines for them.
    pub(super) fn open(
        config: &Config,
        layout: &Layout,
        cores: &mut [Core],
        crew: &Crew,
        ending: &Ending,
        mut handlers: Handlers,
    ) -> Result<Self> {
        let mut outlets = Self::default();
        for (index, (backend, outlet)) in config.settings.backends.iter().zip(&config.outlets).enumerate() {
            let owner = layout.owners[index][0];
            let name = &backend.name;
            let hatch = Arc::new(Hatch::new(crew.bell(owner)));
            let (in_flight, job): (u32, Job) = match outlet {
                Outlet::Interface(_) => continue,
                Outlet::Local => {
                    let interface = config.inlet.interface().expect("a local backend has one");
                    let local = Local::open(index, backend, interface, ending)?;
                    outlets.lines.push((owner, Box::new(local)));
                    continue;
                }
                #[cfg(feature = "nats")]
                Outlet::Nats(nats) => {
                    // The arrival time is part of a message's id.
                    cores.iter_mut().for_each(Core::stamp_apart);
                    let publisher = crate::nats::Publisher::new(name, nats, hatch.clone())?;
                    (nats.in_flight, Box::new(|_| publisher.run()))
                }
                &Outlet::Handler { in_flight } => {
                    let at = handlers.iter().position(|(backend, _)| backend == name).ok_or_else(|| {
                        Error::Config(format!(
                            "the backend {name:?} has `handler = true`, which is for an application that uses the floodway library and gives it a Handler"
                        ))
                    })?;
                    cores[owner].engine(index).expect("it is the owner").0.note_losses();
                    let (handler, sender) = (handlers.remove(at).1, handler::Sender::new(config, index, hatch.clone()));
                    (in_flight, Box::new(|control| handler::run(handler, sender, control)))
                }
            };
            outlets.lines.push((owner, Box::new(Handover::new(index, in_flight, hatch.clone()))));
            outlets.jobs.push((name.clone(), hatch, job));
        }
        if let Some((name, _)) = handlers.first() {
            return Err(Error::Config(format!(
                "no backend is left for the handler {name:?}; add one of that name with `handler = true`"
            )));
        }
        if let backends @ 1.. = config.terminated() {
            members(backends).for_each(|backend| cores[0].engine(backend).expect("it is the owner").0.allow_long());
            outlets.lines.push((0, Box::new(Ordinary::open(config, backends, outlets.strangers.clone())?)));
        }
        Ok(outlets)
    }

    /// Gives the lines to the workers, and starts the threads. One that panics ends the gateway.
    pub(super) fn start(&mut self, crew: &Crew, control: &Control, ending: &Ending) -> Result<()> {
        for (owner, line) in self.lines.drain(..) {
            crew.tell(owner, move |worker| worker.plug(None, vec![line]));
        }
        for (name, hatch, job) in self.jobs.drain(..) {
            let control = control.clone();
            let guard = ending.clone();
            let what = format!("the backend {name:?}");
            self.threads.push(ending.spawn(&name, move || {
                if !guard.guard(&what, || job(control)) {
                    hatch.set_trouble(Some("it has panicked".into()));
                    hatch.set_open(false);
                }
            })?);
        }
        Ok(())
    }

    /// Waits for the threads, whose hatches are closed. One that is stuck in the application's code is left behind.
    pub(super) fn join(self) {
        let started = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished) && started.elapsed() < THREAD_DEADLINE {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
