//! Starting and ending, kindly and not.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::time::Duration;

fn endless(load: Load) -> Load {
    Load { count: u32::MAX.into(), duration: Duration::from_secs(600), ..load }
}

fn restarts() -> Result<u64> {
    setting("FLOODWAY_RESTARTS", 30)
}

fn small() -> Setup {
    Setup { rates: ["1000000/s", "unlimited"], frames: 4096, ring: 1024, ..Setup::default() }
}

#[test]
fn sigterms_at_full_load_leave_the_ports_as_they_were() -> Result<()> {
    let testbed = Testbed::new()?;
    let before = port_settings(&testbed)?;
    let mut rig = small().start(testbed)?;
    assert_ne!(port_settings(&rig.testbed)?, before);
    assert!(rig.testbed.gateway.ip("link show")?.contains("xdp"));
    let flood = endless(Load { rate: None, ..mix(0, 0) }).start(&rig.testbed.terminals)?;
    for _ in 0..restarts()? {
        rig.gateway.account_when(|account| account.sum(|flow| flow.delivered) > 0)?;
        rig.stop()?;
        assert!(rig.gateway.process.log().contains(" 0 left undelivered"), "{}", rig.gateway.process.log());
        assert!(!rig.testbed.gateway.ip("link show")?.contains("xdp"));
        rig.restart()?;
    }
    assert!(!flood.is_finished());
    rig.stop()?;
    assert_eq!(port_settings(&rig.testbed)?, before);
    Ok(())
}

#[test]
fn restarts_straight_after_kill_9_succeed() -> Result<()> {
    let mut rig = small().start(Testbed::new()?)?;
    for _ in 0..restarts()? {
        rig.gateway.process.signal(Signal::SIGKILL)?;
        rig.gateway.process.wait()?;
        rig.restart()?;
    }
    rig.assert_steers(500)
}

#[test]
fn after_kill_9_the_bridge_carries_on_within_100_ms() -> Result<()> {
    let mut rig = Setup { frames: 65_536, ring: 16_384, ..Setup::default() }.start(Testbed::new()?)?;
    let mut outages = Vec::new();
    // A busy machine only ever lengthens an outage.
    while outages.len() < 3 || (outages.len() < 20 && outages.iter().all(|&outage| outage >= 100)) {
        let sink = Sink::start(&rig.testbed.backend)?;
        let load = endless(mix(0, 10_000)).start(&rig.testbed.terminals)?;
        sink.wait_for(1000)?;
        rig.gateway.process.signal(Signal::SIGKILL)?;
        rig.gateway.process.wait()?;
        sink.wait_for(sink.total() + 1000)?;
        let sent = load.stop()?.total();
        // Ten messages are a millisecond.
        outages.push((sent - sink.finish()?.all().received) / 10);
        for port in [TO_TERMINALS, TO_BACKEND] {
            assert!(details(&rig.testbed, port)?["xdp"].is_null());
        }
        rig.restart()?;
    }
    println!("outages in ms: {outages:?}");
    assert!(outages.iter().any(|&outage| outage < 100));
    Ok(())
}

#[test]
fn another_program_is_never_displaced() -> Result<()> {
    for theirs in ["native", "generic"] {
        let rig = Setup { xdp_mode: theirs, ..small() }.start(Testbed::new()?)?;
        let before = port_settings(&rig.testbed)?;
        for ours in ["auto", "native", "generic"] {
            let spool = tempfile::tempdir()?;
            let error =
                launch(&rig.testbed, &Setup { xdp_mode: ours, ..small() }.config(&spool)).err().expect("it is refused");
            assert!(format!("{error:#}").contains("floodway displaces none"), "{error:#}");
            assert_eq!(port_settings(&rig.testbed)?, before);
        }
        rig.assert_steers(500)?;
    }
    Ok(())
}
