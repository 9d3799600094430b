//! A local backend's messages wait while the host would not take them.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;

#[test]
fn a_backlog_waits_while_its_address_is_away_and_holds_up_no_other() -> Result<()> {
    let rig = Rig::local("10000/s")?;
    let _listener = rig.listen(514)?;
    rig.virtual_address("add")?;
    rig.pile_up(1, VIRTUAL, 20_000)?;
    rig.resume()?;
    rig.wait_for(1, 1000)?;
    rig.virtual_address("delete")?;
    // From the same terminal, and at the same priority.
    rig.send(2, GATEWAY, 1000)?;
    rig.assert_whole(2, 1000)?;
    pause(2000);
    rig.virtual_address("add")?;
    rig.assert_whole_after_fault(1, 20_000)?;
    rig.wait_for_log("messages for 192.0.2.250:514 wait: the address is not on this host")
}

#[test]
fn a_stored_backlog_for_two_addresses_returns_to_each_when_it_is_there() -> Result<()> {
    let mut rig = Rig::local("unlimited")?;
    rig.gateway.run(&["pause"])?;
    for _ in 0..2 {
        rig.send(1, VIRTUAL, 7000)?;
        rig.send(2, GATEWAY, 3000)?;
    }
    rig.stop()?;
    let _listener = rig.listen(514)?;
    rig.restart()?;
    rig.assert_whole(2, 6000)?;
    rig.gateway.account_when(|account| account.receive("bulk").swept == 14_000)?;
    // Those that were moved to the end of the spool are as safe as before.
    rig.gateway.process.signal(nix::sys::signal::Signal::SIGKILL)?;
    rig.gateway.process.wait()?;
    rig.virtual_address("add")?;
    rig.restart()?;
    rig.wait_for(1, 14_000)
}

#[test]
fn a_backlog_outlives_a_change_of_mac_between_runs_and_during_one() -> Result<()> {
    let mut rig = Rig::local("20000/s")?;
    let _listener = rig.listen(514)?;
    rig.pile_up(1, GATEWAY, 30_000)?;
    rig.stop()?;
    rig.ip(&format!("link set {TO_TERMINALS} address 02:00:00:00:00:77"))?;
    rig.restart()?;
    rig.wait_for(1, 5000)?;
    rig.ip(&format!("link set {TO_TERMINALS} address 02:00:00:00:00:78"))?;
    rig.assert_whole(1, 30_000)
}

#[test]
fn with_a_rate_messages_still_wait_for_the_first_listener() -> Result<()> {
    let mut rig = Rig::local("50000/s")?;
    rig.pile_up(1, GATEWAY, 20_000)?;
    rig.stop()?;
    rig.restart()?;
    pause(1500);
    let _listener = rig.listen(514)?;
    rig.assert_whole(1, 20_000)
}

#[test]
fn a_port_that_nftables_redirects_is_followed_through_a_restart_of_the_service() -> Result<()> {
    for rate in ["unlimited", "20000/s"] {
        let rig = Rig::local(rate)?;
        let chain = "chain in { type nat hook prerouting priority -100; udp dport 514 redirect to 1514; }";
        shell(&rig.testbed.gateway, &format!("nft 'table inet ports {{ {chain}; }}'"))?;
        let listener = rig.listen(1514)?;
        rig.send(1, GATEWAY, 3000)?;
        rig.assert_whole(1, 3000)?;
        drop(listener);
        rig.send(2, GATEWAY, 3000)?;
        rig.wait_until_down("nothing listens")?;
        let listener = rig.listen(1514)?;
        rig.assert_whole(2, 3000)?;

        drop(listener);
        shell(&rig.testbed.gateway, "nft flush ruleset")?;
        let _listener = rig.listen(514)?;
        // From another terminal, as conntrack keeps the first one's redirect.
        let other = TrafficClass { first_terminal: [192, 0, 2, 2].into(), ..class(3) };
        load([other], GATEWAY, 20_000, 1000).run(&rig.testbed.terminals)?;
        rig.assert_whole(3, 1000)?;
    }
    Ok(())
}

#[test]
fn a_backlog_stops_draining_into_a_firewall() -> Result<()> {
    let rig = Rig::local("20000/s")?;
    let _listener = rig.listen(514)?;
    rig.pile_up(1, GATEWAY, 20_000)?;
    let chain = "chain in { type filter hook input priority 0; udp dport 514 drop; }";
    shell(&rig.testbed.gateway, &format!("nft 'table inet guard {{ {chain}; }}'"))?;
    rig.resume()?;
    pause(1500);
    let stats = rig.gateway.stats()?;
    shell(&rig.testbed.gateway, "nft flush ruleset")?;
    rig.assert_whole(1, 20_000)?;
    assert!(stats["backends"][0]["down_reason"].as_str().is_some_and(|reason| reason.contains("vanish")), "{stats}");
    Ok(())
}

