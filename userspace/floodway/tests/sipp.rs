//! Real SIPp calls through a real gateway with the sip preset.

mod offline;

use anyhow::Result;
use floodway_testbed::{BACKEND, End, Gateway, Process, TO_BACKEND, TO_TERMINALS, Testbed, output_of};

const PACE: u64 = 100;
const CALLS: u64 = 30;

/// Without retransmissions, so that a single lost message fails its call. It stops by itself.
fn sipp(end: &End, arguments: &str) -> Result<Process> {
    let arguments = format!("{arguments} -i {} -nr -nostdin -timeout 60s -timeout_error", end.host.v4);
    Process::spawn(end.namespace.command("sipp").args(arguments.split_whitespace()))
}

#[test]
fn calls_that_are_up_hang_up_cleanly_in_a_flood_of_invites() -> Result<()> {
    let (testbed, server) = (Testbed::new()?, BACKEND.v4);
    let config = offline::preset("sip")?.replace("eth1", TO_TERMINALS).replace("eth2", TO_BACKEND);
    let config = config.replace("5000/s", &format!("{PACE}/s"));
    let gateway = Gateway::start(env!("CARGO_BIN_EXE_floodway"), &testbed.gateway, &config)?;
    let mut callee = sipp(&testbed.backend, "-sn uas -p 5060")?;
    let sockets = || output_of(testbed.backend.namespace.command("ss").arg("-Hlun"));
    callee.wait_until_ready(|_| sockets().is_ok_and(|sockets| sockets.contains(":5060")))?;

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
    let (invites, dialog) = (account.receive("call"), account.receive("dialog"));
    assert!(invites.dropped > 5 * invites.delivered, "that was no flood: {invites:?}");
    assert_eq!((byes()?, dialog.dropped, account.transmit("dialog").dropped), (CALLS, 0, 0));
    Ok(())
}
