//! Choosing servers, giving flows their ports, and judging whether a server lives, on seeded simulations.

use floodway_engine::forward::*;
use floodway_engine::{NO_LINK, Rate};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;
const START: u64 = 1_800_000_000 * SECOND;

fn balancer(balance: Balance, servers: usize) -> Balancer<()> {
    let mut balancer = Balancer::new(balance);
    balancer
        .members
        .extend((0..servers).map(|at| Member::new(&format!("udp://198.51.100.{at}"), None, ServerState::Up, ())));
    balancer
}

fn terminal(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(0xc612_0000 + number).into()
}

#[test]
fn a_terminals_server_is_the_same_in_every_release() {
    let mut balancer = balancer(Balance::Hash, 4);
    let homes = Vec::from_iter((0..8).map(|number| balancer.choose(terminal(number), START, |()| true, |()| true)));
    assert_eq!(homes, [3, 1, 2, 2, 2, 1, 1, 0].map(Choice::Send));
}

#[test]
fn whichever_servers_fail_only_their_terminals_move_and_the_rest_share_them_evenly() {
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let servers = random.usize(2..=32);
        let mut balancer = balancer(Balance::Hash, servers);
        let terminals = Vec::from_iter(
            (0..4000).map(|at| if seed % 2 == 0 { terminal(at) } else { IpAddr::V6(u128::from(at).into()) }),
        );
        let homes = |balancer: &mut Balancer<()>| {
            Vec::from_iter(terminals.iter().map(|&it| balancer.choose(it, START, |()| true, |()| true)))
        };
        let before = homes(&mut balancer);
        let failed = Vec::from_iter((1..servers).filter(|_| random.bool()));
        failed.iter().for_each(|&at| balancer.members[at].set_state(ServerState::Down, START));
        let after = homes(&mut balancer);
        for (before, after) in before.iter().zip(&after) {
            assert_eq!(before != after, failed.iter().any(|&at| *before == Choice::Send(at)), "seed {seed}");
        }
        let fair = terminals.len() as f64 / (servers - failed.len()) as f64;
        for server in (0..servers).filter(|at| !failed.contains(at)) {
            let share = after.iter().filter(|&&home| home == Choice::Send(server)).count() as f64;
            assert!((share - fair).abs() < 4.5 * fair.sqrt(), "seed {seed}: {share} of {fair}");
        }
    }
}

#[test]
fn a_server_that_returns_reaches_its_pace_by_degrees() {
    for (rate, len) in [(Rate::Messages(10_000.0), 100), (Rate::Bits(40e6), 500)] {
        let mut balancer = balancer(Balance::Failover, 1);
        balancer.members[0].set_rate(rate);
        balancer.members[0].set_state(ServerState::Down, START);
        balancer.members[0].set_state(ServerState::Up, START);
        let mut by_second = [0; 7];
        for now in (START..START + 7 * SECOND).step_by(200_000) {
            balancer.begin_round(now);
            while balancer.choose(terminal(0), now, |()| true, |()| true) == Choice::Send(0) {
                balancer.members[0].spend(len, now);
                by_second[((now - START) / SECOND) as usize] += 1;
            }
        }
        for (sent, expected) in by_second.into_iter().zip([1250_u32, 3000, 5000, 7000, 9000, 10_000, 10_000]) {
            assert!(expected.abs_diff(sent) <= 20, "{by_second:?}");
        }
    }
}

fn flow(number: u32) -> Flow {
    Flow { terminal: (terminal(number), 4000).into(), asked: ([192, 0, 2, 1], 53).into(), link: NO_LINK }
}

