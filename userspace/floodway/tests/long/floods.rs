//! Each kind of flood, at ten times what the service reads. No urgent message may be lost, short or long.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use std::net::{IpAddr, Ipv6Addr, UdpSocket};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Messages a second.
const CAPACITY: u32 = 1000;
const FLOOD_RATE: u64 = 10 * CAPACITY as u64;
/// Of each class: short and long, over IPv4 and IPv6.
const URGENT_MESSAGES: u64 = 40;
const URGENT_SIZES: [usize; 4] = [60, 4000, 60, 4000];
const FLOOD_CLASS: u8 = 9;
/// Twice Linux's default, so that a reader which the machine holds up for a moment loses nothing.
const BUFFER: usize = 208 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Flood {
    Ipv4Fragments,
    Ipv6Fragments,
    JumboFrames,
    Strangers,
    Broadcast,
    FirstFragments,
}
use Flood::*;

const FLOODS: [Flood; 6] = [Ipv4Fragments, Ipv6Fragments, JumboFrames, Strangers, Broadcast, FirstFragments];

fn stamped(prefix: &str, class: u8, sequence: u64, len: usize) -> Vec<u8> {
    let mut payload = format!("{prefix:len$}", len = len - STAMP_SIZE).into_bytes();
    payload.extend(Stamp { class, sequence, scheduled: 0 }.to_bytes());
    payload
}

impl Flood {
    fn testbed(self) -> Result<Testbed> {
        testbed(LinkOptions { mtu: if self == JumboFrames { 9000 } else { 1500 }, queues: 1 })
    }

    fn frames(self, to: Host, number: u64) -> Vec<Vec<u8>> {
        let from = if self == Strangers { STRANGER } else { Host::numbered(66) };
        let to = if self == Broadcast { Host { mac: [0xff; 6], v4: [192, 0, 2, 255].into(), ..to } } else { to };
        let len = if matches!(self, Strangers | Broadcast) { 200 } else { 4000 };
        let payload = stamped("bulk", FLOOD_CLASS, number, len);
        let whole = from.udp_frame(&to, self == Ipv6Fragments, [9, 514], &payload);
        match self {
            Ipv4Fragments | Ipv6Fragments => Fragmenter::new(&whole, number as u32).every(1448),
            FirstFragments => vec![Fragmenter::new(&whole, number as u32).fragment(0..1448, false)],
            JumboFrames | Strangers | Broadcast => vec![whole],
        }
    }

    /// It goes on for 20 seconds at most, and gives the number of its datagrams.
    fn start(self, testbed: &Testbed, to: Host) -> Result<Task<u64>> {
        let sender = sender(testbed)?;
        Ok(Task::spawn(None, move |stop| {
            let started = Instant::now();
            let mut sent = 0;
            while sent < 20 * FLOOD_RATE && !stop.load(Relaxed) {
                if sent < started.elapsed().as_micros() as u64 * FLOOD_RATE / 1_000_000 {
                    self.frames(to, sent).iter().try_for_each(|frame| sender.send(frame))?;
                    sent += 1;
                } else {
                    std::thread::sleep(Duration::from_micros(300));
                }
            }
            Ok(sent)
        }))
    }

    /// Sends the urgent messages, from the kernel's own socket, once the flood has been on for a while.
    fn run(self, testbed: &Testbed, to: Host) -> Result<u64> {
        let socket = testbed.terminals.namespace.enter(|| UdpSocket::bind("[::]:0"))?;
        let flood = self.start(testbed, to)?;
        std::thread::sleep(Duration::from_millis(400));
        for sequence in 0..URGENT_MESSAGES {
            for (class, len) in (0..).zip(URGENT_SIZES) {
                let address = if class < 2 { IpAddr::from(to.v4) } else { to.v6.into() };
                socket.send_to(&stamped("ALARM", class, sequence, len), (address, 514))?;
                std::thread::sleep(Duration::from_millis(6));
            }
        }
        flood.stop()
    }

    /// Every datagram of the flood is in the account, in the place where its kind belongs.
    fn assert_accounted(self, gateway: &GatewayProcess, sent: u64, is_bridged: bool) -> Result<StatsSnapshot> {
        gateway.account_when(|account| match self {
            Strangers => account.passed("outside_from") + account.policed("outside_from") == sent,
            Broadcast if is_bridged => account.passed("multicast") + account.policed("multicast") == sent,
            FirstFragments => account.dropped("bulk", "incomplete") == sent,
            _ => account.receive("bulk").offered == sent,
        })
    }
}

fn slow_service(testbed: &Testbed, place: Place) -> Result<(UdpService, ListeningSocket)> {
    let service = UdpService::default();
    let address = (Ipv6Addr::UNSPECIFIED, 514).into();
    let socket = service.listen(place.namespace(testbed), address, BUFFER, ReadPattern::Slow(CAPACITY))?;
    Ok((service, socket))
}

fn urgent_received(service: &UdpService) -> [u64; 4] {
    [0, 1, 2, 3].map(|class| service.received(class))
}

