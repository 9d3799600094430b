//! virtio-net, by itself and beside e1000, and veth on older kernels.

use super::busy_polling::{LONG_FLUSH_TIMEOUT, assert_busy_polls, set_flush_timeout};
use super::checks::*;
use crate::frames::{NOBODY, assert_others_pass, assert_sizes_arrive, echo, frame};
use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::NicPair::*;
use floodway_testbed::*;
use nix::sys::signal::Signal;

fn virtio_has_zero_copy() -> bool {
    kernel_is_at_least(6, 14)
}

fn assert_sweeps(rig: &Rig) -> Result<()> {
    let sink = Sink::start(&rig.testbed.backend)?;
    rig.gateway.run(&["pause"])?;
    // In steps that the ring holds, however slow the guest is.
    let sender = &rig.testbed.terminals;
    let before = rig.gateway.account()?.receive("logs").offered;
    for step in 1..=4 {
        Load { count: 150, batch: 1, ..Load::new([class(LOGS, 1)]) }.run(sender)?;
        rig.gateway.account_when(|account| account.receive("logs").offered == before + 150 * step)?;
    }
    rig.gateway.account_when(|account| account.receive("logs").swept > 0)?;
    rig.gateway.run(&["resume"])?;
    sink.wait_for(600)?;
    assert_intact(&sink.finish()?);
    rig.at_rest().map(drop)
}

