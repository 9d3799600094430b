//! `local = true`, in front of a real rsyslog and behind a real firewall, on a host with one interface and no bridge.

use anyhow::Result;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use nix::sys::socket::{setsockopt, sockopt};
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;
use tempfile::TempDir;

const URGENT: u8 = 0;
const BULK: u8 = 1;

/// With strict reverse-path filtering.
fn host() -> Result<Testbed> {
    let testbed = Testbed::without_bridge()?;
    testbed.gateway.enter(|| std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "1"))?;
    Ok(testbed)
}

/// `backend` and `rest` are further lines for the backend, and for the last priority and after it.
fn start(testbed: &Testbed, xdp_mode: &str, backend: &str, rest: &str) -> Result<GatewayProcess> {
    let config = format!(
        r#"terminals = {{ interface = "{TO_TERMINALS}", xdp_mode = "{xdp_mode}" }}
        pool = {{ frames = 8192 }}
        rule = [{{ name = "alert", priority = "urgent", match = [{{ offset = 0, text = "<9>" }}] }}]
        [[backend]]
        name = "rsyslog"
        udp_ports = [514]
        local = true
        {backend}
        [[priority]]
        name = "urgent"
        [[priority]]
        name = "bulk"
        {rest}"#
    );
    GatewayProcess::start(env!("CARGO_BIN_EXE_floodway"), &testbed.gateway, &config)
}

/// One line in a hundred is urgent.
fn load(rate: u64, count: u64) -> Load {
    let mix =
        [TrafficClass::new(URGENT, "<9>app: "), TrafficClass { weight: 99, ..TrafficClass::new(BULK, "<14>app:") }];
    Load { rate: Some(rate), count, to: Some(GATEWAY), ..Load::new(mix) }
}

/// A counter of the gateway's namespace, from the `Udp:` lines.
fn udp_count(testbed: &Testbed, name: &str) -> Result<u64> {
    let text = testbed.gateway.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp"))?;
    let rows: Vec<_> = text.lines().filter(|line| line.starts_with("Udp:")).map(str::split_whitespace).collect();
    Ok(rows[0].clone().zip(rows[1].clone()).find(|(heading, _)| *heading == name).expect("a counter").1.parse()?)
}

fn nft(testbed: &Testbed, rules: &str) -> Result<String> {
    output_of(testbed.gateway.command("nft").arg(rules))
}

fn socket(namespace: &Namespace, address: impl Into<IpAddr>, port: u16) -> Result<UdpSocket> {
    let address = address.into();
    let socket = namespace.enter(|| UdpSocket::bind((address, port)))?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    Ok(socket)
}

/// Writes each line's sender and severity to a file.
struct Rsyslog(TempDir);

impl Rsyslog {
    /// Throttled, it takes at most 1,000 lines a second, and its small queue holds up its reading.
    fn new(throttled: bool) -> Result<Self> {
        let directory = TempDir::new()?;
        let queue = r#"main_queue(queue.size="200" queue.dequeueBatchSize="4" queue.dequeueSlowdown="4000" queue.timeoutEnqueue="60000")"#;
        let config = format!(
            r#"global(net.enableDNS="off" maxMessageSize="9000")
            module(load="imudp")
            input(type="imudp" port="514")
            {}
            template(name="short" type="string" string="%fromhost-ip% %syslogseverity-text%\n")
            template(name="whole" type="string" string="%rawmsg%\n")
            if $syslogseverity == 2 then action(type="omfile" file={:?} template="whole")
            if $inputname == "imudp" then action(type="omfile" file={:?} template="short")"#,
            if throttled { queue } else { "" },
            directory.path().join("critical"),
            directory.path().join("log")
        );
        std::fs::write(directory.path().join("rsyslog.conf"), config)?;
        Ok(Self(directory))
    }

