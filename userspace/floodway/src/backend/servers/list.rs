//! A running backend's list of servers: starting it, and changing it.

mod host_watch;
mod outlets;

use super::config::ServersConfig;
use super::egress::{ListEntry, Server, ServerId, ServersEgress};
use super::monitor::{self, BackendContext, ServerHandle, XdpForwarding, loop_fault, tls_connector};
use super::url::ServerUrl;
use crate::backend::{BackendSetup, BackendThread, ServerControl};
use crate::host::Interfaces;
use crate::thread::{lock, runtime};
use crate::transport::{BackendChannel, ToBackend};
use crate::{Error, Result};
use floodway_engine::Rate;
use floodway_engine::forward::{ReplySource, ServerState};
use host_watch::HostWatch;
use outlets::{NewServer, OutletFactory};
use std::any::Any;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_rustls::TlsConnector;

/// How long the connections get to close in order when the gateway stops.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(300);

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

struct RunningServer {
    handle: Arc<ServerHandle>,
    replies: Option<ReplySource>,
}

struct ServerList {
    context: Arc<BackendContext>,
    factory: OutletFactory,
    servers: Vec<RunningServer>,
    next_id: ServerId,
    /// A reload reads the certificates again, for the connections that are opened after it.
    tls: watch::Sender<Option<TlsConnector>>,
    /// To the backend's thread.
    tasks: UnboundedSender<Task>,
    worker_count: usize,
}

pub(super) fn open(config: &ServersConfig, backend: usize, setup: &mut BackendSetup<'_>) -> Result<()> {
    let settings = &setup.settings.backends[backend];
    let xdp = setup.steering.map(|steering| {
        let maps = steering.program.forwarding_maps().map_err(Error::cannot("open XDP's maps"))?;
        Ok::<_, Error>(XdpForwarding { maps, interfaces: steering.interfaces() })
    });
    let context = Arc::new(BackendContext {
        backend,
        name: settings.name.clone(),
        frames: settings.frames,
        priorities: settings.priorities.len(),
        last_passed_check: Mutex::default(),
        options: config.options.clone(),
        xdp: xdp.transpose()?,
        interfaces: Interfaces::open().map_err(Error::cannot("open a netlink socket"))?.into(),
        resent: Mutex::default(),
        workers: setup.workers.clone(),
        owner: setup.owner(backend),
    });
    let factory = OutletFactory::new(&context.options, &settings.to, setup.settings.backends.len())?;
    let channel = context.new_channel();
    let egress = ServersEgress::new(backend, context.options.balance, factory.flow_sockets.clone(), channel.clone());
    setup.add_egress(context.owner, backend, egress);

    let host_watch = HostWatch::start(context.clone(), factory.taken_ports.clone())?;
    let (tasks, to_run) = mpsc::unbounded_channel();
    let tls = watch::Sender::new(None);
    let worker_count = setup.plan.cpus.len();
    let mut list = ServerList { context, factory, servers: Vec::new(), next_id: 0, tls, tasks, worker_count };
    list.prepare(config, ServerState::Unknown)?();
    setup.opened.server_controls[backend] = Some(Box::new(list));

    let runtime = runtime()?;
    let until_closed = channel.clone();
    let work = Box::new(move || {
        runtime.block_on(run_tasks(to_run, host_watch, &until_closed));
        // A name may still be being looked up.
        runtime.shutdown_background();
    });
    setup.opened.threads.push(BackendThread { name: settings.name.clone(), channel, work });
    Ok(())
}

async fn run_tasks(mut to_run: UnboundedReceiver<Task>, host_watch: Option<HostWatch>, channel: &BackendChannel) {
    let mut tasks = JoinSet::new();
    if let Some(host_watch) = host_watch {
        tasks.spawn(host_watch.run());
    }
    let mut nothing = ToBackend::default();
    loop {
        tokio::select! {
            Some(task) = to_run.recv() => drop(tasks.spawn(task)),
            Some(ended) = tasks.join_next() => ended.expect("a server's task does not panic"),
            _ = std::future::poll_fn(|context| channel.poll_take(context, &mut nothing)) => break,
        }
    }
    let _ = tokio::time::timeout(CLOSE_TIMEOUT, tasks.join_all()).await;
}

