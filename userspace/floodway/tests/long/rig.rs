//! A service behind a bridge or on the gateway's host, and frames for it.

use anyhow::Result;
use floodway_testbed::*;
use nix::sys::socket::{setsockopt, sockopt};
use std::net::{Ipv6Addr, UdpSocket};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Bridged,
    Local,
}

pub const PLACES: [Place; 2] = [Place::Bridged, Place::Local];
/// Outside `terminals.from`.
pub const STRANGER: Host = Host::numbered(130);

impl Place {
    pub fn host(self) -> Host {
        if self == Self::Bridged { BACKEND } else { GATEWAY }
    }

    pub fn namespace(self, testbed: &Testbed) -> &Namespace {
        if self == Self::Bridged { &testbed.backend.namespace } else { &testbed.gateway }
    }

    pub fn keys(self, rate: &str) -> String {
        match self {
            Self::Bridged => format!("interface = {TO_BACKEND:?}\nrate = {rate:?}"),
            Self::Local => "local = true".into(),
        }
    }
}

/// Without a qdisc, a veth drops what is sent while its softirq is held up, before XDP can see it.
pub fn testbed(link: LinkOptions) -> Result<Testbed> {
    let testbed = Testbed::with_links(link, link)?;
    for end in [&testbed.terminals, &testbed.backend] {
        shell(&end.namespace, &format!("tc qdisc add dev {} root pfifo limit 1000000", end.interface))?;
    }
    Ok(testbed)
}

pub fn shell(namespace: &Namespace, script: &str) -> Result<String> {
    output_of(namespace.command("sh").args(["-ec", script]))
}

/// `backend` has the backend's keys, and `bulk` more for that priority and after it.
pub fn start(testbed: &Testbed, backend: &str, bulk: &str) -> Result<GatewayProcess> {
    let config = format!(
        r#"terminals = {{ interface = "{TO_TERMINALS}", from = ["192.0.2.0/25", "2001:db8::/121"] }}
        pool = {{ frames = 16384 }}
        rule = [{{ name = "alarm", priority = "urgent", match = [{{ offset = 0, text = "ALARM" }}] }}]
        [[backend]]
        name = "collector"
        udp_ports = [514, 515, 516]
        {backend}
        [[priority]]
        name = "urgent"
        [[priority]]
        name = "bulk"
        {bulk}"#
    );
    GatewayProcess::start(env!("CARGO_BIN_EXE_floodway"), &testbed.gateway, &config)
}

pub fn sender(testbed: &Testbed) -> Result<RawSocket> {
    RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)
}

/// For both families, with room for all that a test sends.
pub fn listen(namespace: &Namespace, port: u16) -> Result<UdpSocket> {
    let socket = namespace.enter(|| UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port)))?;
    setsockopt(&socket, sockopt::RcvBufForce, &(64 << 20))?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    Ok(socket)
}

pub fn receive(socket: &UdpSocket) -> Result<Vec<u8>> {
    let mut payload = vec![0; 1 << 16];
    let len = socket.recv(&mut payload)?;
    payload.truncate(len);
    Ok(payload)
}

/// Bytes that follow from their number, and start with it.
pub fn payload(number: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number.into()).fill(&mut bytes);
    bytes[..4].copy_from_slice(&number.to_le_bytes());
    bytes
}
