//! Which server gets what, as servers fail, return, pause and are listed.

use crate::rig::*;
use anyhow::Result;
use floodway_engine::forward::GENTLE_START;
use floodway_testbed::{GATEWAY, GatewayProcess, Host, Testbed, wait_until};
use std::collections::BTreeMap;
use std::net::{IpAddr, UdpSocket};
use std::time::Duration;

/// Four servers and 200 devices.
struct Farm {
    gateway: GatewayProcess,
    servers: Vec<Option<Recorder>>,
    devices: Vec<UdpSocket>,
    testbed: Testbed,
}

fn farm_config(servers: u8, extra: &str) -> String {
    config(&(udp_servers(first_servers(servers), "terminal", "100k/s") + extra))
}

impl Farm {
    fn new(listed: u8, extra: &str) -> Result<Self> {
        let testbed = routed()?;
        let servers = first_servers(4).map(|address| Recorder::silent(&testbed.backend.namespace, address).map(Some));
        let servers = servers.collect::<Result<_>>()?;
        let gateway = start(&testbed.gateway, &farm_config(listed, extra))?;
        Ok(Self { gateway, servers, devices: devices(&testbed, 200)?, testbed })
    }

    /// Has each device send once, and gives the server that got it.
    fn homes(&self) -> Result<BTreeMap<IpAddr, usize>> {
        send_from_each(&self.devices, b"line")?;
        let running = || self.servers.iter().enumerate().filter_map(|(at, server)| Some((at, server.as_ref()?)));
        wait_until("every device's message", || running().map(|(_, server)| server.count()).sum::<usize>() == 200)?;
        Ok(running().flat_map(|(at, server)| server.take().into_iter().map(move |(from, _)| (from.ip(), at))).collect())
    }

    fn shares(&self) -> Result<[usize; 4]> {
        let homes = self.homes()?;
        Ok(std::array::from_fn(|server| homes.values().filter(|&&home| home == server).count()))
    }

    fn stop(&mut self, server: usize) -> Result<()> {
        self.servers[server] = None;
        wait_for_fault(&self.gateway, server, "nothing listens on its port 514")
    }
}

#[test]
fn with_hash_only_a_stopped_servers_terminals_move_and_they_return_by_degrees() -> Result<()> {
    let mut farm = Farm::new(4, "")?;
    let homes = farm.homes()?;
    assert!(farm.shares()?.iter().all(|share| (30..70).contains(share)), "{:?}", farm.shares()?);
    (0..5).try_for_each(|_| farm.homes().map(|again| assert_eq!(again, homes)))?;

    farm.stop(2)?;
    let during = farm.homes()?;
    assert!(homes.iter().all(|(device, &home)| (during[device] == home) == (home != 2)));
    assert!(farm.gateway.run(&["health"]).is_ok());
    assert!(farm.gateway.run(&["stats"])?.contains("down for"));

    farm.servers[2] = Some(Recorder::silent(&farm.testbed.backend.namespace, Host::server(3).v4)?);
    let mut steps = vec![during];
    wait_until("its terminals to return", || {
        std::thread::sleep(Duration::from_nanos(GENTLE_START / 50));
        steps.push(farm.homes().unwrap());
        steps.last() == Some(&homes)
    })?;
    steps.dedup();
    assert!(steps.len() > 3, "they all came back at once");
    let moves = |device| steps.windows(2).filter(|pair| pair[0][device] != pair[1][device]).count();
    assert!(homes.keys().all(|device| moves(device) == usize::from(homes[device] == 2)));
    let log = farm.gateway.process.log();
    assert_eq!([" is down", " is up"].map(|change| log.matches(change).count()), [1, 1], "{log}");

    // Another gateway, or this one after a restart, agrees.
    drop(farm);
    assert_eq!(Farm::new(4, "")?.homes()?, homes);
    Ok(())
}

#[test]
fn spread_uses_every_server_and_failover_the_first_that_is_up() -> Result<()> {
    let mut farm = Farm::new(4, "balance = 'spread'")?;
    assert_eq!(farm.shares()?, [50; 4]);
    farm.stop(0)?;
    farm.stop(3)?;
    assert_eq!(farm.shares()?, [0, 100, 100, 0]);

    let mut farm = Farm::new(4, "balance = 'failover'")?;
    assert_eq!(farm.shares()?, [200, 0, 0, 0]);
    farm.stop(0)?;
    assert_eq!(farm.shares()?, [0, 200, 0, 0]);
    Ok(())
}