fn costs_no_urgent_message(place: Place) -> Result<()> {
    for flood in FLOODS {
        let testbed = flood.testbed()?;
        let (service, _socket) = slow_service(&testbed, place)?;
        flood.run(&testbed, place.host())?;
        std::thread::sleep(Duration::from_millis(500));
        let alone = urgent_received(&service);
        assert!(alone.iter().sum::<u64>() < 4 * URGENT_MESSAGES, "{flood:?} does no harm without floodway");

        let testbed = flood.testbed()?;
        let (service, _socket) = slow_service(&testbed, place)?;
        let gateway = start(&testbed, &place.keys(&format!("{}/s", CAPACITY * 8 / 10)), "")?;
        let sent = flood.run(&testbed, place.host())?;
        let all_came = wait_until("the urgent messages", || urgent_received(&service) == [URGENT_MESSAGES; 4]);
        let behind = urgent_received(&service);
        let of_flood = service.received(FLOOD_CLASS);
        println!(
            "{place:?}, {flood:?}: {alone:?} alone, {behind:?} behind floodway, and {of_flood} of {sent} of the flood"
        );
        assert!(all_came.is_ok(), "{}", gateway.run(&["stats"])?);
        assert!(flood == FirstFragments || of_flood > u64::from(CAPACITY) / 10, "the flood is shut out");
        flood.assert_accounted(&gateway, sent, place == Place::Bridged)?;
    }
    Ok(())
}

#[test]
fn no_flood_costs_a_bridged_service_an_urgent_message() -> Result<()> {
    costs_no_urgent_message(Place::Bridged)
}

#[test]
fn no_flood_costs_a_local_service_an_urgent_message() -> Result<()> {
    costs_no_urgent_message(Place::Local)
}

#[cfg(feature = "nats")]
#[test]
fn no_flood_costs_a_stream_an_urgent_message() -> Result<()> {
    use crate::broker::*;
    for flood in FLOODS {
        let testbed = flood.testbed()?;
        let directory = tempfile::TempDir::new()?;
        let _server = server(&testbed.gateway, directory.path(), 0, "")?;
        create_stream(&testbed.gateway, URL, Default::default())?;
        let gateway = start(&testbed, &format!("nats = {URL:?}\nrate = '{CAPACITY}/s'"), "")?;
        let sent = flood.run(&testbed, GATEWAY)?;
        gateway.account_when(|account| account.receive("urgent").delivered == 4 * URGENT_MESSAGES)?;
        flood.assert_accounted(&gateway, sent, false)?;
        gateway.run(&["pause"])?;

        let stored = read_stream(&testbed.gateway, URL)?;
        for (class, len) in (0..).zip(URGENT_SIZES) {
            let times = |sequence| {
                let payload = stamped("ALARM", class, sequence, len);
                stored.iter().filter(|message| message.payload == payload).count()
            };
            assert!((0..URGENT_MESSAGES).all(|sequence| times(sequence) == 1), "{flood:?}, class {class}");
        }
        println!("NATS, {flood:?}: all urgent messages among {} stored, in a flood of {sent}", stored.len());
    }
    Ok(())
}

#[test]
fn strangers_lose_nothing_to_a_service_that_keeps_up() -> Result<()> {
    for place in PLACES {
        let testbed = Strangers.testbed()?;
        let service = UdpService::default();
        let address = (Ipv6Addr::UNSPECIFIED, 514).into();
        let _socket = service.listen(place.namespace(&testbed), address, 16 << 20, ReadPattern::Prompt)?;
        let gateway = start(&testbed, &place.keys("unlimited"), "")?;
        let sent = Strangers.run(&testbed, place.host())?;
        service.wait_for(FLOOD_CLASS, sent)?;
        assert_eq!(gateway.account()?.passed("outside_from"), sent);
    }
    Ok(())
}

#[test]
fn two_stuck_sockets_that_strangers_have_filled_hold_up_no_third() -> Result<()> {
    let testbed = Strangers.testbed()?;
    let service = UdpService::default();
    let listen =
        |port: u16, pattern| service.listen(&testbed.gateway, (Ipv6Addr::UNSPECIFIED, port).into(), BUFFER, pattern);
    let _sockets =
        [listen(514, ReadPattern::Stuck)?, listen(515, ReadPattern::Stuck)?, listen(516, ReadPattern::Prompt)?];
    let _gateway = start(&testbed, "local = true", "")?;
    let sender = sender(&testbed)?;
    let send =
        |from: Host, port: u16, payload: &[u8]| sender.send(&from.udp_frame(&GATEWAY, false, [9, port], payload));
    (0..4000).try_for_each(|at| send(STRANGER, 514 + at % 2, b"from a stranger"))?;
    let _flood = Strangers.start(&testbed, GATEWAY)?;
    send(TERMINAL, 514, b"ALARM")?;
    send(TERMINAL, 515, b"bulk")?;
    for (class, prefix) in [(0, "ALARM"), (1, "bulk")] {
        send(TERMINAL, 516, &stamped(prefix, class, 0, 60))?;
    }
    wait_until("both messages", || urgent_received(&service) == [1, 1, 0, 0])
}
