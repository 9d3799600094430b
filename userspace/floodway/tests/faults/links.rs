//! Links that fail, devices that come and go, and queue counts that change.

use crate::rig::*;
use anyhow::Result;
use floodway_engine::BATCH;
use floodway_testbed::*;

/// Runs `fault` amid a load of 10,000 messages a second, which the pool can hold. At most one batch may be lost, and
/// that is counted. Gives the number lost.
fn amid_load(rig: &Rig, requests: bool, seconds: u64, fault: impl FnOnce() -> Result<()>) -> Result<u64> {
    let Testbed { terminals, backend, .. } = &rig.testbed;
    let (from, to) = if requests { (terminals, backend) } else { (backend, terminals) };
    let before = rig.at_rest()?;
    let sink = Sink::start(to)?;
    let load = mix(10_000 * seconds, 10_000).start(from)?;
    sink.wait_for(1000)?;
    fault()?;
    let sent = load.wait()?.total();
    let after = rig.gateway.account_at_rest(before.sum(|flow| flow.offered) + sent)?;
    let lost = after.sum(|flow| flow.dropped) - before.sum(|flow| flow.dropped);
    assert!(lost <= BATCH as u64, "{}", after.0);
    sink.wait_for(sent - lost)?;
    let arrived = sink.finish()?.all();
    assert_eq!((arrived.received, arrived.faults()), (sent - lost, 0));
    Ok(lost)
}

fn roomy() -> Result<Rig> {
    Setup { frames: 1 << 18, ..Setup::default() }.start(Testbed::new()?)
}

#[test]
fn messages_wait_while_their_link_is_down() -> Result<()> {
    let rig = roomy()?;
    let Testbed { terminals, gateway, backend } = &rig.testbed;
    let outages = [
        (&backend.namespace, backend.interface, 1, 5),
        (gateway, TO_BACKEND, 1, 1),
        (&terminals.namespace, terminals.interface, 0, 1),
        (gateway, TO_TERMINALS, 0, 1),
    ];
    for (namespace, interface, port, seconds) in outages {
        let lost = amid_load(&rig, port == 1, seconds + 1, || {
            namespace.ip(&format!("link set {interface} down"))?;
            pause(1000 * seconds);
            assert!(rig.port_when(port, "carrier", false)?.sum(|flow| flow.queued) > 0);
            namespace.ip(&format!("link set {interface} up")).map(drop)
        })?;
        println!("{interface} down for {seconds} s: {lost} lost");
    }
    Ok(())
}

#[test]
fn a_device_that_leaves_and_returns_is_served_again() -> Result<()> {
    let rig = roomy()?;
    amid_load(&rig, true, 1, || rig.take_away(TO_BACKEND, || rig.port_when(1, "xdp_mode", ()).map(drop)))?;
    // Perhaps before the gateway has seen it go.
    amid_load(&rig, false, 1, || rig.take_away(TO_TERMINALS, || Ok(())))?;
    rig.assert_steers(2000)
}

#[test]
fn what_waits_leaves_by_the_device_that_replaces_a_deleted_one() -> Result<()> {
    let mut rig = Setup::default().start(Testbed::new()?)?;
    rig.ip(&format!("link delete {TO_BACKEND}"))?;
    rig.port_when(1, "carrier", false)?;
    mix(1000, 20_000).run(&rig.testbed.terminals)?;
    rig.gateway.account_when(|account| account.sum(|flow| flow.queued) == 1000)?;
    // Until there is a sink.
    rig.gateway.run(&["pause"])?;
    rig.testbed.replace_backend(LinkOptions { queues: 3, ..LinkOptions::default() })?;
    let sink = Sink::start(&rig.testbed.backend)?;
    rig.gateway.run(&["resume"])?;
    sink.wait_for(1000)?;
    rig.port_when(1, "queues", 3)?;
    rig.assert_steers(2000)
}

pub fn set_queues(namespace: &Namespace, interface: &str, queues: u32) -> Result<()> {
    run(namespace, &format!("ethtool --set-channels {interface} rx {queues} tx {queues}")).map(drop)
}

/// Both pairs use one queue of their four.
pub fn with_spare_queues() -> Result<Testbed> {
    let link = LinkOptions { queues: 4, ..LinkOptions::default() };
    let testbed = Testbed::with_links(link, link)?;
    for (end, port) in [(&testbed.terminals, TO_TERMINALS), (&testbed.backend, TO_BACKEND)] {
        set_queues(&end.namespace, end.interface, 1)?;
        set_queues(&testbed.gateway, port, 1)?;
    }
    Ok(testbed)
}

/// Goes from fewer queues to more, on both ends of a port's pair. With XDP, a veth must hear on all that its peer sends on.
pub fn add_queues(rig: &Rig, port: usize, queues: u32) -> Result<()> {
    let (end, name) = [(&rig.testbed.terminals, TO_TERMINALS), (&rig.testbed.backend, TO_BACKEND)][port];
    run(&end.namespace, &format!("ethtool --set-channels {} rx {queues}", end.interface))?;
    set_queues(&rig.testbed.gateway, name, queues)?;
    set_queues(&end.namespace, end.interface, queues)?;
    rig.port_when(port, "queues", queues).map(drop)
}

#[test]
fn added_queues_are_served_and_those_in_use_cannot_be_removed() -> Result<()> {
    let rig = Setup { frames: 1 << 16, ..Setup::default() }.start(with_spare_queues()?)?;
    for queues in [3, 4] {
        amid_load(&rig, true, 1, || add_queues(&rig, 1, queues))?;
        add_queues(&rig, 0, queues)?;
        rig.assert_steers(2000)?;
    }
    set_queues(&rig.testbed.terminals.namespace, rig.testbed.terminals.interface, 4)?;
    assert!(run(&rig.testbed.gateway, &format!("ethtool --set-channels {TO_TERMINALS} tx 1 rx 1")).is_err());
    rig.assert_steers(2000)
}
