//! What XDP takes, passes and sheds.

use crate::fragmenter::Fragmenter;
use crate::rig::{Fate, LET_IN, PORTS, RING, Rig, WORKERS, monotonic, settings};
use crate::wire::{Datagram, address, pick};
use fastrand::Rng;
use floodway_engine::Direction::{self, Receive, Transmit};
use floodway_engine::rules::{Action, Condition, Key, Rule, Table};
use floodway_engine::settings::{Backend, any_address};
use floodway_engine::{BackendSet, Fragment, MAX_BACKENDS, MAX_JUMBO, MAX_MESSAGE, PassReason, Router, SteerDecision};
use floodway_xdp::Station;
use ipnet::IpNet;
use std::time::Duration;

const SHED: Fate = Fate::Shed { backend: 0, priority: 0 };

fn networks(random: &mut Rng) -> Vec<IpNet> {
    let network = |random: &mut Rng, v6| {
        let len = pick(random, if v6 { &[0, 57, 64, 65, 128] } else { &[0, 17, 24, 25, 32] });
        IpNet::new(address(random, v6), len).unwrap().trunc()
    };
    if random.u8(..4) == 0 { any_address() } else { [false, true, random.bool()].map(|v6| network(random, v6)).into() }
}

#[test]
fn xdp_and_the_router_steer_any_frame_alike() {
    let mut seen = Vec::new();
    let ports = Vec::from_iter(1..=10);
    for seed in 0..8 {
        let random = &mut Rng::with_seed(seed);
        let mut settings = settings(1);
        let backend = |at: u16| Backend {
            ports: vec![1 + at / 2],
            to: networks(random),
            bridged: random.bool(),
            ..settings.backends[0].clone()
        };
        settings.backends = (0..MAX_BACKENDS as u16).map(backend).collect();
        settings.from = networks(random);
        let mut rig = Rig::new(&settings);
        let router = Router::new(&settings);
        rig.program.set_tables(&Table::new(&[], 0).into()).unwrap();
        for _ in 0..15_000 {
            let mut datagram = Datagram::random(random, &ports);
            let direction = pick(random, &Direction::BOTH);
            if random.u8(..8) == 0 {
                let lengths = [MAX_MESSAGE - random.usize(30..130), 9000, MAX_JUMBO - random.usize(30..130)];
                datagram.payload.resize(pick(random, &lengths), 0);
            }
            let mut frame = if random.bool() { datagram.frame(random).0 } else { datagram.damaged_frame(random) };
            if Datagram::read(&frame).is_some() && random.u8(..4) == 0 {
                let fragmenter = Fragmenter::new(&frame, random.u32(..));
                let start = pick(random, &[0, 0, 8]);
                frame = fragmenter.fragment(start..start + random.usize(..=fragmenter.data_len()), start > 0);
            }
            // The kernel runs nothing on less than an Ethernet header.
            frame.resize(frame.len().max(14), 0);
            frame[0] |= u8::from(random.u8(..8) == 0);

            let steer = router.steer(&frame, direction);
            let expected = match steer {
                SteerDecision::Take { backend } => Fate::Shed { backend, priority: 0 },
                SteerDecision::Pass { reason, .. } => Fate::Passed(reason),
                SteerDecision::FollowFirstFragment => Fate::NoRoom,
                SteerDecision::Ignore => Fate::Ignored,
            };
            let fate = rig.run(&frame, direction);
            // Damaged frames have few ids, so such a fragment may find a first to follow.
            let may_follow = Fragment::parse(&frame).is_some_and(|it| !it.is_first() && it.key().id < 0x100);
            assert!(fate == expected || may_follow, "{fate:?}, not {expected:?}: {direction:?} {frame:02x?}");

            let covers = |nets: &[IpNet], address| nets.iter().any(|net| net.contains(&address));
            let terminal = direction as usize;
            let service = 1 - direction as usize;
            let plain = Datagram::read(&frame).and_then(|Datagram { addresses, ports, .. }| {
                let serves = |it: &Backend| it.ports.contains(&ports[service]) && covers(&it.to, addresses[service]);
                let backend = settings.backends.iter().position(serves)?;
                let pass = |reason| SteerDecision::Pass { backend, reason };
                Some(match () {
                    () if !covers(&settings.from, addresses[terminal]) => pass(PassReason::Stranger),
                    () if settings.backends[backend].bridged && frame[0] & 1 != 0 => pass(PassReason::Multicast),
                    () if frame.len() > MAX_JUMBO => pass(PassReason::Oversize),
                    () => SteerDecision::Take { backend },
                })
            });
            if Fragment::parse(&frame).is_none() {
                assert_eq!(plain, Some(steer).filter(|&it| it != SteerDecision::Ignore));
            }
            if !seen.contains(&expected) {
                seen.push(expected);
            }
        }
    }
    assert_eq!(seen.len(), MAX_BACKENDS + 5, "{seen:?}");
}

