//! `rate = "auto"` on the real kernel, for each kind of backend that has it.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::{BACKEND, GATEWAY, GatewayProcess, Host, LinkOptions, Namespace, TO_BACKEND, Task, Testbed};
use floodway_testbed::{setting, wait_until};
use serde_json::Value;
use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const CAPACITY: u64 = 1000;
const MILLISECOND: Duration = Duration::from_millis(1);

/// A service that reads at once and falls behind within, so only its replies show its pace.
struct SlowService {
    /// In microseconds.
    time_each: Arc<AtomicU64>,
    stall: Arc<AtomicU64>,
    received: Arc<AtomicU64>,
    answered: Arc<AtomicU64>,
    _tasks: [Task<()>; 2],
}

impl SlowService {
    fn start(namespace: &Namespace, address: IpAddr) -> Result<Self> {
        let reader = socket(namespace, address, PORT)?;
        reader.set_read_timeout(Some(10 * MILLISECOND))?;
        let writer = reader.try_clone()?;
        let shared = [1_000_000 / CAPACITY, 0, 0, 0].map(|value| Arc::new(AtomicU64::new(value)));
        let [time_each, stall, received, answered] = shared.clone();
        let (queue, requests) = std::sync::mpsc::channel();
        let read = Task::spawn(None, move |stop| {
            let mut request = [0; 64];
            while !stop.load(Relaxed) {
                let Ok((len @ 1.., from)) = reader.recv_from(&mut request) else { continue };
                received.fetch_add(1, Relaxed);
                let _ = queue.send((request[..len].to_vec(), from, Instant::now()));
            }
            Ok(())
        });
        let answer = Task::spawn(None, move |stop| {
            let mut free = Instant::now();
            for (request, from, came) in requests.iter().take_while(|_| !stop.load(Relaxed)) {
                free = free.max(came) + Duration::from_micros(time_each.load(Relaxed) + stall.swap(0, Relaxed));
                std::thread::sleep(free.saturating_duration_since(Instant::now()));
                writer.send_to(&request, from)?;
                answered.fetch_add(1, Relaxed);
            }
            Ok(())
        });
        let [time_each, stall, received, answered] = shared;
        Ok(Self { time_each, stall, received, answered, _tasks: [read, answer] })
    }
}

/// It passes for a RADIUS request, whose id is its second byte.
fn request(is_urgent: bool, id: u8) -> [u8; 20] {
    let mut request = [0; 20];
    request[..4].copy_from_slice(&[u8::from(!is_urgent), id, 0, 20]);
    request
}

