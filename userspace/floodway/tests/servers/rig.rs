//! A gateway between two networks, and small servers and terminals around it.

use anyhow::{Context, Result};
use floodway_testbed::{
    GATEWAY, GatewayProcess, Host, LinkOptions, Namespace, Process, TO_TERMINALS, Task, Testbed, output_of, wait_until,
};
use serde_json::Value;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub const FLOODWAY: &str = env!("CARGO_BIN_EXE_floodway");
pub const PORT: u16 = 514;
pub const BOTH_SOURCES: [&str; 2] = ["terminal", "gateway"];

pub fn routed() -> Result<Testbed> {
    routed_with(LinkOptions::default())
}

pub fn routed_with(link: LinkOptions) -> Result<Testbed> {
    let testbed = Testbed::routed(link)?;
    give_devices(&testbed.terminals.namespace)?;
    // Without a qdisc, a veth drops what is sent while its softirq is held up.
    let qdisc = format!("qdisc add dev {} root pfifo limit 1000000", testbed.terminals.interface);
    run(&testbed.terminals.namespace, &format!("tc {qdisc}"))?;
    Ok(testbed)
}

/// Lets the terminals' namespace send from every [`device`].
pub fn give_devices(terminals: &Namespace) -> Result<()> {
    terminals.ip("route add local 198.18.0.0/16 dev lo").map(drop)
}

pub fn device(number: u16) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + u32::from(number)).into()
}

/// Runs a command whose words are parted by spaces.
pub fn run(namespace: &Namespace, command: &str) -> Result<String> {
    let mut words = command.split_whitespace();
    output_of(namespace.command(words.next().context("no command")?).args(words))
}

/// `backend` is the rest of the backend's table, and `tail` that of the last priority's.
pub fn config_on(interface: &str, port: u16, backend: &str, tail: &str) -> String {
    format!(
        r#"[terminals]
interface = "{interface}"
from = ["192.0.2.0/24", "198.18.0.0/15", "2001:db8::/64"]

[[backend]]
name = "servers"
udp_ports = [{port}]
{backend}

[[rule]]
name = "alarm"
priority = "urgent"
match = [{{ offset = 0, text = "ALARM" }}]

[[priority]]
name = "urgent"

[[priority]]
name = "bulk"
{tail}
"#
    )
}

pub fn config(backend: &str) -> String {
    config_on(TO_TERMINALS, PORT, backend, "")
}

/// The keys for UDP servers at these addresses.
pub fn udp_servers(addresses: impl IntoIterator<Item = impl Into<IpAddr>>, source: &str, rate: &str) -> String {
    let url =
        |address: IpAddr| if address.is_ipv4() { format!("udp://{address}") } else { format!("udp://[{address}]") };
    let urls = Vec::from_iter(addresses.into_iter().map(|address| url(address.into())));
    format!("servers = {urls:?}\nsource = {source:?}\nrate = {rate:?}\n")
}

pub fn first_servers(count: u8) -> impl Iterator<Item = Ipv4Addr> + Clone {
    (1..=count).map(|number| Host::server(number).v4)
}

/// Returns once every server is up.
pub fn start(namespace: &Namespace, config: &str) -> Result<GatewayProcess> {
    let gateway = GatewayProcess::start(FLOODWAY, namespace, config)?;
    wait_for_servers(&gateway, |servers| servers.iter().all(|server| server["up"] == true))?;
    Ok(gateway)
}

pub fn wait_for_servers(gateway: &GatewayProcess, holds: impl Fn(&[Value]) -> bool) -> Result<Vec<Value>> {
    let servers = |stats: &Value| stats["backends"][0]["servers"].as_array().cloned().unwrap_or_default();
    Ok(servers(&gateway.account_when(|account| holds(&servers(&account.0)))?.0))
}

/// Waits until a server is down for a reason that has this text.
pub fn wait_for_fault(gateway: &GatewayProcess, server: usize, text: &str) -> Result<()> {
    wait_for_servers(gateway, |all| all[server]["down_reason"].as_str().is_some_and(|it| it.contains(text))).map(drop)
}

pub fn socket(namespace: &Namespace, address: impl Into<IpAddr>, port: u16) -> Result<UdpSocket> {
    let address = SocketAddr::new(address.into(), port);
    let socket = namespace.enter(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &(16 << 20))?;
    Ok(socket)
}

/// Sends a request, and gives the answer, which must come from where the request went.
pub fn ask(terminal: &UdpSocket, to: impl Into<SocketAddr>, request: &[u8]) -> Result<Vec<u8>> {
    let to = to.into();
    terminal.send_to(request, to)?;
    let mut answer = vec![0; 1 << 16];
    let (len, from) =
        terminal.recv_from(&mut answer).with_context(|| format!("no answer to {} bytes", request.len()))?;
    assert_eq!(from, to);
    answer.truncate(len);
    Ok(answer)
}

/// Starts a real server, and returns once a socket listens on this address.
pub fn spawn_listening(namespace: &Namespace, command: &str, address: &str) -> Result<Process> {
    let mut words = command.split_whitespace();
    let mut process = Process::spawn(namespace.command(words.next().context("no command")?).args(words))?;
    let address = format!(" {address} ");
    process.wait_until_ready(|_| run(namespace, "ss -Hltun").is_ok_and(|sockets| sockets.contains(&address)))?;
    Ok(process)
}

type Datagram = (SocketAddr, Vec<u8>);

/// A UDP server that keeps what it gets, less the gateway's empty probes. Dropping it closes its port.
pub struct Recorder {
    received: Arc<Mutex<Vec<Datagram>>>,
    _task: Task<()>,
}

impl Recorder {
    pub fn silent(namespace: &Namespace, address: impl Into<IpAddr>) -> Result<Self> {
        Self::start(socket(namespace, address, PORT)?, false)
    }

    pub fn echo(namespace: &Namespace, address: impl Into<IpAddr>) -> Result<Self> {
        Self::start(socket(namespace, address, PORT)?, true)
    }

    pub fn start(socket: UdpSocket, echoes: bool) -> Result<Self> {
        socket.set_read_timeout(Some(Duration::from_millis(10)))?;
        let received = Arc::<Mutex<Vec<Datagram>>>::default();
        let shared = received.clone();
        let task = Task::spawn(None, move |stop| {
            let mut bytes = vec![0; 1 << 16];
            while !stop.load(Relaxed) {
                let Ok((len @ 1.., from)) = socket.recv_from(&mut bytes) else { continue };
                shared.lock().unwrap().push((from, bytes[..len].to_vec()));
                if echoes {
                    socket.send_to(&bytes[..len], from)?;
                }
            }
            Ok(())
        });
        Ok(Self { received, _task: task })
    }

    pub fn count(&self) -> usize {
        self.received.lock().unwrap().len()
    }

    pub fn take(&self) -> Vec<Datagram> {
        std::mem::take(&mut self.received.lock().unwrap())
    }

    pub fn wait_for(&self, count: usize) -> Result<Vec<Datagram>> {
        wait_until(&format!("{count} datagrams"), || self.count() >= count)
            .with_context(|| format!("{} came", self.count()))?;
        Ok(self.take())
    }
}

/// Sockets for so many devices.
pub fn devices(testbed: &Testbed, count: u16) -> Result<Vec<UdpSocket>> {
    (0..count).map(|number| socket(&testbed.terminals.namespace, device(number), 0)).collect()
}

pub fn send_from_each(devices: &[UdpSocket], payload: &[u8]) -> Result<()> {
    devices.iter().try_for_each(|device| Ok(device.send_to(payload, (GATEWAY.v4, PORT)).map(drop)?))
}
