//! Each service is run alone and then as a local backend, under the same load. Urgent messages must not do worse.

use crate::rig::*;
use anyhow::Result;
use fastrand::Rng;
use floodway_testbed::*;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::{Duration, Instant};

const BULK: u8 = 1;
/// Linux's default.
const SMALL_BUFFER: usize = 104 << 10;
/// How long the service may go on reading after the load.
const GRACE: u64 = 500;

#[derive(Clone, Debug)]
struct Case {
    /// Sockets on one port share it by `SO_REUSEPORT`.
    sockets: Vec<(u16, ReadPattern)>,
    buffer: usize,
    /// When the service ends and for how long, in milliseconds.
    restart: Option<(u64, u64)>,
    /// Each with its port and its messages a second.
    urgent: (u16, u64),
    bulk: (u16, u64),
    /// Datagrams of 8 KB a second, which come in fragments.
    fragmented: u64,
    seconds: u64,
}

const PLAIN: Case = Case {
    sockets: Vec::new(),
    buffer: SMALL_BUFFER,
    restart: None,
    urgent: (514, 300),
    bulk: (514, 5000),
    fragmented: 0,
    seconds: 1,
};

impl Case {
    /// The urgent messages that the service has read.
    fn run(&self, testbed: &Testbed) -> Result<u64> {
        let service = UdpService::default();
        let listen = |&(port, pattern): &(u16, ReadPattern)| {
            service.listen(&testbed.gateway, (Ipv4Addr::UNSPECIFIED, port).into(), self.buffer, pattern)
        };
        let mut listeners = self.sockets.iter().map(listen).collect::<Result<Vec<_>>>()?;
        pause(100);
        let start = |id: u8, (port, rate): (u16, u64)| {
            let class = TrafficClass { port, terminals: 100, ..class(id) };
            Load { batch: 1, ..load([class], GATEWAY, rate, rate * self.seconds) }.start(&testbed.terminals)
        };
        let _fragments = self.send_fragments(testbed)?;
        let loads = [start(BULK, self.bulk)?, start(URGENT, self.urgent)?];
        if let Some((after, lasting)) = self.restart {
            pause(after);
            listeners.clear();
            pause(lasting);
            listeners = self.sockets.iter().map(listen).collect::<Result<_>>()?;
        }
        loads.into_iter().try_for_each(|load| load.wait().map(drop))?;
        pause(GRACE);
        drop(listeners);
        Ok(service.received(URGENT))
    }

    fn send_fragments(&self, testbed: &Testbed) -> Result<Task<()>> {
        let socket = testbed.terminals.namespace.enter(|| UdpSocket::bind((TERMINAL.v4, 0)))?;
        let rate = self.fragmented;
        let most = self.fragmented * (self.seconds + 2);
        Ok(Task::spawn(None, move |stop| {
            let start = Instant::now();
            let mut sent = 0;
            while sent < most && !stop.load(std::sync::atomic::Ordering::Relaxed) {
                if sent < start.elapsed().as_millis() as u64 * rate / 1000 {
                    socket.send_to(&[b'x'; 8000], (GATEWAY.v4, 514))?;
                    sent += 1;
                } else {
                    pause(1);
                }
            }
            Ok(())
        }))
    }

    /// The noise allowed is a twentieth of the urgent messages sent. Gives how many were read behind the gateway.
    fn compare(&self) -> Result<u64> {
        let testbed = lossless(Testbed::without_bridge()?)?;
        let alone = self.run(&testbed)?;
        let gateway =
            GatewayProcess::start(FLOODWAY, &testbed.gateway, &config("local = true", None, "[pool]\nframes = 65536"))?;
        let behind = self.run(&testbed)?;
        let sent = self.urgent.1 * self.seconds;
        println!("{alone} alone and {behind} behind floodway, of {sent}: {self:?}");
        assert!(behind + sent / 20 >= alone, "{}", gateway.run(&["stats"])?);
        Ok(behind)
    }
}

#[test]
fn a_port_that_is_read_slowly_or_not_at_all_holds_up_no_other() -> Result<()> {
    for pattern in [ReadPattern::Stuck, ReadPattern::Slow(20)] {
        let case = Case { sockets: vec![(514, ReadPattern::Prompt), (515, pattern)], bulk: (515, 2000), ..PLAIN };
        assert_eq!(case.compare()?, 300);
        // Nor do its own urgent messages.
        let rig = Rig::local("unlimited")?;
        let _sockets = (rig.listen(514)?, rig.service.listen(rig.host(), ([0; 4], 515).into(), SMALL_BUFFER, pattern)?);
        load([TrafficClass { port: 515, ..class(URGENT) }, class(BULK)], GATEWAY, 4000, 4000)
            .run(&rig.testbed.terminals)?;
        rig.assert_whole(BULK, 2000)?;
    }
    Ok(())
}

#[test]
fn a_socket_that_is_not_read_holds_up_none_that_share_its_port() -> Result<()> {
    let sockets = [ReadPattern::Prompt, ReadPattern::Stuck, ReadPattern::Prompt, ReadPattern::Prompt]
        .map(|pattern| (514, pattern));
    Case { sockets: sockets.into(), urgent: (514, 1500), ..PLAIN }.compare().map(drop)
}

#[test]
fn a_service_that_runs_in_bursts_gets_whole_bursts() -> Result<()> {
    let sockets = vec![(514, ReadPattern::Bursty(Duration::from_millis(40)))];
    Case { sockets, buffer: 2 << 20, urgent: (514, 20_000), bulk: (514, 100), seconds: 2, ..PLAIN }.compare().map(drop)
}

#[test]
fn fragments_that_crowd_the_socket_do_not_shut_urgent_messages_out() -> Result<()> {
    let sockets = vec![(514, ReadPattern::Slow(1000))];
    Case { sockets, urgent: (514, 250), bulk: (514, 100), fragmented: 3000, seconds: 2, ..PLAIN }.compare().map(drop)
}

fn draw(rng: &mut Rng) -> Case {
    let has_two_ports = rng.bool();
    let socket = |at: u16| {
        let pattern = match rng.u8(..6) {
            0 if at > 0 => ReadPattern::Stuck,
            1 | 2 => ReadPattern::Slow(rng.u32(200..4000)),
            3 => ReadPattern::Bursty(Duration::from_millis(rng.u64(5..80))),
            _ => ReadPattern::Prompt,
        };
        (514 + if has_two_ports { at % 2 } else { 0 }, pattern)
    };
    let mut sockets: Vec<_> = (0..4).map(socket).collect();
    sockets.truncate(rng.usize(1..=4));
    let mut port = || sockets[rng.usize(..sockets.len())].0;
    let urgent_port = port();
    let bulk_port = port();
    Case {
        buffer: if rng.bool() { SMALL_BUFFER } else { 2 << 20 },
        restart: (rng.u8(..3) == 0).then(|| (rng.u64(100..500), rng.u64(10..300))),
        urgent: (urgent_port, rng.u64(200..3000)),
        bulk: (bulk_port, rng.u64(500..20_000)),
        fragmented: if rng.u8(..4) == 0 { rng.u64(100..3000) } else { 0 },
        sockets,
        seconds: 1,
    }
}

/// FLOODWAY_CASES cases (8 by default), drawn from FLOODWAY_SEED.
#[test]
fn urgent_messages_never_do_worse_for_any_service_and_load() -> Result<()> {
    let mut rng = Rng::with_seed(setting("FLOODWAY_SEED", 1)?);
    (0..setting("FLOODWAY_CASES", 5)?).try_for_each(|_| draw(&mut rng).compare().map(drop))
}
