//! Builds a gateway's parts in order, and starts its threads.

use super::{Gateway, GatewayThreads, spool};
use crate::backend::{BackendSetup, BackendThread, OpenedBackends};
use crate::clock::Clock;
use crate::control::{BackendHandles, Control, ControlServer, DropLog};
use crate::handler::{self, Handler, Sender};
use crate::host::{self, Interfaces};
use crate::memory::{self, Pipeline};
use crate::plan::WorkerPlan;
use crate::thread::{PeriodicThread, Shutdown};
use crate::transport::BackendChannel;
use crate::worker::{SpoolSubmitter, Worker, WorkerParts, Workers, XdpUpdates};
use crate::xdp::Steering;
use crate::{Config, Error, Result};
use af_xdp::{Pages, Umem};
use std::path::Path;
use std::sync::Arc;

/// By the names of their backends.
type Handlers = Vec<(String, Box<dyn Handler>)>;
/// A handler's thread, once there is a control to give it.
type HandlerThread = Box<dyn FnOnce(Control) -> BackendThread>;

/// Returns once traffic is being steered. If it fails, the host is as it was.
pub(super) fn start(config: Config, handlers: Handlers) -> Result<Gateway> {
    let interfaces = Interfaces::open().map_err(Error::cannot("open a netlink socket"))?;
    let plan = config.plan(&interfaces)?;
    check_host(&config, &plan)?;
    let (mut pipelines, steering) = load(&config, &plan, interfaces)?;

    let clock = Clock::new();
    if let Some(steering) = &steering {
        steering.connect(&mut pipelines, clock);
    }
    let shutdown = Shutdown::default();
    let workers = Arc::new(Workers::new(pipelines.len())?);
    let mut setup = BackendSetup {
        settings: &config.settings,
        plan: &plan,
        router: pipelines[0].router(),
        steering: steering.as_ref(),
        workers: &workers,
        shutdown: &shutdown,
        opened: OpenedBackends::new(pipelines.len(), config.settings.backends.len()),
    };
    for (backend, kind) in config.kinds.iter().enumerate() {
        kind.open(backend, &mut setup)?;
    }
    let OpenedBackends { egresses, mut threads, monitors, handler_channels, server_controls } = setup.opened;
    let handler_threads = match_handlers(&config, handler_channels, handlers)?;
    let mut udp = config.open_udp()?;
    let strangers = udp.as_ref().map(|udp| udp.strangers()).unwrap_or_default();
    let spool = spool::open(&config, &plan.layout, &mut pipelines, &workers)?;

    let mut assembled = Vec::new();
    for (index, (pipeline, egresses)) in pipelines.into_iter().zip(egresses).enumerate() {
        let updates =
            |steering: &Steering| XdpUpdates { shared: steering.shared_state().clone(), worker: index, clock };
        let parts = WorkerParts {
            egresses,
            // The first worker gets it.
            udp: udp.take(),
            spool: spool
                .as_ref()
                .map(|spool| SpoolSubmitter { handle: spool.handle(), queues: config.spool_queues().0 }),
            xdp: steering.as_ref().map(updates),
            wakers: (0..plan.cpus.len()).map(|worker| workers.waker(worker)).collect(),
        };
        assembled.push(Worker::new(pipeline, parts));
    }
    workers.start(assembled, &plan.cpus, clock, &shutdown)?;

    let socket = config.socket.clone();
    let handles = BackendHandles { strangers, servers: server_controls };
    let control = Control::new(config, plan, steering, handles, workers.clone(), clock, shutdown.clone());
    threads.extend(handler_threads.into_iter().map(|thread| thread(control.clone())));
    let mut running =
        GatewayThreads { workers, backend_threads: Vec::new(), periodic_threads: monitors, server: None, spool };
    if let Err(error) = go_live(&mut running, threads, socket.as_deref(), &control, &shutdown) {
        running.periodic_threads.clear();
        control.detach();
        running.workers.join();
        return Err(error);
    }
    Ok(Gateway { running: Some(running), control, shutdown })
}