#[test]
fn a_server_is_paused_slowed_added_and_removed_while_the_gateway_runs() -> Result<()> {
    let farm = Farm::new(3, "")?;
    let homes = farm.homes()?;
    farm.gateway.run(&["pause", "--server", "198.51.100.2"])?;
    let paused = farm.homes()?;
    assert!(homes.iter().all(|(device, &home)| (paused[device] == home) == (home != 1)));
    farm.gateway.run(&["resume", "--server", "udp://198.51.100.2"])?;
    wait_until("its terminals to return", || farm.homes().unwrap() == homes)?;
    let refusal = farm.gateway.run(&["pause", "--server", "198.51.100.9"]).unwrap_err().to_string();
    assert!(refusal.contains("udp://198.51.100.3"), "{refusal}");

    farm.gateway.run(&["rate", "5/s", "--server", "198.51.100.1"])?;
    let rates = || {
        Ok::<_, anyhow::Error>(Vec::from_iter(
            wait_for_servers(&farm.gateway, |_| true)?.iter().map(|it| it["rate"].to_string()),
        ))
    };
    assert_eq!(rates()?, ["\"5/s\"", "\"100000/s\"", "\"100000/s\""]);
    send_from_each(&farm.devices, b"line")?;
    let share = |server| homes.values().filter(|&&home| home == server).count();
    for server in [1, 2] {
        farm.servers[server].as_ref().unwrap().wait_for(share(server))?;
    }
    assert!(farm.gateway.account()?.receive("bulk").queued > 0, "the slow server held up the others, or is not slow");

    farm.gateway.rewrite_config(&farm_config(4, ""))?;
    farm.gateway.run(&["reload"])?;
    assert_eq!(rates()?, ["\"100000/s\""; 4]);
    farm.gateway.account_when(|account| account.is_at_rest())?;
    let running = || farm.servers.iter().flatten();
    wait_until("what had waited", || running().map(Recorder::count).sum::<usize>() > 0)?;
    std::thread::sleep(Duration::from_millis(200));
    running().for_each(|server| drop(server.take()));
    wait_until("the new server's share", || farm.shares().unwrap()[3] > 30)?;
    assert!(farm.homes()?.iter().all(|(device, &home)| home == homes[device] || home == 3));

    farm.gateway.rewrite_config(&farm_config(3, ""))?;
    farm.gateway.run(&["reload"])?;
    assert_eq!(farm.homes()?, homes);
    farm.gateway.rewrite_config(&farm_config(3, "balance = 'spread'"))?;
    assert!(farm.gateway.run(&["reload"]).unwrap_err().to_string().contains("restart"));
    Ok(())
}

#[test]
fn a_check_takes_out_a_server_whose_port_is_open() -> Result<()> {
    let testbed = routed()?;
    let servers = &testbed.backend.namespace;
    let address = Host::server(1).v4;
    let _mute = Recorder::silent(servers, address)?;
    let gateway = GatewayProcess::start(FLOODWAY, &testbed.gateway, &farm_config(1, "check = { send = '00' }"))?;
    wait_for_fault(&gateway, 0, "its check gets no answer")?;
    drop(gateway);

    let listener = servers.enter(|| std::net::TcpListener::bind((address, 8080)))?;
    let gateway = start(&testbed.gateway, &farm_config(1, "check = { tcp = 8080 }"))?;
    drop(listener);
    wait_for_fault(&gateway, 0, "TCP port 8080")?;
    socket(&testbed.terminals.namespace, device(0), 0)?.send_to(b"waits", (GATEWAY.v4, PORT))?;
    gateway.account_when(|account| account.receive("bulk").queued == 1)?;
    let _listener = servers.enter(|| std::net::TcpListener::bind((address, 8080)))?;
    gateway.account_when(|account| account.receive("bulk").delivered == 1).map(drop)
}

#[test]
fn a_closed_port_moves_only_its_own_messages() -> Result<()> {
    for source in BOTH_SOURCES {
        let testbed = routed()?;
        let open =
            |number, port| Recorder::start(socket(&testbed.backend.namespace, Host::server(number).v4, port)?, false);
        let first_logins = open(1, 1812)?;
        let first_accounting = open(1, 1813)?;
        let second_accounting = open(2, 1813)?;
        let backend = udp_servers(first_servers(2), source, "1000/s") + "balance = 'failover'";
        let gateway = start(&testbed.gateway, &config(&backend).replace("[514]", "[1812, 1813]"))?;
        let terminal = socket(&testbed.terminals.namespace, device(0), 0)?;
        let send = |port| terminal.send_to(b"request", (GATEWAY.v4, port));
        let close = |server: Recorder, address: &str| {
            drop(server);
            send(1813)?;
            gateway.account_when(|account| account.0["backends"][0]["unreachable"].to_string().contains(address))
        };
        close(first_accounting, "198.51.100.1:1813")?;
        [1813, 1812].into_iter().try_for_each(|port| send(port).map(drop))?;
        first_logins.wait_for(1)?;
        second_accounting.wait_for(1)?;

        drop(second_accounting);
        send(1813)?;
        wait_for_fault(&gateway, 1, "port 1812 or 1813")?;
        [1813, 1812].into_iter().try_for_each(|port| send(port).map(drop))?;
        first_logins.wait_for(1)?;
        gateway.account_when(|account| account.receive("bulk").queued == 1)?;
        open(1, 1813)?.wait_for(1)?;
    }
    Ok(())
}
