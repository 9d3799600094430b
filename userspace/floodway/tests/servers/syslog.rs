//! Devices that log to real rsyslog collectors, which stop and start.

use crate::rig::*;
use crate::rsyslog::{Certificates, Collector};
use anyhow::{Context, Result};
use floodway_testbed::{GATEWAY, Host, Namespace, Process, TO_TERMINALS, Task, setting, wait_until};
use nix::sys::signal::Signal;
use std::collections::HashSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};
use tempfile::TempDir;

const DEVICES: u16 = 200;
/// Each millisecond one device logs, and the flooding one logs so many lines.
const FLOOD: usize = 4;

fn line(number: usize, device: u16) -> String {
    let padding = if number.is_multiple_of(251) { 8000 } else { 60 };
    let severity = if device == DEVICES { 14 } else { 11 };
    format!("<{severity}>app: {number} {}", "x".repeat(padding))
}

/// Gives each line's device and the time when it was sent, in order.
fn log_from(devices: Vec<UdpSocket>) -> Task<Vec<(u16, Instant)>> {
    Task::spawn(None, move |stop| {
        let mut sent = Vec::new();
        for quiet in (0..DEVICES).cycle().take(120_000).take_while(|_| !stop.load(Relaxed)) {
            for device in [DEVICES; FLOOD].into_iter().chain([quiet]) {
                devices[usize::from(device)].send_to(line(sent.len(), device).as_bytes(), (GATEWAY.v4, PORT))?;
                sent.push((device, Instant::now()));
            }
            sleep(Duration::from_millis(1));
        }
        Ok(sent)
    })
}

/// Gives the time just before.
fn end(collector: &mut Process) -> Result<Instant> {
    let time = Instant::now();
    collector.signal(Signal::SIGTERM)?;
    collector.wait().map(|_| time)
}

