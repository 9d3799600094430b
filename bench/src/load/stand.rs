//! Where a load goes: through a forwarder on the testbed, across real interfaces, or to a UDP address.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use floodway_testbed::{BACKEND, Client, End, Host, Load, Sent, Sink, Task, Testbed, pin};

use super::run::Run;
use super::watch::Watcher;
use crate::peers::{Peer, Setting};
use crate::traffic::{FIRST_TERMINAL, HEADERS_SIZE, Traffic};
use crate::{Machine, amount};

/// On the testbed, a backlog has drained when nothing has arrived for this long.
const SILENCE: Duration = Duration::from_millis(250);
/// Elsewhere it takes as long as RFC 2544 waits for stragglers.
pub const STRAGGLERS: Duration = Duration::from_secs(2);
/// The longest that a load waits for the backlog of the one before.
const PATIENCE: Duration = Duration::from_secs(300);
/// In the range set aside for benchmarks.
const FIRST_V6_TERMINAL: Ipv6Addr = Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 1);

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Where to send (by default, a testbed of private network namespaces)")]
pub struct Place {
    /// The forwarders on the testbed, one after another [default: floodway]
    #[arg(long, value_delimiter = ',', conflicts_with = "to")]
    pub through: Vec<Peer>,
    /// The pace of floodway and HTB on the testbed, in messages a second [default: unlimited]
    #[arg(long, value_parser = amount, conflicts_with = "to")]
    pub pace: Option<NonZeroU64>,
    /// Make the testbed's backend a socket that is read at this rate [default: it takes everything]
    #[arg(long, value_parser = amount, conflicts_with = "to")]
    pub backend_rate: Option<NonZeroU64>,
    /// Send to this UDP address instead, and count the answers, which must end as the requests do
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address)]
    pub to: Option<SocketAddr>,
    /// Count what arrives at this address, as the backend, and not answers
    #[arg(long, value_name = "ADDRESS:PORT", value_parser = address, requires = "to", conflicts_with = "send_on")]
    pub listen: Option<SocketAddr>,
    /// Send whole frames on this interface, from any address
    #[arg(long, value_name = "INTERFACE", requires_all = ["to", "receive_on"])]
    pub send_on: Option<String>,
    /// The interface on which those frames come back
    #[arg(long, value_name = "INTERFACE", requires = "send_on")]
    pub receive_on: Option<String>,
    /// Their destination [default: one that nobody has, which a bridge passes on]
    #[arg(long, value_name = "MAC", value_parser = Host::parse_mac, requires = "send_on")]
    pub to_mac: Option<[u8; 6]>,
    /// The first terminal's address [default: 198.18.0.0 or 2001:2::1; from an ordinary socket, the kernel's choice]
    #[arg(long, value_name = "ADDRESS")]
    pub from: Option<IpAddr>,
    /// The gateway's control socket, to chart its idle frames
    #[arg(long, value_name = "PATH", requires = "to")]
    pub socket: Option<PathBuf>,
}

fn address(text: &str) -> Result<SocketAddr> {
    text.parse().context("give an IP address and a port, such as 192.0.2.1:514 or [2001:db8::1]:514")
}

pub enum Route {
    Testbed(Peer),
    Interfaces { out: End, back: End, to: Host },
    Address(Client),
}

pub struct Stand<'a> {
    place: &'a Place,
    pub routes: Vec<(String, Route)>,
    pub names: Vec<String>,
    setting: Setting,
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

