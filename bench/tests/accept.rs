//! `floodway-bench accept`, with veths for NICs in a namespace that stands for the operator's host.

use std::path::Path;
use std::process::{Command, Output};

use anyhow::Result;
use floodway_testbed::{GatewayProcess, Namespace, Process, output_of};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_floodway-bench");
const CHECKS: [&str; 9] = ["cable", "start", "sizes", "queues", "tcp", "flood", "stall", "account", "stop"];

/// It has the interfaces `nic` and `peer`.
struct Host(Namespace);

impl Host {
    fn with_cable(settings: &str) -> Result<Self> {
        let host = Self(Namespace::new()?);
        host.0.ip(&format!("link add name nic {settings} type veth peer name peer {settings}"))?;
        Ok(host)
    }

    /// Each interface is cabled to a port of a switch, `to-nic` and `to-peer`. Those are down as yet.
    fn with_switch(switch: &Namespace) -> Result<Self> {
        let host = Self(Namespace::new()?);
        switch.ip("link add name switch up type bridge mcast_snooping 0")?;
        for (name, index) in [("nic", 100), ("peer", 101)] {
            let port = format!("name to-{name} netns {}", switch.path());
            host.0.ip(&format!("link add name {name} index {index} type veth peer {port}"))?;
            switch.ip(&format!("link set to-{name} master switch"))?;
            // A veth would hand over many segments as one, which no MTU holds back.
            host.shell(&format!("ethtool --features {name} tso off gso off"))?;
        }
        Ok(host)
    }

    fn shell(&self, script: &str) -> Result<String> {
        output_of(self.0.command("sh").args(["-ec", script]))
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.0.command(BENCH);
        command.arg("accept").args(arguments.split(' '));
        command
    }

    /// Runs it, and holds the interfaces against what they were.
    fn accept(&self, arguments: &str) -> Result<Output> {
        let before = self.state()?;
        let output = self.command(arguments).output()?;
        assert_eq!(self.state()?, before);
        Ok(output)
    }

    /// Starts it, and returns once it has reached a check.
    fn accept_until(&self, check: &str) -> Result<Process> {
        let mut process = Process::spawn(&mut self.command("nic peer"))?;
        process.wait_until_ready(|process| process.log().contains(&format!("checking: {check}")))?;
        Ok(process)
    }

    /// All that a run could have changed, less the carrier, which follows in its own time.
    fn state(&self) -> Result<String> {
        self.shell(
            "for name in nic peer; do
                 cd /sys/class/net/$name
                 grep . ifindex address mtu flags napi_defer_hard_irqs gro_flush_timeout
                 ip -4 -brief address show dev $name | cut -c 30-
                 ip link show dev $name | grep -c -e xdp -e master || true
                 ethtool --show-features $name
                 grep -rs . /proc/sys/net/ipv4/conf/$name /proc/sys/net/ipv6/conf/$name || true
             done",
        )
    }
}

/// The checks that have this result.
fn checks<'a>(report: &'a Value, result: &str) -> Vec<&'a str> {
    let all = report["checks"].as_array().unwrap().iter();
    all.filter(|check| check["result"] == result).map(|check| check["name"].as_str().unwrap()).collect()
}

fn figures<'a>(report: &'a Value, name: &str) -> &'a str {
    let mut all = report["checks"].as_array().unwrap().iter();
    all.find(|check| check["name"] == name).unwrap()["figures"].as_str().unwrap()
}

#[test]
fn a_good_cable_passes_on_every_queue() -> Result<()> {
    let host = Host::with_cable("numrxqueues 4 numtxqueues 4")?;
    host.shell("ip link set nic up && echo 0 >/proc/sys/net/ipv6/conf/nic/accept_ra")?;
    let output = host.accept("nic peer --workers 2 --json")?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!(checks(&report, "pass"), CHECKS, "{report:#}");
    assert!(output.status.success() && report["passed"] == true && report["log"] == "");
    assert_eq!((&report["gateway"]["driver"], &report["gateway"]["rx_queues"]), (&"veth".into(), &4.into()));
    assert_eq!((&report["mode"]["xdp_mode"], &report["mode"]["workers"]), (&"native".into(), &2.into()));
    assert!(figures(&report, "queues").starts_with("4 of 4 RX queues"), "{report:#}");
    Ok(())
}

#[test]
fn a_cut_cable_fails_before_floodway_starts() -> Result<()> {
    let switch = Namespace::new()?;
    let host = Host::with_switch(&switch)?;
    switch.ip("link set to-nic up")?;
    let output = host.accept("nic peer --link-wait 500ms --json")?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!((checks(&report, "fail"), checks(&report, "not_run")), (vec!["cable"], CHECKS[1..].to_vec()));
    assert!(!output.status.success() && report["passed"] == false && report["mode"].is_null());
    Ok(())
}

