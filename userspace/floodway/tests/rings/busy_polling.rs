//! A kernel that gives a socket its NAPI id only with the first packet, and what a busy-polling `sendto` leaves out.

use crate::rig::{MILLISECOND, REPLY_RING, Rig, URGENT};
use floodway::offline::{NicOptions, SystemCalls};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::time::Duration;

/// Each takes a millisecond, so these span several ticks.
const ROUNDS: u32 = 50;

fn rig(may_busy_poll: bool, polls_to_send: bool) -> Rig {
    let nic = |ring| NicOptions { zero_copy: true, may_busy_poll, polls_to_send, ..NicOptions::copy_mode(ring) };
    let mut rig = Rig::with_nics(nic(1024), nic(REPLY_RING), 4096);
    rig.gateway.backends.set_needs_kick(true);
    rig
}

/// Runs the worker with so many arrivals in each round, and gives its calls on the terminals' socket.
fn run(rig: &mut Rig, arrivals: u32) -> SystemCalls {
    rig.gateway.terminals.take_calls();
    for _ in 0..ROUNDS {
        if rig.offer(URGENT, arrivals) > 0 {
            rig.gateway.terminals.give_napi_id();
        }
        rig.poll_after(MILLISECOND);
    }
    rig.gateway.terminals.take_calls()
}

/// Plays the thread that checks links, and says whether it has started busy polling.
fn follow_link(rig: &Rig) -> bool {
    let carrier = &rig.gateway.ports.receive.carrier;
    let has_napi = carrier.has_napi.load(Relaxed);
    carrier.busy_polls.store(has_napi, Relaxed);
    has_napi
}

#[test]
fn busy_polling_starts_once_a_late_napi_id_has_come_and_interrupts_are_deferred() {
    let mut rig = rig(true, false);
    assert_eq!(run(&mut rig, 0), SystemCalls { napi_id_queries: 5, ..SystemCalls::default() }, "one in each tick");
    assert!(!follow_link(&rig));

    assert_eq!(run(&mut rig, 1), SystemCalls { napi_id_queries: 1, ..SystemCalls::default() });
    assert!(follow_link(&rig));

    assert_eq!(run(&mut rig, 1), SystemCalls { recvfrom: ROUNDS, ..SystemCalls::default() });
    assert_eq!(run(&mut rig, 0).recvfrom, 1, "it ends 2 ms after the last message");
}

#[test]
fn a_socket_that_was_not_prepared_at_its_bind_never_asks_and_never_busy_polls() {
    let mut rig = rig(false, false);
    assert_eq!(run(&mut rig, 1), SystemCalls::default());
    assert!(!follow_link(&rig));
    assert_eq!(run(&mut rig, 1), SystemCalls::default());
}

#[test]
fn a_napi_id_wakes_the_thread_that_checks_links() {
    let mut rig = rig(true, false);
    let (woke, has_woken) = mpsc::channel();
    let monitor = std::thread::spawn(move || {
        std::thread::park();
        woke.send(())
    });
    rig.gateway.ports.receive.carrier.monitor.set(monitor.thread().clone()).unwrap();
    run(&mut rig, 1);
    has_woken.recv_timeout(Duration::from_secs(10)).unwrap();
}

/// Sends a message in each round on a socket that has its id. `runs` says which calls make the driver transmit.
/// Gives how many messages left, and how many `poll`s were made.
fn send(polls_to_send: bool, busy_polls: bool, runs: impl Fn(SystemCalls) -> bool) -> (u32, u32) {
    let mut rig = rig(true, polls_to_send);
    rig.gateway.backends.give_napi_id();
    rig.gateway.ports.transmit.carrier.busy_polls.store(busy_polls, Relaxed);
    let mut polls = 0;
    for _ in 0..ROUNDS {
        rig.offer(URGENT, 1);
        rig.poll_after(MILLISECOND);
        let calls = rig.gateway.backends.take_calls();
        polls += calls.poll;
        if runs(calls) {
            rig.transmit(u32::MAX);
            rig.gateway.backends.complete();
        }
    }
    (rig.sent[0].len() as u32, polls)
}

#[test]
fn a_driver_that_needs_its_wake_up_sends_even_before_interrupts_are_deferred() {
    let virtio = |calls: SystemCalls| calls.poll > 0;
    for busy_polls in [false, true] {
        assert_eq!(send(true, busy_polls, virtio), (ROUNDS, ROUNDS));
        assert_eq!(send(false, busy_polls, virtio), (0, 0), "`sendto` alone is not enough");
    }
}

#[test]
fn any_other_driver_sends_without_a_poll_that_would_raise_an_interrupt() {
    let ice = |calls: SystemCalls| calls.sendto > 0;
    for busy_polls in [false, true] {
        assert_eq!(send(false, busy_polls, ice), (ROUNDS, 0));
    }
}