    fn start(&self, testbed: &Testbed) -> Result<Process> {
        let mut command = testbed.gateway.command("rsyslogd");
        let mut process = Process::spawn(command.args(["-n", "-iNONE", "-f"]).arg(self.0.path().join("rsyslog.conf")))?;
        let sockets = || testbed.gateway.enter(|| std::fs::read_to_string("/proc/thread-self/net/udp"));
        process.wait_until_ready(|_| sockets().is_ok_and(|sockets| sockets.contains(":0202 ")))?;
        Ok(process)
    }

    /// The urgent lines, and all lines, that name the terminal as their sender.
    fn lines(&self) -> (u64, u64) {
        let log = std::fs::read_to_string(self.0.path().join("log")).unwrap_or_default();
        let count = |text: String| log.matches(&text).count() as u64;
        (count(format!("{} alert\n", TERMINAL.v4)), count(format!("{} ", TERMINAL.v4)))
    }
}

#[test]
fn a_throttled_rsyslog_gets_every_urgent_line_of_a_flood_only_behind_floodway() -> Result<()> {
    let flood = load(10_000, 40_000);
    let testbed = host()?;
    let rsyslog = Rsyslog::new(true)?;
    let _process = rsyslog.start(&testbed)?;
    let sent = flood.clone().run(&testbed.terminals)?;
    let overflowed = udp_count(&testbed, "RcvbufErrors")?;
    wait_until("rsyslog to catch up", || rsyslog.lines().1 + overflowed >= sent.total())?;
    let (urgent, all) = rsyslog.lines();
    println!(
        "alone: {urgent} of {} urgent lines, {all} of {} in all, {overflowed} overflowed",
        sent.class(URGENT),
        sent.total()
    );
    assert!(urgent < sent.class(URGENT) / 2 && overflowed > sent.total() / 2);

    let testbed = host()?;
    let rsyslog = Rsyslog::new(true)?;
    let _process = rsyslog.start(&testbed)?;
    let gateway = start(&testbed, "native", "", "")?;
    let sent = flood.run(&testbed.terminals)?;
    wait_until("every urgent line", || rsyslog.lines().0 == sent.class(URGENT))?;
    println!("behind floodway: {:?} urgent lines and lines in all", rsyslog.lines());
    assert_eq!(udp_count(&testbed, "RcvbufErrors")?, 0);
    assert!(StatsSnapshot::new(gateway.stats()?)?.dropped("bulk", "inhibited") > sent.total() / 2);
    wait_until("bulk lines to get through too", || rsyslog.lines().1 > 2 * sent.class(URGENT))?;
    assert!(!gateway.process.log().contains("vanish"));
    Ok(())
}

#[test]
fn what_arrives_while_rsyslog_is_stopped_waits_on_disk() -> Result<()> {
    let testbed = host()?;
    let rsyslog = Rsyslog::new(false)?;
    let spool = TempDir::new()?;
    let mut process = rsyslog.start(&testbed)?;
    let gateway = start(&testbed, "native", "", &format!("sweep = true\n[sweep]\ndirectory = {:?}", spool.path()))?;
    let rate = 5000;
    let load = load(rate, 12 * rate).start(&testbed.terminals)?;
    wait_until("the first lines", || rsyslog.lines().1 > rate)?;
    process.signal(Signal::SIGTERM)?;
    process.wait()?;
    // What it read and did not write, it held itself.
    let held = udp_count(&testbed, "InDatagrams")? - rsyslog.lines().1;
    std::thread::sleep(Duration::from_secs(10));
    assert!(StatsSnapshot::new(gateway.stats()?)?.receive("bulk").swept > 5 * rate);

    let _process = rsyslog.start(&testbed)?;
    let sent = load.wait()?.total();
    wait_until("the backlog", || {
        StatsSnapshot::new(gateway.stats().unwrap()).unwrap().sum(|flow| flow.delivered) == sent
    })?;
    wait_until("all but 20 ms of lines", || rsyslog.lines().1 + held + rate / 50 >= sent)?;
    std::thread::sleep(Duration::from_millis(200));
    println!("{} of {sent} lines were lost, of which rsyslog held {held}", sent - rsyslog.lines().1);
    Ok(())
}

