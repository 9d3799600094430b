//! Fragments for another port of a backend's address are none of floodway's business.

use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::*;

const OTHER_PORT: u16 = 53;
const DATAGRAMS: u32 = 120;
const FRAGMENTS_EACH: u32 = 4;

/// Counts the terminal's fragments, ahead of any reassembly, and drops those of the datagram with id 1000.
fn install_firewall(testbed: &Testbed, place: Place) -> Result<()> {
    let family = if place == Place::Bridged { "bridge" } else { "inet" };
    let rules = format!(
        "table {family} wall {{ chain early {{ type filter hook prerouting priority -450; ip id 1000 drop; \
         ip saddr {} ip frag-off & 0x3fff != 0 counter; ip6 saddr {} exthdr frag exists counter; }}; }}",
        TERMINAL.v4, TERMINAL.v6
    );
    output_of(testbed.gateway.command("nft").arg(rules)).map(drop)
}

fn seen_by_firewall(testbed: &Testbed) -> Result<u32> {
    let listing = shell(&testbed.gateway, "nft list ruleset")?;
    let counts = listing.split("packets ").skip(1).map(|rest| rest.split(' ').next()?.parse::<u32>().ok());
    counts.sum::<Option<u32>>().context("nft has changed")
}

#[test]
fn they_arrive_in_any_order_and_the_firewall_sees_each() -> Result<()> {
    for (place, size) in [(Place::Bridged, 1448), (Place::Local, 1448), (Place::Bridged, 8000), (Place::Local, 8000)] {
        let testbed = testbed(LinkOptions { mtu: 9000, queues: 1 })?;
        install_firewall(&testbed, place)?;
        let socket = listen(place.namespace(&testbed), OTHER_PORT)?;
        let gateway = start(&testbed, &place.keys("10/s"), "")?;
        let sender = sender(&testbed)?;
        let random = &mut fastrand::Rng::with_seed(1);
        let payload = |number| payload(number, FRAGMENTS_EACH as usize * size - 100);
        for number in [1000].into_iter().chain(0..DATAGRAMS) {
            let whole = TERMINAL.udp_frame(&place.host(), number % 2 == 1, [9, OTHER_PORT], &payload(number));
            let mut fragments = Fragmenter::new(&whole, number).every(size);
            match number % 3 {
                0 => {}
                1 => fragments.reverse(),
                _ => random.shuffle(&mut fragments),
            }
            fragments.iter().try_for_each(|frame| sender.send(frame))?;
            if number < DATAGRAMS {
                assert!(receive(&socket).with_context(|| format!("{place:?}: datagram {number}"))? == payload(number));
            }
        }
        assert_eq!(seen_by_firewall(&testbed)?, DATAGRAMS * FRAGMENTS_EACH, "{place:?}");
        let account = gateway.account()?;
        assert_eq!((account.sum(|flow| flow.offered), account.kernel_dropped()), (0, 0));
        assert_eq!(account.0["passed"], serde_json::json!({}));
        assert_eq!(account.0["pool"]["holding_messages"], 0);
    }
    Ok(())
}

#[test]
fn they_do_not_wait_for_the_workers_tick() -> Result<()> {
    let testbed = testbed(LinkOptions::default())?;
    let socket = listen(&testbed.backend.namespace, OTHER_PORT)?;
    let gateway = start(&testbed, &Place::Bridged.keys("10/s"), "")?;
    let sender = sender(&testbed)?;
    // Each waits for the one before, so a worker that looked only on its ticks would need one tick for each.
    let mut quick = 0;
    for number in 0..200 {
        let whole = TERMINAL.udp_frame(&BACKEND, false, [9, OTHER_PORT], &payload(number, 2000));
        let sent = std::time::Instant::now();
        sender.send_many(&Vec::from_iter(Fragmenter::new(&whole, number).every(1480).into_iter().rev()))?;
        assert!(receive(&socket)? == payload(number, 2000));
        quick += u32::from(sent.elapsed().as_millis() < 5);
    }
    assert!(quick > 40, "only {quick} came before the next tick: {}", gateway.run(&["stats"])?);
    Ok(())
}

#[test]
fn a_deleted_tap_device_is_made_again() -> Result<()> {
    let testbed = testbed(LinkOptions::default())?;
    let socket = listen(&testbed.backend.namespace, OTHER_PORT)?;
    let _gateway = start(&testbed, &Place::Bridged.keys("10/s"), "")?;
    testbed.gateway.ip("link delete floodfrag0")?;
    let filters = || shell(&testbed.gateway, "tc filter show dev floodfrag0 ingress");
    wait_until("the device", || filters().is_ok_and(|filters| filters.contains(TO_TERMINALS)))?;
    let whole = TERMINAL.udp_frame(&BACKEND, false, [9, OTHER_PORT], &payload(1, 2000));
    let sender = sender(&testbed)?;
    Fragmenter::new(&whole, 1).every(1480).iter().rev().try_for_each(|frame| sender.send(frame))?;
    assert!(receive(&socket)? == payload(1, 2000));
    Ok(())
}