#[test]
fn a_flow_keeps_its_port_while_it_awaits_an_answer() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let table = Arc::new(FlowTable::new(None, flow(0).asked, seed));
        let taken = Arc::new(PortSet::default());
        taken.replace([1005]);
        let mut ports = PortAllocator::new(table.clone(), (1000..1000 + random.u16(8..100)).collect(), 3, taken, seed);
        // By port: its flow, that flow's last request, and its unanswered requests.
        let mut model = HashMap::<u16, (Flow, u64, u32)>::new();
        let mut now = START;
        let mut refused = 0;
        for _ in 0..20_000 {
            now += random.u64(..5 * MILLISECOND);
            let port = 1000 + random.u16(..100);
            if random.u8(..4) == 0
                && let Some((flow, _, unanswered)) = model.get_mut(&port)
            {
                assert_eq!(table.answer(port), Some(*flow));
                *unanswered = unanswered.saturating_sub(1);
            }
            let new = flow(random.u32(..500));
            let priority = random.usize(..3);
            let own = model.iter().find(|(_, (flow, ..))| *flow == new).map(|(&port, _)| port);
            let Some(PortAssignment { port, is_new }) = ports.assign(&new, priority, now) else {
                assert_eq!(own, None);
                refused += 1;
                continue;
            };
            assert!(port != 1005 && is_new == own.is_none() && own.is_none_or(|own| own == port));
            let (_, last, unanswered) = model.remove(&port).unwrap_or((new, 0, 0));
            assert!(!is_new || unanswered == 0 || now - last >= UNANSWERED_TIMEOUT);
            model.insert(port, (new, now, if is_new { 1 } else { unanswered + 1 }));
        }
        assert!(refused > 0, "the table was never full");
    }
}

#[test]
fn a_flood_of_one_priority_leaves_the_others_ports() {
    let table = Arc::new(FlowTable::new(None, flow(0).asked, 1));
    let mut ports = PortAllocator::new(table, (1..=1200).collect(), 3, Arc::default(), 1);
    let mut flood = |priority: u32| {
        (0..5000).filter(|at| ports.assign(&flow(priority * 5000 + at), priority as usize, START).is_some()).count()
    };
    assert_eq!([2, 0, 1].map(&mut flood), [1000, 100, 100]);
}

#[test]
fn a_reader_never_sees_half_of_one_flow_and_half_of_another() {
    let table = Arc::new(FlowTable::new(None, flow(0).asked, 1));
    let mut ports = PortAllocator::new(table.clone(), vec![7], 1, Arc::default(), 1);
    let symmetric = |number| Flow { asked: flow(number).terminal, ..flow(number) };
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for number in 0..500_000 {
                ports.assign(&symmetric(number), 0, START + u64::from(number) * UNANSWERED_TIMEOUT).unwrap();
            }
        });
        while !writer.is_finished() {
            assert!(table.get(7).is_none_or(|flow| flow.terminal == flow.asked));
        }
    });
}

/// Like Linux, a host sends one ICMP error a second, or up to six at once.
#[derive(Default)]
struct ErrorAllowance {
    paid_until: u64,
}

impl ErrorAllowance {
    fn take(&mut self, now: u64) -> bool {
        let is_allowed = self.paid_until + SECOND <= now;
        if is_allowed {
            self.paid_until = self.paid_until.max(now - 6 * SECOND) + SECOND;
        }
        is_allowed
    }
}

/// A server that is sent a message on each port in every round, and answers none.
struct SimulatedServer {
    liveness: Liveness,
    now: u64,
    verdict: LivenessVerdict,
    /// Whether errors about the forwarded messages come back too, and use up its allowance.
    sees_gateway: bool,
    ports: &'static [u16],
    errors: ErrorAllowance,
}

impl SimulatedServer {
    fn new(sees_gateway: bool, ports: &'static [u16]) -> Self {
        Self {
            liveness: Liveness::new(ports),
            now: START,
            verdict: LivenessVerdict::Unknown,
            sees_gateway,
            ports,
            errors: ErrorAllowance::default(),
        }
    }

    /// Gives each change of verdict, with the milliseconds until it.
    fn run(
        &mut self,
        seconds: u64,
        closed: &[u16],
        mut answers_ping: impl FnMut(u64) -> bool,
    ) -> Vec<(LivenessVerdict, u64)> {
        let began = self.now;
        let mut changes = Vec::new();
        while self.now < began + seconds * SECOND {
            self.now += 10 * MILLISECOND;
            let is_up = self.verdict == LivenessVerdict::Alive;
            let known_closed = self.liveness.closed_ports();
            let used = Vec::from_iter(self.ports.iter().copied().filter(|port| is_up && !known_closed.contains(port)));
            used.iter().for_each(|&port| self.liveness.note(Evidence::Request(port), self.now));
            let mut sent_to = Vec::from_iter(used.into_iter().filter(|_| self.sees_gateway));
            sent_to.extend(self.liveness.ports_to_probe(is_up, self.liveness.refusals(), self.now));
            for port in sent_to.into_iter().filter(|port| closed.contains(port)) {
                if self.errors.take(self.now) {
                    self.liveness.note(Evidence::PortUnreachable(port), self.now);
                }
            }
            if self.liveness.should_ping(self.now) && answers_ping(self.now) {
                self.liveness.note(Evidence::EchoReply, self.now);
            }
            let verdict = self.liveness.verdict(self.now);
            if std::mem::replace(&mut self.verdict, verdict) != verdict {
                changes.push((verdict, (self.now - began) / MILLISECOND));
            }
        }
        changes
    }
}

