//! Ordinary programs on both sides, with every offload at its default.

use crate::*;
use floodway_testbed::{BACKEND, GATEWAY, Process, output_of, wait_until};
use nix::sys::signal::Signal;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};

const BOTH: [IpAddr; 2] = [IpAddr::V4(BACKEND.v4), IpAddr::V6(BACKEND.v6)];

fn socket(namespace: &floodway_testbed::Namespace, address: &str) -> Result<UdpSocket> {
    let socket = namespace.enter(|| UdpSocket::bind(address))?;
    socket.set_read_timeout(Some(Duration::from_secs(10)))?;
    Ok(socket)
}

/// Sends a request and has the server echo it.
fn echo(client: &UdpSocket, server: &UdpSocket, to: IpAddr, payload: &[u8]) -> Result<()> {
    let mut buffer = vec![0; 65_536];
    client.send_to(payload, (to, server.local_addr()?.port()))?;
    let (len, from) = server.recv_from(&mut buffer)?;
    assert_eq!(&buffer[..len], payload);
    server.send_to(payload, from)?;
    let len = client.recv(&mut buffer)?;
    assert_eq!(&buffer[..len], payload);
    Ok(())
}

fn ping_and_tcp(testbed: &Testbed) -> Result<()> {
    let listener = testbed.backend.namespace.enter(|| TcpListener::bind("[::]:514"))?;
    for address in BOTH {
        output_of(testbed.terminals.namespace.command("ping").args(["-c1", "-W10", &address.to_string()]))?;
        let mut client = testbed
            .terminals
            .namespace
            .enter(|| TcpStream::connect_timeout(&(address, 514).into(), Duration::from_secs(10)))?;
        let mut server = listener.accept()?.0;
        let mut received = Vec::new();
        let sent = Vec::from_iter((0..1 << 20).map(|at| (at % 251) as u8));
        server.set_read_timeout(Some(Duration::from_secs(10)))?;
        std::thread::scope(|scope| {
            scope.spawn(|| client.write_all(&sent).and_then(|()| client.shutdown(std::net::Shutdown::Write)).unwrap());
            server.read_to_end(&mut received)
        })?;
        assert!(received == sent);
    }
    Ok(())
}

#[test]
fn logger_reaches_rsyslog_over_both_families() -> Result<()> {
    let testbed = Testbed::new()?;
    let folder = tempfile::tempdir()?;
    let severe =
        "[[rule]]\nname = 'severe'\npriority = 'urgent'\nmatch = [{ offset = 1, decimal = '0..=3', mask = 7 }]";
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config("1000/s", severe))?;
    let [settings, log, pid] = ["rsyslog.conf", "log", "pid"].map(|name| folder.path().join(name));
    let rules = format!("module(load=\"imudp\")\ninput(type=\"imudp\" port=\"514\")\n*.* {}\n", log.display());
    std::fs::write(&settings, rules)?;
    // A copy, because Ubuntu confines the installed program to its own files.
    let program = folder.path().join("rsyslogd");
    output_of(std::process::Command::new("cp").arg("/usr/sbin/rsyslogd").arg(&program))?;
    let backend = &testbed.backend.namespace;
    let mut rsyslog = Process::spawn(backend.command(program).args(["-n", "-f"]).arg(settings).arg("-i").arg(pid))?;
    rsyslog.wait_until_ready(|_| {
        output_of(backend.command("ss").arg("-Hlun")).is_ok_and(|sockets| sockets.matches(":514").count() == 2)
    })?;

    let lines = BOTH.into_iter().flat_map(|address| {
        ["local3.crit", "user.info"].map(|level| (address, level, format!("{level} to {address}")))
    });
    for (address, level, text) in lines.clone() {
        output_of(testbed.terminals.namespace.command("logger").args([
            "-d",
            "-n",
            &address.to_string(),
            "-p",
            level,
            &text,
        ]))?;
    }
    wait_until("rsyslog to log every line", || {
        std::fs::read_to_string(&log).is_ok_and(|log| lines.clone().all(|(.., text)| log.contains(&text)))
    })?;
    let account = gateway.account_at_rest(4)?;
    assert_eq!((account.receive("urgent").delivered, account.receive("bulk").delivered), (2, 2));
    Ok(())
}

#[test]
fn replies_come_back_through_the_transmit_chains_and_other_traffic_passes() -> Result<()> {
    let testbed = Testbed::new()?;
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config("1000/s", ""))?;
    let client = socket(&testbed.terminals.namespace, "[::]:0")?;
    let server = socket(&testbed.backend.namespace, "[::]:514")?;
    let other = socket(&testbed.backend.namespace, "[::]:515")?;
    let host = socket(&testbed.gateway, "[::]:514")?;
    for address in BOTH {
        for payload in [&b""[..], b"ALARM", &[7; 1401]] {
            echo(&client, &server, address, payload)?;
        }
        echo(&client, &server, address, &[9; 4000])?;
        echo(&client, &other, address, b"another port")?;
    }
    echo(&client, &host, GATEWAY.v4.into(), b"for the gateway's own host")?;
    ping_and_tcp(&testbed)?;

    let account = gateway.account_at_rest(16)?;
    assert_eq!((account.receive("urgent").delivered, account.receive("bulk").delivered), (2, 6));
    // A reply that no rule matches goes first.
    assert_eq!(account.transmit("urgent").delivered, 8);
    assert_eq!(account.0["passed"], serde_json::json!({"host": 1}));
    Ok(())
}

#[test]
fn senders_outside_from_pass_unranked_while_the_pace_has_room() -> Result<()> {
    let rig = Rig::new(&config("1M/s", ""))?;
    rig.send(load([TrafficClass { first_terminal: [203, 0, 113, 1].into(), ..bulk() }], 10_000, 100))?;
    rig.sink.wait_for(100)?;
    assert_eq!(rig.gateway.account_at_rest(0)?.passed("outside_from"), 100);
    Ok(())
}

#[test]
fn traffic_flows_on_and_no_program_is_left_however_it_ends() -> Result<()> {
    let testbed = Testbed::new()?;
    let client = socket(&testbed.terminals.namespace, "[::]:0")?;
    let server = socket(&testbed.backend.namespace, "[::]:514")?;
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGKILL] {
        let mut gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config("1000/s", ""))?;
        assert!(is_attached(&testbed)?);
        echo(&client, &server, BOTH[0], b"through the gateway")?;
        gateway.process.signal(signal)?;
        assert_eq!(gateway.process.wait()?.success(), signal != Signal::SIGKILL);
        wait_until("XDP to be detached", || !is_attached(&testbed).unwrap())?;
        BOTH.into_iter().try_for_each(|address| echo(&client, &server, address, b"across the bridge"))?;
    }
    ping_and_tcp(&testbed)
}

#[test]
fn sigterm_delivers_what_it_can_and_reports_the_rest() -> Result<()> {
    for (rate, sent) in [("2000/s", 1000), ("100/s", 2000)] {
        let mut rig = Rig::new(&config(rate, ""))?;
        rig.send(load([bulk()], 100_000, sent))?;
        rig.gateway.process.signal(Signal::SIGTERM)?;
        assert!(rig.gateway.process.wait()?.success());
        rig.sink.wait_for_silence()?;
        let delivered = rig.sink.total();
        assert_eq!(delivered == sent, rate == "2000/s");
        let report =
            format!("offered {sent}: {delivered} delivered, 0 in the spool, 0 dropped, {} left", sent - delivered);
        assert!(rig.gateway.process.log().contains(&report), "{}", rig.gateway.process.log());
    }
    Ok(())
}
