//! Running one load: setting up its path, sending, and waiting for the backlog to drain.

use std::cell::Cell;
use std::net::{SocketAddr, UdpSocket};
use std::num::NonZeroU64;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodway_testbed::{BACKEND, Load, SendReport, Sink, Task, Testbed, pin};

use super::monitor::LoadMonitor;
use super::target::{LoadPath, PathKind, TargetOptions};
use crate::options::MachineOptions;
use crate::peers::{ForwarderConfig, Peer};
use crate::results::LoadResult;
use crate::traffic::{HEADERS_SIZE, TrafficOptions};

/// On the testbed, a backlog has drained when nothing has arrived for this long.
const SILENCE: Duration = Duration::from_millis(250);
/// Elsewhere it takes as long as RFC 2544 waits for stragglers.
pub const STRAGGLER_WAIT: Duration = Duration::from_secs(2);
/// The longest that a load waits for the backlog of the one before.
const BACKLOG_TIMEOUT: Duration = Duration::from_secs(300);

pub struct LoadRunner<'a> {
    target: &'a TargetOptions,
    pub paths: Vec<LoadPath>,
    pub names: Vec<String>,
    forwarder_config: ForwarderConfig,
    load: Load,
    /// A message that has not arrived this long after the load's end is lost.
    pub drain: Duration,
    /// Or if none at all has arrived for this long.
    pub silence: Duration,
    /// Off the testbed, what the last load lost may still be on its way.
    has_stragglers: Cell<bool>,
    /// Whether to ask floodway on the testbed for its idle frames, which costs it a little.
    pub charts: bool,
}