impl<'a> Stand<'a> {
    pub fn new(place: &'a Place, traffic: &Traffic, machine: &Machine, duration: Duration) -> Result<Self> {
        let is_socket = place.to.is_some() && place.send_on.is_none();
        let from = place.from.unwrap_or(match (place.to.is_some_and(|to| to.is_ipv6()), is_socket) {
            (false, false) => FIRST_TERMINAL.into(),
            (false, true) => Ipv4Addr::UNSPECIFIED.into(),
            (true, false) => FIRST_V6_TERMINAL.into(),
            (true, true) => Ipv6Addr::UNSPECIFIED.into(),
        });
        ensure!(place.to.is_none_or(|to| to.is_ipv4() == from.is_ipv4()), "--from and --to must be of one IP version");
        ensure!(
            !from.is_unspecified() || traffic.terminals.is_none_or(|terminals| terminals.get() == 1),
            "an ordinary socket sends only from this host's addresses; give the first with --from, or use --send-on"
        );
        ensure!(place.to.is_none() || !traffic.has_config(), "--config is for the testbed, so leave it or --to out");
        let mix = traffic.mix(place.to.map(|to| to.port()), from, if is_socket { 1 } else { 64 })?;
        let mut ports: Vec<u16> = mix.classes.iter().map(|class| class.port).collect();
        ports.sort_unstable();
        ports.dedup();
        let is_one_socket = place.backend_rate.is_some() || place.listen.is_some();
        ensure!(ports.len() == 1 || !is_one_socket, "--backend-rate and --listen take a mix with one port");

        let routes = match (place.to, place.send_on.as_ref().zip(place.receive_on.as_ref())) {
            (None, _) => {
                let peers = if place.through.is_empty() { &[Peer::Floodway] } else { &place.through[..] };
                peers.iter().map(|&peer| (peer.to_string(), Route::Testbed(peer))).collect()
            }
            (Some(to), None) => vec![(to.to_string(), Route::Address(Client::new(to.ip())?))],
            (Some(address), Some((out, back))) => {
                let mut to = Host { mac: place.to_mac.unwrap_or(BACKEND.sink().mac), ..BACKEND.sink() };
                match address.ip() {
                    IpAddr::V4(v4) => to.v4 = v4,
                    IpAddr::V6(v6) => to.v6 = v6,
                }
                let route = Route::Interfaces { out: End::existing(out)?, back: End::existing(back)?, to };
                vec![(format!("{out} to {back}"), route)]
            }
        };
        let cpus = machine.cpus()?;
        let weigh = |of: fn(usize) -> usize| {
            mix.classes.iter().map(|class| class.weight as usize * of(class.size)).sum::<usize>()
        };
        let setting = Setting {
            cpu: cpus.forwarder,
            pace: place.pace.map(NonZeroU64::get),
            ports,
            rules: traffic.rules(&mix)?,
            key: mix.key(&mix.classes[0]),
            frame_size: HEADERS_SIZE + weigh(|size| size) / weigh(|_| 1),
            disk: machine.disk.clone(),
        };
        let count = u32::MAX.into();
        let burst = traffic.burst.map_or(1, NonZeroU64::get);
        let load = Load { duration, count, burst, cpu: Some(cpus.load), ..Load::new(mix.classes) };
        let slowest = place.pace.into_iter().chain(place.backend_rate).min();
        let gaps = slowest.map_or(Duration::ZERO, |rate| Duration::from_secs_f64(4.0 / rate.get() as f64));
        let silence = if place.to.is_some() { STRAGGLERS } else { SILENCE.max(gaps) };
        let names = mix.names;
        let drain = Duration::from_secs(10);
        let has_stragglers = Cell::new(false);
        Ok(Self { place, routes, names, setting, load, drain, silence, has_stragglers, charts: false })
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
    pub fn run(&self, (name, route): &(String, Route), rate: Option<u64>) -> Result<Run> {
        let load = Load { rate, ..self.load.clone() };
        let cpu = self.load.cpu;
        let socket = self.place.socket.as_deref();
        let follow = |sink, task, socket: Option<&Path>| self.follow(name, rate, sink, task, socket);
        let attempt = || match route {
            Route::Testbed(peer) => {
                let testbed = Testbed::new()?;
                let sink = match self.place.backend_rate {
                    Some(rate) => {
                        let rate = rate.get().try_into().unwrap_or(u32::MAX);
                        Sink::slow_backend(&testbed.backend, self.setting.ports[0], rate, cpu)?
                    }
                    None => Sink::start_on(&testbed.backend, cpu)?,
                };
                ensure!(peer.proxy().is_none() || self.place.backend_rate.is_none(), "it takes no --backend-rate");
                let forwarder = peer.start(&testbed, &self.setting)?;
                let to = peer.proxy().or(self.place.backend_rate.map(|_| BACKEND));
                let socket = forwarder.socket().filter(|_| self.charts);
                let run = follow(sink, Load { to, ..load }.start(&testbed.terminals)?, socket.as_deref())?;
                forwarder.stop().map(|()| run)
            }
            Route::Interfaces { out, back, to } => {
                let address = self.place.to.expect("interfaces require it").ip();
                let backends = || self.setting.ports.iter().map(|&port| SocketAddr::new(address, port)).collect();
                let sink = self.after_stragglers(|| Sink::on_the_way_to(back, backends(), cpu))?;
                follow(sink, Load { to: Some(*to), ..load }.start(out)?, socket)
            }
            Route::Address(client) => {
                let sink = self.after_stragglers(|| match self.place.listen {
                    Some(address) => Sink::on_socket(listen(address)?, false, cpu),
                    None => Sink::on_socket(client.socket()?, true, cpu),
                })?;
                follow(sink, load.start_from(client)?, socket)
            }
        };
        let run = attempt().with_context(|| format!("cannot measure {name}"))?;
        let remedy = match route {
            Route::Testbed(_) => "lengthen --duration, and see that the config serves this mix",
            Route::Interfaces { .. } => "check the cables, --to-mac, and that the gateway forwards from --from to --to",
            Route::Address(_) => "if the service does not echo, stand in for it behind the gateway with --listen",
        };
        let sent = run.sum(|class| class.sent);
        let damaged = run.sum(|class| class.damaged);
        ensure!(run.sum(|class| class.delivered) + damaged > 0, "none of {sent} messages to {name} arrived; {remedy}");
        self.has_stragglers.set(run.sum(|class| class.lost) > 0);
        Ok(run)
    }

    /// Opens a sink once the last load's backlog has gone, which would otherwise hold up the next load's messages.
    fn after_stragglers(&self, open: impl Fn() -> Result<Sink>) -> Result<Sink> {
        if self.has_stragglers.get() {
            let sink = open()?.with_stragglers();
            let began = Instant::now();
            let mut watcher = Watcher::new("the last load's backlog".into(), PATIENCE, &sink, None)?;
            watcher.until(|_, silent| silent >= STRAGGLERS || began.elapsed() >= PATIENCE)?;
            watcher.finish()?;
            ensure!(
                began.elapsed() < PATIENCE,
                "messages still arrive {} s after the last load; send less, and see that nobody else sends there",
                PATIENCE.as_secs()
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
        task: Task<Sent>,
        socket: Option<&Path>,
    ) -> Result<Run> {
        let &Self { load: Load { cpu, duration, .. }, drain, silence, .. } = self;
        let watch = || {
            // The forwarder's core is left to it.
            cpu.map_or(Ok(()), pin)?;
            let what = rate.map_or(format!("{name}, flat out"), |rate| format!("{name}, {rate}/s"));
            let mut watcher = Watcher::new(what, duration, &sink, socket)?;
            watcher.until(|_, _| task.is_finished())?;
            let sent = task.wait()?;
            let ended = Instant::now();
            watcher
                .until(|arrived, silent| arrived >= sent.total() || silent >= silence || ended.elapsed() >= drain)?;
            anyhow::Ok((sent, watcher.finish()?))
        };
        let (sent, watched) = std::thread::scope(|scope| scope.spawn(watch).join().expect("watching does not panic"))?;
        Ok(Run::new(&self.names, rate, &sent, &sink.finish()?, watched))
    }
}

fn listen(address: SocketAddr) -> Result<UdpSocket> {
    UdpSocket::bind(address).with_context(|| {
        format!("cannot listen on {address}, which must be this host's and free, and below port 1024 takes root")
    })
}
