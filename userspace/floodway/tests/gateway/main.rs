//! The gateway on a bridge between network namespaces, with real sockets, loads and the real kernel.

mod bridge;
mod control;
mod flood;
mod noticing;
mod operating;
mod refusals;
mod sweep;
mod workers;

use anyhow::Result;
use floodway_testbed::{
    GatewayProcess, LinkOptions, Load, SendReport, Sink, SinkReport, StatsSnapshot, TO_BACKEND, TO_TERMINALS, Testbed,
    TrafficClass,
};
use std::time::Duration;

const FLOODWAY: &str = env!("CARGO_BIN_EXE_floodway");
/// The ids of the usual two classes.
const URGENT: u8 = 0;
const BULK: u8 = 1;

/// Two priorities, told apart by one key. `bulk` is added to the last priority's table, and may go on with others.
fn config(rate: &str, bulk: &str) -> String {
    format!(
        r#"hash_key = 1
[terminals]
interface = "{TO_TERMINALS}"
from = ["192.0.2.0/24", "198.18.0.0/15", "2001:db8::/32"]

[[backend]]
name = "collector"
udp_ports = [514]
interface = "{TO_BACKEND}"
rate = "{rate}"

[[rule]] # raised by hand
name = "alarm"
priority = "urgent"
match = [{{ offset = 0, text = "ALARM" }}]

[[priority]]
name = "urgent"

[[priority]]
name = "bulk"
{bulk}
"#
    )
}

fn urgent() -> TrafficClass {
    TrafficClass::new(URGENT, "ALARM")
}

fn bulk() -> TrafficClass {
    TrafficClass::new(BULK, "quiet")
}

/// One message in a hundred is urgent.
fn mix() -> [TrafficClass; 2] {
    [urgent(), TrafficClass { weight: 99, ..bulk() }]
}

/// Loads keep off the worker's CPU.
fn load(classes: impl Into<Vec<TrafficClass>>, rate: u64, count: u64) -> Load {
    Load { rate: Some(rate), count, cpu: Some(0), ..Load::new(classes) }
}

/// A gateway with a sink behind it.
struct Rig {
    gateway: GatewayProcess,
    sink: Sink,
    testbed: Testbed,
}

impl Rig {
    fn new(config: &str) -> Result<Self> {
        Self::with_queues(config, 1, 1)
    }

    fn with_queues(config: &str, terminals: u32, backend: u32) -> Result<Self> {
        let [terminals, backend] = [terminals, backend].map(|queues| LinkOptions { queues, mtu: 1500 });
        let testbed = Testbed::with_links(terminals, backend)?;
        // Without a qdisc, a veth drops what is sent while its softirq is held up, before XDP can see it.
        let qdisc = ["qdisc", "add", "dev", testbed.terminals.interface, "root", "pfifo", "limit", "2000000"];
        floodway_testbed::output_of(testbed.terminals.namespace.command("tc").args(qdisc))?;
        Ok(Self {
            gateway: GatewayProcess::start(FLOODWAY, &testbed.gateway, config)?,
            sink: Sink::start(&testbed.backend)?,
            testbed,
        })
    }

    fn send(&self, load: Load) -> Result<SendReport> {
        load.run(&self.testbed.terminals)
    }

    /// Waits until the gateway is at rest, and checks that its account agrees with the senders' and the sink's own.
    fn reconcile(self, sent: u64) -> Result<(StatsSnapshot, SinkReport)> {
        let account = self.gateway.account_at_rest(sent)?;
        let delivered = account.sum(|flow| flow.delivered);
        self.sink.wait_for(delivered)?;
        let received = self.sink.finish()?;
        assert_eq!((received.all().received, received.all().faults(), account.kernel_dropped()), (delivered, 0, 0));
        Ok((account, received))
    }
}

fn sleep_ms(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

/// Whether either of the bridge's ports has an XDP program.
fn is_attached(testbed: &Testbed) -> Result<bool> {
    Ok(testbed.gateway.ip("link show")?.contains("xdp"))
}
