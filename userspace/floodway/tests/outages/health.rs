//! What an operator, and keepalived, are told of a backend.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use std::process::Command;

fn health(gateway: &GatewayProcess, arguments: &[&str]) -> Result<(Option<i32>, String)> {
    let output = gateway.command().arg("health").args(arguments).output()?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?))
}

#[test]
fn health_stats_and_the_log_say_when_a_backend_is_down_and_why() -> Result<()> {
    let other = "[[backend]]\nname = 'other'\nudp_ports = [1812]\nlocal = true";
    let mut rig = Rig::start(Testbed::without_bridge()?, |_| config("local = true", None, other))?;
    let _other = rig.listen(1812)?;
    rig.wait_until_down("nothing listens")?;
    wait_until("the other", || {
        health(&rig.gateway, &["--backend", "other"]).is_ok_and(|(status, _)| status == Some(0))
    })?;
    let (status, line) = health(&rig.gateway, &[])?;
    assert_eq!((status, line.lines().count()), (Some(1), 1));
    assert!(line.starts_with("unhealthy: \"collector\" is down for ") && line.contains("[514, 515]"), "{line}");
    assert!(rig.gateway.run(&["stats"])?.contains("nothing listens"));
    assert!(rig.gateway.stats()?["backends"][0]["down_seconds"].as_f64().is_some());
    assert!(health(&rig.gateway, &["--backend", "typo"])?.1.contains("no backend named \"typo\""));
    rig.wait_for_log("\"collector\" is down, and its messages wait: nothing listens")?;

    let listener = rig.listen(514)?;
    rig.wait_for_log("\"collector\" is up")?;
    assert_eq!(health(&rig.gateway, &[])?, (Some(0), "healthy: \"collector\" is up, \"other\" is up\n".into()));
    drop(listener);
    let stuck = rig.service.listen(rig.host(), ([0; 4], 514).into(), LARGE_BUFFER, ReadPattern::Stuck)?;
    rig.send(1, GATEWAY, 100)?;
    rig.wait_until_down("stopped reading")?;
    rig.gateway.run(&["discard", "urgent", "--backend", "collector"])?;
    // No message waits, and none comes to show that the service is back.
    drop(stuck);
    let _listener = rig.listen(514)?;
    rig.gateway.account_when(|account| account.0["backends"][0]["up"] == true)?;
    rig.stop()?;
    assert_eq!(health(&rig.gateway, &[])?.0, Some(1));
    Ok(())
}

#[test]
fn a_bridged_backend_is_down_without_a_carrier() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    assert_eq!(health(&rig.gateway, &[])?.0, Some(0));
    rig.ip(&format!("link set {TO_BACKEND} down"))?;
    rig.wait_until_down("has no carrier")?;
    rig.ip(&format!("link set {TO_BACKEND} up"))?;
    rig.ip(&format!("link set {TO_TERMINALS} down"))?;
    let expected = (Some(1), format!("unhealthy: {TO_TERMINALS:?} is gone or has no carrier\n"));
    wait_until("the terminals' link", || health(&rig.gateway, &[]).is_ok_and(|health| health == expected))
}

#[test]
fn the_shipped_alert_fires_after_thirty_seconds() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let alerts = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/prometheus/alerts.yml");
    let case = |time: &str, samples: &str| {
        format!(
            r#"{{ eval_time: {time}, expr: 'count(ALERTS{{alertname="FloodwayBackendDown", alertstate="firing", severity="critical"}})', exp_samples: [{samples}] }}"#
        )
    };
    let series = r#"{ series: 'floodway_backend_up{backend="collector"}', values: "1 0 0 0 0 0" }"#;
    let cases = [case("30s", ""), case("40s", "{ value: 1 }")].join(", ");
    let test = format!("{{ interval: 10s, input_series: [{series}], promql_expr_test: [{cases}] }}");
    let path = folder.path().join("test.yml");
    std::fs::write(&path, format!("{{ rule_files: [{alerts:?}], evaluation_interval: 10s, tests: [{test}] }}"))?;
    output_of(Command::new("promtool").args(["test", "rules"]).arg(path)).map(drop)
}

#[test]
fn messages_that_expire_or_are_refused_by_a_link_are_logged() -> Result<()> {
    let text = config(&bridged("1000/s"), None, "").replace("name = \"bulk\"\n", "name = 'bulk'\nmax_age = '50ms'\n");
    let rig = Rig::start(Testbed::new()?, |_| text)?;
    let _listener = rig.listen(514)?;
    rig.send(1, BACKEND, 2000)?;
    let account = rig.gateway.account_at_rest(2000)?;
    let delivered = account.receive("bulk").delivered;
    let expired = account.dropped("bulk", "expired");
    rig.wait_for(1, delivered)?;
    rig.wait_for_log(&format!("\"bulk\" messages are no longer dropped (expired), after {expired}"))?;
    // A veth refuses what its peer has no room for.
    rig.host().ip(&format!("link set {} mtu 1280", rig.testbed.backend.interface))?;
    load([TrafficClass { size: 1400, ..class(URGENT) }], BACKEND, 1000, 2).run(&rig.testbed.terminals)?;
    rig.wait_for_log("\"urgent\" messages are being dropped (send_failed)")
}

