//! Routes, neighbours, links and paths that change under a running gateway.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::{
    GATEWAY, GatewayProcess, Host, Load, Namespace, SERVERS_ROUTER, TERMINAL, TO_BACKEND, Testbed, TrafficClass,
    setting, wait_until,
};
use std::net::IpAddr;
use std::time::Duration;

const SERVER: Host = Host::server(1);

fn send(testbed: &Testbed, payload: &[u8]) -> Result<()> {
    Ok(socket(&testbed.terminals.namespace, TERMINAL.v4, 0)?.send_to(payload, (GATEWAY.v4, PORT)).map(drop)?)
}

/// What the gateway's own stack has sent, which is all that does not leave by AF_XDP.
fn sent_by_kernel(testbed: &Testbed) -> Result<u64> {
    let counts = run(&testbed.gateway, "nstat --ignore --noupdate --zero IpOutRequests")?;
    Ok(counts.split_whitespace().nth(2).unwrap_or_default().parse()?)
}

#[test]
fn messages_wait_out_a_lost_route_link_and_neighbour_and_follow_a_new_mac() -> Result<()> {
    let testbed = routed()?;
    let servers = &testbed.backend.namespace;
    let interface = testbed.backend.interface;
    let server = Recorder::silent(servers, SERVER.v4)?;
    let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], "terminal", "100k/s")))?;
    let outage = |cause: &str, begin: &dyn Fn() -> Result<String>, end: &dyn Fn() -> Result<String>| {
        begin()?;
        wait_for_fault(&gateway, 0, cause)?;
        send(&testbed, cause.as_bytes())?;
        gateway.account_when(|account| account.receive("bulk").queued == 1)?;
        end()?;
        assert_eq!(server.wait_for(1)?[0].1, cause.as_bytes());
        anyhow::Ok(())
    };
    let route = |verb: &str| testbed.gateway.ip(&format!("route {verb} unreachable {}", SERVER.v4));
    outage("no route", &|| route("add"), &|| route("delete"))?;
    let link = |state: &str| servers.ip(&format!("link set {interface} {state}"));
    outage("no carrier", &|| link("down"), &|| link("up"))?;
    let arp_off = || link("arp off").and_then(|_| testbed.gateway.ip(&format!("neighbour flush dev {TO_BACKEND}")));
    outage("does not answer ARP", &arp_off, &|| link("address 02:00:00:00:09:09 arp on"))?;

    let before = sent_by_kernel(&testbed)?;
    let load =
        Load { rate: Some(20_000), count: 5000, to: Some(GATEWAY), ..Load::new([TrafficClass::new(0, "quiet")]) };
    load.run(&testbed.terminals)?;
    server.wait_for(5000)?;
    assert!(sent_by_kernel(&testbed)? - before < 1000, "they did not leave by AF_XDP");
    Ok(())
}

#[test]
fn a_host_that_dies_in_silence_is_noticed_and_one_that_never_answers_pings_is_used() -> Result<()> {
    let testbed = routed()?;
    let servers = &testbed.backend.namespace;
    let recorders = first_servers(2).map(|address| Recorder::silent(servers, address)).collect::<Result<Vec<_>>>()?;
    let filter = |rule: &str| run(servers, &format!("nft add rule inet test input {rule} drop"));
    run(servers, "nft add table inet test")?;
    run(servers, "nft add chain inet test input { type filter hook input priority 0 ; }")?;
    filter("ip daddr 198.51.100.2 ip protocol icmp")?;
    let backend = udp_servers(first_servers(2), "terminal", "100k/s") + "balance = 'failover'";
    let gateway = start(&testbed.gateway, &config(&backend))?;
    // Long enough for its pings to be trusted.
    std::thread::sleep(Duration::from_secs(4));

    let load = Load { rate: Some(1000), count: 3000, to: Some(GATEWAY), ..Load::new([TrafficClass::new(0, "quiet")]) };
    let load = load.start(&testbed.terminals)?;
    wait_until("the first messages", || recorders[0].count() > 100)?;
    filter("ip daddr 198.51.100.1")?;
    wait_for_fault(&gateway, 0, "stopped answering pings")?;
    load.wait()?;
    gateway.account_at_rest(3000)?;
    std::thread::sleep(Duration::from_millis(200));
    let lost = 3000 - recorders.iter().map(Recorder::count).sum::<usize>() as u64;
    println!("{lost} ms of traffic were lost");
    assert!(lost < setting("FLOODWAY_LOSS_MILLISECONDS", 1500)?);

    // It proves to be a new firewall rule.
    gateway.run(&["resume", "--server", "198.51.100.1"])?;
    wait_for_servers(&gateway, |servers| servers[0]["up"] == true).map(drop)
}

/// Puts a server behind the servers' namespace, which then routes to it over a link with an MTU of 1,300.
fn behind_a_narrow_link(testbed: &Testbed) -> Result<(Namespace, [IpAddr; 2])> {
    let far = Namespace::new()?;
    let router = &testbed.backend.namespace;
    router.ip(&format!("link add name narrow mtu 1300 up type veth peer name eth0 mtu 1300 netns {}", far.path()))?;
    run(router, "sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1")?;
    far.ip("link set eth0 up")?;
    for (network, length, own) in
        [("203.0.113.", 24, SERVER.v4.to_string()), ("2001:db8:2::", 64, SERVER.v6.to_string())]
    {
        router.ip(&format!("address add {network}1/{length} dev narrow"))?;
        far.ip(&format!("address add {network}2/{length} dev eth0"))?;
        far.ip(&format!("route add default via {network}1"))?;
        testbed.gateway.ip(&format!("route add {network}0/{length} via {own}"))?;
    }
    Ok((far, ["203.0.113.2".parse()?, "2001:db8:2::2".parse()?]))
}

