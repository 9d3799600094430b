//! What every driver must do.

use crate::frames::frame;
use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::time::Duration;

pub fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").expect("Linux has it");
    release.split(['.', '-', '+']).take(2).map(|part| part.parse::<u32>().expect("it is a version")).ge([major, minor])
}

pub fn small() -> Setup {
    Setup { rates: ["20000/s", "unlimited"], frames: 4096, ring: 1024, ..Setup::default() }
}

/// For each port: its XDP mode, and whether it is zero-copy, which the gateway has from XDP_OPTIONS.
pub fn assert_modes(rig: &Rig, modes: [(&str, bool); 2]) -> Result<()> {
    let ports = rig.at_rest()?.0["interfaces"].take();
    let found = [0, 1].map(|port| json!([ports[port]["xdp_mode"], ports[port]["zero_copy"]]));
    assert_eq!(json!(found), json!(modes), "{}", rig.gateway.process.log());
    Ok(())
}

/// Order is not checked: QEMU's cables change it now and then, under a plain bridge too.
pub fn assert_intact(received: &SinkReport) {
    assert_eq!((received.all().duplicates, received.all().damaged), (0, 0));
}

/// The sink's last urgent message is among the last that were sent, yet it comes long before the last of the bulk.
pub fn assert_ranks(rig: &Rig, from: &Endpoint, to: &Endpoint) -> Result<()> {
    let sink = Sink::start(to)?;
    Load { batch: 1, ..mix(600, 10_000) }.run(from)?;
    sink.wait_for(600)?;
    let received = sink.finish()?;
    let [urgent, bulk] = [URGENT, BULK].map(|id| received.class(id).last().expect("all arrived"));
    assert!(bulk > urgent + Duration::from_millis(200), "{}", rig.gateway.stats()?);
    assert_intact(&received);
    Ok(())
}

/// More comes than the ring holds while the gateway is stopped. When it has hung, the bridge carries on.
pub fn assert_sheds(rig: &mut Rig) -> Result<()> {
    let Testbed { terminals, backend, .. } = &rig.testbed;
    let sender = RawSocket::open(&terminals.namespace, terminals.interface)?;
    let mut receiver = RawSocket::open(&backend.namespace, backend.interface)?;
    let alarm = frame(&[], b"ALARM in a full frame");
    let bulk = frame(&[], b"bulk in a full frame");
    let before = rig.at_rest()?;
    rig.gateway.process.signal(Signal::SIGSTOP)?;
    (0..300).try_for_each(|number| sender.send(if number % 30 == 29 { &alarm } else { &bulk }))?;
    // These take the last of the room.
    (0..100).try_for_each(|_| sender.send(&frame(&[(0x8100, 9)], b"urgent by its VLAN")))?;
    pause(1200);
    run(&terminals.namespace, &format!("ping -c 1 -w 20 {}", BACKEND.v4))?;
    rig.gateway.process.signal(Signal::SIGCONT)?;
    receiver.receive(10, |frame| frame == alarm)?;
    let after = rig.gateway.account_when(|account| account.is_at_rest())?;
    let offered = after.sum(|flow| flow.offered) - before.sum(|flow| flow.offered);
    assert_eq!((offered + after.passed("no_worker"), after.kernel_dropped()), (400, 0), "{}", after.0);
    assert!(after.dropped("bulk", "shed") > 0, "{}", after.0);
    Ok(())
}

pub fn all_passed(account: &StatsSnapshot) -> u64 {
    let reasons = account.0["passed"].as_object().expect("passes go by reason");
    reasons.keys().map(|reason| account.passed(reason)).sum()
}

/// Each message arrives once and is counted once under its priority, and none is passed.
pub fn assert_all_ranked(rig: &Rig, from: &Endpoint, to: &Endpoint) -> Result<()> {
    let before = rig.gateway.account_when(StatsSnapshot::is_at_rest)?;
    let sink = Sink::start(to)?;
    let sent = Load { batch: 1, ..mix(100, 2000) }.run(from)?;
    let waited = sink.wait_for(sent.total());
    let after = rig.gateway.account_when(StatsSnapshot::is_at_rest)?;
    let state = format!("from {}: {}\n{}", from.interface, after.0, rig.gateway.process.log());
    waited.context(state.clone())?;
    assert_intact(&sink.finish()?);

    let flow = if from.host == TERMINAL { StatsSnapshot::receive } else { StatsSnapshot::transmit };
    let delivered = ["urgent", "bulk"].map(|name| flow(&after, name).delivered - flow(&before, name).delivered);
    assert_eq!(delivered, [sent.class(URGENT), sent.class(BULK)], "{state}");
    assert_eq!(all_passed(&after), all_passed(&before), "{state}");
    Ok(())
}

/// Attaching and binding reset some NICs, whose links then take seconds to return.
pub fn wait_for_the_bridge(rig: &Rig) -> Result<()> {
    run(&rig.testbed.terminals.namespace, &format!("ping -c 1 -i 0.2 -w 20 {}", BACKEND.v4))?;
    rig.at_rest().map(drop)
}
