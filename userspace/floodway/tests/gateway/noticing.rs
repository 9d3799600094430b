//! The gateway notices a NIC that drops, and traffic that all passes or that XDP never sees. Otherwise it is silent.

use crate::*;
use floodway_testbed::{BACKEND, Endpoint, GATEWAY, Namespace, Task, output_of, wait_until};
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;

const METRICS: &str = "127.0.0.1:9464";
/// A small one, as several gateways run at once.
const POOL: &str = "[pool]\nframes = 8192";
const NIC_DROPS: &str = "the NIC is dropping frames";
const ALL_PASSED: &str = "all traffic for the backends passes unranked";
const UNSEEN: &str = "reaches the kernel unseen by XDP";

struct Watched {
    gateway: GatewayProcess,
    testbed: Testbed,
}

impl Watched {
    fn new(testbed: Testbed, config: &str) -> Result<Self> {
        // Without a qdisc, a veth drops what is sent while its softirq is held up.
        tc(&testbed.terminals.namespace, "qdisc add dev terminals0 root pfifo limit 100000")?;
        let config = format!("{config}\n[control]\nmetrics = {METRICS:?}\n");
        Ok(Self { gateway: GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?, testbed })
    }

    fn bridged(backend: &str) -> Result<Self> {
        Self::new(Testbed::new()?, &config("100k/s", POOL).replace("udp_ports", &format!("{backend}\nudp_ports")))
    }

    fn lines(&self, text: &str) -> usize {
        self.gateway.process.log().matches(text).count()
    }

    fn wait_for_line(&self, text: &str) -> Result<()> {
        wait_until(text, || self.lines(text) > 0).map_err(|error| error.context(self.gateway.process.log()))
    }

    /// How often it has warned of the NIC's drops, of traffic that all passes, and of traffic that is unseen.
    fn warnings(&self) -> [usize; 3] {
        [NIC_DROPS, ALL_PASSED, UNSEEN].map(|text| self.lines(text))
    }

    /// The same three in `stats`, for the terminals' interface.
    fn state(&self) -> Result<Value> {
        let interface = &self.gateway.stats()?["interfaces"][0];
        Ok(json!([interface["nic_dropped"], interface["all_passed"], interface["unseen"]]))
    }

    /// Checks what the metrics and `floodway stats` show.
    fn shows(&self, sample: &str, line: &str) -> Result<()> {
        let mut stream = self.testbed.gateway.enter(|| TcpStream::connect(METRICS))?;
        let mut page = String::new();
        stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        assert!(page.lines().any(|served| served.trim_end_matches(".0") == sample), "{page}");
        let text = self.gateway.run(&["stats"])?;
        assert!(text.contains(line), "{text}");
        Ok(())
    }

    /// An interface in the terminals' namespace, whose other end is `other` in the namespace `at`.
    fn side_door(&self, at: &Namespace) -> Result<Endpoint> {
        let terminals = &self.testbed.terminals;
        let path = terminals.namespace.path();
        at.ip(&format!("link add name other up type veth peer name side index 2000 netns {path}"))?;
        terminals.namespace.ip("link set side up")?;
        terminals.namespace.ip("link show dev side")?;
        let mut side = terminals.clone();
        side.interface = "side";
        Ok(side)
    }
}

fn tc(namespace: &Namespace, arguments: &str) -> Result<()> {
    output_of(namespace.command("tc").args(arguments.split_whitespace())).map(drop)
}

/// Applies `actions` to every IPv4 frame at a device's `hook`.
fn act_on(namespace: &Namespace, device: &str, hook: &str, actions: &str) -> Result<()> {
    tc(namespace, &format!("qdisc add dev {device} clsact"))?;
    tc(namespace, &format!("filter add dev {device} {hook} protocol ip u32 match u32 0 0 {actions}"))
}

/// For 20 seconds at most.
fn steady(class: TrafficClass) -> Load {
    load([class], 200, 4000)
}

/// Datagrams of three fragments each, for 20 seconds at most.
fn fragments(testbed: &Testbed, port: u16) -> Result<Task<()>> {
    let socket = testbed.terminals.namespace.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    Ok(Task::spawn(None, move |stop| {
        for _ in (0..1000).take_while(|_| !stop.load(Relaxed)) {
            socket.send_to(&[0; 4000], (BACKEND.v4, port))?;
            sleep_ms(20);
        }
        Ok(())
    }))
}

#[test]
fn frames_that_overflow_the_device_s_ring_are_counted_and_logged() -> Result<()> {
    const COPIES: u64 = 16;
    // With a small RX ring and a stalled worker XDP sheds too, which is no loss of the NIC's.
    let rig = Watched::new(Testbed::new()?, &config("100k/s", &format!("{POOL}\nring = 256")))?;
    let terminals = &rig.testbed.terminals;
    tc(&terminals.namespace, "qdisc delete dev terminals0 root")?;
    let side = rig.side_door(&terminals.namespace)?;
    // All copies of a batch are sent before the veth is polled, and its ring holds 256.
    let mirrors = "action mirred egress mirror dev terminals0 pipe ".repeat(COPIES as usize);
    act_on(&terminals.namespace, "side", "egress", &mirrors)?;
    let send = || Load { count: 640, ..Load::new([bulk()]) }.run(&side);
    let sent = COPIES * rig.gateway.process.with_thread_stalled("worker-0", send)??.total();

    rig.wait_for_line("the NIC has stopped dropping frames")?;
    let account = rig.gateway.account()?;
    let lost = sent - account.sum(|flow| flow.offered) - account.kernel_dropped() - account.passed("no_worker");
    assert!(account.dropped("bulk", "shed") > 0);
    assert_eq!(rig.state()?, json!([lost, null, false]));
    assert_eq!(rig.warnings(), [1, 0, 0]);
    assert_eq!(rig.lines(&format!("\"{TO_TERMINALS}\": the NIC has stopped dropping frames, after {lost}\n")), 1);
    rig.shows(
        &format!("floodway_nic_dropped_total{{interface=\"{TO_TERMINALS}\"}} {lost}"),
        &format!("dropped by the NICs: {lost} on {TO_TERMINALS}, 0 on {TO_BACKEND}\n"),
    )
}

