//! Bonds on either side of the gateway, whose members fail, leave and join.

use super::bonded_link::{BondedLink, MEMBERS, Side};
use super::checks::*;
use crate::frames::frame;
use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::*;

/// floodway takes a moment to follow a bond. This sends single messages until one is both ranked and received.
fn wait_until_ranked(rig: &Rig, from: &Endpoint, to: &Endpoint) -> Result<()> {
    let sink = Sink::start(to)?;
    let probe = || {
        let delivered = rig.gateway.account()?.sum(|flow| flow.delivered);
        let received = sink.total();
        Load { count: 1, ..Load::new([class(LOGS, 1)]) }.run(from)?;
        pause(50);
        anyhow::Ok(rig.gateway.account()?.sum(|flow| flow.delivered) > delivered && sink.total() > received)
    };
    wait_until("a message to be ranked", || probe().unwrap_or(false))
        .with_context(|| format!("from {}: {:?}\n{}", from.interface, rig.gateway.stats(), rig.gateway.process.log()))
}

fn assert_ranked_both_ways(rig: &Rig) -> Result<()> {
    let Testbed { terminals, backend, .. } = &rig.testbed;
    for (from, to) in [(terminals, backend), (backend, terminals)] {
        wait_until_ranked(rig, from, to)?;
        assert_all_ranked(rig, from, to)?;
    }
    Ok(())
}

/// Requests that wait during `fault` all leave afterwards, the urgent ones first.
fn assert_backlog_survives(rig: &Rig, fault: impl FnOnce() -> Result<()>) -> Result<()> {
    let Testbed { terminals, backend, .. } = &rig.testbed;
    let sink = Sink::start(backend)?;
    rig.gateway.run(&["pause"])?;
    Load { batch: 1, ..mix(100, 2000) }.run(terminals)?;
    rig.gateway.account_when(|account| account.sum(|flow| flow.queued) == 100)?;
    fault()?;
    rig.gateway.run(&["resume"])?;
    sink.wait_for(100).with_context(|| format!("{:?}\n{}", rig.gateway.stats(), rig.gateway.process.log()))?;
    let received = sink.finish()?;
    assert_intact(&received);
    assert!(received.class(URGENT).last() <= received.class(BULK).first());
    Ok(())
}

/// The switch sends a broadcast to both members, and the bond takes it from the active one alone.
fn assert_broadcast_crosses_once(from: &Endpoint, to: &Endpoint) -> Result<()> {
    let sender = RawSocket::open(&from.namespace, from.interface)?;
    let mut receiver = RawSocket::open(&to.namespace, to.interface)?;
    let broadcasts = [b"the first broadcast", b"the final broadcast"].map(|text| {
        let mut frame = frame(&[], text);
        frame[..6].fill(0xff);
        frame[6..12].copy_from_slice(&from.host.mac);
        frame
    });
    broadcasts.iter().try_for_each(|frame| sender.send(frame))?;
    assert_eq!(receiver.receive(2, |frame| frame.ends_with(b"broadcast"))?, broadcasts);
    Ok(())
}

/// What reaches only the backup member is neither ranked nor passed on.
fn assert_backup_is_ignored(rig: &Rig, link: &BondedLink, to: &Endpoint) -> Result<()> {
    let before = rig.gateway.account()?.sum(|flow| flow.offered);
    let active = link.active()?;
    let sink = Sink::start(to)?;
    for (member, id) in [(1 - active, URGENT), (active, BULK)] {
        Load { count: 20, batch: 1, ..Load::new([class(id, 1)]) }.run(&link.cable(member))?;
    }
    wait_until("the active member's messages", || sink.received(BULK) == 20)?;
    assert_eq!(rig.gateway.account()?.sum(|flow| flow.offered) - before, 20);
    assert_eq!(sink.finish()?.class(URGENT).received, 0);
    Ok(())
}

fn active_backup_keeps_ranking(side: Side) -> Result<()> {
    let testbed = Testbed::new()?;
    let link = BondedLink::new(&testbed, side, "active-backup")?;
    let other_end = if side == Side::Terminals { testbed.backend.clone() } else { testbed.terminals.clone() };
    let mut rig = small().start(testbed)?;
    assert_ranked_both_ways(&rig)?;
    assert_broadcast_crosses_once(&link.far, &other_end)?;
    assert_backup_is_ignored(&rig, &link, &other_end)?;

    let first = link.active()?;
    assert_backlog_survives(&rig, || link.pull(first))?;
    assert_ranked_both_ways(&rig)?;
    link.plug_in(first)?;
    assert_backup_is_ignored(&rig, &link, &other_end)?;

    let second = link.active()?;
    link.leave(second)?;
    assert_ranked_both_ways(&rig)?;
    wait_until("XDP to leave the member", || link.has_xdp(second).is_ok_and(|has| !has))?;
    link.join(second)?;
    link.make_active(second)?;
    assert_ranked_both_ways(&rig)?;

    rig.stop()?;
    assert!(!link.has_xdp(first)? && !link.has_xdp(second)?);
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn active_backup_toward_the_terminals_keeps_ranking() -> Result<()> {
    active_backup_keeps_ranking(Side::Terminals)
}

#[test]
#[ignore = "scripts/vm runs it"]
fn active_backup_toward_the_backend_keeps_ranking() -> Result<()> {
    active_backup_keeps_ranking(Side::Backend)
}

#[test]
#[ignore = "scripts/vm runs it"]
fn lacp_on_both_sides_ranks_on_every_member_and_survives_losing_one() -> Result<()> {
    let testbed = Testbed::new()?;
    let terminals = BondedLink::new(&testbed, Side::Terminals, "802.3ad")?;
    let backend = BondedLink::new(&testbed, Side::Backend, "802.3ad")?;
    let mut rig = small().start(testbed)?;
    assert_ranked_both_ways(&rig)?;
    for member in MEMBERS {
        assert_all_ranked(&rig, &terminals.cable(member), &backend.far)?;
        assert_all_ranked(&rig, &backend.cable(member), &terminals.far)?;
    }
    // Each in turn, so that one of them is the member that floodway sends on.
    for member in MEMBERS {
        let links = [&terminals, &backend];
        assert_backlog_survives(&rig, || links.iter().try_for_each(|link| link.pull(member)))?;
        assert_ranked_both_ways(&rig)?;
        links.iter().try_for_each(|link| link.plug_in(member))?;
    }
    rig.stop()
}
