//! Floods toward paced servers, slow readers and full flow tables.

use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::{GATEWAY, Host, Load, Stamp, TO_BACKEND, TO_TERMINALS, Task, TrafficClass, wait_until};
use nix::sys::socket::{setsockopt, sockopt};
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

fn flood(rate: u64, count: u64, terminals: u32) -> Load {
    let class = |id, prefix, weight| TrafficClass {
        weight,
        first_terminal: device(0),
        terminals,
        ..TrafficClass::new(id, prefix)
    };
    let classes = [class(0, "ALARM", 1), class(1, "quiet", 99)];
    Load { rate: Some(rate), count, cpu: Some(0), to: Some(GATEWAY), ..Load::new(classes) }
}

fn is_urgent(payload: &[u8]) -> bool {
    payload.starts_with(b"ALARM")
}

#[test]
fn ten_times_the_pace_costs_no_urgent_message_and_no_server_gets_more_than_its_rate() -> Result<()> {
    const RATE: u64 = 5000;
    for (source, balance) in [("terminal", "hash"), ("gateway", "spread"), ("gateway", "failover")] {
        let testbed = routed()?;
        let servers = first_servers(2).map(|address| Recorder::silent(&testbed.backend.namespace, address));
        let servers = servers.collect::<Result<Vec<_>>>()?;
        let backend = udp_servers(first_servers(2), source, &format!("{RATE}/s")) + &format!("balance = '{balance}'");
        let gateway = start(&testbed.gateway, &config(&backend))?;
        let began = std::time::Instant::now();
        let sent = flood(20 * RATE, 200_000, 50).run(&testbed.terminals)?;
        let account = gateway.account_when(|account| account.receive("urgent").delivered == sent.class(0))?;
        assert!(account.receive("bulk").dropped > 100_000, "that was no flood");

        let mut urgent = 0;
        let mut counts = [0; 2];
        wait_until("the urgent messages", || {
            for (server, count) in servers.iter().zip(&mut counts) {
                let received = server.take();
                *count += received.len();
                urgent += received.iter().filter(|(_, payload)| is_urgent(payload)).count() as u64;
            }
            urgent == sent.class(0)
        })?;
        let most = (began.elapsed().as_secs_f64() * RATE as f64) as usize + 200;
        let used = if balance == "failover" { 1 } else { 2 };
        assert!(counts[..used].iter().all(|count| (RATE as usize..=most).contains(count)), "{balance}: {counts:?}");
        assert!(counts[used..].iter().all(|&count| count == 0), "{balance}: {counts:?}");
    }
    Ok(())
}

/// Its buffer, and so its window, stays at 128 KiB.
fn listen(testbed: &floodway_testbed::Testbed, number: u8) -> Result<TcpListener> {
    let listener = testbed.backend.namespace.enter(|| TcpListener::bind((Host::server(number).v4, PORT)))?;
    setsockopt(&listener, sockopt::RcvBuf, &(64 << 10))?;
    Ok(listener)
}

fn read_record(stream: &mut impl BufRead) -> Result<Vec<u8>> {
    let mut len = Vec::new();
    stream.read_until(b' ', &mut len)?;
    let mut record = vec![0; str::from_utf8(&len)?.trim().parse().context("no length")?];
    stream.read_exact(&mut record)?;
    Ok(record)
}

fn accept(listener: &TcpListener) -> Result<TcpStream> {
    let (stream, _) = listener.accept()?;
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    Ok(stream)
}

#[test]
fn over_tcp_an_urgent_message_waits_only_for_what_the_readers_window_holds() -> Result<()> {
    let testbed = routed()?;
    let listener = listen(&testbed, 1)?;
    let gateway = start(&testbed.gateway, &config("servers = ['tcp://198.51.100.1']"))?;
    // Unbuffered, so that all that is unread is in the socket.
    let mut stream = BufReader::with_capacity(1, accept(&listener)?);
    let bulk = TrafficClass { size: 200, first_terminal: device(0), ..TrafficClass::new(1, "quiet") };
    Load { rate: Some(50_000), count: 20_000, to: Some(GATEWAY), ..Load::new([bulk]) }.run(&testbed.terminals)?;
    let terminal = socket(&testbed.terminals.namespace, device(1), 0)?;
    for round in 1..=5 {
        std::thread::sleep(Duration::from_millis(300));
        terminal.send_to(b"ALARM", (GATEWAY.v4, PORT))?;
        gateway.account_when(|account| account.receive("urgent").offered == round)?;
        let in_window = stream.get_ref().peek(&mut vec![0; 1 << 20])?;
        let mut ahead = 0;
        while let record = read_record(&mut stream)?
            && !is_urgent(&record)
        {
            ahead += record.len() + "200 ".len();
        }
        println!("{ahead} bytes were ahead, and {in_window} in the reader's socket");
        assert!(
            in_window > 10_000 && ahead <= in_window + 4 * 204,
            "{ahead} bytes were ahead, and {in_window} in the socket"
        );
    }
    assert!(gateway.account()?.receive("bulk").queued > 10_000);
    Ok(())
}