#[test]
fn traffic_that_all_passes_is_reported_with_its_reason_until_some_is_ranked() -> Result<()> {
    let routed = Watched::bridged("")?;
    let strangers_config = config("1000/s", POOL).replace("192.0.2.0/24", "198.51.100.0/24");
    let fragmented = Watched::new(Testbed::new()?, &strangers_config)?;
    let _to_host = Load { to: Some(GATEWAY), ..steady(bulk()) }.start(&routed.testbed.terminals)?;
    let _fragments = fragments(&fragmented.testbed, 514)?;
    fragmented.wait_for_line(&format!("{ALL_PASSED} (outside_from)"))?;
    assert_eq!(fragmented.state()?, json!([0, "outside_from", false]));
    routed.wait_for_line(&format!("\"{TO_TERMINALS}\": {ALL_PASSED} (host)"))?;
    assert_eq!((routed.state()?, routed.lines("`local = true`")), (json!([0, "host", false]), 1));
    routed.shows(
        &format!("floodway_interface_all_passed{{interface=\"{TO_TERMINALS}\",reason=\"host\"}} 1"),
        &format!("{TO_TERMINALS} passes all unranked (host)\n"),
    )?;

    load([urgent()], 1000, 1).run(&routed.testbed.terminals)?;
    routed.wait_for_line("traffic for the backends is being ranked")?;
    assert_eq!(routed.state()?, json!([0, null, false]));
    assert_eq!([routed.warnings(), fragmented.warnings()], [[0, 1, 0]; 2]);
    Ok(())
}

#[test]
fn traffic_that_xdp_never_sees_is_reported_until_it_stops() -> Result<()> {
    let rig = Watched::bridged("to = ['192.0.2.200/30']")?;
    let side = rig.side_door(&rig.testbed.gateway)?;
    act_on(&rig.testbed.gateway, "other", "ingress", &format!("action mirred ingress redirect dev {TO_TERMINALS}"))?;
    // As with a virtual function, some traffic still takes the way that XDP sees.
    let _ranked = steady(urgent()).start(&rig.testbed.terminals)?;
    let unseen = steady(bulk()).start(&side)?;
    rig.wait_for_line(UNSEEN)?;
    assert_eq!(rig.state()?, json!([0, null, true]));
    rig.shows(
        &format!("floodway_interface_unseen{{interface=\"{TO_TERMINALS}\"}} 1"),
        &format!("{TO_TERMINALS} has traffic that XDP does not see\n"),
    )?;

    unseen.stop()?;
    rig.wait_for_line("no more traffic for the backends goes unseen")?;
    assert_eq!((rig.state()?, rig.warnings()), (json!([0, null, false]), [0, 0, 1]));
    assert_eq!(rig.gateway.account()?.receive("bulk").offered, 0);
    Ok(())
}

#[test]
fn ordinary_traffic_draws_no_warning_from_start_to_stop() -> Result<()> {
    let local = config("200/s", POOL).replace(&format!("interface = \"{TO_BACKEND}\""), "local = true");
    let mut rigs = [
        Watched::bridged("")?,
        Watched::bridged("to = ['192.0.2.200']")?,
        Watched::bridged("")?,
        Watched::new(Testbed::without_bridge()?, &local)?,
    ];
    let [_idle, other, mixed, local] = &rigs;
    // The load is for the address next to the backend's, and the fragments are for another port.
    let _elsewhere = steady(bulk()).start(&other.testbed.terminals)?;
    let _other_fragments = fragments(&other.testbed, 515)?;
    let _ranked = steady(bulk()).start(&mixed.testbed.terminals)?;
    let _ranked_fragments = fragments(&mixed.testbed, 514)?;
    // The service gets its backlog long after XDP has seen the last of it, which takes longer than a fault has to last.
    let service = local.testbed.gateway.enter(|| UdpSocket::bind("0.0.0.0:514"))?;
    service.set_read_timeout(Some(Duration::from_secs(20)))?;
    Load { to: Some(GATEWAY), ..load([urgent()], 5000, 1000) }.run(&local.testbed.terminals)?;
    (0..1000).try_for_each(|_| service.recv(&mut [0; 64]).map(drop))?;

    mixed.gateway.account_when(|account| account.receive("bulk").delivered > 800)?;
    for rig in &mut rigs {
        assert_eq!(rig.state()?, json!([0, null, false]));
        rig.gateway.process.signal(nix::sys::signal::Signal::SIGTERM)?;
        assert!(rig.gateway.process.wait()?.success());
        assert_eq!(rig.warnings(), [0; 3], "{}", rig.gateway.process.log());
    }
    Ok(())
}
