//! Busy polling, which older kernels allow only once a socket has received something.

use super::checks::*;
use crate::rig::*;
use anyhow::{Context, Result};
use floodway_testbed::NicPair::*;
use floodway_testbed::*;

/// In nanoseconds. An emulated worker is too slow to come before floodway's own timeout. An operator's is left alone.
pub const LONG_FLUSH_TIMEOUT: u32 = 20_000_000;

/// Sets it on the terminals' port.
pub fn set_flush_timeout(testbed: &Testbed, nanoseconds: u32) -> Result<()> {
    let script = format!("echo {nanoseconds} >/sys/class/net/{TO_TERMINALS}/gro_flush_timeout");
    output_of(testbed.gateway.command("sh").args(["-c", &script])).map(drop)
}

fn busy_polled(rig: &Rig) -> Result<u64> {
    let counters = run(&rig.testbed.gateway, "cat /proc/net/netstat")?;
    let mut lines = counters.lines().map(str::split_whitespace);
    let mut pairs = lines.next().into_iter().flatten().zip(lines.next().into_iter().flatten());
    Ok(pairs.find(|&(name, _)| name == "BusyPollRxPackets").context("no such counter")?.1.parse()?)
}

/// Checks which ports are polled, after traffic both ways and with the long timeout set.
pub fn assert_busy_polls(rig: &Rig, ports: [bool; 2]) -> Result<()> {
    for (port, is_polled) in ports.into_iter().enumerate() {
        rig.port_when(port, "busy_polling", is_polled)?;
    }
    if ports.contains(&true) {
        // A frame is counted only if it comes while the worker still spins for the one before.
        let burst = || Load { batch: 1, ..mix(200, 50_000) }.run(&rig.testbed.terminals);
        wait_until("a frame to be polled", || burst().is_ok() && busy_polled(rig).is_ok_and(|frames| frames > 0))?;
        rig.at_rest()?;
    } else {
        assert_eq!(busy_polled(rig)?, 0);
    }

    let settings = port_settings(&rig.testbed)?;
    let deferrals = [LONG_FLUSH_TIMEOUT, 50_000].map(|timeout| settings.contains(&format!("\n2\n{timeout}\n")));
    assert_eq!(deferrals, ports, "{settings}");
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn it_starts_once_traffic_has_flowed_and_only_where_the_driver_allows_it() -> Result<()> {
    // igb names no NAPI instance on these kernels.
    let testbed = Testbed::on_nic_pairs([CopyOnlyVirtio, Igb], 1500)?;
    set_flush_timeout(&testbed, LONG_FLUSH_TIMEOUT)?;
    let before = port_settings(&testbed)?;
    let mut rig = small().start(testbed)?;
    assert_modes(&rig, [("native", false); 2])?;
    wait_for_the_bridge(&rig)?;
    rig.port_when(0, "busy_polling", false)?;

    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_all_ranked(&rig, terminals, backend)?;
    assert_all_ranked(&rig, backend, terminals)?;
    assert_busy_polls(&rig, [true, false])?;
    rig.stop()?;
    assert_eq!(port_settings(&rig.testbed)?, before);
    Ok(())
}