/// A plain IPv4 frame of 60 bytes of IP, whose first byte of payload is `key`.
pub fn frame(key: u8) -> Vec<u8> {
    let ethernet = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]);
    let mut frame = Vec::new();
    ethernet.ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(PORTS[0], PORTS[1]).write(&mut frame, &[key; 32]).unwrap();
    frame
}

pub fn ranking_by_key(priorities: usize) -> Rig {
    let rule = |priority: usize| {
        let key = Key::Text { offset: 0, text: vec![priority as u8], ignore_case: false };
        Rule {
            name: priority.to_string(),
            action: Action::Rank(priority),
            conditions: vec![Condition { key, not: false }],
        }
    };
    let mut rig = Rig::new(&settings(priorities));
    rig.program.set_tables(&Table::new(&Vec::from_iter((0..priorities).map(rule)), 0).into()).unwrap();
    rig
}

#[test]
fn shedding_climbs_from_the_least_urgent_priority_as_room_runs_out() {
    for priorities in [1, 2, 3, 8, 64] {
        let mut rig = ranking_by_key(priorities);
        let mut hits = vec![0; priorities + 1];
        let mut let_in = Vec::new();
        for _ in 0..=RING {
            let fates: Vec<Fate> = (0..priorities).map(|key| rig.run(&frame(key as u8), Receive)).collect();
            let first_shed = fates.iter().take_while(|&&fate| fate == LET_IN).count();
            for priority in first_shed..priorities {
                assert_eq!(fates[priority], Fate::Shed { backend: 0, priority });
                hits[priority] += 1;
            }
            let_in.push(first_shed);
            rig.program.shared_state().grant(0, 1);
        }
        assert!(let_in.is_sorted() && (0..=priorities).all(|step| let_in.contains(&step)), "{let_in:?}");
        assert_eq!((let_in[0], let_in[1], let_in[RING as usize / 2]), (0, 1, priorities));
        assert_eq!(rig.program.hits(), hits, "only what is shed counts as XDP's hit");
    }
}

#[test]
fn traffic_passes_while_its_worker_or_its_owner_has_hung() {
    let mut rig = ranking_by_key(1);
    for worker in WORKERS {
        rig.program.shared_state().heartbeat(worker, (monotonic() - Duration::from_millis(1100)).as_nanos() as u64);
        assert_eq!(rig.run(&frame(0), Receive), Fate::Passed(PassReason::NoWorker));
        rig.revive(worker);
        assert_eq!(rig.run(&frame(0), Receive), SHED);
    }
}

#[test]
fn what_depends_on_the_host_passes_by_its_reason() {
    let mut rig = ranking_by_key(1);
    rig.program.set_mtu(0, Receive, 59);
    rig.program.set_mtu(0, Transmit, 60);
    assert_eq!(
        Direction::BOTH.map(|direction| rig.run(&frame(0), direction)),
        [Fate::Passed(PassReason::Oversize), SHED]
    );
    rig.program.set_mtu(0, Receive, 60);
    let stations = rig.program.stations().unwrap();
    let other_port = Fate::Passed(PassReason::OtherPort);
    for (station, fates) in [
        (Station::Host, [Fate::Passed(PassReason::Host); 2]),
        (Station::Terminals, [other_port, SHED]),
        (Station::Backends(BackendSet::from_bits(1)), [SHED, other_port]),
        (Station::Backends(BackendSet::from_bits(2)), [other_port; 2]),
        (Station::OtherPort, [other_port; 2]),
    ] {
        stations.set([4; 6], station).unwrap();
        assert_eq!(Direction::BOTH.map(|direction| rig.run(&frame(0), direction)), fates, "{station:?}");
    }
    stations.remove([4; 6]).unwrap();
    for (has_other_ports, fate) in [(true, other_port), (false, SHED)] {
        stations.set_other_ports(has_other_ports);
        assert_eq!(rig.run(&frame(0), Transmit), fate);
    }

    // A queue that was added later, another backend's port, and an interface that is no port.
    for (ifindex, queues, backends, fate) in [(1, 0, 1, LET_IN), (1, 1, 2, Fate::Ignored), (9, 1, 1, Fate::Ignored)] {
        rig.program.set_port(1, ifindex, 0, queues, BackendSet::from_bits(backends));
        assert_eq!(rig.run_as_plugged(&frame(0)), fate);
    }
}
