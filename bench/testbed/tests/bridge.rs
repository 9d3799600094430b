//! The testbed, generator and sinks, across the plain bridge.

use std::net::{IpAddr, UdpSocket};
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use anyhow::Result;
use floodway_testbed::*;

#[test]
fn real_sockets_talk_at_once_over_both_families() -> Result<()> {
    let testbed = Testbed::new()?;
    for (namespace, host) in [(&testbed.backend.namespace, BACKEND), (&testbed.gateway, GATEWAY)] {
        for (from, to) in [(IpAddr::from(TERMINAL.v4), IpAddr::from(host.v4)), (TERMINAL.v6.into(), host.v6.into())] {
            let server = namespace.enter(|| UdpSocket::bind((to, 514)))?;
            let client = testbed.terminals.namespace.enter(|| UdpSocket::bind((from, 0)))?;
            server.set_read_timeout(Some(Duration::from_secs(10)))?;
            client.send_to(b"hello", (to, 514))?;
            assert_eq!(server.recv_from(&mut [0; 16])?, (5, client.local_addr()?));
        }
    }
    Ok(())
}

#[test]
fn loads_in_both_directions_arrive_whole_and_in_their_mix() -> Result<()> {
    let testbed = Testbed::new()?;
    let mix = [
        TrafficClass::new(0, "ALARM"),
        TrafficClass { weight: 79, ..TrafficClass::new(1, "status") },
        TrafficClass { weight: 10, size: 1472, dscp: 46, terminals: 5, ..TrafficClass::new(2, "large") },
        TrafficClass { weight: 10, first_terminal: TERMINAL.v6.into(), terminals: 3, ..TrafficClass::new(3, "six") },
    ];
    let requests = Load { count: 20_000, ..Load::new(mix) };
    let replies = Load { rate: Some(100_000), ..requests.clone() };
    let sinks = [Sink::start(&testbed.backend)?, Sink::start(&testbed.terminals)?];
    let loads = [requests.start(&testbed.terminals)?, replies.start(&testbed.backend)?];
    for (load, sink) in loads.into_iter().zip(sinks) {
        let sent = load.wait()?;
        sink.wait_for(sent.total())?;
        let received = sink.finish()?;
        assert_eq!([0, 1, 2, 3].map(|id| sent.class(id)), [200, 15_800, 2_000, 2_000]);
        assert_eq!([0, 1, 2, 3].map(|id| received.class(id).received), [200, 15_800, 2_000, 2_000]);
        assert_eq!([0, 1, 2, 3].map(|id| received.class(id).terminals.len()), [1, 1, 5, 3]);
        assert_eq!(received.all().faults(), 0);
        assert!((Duration::from_nanos(1)..Duration::from_secs(30)).contains(&received.all().latency_at(0.5)));
    }
    Ok(())
}

#[test]
fn a_load_keeps_to_its_rate_and_its_duration() -> Result<()> {
    let testbed = Testbed::new()?;
    let load =
        Load { rate: Some(1000), duration: Duration::from_millis(300), ..Load::new([TrafficClass::new(0, "slow")]) };
    let sent = load.run(&testbed.terminals)?;
    assert!((1..=300).contains(&sent.total()), "{}", sent.total());
    Ok(())
}

#[test]
fn a_load_reaches_the_queue_that_it_is_aimed_at() -> Result<()> {
    let testbed = Testbed::with_links(LinkOptions { queues: 4, ..LinkOptions::default() }, LinkOptions::default())?;
    let ethtool = |arguments: &[&str]| output_of(testbed.gateway.command("ethtool").args(arguments));
    // A veth counts by queue only while it has GRO or XDP.
    ethtool(&["--features", TO_TERMINALS, "gro", "on"])?;
    let class = TrafficClass { terminals: 50, ..TrafficClass::new(0, "aimed") };
    for queue in [0, 3] {
        Load { count: 5000, queue: Some(queue), ..Load::new([class.clone()]) }.run(&testbed.terminals)?;
    }
    let statistics = ethtool(&["--statistics", TO_TERMINALS])?;
    let counts = statistics.lines().filter_map(|line| line.split_once("_xdp_packets: "));
    // The odd frame of neighbour discovery may take any queue.
    let thousands: Vec<_> = counts.map(|(_, count)| (count.parse::<f64>().unwrap() / 1000.0).round()).collect();
    assert_eq!(thousands, [5.0, 0.0, 0.0, 5.0], "{statistics}");
    Ok(())
}

#[test]
fn a_slow_backend_loses_what_it_cannot_read() -> Result<()> {
    let testbed = Testbed::new()?;
    let backend = Sink::slow_backend(&testbed.backend, 514, 10_000, None)?;
    let load = Load { count: 200_000, to: Some(BACKEND), ..Load::new([TrafficClass::new(0, "flood")]) };
    let sent = load.run(&testbed.terminals)?;
    backend.wait_for(1000)?;
    backend.wait_for_silence()?;
    let all = backend.finish()?.all();
    assert!(all.received < sent.total());
    assert!(all.largest_burst(Duration::from_millis(10)) < 1000);
    Ok(())
}

#[test]
fn a_child_dies_with_the_thread_that_spawned_it() -> Result<()> {
    let namespace = Namespace::new()?;
    let mut child = namespace.enter(|| Process::spawn(namespace.command("sleep").arg("60")))?;
    assert_eq!(child.wait()?.signal(), Some(libc::SIGKILL));
    Ok(())
}

#[test]
fn a_gateway_that_fails_to_start_is_quoted() -> Result<()> {
    let error = GatewayProcess::start("cat", &Namespace::new()?, "").err().expect("cat is no gateway");
    assert!(format!("{error:#}").contains("cat: run:"), "{error:#}");
    Ok(())
}