#[test]
fn the_listener_sees_the_real_source_and_the_firewall_still_applies() -> Result<()> {
    for xdp_mode in ["native", "generic"] {
        let testbed = host()?;
        let chain =
            format!(r#"type filter hook input priority 0; iifname "{TO_TERMINALS}" udp sport 666 counter drop;"#);
        nft(&testbed, &format!("table inet guard {{ chain input {{ {chain} }}; }}"))?;
        // The host has no route back to this address.
        testbed.terminals.namespace.ip("address add 198.51.100.1/32 dev lo")?;
        let server = socket(&testbed.gateway, [0; 16], 514)?;
        let gateway = start(&testbed, xdp_mode, "", "")?;
        let terminals = &testbed.terminals.namespace;
        socket(terminals, [198, 51, 100, 1], 0)?.send_to(b"unroutable", (GATEWAY.v4, 514))?;
        for (from, to) in
            [(IpAddr::from(TERMINAL.v4), IpAddr::from(GATEWAY.v4)), (TERMINAL.v6.into(), GATEWAY.v6.into())]
        {
            socket(terminals, from, 666)?.send_to(b"blocked", (to, 514))?;
            let client = socket(terminals, from, 777)?;
            client.send_to(b"hello", (to, 514))?;
            let (len, source) = server.recv_from(&mut [0; 16])?;
            assert_eq!((len, source.ip().to_canonical(), source.port()), (5, from, 777));
            server.send_to(b"hi", source)?;
            assert_eq!(client.recv(&mut [0; 16])?, 2);
        }
        assert_eq!(StatsSnapshot::new(gateway.stats()?)?.receive("bulk").delivered, 5);
        assert!(nft(&testbed, "list ruleset")?.contains("counter packets 2 "));
    }
    Ok(())
}

#[test]
fn a_huge_buffer_gets_only_a_few_messages_that_nobody_reads() -> Result<()> {
    let testbed = host()?;
    let gateway = start(&testbed, "native", "", "")?;
    let _unreachable = socket(&testbed.gateway, [127, 0, 0, 2], 514)?;
    load(10_000, 1000).run(&testbed.terminals)?;
    let delivered = || StatsSnapshot::new(gateway.stats().unwrap()).unwrap().sum(|flow| flow.delivered);
    assert_eq!(delivered(), 0);

    let server = socket(&testbed.gateway, GATEWAY.v4, 514)?;
    setsockopt(&server, sockopt::RcvBufForce, &(64 << 20))?;
    wait_until("the first messages", || delivered() > 0)?;
    std::thread::sleep(Duration::from_millis(200));
    assert!(delivered() <= 8, "{}", delivered());
    for count in 0..1000 {
        let mut line = [0; 64];
        server.recv(&mut line)?;
        assert_eq!(line.starts_with(b"<9>"), count < 10);
    }
    Ok(())
}

#[test]
fn delivery_follows_a_new_address_of_the_interface() -> Result<()> {
    let testbed = host()?;
    let server = socket(&testbed.gateway, GATEWAY.v4, 514)?;
    let _gateway = start(&testbed, "native", "", "")?;
    testbed.gateway.ip(&format!("link set {TO_TERMINALS} address 02:00:00:00:00:77"))?;
    wait_until("the new address", || testbed.gateway.ip("link show floodway0").unwrap().contains(":00:77"))?;
    socket(&testbed.terminals.namespace, TERMINAL.v4, 0)?.send_to(b"hello", (GATEWAY.v4, 514))?;
    assert_eq!(server.recv(&mut [0; 16])?, 5);
    Ok(())
}

#[test]
fn dnat_into_a_container_works_and_asks_for_a_rate() -> Result<()> {
    let testbed = host()?;
    let container = [10, 0, 0, 2];
    testbed.gateway.ip(&format!("address add 10.0.0.1/24 dev {TO_BACKEND}"))?;
    testbed.backend.namespace.ip(&format!("address add 10.0.0.2/24 dev {}", testbed.backend.interface))?;
    testbed.gateway.enter(|| std::fs::write("/proc/sys/net/ipv4/ip_forward", "1"))?;
    nft(
        &testbed,
        "table ip docker { chain in { type nat hook prerouting priority -100; udp dport 514 dnat to 10.0.0.2; }; }",
    )?;
    let server = socket(&testbed.backend.namespace, container, 514)?;
    {
        let gateway = start(&testbed, "native", r#"rate = "1000/s""#, "")?;
        load(1000, 10).run(&testbed.terminals)?;
        (0..10).try_for_each(|_| server.recv(&mut [0; 64]).map(drop))?;
        assert!(!gateway.process.log().contains("`rate`"));
    }
    let mut gateway = start(&testbed, "native", "", "")?;
    gateway.process.wait_until_ready(|process| process.log().contains("nothing listens"))?;
    // As docker-proxy has.
    let _decoy = socket(&testbed.gateway, [0; 4], 514)?;
    load(1000, 100).run(&testbed.terminals)?;
    (0..100).try_for_each(|_| server.recv(&mut [0; 64]).map(drop))?;
    gateway.process.wait_until_ready(|process| process.log().contains("give this backend a `rate`"))?;
    gateway.account_at_rest(100)?;
    server.set_nonblocking(true)?;
    assert!(server.recv(&mut [0; 64]).is_err(), "a message came twice");
    Ok(())
}

#[test]
fn nothing_is_left_on_the_host_after_a_stop_or_a_crash() -> Result<()> {
    let testbed = host()?;
    let state = || {
        let qdiscs = output_of(testbed.gateway.command("tc").arg("qdisc")).unwrap();
        (testbed.gateway.ip("link").unwrap(), qdiscs)
    };
    let before = state();
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut gateway = start(&testbed, "native", "", "")?;
        assert!(state().0.contains("floodway0") && !testbed.gateway.ip("address show floodway0")?.contains("inet"));
        gateway.process.signal(signal)?;
        gateway.process.wait()?;
        wait_until("the host to be as it was", || state() == before)?;
    }
    Ok(())
}

#[test]
fn rsyslog_gets_every_long_line_that_was_sent_while_it_was_stopped() -> Result<()> {
    const LINES: u32 = 1000;
    let outage = Duration::from_secs(setting("FLOODWAY_OUTAGE_SECONDS", 3)?);
    let testbed = host()?;
    let rsyslog = Rsyslog::new(false)?;
    let spool = TempDir::new()?;
    let mut process = rsyslog.start(&testbed)?;
    let _gateway = start(&testbed, "native", "", &format!("sweep = true\n[sweep]\ndirectory = {:?}", spool.path()))?;
    process.signal(Signal::SIGTERM)?;
    process.wait()?;

    let random = &mut fastrand::Rng::with_seed(1);
    let mut line = |number| {
        let trace: String = std::iter::repeat_with(|| random.alphabetic()).take(2970 + number as usize * 5).collect();
        format!("<10>app: line {number} {trace}")
    };
    let lines = Vec::from_iter((0..LINES).map(&mut line));
    let terminal = socket(&testbed.terminals.namespace, TERMINAL.v4, 0)?;
    for line in &lines {
        terminal.send_to(line.as_bytes(), (GATEWAY.v4, 514))?;
        std::thread::sleep(outage / LINES);
    }

    let _process = rsyslog.start(&testbed)?;
    let written = || std::fs::read_to_string(rsyslog.0.path().join("critical")).unwrap_or_default();
    wait_until("every line", || written().matches('\n').count() >= lines.len())?;
    assert!(written().lines().eq(&lines));
    Ok(())
}