fn collectors_restart_and_fail(scheme: &str) -> Result<()> {
    let testbed = routed()?;
    // Logs need no return route, so no ICMP error about them reaches the gateway.
    testbed.backend.namespace.ip(&format!("route replace default dev {}", testbed.backend.interface))?;
    let certificates = Certificates::new()?;
    let collector = |address| Collector::new(&testbed.backend.namespace, address, scheme, &certificates);
    let collectors = first_servers(2).map(collector).collect::<Result<Vec<_>>>()?;
    let mut running = collectors.iter().map(Collector::start).collect::<Result<Vec<_>>>()?;

    let spool = TempDir::new()?;
    let backend = match scheme {
        "udp" => udp_servers(first_servers(2), "terminal", "20000/s"),
        _ => {
            let urls = Vec::from_iter(first_servers(2).map(|address| format!("{scheme}://{address}:514")));
            let tls = if scheme == "tls" { certificates.trust() + &certificates.identity() } else { String::new() };
            format!("servers = {urls:?}\n{tls}")
        }
    };
    let config = format!(
        "terminals = {{ interface = '{TO_TERMINALS}', from = ['198.18.0.0/15'] }}\n\
         sweep = {{ directory = {:?} }}\n\
         [[backend]]\nname = 'collectors'\npreset = 'syslog'\n{backend}",
        spool.path(),
    );
    let gateway = start(&testbed.gateway, &config)?;
    let load = log_from(devices(&testbed, DEVICES + 1)?);

    sleep(Duration::from_secs(1));
    let mut deaths = vec![end(&mut running[0])?];
    wait_for_servers(&gateway, |servers| servers[0]["up"] == false)?;
    running[0] = collectors[0].start()?;
    wait_for_servers(&gateway, |servers| servers[0]["up"] == true)?;
    sleep(Duration::from_secs(2));
    deaths.extend(running.iter_mut().map(end).collect::<Result<Vec<_>>>()?);
    sleep(Duration::from_secs(setting("FLOODWAY_OUTAGE_SECONDS", 3)?));
    assert!(gateway.run(&["health"]).is_err());
    gateway.account_when(|account| account.sum(|flow| flow.swept) > 0)?;
    let _running = collectors.iter().map(Collector::start).collect::<Result<Vec<_>>>()?;
    wait_for_servers(&gateway, |servers| servers.iter().all(|server| server["up"] == true))?;
    let sent = load.stop()?;
    let account = gateway.account_when(|account| account.sum(|flow| flow.swept) == 0 && account.is_at_rest())?;
    assert_eq!(account.sum(|flow| flow.dropped), 0, "{}", account.0);

    let logs = || collectors.iter().map(Collector::log).collect::<String>();
    let mut size = 0;
    wait_until("the collectors to finish", || {
        sleep(Duration::from_millis(500));
        let now = logs().len();
        std::mem::replace(&mut size, now) == now
    })?;
    let mut seen = vec![0; sent.len()];
    let mut cut_short = 0;
    for logged in logs().lines() {
        let (sender, text) = logged.split_once(' ').context("no sender")?;
        let number: Option<usize> = text.split(' ').nth(1).and_then(|number| number.parse().ok());
        let Some(number) = number.filter(|&number| sent.get(number).is_some_and(|it| text == line(number, it.0)))
        else {
            // rsyslog logs the part of a record that it had when it stopped.
            cut_short += 1;
            assert!(scheme != "udp" && cut_short <= deaths.len(), "{logged}");
            continue;
        };
        assert!(scheme != "udp" || sender == device(sent[number].0).to_string(), "{logged}");
        seen[number] += 1;
    }
    let missing = Vec::from_iter((0..sent.len()).filter(|&number| seen[number] == 0).map(|number| sent[number].1));
    let resent: u64 = wait_for_servers(&gateway, |_| true)?.iter().filter_map(|server| server["resent"].as_u64()).sum();
    let duplicates: u64 = seen.iter().map(|&times: &u64| times.saturating_sub(1)).sum();
    let distance = |time: &Instant| deaths.iter().map(|&death| death.max(*time) - death.min(*time)).min();
    let longest = missing.iter().filter_map(distance).max().unwrap_or_default();
    println!(
        "{scheme}: {} sent, {} missing within {longest:?} of a stop, {duplicates} twice, {resent} resent",
        sent.len(),
        missing.len()
    );
    assert!(duplicates <= resent && seen.iter().all(|&times| times <= 1 + deaths.len() as u64));
    if scheme == "udp" {
        // A probe that is slowed by a busy machine still finds the port closed long before this.
        assert!(longest < Duration::from_millis(setting("FLOODWAY_LOSS_MILLISECONDS", 1500)?));
    } else {
        assert!(missing.is_empty());
    }
    Ok(())
}

#[test]
fn over_udp_only_a_dying_collectors_last_moments_are_lost() -> Result<()> {
    collectors_restart_and_fail("udp")
}

#[test]
fn over_tcp_no_line_is_missing() -> Result<()> {
    collectors_restart_and_fail("tcp")
}

#[test]
fn over_tls_no_line_is_missing() -> Result<()> {
    collectors_restart_and_fail("tls")
}

#[test]
fn what_a_killed_collector_had_not_read_goes_to_the_other() -> Result<()> {
    let testbed = routed()?;
    let certificates = Certificates::new()?;
    let collector = |address| Collector::new(&testbed.backend.namespace, address, "tcp", &certificates);
    let collectors = first_servers(2).map(collector).collect::<Result<Vec<_>>>()?;
    let mut running = collectors.iter().map(Collector::start).collect::<Result<Vec<_>>>()?;
    let backend = "servers = ['tcp://198.51.100.1', 'tcp://198.51.100.2']\nbalance = 'failover'";
    let gateway = start(&testbed.gateway, &config(backend))?;
    running[0].signal(Signal::SIGSTOP)?;
    let terminal = socket(&testbed.terminals.namespace, device(0), 0)?;
    let lines = Vec::from_iter((0..3000).map(|number| line(number, 0)));
    lines.iter().try_for_each(|line| terminal.send_to(line.as_bytes(), (GATEWAY.v4, PORT)).map(drop))?;
    gateway
        .account_when(|account| account.receive("bulk").delivered > 100 && account.receive("bulk").offered == 3000)?;
    running[0].signal(Signal::SIGKILL)?;

    wait_until("every line", || collectors[1].log().lines().count() >= lines.len())?;
    let log = collectors[1].log();
    let logged = HashSet::<&str>::from_iter(log.lines().filter_map(|line| Some(line.split_once(' ')?.1)));
    assert_eq!(logged, lines.iter().map(String::as_str).collect());
    Ok(())
}

