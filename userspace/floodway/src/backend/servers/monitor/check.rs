//! The `check` of a server.

use super::context::ServerHandle;
use super::health::{Aspect, Condition, Health};
use crate::backend::servers::config::Check;
use crate::backend::servers::url::ServerUrl;
use crate::thread::lock;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, sleep_until, timeout};

/// It is also how long a check may take.
const INTERVAL: Duration = Duration::from_secs(1);
/// A datagram may simply be lost, so one failure is not enough.
const FAILURES: u32 = 2;

pub(in crate::backend::servers) struct Checker<'a> {
    check: &'a Check,
    url: &'a ServerUrl,
    udp_ports: &'a [u16],
    /// It is kept while it gets answers, as some servers remember every port that has asked.
    socket: Option<UdpSocket>,
}

impl<'a> Checker<'a> {
    pub(in crate::backend::servers) fn new(check: &'a Check, url: &'a ServerUrl, udp_ports: &'a [u16]) -> Self {
        Self { check, url, udp_ports, socket: None }
    }

    /// Says what failed.
    pub(in crate::backend::servers) async fn run(&mut self) -> Result<(), String> {
        let check = self.check;
        let attempt = async {
            match check {
                Check::Tcp(port) => TcpStream::connect((self.url.host.as_str(), *port)).await.map(drop),
                Check::Send(request) => self.exchange(request).await,
                Check::Preset(check) => self.exchange(&check.request(fastrand::u64(..))).await,
            }
        };
        let what = match check {
            Check::Tcp(port) => format!("its check of TCP port {port}"),
            Check::Send(_) => "its check".into(),
            Check::Preset(_) => "the preset's check".into(),
        };
        match timeout(INTERVAL, attempt).await {
            Ok(outcome) => outcome.map_err(|error| format!("{what} fails: {error}")),
            Err(_) => Err(format!("{what} gets no answer")),
        }
    }

    async fn exchange(&mut self, request: &[u8]) -> io::Result<()> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => self.connect().await?,
        };
        // A second answer to the last request must not pass for one to this.
        while socket.try_recv(&mut [0]).is_ok() {}
        socket.send(request).await?;
        socket.recv(&mut [0]).await?;
        self.socket = Some(socket);
        Ok(())
    }

    async fn connect(&self) -> io::Result<UdpSocket> {
        let server = self.url.probed(self.udp_ports).expect("only a UDP server has such a check");
        let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(server).await.map(|()| socket)
    }
}

/// Whether some server of the backend answers its check now.
fn is_answered_by_any(server: &ServerHandle) -> bool {
    lock(&server.context.last_passed_check).is_some_and(|time| time.elapsed() < INTERVAL * (FAILURES + 1))
}

pub(super) async fn repeat(server: &ServerHandle, health: &Health) -> ! {
    let options = &server.context.options;
    let Some(check) = &options.check else { std::future::pending::<!>().await };
    let mut checker = Checker::new(check, &server.url, &options.udp_ports);
    // A server that has never passed gets no benefit of the doubt.
    let mut failures = FAILURES;
    let mut has_passed = false;
    loop {
        let next = Instant::now() + INTERVAL;
        let outcome = checker.run().await;
        let has_replied = health.has_replied.swap(false, Relaxed);
        // Nobody has chosen a preset's check, so it may be one that this server ignores.
        let is_excused =
            matches!(check, Check::Preset(_)) && (has_replied || !(has_passed || is_answered_by_any(server)));
        match outcome {
            Err(cause) if !is_excused => {
                failures = FAILURES.min(failures + 1);
                if failures == FAILURES {
                    health.set(Aspect::Check, Condition::Fault(cause));
                }
            }
            _ => {
                failures = 0;
                health.set(Aspect::Check, Condition::Good);
                if outcome.is_ok() {
                    has_passed = true;
                    *lock(&server.context.last_passed_check) = Some(Instant::now());
                    health.checks_passed.send_replace(());
                }
            }
        }
        sleep_until(next).await;
    }
}
