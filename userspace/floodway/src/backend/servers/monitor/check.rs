//! The `check` of a server.

use super::context::ServerHandle;
use super::health::{Aspect, Condition, Health};
use crate::backend::servers::config::Check;
use crate::backend::servers::url::ServerUrl;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{Instant, sleep_until, timeout};

/// It is also how long a check may take.
const INTERVAL: Duration = Duration::from_secs(1);
/// A datagram may simply be lost, so one failure is not enough.
const FAILURES: u32 = 2;

async fn exchange(url: &ServerUrl, udp_ports: &[u16], request: &[u8]) -> io::Result<()> {
    let server = url.probed(udp_ports).expect("only a UDP server has such a check");
    let any: IpAddr = if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(request).await?;
    socket.recv(&mut [0; 1]).await.map(drop)
}

/// Says what failed.
pub(in crate::backend::servers) async fn check_once(
    check: &Check,
    url: &ServerUrl,
    udp_ports: &[u16],
) -> Result<(), String> {
    let attempt = async {
        match check {
            Check::Tcp(port) => TcpStream::connect((url.host.as_str(), *port)).await.map(drop),
            Check::Send(request) => exchange(url, udp_ports, request).await,
        }
    };
    let what = if let Check::Tcp(port) = check { format!("its check of TCP port {port}") } else { "its check".into() };
    match timeout(INTERVAL, attempt).await {
        Ok(outcome) => outcome.map_err(|error| format!("{what} fails: {error}")),
        Err(_) => Err(format!("{what} gets no answer")),
    }
}

pub(super) async fn repeat(server: &ServerHandle, health: &Health) -> ! {
    let options = &server.context.options;
    let Some(check) = &options.check else { std::future::pending::<!>().await };
    // A server that has never passed gets no benefit of the doubt.
    let mut failures = FAILURES;
    loop {
        let next = Instant::now() + INTERVAL;
        match check_once(check, &server.url, &options.udp_ports).await {
            Ok(()) => {
                failures = 0;
                health.set(Aspect::Check, Condition::Good);
                health.checks_passed.send_replace(());
            }
            Err(cause) => {
                failures = FAILURES.min(failures + 1);
                if failures == FAILURES {
                    health.set(Aspect::Check, Condition::Fault(cause));
                }
            }
        }
        sleep_until(next).await;
    }
}
