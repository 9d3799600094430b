//! Follows the route to a UDP server, and probes it.

use super::context::ServerHandle;
use super::health::{Aspect, Condition, Health};
use super::path::{self, PathFault, ServerPath};
use crate::backend::servers::config::{Check, ServerOptions};
use crate::backend::servers::egress::{Outlet, UdpOutlet};
use crate::backend::servers::url::ServerUrl;
use crate::clock::Clock;
use crate::host::{Interfaces, ProbeSockets};
use crate::thread::lock;
use floodway_engine::forward::{Evidence, Liveness, LivenessVerdict, ServerActivity, SourceAddress};
use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const TICK: Duration = Duration::from_millis(10);
const ROUTE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a next hop may take to answer.
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(500);
/// Between two pings of the path's full size. A router that cannot pass one tells the kernel the true MTU. What it says
/// of a forwarded message would go to the terminal, or to no socket.
const MTU_INTERVAL: Duration = Duration::from_secs(1);

/// Of all backends' servers, as a host limits its ICMP errors for the gateway as a whole.
static REFUSALS: AtomicUsize = AtomicUsize::new(0);

/// One server's part of [`REFUSALS`].
#[derive(Default)]
struct RefusalCount(usize);

impl RefusalCount {
    /// Gives the sum.
    fn set(&mut self, count: usize) -> usize {
        REFUSALS.fetch_add(count, Relaxed);
        let old = std::mem::replace(&mut self.0, count);
        REFUSALS.fetch_sub(old, Relaxed) - old
    }
}

impl Drop for RefusalCount {
    fn drop(&mut self) {
        self.set(0);
    }
}

pub(in crate::backend::servers) struct UdpProber {
    sockets: ProbeSockets,
    liveness: Liveness,
    refusals: RefusalCount,
    /// What the check sends, or else nothing: an empty datagram.
    payload: Vec<u8>,
    clock: Clock,
    next_mtu_probe: Instant,
}

impl UdpProber {
    pub(in crate::backend::servers) fn open(url: &ServerUrl, options: &ServerOptions) -> io::Result<Self> {
        let address = url.udp_address().expect("it is a UDP server");
        let ports = url.ports(&options.udp_ports);
        Ok(Self {
            sockets: ProbeSockets::open(address, &ports, options.listen.is_none())?,
            liveness: Liveness::new(&ports),
            refusals: RefusalCount::default(),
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
        let refusals = self.refusals.set(self.liveness.refusals());
        for port in Vec::from_iter(self.liveness.ports_to_probe(is_up, refusals, self.clock.now())) {
            self.note(self.sockets.probe(port, &self.payload));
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

    /// Why the server is down, if that is its `verdict`.
    pub(in crate::backend::servers) fn cause(&self, verdict: LivenessVerdict) -> Option<String> {
        match verdict {
            LivenessVerdict::Unknown | LivenessVerdict::Alive => None,
            LivenessVerdict::PortClosed => self.describe_closed_ports(),
            LivenessVerdict::HostUnreachable => Some("ICMP says that it cannot be reached".into()),
            LivenessVerdict::HostSilent => Some(
                "it has stopped answering pings; if only a firewall has changed, run `floodway resume --server`".into(),
            ),
        }
    }

    pub(in crate::backend::servers) fn describe_closed_ports(&self) -> Option<String> {
        let ports = Vec::from_iter(self.liveness.closed_ports().iter().map(u16::to_string)).join(" or ");
        (!ports.is_empty()).then(|| format!("nothing listens on its port {ports}, or its firewall refuses this host"))
    }
}

fn tell_outlet(server: &ServerHandle, change: impl FnOnce(&mut UdpOutlet) + Send + 'static) {
    server.tell(|member, _| {
        if let Outlet::Udp(outlet) = &mut member.server.outlet {
            change(outlet);
        }
    });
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
            if path.reply_ports == 0 && self.source == SourceAddress::Terminal {
                tracing::warn!(
                    "{:?}: {} is reached by the kernel, on an interface without XDP, so any replies from it keep its own \
                     address; if that is an Ethernet interface, restart floodway",
                    context.name,
                    self.server.url
                );
            } else if path.udp.link.is_none() {
                tracing::info!("{:?}: {} is sent to by the kernel, not by AF_XDP", context.name, self.server.url);
            }
        }
        let prober = match self.current.take() {
            Some((old, prober)) if old.udp.source == path.udp.source => prober,
            _ => UdpProber::open(&self.server.url, &context.options)
                .map_err(|error| format!("it cannot be probed: {error}"))?,
        };
        self.current = Some((path, prober));
        tell_outlet(self.server, move |outlet| outlet.set_path(path.udp));
        Ok(())
    }
}

/// Works until the server is removed.
pub(super) async fn follow(server: &ServerHandle, source: SourceAddress, activity: &ServerActivity, health: &Health) {
    let options = &server.context.options;
    let address = server.url.probed(&options.udp_ports).expect("it is a UDP server");
    let of_check = if let Some(Check::Send(_) | Check::Preset(_)) = options.check {
        Evidence::Answer(address.port())
    } else {
        Evidence::HostLives
    };
    let mut checks_passed = health.checks_passed.subscribe();
    let mut route = RouteFollower { server, address, source, current: None, unresolved_since: None };
    let mut next_route_check = Instant::now();
    let mut closed_ports = Vec::new();
    while !server.is_removed.load(Relaxed) {
        if Instant::now() >= next_route_check
            && let Some(condition) = route.follow(&lock(&server.context.interfaces))
        {
            health.set(Aspect::Path, condition);
            next_route_check = Instant::now() + ROUTE_INTERVAL;
        }
        if let Some((path, prober)) = &mut route.current {
            for evidence in activity.take() {
                health.has_replied.fetch_or(matches!(evidence, Evidence::Answer(_)), Relaxed);
                prober.note([evidence]);
            }
            prober.note(server.is_vouched_for.swap(false, Relaxed).then_some(Evidence::HostLives));
            prober.note(checks_passed.borrow_and_update().has_changed().then_some(of_check));
            let condition = match prober.round(health.is_up(), path.udp.mtu) {
                LivenessVerdict::Unknown => Condition::Unknown,
                verdict => prober.cause(verdict).map_or(Condition::Good, Condition::Fault),
            };
            let closed = prober.liveness.closed_ports();
            if std::mem::replace(&mut closed_ports, closed.clone()) != closed {
                tell_outlet(server, |outlet| outlet.closed_ports = closed);
            }
            health.set(Aspect::Service, condition);
        }
        tokio::time::sleep(TICK).await;
    }
}