fn check_host(config: &Config, plan: &WorkerPlan) -> Result<()> {
    if !plan.ports.is_empty() {
        host::privileges()?;
        host::memlock(plan.pool_bytes())?;
    }
    config.socket.as_deref().map_or(Ok(()), ControlServer::check_free)
}

/// Makes the pool and each worker's pipeline, and loads the XDP program if there is an interface for it.
fn load(config: &Config, plan: &WorkerPlan, interfaces: Interfaces) -> Result<(Vec<Pipeline>, Option<Steering>)> {
    let tables = Arc::new(config.rules.compile());
    // SAFETY: frames move only between this gateway's own workers and sockets.
    #[allow(unsafe_code)]
    let (umem, pipelines) =
        unsafe { memory::pipelines_in_chunks(&config.settings, &plan.layout, &tables, plan.chunk_size) }?;
    log_pool(&umem);
    if plan.ports.is_empty() {
        return Ok((pipelines, None));
    }
    match plan.memory_advice() {
        Some(advice) => tracing::warn!("memory: {}; {advice}", plan.describe_memory()),
        None => tracing::info!("memory: {}", plan.describe_memory()),
    }
    let options = config.xdp_options();
    let steering = Steering::load(&config.settings, options, plan, pipelines[0].router(), &tables, umem, interfaces)?;
    Ok((pipelines, Some(steering)))
}

fn log_pool(umem: &Umem) {
    let pages = match umem.pages() {
        Pages::Huge => "huge pages",
        Pages::Transparent => "transparent huge pages, as too few are reserved (vm.nr_hugepages)",
        Pages::Small => "small pages, as this kernel offers no huge ones",
    };
    tracing::info!("pool of {} MiB on {pages}", umem.size() >> 20);
}

/// Gives each backend with `handler = true` the handler of its name.
fn match_handlers(
    config: &Config,
    channels: Vec<(usize, Arc<BackendChannel>)>,
    mut handlers: Handlers,
) -> Result<Vec<HandlerThread>> {
    let mut threads: Vec<HandlerThread> = Vec::new();
    for (backend, channel) in channels {
        let name = &config.settings.backends[backend].name;
        let Some(at) = handlers.iter().position(|(backend, _)| backend == name) else {
            return Err(Error::Config(format!(
                "the backend {name:?} has `handler = true`, which is for an application that uses the floodway library and gives it a Handler"
            )));
        };
        let (name, handler) = handlers.remove(at);
        let sender = Sender::new(config, backend, channel.clone());
        threads.push(Box::new(|control| BackendThread {
            name,
            channel,
            work: Box::new(|| handler::run(handler, sender, control)),
        }));
    }
    if let Some((name, _)) = handlers.first() {
        return Err(Error::Config(format!(
            "no backend is left for the handler {name:?}; add one of that name with `handler = true`"
        )));
    }
    Ok(threads)
}

/// Attaches XDP, and starts the threads that need the workers to be running.
fn go_live(
    running: &mut GatewayThreads,
    backend_threads: Vec<BackendThread>,
    socket: Option<&Path>,
    control: &Control,
    shutdown: &Shutdown,
) -> Result<()> {
    for thread in backend_threads {
        running.backend_threads.push(thread.spawn(shutdown)?);
    }
    control.attach()?;

    let links = control.clone();
    running.periodic_threads.push(PeriodicThread::start("links", shutdown, move || links.follow_links())?);
    let logger = control.clone();
    let mut drop_log = DropLog::default();
    running
        .periodic_threads
        .push(PeriodicThread::start("reporter", shutdown, move || logger.log_changes(&mut drop_log))?);
    if let Some(spool) = &running.spool {
        running.periodic_threads.push(spool::watch(spool, shutdown)?);
    }
    running.server = socket.map(|socket| ControlServer::start(socket, control.clone())).transpose()?;
    Ok(())
}
