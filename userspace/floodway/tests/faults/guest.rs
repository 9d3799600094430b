//! Real drivers, on whichever kernel `scripts/vm` has booted. Emulation is slow, so the loads are small.

use crate::frames::{NOBODY, assert_others_pass, assert_sizes_arrive, echo, frame};
use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::NicPair::*;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use serde_json::json;
use std::time::Duration;

fn kernel_is_at_least(major: u32, minor: u32) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").expect("Linux has it");
    release.split(['.', '-', '+']).take(2).map(|part| part.parse::<u32>().expect("it is a version")).ge([major, minor])
}

fn virtio_has_zero_copy() -> bool {
    kernel_is_at_least(6, 14)
}

fn small() -> Setup {
    Setup { rates: ["20000/s", "unlimited"], frames: 4096, ring: 1024, ..Setup::default() }
}

/// For each port: its XDP mode, and whether it is zero-copy, which the gateway has from XDP_OPTIONS.
fn assert_modes(rig: &Rig, modes: [(&str, bool); 2]) -> Result<()> {
    let ports = rig.at_rest()?.0["interfaces"].take();
    let found = [0, 1].map(|port| json!([ports[port]["xdp_mode"], ports[port]["zero_copy"]]));
    assert_eq!(json!(found), json!(modes), "{}", rig.gateway.process.log());
    Ok(())
}

/// Order is not checked: QEMU's cables change it now and then, under a plain bridge too.
fn assert_intact(received: &SinkReport) {
    assert_eq!((received.all().duplicates, received.all().damaged), (0, 0));
}

/// The sink's last urgent message is among the last that were sent, yet it comes long before the last of the bulk.
fn assert_ranks(rig: &Rig, from: &Endpoint, to: &Endpoint) -> Result<()> {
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
fn assert_sheds(rig: &mut Rig) -> Result<()> {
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

fn busy_polled(rig: &Rig) -> Result<u64> {
    let counters = run(&rig.testbed.gateway, "cat /proc/net/netstat")?;
    let mut lines = counters.lines().map(str::split_whitespace);
    let mut pairs = lines.next().into_iter().flatten().zip(lines.next().into_iter().flatten());
    Ok(pairs.find(|&(name, _)| name == "BusyPollRxPackets").context("no such counter")?.1.parse()?)
}

fn ranks_sheds_and_sweeps(busy_poll: bool) -> Result<()> {
    let testbed = Testbed::on_nic_pairs([Virtio, OtherVirtio], 1500)?;
    let before = port_settings(&testbed)?;
    let set_timeout = |testbed: &Testbed, nanoseconds: u32| {
        let script = format!("echo {nanoseconds} >/sys/class/net/{TO_TERMINALS}/gro_flush_timeout");
        output_of(testbed.gateway.command("sh").args(["-c", &script]))
    };
    // An emulated worker is too slow to come before floodway's own timeout. An operator's is left alone.
    set_timeout(&testbed, 20_000_000)?;
    let mut rig = Setup { rates: ["300/s"; 2], busy_poll, ..small() }.start(testbed)?;
    assert_modes(&rig, [("native", virtio_has_zero_copy()); 2])?;
    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_ranks(&rig, terminals, backend)?;
    assert_ranks(&rig, backend, terminals)?;

    let polls = busy_poll && virtio_has_zero_copy();
    rig.port_when(0, "busy_polling", polls)?;
    assert_eq!(busy_polled(&rig)? > 0, polls);
    let settings = port_settings(&rig.testbed)?;
    assert_eq!(["\n2\n20000000\n", "\n2\n50000\n"].map(|values| settings.contains(values)), [polls; 2], "{settings}");
    // A NIC passes on only its own frames otherwise.
    assert_eq!(details(&rig.testbed, TO_TERMINALS)?["promiscuity"], 1);
    rig.stop()?;
    set_timeout(&rig.testbed, 0)?;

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
    // Only with zero-copy is there any busy polling to do without.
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
        assert_eq!(rig.at_rest()?.receive(priority).delivered - before, 4);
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
        receiver.receive(100, |frame| frame.starts_with(&NOBODY))?;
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
    assert_sizes_arrive(&rig, 251, 1514)?;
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