impl<'a> LoadRunner<'a> {
    pub fn new(
        target: &'a TargetOptions,
        traffic: &TrafficOptions,
        machine: &MachineOptions,
        duration: Duration,
    ) -> Result<Self> {
        let from = target.first_terminal();
        ensure!(target.to.is_none_or(|to| to.is_ipv4() == from.is_ipv4()), "--from and --to must be of one IP version");
        ensure!(
            !from.is_unspecified() || traffic.terminals.is_none_or(|terminals| terminals.get() == 1),
            "an ordinary socket sends only from this host's addresses; give the first with --from, or use --send-on"
        );
        ensure!(target.to.is_none() || !traffic.has_config(), "--config is for the testbed, so leave it or --to out");
        let usual_terminals = if target.is_socket() { 1 } else { 64 };
        let mix = traffic.mix(target.to.map(|to| to.port()), from, usual_terminals)?;
        let mut ports: Vec<u16> = mix.classes.iter().map(|class| class.port).collect();
        ports.sort_unstable();
        ports.dedup();
        let is_one_socket = target.backend_rate.is_some() || target.listen.is_some();
        ensure!(ports.len() == 1 || !is_one_socket, "--backend-rate and --listen take a mix with one port");

        let paths = target.paths()?;
        let cpus = machine.cpus()?;
        let total_weight: usize = mix.classes.iter().map(|class| class.weight as usize).sum();
        let total_size: usize = mix.classes.iter().map(|class| class.weight as usize * class.size).sum();
        let forwarder_config = ForwarderConfig {
            cpu: cpus.forwarder,
            pace: target.pace.map(NonZeroU64::get),
            ports,
            rules: traffic.rules(&mix)?,
            key: mix.key(&mix.classes[0]),
            frame_size: HEADERS_SIZE + total_size / total_weight,
            disk: machine.disk.clone(),
        };
        let count = u32::MAX.into();
        let burst = traffic.burst.map_or(1, NonZeroU64::get);
        let load = Load { duration, count, burst, cpu: Some(cpus.load), ..Load::new(mix.classes) };
        let slowest = target.pace.into_iter().chain(target.backend_rate).min();
        let gaps = slowest.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(4.0 / rate.get() as f64));
        let silence = if target.to.is_some() { STRAGGLER_WAIT } else { SILENCE.max(gaps) };
        let names = mix.names;
        let drain = Duration::from_secs(10);
        let has_stragglers = Cell::new(false);
        Ok(Self { target, paths, names, forwarder_config, load, drain, silence, has_stragglers, charts: false })
    }

    /// A load of one burst has no rate to speak of.
    pub fn check_rate(&self, rate: u64) -> Result<()> {
        let Load { burst, duration, .. } = self.load;
        ensure!(
            burst == 1 || (burst as f64) < rate as f64 * duration.as_secs_f64(),
            "at {rate} a second one burst is the whole load; lower --burst, or lengthen --duration"
        );
        Ok(())
    }

    /// One load at `rate`, or flat out. On the testbed, all is made anew for each.
    pub fn run(&self, LoadPath { name, kind }: &LoadPath, rate: Option<u64>) -> Result<LoadResult> {
        let load = Load { rate, ..self.load.clone() };
        let cpu = self.load.cpu;
        let socket = self.target.socket.as_deref();
        let follow = |sink, task| self.follow(name, rate, sink, task, socket);
        let attempt = || match kind {
            PathKind::Testbed(peer) => self.run_on_testbed(name, *peer, load),
            PathKind::Interfaces { out, back, to } => {
                let address = self.target.to.expect("interfaces require it").ip();
                let backends =
                    || self.forwarder_config.ports.iter().map(|&port| SocketAddr::new(address, port)).collect();
                let sink = self.after_stragglers(|| Sink::on_the_way_to(back, backends(), cpu))?;
                follow(sink, Load { to: Some(*to), ..load }.start(out)?)
            }
            PathKind::Address(client) => {
                let sink = self.after_stragglers(|| match self.target.listen {
                    Some(address) => Sink::on_socket(listen(address)?, false, cpu),
                    None => Sink::on_socket(client.socket()?, true, cpu),
                })?;
                follow(sink, load.start_from(client)?)
            }
        };
        let run = attempt().with_context(|| format!("cannot measure {name}"))?;
        let remedy = match kind {
            PathKind::Testbed(_) => "lengthen --duration, and see that the config serves this mix",
            PathKind::Interfaces { .. } => {
                "check the cables, --to-mac, and that the gateway forwards from --from to --to"
            }
            PathKind::Address(_) => "if the service does not echo, stand in for it behind the gateway with --listen",
        };
        let sent = run.sum(|class| class.sent);
        let damaged = run.sum(|class| class.damaged);
        ensure!(run.sum(|class| class.delivered) + damaged > 0, "none of {sent} messages to {name} arrived; {remedy}");
        self.has_stragglers.set(run.sum(|class| class.lost) > 0);
        Ok(run)
    }

    fn run_on_testbed(&self, name: &str, peer: Peer, load: Load) -> Result<LoadResult> {
        let Load { rate, cpu, .. } = load;
        let backend_rate = self.target.backend_rate;
        let testbed = Testbed::new()?;
        let sink = match backend_rate {
            Some(backend_rate) => {
                let backend_rate = backend_rate.get().try_into().unwrap_or(u32::MAX);
                Sink::slow_backend(&testbed.backend, self.forwarder_config.ports[0], backend_rate, cpu)?
            }
            None => Sink::start_on(&testbed.backend, cpu)?,
        };
        ensure!(peer.proxy().is_none() || backend_rate.is_none(), "it takes no --backend-rate");
        let forwarder = peer.start(&testbed, &self.forwarder_config)?;
        let to = peer.proxy().or(backend_rate.map(|_| BACKEND));
        let socket = forwarder.socket().filter(|_| self.charts);
        let task = Load { to, ..load }.start(&testbed.terminals)?;
        let result = self.follow(name, rate, sink, task, socket.as_deref())?;
        forwarder.stop()?;
        Ok(result)
    }

    /// Opens a sink once the last load's backlog has gone, which would otherwise hold up the next load's messages.
    fn after_stragglers(&self, open: impl Fn() -> Result<Sink>) -> Result<Sink> {
        if self.has_stragglers.get() {
            let sink = open()?.with_stragglers();
            let began = Instant::now();
            let mut monitor = LoadMonitor::new("the last load's backlog".into(), BACKLOG_TIMEOUT, &sink, None)?;
            monitor.until(|_, silent| silent >= STRAGGLER_WAIT || began.elapsed() >= BACKLOG_TIMEOUT)?;
            monitor.finish()?;
            ensure!(
                began.elapsed() < BACKLOG_TIMEOUT,
                "messages still arrive {} s after the last load; send less, and see that nobody else sends there",
                BACKLOG_TIMEOUT.as_secs()
            );
            sink.finish()?;
        }
        open()
    }

    fn follow(
        &self,
        name: &str,
        rate: Option<u64>,
        sink: Sink,
        task: Task<SendReport>,
        socket: Option<&Path>,
    ) -> Result<LoadResult> {
        let &Self { load: Load { cpu, duration, .. }, drain, silence, .. } = self;
        let watch = || {
            // The forwarder's core is left to it.
            cpu.map_or(Ok(()), pin)?;
            let what = rate.map_or(format!("{name}, flat out"), |rate| format!("{name}, {rate}/s"));
            let mut monitor = LoadMonitor::new(what, duration, &sink, socket)?;
            monitor.until(|_, _| task.is_finished())?;
            let sent = task.wait()?;
            let ended = Instant::now();
            monitor
                .until(|arrived, silent| arrived >= sent.total() || silent >= silence || ended.elapsed() >= drain)?;
            anyhow::Ok((sent, monitor.finish()?))
        };
        let (sent, observations) =
            std::thread::scope(|scope| scope.spawn(watch).join().expect("watching does not panic"))?;
        Ok(LoadResult::new(&self.names, rate, &sent, &sink.finish()?, observations))
    }
}

fn listen(address: SocketAddr) -> Result<UdpSocket> {
    UdpSocket::bind(address).with_context(|| {
        format!("cannot listen on {address}, which must be this host's and free, and below port 1024 takes root")
    })
}