fn ranks_sheds_and_sweeps(busy_poll: bool) -> Result<()> {
    let testbed = Testbed::on_nic_pairs([Virtio, OtherVirtio], 1500)?;
    let before = port_settings(&testbed)?;
    set_flush_timeout(&testbed, LONG_FLUSH_TIMEOUT)?;
    let mut rig = Setup { rates: ["300/s"; 2], busy_poll, ..small() }.start(testbed)?;
    assert_modes(&rig, [("native", virtio_has_zero_copy()); 2])?;
    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_ranks(&rig, terminals, backend)?;
    assert_ranks(&rig, backend, terminals)?;

    assert_busy_polls(&rig, [busy_poll; 2])?;
    // A NIC passes on only its own frames otherwise.
    assert_eq!(details(&rig.testbed, TO_TERMINALS)?["promiscuity"], 1);
    rig.stop()?;
    set_flush_timeout(&rig.testbed, 0)?;

    rig.setup = Setup { ring: 256, busy_poll, ..small() };
    rig.restart()?;
    assert_sheds(&mut rig)?;
    assert_sweeps(&rig)?;
    rig.stop()?;
    assert_eq!(port_settings(&rig.testbed)?, before);
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn virtio_ranks_sheds_and_sweeps() -> Result<()> {
    ranks_sheds_and_sweeps(true)?;
    // Only in zero-copy does a worker drive the NIC differently without busy polling.
    if virtio_has_zero_copy() { ranks_sheds_and_sweeps(false) } else { Ok(()) }
}

/// Gives both ends an 802.1Q device, and one inside an 802.1ad device. What crosses them must be steered.
fn assert_vlans_cross(rig: &Rig) -> Result<()> {
    for (end, number) in [(&rig.testbed.terminals, 1), (&rig.testbed.backend, 200)] {
        for command in [
            format!("link add link {} name single up type vlan id 7", end.interface),
            format!("link add link {} name outer up type vlan protocol 802.1ad id 9", end.interface),
            "link add link outer name double up mtu 1496 type vlan id 7".into(),
            format!("address add 198.51.100.{number}/24 dev single"),
            format!("address add 203.0.113.{number}/24 dev double"),
        ] {
            end.namespace.ip(&command)?;
        }
    }
    for (to, priority) in [([198, 51, 100, 200], "bulk"), ([203, 0, 113, 200], "urgent")] {
        let before = rig.at_rest()?.receive(priority).delivered;
        echo(&rig.testbed, to.into(), [0, 1, 700, 1468, 9000])?;
        assert_eq!(rig.at_rest()?.receive(priority).delivered - before, 5);
    }
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn a_zero_copy_and_a_copy_only_nic_work_together_through_faults() -> Result<()> {
    let testbed = Testbed::on_nic_pairs([CopyOnlyVirtio, Virtio], 1500)?;
    let mut rig = small().start(testbed)?;
    let modes = [("native", false), ("native", virtio_has_zero_copy())];
    assert_modes(&rig, modes)?;
    assert_vlans_cross(&rig)?;
    assert_sizes_arrive(&rig, 499, 1514)?;

    let Testbed { terminals, backend, .. } = &rig.testbed;
    let sender = RawSocket::open(&terminals.namespace, terminals.interface)?;
    let mut receiver = RawSocket::open(&backend.namespace, backend.interface)?;
    let queue_some = || {
        rig.port_when(1, "carrier", false)?;
        (0..100).try_for_each(|_| sender.send(&frame(&[], b"ALARM")))?;
        rig.gateway.account_when(|account| account.receive("urgent").queued == 100).map(drop)
    };
    for removed in [false, true] {
        if removed {
            rig.take_away(TO_BACKEND, queue_some)?;
        } else {
            rig.ip(&format!("link set {TO_BACKEND} down"))?;
            queue_some()?;
            rig.ip(&format!("link set {TO_BACKEND} up"))?;
        }
        receiver.receive(100, |frame| frame.starts_with(&NOBODY)).with_context(|| rig.gateway.process.log())?;
        assert_modes(&rig, modes)?;
    }
    echo(&rig.testbed, BACKEND.v4.into(), [100])?;

    rig.gateway.process.signal(Signal::SIGKILL)?;
    rig.gateway.process.wait()?;
    assert_others_pass(&rig.testbed)?;
    rig.restart()?;
    assert_modes(&rig, modes)?;
    rig.ip(&format!("link set {TO_BACKEND} mtu 3000"))?;
    rig.port_when(1, "zero_copy", false)?;
    assert_modes(&rig, [("native", false); 2])?;
    echo(&rig.testbed, BACKEND.v4.into(), [100])?;
    rig.stop()
}

#[test]
#[ignore = "scripts/vm runs it"]
fn a_nic_without_xdp_works_in_generic_mode_and_keeps_its_tags() -> Result<()> {
    let testbed = Testbed::on_nic_pairs([Virtio, E1000], 1500)?;
    let before = port_settings(&testbed)?;
    assert!(before.contains("rx-vlan-offload: on"));
    let mut rig = small().start(testbed)?;
    assert_modes(&rig, [("native", virtio_has_zero_copy()), ("generic", false)])?;
    assert_vlans_cross(&rig)?;
    assert_others_pass(&rig.testbed)?;
    assert_sizes_arrive(&rig, 499, 1514)?;
    rig.stop()?;
    assert_eq!(port_settings(&rig.testbed)?, before);
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn jumbo_frames_arrive() -> Result<()> {
    let rig = small().start(Testbed::on_nic_pairs([Virtio, OtherVirtio], 9000)?)?;
    // Before 6.3, virtio-net refuses XDP at this MTU.
    assert_modes(&rig, [(if kernel_is_at_least(6, 3) { "native" } else { "generic" }, false); 2])?;
    assert_sizes_arrive(&rig, 251, if kernel_is_at_least(6, 6) { 9014 } else { 1514 })?;
    assert_others_pass(&rig.testbed)
}

#[test]
#[ignore = "scripts/vm runs it"]
fn vlan_devices_work_across_veth() -> Result<()> {
    let rig = small().start(Testbed::new()?)?;
    let remedy = "ethtool -K PEER txvlan off tx-vlan-stag-hw-insert off";
    let warned = rig.gateway.process.log().contains(remedy);
    assert_eq!(warned, !kernel_is_at_least(6, 8), "{}", rig.gateway.process.log());
    if warned {
        for end in [&rig.testbed.terminals, &rig.testbed.backend] {
            run(&end.namespace, &remedy.replace("PEER", end.interface))?;
        }
    }
    assert_vlans_cross(&rig)?;
    assert_others_pass(&rig.testbed)
}
