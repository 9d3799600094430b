//! What comes back from servers, and what only seems to.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::{
    BACKEND, GATEWAY, GatewayProcess, Host, LinkOptions, RawSocket, SERVERS_ROUTER, TERMINAL, TO_TERMINALS, Testbed,
    wait_until,
};
use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

const SERVER: Host = Host::server(1);

fn families(host: Host) -> [IpAddr; 2] {
    [host.v4.into(), host.v6.into()]
}

#[test]
fn datagrams_of_every_size_are_echoed_whole_on_any_queue() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(16);
    for (source, mtu) in [("terminal", 1500), ("gateway", 1500), ("terminal", 3400), ("gateway", 3400)] {
        let testbed = routed_with(LinkOptions { queues: 2, mtu })?;
        let servers = families(SERVER).map(|address| Recorder::echo(&testbed.backend.namespace, address).unwrap());
        let config =
            config_on(TO_TERMINALS, PORT, &udp_servers(families(SERVER), source, "100k/s"), "[workers]\ncpus = [0, 1]");
        let gateway = start(&testbed.gateway, &config)?;
        let edges = [1232, 1252, 1452, 1472, 1750, mtu as usize - 48, mtu as usize - 28];
        let sizes = Vec::from_iter(edges.into_iter().flat_map(|len| [len, len + 1]).chain([1, 100, 8000, 65_507]));
        for (own, asked) in families(TERMINAL).into_iter().zip(families(GATEWAY)) {
            for &len in &sizes {
                let terminal = socket(&testbed.terminals.namespace, own, 0)?;
                let request = Vec::from_iter((0..len).map(|_| random.u8(..)));
                assert!(ask(&terminal, (asked, PORT), &request)? == request, "{source}, {len} bytes from {own}");
                let seen = Vec::from_iter(servers.iter().flat_map(Recorder::take).map(|(from, _)| from));
                match source {
                    "terminal" => assert_eq!(seen, [terminal.local_addr()?]),
                    _ => assert!(seen.len() == 1 && families(SERVERS_ROUTER).contains(&seen[0].ip()), "{seen:?}"),
                }
            }
        }
        let account = gateway.account_at_rest(4 * sizes.len() as u64)?;
        assert_eq!(account.transmit("urgent").delivered, 2 * sizes.len() as u64);
        assert!(
            account.0["workers"].as_array().unwrap().iter().all(|it| it["received"].as_u64() > Some(0)),
            "{}",
            account.0
        );
    }
    Ok(())
}

#[test]
fn each_reply_comes_from_the_address_that_was_asked_as_addresses_come_and_go() -> Result<()> {
    for source in BOTH_SOURCES {
        let testbed = routed()?;
        let _server = Recorder::echo(&testbed.backend.namespace, SERVER.v4)?;
        let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], source, "100k/s")))?;
        let added = Host::numbered(77).v4;
        testbed.gateway.ip(&format!("address add {added}/24 dev {TO_TERMINALS}"))?;
        let terminals = devices(&testbed, 100)?;
        let asked = |at: usize| SocketAddr::from(([GATEWAY.v4, added][at % 2], PORT));
        for (at, terminal) in terminals.iter().enumerate() {
            terminal.send_to(&[at as u8], asked(at))?;
        }
        for (at, terminal) in terminals.iter().enumerate() {
            let mut reply = [0];
            assert_eq!((terminal.recv_from(&mut reply)?.1, reply), (asked(at), [at as u8]));
        }

        // An address that has gone is no longer served, though frames for it still come.
        testbed.gateway.ip(&format!("address delete {added}/24 dev {TO_TERMINALS}"))?;
        let stale = TERMINAL.udp_frame(&Host { v4: added, ..GATEWAY }, false, [9, PORT], b"stale");
        let sender = RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)?;
        let offered = || gateway.account().unwrap().sum(|flow| flow.offered);
        wait_until("the address to be forgotten", || {
            let before = offered();
            sender.send(&stale).unwrap();
            std::thread::sleep(std::time::Duration::from_millis(100));
            offered() == before
        })?;
        let before = offered();

        // What the host only routes is left to it, on the same port too.
        run(&testbed.gateway, "sysctl -w net.ipv4.ip_forward=1")?;
        testbed.terminals.namespace.ip(&format!("route add 198.51.100.0/24 via {}", GATEWAY.v4))?;
        let _other = Recorder::echo(&testbed.backend.namespace, Host::server(2).v4)?;
        assert_eq!(ask(&terminals[0], (Host::server(2).v4, PORT), &[7; 3000])?, [7; 3000]);
        assert_eq!(offered(), before);
    }
    Ok(())
}

