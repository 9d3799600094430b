//! Follows the route to a UDP server, and probes it.

use super::context::ServerHandle;
use super::health::{Aspect, Condition, Health};
use super::path::{self, PathFault, ServerPath};
use crate::backend::servers::config::{Check, ServerOptions};
use crate::backend::servers::egress::Outlet;
use crate::clock::Clock;
use crate::host::{Interfaces, ProbeSockets};
use floodway_engine::forward::{Evidence, Liveness, LivenessVerdict, ServerActivity, SourceAddress};
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);
const ROUTE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a next hop may take to answer.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(500);
/// Between two pings of the path's full size. A router that cannot pass one tells the kernel the true MTU. What it says
/// of a forwarded message would go to the terminal, or to no socket.
const MTU_INTERVAL: Duration = Duration::from_secs(1);

/// Why a server is down, if it is.
pub(in crate::backend::servers) fn describe_verdict(verdict: LivenessVerdict, port: u16) -> Option<String> {
    match verdict {
        LivenessVerdict::Unknown | LivenessVerdict::Alive => None,
        LivenessVerdict::PortClosed => {
            Some(format!("nothing listens on its port {port}, or its firewall refuses this host"))
        }
        LivenessVerdict::HostUnreachable => Some("ICMP says that it cannot be reached".into()),
        LivenessVerdict::HostSilent => Some("it has stopped answering pings".into()),
    }
}

pub(in crate::backend::servers) struct UdpProber {
    sockets: ProbeSockets,
    liveness: Liveness,
    /// What the check sends, or else nothing: an empty datagram.
    payload: Vec<u8>,
    clock: Clock,
    next_mtu_probe: Instant,
}

impl UdpProber {
    pub(in crate::backend::servers) fn open(server: SocketAddr, options: &ServerOptions) -> io::Result<Self> {
        Ok(Self {
            sockets: ProbeSockets::open(server, options.listen.is_none())?,
            liveness: Liveness::default(),
            payload: if let Some(Check::Send(request)) = &options.check { request.clone() } else { Vec::new() },
            clock: Clock::new(),
            next_mtu_probe: Instant::now(),
        })
    }

    fn note(&mut self, evidence: impl IntoIterator<Item = Evidence>) {
        let now = self.clock.now();
        evidence.into_iter().for_each(|evidence| self.liveness.note(evidence, now));
    }

    /// Call it every few milliseconds.
    pub(in crate::backend::servers) fn round(&mut self, is_up: bool, mtu: u32) -> LivenessVerdict {
        self.note(self.sockets.receive());
        if self.liveness.should_probe(is_up, self.clock.now()) {
            self.note(self.sockets.probe(&self.payload));
        }
        if self.liveness.should_ping(self.clock.now()) {
            self.sockets.ping(None);
            if Instant::now() >= self.next_mtu_probe {
                self.next_mtu_probe = Instant::now() + MTU_INTERVAL;
                self.sockets.ping(Some(mtu.min(u16::MAX.into()) as usize));
            }
        }
        self.liveness.verdict(self.clock.now())
    }
}

struct RouteFollower<'a> {
    server: &'a ServerHandle,
    address: SocketAddr,
    source: SourceAddress,
    /// The last one that worked, and the prober that was opened for its source address.
    current: Option<(ServerPath, UdpProber)>,
    unresolved_since: Option<Instant>,
}

impl RouteFollower<'_> {
    /// Says nothing while a next hop still has time to answer.
    fn follow(&mut self, interfaces: &Interfaces) -> Option<Condition> {
        let outcome = match path::find(interfaces, &self.server.url, &self.server.context) {
            Ok(path) => self.take(path),
            Err(PathFault::Other(cause)) => Err(cause),
            Err(PathFault::Unresolved(next_hop)) => {
                let is_late = self.unresolved_since.get_or_insert_with(Instant::now).elapsed() >= RESOLVE_TIMEOUT;
                let protocol = if next_hop.is_ipv4() { "ARP" } else { "neighbour discovery" };
                return is_late.then(|| Condition::Fault(format!("{next_hop} does not answer {protocol}")));
            }
        };
        self.unresolved_since = None;
        Some(outcome.map_or_else(Condition::Fault, |()| Condition::Good))
    }

    /// Tells XDP and the worker of a path, if it is new.
    fn take(&mut self, path: ServerPath) -> Result<(), String> {
        let context = &self.server.context;
        if self.current.as_ref().is_some_and(|(current, _)| *current == path) {
            return Ok(());
        }
        if let Some(xdp) = &context.xdp {
            let ports = self.server.url.ports(&context.options.udp_ports);
            let told = xdp.maps.set_server(self.address.ip(), &ports, self.source, path.reply_ports);
            told.map_err(|error| format!("XDP cannot be told of it: {error}"))?;
            if path.udp.link.is_none() {
                tracing::info!("{:?}: {} is sent to by the kernel, not by AF_XDP", context.name, self.server.url);
            }
        }
        let prober = match self.current.take() {
            Some((old, prober)) if old.udp.source == path.udp.source => prober,
            _ => UdpProber::open(self.address, &context.options)
                .map_err(|error| format!("it cannot be probed: {error}"))?,
        };
        self.current = Some((path, prober));
        self.server.tell(move |member, _| {
            if let Outlet::Udp(outlet) = &mut member.server.outlet {
                outlet.set_path(path.udp);
            }
        });
        Ok(())
    }
}

/// Works until the server is removed.
pub(super) async fn follow(server: &ServerHandle, source: SourceAddress, activity: &ServerActivity, health: &Health) {
    let options = &server.context.options;
    let address = server.url.probed(&options.udp_ports).expect("it is a UDP server");
    let of_check = if let Some(Check::Send(_)) = options.check { Evidence::Answer } else { Evidence::HostLives };
    let mut checks_passed = health.checks_passed.subscribe();
    let mut route = RouteFollower { server, address, source, current: None, unresolved_since: None };
    let mut next_route_check = Instant::now();
    while !server.is_removed.load(Relaxed) {
        if Instant::now() >= next_route_check {
            let condition = match Interfaces::open() {
                Ok(interfaces) => route.follow(&interfaces),
                Err(error) => Some(Condition::Fault(format!("its route cannot be looked up: {error}"))),
            };
            if let Some(condition) = condition {
                health.set(Aspect::Path, condition);
                next_route_check = Instant::now() + ROUTE_INTERVAL;
            }
        }
        if let Some((path, prober)) = &mut route.current {
            let flags = [
                (&activity.was_sent_to, Evidence::Request),
                (&activity.has_answered, Evidence::Answer),
                (&activity.has_refused, Evidence::PortUnreachable),
            ];
            prober.note(flags.into_iter().filter(|(flag, _)| flag.swap(false, Relaxed)).map(|(_, evidence)| evidence));
            prober.note(checks_passed.borrow_and_update().has_changed().then_some(of_check));
            let condition = match prober.round(health.is_up(), path.udp.mtu) {
                LivenessVerdict::Unknown => Condition::Unknown,
                verdict => describe_verdict(verdict, address.port()).map_or(Condition::Good, Condition::Fault),
            };
            health.set(Aspect::Service, condition);
        }
        tokio::time::sleep(TICK).await;
    }
}