/// Ten times the capacity, from so many sockets that none uses an id again too soon.
fn flood(terminals: Vec<UdpSocket>, to: IpAddr) -> Task<()> {
    Task::spawn(None, move |stop| {
        let began = Instant::now();
        for (count, terminal) in (0..1_000_000).zip(terminals.iter().cycle()).take_while(|_| !stop.load(Relaxed)) {
            let due = began + Duration::from_micros(count * 100_000 / CAPACITY);
            if count.is_multiple_of(10) {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            terminal.send_to(&request(false, (count / terminals.len() as u64) as u8), (to, PORT))?;
        }
        Ok(())
    })
}

fn pace(stats: &Value) -> &Value {
    let backend = &stats["backends"][0];
    backend["servers"].get(0).map_or(&backend["pace"], |server| &server["pace"])
}

fn gateway(testbed: &Testbed, backend: &str) -> Result<GatewayProcess> {
    start(&testbed.gateway, &config(backend).replace("text = \"ALARM\"", "u8 = 0"))
}

/// Asks urgently for a second, and prints what the service did meanwhile. Every request must be answered.
fn watch(what: &str, service: &SlowService, terminal: &UdpSocket, to: IpAddr) -> Result<()> {
    let counts = || [&service.received, &service.answered].map(|count| count.load(Relaxed));
    let began = Instant::now();
    let [_, answered_before] = counts();
    let mut slowest = Duration::ZERO;
    for id in (0..=u8::MAX).take_while(|_| began.elapsed() < 1000 * MILLISECOND) {
        let asked = Instant::now();
        assert_eq!(ask(terminal, (to, PORT), &request(true, id))?, request(true, id));
        slowest = slowest.max(asked.elapsed());
        std::thread::sleep(3 * MILLISECOND);
    }
    let [received, answered] = counts();
    let busy =
        ((answered - answered_before) * service.time_each.load(Relaxed)) as f64 / began.elapsed().as_micros() as f64;
    println!(
        "{what}: busy {busy:.2}, the slowest urgent answer {slowest:.1?}, {} wait in the service",
        received - answered
    );
    // Without a limit there would be nine thousand more each second.
    assert!(received - answered < CAPACITY / 2, "{what}");
    Ok(())
}

/// `to` is where terminals send.
fn keeps_the_queue(testbed: &Testbed, backend: &str, service: &SlowService, to: IpAddr) -> Result<()> {
    let gateway = gateway(testbed, backend)?;
    let from = |number| if to.is_ipv4() { device(number) } else { floodway_testbed::TERMINAL.v6.into() };
    let terminals = (0..=64).map(|number| socket(&testbed.terminals.namespace, from(number), 0));
    let mut terminals = terminals.collect::<Result<Vec<_>>>()?;
    let urgent = terminals.remove(0);
    ask(&urgent, (to, PORT), &request(true, 0))?;
    assert_eq!(pace(&gateway.stats()?)["state"], "open");

    let _flood = flood(terminals, to);
    gateway
        .account_when(|account| pace(&account.0)["per_second"].is_f64() && pace(&account.0)["state"] == "limited")?;
    watch("flooded", service, &urgent, to)?;
    assert!(pace(&gateway.stats()?)["reply_seconds"].as_f64() > Some(0.001));
    assert!(gateway.run(&["stats"])?.contains("/s, replies in "));
    if setting("FLOODWAY_CHANGE_CAPACITY", 0)? == 1 {
        for (what, time_each, stall, delay) in
            [("halved", 2000, 0, 2000), ("doubled", 1000, 0, 2000), ("stalled", 1000, 500, 1500)]
        {
            service.time_each.store(time_each, Relaxed);
            service.stall.store(stall * 1000, Relaxed);
            std::thread::sleep(delay * MILLISECOND);
            watch(what, service, &urgent, to)?;
        }
    }
    Ok(())
}

fn with_devices(testbed: Testbed) -> Result<Testbed> {
    give_devices(&testbed.terminals.namespace)?;
    Ok(testbed)
}

#[test]
fn a_bridged_service_is_sent_what_it_can_take() -> Result<()> {
    // Its replies come in on queues whose workers do not own it.
    let link = LinkOptions { queues: 4, ..LinkOptions::default() };
    let testbed = with_devices(Testbed::with_links(link, link)?)?;
    testbed.backend.namespace.ip(&format!("route add 198.18.0.0/15 via {}", floodway_testbed::TERMINAL.v4))?;
    let service = SlowService::start(&testbed.backend.namespace, BACKEND.v4.into())?;
    keeps_the_queue(&testbed, &format!("interface = '{TO_BACKEND}'\nrate = 'auto'"), &service, BACKEND.v4.into())
}

#[test]
fn so_is_a_local_one_over_either_ip_version() -> Result<()> {
    for address in [IpAddr::from(GATEWAY.v4), GATEWAY.v6.into()] {
        let testbed = with_devices(Testbed::without_bridge()?)?;
        testbed.gateway.ip(&format!("route add 198.18.0.0/15 via {}", floodway_testbed::TERMINAL.v4))?;
        let service = SlowService::start(&testbed.gateway, address)?;
        keeps_the_queue(&testbed, "local = true\nrate = 'auto'", &service, address)?;
    }
    Ok(())
}

#[test]
fn so_is_a_server_whichever_address_it_sees() -> Result<()> {
    for source in BOTH_SOURCES {
        let testbed = routed()?;
        let service = SlowService::start(&testbed.backend.namespace, Host::server(1).v4.into())?;
        keeps_the_queue(&testbed, &udp_servers(first_servers(1), source, "auto"), &service, GATEWAY.v4.into())?;
    }
    Ok(())
}

#[test]
fn a_server_that_never_answers_gets_a_warning_and_its_ceiling() -> Result<()> {
    let testbed = routed()?;
    let server = Recorder::silent(&testbed.backend.namespace, Host::server(1).v4)?;
    let gateway = gateway(&testbed, &udp_servers(first_servers(1), "terminal", "100/s"))?;
    gateway.run(&["rate", "auto max 7k/s"])?;
    let terminal = socket(&testbed.terminals.namespace, device(0), 0)?;
    let mut sent = 0;
    wait_until("the warning", || {
        sent += usize::from(terminal.send_to(b"a line", (GATEWAY.v4, PORT)).is_ok());
        gateway
            .process
            .log()
            .contains("udp://198.51.100.1 is not seen to answer, so its rate cannot be learned and is 7000/s for now")
    })?;
    assert_eq!(server.wait_for(sent)?.len(), sent);
    assert!(gateway.run(&["stats"])?.contains("auto max 7000/s (NO REPLIES, held at 7000/s)"));
    Ok(())
}