#[test]
fn only_a_listed_servers_packets_from_its_own_side_are_replies() -> Result<()> {
    for source in BOTH_SOURCES {
        let testbed = routed()?;
        let server = socket(&testbed.backend.namespace, SERVER.v4, PORT)?;
        let gateway = start(&testbed.gateway, &config(&udp_servers([SERVER.v4], source, "100k/s")))?;
        let terminal = socket(&testbed.terminals.namespace, TERMINAL.v4, 0)?;
        terminal.send_to(b"request", (GATEWAY.v4, PORT))?;
        let seen =
            std::iter::repeat_with(|| server.recv_from(&mut [0; 8]).unwrap()).find(|&(len, _)| len > 0).unwrap().1;
        let SocketAddr::V4(seen) = seen else { panic!("{seen}") };

        socket(&testbed.backend.namespace, Host::server(2).v4, PORT)?.send_to(b"another host", seen)?;
        socket(&testbed.backend.namespace, SERVER.v4, PORT + 1)?.send_to(b"another port", seen)?;
        let forger = RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)?;
        let marked = floodway_engine::REPLY_MAC.to_be_bytes()[2..].try_into()?;
        for (mac, v4, port) in
            [(GATEWAY.mac, *seen.ip(), seen.port()), (marked, *seen.ip(), seen.port()), (marked, GATEWAY.v4, PORT)]
        {
            forger.send(&SERVER.udp_frame(&Host { mac, v4, ..GATEWAY }, false, [PORT, port], b"wrong side"))?;
        }
        if source == "gateway" {
            server.send_to(b"no flow", (*seen.ip(), seen.port() ^ 1))?;
        }
        server.send_to(b"reply", seen)?;

        let mut reply = [0; 64];
        let len = terminal.recv(&mut reply)?;
        assert_eq!(&reply[..len], b"reply");
        let account = gateway.account_at_rest(2)?;
        assert_eq!(account.0["backends"][0]["servers"][0]["discarded_replies"], u8::from(source == "gateway"));

        // The host's own sockets still talk to the server.
        let _echo = Recorder::start(server, true)?;
        for len in [1, 5000] {
            let own = socket(&testbed.gateway, SERVERS_ROUTER.v4, 0)?;
            assert_eq!(ask(&own, (SERVER.v4, PORT), &vec![1; len])?.len(), len);
        }
    }
    Ok(())
}

/// A gateway with one interface, on a switch with the terminals and the server.
fn one_armed(testbed: &Testbed, number: u8, source: &str, shared: &str) -> Result<GatewayProcess> {
    let host = testbed.add_host(&format!("to-gateway{number}"), Host::numbered(number))?;
    host.namespace.ip(&format!("address add {shared}/32 dev lo"))?;
    let gateway =
        start(&host.namespace, &config_on(host.interface, PORT, &udp_servers([BACKEND.v4], source, "100k/s"), ""))?;
    assert_eq!(gateway.stats()?["interfaces"].as_array().map(Vec::len), Some(1));
    Ok(gateway)
}

#[test]
fn two_gateways_with_one_interface_each_share_an_ecmp_route() -> Result<()> {
    const SHARED: &str = "203.0.113.1";
    for source in BOTH_SOURCES {
        let testbed = Testbed::new()?;
        let terminals = &testbed.terminals.namespace;
        give_devices(terminals)?;
        let server = Recorder::echo(&testbed.backend.namespace, BACKEND.v4)?;
        let gateways = [one_armed(&testbed, 11, source, SHARED)?, one_armed(&testbed, 12, source, SHARED)?];
        terminals.ip(&format!("route add {SHARED} nexthop via 192.0.2.11 nexthop via 192.0.2.12"))?;
        // Replies come back by one gateway, whichever the request took.
        testbed.backend.namespace.ip("route add 198.18.0.0/15 via 192.0.2.12")?;
        let devices = devices(&testbed, 100)?;
        let shared = SocketAddr::new(SHARED.parse()?, PORT);
        let ask_all = || devices.iter().try_for_each(|device| ask(device, shared, b"request").map(drop));
        let delivered = || gateways.each_ref().map(|gateway| gateway.account().unwrap().receive("bulk").delivered);
        if source == "terminal" {
            // From this the second gateway knows which of its addresses terminals ask.
            terminals.ip(&format!("route add {SHARED} via 192.0.2.12 table 12"))?;
            terminals.ip(&format!("rule add from {} table 12", device(999)))?;
            ask(&socket(terminals, device(999), 0)?, shared, b"first")?;
            server.wait_for(1)?;
        }
        let before = delivered();

        ask_all()?;
        wait_until("the account", || delivered().iter().sum::<u64>() == before[1] + 100)?;
        let shares = delivered();
        assert!(shares.iter().all(|&share| share > 25), "{shares:?}");
        terminals.ip(&format!("route replace {SHARED} via 192.0.2.12"))?;
        ask_all()?;
        wait_until("the withdrawn gateway's terminals", || delivered() == [shares[0], shares[1] + 100])?;
        let senders = BTreeSet::from_iter(server.wait_for(200)?.into_iter().map(|(from, _)| from.ip()));
        assert_eq!(senders.len(), if source == "terminal" { 100 } else { 2 });
    }
    Ok(())
}