#[test]
fn a_flood_that_the_firewall_drops_keeps_nobody_else_out() -> Result<()> {
    let rig = Rig::local("unlimited")?;
    let _listener = rig.listen(514)?;
    let chain = "chain in { type filter hook input priority 0; ip saddr 192.0.2.66 drop; }";
    shell(&rig.testbed.gateway, &format!("nft 'table inet guard {{ {chain}; }}'"))?;
    let blocked = TrafficClass { first_terminal: [192, 0, 2, 66].into(), ..TrafficClass::new(2, "ALARM") };
    let _flood = load([blocked], GATEWAY, 10_000, 200_000).start(&rig.testbed.terminals)?;
    pause(500);
    load([class(URGENT)], GATEWAY, 200, 200).run(&rig.testbed.terminals)?;
    rig.assert_whole(URGENT, 200)
}

#[test]
fn the_tap_device_is_restored_when_it_is_set_down_or_deleted() -> Result<()> {
    let rig = Rig::local("unlimited")?;
    let _listener = rig.listen(514)?;
    for (id, fault, words) in [(1, "set floodway0 down", "set down"), (2, "delete floodway0", "deleted")] {
        let load = load([class(id)], GATEWAY, 5000, 5000).start(&rig.testbed.terminals)?;
        rig.wait_for(id, 500)?;
        rig.ip(&format!("link {fault}"))?;
        load.wait()?;
        // The kernel drops a frame that is inside the device at that moment.
        rig.wait_for(id, 5000 - floodway_engine::BATCH as u64)?;
        rig.wait_for_log(&format!("its TAP device was {words}, and is restored"))?;
    }
    rig.send(3, GATEWAY, 1000)?;
    rig.assert_whole(3, 1000)
}

#[test]
fn what_only_passes_through_the_host_is_not_held() -> Result<()> {
    let rig = Rig::local("unlimited")?;
    let Testbed { gateway, backend, .. } = &rig.testbed;
    shell(gateway, &format!("ip address add 10.0.0.1/24 dev {TO_BACKEND}; sysctl net.ipv4.ip_forward=1"))?;
    backend.namespace.ip(&format!("address add 10.0.0.2/24 dev {}", backend.interface))?;
    shell(gateway, "ping -c 1 -w 5 10.0.0.2")?;
    let _routed =
        rig.service.listen(&backend.namespace, ([10, 0, 0, 2], 514).into(), LARGE_BUFFER, ReadPattern::Prompt)?;
    let container = Namespace::new()?;
    rig.ip(&format!(
        "link add inner link {TO_TERMINALS} address 02:00:00:00:00:64 netns {} type macvlan",
        container.path()
    ))?;
    shell(&container, "ip address add 192.0.2.100/24 dev inner; ip link set inner up")?;
    let _contained = rig.service.listen(&container, ([0; 4], 514).into(), LARGE_BUFFER, ReadPattern::Prompt)?;
    rig.send(1, Host { v4: [10, 0, 0, 2].into(), ..GATEWAY }, 200)?;
    let contained = Host { v4: [192, 0, 2, 100].into(), mac: [2, 0, 0, 0, 0, 100], ..GATEWAY };
    rig.send(2, contained, 200)?;
    rig.wait_for(1, 200)?;
    rig.assert_whole(2, 200)?;
    rig.pile_up(3, contained, 200)?;
    rig.resume()?;
    rig.assert_whole(3, 200)
}

#[test]
fn a_blocked_sender_s_backlog_keeps_no_other_on_the_disk() -> Result<()> {
    let rig = Rig::local("unlimited")?;
    rig.gateway.run(&["pause"])?;
    let blocked = TrafficClass { first_terminal: [192, 0, 2, 66].into(), ..class(9) };
    load([blocked], GATEWAY, 40_000, 2000).run(&rig.testbed.terminals)?;
    rig.wait_until_swept(2000)?;
    rig.send(1, GATEWAY, 2000)?;
    rig.wait_until_swept(4000)?;
    let chain = "chain in { type filter hook input priority 0; ip saddr 192.0.2.66 drop; }";
    shell(&rig.testbed.gateway, &format!("nft 'table inet guard {{ {chain}; }}'"))?;
    let _listener = rig.listen(514)?;
    rig.resume()?;
    rig.wait_until_down("vanish")?;
    let _trickle = load([class(2)], GATEWAY, 20, 400).start(&rig.testbed.terminals)?;
    rig.assert_whole(1, 2000)
}
