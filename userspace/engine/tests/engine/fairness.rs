//! Sources, shares and backends beside each other.

use crate::rig::{MS, Note, Rig, assert_near, backend, request, settings, sources};
use floodway_engine::Direction::Receive;
use floodway_engine::settings::{Settings, TieBreak};
use floodway_engine::{BATCH, QUANTUM, Rate};

/// Keeps each flow backlogged through its worker, and gives what leaves when the way out takes `room` at a time.
fn contest(settings: Settings, flows: &[(usize, Note)], room: usize, messages: usize) -> Vec<Note> {
    let mut rig = Rig::with_workers(settings, 3);
    let mut served = Vec::new();
    let mut gone: Vec<Note> = flows.iter().flat_map(|&(_, note)| [note; 80]).collect();
    while served.len() < messages {
        for &note in &gone {
            let (worker, _) = *flows.iter().find(|(_, flow)| flow.flow() == note.flow()).unwrap();
            rig.offer_at(worker, note);
            rig.workers[worker].hand_off();
            rig.workers[0].collect();
        }
        rig.now += MS;
        gone = rig.deliver_at(0, 0, Receive, room);
        served.extend(&gone);
    }
    served
}

fn share(served: &[Note], counts: impl Fn(&Note) -> bool) -> f64 {
    served.iter().filter(|note| counts(note)).count() as f64 / served.len() as f64
}

#[test]
fn weights_hold_at_any_pace_and_however_sources_fall_across_workers() {
    let paces = [(Rate::Unlimited, 1), (Rate::Unlimited, 7), (Rate::Unlimited, BATCH), (Rate::Messages(700.0), BATCH)];
    for ((rate, room), workers) in paces.into_iter().flat_map(|pace| [(pace, [0, 1, 2, 1]), (pace, [2, 0, 0, 0])]) {
        // The lighter source has more terminals, which must not help it.
        let flows = [(1, 0), (2, 0), (2, 1), (2, 2)].map(|(group, terminal)| Note { group, terminal, ..request(0) });
        let settings = Settings { sources: sources(&[3, 1]), ..settings(1, 2048, rate) };
        let served = contest(settings, &Vec::from_iter(workers.into_iter().zip(flows)), room, 4800);
        assert_near(share(&served, |note| note.group == 1) / share(&served, |note| note.group == 2), 3.0, 0.02);
        assert_near(share(&served, |note| note.terminal == 2), 1.0 / 12.0, 0.02);
    }
}

#[test]
fn random_ties_are_uniform_and_independent() {
    let by_group = |at: u8| Note { group: at, ..request(0) };
    let by_terminal = |at: u8| Note { terminal: at.into(), ..request(0) };
    for flow in [by_group, by_terminal] {
        let settings =
            Settings { sources: sources(&[1; 4]), tie_break: TieBreak::Random, ..settings(1, 2048, Rate::Unlimited) };
        let served = contest(settings, &[0, 1, 2, 3, 4].map(|at| (0, flow(at))), 7, 40_000);
        let turns =
            served.iter().step_by(QUANTUM as usize).map(|note| usize::from(note.terminal + u16::from(note.group)));
        let turns = Vec::from_iter(turns);
        let mut pairs = [0.0; 25];
        turns.as_chunks().0.iter().for_each(|[first, second]| pairs[5 * first + second] += 1.0);
        let expected = (turns.len() / 2) as f64 / 25.0;
        let chi_squared: f64 = pairs.iter().map(|count| (count - expected).powi(2) / expected).sum();
        // With 24 degrees of freedom, chance leaves this range once in a thousand times.
        assert!((7.4..53.5).contains(&chi_squared), "{chi_squared} for {pairs:?}");
    }
}

#[test]
fn min_share_holds_under_a_tenfold_urgent_flood() {
    // 5,000 messages a second, or about as many.
    for (rate, len) in [(Rate::Messages(5000.0), 60), (Rate::Bits(2.4e6), 60), (Rate::Bits(2.4e6), 1000)] {
        let mut settings = settings(3, 1024, rate);
        settings.backends[0].priorities[2].min_share = 0.05;
        let mut rig = Rig::new(settings);
        let mut bytes = [0.0; 3];
        for _ in 0..2000 {
            rig.now += MS;
            rig.offer(50, request(0));
            rig.offer(1, request(1));
            rig.offer(1, Note { len, ..request(2) });
            rig.deliver().iter().for_each(|note| bytes[note.priority] += note.len as f64);
        }
        assert_near(bytes[2] / bytes.iter().sum::<f64>(), 0.05, 0.1);
        assert!(bytes[1] <= 120.0, "a priority without a share waits");
    }
}

#[test]
fn quiet_terminals_lose_nothing_beside_a_flooder() {
    for (priority, flooders_group) in [(0, 0), (1, 0), (0, 1)] {
        let mut rig = Rig::new(Settings { sources: sources(&[1]), ..settings(2, 512, Rate::Messages(2000.0)) });
        let flooder = Note { group: flooders_group, ..request(priority) };
        let router = rig.workers[0].router().clone();
        let bucket = |note: &Note| router.bucket(note.address().into());
        let others = (1..).map(|terminal| Note { terminal, ..request(priority) });
        let quiet: Vec<Note> = others.filter(|note| bucket(note) != bucket(&flooder)).take(100).collect();
        let mut served = Vec::new();
        for step in 0..2000 {
            rig.now += MS;
            rig.offer(20, flooder);
            if step % 500 == 100 {
                quiet.iter().for_each(|&note| rig.offer(1, note));
            }
            served.extend(rig.deliver());
        }
        assert_eq!(served.iter().filter(|note| note.terminal > 0).count(), 400);
        let terminal_queue = rig.audit()[0].top_terminals[0];
        assert_eq!((terminal_queue.terminal, terminal_queue.priority), (flooder.address().into(), priority));
    }
}

#[test]
fn a_paused_and_flooded_backend_does_not_touch_another() {
    let mut settings = settings(2, 256, Rate::Messages(5000.0));
    settings.backends.push(backend(1, 2, 256, Rate::Messages(5000.0)));
    let mut rig = Rig::with_workers(settings, 2);
    rig.engine().set_paused(true);
    for step in 0..500 {
        rig.now += MS;
        (0..40).for_each(|at| _ = rig.offer_at(1, request(at % 2)));
        let other = [(); 4].map(|()| rig.offer_at(1, Note { backend: 1, ..request(step % 2) }));
        rig.workers[1].hand_off();
        rig.workers[0].collect();
        assert_eq!((rig.deliver(), rig.deliver_at(0, 1, Receive, BATCH)), (vec![], other.into()));
    }
    assert!(rig.account(0).inhibited);
}
