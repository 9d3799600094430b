//! Configs that `floodway init` has printed, in front of real servers; and the presets' checks.

use crate::offline::{floodway, pcap, request, spaced, tshark_counts};
use crate::protocols::{freeradius, write};
use crate::rig::*;
use crate::rsyslog::{Certificates, Collector};
use anyhow::Result;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::net::Ipv4Addr;
use std::time::Duration;
use tempfile::{NamedTempFile, TempDir};

const SERVER: Host = Host::server(1);

fn init(arguments: &str) -> Result<String> {
    output_of(floodway().args(["init", "--interface", TO_TERMINALS, "--from", "any"]).args(arguments.split(' ')))
}

/// The services listen on `address` in `namespace`, and the terminal sends to `to`.
fn carry_three_services(
    testbed: &Testbed,
    place: &str,
    namespace: &Namespace,
    [address, to]: [Ipv4Addr; 2],
) -> Result<()> {
    let folder = TempDir::new()?;
    let state = folder.path().display();
    let collector = Collector::new(namespace, address, "udp", &Certificates::new()?)?;
    let _rsyslog = collector.start()?;
    let _radius = freeradius(namespace, address, &folder)?;
    let users = "disableAuthorization yes\ncreateUser ann SHA one-secret AES another-secret\n";
    let snmp = format!("env MIBS= SNMP_PERSISTENT_DIR={state}");
    let options = format!("-f -Lo -On -n -C -c {}", write(&folder, "trapd.conf", users)?);
    let snmptrapd = spawn_listening(
        namespace,
        &format!("{snmp} snmptrapd {options} udp:{address}:162"),
        &format!("{address}:162"),
    )?;
    // The spool's place is the machine's own, so it is all that is edited.
    let config = init(&format!("syslog radius snmp {place}"))?.replace("/var/lib/floodway", &format!("{state}/spool"));
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?;
    wait_until("the backends to be up", || gateway.run(&["health"]).is_ok())?;

    let client = |command: String| run(&testbed.terminals.namespace, &command);
    for severity in ["crit", "info", "info"] {
        client(format!("logger -d -n {to} -P 514 -p user.{severity} marker"))?;
    }
    let login = "User-Name = ann\nUser-Password = right\n";
    let logins = write(&folder, "logins", &format!("{login}\n{login}\n{login}State = 0x01\n"))?;
    assert_eq!(
        client(format!("radclient -r 1 -t 10 -f {logins} {to} auth shared"))?.matches("Received Access-Accept").count(),
        3
    );
    let [link_down, failure, own] = ["1.3.6.1.6.3.1.1.5.3", "1.3.6.1.6.3.1.1.5.5", "1.3.6.1.4.1.32473.1.0.7"];
    let v3 = "-v3 -u ann -l authPriv -a SHA -A one-secret -x AES -X another-secret";
    for command in [
        format!("snmptrap -v1 -c public {to} 1.3.6.1.4.1.32473 {} 2 0 1", TERMINAL.v4),
        format!("snmptrap -v2c -c public {to} 1 {link_down}"),
        format!("snmptrap -v2c -c public {to} 1 {failure}"),
        format!("snmptrap -v2c -c public {to} 1 {own}"),
        format!("snmpinform -r0 -t10 -v2c -c public {to} 1 {own}"),
        format!("snmpinform -r0 -t10 {v3} {to} 1 {own}"),
    ] {
        client(format!("{snmp} {command}"))?;
    }
    wait_until("rsyslog's lines", || collector.log().matches("marker").count() == 3)?;
    wait_until("snmptrapd's lines", || {
        snmptrapd.log().lines().filter(|line| line.contains(&format!("UDP: [{}]", TERMINAL.v4))).count() == 6
    })?;

    // The encrypted inform is an ordinary trap, and comes after a request for the receiver's engine id.
    let expected = [
        "syslog critical=1 warning=0 notice=0 info=2 debug=0",
        "radius heartbeat=0 session=0 ongoing-login=1 accounting=0 login=2 other=0",
        "snmp state=2 inform=2 trap=2 authentication=1",
    ];
    let account = gateway.account_when(StatsSnapshot::is_at_rest)?;
    assert_eq!(account.delivered_by_name(), expected, "{place}");
    Ok(())
}

