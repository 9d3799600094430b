//! A deep hardware TX queue in front of a slow link, which bulk messages keep full.

use crate::rig::{BULK, MILLISECOND, REPLY_RING, Rig, SHORTEST, URGENT};
use crate::tx_driver::{Completion, TxDriver, time_on_link};
use floodway::offline::{NicOptions, SimulatedNic};
use std::sync::atomic::Ordering::Relaxed;

/// The nanoseconds that a round of the worker takes.
const ROUND: u64 = 10_000;
/// The bulk messages that wait for the driver at all times.
const BACKLOG: usize = 1500;
const LONGEST: usize = 1514;
const COMPLETIONS: [Completion; 3] = [Completion::EachFrame, Completion::InGroups, Completion::WhenEmpty];

#[derive(Clone, Copy, Debug)]
struct Case {
    completion: Completion,
    megabits: u32,
    /// The lengths of the bulk frames are drawn from between these.
    lengths: (usize, usize),
}

#[derive(Debug)]
struct Outcome {
    /// From an urgent message's arrival until it starts to leave, in nanoseconds.
    longest_wait: u64,
    busy_percent: u64,
}

/// `reported_megabits` is the speed that the worker is told.
fn run(case: Case, reported_megabits: u32) -> Outcome {
    let backends = NicOptions { zero_copy: true, ..NicOptions::copy_mode(REPLY_RING) };
    let mut rig = Rig::with_nics(NicOptions::copy_mode(2048), backends, 16_384);
    rig.gateway.ports.transmit.carrier.megabits.store(reported_megabits, Relaxed);
    let mut driver = TxDriver::new(case.completion, case.megabits, &mut rig.gateway.backends);
    let mut random = fastrand::Rng::with_seed(1);
    let mut arrivals = Vec::new();

    // As long as the link takes for 5,000 long frames.
    let rounds = 5000 * time_on_link(LONGEST, case.megabits) / ROUND;
    let began = rig.now;
    for round in 0..rounds {
        while rig.accepted[1].len() < driver.departures.len() + BACKLOG {
            assert!(rig.offer_by(SimulatedNic::receive, BULK, random.usize(case.lengths.0..=case.lengths.1)));
        }
        // The last of them have time to leave.
        if round < rounds / 2 && random.u64(..rounds) < 400 {
            assert!(rig.offer_by(SimulatedNic::receive, URGENT, SHORTEST));
            arrivals.push(rig.now);
        }
        rig.poll_after(ROUND);
        driver.run(&mut rig.gateway.backends, rig.now);
    }

    let urgent: Vec<_> = driver.departures.iter().filter(|departure| departure.kind == URGENT).collect();
    assert_eq!(urgent.len(), arrivals.len(), "{case:?}");
    let waits = urgent.iter().zip(arrivals).map(|(departure, arrival)| departure.start - arrival);
    let gone = driver.departures.iter().filter(|departure| departure.end <= rig.now);
    let busy: u64 = gone.map(|departure| departure.end - departure.start).sum();
    let outcome = Outcome { longest_wait: waits.max().unwrap(), busy_percent: busy * 100 / (rig.now - began) };
    println!("{case:?}: {outcome:?}");
    outcome
}

fn cases(lengths: (usize, usize)) -> impl Iterator<Item = Case> {
    let at_speed = move |megabits| COMPLETIONS.map(|completion| Case { completion, megabits, lengths });
    [1000, 100].into_iter().flat_map(at_speed)
}

/// What may be in flight, and a round each to receive the message, to see a completion and to send.
fn wait_bound(case: Case) -> u64 {
    MILLISECOND.max(32 * time_on_link(case.lengths.1, case.megabits)) + 3 * ROUND
}

#[test]
fn an_urgent_message_waits_for_a_millisecond_or_32_frames_and_the_link_stays_busy() {
    for case in [(LONGEST, LONGEST), (SHORTEST, LONGEST), (SHORTEST, SHORTEST)].into_iter().flat_map(cases) {
        let outcome = run(case, case.megabits);
        assert!(outcome.longest_wait <= wait_bound(case), "{case:?}: {outcome:?}");
        assert!(outcome.busy_percent >= 90, "{case:?}: {outcome:?}");
    }
}

#[test]
fn if_only_the_rings_bounded_what_is_in_flight_it_would_wait_for_nine_hundred_frames() {
    for case in cases((LONGEST, LONGEST)) {
        let outcome = run(case, u32::MAX);
        assert!(outcome.longest_wait > 850 * time_on_link(LONGEST, case.megabits), "{case:?}: {outcome:?}");
    }
}

#[test]
fn a_link_of_unknown_speed_is_given_a_millisecond_at_ten_gigabits() {
    let case = Case { completion: Completion::EachFrame, megabits: 1000, lengths: (LONGEST, LONGEST) };
    let outcome = run(case, 0);
    assert!((9 * MILLISECOND..=10 * MILLISECOND + 3 * ROUND).contains(&outcome.longest_wait), "{outcome:?}");
}
