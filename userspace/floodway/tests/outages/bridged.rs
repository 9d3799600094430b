//! On a bridge, messages go where the bridge would send them, and only while they can arrive.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use std::net::{IpAddr, Ipv6Addr};

const NEW_MAC: [u8; 6] = [2, 0, 0, 0, 0, 0x77];
const THIRD: Host = Host { mac: [2, 0, 0, 0, 0, 100], v4: std::net::Ipv4Addr::new(192, 0, 2, 100), ..BACKEND };

/// Checks that a host's own socket gets what is sent to it, and that the backend is still steered.
fn assert_reached(rig: &Rig, namespace: &Namespace, host: Host, reason: &str) -> Result<()> {
    let addressee = UdpService::default();
    let _theirs = addressee.listen(namespace, ([0; 4], 514).into(), LARGE_BUFFER, ReadPattern::Prompt)?;
    let _ours = rig.listen(514)?;
    for to in [host, BACKEND] {
        shell(&rig.testbed.terminals.namespace, &format!("ping -c 1 -w 5 {}", to.v4))?;
    }
    // Until the gateway has heard of the change, which takes it a few milliseconds.
    wait_until("a message to get there", || rig.send(9, host, 1).is_ok() && addressee.received(9) > 0)?;
    let before = rig.gateway.account()?;
    load([class(1)], host, 2000, 200).run(&rig.testbed.terminals)?;
    addressee.wait_for(1, 200)?;
    rig.send(URGENT, BACKEND, 200)?;
    rig.assert_whole(URGENT, 200)?;
    let after = rig.gateway.account_when(|account| account.receive("urgent").delivered == 200)?;
    assert_eq!(after.passed(reason) - before.passed(reason), 200);
    Ok(())
}

#[test]
fn messages_for_the_host_reach_it_after_the_bridge_s_mac_has_changed() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    rig.ip(&format!("link set {BRIDGE} address 02:00:00:00:00:77"))?;
    assert_reached(&rig, &rig.testbed.gateway, Host { mac: NEW_MAC, ..GATEWAY }, "host")
}

#[test]
fn messages_for_a_macvlan_on_the_bridge_reach_it() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    let container = Namespace::new()?;
    rig.ip(&format!(
        "link add inner link {BRIDGE} address {} netns {} type macvlan",
        THIRD.mac_text(),
        container.path()
    ))?;
    shell(&container, &format!("ip address add {}/24 dev inner; ip link set inner up", THIRD.v4))?;
    assert_reached(&rig, &container, THIRD, "host")
}

#[test]
fn messages_for_a_port_that_is_added_later_reach_it() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    let third = Namespace::new()?;
    let peer = format!("name far index 1000 address {} netns {}", THIRD.mac_text(), third.path());
    rig.ip(&format!("link add name near up master {BRIDGE} type veth peer {peer}"))?;
    shell(&third, &format!("ip address add {}/24 dev far; ip link set far up", THIRD.v4))?;
    assert_reached(&rig, &third, THIRD, "other_port")?;
    rig.wait_for_log("the bridge has a new port, \"near\"")
}

fn change_backend_s_mac(rig: &Rig) -> Result<()> {
    rig.host().ip(&format!("link set {} address 02:00:00:00:00:77", rig.testbed.backend.interface)).map(drop)
}

#[test]
fn a_backlog_follows_the_backend_s_new_mac_within_a_run_and_across_a_restart() -> Result<()> {
    for (terminal, restarts) in
        [(IpAddr::from(TERMINAL.v4), false), (TERMINAL.v4.into(), true), (TERMINAL.v6.into(), true)]
    {
        let mut rig = Rig::bridged("50000/s")?;
        let _listener = rig.listen(514)?;
        rig.gateway.run(&["pause"])?;
        load([TrafficClass { first_terminal: terminal, ..class(1) }], BACKEND, 40_000, 10_000)
            .run(&rig.testbed.terminals)?;
        rig.wait_until_swept(10_000)?;
        change_backend_s_mac(&rig)?;
        if restarts {
            rig.stop()?;
            rig.restart()?;
        }
        rig.resume()?;
        rig.assert_whole(1, 10_000)?;
    }
    Ok(())
}

#[test]
fn a_backlog_follows_the_new_mac_of_the_router_before_the_backend() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    let _listener = rig.listen(514)?;
    // To the gateway, an address that does not answer ARP is one behind a router.
    let routed = Host { v4: [203, 0, 113, 5].into(), ..BACKEND };
    shell(rig.host(), "ip address add 203.0.113.5/32 dev lo; sysctl net.ipv4.conf.all.arp_ignore=1")?;
    rig.pile_up(1, routed, 10_000)?;
    change_backend_s_mac(&rig)?;
    shell(&rig.testbed.terminals.namespace, &format!("ping -c 1 -w 5 {}", BACKEND.v4))?;
    pause(1200);
    rig.send(URGENT, Host { mac: NEW_MAC, ..routed }, 1)?;
    pause(500);
    rig.resume()?;
    rig.assert_whole(1, 10_000)
}