#[test]
fn one_gateway_carries_rsyslog_freeradius_and_snmptrapd_in_each_place() -> Result<()> {
    let local = Testbed::without_bridge()?;
    carry_three_services(&local, "--local", &local.gateway, [GATEWAY.v4; 2])?;
    let bridged = Testbed::new()?;
    carry_three_services(&bridged, &format!("--bridge {TO_BACKEND}"), &bridged.backend.namespace, [BACKEND.v4; 2])?;
    let routed = routed()?;
    let place = format!("--server udp://{} --source terminal", SERVER.v4);
    carry_three_services(&routed, &place, &routed.backend.namespace, [SERVER.v4, GATEWAY.v4])
}

#[test]
fn a_presets_check_finds_a_hung_kamailio_and_a_server_that_never_answers_beside_it() -> Result<()> {
    let testbed = routed()?;
    let servers = &testbed.backend.namespace;
    let folder = TempDir::new()?;
    let script = format!(
        "listen = udp:{}:5060\nfork = no\ndisable_tcp = yes\nloadmodule \"sl.so\"\nloadmodule \"sanity.so\"\n\
         request_route {{ if (sanity_check(\"17895\", \"7\")) sl_send_reply(\"200\", \"OK\"); }}\n",
        SERVER.v4
    );
    let command = format!("kamailio -E -f {} -Y {}", write(&folder, "kamailio.cfg", &script)?, folder.path().display());
    let mut kamailio = spawn_listening(servers, &command, &format!("{}:5060", SERVER.v4))?;
    let _mute = Recorder::start(socket(servers, Host::server(2).v4, 5060)?, false)?;
    let config = init(&format!("sip --source gateway --server udp://{},udp://{}", SERVER.v4, Host::server(2).v4))?;
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?;
    wait_for_fault(&gateway, 1, "the preset's check gets no answer")?;
    wait_for_servers(&gateway, |all| all[0]["up"] == true)?;
    kamailio.signal(Signal::SIGSTOP)?;
    wait_for_fault(&gateway, 0, "the preset's check gets no answer")?;
    // The other may only ignore the check, and is now the best there is.
    wait_for_servers(&gateway, |all| all[1]["up"] == true)?;
    kamailio.signal(Signal::SIGCONT)?;
    wait_for_servers(&gateway, |all| all[0]["up"] == true)?;
    assert!(!kamailio.log().contains("sanity"), "{}", kamailio.log());
    Ok(())
}

#[test]
fn checks_are_well_formed_and_servers_that_ignore_them_are_used() -> Result<()> {
    let testbed = routed()?;
    let checks = [
        ("sip", 5060, "sip.Method == \"OPTIONS\""),
        ("dns", 53, "dns.qry.type == 2"),
        ("gtpv2c", 2123, "gtpv2.message_type == 1 && gtpv2.rec == 0"),
        ("pfcp", 8805, "pfcp.msg_type == 1 && pfcp.recovery_time_stamp"),
        ("coap", 5683, "coap.type == 0 && coap.code == 0"),
    ];
    let recorder = |(_, port, _)| Recorder::start(socket(&testbed.backend.namespace, SERVER.v4, port)?, false);
    let recorders = checks.into_iter().map(recorder).collect::<Result<Vec<_>>>()?;
    let names = checks.map(|(name, ..)| name).join(" ");
    // The gateway's restart counter must not pass for a terminal's, so the mobile core's checks are for one source only.
    for (source, tail, expected) in
        [("terminal", "", [true; 5]), ("gateway", "check = false", [true, true, false, false, false])]
    {
        let config = init(&format!("{names} --server udp://{} --source {source}", SERVER.v4))? + tail;
        let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &config)?;
        wait_until("the backends to be up", || gateway.run(&["health"]).is_ok())?;
        drop(gateway);
        let mut frames = Vec::new();
        for ((_, port, _), recorder) in checks.iter().zip(&recorders) {
            frames.extend(recorder.take().into_iter().map(|(_, payload)| request(*port, payload)));
        }
        let file = NamedTempFile::new()?;
        std::fs::write(&file, pcap(&spaced(Duration::ZERO, frames)))?;
        let counts = tshark_counts(file.path(), &checks.map(|(.., filter)| format!("{filter} && !_ws.malformed")))?;
        assert_eq!(Vec::from_iter(counts.iter().map(|&count| count > 0)), expected, "{source}");
    }
    Ok(())
}
