//! A spool that release 0.1.0 left after kill -9.
//!
//! `killed-0.1.0` has 3,000 messages of class 1 for a local backend, from the testbed's terminal to its gateway. That
//! release swept them in three batches and had delivered part of the first.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;

#[test]
fn a_released_spool_returns_whole_on_the_same_host_and_on_one_with_another_mac() -> Result<()> {
    for mac in [GATEWAY.mac_text().as_str(), "02:00:00:00:00:77"] {
        let testbed = Testbed::without_bridge()?;
        testbed.gateway.ip(&format!("link set {TO_TERMINALS} address {mac}"))?;
        let rig = Rig::start(testbed, |spool| {
            let released = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/outages/killed-0.1.0");
            output_of(std::process::Command::new("cp").args(["-r", released]).arg(spool)).expect("it can be copied");
            config("local = true", Some(spool), "")
        })?;
        let _listener = rig.listen(514)?;
        rig.assert_whole(1, 3000)?;
    }
    Ok(())
}