#[test]
fn a_closed_port_s_messages_wait_and_hold_up_no_other_port() -> Result<()> {
    for terminal in [IpAddr::from(TERMINAL.v4), TERMINAL.v6.into()] {
        let rig = Rig::bridged("50000/s")?;
        let send = |id, port, count| {
            load([TrafficClass { first_terminal: terminal, port, ..class(id) }], BACKEND, 20_000, count)
                .run(&rig.testbed.terminals)
        };
        // The message that shows the port to be closed is lost.
        send(9, 514, 1)?;
        pause(300);
        send(1, 514, 10_000)?;
        let stats = rig.gateway.stats()?;
        let _other = rig.listen(515)?;
        send(2, 515, 5000)?;
        rig.assert_whole(2, 5000)?;
        let _listener = rig.listen(514)?;
        rig.assert_whole(1, 10_000)?;
        assert!(stats["backends"][0]["down_reason"].as_str().is_some_and(|it| it.contains("ICMP port")), "{stats}");
    }
    Ok(())
}

#[test]
fn a_terminal_that_the_backend_s_firewall_rejects_keeps_nobody_else_out() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    let _listener =
        rig.service.listen(rig.host(), (Ipv6Addr::UNSPECIFIED, 514).into(), LARGE_BUFFER, ReadPattern::Prompt)?;
    rig.testbed
        .terminals
        .namespace
        .ip(&format!("address add 192.0.2.66/24 dev {}", rig.testbed.terminals.interface))?;
    let chain = "chain in { type filter hook input priority 0; ip saddr 192.0.2.66 reject; }";
    shell(rig.host(), &format!("nft 'table inet guard {{ {chain}; }}'"))?;
    let rejected = TrafficClass { first_terminal: [192, 0, 2, 66].into(), ..TrafficClass::new(2, "ALARM") };
    let _flood = load([rejected], BACKEND, 5000, 100_000).start(&rig.testbed.terminals)?;
    pause(300);
    load([class(URGENT)], BACKEND, 200, 400).run(&rig.testbed.terminals)?;
    rig.assert_whole(URGENT, 400)
}

#[test]
fn what_crosses_while_queues_are_added_is_counted() -> Result<()> {
    let link = LinkOptions { queues: 4, ..LinkOptions::default() };
    let testbed = Testbed::with_links(link, LinkOptions::default())?;
    let channels = |namespace: &Namespace, interface: &str, queues: &str| {
        shell(namespace, &format!("ethtool --set-channels {interface} {queues}"))
    };
    channels(&testbed.terminals.namespace, testbed.terminals.interface, "tx 1")?;
    channels(&testbed.gateway, TO_TERMINALS, "rx 1")?;
    let rig = Rig::start(testbed, |_| config(&bridged("50000/s"), None, ""))?;
    let _listener = rig.listen(514)?;
    let load = load([class(1)], BACKEND, 10_000, 200_000).start(&rig.testbed.terminals)?;
    rig.wait_for(1, 100)?;
    channels(&rig.testbed.gateway, TO_TERMINALS, "rx 4")?;
    rig.gateway.account_when(|account| account.0["interfaces"][0]["queues"] == 4)?;
    load.stop()?;
    pause(300);
    let counted = |account: &StatsSnapshot| account.receive("bulk").delivered + account.passed("no_worker");
    let account = rig.gateway.account_when(|account| counted(account) >= rig.service.received(1))?;
    assert!(account.passed("no_worker") > 0);
    Ok(())
}

#[test]
fn one_terminal_s_backlogs_for_two_closed_ports_both_wait() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    let classes = |first: u8| [class(first), TrafficClass { port: 515, ..class(first + 1) }];
    // These use up the host's allowance of ICMP.
    load(classes(8), BACKEND, 100_000, 8).run(&rig.testbed.terminals)?;
    pause(300);
    load(classes(1), BACKEND, 20_000, 10_000).run(&rig.testbed.terminals)?;
    pause(4000);
    let _second = rig.listen(515)?;
    rig.assert_whole(2, 5000)?;
    let _first = rig.listen(514)?;
    rig.assert_whole(1, 5000)
}

#[test]
fn a_backlog_in_memory_follows_a_new_mac_between_fresh_urgent_messages() -> Result<()> {
    let rig = Rig::start(Testbed::new()?, |_| config(&bridged("3000/s"), None, ""))?;
    let _listener = rig.listen(514)?;
    rig.gateway.run(&["pause"])?;
    rig.send(1, BACKEND, 2000)?;
    change_backend_s_mac(&rig)?;
    pause(300);
    rig.resume()?;
    load([class(URGENT)], Host { mac: NEW_MAC, ..BACKEND }, 1000, 1000).run(&rig.testbed.terminals)?;
    rig.assert_whole(1, 2000)
}

#[test]
fn addresses_that_do_not_answer_arp_do_not_slow_a_backlog_down() -> Result<()> {
    let rig = Rig::start(Testbed::new()?, |_| config(&bridged("50000/s"), None, ""))?;
    let _listener = rig.listen(514)?;
    shell(rig.host(), "ip route add local 203.0.112.0/22 dev lo; sysctl net.ipv4.conf.all.arp_ignore=1")?;
    let terminals = &rig.testbed.terminals.namespace;
    terminals.ip(&format!("route add 203.0.112.0/22 via {}", BACKEND.v4))?;
    shell(terminals, &format!("ping -c 1 -w 5 {}", BACKEND.v4))?;
    let socket = terminals.enter(|| std::net::UdpSocket::bind((TERMINAL.v4, 0)))?;
    rig.gateway.run(&["pause"])?;
    for number in 0..1000_u16 {
        let [high, low] = number.to_be_bytes();
        socket
            .send_to(&[1, low, high, 0, 0, 0, 0, 0, 0, 0], (std::net::Ipv4Addr::new(203, 0, 112 + high, low), 514))?;
    }
    pause(300);
    rig.resume()?;
    // A wait for each address would take most of a minute.
    rig.wait_for(1, 1000)
}