#[test]
fn no_payload_forges_a_line_in_rsyslog() -> Result<()> {
    let testbed = routed()?;
    let collector = Collector::new(&testbed.backend.namespace, Host::server(1).v4, "tcp", &Certificates::new()?)?;
    let _running = collector.start()?;
    let payloads = ["<14>a\n<0>forged", "5 <14>b<0>forged", "999 <14>c", "<14>d\r\n10 <0>forged\n", "<14>last"];
    for framing in ["octet-count", "newline"] {
        let before = collector.log().lines().count();
        let backend = format!(
            "servers = ['tcp://198.51.100.1']\nframing = '{framing}'\nformat = '{{payload}} from={{terminal}}'"
        );
        let _gateway = start(&testbed.gateway, &config(&backend))?;
        let terminal = socket(&testbed.terminals.namespace, device(6), 0)?;
        payloads.iter().try_for_each(|payload| terminal.send_to(payload.as_bytes(), (GATEWAY.v4, PORT)).map(drop))?;
        wait_until("the last line", || collector.log().lines().skip(before).any(|line| line.contains("last")))?;
        let log = collector.log();
        assert_eq!(log.lines().count() - before, payloads.len(), "{log}");
        assert!(log.lines().all(|line| line.ends_with(" from=198.18.0.7")), "{log}");
    }
    Ok(())
}

#[test]
fn without_root_loggers_lines_reach_a_server_by_its_name() -> Result<()> {
    let host = Namespace::new()?;
    let collector = Collector::new(&host, Ipv4Addr::LOCALHOST, "tcp", &Certificates::new()?)?;
    let _running = collector.start()?;
    let _echo = Recorder::start(socket(&host, Ipv4Addr::LOCALHOST, 7)?, true)?;
    let folder = TempDir::new()?;
    std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o777))?;
    // The build's own folder may be closed to that user.
    std::fs::copy(FLOODWAY, folder.path().join("floodway"))?;
    let config = "terminals = { listen = '127.0.0.1:5514' }
        control = { socket = 'control.sock' }
        priority = [{ name = 'all' }]
        backend = [
            { name = 'logs', servers = ['tcp://localhost:514'] },
            { name = 'echo', udp_ports = [5007], servers = ['udp://127.0.0.1:7'], source = 'gateway', rate = '1000/s' },
        ]";
    std::fs::write(folder.path().join("floodway.toml"), config)?;
    let nobody = "--reuid=65534 --regid=65534 --clear-groups --pdeathsig=keep ./floodway run floodway.toml";
    let mut gateway = Process::spawn(host.command("setpriv").current_dir(&folder).args(nobody.split(' ')))?;
    gateway.wait_until_ready(|_| folder.path().join("control.sock").exists())?;

    (0..20).try_for_each(|number| run(&host, &format!("logger -d -n 127.0.0.1 -P 5514 line {number}")).map(drop))?;
    wait_until("every line", || collector.log().lines().count() == 20).with_context(|| gateway.log())?;
    assert!(collector.log().lines().zip(0..).all(|(line, number)| line.ends_with(&format!("line {number}"))));
    for len in [1, 1400, 60_000] {
        let terminal = socket(&host, Ipv4Addr::LOCALHOST, 0)?;
        assert_eq!(ask(&terminal, (Ipv4Addr::LOCALHOST, 5007), &vec![7; len])?, vec![7; len]);
    }
    Ok(())
}
