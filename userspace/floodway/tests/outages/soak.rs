//! A local backend under load and random faults of its host, for FLOODWAY_SOAK_SECONDS (15 by default), drawn from
//! FLOODWAY_SEED. After each round the service must have read every message that the account does not give as dropped.

use crate::rig::*;
use anyhow::{Context, Result};
use fastrand::Rng;
use floodway_engine::BATCH;
use floodway_testbed::*;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    AddressAway,
    NewMac,
    StallThread,
    DeleteSpool,
    Pause,
}
use Fault::*;

const FAULTS: [Fault; 5] = [AddressAway, NewMac, StallThread, DeleteSpool, Pause];
const THREADS: [&str; 8] = ["worker-0", "local", "links", "reporter", "log", "control", "spool-write", "spool-read"];

/// Does each fault, one inside the other, and mends them after `lasting` milliseconds.
fn inflict(rig: &Rig, faults: &[Fault], lasting: u64, rng: &mut Rng) -> Result<()> {
    let Some((fault, rest)) = faults.split_first() else {
        pause(lasting);
        return Ok(());
    };
    match fault {
        AddressAway => {
            rig.virtual_address("delete")?;
            inflict(rig, rest, lasting, rng)?;
            rig.virtual_address("add")
        }
        NewMac => {
            rig.ip(&format!("link set {TO_TERMINALS} address 02:00:00:00:07:{:02x}", rng.u8(..)))?;
            inflict(rig, rest, lasting, rng)
        }
        StallThread => {
            let thread = THREADS[rng.usize(..THREADS.len())];
            println!("  the thread is {thread}");
            // A worker that hangs for a second leaves its traffic to the kernel.
            rig.gateway.process.with_thread_stalled(thread, || pause(lasting.min(500)))?;
            inflict(rig, rest, lasting, rng)
        }
        DeleteSpool => {
            inflict(rig, rest, lasting, rng)?;
            let victims = ["spool", "spool/*", "spool/*/*.seg"][rng.usize(..3)];
            // It fails if the gateway makes a file meanwhile.
            on_disk(rig.spool.parent().expect("it is in a folder"), &format!("rm -rf {victims} || true"))
        }
        Pause => {
            rig.gateway.run(&["pause"])?;
            inflict(rig, rest, lasting, rng)?;
            rig.resume()
        }
    }
}

fn round(rig: &Rig, rng: &mut Rng) -> Result<u64> {
    let mut faults = FAULTS;
    rng.shuffle(&mut faults);
    let faults = &faults[..rng.usize(2..=4)];
    let lasting = rng.u64(..1500);
    println!("{faults:?} for {lasting} ms");
    let mut start = |to: Host, urgent: u8, bulk: u8| {
        let classes = [
            TrafficClass::new(urgent, "ALARM"),
            TrafficClass { weight: 9, terminals: 20, size: rng.usize(20..1200), ..class(bulk) },
        ];
        load(classes, to, rng.u64(2000..15_000), 1_000_000).start(&rig.testbed.terminals)
    };
    let loads = [start(GATEWAY, 0, 1)?, start(VIRTUAL, 2, 3)?];
    pause(rng.u64(..300));
    inflict(rig, faults, lasting, rng)?;
    pause(rng.u64(..300));
    loads.into_iter().map(|load| Ok(load.stop()?.total())).sum()
}

#[test]
fn the_service_reads_all_that_is_counted_as_delivered_through_random_faults() -> Result<()> {
    let seconds = setting("FLOODWAY_SOAK_SECONDS", 15)?;
    let mut rng = Rng::with_seed(setting("FLOODWAY_SEED", 1)?);
    let rig =
        Rig::start(Testbed::without_bridge()?, |spool| config("local = true", Some(spool), "[pool]\nring = 32768"))?;
    let _listener = rig.listen(514)?;
    rig.virtual_address("add")?;
    let read = || (0..4).map(|class| rig.service.received(class)).sum::<u64>();
    let start = Instant::now();
    let mut rounds = 0;
    let mut sent = 0;
    // Messages that arrived as their address went, were kept to be sent again, and were then deleted with the spool.
    let mut surplus = 0;
    while rounds < 6 || start.elapsed() < Duration::from_secs(seconds) {
        sent += round(&rig, &mut rng).with_context(|| rig.gateway.process.log())?;
        rounds += 1;
        let account = rig.gateway.account_when(|account| {
            account.sum(|flow| flow.offered) == sent && account.is_at_rest() && account.sum(|flow| flow.swept) == 0
        })?;
        let delivered = account.sum(|flow| flow.delivered);
        wait_until("the service to have it all", || read() >= delivered + surplus)
            .with_context(|| format!("it read {} of {delivered}\n{}", read(), rig.gateway.process.log()))?;
        assert!(read() <= delivered + surplus + BATCH as u64);
        surplus = read() - delivered;
    }
    let account = rig.gateway.account()?;
    let arrived = rig.service.report().all();
    println!(
        "{rounds} rounds: {sent} sent, {} read ({surplus} beyond the account), {} dropped ({} with the spool), {} twice, {} out of order",
        read(),
        account.sum(|flow| flow.dropped),
        account.dropped("bulk", "spool_damaged"),
        arrived.duplicates,
        arrived.out_of_order
    );
    assert_eq!(account.receive("urgent").dropped, 0);
    assert!(arrived.duplicates <= rounds * BATCH as u64);
    Ok(())
}
