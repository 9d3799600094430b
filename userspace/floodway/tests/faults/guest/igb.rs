//! igb, with four queues on each port and two workers.

use super::checks::*;
use crate::frames::{NOBODY, assert_others_pass};
use crate::rig::*;
use anyhow::{Context, Result};
use etherparse::PacketBuilder;
use floodway_testbed::NicPair::*;
use floodway_testbed::*;
use std::ops::RangeInclusive;

const PORTS: [&str; 2] = [TO_TERMINALS, TO_BACKEND];
const SIZES: RangeInclusive<usize> = 60..=1514;
const STEERED_PORT: u16 = 514;
const OTHER_PORT: u16 = 515;

fn testbed() -> Result<Testbed> {
    let testbed = Testbed::on_nic_pairs([Igb, OtherIgb], 1500)?;
    for port in PORTS {
        run(&testbed.gateway, &format!("ethtool --set-channels {port} combined 4"))?;
    }
    Ok(testbed)
}

fn two_workers() -> Setup {
    Setup { zero_copy: Some(true), cpus: Some(&[0, 1]), ..small() }
}

fn start(setup: Setup, testbed: Testbed) -> Result<Rig> {
    let rig = setup.start(testbed)?;
    wait_for_the_bridge(&rig)?;
    assert_modes(&rig, [("native", setup.zero_copy == Some(true)); 2])?;
    Ok(rig)
}

/// Sorted, as igb starts with each queue's entries together, and the kernel's default has them in turn.
fn rss_table(testbed: &Testbed, port: &str) -> Result<Vec<u32>> {
    let listing = run(&testbed.gateway, &format!("ethtool --show-rxfh {port}"))?;
    let rows = listing.lines().skip(1).take_while(|line| line.starts_with(' '));
    let entries = rows.flat_map(|row| row.split_whitespace().skip(1));
    let mut table = entries.map(str::parse).collect::<Result<Vec<u32>, _>>()?;
    assert_eq!(table.len(), 128, "{listing}");
    table.sort_unstable();
    Ok(table)
}

fn rss_tables(testbed: &Testbed) -> Result<Vec<Vec<u32>>> {
    PORTS.iter().map(|port| rss_table(testbed, port)).collect()
}

/// A frame of `size` bytes. Each comes from another terminal, so that RSS spreads them.
fn sized_frame(from: Host, udp_port: u16, size: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(size as u64);
    // The key is new at each boot, and may happen to ignore a few bits.
    let terminal = [198, random.u8(18..=19), random.u8(..), random.u8(..)];
    let backend = BACKEND.sink().v4.octets();
    let ethernet = PacketBuilder::ethernet2(from.mac, NOBODY);
    let builder = if from == TERMINAL {
        ethernet.ipv4(terminal, backend, 64).udp(40_000, udp_port)
    } else {
        ethernet.ipv4(backend, terminal, 64).udp(udp_port, 40_000)
    };
    let mut payload = vec![0; size - builder.size(0)];
    random.fill(&mut payload);
    let mut frame = Vec::new();
    builder.write(&mut frame, &payload).expect("it fits");
    frame
}

fn assert_every_size_arrives(from: &Endpoint, to: &Endpoint) -> Result<()> {
    let sender = RawSocket::open(&from.namespace, from.interface)?;
    let mut receiver = RawSocket::open(&to.namespace, to.interface)?;
    for udp_port in [STEERED_PORT, OTHER_PORT] {
        let frames: Vec<_> = SIZES.map(|size| sized_frame(from.host, udp_port, size)).collect();
        // In steps that the NIC's ring holds, however slow the guest is.
        for batch in frames.chunks(100) {
            let which = || format!("frames from {} bytes, from {} at port {udp_port}", batch[0].len(), from.interface);
            batch.iter().try_for_each(|frame| sender.send(frame))?;
            let mut arrived = receiver.receive(batch.len(), |frame| frame.starts_with(&NOBODY)).with_context(which)?;
            arrived.sort_by_key(Vec::len);
            assert!(arrived == batch, "{} have changed", which());
        }
    }
    Ok(())
}

/// The frames that a port has received on each queue.
fn received_by_queue(testbed: &Testbed, port: &str) -> Result<Vec<u64>> {
    let counters = run(&testbed.gateway, &format!("ethtool --statistics {port}"))?;
    let counts = counters.lines().filter_map(|line| line.trim().strip_prefix("rx_queue_")?.split_once("_packets: "));
    counts.map(|(_, count)| Ok(count.parse()?)).collect()
}

fn every_size_crosses_both_ways_and_a_stop_restores_the_nics(setup: Setup) -> Result<()> {
    let testbed = testbed()?;
    let before = (port_settings(&testbed)?, rss_tables(&testbed)?);
    assert!(before.1.iter().all(|table| table.last() == Some(&3)), "an earlier test has left RSS narrowed");
    let mut rig = start(setup, testbed)?;
    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_every_size_arrives(terminals, backend)?;
    assert_every_size_arrives(backend, terminals)?;

    let account = rig.at_rest()?;
    let delivered = [account.receive("bulk"), account.transmit("urgent")].map(|flow| flow.delivered);
    assert_eq!(delivered, [SIZES.count() as u64; 2], "{}", account.0);
    assert_eq!(account.0["workers"].as_array().map(Vec::len), Some(2));
    for port in PORTS {
        // RSS is narrowed to a queue for each worker.
        assert_eq!(rss_table(&rig.testbed, port)?.last(), Some(&1));
        let received = received_by_queue(&rig.testbed, port)?;
        assert!(received[..2].iter().all(|&frames| frames > 100), "{port}: {received:?}");
    }
    assert_others_pass(&rig.testbed)?;
    rig.stop()?;
    assert_eq!((port_settings(&rig.testbed)?, rss_tables(&rig.testbed)?), before);
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn zero_copy_carries_every_size() -> Result<()> {
    every_size_crosses_both_ways_and_a_stop_restores_the_nics(two_workers())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn the_default_mode_carries_every_size() -> Result<()> {
    every_size_crosses_both_ways_and_a_stop_restores_the_nics(Setup { zero_copy: None, ..two_workers() })
}

#[test]
#[ignore = "scripts/vm runs it"]
fn zero_copy_sheds_by_priority() -> Result<()> {
    let mut rig = start(Setup { ring: 256, ..two_workers() }, testbed()?)?;
    assert_sheds(&mut rig)?;
    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_all_ranked(&rig, terminals, backend)?;
    rig.stop()
}