#[test]
fn the_loss_of_long_frames_fails_the_checks_that_send_them() -> Result<()> {
    let switch = Namespace::new()?;
    let host = Host::with_switch(&switch)?;
    switch.ip("link set to-nic up")?;
    // It takes an Ethernet header and a VLAN tag beyond that, so 1,024 bytes.
    switch.ip("link set to-peer mtu 1006 up")?;
    let output = host.accept("nic peer --json")?;
    let report: Value = serde_json::from_slice(&output.stdout)?;
    assert_eq!(checks(&report, "fail"), ["cable", "sizes", "tcp", "account"], "{report:#}");
    // On the way out, a bridge that runs netfilter leaves no room for the tag.
    let lost = |replies| format!("lost requests of 1025 to 1514 bytes; lost replies of {replies} to 1514 bytes");
    assert!([1021, 1025].iter().any(|&first| figures(&report, "sizes").ends_with(&lost(first))), "{report:#}");
    assert!(!output.status.success() && report["log"].as_str().unwrap().contains("steering"));
    Ok(())
}

#[test]
fn a_queue_that_no_flow_reaches_fails_and_the_report_shows_no_mac() -> Result<()> {
    // The peer's one TX queue feeds only the first RX queue.
    let host = Host(Namespace::new()?);
    let nic = "enx0200c0ffee00";
    let peer = "name peer numrxqueues 2 numtxqueues 1";
    host.0.ip(&format!(
        "link add name {nic} address 02:00:c0:ff:ee:00 numrxqueues 2 numtxqueues 1 type veth peer {peer}"
    ))?;
    let output = host.command(&format!("{nic} peer")).output()?;
    let report = String::from_utf8(output.stdout)?;
    let failed: Vec<_> = report.lines().filter(|line| line.contains("FAIL")).collect();
    let queues = "queues    FAIL  1 of 2 RX queues got traffic: 256 of 256 arrived, 256 ranked; never hit: 1";
    assert_eq!(failed, [queues, "result    FAIL"], "{report}");
    assert!(report.contains("floodway's log:") && !report.contains("c0ffee") && !report.contains("c0:ff"), "{report}");
    assert!(!output.status.success());
    Ok(())
}

#[test]
fn an_interface_that_is_in_use_is_refused_and_left_alone() -> Result<()> {
    for (usage, complaint) in [
        ("ip address add 192.0.2.7/24 dev nic", "\"nic\" has the address 192.0.2.7"),
        ("ip address add 2001:db8::7/64 dev peer", "\"peer\" has the address 2001:db8::7"),
        ("ip link set nic up && ip route add default dev nic table 7", "\"nic\" has a route to default"),
        ("ip link set nic up && ip route add 2001:db8::/32 via fe80::1 dev nic", "has a route to 2001:db8::/32"),
        ("ip link add br0 type bridge && ip link set peer master br0", "\"peer\" is a port of \"br0\""),
        ("ip link add link nic name upper type macvlan", "\"nic\" carries the traffic of \"upper\""),
        ("ip link set peer mtu 1400", "\"peer\" has an MTU of 1400"),
    ] {
        let host = Host::with_cable("")?;
        host.shell(usage)?;
        assert_refused(host.accept("nic peer")?, complaint);
    }
    let host = Host::with_cable("")?;
    assert_refused(host.accept("nic nic")?, "name two interfaces");
    assert_refused(host.accept("nic lo")?, "no Ethernet interface");
    assert_refused(host.accept("nic eth7")?, "there is no interface \"eth7\"");
    assert_refused(host.accept("nic peer --workers 100000")?, "need a CPU each");
    Ok(())
}

#[test]
fn an_interface_with_an_xdp_program_is_refused() -> Result<()> {
    let host = Host::with_cable("")?;
    host.0.ip("link set nic up")?;
    let config = "terminals = { interface = 'nic' }
                  backend = [{ name = 'service', udp_ports = [514], local = true }]
                  priority = [{ name = 'all' }]";
    let _gateway = GatewayProcess::start(Path::new(BENCH).with_file_name("floodway"), &host.0, config)?;
    assert_refused(host.accept("nic peer")?, "\"nic\" has an XDP program");
    Ok(())
}

fn assert_refused(output: Output, complaint: &str) {
    let printed = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && output.stdout.is_empty() && printed.contains(complaint), "{printed}");
}

#[test]
fn a_floodway_that_dies_ends_the_run_and_its_changes_are_undone() -> Result<()> {
    let host = Host::with_cable("")?;
    let before = host.state()?;
    let mut process = host.accept_until("sizes")?;
    let id = process.id().to_string();
    let floodway = output_of(Command::new("pgrep").args(["--parent", &id, "--full", "floodway run"]))?;
    kill(Pid::from_raw(floodway.trim().parse()?), Signal::SIGKILL)?;
    assert!(!process.wait()?.success());
    let log = process.log();
    assert!(log.contains("FAIL  floodway died (signal: 9") && log.contains("floodway's log:"), "{log}");
    assert_eq!(host.state()?, before);
    Ok(())
}

#[test]
fn ctrl_c_puts_the_interfaces_back() -> Result<()> {
    let host = Host::with_cable("")?;
    host.0.ip("link set peer up")?;
    let before = host.state()?;
    // floodway is stopped dead as this check begins.
    let mut process = host.accept_until("flood")?;
    assert!(host.0.ip("link show dev nic").is_err());
    process.signal(Signal::SIGINT)?;
    assert!(!process.wait()?.success() && process.log().contains("interrupted"), "{}", process.log());
    assert_eq!(host.state()?, before);
    Ok(())
}