#[test]
fn a_closed_port_and_a_dead_host_are_found_within_a_quarter_of_a_second_and_do_not_flap() {
    use LivenessVerdict::*;
    for sees_gateway in [false, true] {
        let mut server = SimulatedServer::new(sees_gateway, &[514]);
        assert!(matches!(server.run(5, &[], |_| true)[..], [(Alive, ..=120)]));
        assert!(matches!(server.run(60, &[514], |_| true)[..], [(PortClosed, ..=110)]));
        assert!(matches!(server.run(5, &[], |_| true)[..], [(Alive, ..=2400)]));
        assert!(matches!(server.run(60, &[], |_| false)[..], [(HostSilent, ..=220)]));
        assert!(matches!(server.run(5, &[], |_| true)[..], [(Alive, ..=1010)]));
    }
}

#[test]
fn each_port_is_judged_by_itself_though_they_share_the_hosts_errors() {
    for sees_gateway in [false, true] {
        let mut server = SimulatedServer::new(sees_gateway, &[1812, 1813, 3799]);
        server.run(5, &[], |_| true);
        for (closed, is_up) in [(&[1813][..], true), (&[1812, 1813, 3799], false), (&[1812, 3799], true), (&[], true)] {
            server.run(10, closed, |_| true);
            for _ in 0..60 {
                assert_eq!(server.run(1, closed, |_| true), []);
                assert_eq!(
                    (&server.liveness.closed_ports()[..], server.verdict == LivenessVerdict::Alive),
                    (closed, is_up)
                );
            }
        }
    }
}

#[test]
fn closed_servers_on_one_host_stay_down_though_they_share_its_errors() {
    for count in 1..=6 {
        let mut servers = Vec::from_iter((0..count).map(|_| Liveness::new(&[514])));
        let mut errors = ErrorAllowance::default();
        for now in (START..START + 300 * SECOND).step_by(10 * MILLISECOND as usize) {
            let refusals = servers.iter().map(Liveness::refusals).sum();
            for server in &mut servers {
                if server.ports_to_probe(false, refusals, now).count() > 0 && errors.take(now) {
                    server.note(Evidence::PortUnreachable(514), now);
                }
                assert_eq!(server.verdict(now), LivenessVerdict::PortClosed, "one of {count}, at {}", now - START);
            }
        }
    }
}

#[test]
fn pings_that_are_filtered_limited_or_lossy_take_no_server_down() {
    let mut random = fastrand::Rng::with_seed(16);
    let mut next_reply = 0;
    let limited = |now: u64| now >= next_reply && std::mem::replace(&mut next_reply, now + SECOND) <= now;
    let lossy = |_| random.u8(..100) >= 5;
    let cases: [Box<dyn FnMut(u64) -> bool>; 3] = [Box::new(|_| false), Box::new(limited), Box::new(lossy)];
    for answers_ping in cases {
        assert_eq!(SimulatedServer::new(false, &[514]).run(600, &[], answers_ping).len(), 1);
    }
}

#[test]
fn a_server_that_keeps_failing_waits_longer_each_time() {
    let mut hold_down = HoldDown::default();
    let mut fail_after = |seconds| {
        hold_down.note_failure(seconds * SECOND);
        hold_down.time() / MILLISECOND
    };
    assert_eq!(
        [1, 1, 1, 1, 1, 1, 1, 1, 60].map(&mut fail_after),
        [250, 500, 1000, 2000, 4000, 8000, 16_000, 16_000, 250]
    );
}
