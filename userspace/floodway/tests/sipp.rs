//! Real SIPp calls through a real gateway with the sip preset.

mod offline;

use anyhow::Result;
use floodway_testbed::{
    BACKEND, Endpoint, GatewayProcess, Load, Process, TO_BACKEND, TO_TERMINALS, Testbed, TrafficClass, output_of,
};
use std::time::Duration;

const PACE: u64 = 100;
const CALLS: u64 = 30;

/// Without retransmissions, so that a single lost message fails its call. It stops by itself.
fn sipp(end: &Endpoint, arguments: &str) -> Result<Process> {
    let arguments = format!("-i {} {arguments} -nr -nostdin -timeout 60s -timeout_error", end.host.v4);
    Process::spawn(end.namespace.command("sipp").args(arguments.split_whitespace()))
}

/// The gateway, and the callee behind it.
fn serve(testbed: &Testbed, pace: u64) -> Result<(GatewayProcess, Process)> {
    let config = offline::preset("sip")?.replace("eth1", TO_TERMINALS).replace("eth2", TO_BACKEND);
    let config = config.replace("rate = \"auto\"", &format!("rate = \"{pace}/s\""));
    let gateway = GatewayProcess::start(env!("CARGO_BIN_EXE_floodway"), &testbed.gateway, &config)?;
    let mut callee = sipp(&testbed.backend, "-sn uas -p 5060")?;
    let sockets = || output_of(testbed.backend.namespace.command("ss").arg("-Hlun"));
    callee.wait_until_ready(|_| sockets().is_ok_and(|sockets| sockets.contains(":5060")))?;
    Ok((gateway, callee))
}

#[test]
fn calls_that_are_up_hang_up_cleanly_in_a_flood_of_invites() -> Result<()> {
    let testbed = Testbed::new()?;
    let server = BACKEND.v4;
    let (gateway, _callee) = serve(&testbed, PACE)?;

    let mut callers = sipp(&testbed.terminals, &format!("{server} -sn uac -p 5070 -mp 6000 -m {CALLS} -r 30 -d 4000"))?;
    gateway.account_when(|account| account.receive("dialog").delivered == CALLS)?;
    // Those of its calls that get through stay up, so every BYE is from a call that was up before.
    let flood = format!("{server} -sn uac -p 5080 -mp 7000 -m 30000 -l 30000 -r {} -d 60000", 10 * PACE);
    let mut flood = sipp(&testbed.terminals, &flood)?;
    gateway.account_when(|account| account.receive("call").dropped > 0)?;
    let byes = || -> Result<u64> {
        let rules: Vec<floodway::RuleHits> = serde_json::from_str(&gateway.run(&["rule", "list", "--json"])?)?;
        Ok(rules.iter().filter(|rule| rule.name.as_deref() == Some("bye")).map(|rule| rule.hits).sum())
    };
    assert_eq!(byes()?, 0, "a call ended before the flood had filled the queue");

    assert!(callers.wait()?.success(), "{}", callers.log());
    flood.ensure_running()?;
    let account = gateway.account()?;
    let invites = account.receive("call");
    let dialog = account.receive("dialog");
    assert!(invites.dropped > 5 * invites.delivered, "that was no flood: {invites:?}");
    assert_eq!((byes()?, dialog.dropped, account.transmit("dialog").dropped), (CALLS, 0, 0));
    Ok(())
}

#[test]
fn every_call_completes_in_one_hosts_flood_of_options() -> Result<()> {
    let testbed = Testbed::new()?;
    let server = BACKEND.v4;
    let (gateway, _callee) = serve(&testbed, 550)?;
    let options = TrafficClass::new(0, "OPTIONS sip:example.com SIP/2.0\r\n");
    let options = TrafficClass { port: 5060, first_terminal: [192, 0, 2, 66].into(), ..options };
    // The flood takes its part of the pace and ends at the backend's interface, so the callee sees only calls.
    let flood = Load { rate: Some(1500), count: 90_000, duration: Duration::from_secs(60), ..Load::new([options]) };
    let flood = flood.start(&testbed.terminals)?;
    gateway.account_when(|account| account.receive("urgent").dropped > 0)?;

    let mut callers = sipp(&testbed.terminals, &format!("{server} -sn uac -p 5070 -mp 6000 -m 60 -r 20 -d 500"))?;
    assert!(callers.wait()?.success(), "{}", callers.log());
    assert!(!flood.is_finished(), "the flood ended before the calls");
    flood.stop()?;
    let account = gateway.account()?;
    assert_eq!((account.receive("call").delivered, account.receive("dialog").delivered), (60, 120));
    Ok(())
}

#[test]
fn calls_whose_invites_are_fragmented_complete_in_a_flood_of_such_invites() -> Result<()> {
    let testbed = Testbed::new()?;
    let server = BACKEND.v4;
    let (gateway, _callee) = serve(&testbed, 550)?;
    let candidates = "a=candidate:1 1 UDP 2130706431 192.0.2.1 6000 typ host\n".repeat(60);
    let built_in = std::process::Command::new("sipp").args(["-sd", "uac"]).output()?.stdout;
    let scenario = tempfile::NamedTempFile::new()?;
    std::fs::write(&scenario, String::from_utf8(built_in)?.replace("a=rtpmap", &(candidates + "a=rtpmap")))?;
    let calls =
        |arguments: &str| sipp(&testbed.terminals, &format!("{server} -sf {} {arguments}", scenario.path().display()));

    testbed.terminals.namespace.ip(&format!("address add 192.0.2.66/24 dev {}", testbed.terminals.interface))?;
    let mut flood = calls("-i 192.0.2.66 -p 5080 -mp 7000 -m 100000 -l 100000 -r 2000 -d 60000")?;
    gateway.account_when(|account| account.receive("call").dropped > 0)?;
    let mut callers = calls("-p 5070 -mp 6000 -m 60 -r 20 -d 500")?;
    assert!(callers.wait()?.success(), "{}", callers.log());
    flood.ensure_running()?;

    let account = gateway.account()?;
    let invites = account.receive("call");
    assert!(invites.dropped > 2 * invites.delivered, "that was no flood: {invites:?}");
    let frames = account.0["workers"][0]["received"].as_u64().unwrap_or(0);
    assert!(frames >= 3 * invites.offered, "{frames} frames cannot be {} fragmented INVITEs", invites.offered);
    Ok(())
}