#[test]
fn a_slow_reader_loses_no_urgent_message_and_a_stuck_one_holds_up_nobody() -> Result<()> {
    let testbed = routed()?;
    let listeners = [listen(&testbed, 1)?, listen(&testbed, 2)?];
    let gateway = start(&testbed.gateway, &config("servers = ['tcp://198.51.100.1', 'tcp://198.51.100.2']"))?;
    let stuck = accept(&listeners[0])?;
    let mut slow = BufReader::with_capacity(256, accept(&listeners[1])?);
    let urgent = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
    let counted = urgent.clone();
    let _reader = Task::spawn(None, move |stop| {
        while !stop.load(Relaxed) {
            for _ in 0..10 {
                counted.fetch_add(is_urgent(&read_record(&mut slow)?).into(), Relaxed);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    });
    let sent = flood(100_000, 200_000, 50).run(&testbed.terminals)?;
    let servers = wait_for_servers(&gateway, |servers| servers[1]["sent"].as_u64() > servers[0]["sent"].as_u64())?;
    assert_eq!(servers[0]["up"], true, "the other server got its messages only once this one was down");

    // In the end the stuck one's terminals move, and only what is in its window is still out.
    wait_for_fault(&gateway, 0, "has read nothing")?;
    let account = gateway.account_when(|account| account.receive("urgent").queued == 0)?;
    assert_eq!(account.receive("urgent").dropped, 0);
    drop((stuck, listeners));
    wait_until("every urgent message", || urgent.load(Relaxed) >= sent.class(0))
}

#[test]
fn a_full_flow_table_is_reported_and_keeps_no_urgent_request_out() -> Result<()> {
    let testbed = routed()?;
    let server = Recorder::silent(&testbed.backend.namespace, Host::server(1).v4)?;
    let gateway = start(&testbed.gateway, &config(&udp_servers(first_servers(1), "gateway", "unlimited")))?;
    let mut load = flood(40_000, 50_000, 60_000);
    load.batch = 1;
    let sent = load.run(&testbed.terminals)?;
    let account = gateway.account_at_rest(sent.total())?;
    assert_eq!(account.receive("urgent").delivered, sent.class(0));
    let received = server.wait_for(account.sum(|flow| flow.delivered) as usize)?;
    assert_eq!(received.iter().filter(|(_, payload)| is_urgent(payload)).count() as u64, sent.class(0));
    assert!(received.len() > 40_000, "{}", received.len());
    assert!(gateway.process.log().contains("its flow table is full"), "{}", gateway.process.log());
    Ok(())
}

#[test]
fn a_flood_of_urgent_messages_leaves_the_rest_their_share() -> Result<()> {
    let testbed = routed()?;
    let servers = first_servers(2).map(|address| Recorder::silent(&testbed.backend.namespace, address));
    let servers = servers.collect::<Result<Vec<_>>>()?;
    let backend = udp_servers(first_servers(2), "terminal", "5000/s");
    let _gateway = start(&testbed.gateway, &config_on(TO_TERMINALS, PORT, &backend, "min_share = '20%'"))?;
    let mut load = flood(60_000, 120_000, 50);
    load.classes[0].weight = 99;
    load.run(&testbed.terminals)?;
    let received = Vec::from_iter(servers.iter().flat_map(Recorder::take));
    let share = received.iter().filter(|(_, payload)| !is_urgent(payload)).count() as f64 / received.len() as f64;
    assert!((0.17..0.25).contains(&share), "{share}");
    Ok(())
}

#[test]
fn backlogs_on_disk_reach_servers_of_different_paces_whole_and_in_order() -> Result<()> {
    let testbed = routed()?;
    let servers = first_servers(3).map(|address| Recorder::silent(&testbed.backend.namespace, address));
    let servers = servers.collect::<Result<Vec<_>>>()?;
    let spool = tempfile::TempDir::new()?;
    let tail = format!("sweep = true\n[sweep]\ndirectory = {:?}\n[pool]\nframes = 4096", spool.path());
    let backend = udp_servers(first_servers(3), "terminal", "20000/s");
    let gateway = start(&testbed.gateway, &config_on(TO_TERMINALS, PORT, &backend, &tail))?;
    gateway.run(&["rate", "100/s", "--server", "198.51.100.1"])?;
    gateway.run(&["rate", "7000/s", "--server", "198.51.100.2"])?;
    gateway.run(&["pause"])?;
    let sent = flood(30_000, 60_000, 40).run(&testbed.terminals)?;
    gateway.account_when(|account| account.receive("bulk").swept > 50_000)?;
    gateway.run(&["resume"])?;
    // At the slow one's pace, this would take minutes.
    wait_until("the faster servers' backlog", || servers[1..].iter().all(|server| server.count() > 10_000))?;
    gateway.run(&["rate", "20000/s"])?;
    wait_until("every message", || servers.iter().map(Recorder::count).sum::<usize>() as u64 >= sent.total())?;

    let mut last = std::collections::HashMap::new();
    for (from, payload) in servers.iter().flat_map(Recorder::take) {
        let Stamp { class, sequence, .. } = Stamp::read(&payload).context("no stamp")?;
        assert!(last.insert((from, class), sequence) < Some(sequence), "{from}: {sequence} is out of order");
    }
    assert_eq!(gateway.account_at_rest(sent.total())?.sum(|flow| flow.delivered), sent.total());
    Ok(())
}

#[test]
fn a_stuck_reader_does_not_keep_the_backlog_on_disk_from_the_other() -> Result<()> {
    let testbed = routed()?;
    let listeners = [listen(&testbed, 1)?, listen(&testbed, 2)?];
    let spool = tempfile::TempDir::new()?;
    let tail = format!("sweep = true\n[sweep]\ndirectory = {:?}", spool.path());
    let backend = "servers = ['tcp://198.51.100.1', 'tcp://198.51.100.2']";
    let gateway = start(&testbed.gateway, &config_on(TO_TERMINALS, PORT, backend, &tail))?;
    let [stuck, reading] = listeners.each_ref().map(|listener| accept(listener).unwrap());
    gateway.run(&["pause"])?;
    let sent = flood(30_000, 40_000, 40).run(&testbed.terminals)?;
    gateway.account_when(|account| account.receive("bulk").swept > 30_000)?;
    gateway.run(&["resume"])?;

    let mut seen = std::collections::HashSet::new();
    let mut note = |record: Vec<u8>| {
        seen.insert(record);
        seen.len() as u64
    };
    let mut reading = BufReader::new(reading);
    let in_window = (128 << 10) / "18 quiet   0123456789".len() as u64;
    while note(read_record(&mut reading)?) < sent.total() - in_window {}
    let rest = Task::spawn(None, move |_| Ok(Vec::from_iter(std::iter::from_fn(|| read_record(&mut reading).ok()))));
    gateway.account_when(|account| account.sum(|flow| flow.swept) == 0 && account.is_at_rest())?;
    drop(gateway);
    let mut stuck = BufReader::new(stuck);
    let all = rest.wait()?.into_iter().chain(std::iter::from_fn(|| read_record(&mut stuck).ok())).map(note).max();
    assert_eq!(all, Some(sent.total()));
    Ok(())
}

#[test]
fn a_message_that_breaks_every_connection_is_sent_again_only_twice() -> Result<()> {
    let testbed = routed()?;
    let listener = listen(&testbed, 1)?;
    let _gateway = start(&testbed.gateway, &config("servers = ['tcp://198.51.100.1']"))?;
    let terminal = socket(&testbed.terminals.namespace, device(0), 0)?;
    terminal.send_to(b"poison", (GATEWAY.v4, PORT))?;
    for _ in 0..3 {
        let mut stream = BufReader::new(accept(&listener)?);
        assert_eq!(read_record(&mut stream)?, b"poison");
        // Long enough for the acknowledgement to be seen.
        std::thread::sleep(Duration::from_millis(300));
    }
    let mut stream = BufReader::new(accept(&listener)?);
    terminal.send_to(b"next", (GATEWAY.v4, PORT))?;
    assert_eq!(read_record(&mut stream)?, b"next");
    Ok(())
}

#[test]
fn long_messages_wait_for_a_slow_link_and_none_is_lost_in_its_qdisc() -> Result<()> {
    let testbed = routed()?;
    for step in [
        "qdisc add DEV root handle 1: htb default 1",
        "class add DEV parent 1: classid 1:1 htb rate 20mbit",
        "qdisc add DEV parent 1:1 pfifo limit 200",
    ] {
        run(&testbed.gateway, &format!("tc {}", step.replace("DEV", &format!("dev {TO_BACKEND}"))))?;
    }
    let server = Recorder::silent(&testbed.backend.namespace, Host::server(1).v4)?;
    let _gateway = start(&testbed.gateway, &config(&udp_servers(first_servers(1), "terminal", "100k/s")))?;
    let terminal = socket(&testbed.terminals.namespace, device(0), 0)?;
    (0..=255).try_for_each(|number| terminal.send_to(&[number; 8000], (GATEWAY.v4, PORT)).map(drop))?;
    assert!(server.wait_for(256)?.iter().map(|(_, payload)| payload[0]).eq(0..=255));
    Ok(())
}
