//! More than the backend, the gateway or its rings can take.

use crate::*;
use nix::sys::signal::Signal;

#[test]
fn tenfold_overload_loses_no_urgent_message_and_keeps_the_pace() -> Result<()> {
    let rig = Rig::new(&config("20000/s", "[pool]\nframes = 8192"))?;
    let sent = rig.send(load(mix(), 200_000, 400_000))?;
    let (account, received) = rig.reconcile(sent.total())?;
    assert_eq!(received.class(URGENT).received, sent.class(URGENT));
    assert_eq!(
        (account.receive("urgent").offered, account.receive("bulk").offered),
        (sent.class(URGENT), sent.class(BULK))
    );
    assert!(account.dropped("bulk", "inhibited") > 0);
    // A stall can only lower the rate, so only the upper bound is a test. Three batches cover the start and what is borrowed.
    let all = received.all();
    let span = all.last().unwrap().duration_since(all.first().unwrap())?;
    assert!(all.received as f64 <= 20_000.0 * (span.as_secs_f64() + 0.02) + 192.0, "{} in {span:?}", all.received);
    Ok(())
}

#[test]
fn flat_out_loses_no_urgent_message() -> Result<()> {
    let rig = Rig::new(&config("unlimited", ""))?;
    let sent = rig.send(Load { count: 1_500_000, cpu: Some(0), ..Load::new(mix()) })?;
    let (_, received) = rig.reconcile(sent.total())?;
    assert_eq!(received.class(URGENT).received, sent.class(URGENT));
    Ok(())
}

#[test]
fn a_stopped_process_sheds_only_the_less_urgent() -> Result<()> {
    let mut rig = Rig::new(&config("unlimited", ""))?;
    let background = load(mix(), 300_000, 300_000).start(&rig.testbed.terminals)?;
    rig.sink.wait_for(10_000)?;
    rig.gateway.process.signal(Signal::SIGSTOP)?;
    sleep_ms(200);
    rig.gateway.process.signal(Signal::SIGCONT)?;
    let sent = background.wait()?;
    rig.gateway.account_at_rest(sent.total())?;
    let rules = rig.gateway.run(&["rule", "list", "--json"])?;
    let (account, received) = rig.reconcile(sent.total())?;
    assert_eq!(received.class(URGENT).received, sent.class(URGENT));
    assert!(account.dropped("bulk", "shed") > 0);
    let rules: serde_json::Value = serde_json::from_str(&rules)?;
    assert_eq!((&rules[0]["hits"], &rules[1]["hits"]), (&sent.class(URGENT).into(), &sent.class(BULK).into()));
    Ok(())
}

#[test]
fn a_hung_worker_fails_open_and_an_idle_one_does_not() -> Result<()> {
    let mut rig = Rig::new(&config("unlimited", ""))?;
    sleep_ms(1300);
    rig.send(load([bulk()], 10_000, 10))?;
    assert_eq!(rig.gateway.account_at_rest(10)?.passed("no_worker"), 0);

    rig.gateway.process.signal(Signal::SIGSTOP)?;
    sleep_ms(1300);
    rig.send(load([urgent()], 10_000, 100))?;
    rig.sink.wait_for(110)?;
    rig.gateway.process.signal(Signal::SIGCONT)?;
    rig.gateway.account()?;
    rig.send(load([TrafficClass::new(2, "later")], 10_000, 10))?;
    assert_eq!(rig.gateway.account_at_rest(20)?.passed("no_worker"), 100);
    Ok(())
}

#[test]
fn old_messages_expire_while_they_wait() -> Result<()> {
    let rig = Rig::new(&config("1000/s", "max_age = '200ms'"))?;
    rig.gateway.run(&["pause"])?;
    rig.send(load([urgent(), bulk()], 100_000, 200))?;
    rig.gateway.account_when(|account| account.dropped("bulk", "expired") == 100)?;
    rig.gateway.run(&["resume"])?;
    let (_, received) = rig.reconcile(200)?;
    assert_eq!((received.class(URGENT).received, received.class(BULK).received), (100, 0));
    Ok(())
}