#[test]
fn a_narrow_path_behind_a_router_loses_no_long_message() -> Result<()> {
    for source in BOTH_SOURCES {
        let testbed = routed()?;
        let (far, addresses) = behind_a_narrow_link(&testbed)?;
        let _servers = addresses.map(|address| Recorder::echo(&far, address).unwrap());
        let listed = if source == "gateway" { &addresses[1..] } else { &addresses[..] };
        let _gateway = start(&testbed.gateway, &config(&udp_servers(listed.to_vec(), source, "100k/s")))?;
        wait_until("the path's MTU", || {
            testbed.gateway.ip("route get 2001:db8:2::2").is_ok_and(|it| it.contains("mtu 1300"))
        })?;
        std::thread::sleep(Duration::from_millis(500));
        for (own, asked) in
            [(IpAddr::from(TERMINAL.v4), IpAddr::from(GATEWAY.v4)), (TERMINAL.v6.into(), GATEWAY.v6.into())]
        {
            let terminal = socket(&testbed.terminals.namespace, own, 0)?;
            for len in [1252, 1253, 1400, 4000] {
                assert_eq!(ask(&terminal, (asked, PORT), &vec![1; len])?.len(), len, "{source}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_routers_word_that_a_host_is_unreachable_takes_it_out() -> Result<()> {
    let testbed = routed()?;
    let (far, [address, _]) = behind_a_narrow_link(&testbed)?;
    let server = Recorder::silent(&far, address)?;
    let route = |verb: &str| testbed.backend.namespace.ip(&format!("route {verb} unreachable {address}"));
    route("add")?;
    let gateway =
        GatewayProcess::start(FLOODWAY, &testbed.gateway, &config(&udp_servers([address], "terminal", "100k/s")))?;
    wait_for_fault(&gateway, 0, "cannot be reached")?;
    send(&testbed, b"waits")?;
    route("delete")?;
    server.wait_for(1).map(drop)
}

#[test]
fn a_route_that_moves_to_another_interface_is_followed_by_the_kernel() -> Result<()> {
    for source in BOTH_SOURCES {
        let testbed = routed()?;
        let servers = &testbed.backend.namespace;
        let server = Recorder::start(socket(servers, SERVER.v4, PORT)?, source == "gateway")?;
        let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], source, "100k/s")))?;
        testbed.gateway.ip(&format!("link add name later up type veth peer name later netns {}", servers.path()))?;
        testbed.gateway.ip("address add 203.0.113.1/24 dev later")?;
        servers.ip("link set later up")?;
        servers.ip("address add 203.0.113.2/24 dev later")?;
        testbed.gateway.ip(&format!("route add {} via 203.0.113.2", SERVER.v4))?;
        wait_until("the new route", || gateway.process.log().contains("by the kernel"))?;
        testbed.gateway.ip(&format!("link set {TO_BACKEND} down"))?;

        let terminal = socket(&testbed.terminals.namespace, TERMINAL.v4, 0)?;
        if source == "gateway" {
            assert_eq!(ask(&terminal, (GATEWAY.v4, PORT), b"request")?, b"request");
        } else {
            terminal.send_to(b"request", (GATEWAY.v4, PORT))?;
        }
        let seen = server.wait_for(1)?[0].0.ip();
        assert_eq!(seen, if source == "gateway" { [203, 0, 113, 1].into() } else { IpAddr::from(TERMINAL.v4) });
    }
    Ok(())
}

#[test]
fn nothing_goes_round_an_ipsec_policy() -> Result<()> {
    let testbed = routed()?;
    let server = Recorder::silent(&testbed.backend.namespace, SERVER.v4)?;
    let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], "gateway", "100k/s")))?;
    let policy = format!("xfrm policy add src {} dst {} proto udp dir out action block", SERVERS_ROUTER.v4, SERVER.v4);
    testbed.gateway.ip(&policy)?;
    wait_until("the policy to be noticed", || gateway.process.log().contains("by the kernel"))?;
    send(&testbed, b"secret")?;
    gateway.account_when(|account| account.receive("bulk").offered == 1)?;
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!((server.count(), gateway.account()?.receive("bulk").delivered), (0, 0));
    Ok(())
}

#[test]
fn a_terminal_that_no_server_could_take_is_counted() -> Result<()> {
    let testbed = routed()?;
    let server = Recorder::silent(&testbed.backend.namespace, SERVER.v4)?;
    let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], "terminal", "100k/s")))?;
    socket(&testbed.terminals.namespace, TERMINAL.v6, 0)?.send_to(b"IPv6", (GATEWAY.v6, PORT))?;
    send(&testbed, b"IPv4")?;
    assert_eq!(server.wait_for(1)?[0].1, b"IPv4");
    assert_eq!(gateway.account_at_rest(2)?.dropped("bulk", "send_failed"), 1);
    Ok(())
}

#[test]
fn a_routing_rule_against_one_terminal_holds_up_no_other() -> Result<()> {
    let testbed = routed()?;
    let server = Recorder::silent(&testbed.backend.namespace, SERVER.v4)?;
    let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], "terminal", "100k/s")))?;
    testbed.gateway.ip(&format!("rule add from {} unreachable", device(0)))?;
    for terminal in devices(&testbed, 2)? {
        terminal.send_to(&[1; 3000], (GATEWAY.v4, PORT))?;
    }
    assert_eq!(server.wait_for(1)?[0].0.ip(), device(1));
    assert_eq!(gateway.account_at_rest(2)?.dropped("bulk", "send_failed"), 1);
    Ok(())
}
