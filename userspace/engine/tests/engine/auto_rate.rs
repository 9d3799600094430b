//! `rate = "auto"` against simulated servers. With `--nocapture` it prints the figures that the manual gives.

use crate::rig::assert_near;
use crate::server_model::Habits;
use crate::simulation::{Load, Simulation, URGENT};
use floodway_engine::forward::{Member, ServerState};
use floodway_engine::{Outcome, PaceState, Rate, RateRange};

const AUTO: Rate = Rate::Auto(RateRange { min: None, max: None });
/// A flood starts at the first time, has settled by the second, and is judged until the third.
const START: f64 = 0.5;
const SETTLED: f64 = 2.5;
const END: f64 = 7.5;

/// Servers that queue what they cannot take at once.
fn queueing_servers() -> [(&'static str, Habits); 10] {
    let plain = Habits::plain;
    [
        ("queues", plain(5000.0)),
        ("is fast", plain(20_000.0)),
        ("drops beyond 256", Habits { buffer: 256, ..plain(5000.0) }),
        ("has 16 threads", Habits { workers: 16, variation: 1.0, ..plain(2000.0) }),
        ("has priorities", Habits { prefers_urgent: true, workers: 4, ..plain(1000.0) }),
        ("is 40 ms away", Habits { round_trip: 0.04, ..plain(5000.0) }),
        ("collects garbage", Habits { pauses: Some((1.0, 0.04)), ..plain(5000.0) }),
        ("defers some", Habits { slow: (0.3, false), ..plain(10_000.0) }),
        ("thrashes", Habits { thrashes_at: 800.0, buffer: 2000, ..plain(5000.0) }),
        ("reads in batches", Habits { batches: Some(0.005), ..plain(5000.0) }),
    ]
}

fn urgent(habits: Habits) -> Load {
    Load::urgent((habits.capacity / 20.0).clamp(30.0, 300.0))
}

/// What the p99 of urgent answers may be.
fn allowed_p99(habits: Habits, seed: u64) -> f64 {
    let mut idle = Simulation::new(Rate::Unlimited, habits, seed);
    idle.loads = vec![urgent(habits)];
    idle.run(END + 0.5);
    (2.0 * idle.results(&urgent(habits), 0.0, END).p99).max(0.02)
}

/// Runs a flood of ten times the capacity, until all that was sent by [`END`] has been answered.
fn flood(rate: Rate, habits: Habits, junk: f64, seed: u64) -> Simulation {
    let mut simulation = Simulation::new(rate, habits, seed);
    simulation.loads = vec![urgent(habits)];
    simulation.run(START);
    simulation.loads.push(Load { junk, ..Load::bulk(10.0 * habits.capacity) });
    simulation.run(END + 0.5 - START);
    simulation
}

/// The part of its capacity that a server has spent between two times.
fn busy(simulation: &Simulation, from: f64, to: f64) -> f64 {
    simulation.answers_per_second(from, to) / simulation.server.habits.capacity
}

fn first_seed() -> u64 {
    std::env::var("FLOODWAY_SEED").map_or(1, |seed| seed.parse().unwrap())
}

fn for_each_server(servers: &[(&str, Habits)], check: impl Fn(&str, Habits, u64) + Sync) {
    std::thread::scope(|scope| {
        for (seed, &(name, habits)) in (first_seed()..).zip(servers) {
            let check = &check;
            scope.spawn(move || check(name, habits, seed));
        }
    });
}

#[test]
fn a_flooded_server_stays_busy_and_answers_urgent_requests_in_time_whatever_its_capacity_does() {
    for_each_server(&queueing_servers(), |name, habits, seed| {
        let mut simulation = flood(AUTO, habits, 0.0, seed);
        let results = simulation.results(&urgent(habits), SETTLED, END);
        let steady = busy(&simulation, SETTLED, END);
        let learned = simulation.pace().rate.unwrap() / habits.capacity;
        assert!(steady >= 0.9 && results.lost == 0 && results.p99 <= allowed_p99(habits, seed), "{name}: {results:?}");
        assert!((0.7..1.2).contains(&learned) && simulation.server_loss(SETTLED, END) == 0.0, "{name}: {learned}");

        let mut now = END + 0.5;
        // Gives how busy the server is in the second that starts `delay` from now.
        let mut busy_after = |simulation: &mut Simulation, delay: f64| {
            simulation.run(delay + 1.5);
            let from = now + delay;
            now += delay + 1.5;
            let results = simulation.results(&urgent(habits), from, from + 1.0);
            // Of so few, the p99 is the slowest.
            let is_in_time = results.p99 <= 1.5 * allowed_p99(simulation.server.habits, seed);
            assert!(results.lost == 0 && is_in_time, "{name}, at {from}: {results:?}");
            busy(simulation, from, from + 1.0)
        };
        simulation.server.habits.capacity /= 2.0;
        let halved = busy_after(&mut simulation, 2.0);
        simulation.server.habits.capacity *= 2.0;
        let doubled = busy_after(&mut simulation, 2.0);
        simulation.stall_server(0.5);
        let stalled = busy_after(&mut simulation, 1.5);
        let p99 = results.p99 * 1e3;
        println!(
            "{name}: busy {steady:.2}, p99 {p99:.0} ms; halved {halved:.2}, doubled {doubled:.2}, stalled {stalled:.2}"
        );
        assert!(halved.min(doubled).min(stalled) >= 0.9, "{name}");
    });
}

#[test]
fn requests_that_are_never_answered_do_not_drive_it_down() {
    for_each_server(&queueing_servers(), |name, habits, seed| {
        for junk_cost in [0.0, 1.0] {
            let simulation = flood(AUTO, Habits { junk_cost, ..habits }, 0.5, seed);
            let results = simulation.results(&urgent(habits), SETTLED, END);
            let on_junk = junk_cost * (1.0 - urgent(habits).per_second / habits.capacity) / 2.0;
            let busy = busy(&simulation, SETTLED, END) / (1.0 - on_junk);
            println!("{name}, junk that costs {junk_cost}: busy {busy:.2}, p99 {:.0} ms", results.p99 * 1e3);
            assert!(
                busy >= 0.8 && results.lost == 0 && results.p99 <= allowed_p99(habits, seed),
                "{name}: {results:?}"
            );
        }
    });
}

#[test]
fn a_server_that_drops_before_a_queue_shows_loses_little() {
    let servers = [
        ("has 100 slots", Habits { workers: 100, buffer: 0, variation: 0.1, ..Habits::plain(2000.0) }),
        ("has a buffer of 3 ms", Habits { buffer: 60, ..Habits::plain(20_000.0) }),
    ];
    for_each_server(&servers, |name, habits, seed| {
        for (junk, least_busy, most_lost) in [(0.0, 0.9, 0.015), (0.5, 0.8, 0.05)] {
            let simulation = flood(AUTO, habits, junk, seed);
            let results = simulation.results(&urgent(habits), SETTLED, END);
            let lost = results.lost as f64 / results.sent as f64;
            let busy = busy(&simulation, SETTLED, END) / (1.0 - junk);
            println!("{name}, {junk} junk: busy {busy:.2}, {:.1}% of the urgent lost", lost * 100.0);
            assert!(busy >= least_busy && lost <= most_lost, "{name}");
        }
    });
}

#[test]
fn servers_whose_single_requests_take_long_are_kept_busy_too() {
    let servers = [
        ("takes 5 ms", Habits::plain(200.0)),
        ("has 4 threads of 20 ms", Habits { workers: 4, variation: 1.0, ..Habits::plain(200.0) }),
        ("blocks on some", Habits { slow: (0.001, true), ..Habits::plain(5000.0) }),
    ];
    for_each_server(&servers, |name, habits, seed| {
        let [learned, fixed] =
            [AUTO, Rate::Messages(0.95 * habits.capacity)].map(|rate| flood(rate, habits, 0.0, seed));
        let [results, by_fixed] = [&learned, &fixed].map(|it| it.results(&urgent(habits), SETTLED, END));
        let busy = busy(&learned, SETTLED, END) / busy(&fixed, SETTLED, END);
        let [p99, fixed_p99, allowed] = [results.p99, by_fixed.p99, allowed_p99(habits, seed)].map(|time| time * 1e3);
        println!(
            "{name}: busy {busy:.2} of a fixed rate, p99 {p99:.0} ms against {fixed_p99:.0}, allowed {allowed:.0}"
        );
        assert!(busy >= 0.85 && results.lost == 0 && p99 <= 1.5 * allowed.max(fixed_p99), "{name}");
    });
}

#[test]
fn below_capacity_and_in_a_burst_it_delays_and_drops_nothing() {
    // A burst is too much for one that thrashes.
    let servers = Vec::from_iter(queueing_servers().into_iter().filter(|(_, it)| it.thrashes_at.is_infinite()));
    for_each_server(&servers, |name, habits, seed| {
        let load = Load::bulk(0.6 * habits.capacity);
        let [learned, unlimited] = [AUTO, Rate::Unlimited].map(|rate| {
            let mut simulation = Simulation::new(rate, habits, seed);
            simulation.loads = vec![load.clone()];
            simulation.run(2.0);
            simulation.send(&load, (habits.buffer / 4).min(habits.capacity as usize / 10));
            simulation.run(2.5);
            simulation.results(&load, 0.0, 4.0)
        });
        println!(
            "{name}: waited {:.1} ms, p99 {:.1} against {:.1} ms",
            learned.longest_wait * 1e3,
            learned.p99 * 1e3,
            unlimited.p99 * 1e3
        );
        assert!(learned.lost == 0 && learned.p99 <= unlimited.p99 + 0.001, "{name}: {learned:?} {unlimited:?}");
    });
}

/// A server at a third of its capacity.
fn calm(rate: Rate) -> (Simulation, Load) {
    let mut simulation = Simulation::new(rate, Habits::plain(10_000.0), 1);
    let load = Load::bulk(3000.0);
    simulation.loads = vec![load.clone()];
    simulation.run(1.0);
    (simulation, load)
}

#[test]
fn a_stall_or_replies_that_simply_take_longer_bring_no_limit() {
    let (mut simulation, load) = calm(AUTO);
    simulation.stall_server(0.3);
    simulation.run(1.0);
    simulation.server.habits.round_trip = 0.05;
    simulation.run(2.0);
    assert!(simulation.results(&load, 0.0, 3.5).longest_wait < 0.001);
    assert!((0.05..0.052).contains(&simulation.pace().reply_time.unwrap()));
}

#[test]
fn loud_junk_below_capacity_costs_the_others_nothing_for_long() {
    let (mut simulation, load) = calm(AUTO);
    simulation.loads.push(Load { junk: 1.0, terminals: 200..203, ..Load::bulk(5000.0) });
    simulation.run(5.5);
    assert_eq!(simulation.results(&load, 0.0, 6.0).lost, 0);
    assert!(simulation.results(&load, 3.0, 6.0).longest_wait < 0.001);
}

#[test]
fn when_a_flood_ends_so_do_the_limits() {
    let mut simulation = flood(AUTO, Habits::plain(2000.0), 0.0, 1);
    assert_eq!(simulation.pace().state, PaceState::Limited);
    simulation.loads.pop();
    simulation.run(2.0);
    assert_eq!(simulation.pace().state, PaceState::Open);
    assert!((1800.0..2200.0).contains(&simulation.pace().rate.unwrap()));
}

#[test]
fn a_backlog_does_not_swamp_a_server_of_which_nothing_is_known() {
    let mut simulation = Simulation::new(AUTO, Habits { buffer: 256, ..Habits::plain(10_000.0) }, 1);
    let load = Load::urgent(0.0);
    simulation.engine().set_paused(true);
    simulation.send(&load, 6000);
    simulation.run(1.0);
    simulation.engine().set_paused(false);
    simulation.run(1.0);
    assert_eq!(simulation.results(&load, 0.0, 1.0).lost, 0);
}

#[test]
fn a_floor_and_a_ceiling_hold() {
    let habits = Habits { buffer: 256, ..Habits::plain(2000.0) };
    let sent = |min, max| flood(Rate::Auto(RateRange { min, max }), habits, 0.0, 1).forwarded_per_second(SETTLED, END);
    assert!(sent(Some(3000.0), None) >= 2990.0);
    assert_near(sent(None, Some(1000.0)), 1000.0, 0.01);
    assert_near(sent(Some(500.0), Some(9000.0)), 2000.0, 0.05);
}

#[test]
fn a_server_that_is_not_seen_to_answer_gets_a_defined_rate() {
    for (max, expected) in [(None, 100_000.0), (Some(2000.0), 2000.0)] {
        let mut simulation = Simulation::new(Rate::Auto(RateRange { min: None, max }), Habits::plain(1e6), 1);
        simulation.has_return_path = false;
        simulation.loads = vec![Load::bulk(100.0)];
        simulation.run(4.0);
        assert_eq!((simulation.pace().state, simulation.pace().rate), (PaceState::Unanswered, Some(expected)));
        simulation.loads = vec![Load::bulk(1.5 * expected)];
        simulation.run(1.0);
        assert_near(simulation.forwarded_per_second(4.0, 5.0), expected, 0.05);
        simulation.has_return_path = true;
        simulation.run(0.1);
        assert_ne!(simulation.pace().state, PaceState::Unanswered);
    }
}

#[test]
fn a_flood_of_strangers_is_policed_to_what_the_server_can_take() {
    let plain = Habits::plain(5000.0);
    for_each_server(&[("queues", plain), ("drops", Habits { buffer: 256, ..plain })], |name, habits, seed| {
        let mut simulation = Simulation::new(AUTO, habits, seed);
        simulation.loads = vec![urgent(habits)];
        simulation.run(START);
        simulation.loads.push(Load { is_unranked: true, ..Load::bulk(50_000.0) });
        simulation.run(END);
        let results = simulation.results(&urgent(habits), SETTLED, END);
        let busy = busy(&simulation, SETTLED, END);
        println!("{name}, with strangers: busy {busy:.2}, {results:?}");
        assert!(results.lost <= results.sent / 20 && results.p99 < 0.06 && busy >= 0.3, "{name}");
    });
}

#[test]
fn an_outage_leaves_no_limit_behind() {
    for outage in [0.2, 0.5, 2.0, 5.0] {
        let (mut simulation, load) = calm(AUTO);
        simulation.has_return_path = false;
        simulation.run(outage);
        simulation.has_return_path = true;
        simulation.run(3.0);
        assert!(simulation.results(&load, 0.0, 3.5 + outage).longest_wait < 0.001, "{outage}");
    }
}

#[test]
fn reply_times_that_vary_by_themselves_bring_no_limit() {
    for (workers, per_second) in [(1000, 100.0), (1000, 2000.0), (200, 500.0)] {
        let mut simulation = Simulation::new(AUTO, Habits { workers, variation: 1.0, ..Habits::plain(20_000.0) }, 1);
        let load = Load::bulk(per_second);
        simulation.loads = vec![load.clone()];
        simulation.run(10.0);
        assert!(simulation.results(&load, 0.0, 9.0).longest_wait < 0.001, "{workers} {per_second}");
    }
}

#[test]
fn ten_times_as_much_junk_below_capacity_is_soon_let_through_whoever_sends_it() {
    let junk = Load { junk: 1.0, terminals: 200..203, ..Load::bulk(5000.0) };
    for (seed, junk) in (1..).zip([Load { terminals: 200..20_000, ..junk.clone() }, Load { priority: URGENT, ..junk }])
    {
        let mut simulation = Simulation::new(AUTO, Habits::plain(20_000.0), seed);
        let good = Load::bulk(500.0);
        simulation.loads = vec![good.clone()];
        simulation.run(1.0);
        simulation.loads.push(junk);
        simulation.run(9.5);
        let results = simulation.results(&good, 6.0, 10.0);
        assert!(results.lost == 0 && results.longest_wait < 0.001, "{seed}: {results:?}");
    }
}

#[test]
fn after_a_stall_of_seconds_a_deep_queue_is_drained() {
    let habits = Habits::plain(2000.0);
    let mut simulation = flood(AUTO, habits, 0.0, 1);
    simulation.stall_server(4.0);
    simulation.run(18.0);
    let results = simulation.results(&urgent(habits), 23.0, 25.0);
    assert!(results.lost == 0 && results.p99 < 0.1 && busy(&simulation, 23.0, 25.0) > 0.9, "{results:?}");
}

#[test]
fn a_floor_does_not_let_a_flood_of_the_most_urgent_priority_through() {
    let rate = Rate::Auto(RateRange { min: Some(500.0), max: None });
    let mut simulation = Simulation::new(rate, Habits { buffer: 256, ..Habits::plain(2000.0) }, 1);
    simulation.loads = vec![Load::urgent(20_000.0)];
    simulation.run(3.0);
    assert_near(simulation.forwarded_per_second(1.0, 3.0), 2000.0, 0.05);
}

#[test]
fn a_cap_ends_when_all_traffic_does() {
    let mut simulation = flood(AUTO, Habits { workers: 100, buffer: 0, ..Habits::plain(2000.0) }, 0.0, 1);
    simulation.loads.clear();
    simulation.run(3.0);
    assert_eq!(simulation.pace().state, PaceState::Open);
}

#[test]
fn a_reply_from_before_the_rate_was_last_set_is_harmless() {
    let terminal = [192, 0, 2, 1].into();
    let mut member = Member::new("a", None, ServerState::Up, ());
    member.set_rate(AUTO);
    let old = member.count_sent(terminal, 1, 1000, 1000).unwrap();
    member.set_rate(Rate::Unlimited);
    member.set_rate(AUTO);
    let new = member.count_sent(terminal, 0, 2000, 2000).unwrap();
    member.note_outcome(new, Outcome::OneWay);
    member.note_outcome(old, Outcome::Answered(3000));
    assert_eq!(member.pace_report().unwrap().state, PaceState::Open);
}

#[test]
fn overload_that_has_passed_for_junk_is_found_out() {
    let habits = Habits { workers: 100, buffer: 0, variation: 0.1, ..Habits::plain(2000.0) };
    let mut simulation = Simulation::new(AUTO, habits, 1);
    let load = Load::bulk(20_000.0);
    simulation.loads = vec![Load { junk: 0.5, ..load.clone() }];
    simulation.run(5.0);
    // The junk ends just as the capacity halves, so as many go unanswered as before.
    simulation.loads = vec![load];
    simulation.server.habits.capacity /= 2.0;
    simulation.run(12.0);
    assert!(simulation.server_loss(12.0, 17.0) < 0.1 && busy(&simulation, 12.0, 17.0) > 0.8);
}