#[test]
fn a_source_s_served_is_what_the_service_gets_from_it() -> Result<()> {
    let source = "[[source]]\nname = 'branch'\nfrom = ['192.0.2.64/26']";
    let expiring = |text: String| text.replace("name = \"urgent\"\n", "name = 'urgent'\nmax_age = '5ms'\n");
    let rig = Rig::start(Testbed::new()?, |spool| expiring(config(&bridged("5000/s"), Some(spool), source)))?;
    let _listener = rig.listen(514)?;
    rig.gateway.run(&["pause"])?;
    load([TrafficClass { first_terminal: [192, 0, 2, 66].into(), ..class(1) }], BACKEND, 40_000, 3000)
        .run(&rig.testbed.terminals)?;
    rig.wait_until_swept(3000)?;
    rig.resume()?;
    rig.assert_whole(1, 3000)?;
    rig.send(URGENT, BACKEND, 5000)?;
    let account = rig.gateway.account_at_rest(8000)?;
    rig.wait_for(URGENT, account.receive("urgent").delivered)?;
    let served = [0, 1].map(|source| account.0["backends"][0]["sources"][source]["served"].as_u64());
    assert_eq!(served, [Some(rig.service.received(URGENT)), Some(3000)]);
    Ok(())
}

#[test]
fn the_doctor_offers_no_command_that_would_cut_a_router_off() -> Result<()> {
    let testbed = Testbed::without_bridge()?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("floodway.toml");
    std::fs::write(&path, config(&bridged("1000/s"), None, ""))?;
    let report = String::from_utf8(testbed.gateway.command(FLOODWAY).arg("doctor").arg(path).output()?.stdout)?;
    assert!(report.contains("has the address 192.0.2.254") && !report.contains("master"), "{report}");
    Ok(())
}

/// A host with a gateway and keepalived, on a port of the testbed's bridge.
struct Node {
    namespace: Namespace,
    gateway: GatewayProcess,
    service: UdpService,
    host: Host,
    _keepalived: Process,
    _folder: tempfile::TempDir,
}

impl Node {
    fn start(testbed: &Testbed, number: u8, priority: u8) -> Result<Self> {
        let namespace = Namespace::new()?;
        let folder = tempfile::tempdir()?;
        let host = Host { mac: [2, 0, 0, 0, 0, number], ..VIRTUAL };
        let peer = format!("name {TO_TERMINALS} index 1000 address {} netns {}", host.mac_text(), namespace.path());
        testbed.gateway.ip(&format!("link add name node{number} up master {BRIDGE} type veth peer {peer}"))?;
        shell(
            &namespace,
            &format!("ip address add 192.0.2.{number}/24 dev {TO_TERMINALS}; ip link set {TO_TERMINALS} up"),
        )?;
        let text = config(&local("2000/s"), Some(&folder.path().join("spool")), "");
        let gateway = GatewayProcess::start(FLOODWAY, &namespace, &text)?;
        let socket = gateway.socket_path().display().to_string();
        let settings = format!(
            r#"global_defs {{
                script_user root
            }}
            vrrp_script floodway {{
                script "{FLOODWAY} health --socket {socket}"
                interval 1
            }}
            vrrp_instance collector {{
                interface {TO_TERMINALS}
                virtual_router_id 51
                priority {priority}
                version 3
                advert_int 0.2
                virtual_ipaddress {{
                    {}/32
                }}
                track_script {{
                    floodway
                }}
            }}"#,
            VIRTUAL.v4
        );
        std::fs::write(folder.path().join("keepalived.conf"), settings)?;
        let mut command = namespace.command("keepalived");
        command.args(["--dont-fork", "--log-console", "--no-syslog", "--vrrp"]);
        for (option, name) in [("--use-file", "keepalived.conf"), ("--pid", "pid"), ("--vrrp_pid", "vrrp.pid")] {
            command.arg(option).arg(folder.path().join(name));
        }
        let keepalived = Process::spawn(&mut command)?;
        Ok(Self { namespace, gateway, service: UdpService::default(), host, _keepalived: keepalived, _folder: folder })
    }

    fn listen(&self) -> Result<ListeningSocket> {
        self.service.listen(&self.namespace, ([0; 4], 514).into(), LARGE_BUFFER, ReadPattern::Prompt)
    }

    fn has_address(&self) -> bool {
        self.namespace.ip("address show").is_ok_and(|addresses| addresses.contains(&VIRTUAL.v4.to_string()))
    }
}

#[test]
fn keepalived_moves_the_address_from_a_dead_collector_whose_backlog_arrives_when_both_are_back() -> Result<()> {
    let testbed = lossless(Testbed::new()?)?;
    let first = Node::start(&testbed, 11, 150)?;
    let second = Node::start(&testbed, 12, 100)?;
    let collector = first.listen()?;
    let _standby = second.listen()?;
    wait_until("the first to have the address", || first.has_address() && !second.has_address())?;
    load([class(1)], first.host, 2000, 100).run(&testbed.terminals)?;
    first.service.wait_for(1, 100)?;

    drop(collector);
    load([class(2)], first.host, 20_000, 6000).run(&testbed.terminals)?;
    wait_until("the address to move", || !first.has_address() && second.has_address())?;
    load([class(3)], second.host, 2000, 500).run(&testbed.terminals)?;
    second.service.wait_for(3, 500)?;
    first.gateway.account_when(|account| account.receive("bulk").swept == 6000)?;

    let _collector = first.listen()?;
    first.service.wait_for(2, 6000)?;
    assert!(first.has_address());
    assert_eq!((first.service.report().class(2).faults(), second.service.received(2)), (0, 0));
    Ok(())
}