impl ServerList {
    /// Does all that can fail, and gives what puts a list in force. New servers start in `state`.
    fn prepare<'a>(&'a mut self, config: &ServersConfig, state: ServerState) -> Result<impl FnOnce() + use<'a>> {
        let tls = tls_connector(&config.options.tls, &config.servers)?;
        let mut added = Vec::new();
        for url in config.servers.iter().filter(|&url| self.servers.iter().all(|old| old.handle.url != *url)) {
            self.refuse_loop(url)?;
            let context = self.context.clone();
            let handle = Arc::new(ServerHandle {
                id: self.next_id,
                url: url.clone(),
                context,
                is_removed: false.into(),
                is_vouched_for: false.into(),
            });
            self.next_id += 1;
            added.push(self.factory.make(handle, state, config.servers.len())?);
        }
        let urls = config.servers.clone();
        Ok(move || {
            self.tls.send_replace(tls);
            self.replace(&urls, added);
        })
    }

    fn refuse_loop(&self, url: &ServerUrl) -> Result<()> {
        let route = url.udp_address().and_then(|address| lock(&self.context.interfaces).route_to(address).ok());
        match route.and_then(|route| loop_fault(url, &route, &self.context.options)) {
            Some(fault) => {
                Err(Error::Config(format!("the backend {:?} cannot forward to {url}: {fault}", self.context.name)))
            }
            None => Ok(()),
        }
    }

    fn replace(&mut self, urls: &[ServerUrl], mut added: Vec<NewServer>) {
        for RunningServer { handle, replies } in self.servers.extract_if(.., |old| !urls.contains(&old.handle.url)) {
            handle.is_removed.store(true, Relaxed);
            if let Some((xdp, replies)) = self.context.xdp.as_ref().zip(replies) {
                xdp.maps.remove_server(replies.address, &replies.ports);
            }
        }
        let mut entries = Vec::new();
        let mut tasks: Vec<Task> = Vec::new();
        for url in urls {
            if let Some(new) = added.extract_if(.., |new| new.handle.url == *url).next() {
                let NewServer { handle, member, activity, replies } = new;
                entries.push(ListEntry::New(member));
                tasks.push(Box::pin(monitor::watch(handle.clone(), activity, self.tls.subscribe())));
                self.servers.push(RunningServer { handle, replies });
            } else {
                let mut kept = self.servers.iter().filter(|old| old.handle.url == *url);
                entries.extend(kept.next().map(|old| ListEntry::Kept(old.handle.id)));
            }
        }
        let backend = self.context.backend;
        let sources = Vec::from_iter(self.servers.iter().filter_map(|server| server.replies.clone()));
        for worker in 0..self.worker_count {
            let sources = sources.clone();
            self.context.workers.send(worker, move |worker| worker.pipeline.set_reply_sources(backend, &sources));
        }
        self.context.tell(|egress, now| egress.set_list(entries, now));
        // Only now, or the worker would hear of a server that it does not have. The thread ends only with the gateway.
        tasks.into_iter().for_each(|task| drop(self.tasks.send(task)));
    }

    fn find(&self, name: &str) -> Result<&ServerHandle> {
        let handles = || self.servers.iter().map(|server| &*server.handle);
        match Vec::from_iter(handles().filter(|handle| handle.url.answers_to(name)))[..] {
            [only] => Ok(only),
            _ => {
                let urls = Vec::from_iter(handles().map(|handle| handle.url.to_string()));
                Err(Error::Failure(format!("{name:?} does not name one server; use one of {urls:?}")))
            }
        }
    }
}

impl ServerControl for ServerList {
    fn prepare_reload<'a>(&'a mut self, kind: &'a dyn Any) -> Result<Box<dyn FnOnce() + 'a>> {
        let config = kind.downcast_ref().expect("a reload cannot change a backend's kind");
        // A new server's terminals stay where they are until it is up.
        Ok(Box::new(self.prepare(config, ServerState::Down)?))
    }

    fn set_paused(&self, server: &str, is_paused: bool) -> Result<String> {
        let server = self.find(server)?;
        server.is_vouched_for.store(!is_paused, Relaxed);
        server.tell(move |member, now| member.set_paused(is_paused, now));
        Ok(server.url.to_string())
    }

    fn set_rate(&self, server: &str, rate: Rate) -> Result<String> {
        let server = self.find(server)?;
        server.tell(move |member, _| Server::set_own_rate(member, rate));
        Ok(server.url.to_string())
    }

    fn reset_rates(&self) {
        self.context.tell(|egress, _| egress.reset_rates());
    }
}
