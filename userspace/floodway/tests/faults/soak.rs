//! Load and random faults, for FLOODWAY_SOAK_SECONDS (15 by default), drawn from FLOODWAY_SEED.

use crate::links::{add_queues, with_spare_queues};
use crate::rig::*;
use anyhow::{Context, Result};
use fastrand::Rng;
use floodway_engine::BATCH;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    PortDown,
    CableOut,
    DeviceAway,
    MoreQueues,
    LowerMtu,
    Stall,
    Pause,
    Discard,
    EditRules,
}
use Fault::*;

const FAULTS: [Fault; 9] = [PortDown, CableOut, DeviceAway, MoreQueues, LowerMtu, Stall, Pause, Discard, EditRules];

/// Does each fault to a port, one inside the other, and mends them after `lasting` milliseconds.
fn inflict(rig: &Rig, faults: &[(Fault, usize)], lasting: u64) -> Result<()> {
    let Some((&(fault, port), rest)) = faults.split_first() else {
        pause(lasting);
        return Ok(());
    };
    let name = [TO_TERMINALS, TO_BACKEND][port];
    let meanwhile = || inflict(rig, rest, lasting);
    let link = |namespace: &Namespace, interface, [broken, mended]: [&str; 2]| {
        namespace.ip(&format!("link set {interface} {broken}"))?;
        meanwhile()?;
        namespace.ip(&format!("link set {interface} {mended}")).map(drop)
    };
    let commands = |before: &[&str], after: &[&str]| {
        rig.gateway.run(before)?;
        meanwhile()?;
        rig.gateway.run(after).map(drop)
    };
    let Testbed { gateway, backend, .. } = &rig.testbed;
    match fault {
        PortDown => link(gateway, name, ["down", "up"]),
        CableOut => link(&backend.namespace, backend.interface, ["down", "up"]),
        DeviceAway => rig.take_away(name, meanwhile),
        LowerMtu => link(gateway, name, ["mtu 1300", "mtu 1500"]),
        MoreQueues => {
            let queues = rig.gateway.stats()?["interfaces"][port]["queues"].as_u64().context("stats has queues")?;
            add_queues(rig, port, 4.min(queues as u32 + 1))?;
            meanwhile()
        }
        Stall => {
            let process = nix::unistd::Pid::from_raw(rig.gateway.process.id().cast_signed());
            nix::sys::signal::kill(process, Signal::SIGSTOP)?;
            // Long enough, at times, to count as hung.
            pause(2 * lasting);
            nix::sys::signal::kill(process, Signal::SIGCONT)?;
            meanwhile()
        }
        Pause => commands(&["pause"], &["resume"]),
        Discard => commands(&["discard", "logs"], &["reload"]),
        EditRules => commands(&["rule", "add", "extra", "logs", "{ dscp = 46 }"], &["reload"]),
    }
}

/// Two different faults. Nothing else can be done to a device that is away, or said of its queues.
fn draw(rng: &mut Rng) -> Vec<(Fault, usize)> {
    let mut faults = FAULTS.map(|fault| (fault, rng.usize(..2)));
    rng.shuffle(&mut faults);
    faults[..2].sort_by_key(|&(fault, _)| (fault == DeviceAway, fault != MoreQueues));
    faults[..2].to_vec()
}

/// The gateway's resident memory in KiB, and its open descriptors.
fn footprint(rig: &Rig) -> Result<(u64, usize)> {
    let process = format!("/proc/{}", rig.gateway.process.id());
    let status = std::fs::read_to_string(format!("{process}/status"))?;
    let resident = status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok((resident.context("status has VmRSS")?.parse()?, std::fs::read_dir(format!("{process}/fd"))?.count()))
}

fn round(rig: &Rig, rng: &mut Rng) -> Result<()> {
    let faults = draw(rng);
    let lasting = rng.u64(..700);
    println!("{faults:?} for {lasting} ms");
    let Testbed { terminals, backend, .. } = &rig.testbed;
    let before = rig.at_rest()?;
    let sinks = [Sink::start(backend)?, Sink::start(terminals)?];
    let classes = [URGENT, LOGS, BULK].map(|id| TrafficClass {
        terminals: 20,
        size: rng.usize(20..1200),
        ..class(id, 1 + 4 * u32::from(id))
    });
    let load = |rate| Load { rate: Some(rate), ..Load::new(classes.clone()) };
    let mut loads = vec![load(rng.u64(5000..30_000)).start(terminals)?];
    // No socket can send from an interface that is down.
    if faults.iter().all(|&(fault, _)| fault != CableOut) {
        loads.push(load(2000).start(backend)?);
    }
    pause(rng.u64(..200));
    inflict(rig, &faults, lasting)?;
    pause(rng.u64(..200));
    let sent = loads.into_iter().map(|load| Ok(load.stop()?.total())).sum::<Result<u64>>()?;

    let after = rig.at_rest()?;
    let grown = |term: fn(FlowCounts) -> u64| after.sum(term) - before.sum(term);
    assert!(grown(|flow| flow.offered) <= sent);
    wait_until("what counts as delivered", || {
        sinks.iter().map(Sink::total).sum::<u64>() >= grown(|flow| flow.delivered)
    })?;
    let mut received = 0;
    for sink in sinks {
        let arrived = sink.finish()?.all();
        assert_eq!((arrived.duplicates, arrived.damaged), (0, 0));
        received += arrived.received;
    }
    // The rest crossed the bridge, or met a dead link before the gateway. A batch in a device that goes may yet arrive.
    assert!(received + grown(|flow| flow.dropped) <= sent + BATCH as u64);
    Ok(())
}

#[test]
fn random_faults_under_load_leak_nothing() -> Result<()> {
    let seconds = setting("FLOODWAY_SOAK_SECONDS", 15)?;
    let seed = setting("FLOODWAY_SEED", 1)?;
    let rig = Setup { rates: ["20000/s", "unlimited"], ring: 4096, ..Setup::default() }.start(with_spare_queues()?)?;
    let mut rng = Rng::with_seed(seed);
    let start = Instant::now();
    let mut footprints = Vec::new();
    while footprints.len() < 4 || start.elapsed() < Duration::from_secs(seconds) {
        round(&rig, &mut rng).with_context(|| rig.gateway.process.log())?;
        footprints.push(footprint(&rig)?);
    }
    rig.assert_steers(2000)?;

    let halfway = footprints[footprints.len() / 2];
    let last = footprints[footprints.len() - 1];
    let account = rig.at_rest()?;
    let [offered, delivered, dropped] =
        [|flow: FlowCounts| flow.offered, |flow: FlowCounts| flow.delivered, |flow: FlowCounts| flow.dropped]
            .map(|term| account.sum(term));
    println!(
        "{} rounds: {offered} offered, {delivered} delivered, {dropped} dropped; pool {}",
        footprints.len(),
        account.0["pool"]
    );
    println!("(KiB resident, descriptors): first {:?}, halfway {halfway:?}, last {last:?}", footprints[0]);
    // The allowances are for sweeping's buffers, and for the sockets of added queues.
    assert!(last.0 < halfway.0 + 16 * 1024 && last.1 <= footprints[0].1 + 12);
    Ok(())
}
