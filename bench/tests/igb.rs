//! `floodway-bench accept` on two igb NICs, in a guest under `scripts/vm`.

use anyhow::{Context, Result};
use floodway_testbed::{Namespace, NicPair, output_of};
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_floodway-bench");

/// Runs it on the interfaces `nic` and `peer` of a namespace that stands for the operator's host.
fn accept(host: &Namespace, options: &[&str]) -> Result<Value> {
    output_of(host.command("ethtool").args(["--set-channels", "nic", "combined", "4"]))?;
    let mut command = host.command(BENCH);
    let output = command.args(["accept", "nic", "peer", "--workers", "2", "--json"]).args(options).output()?;
    let report: Value = serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))?;
    assert_eq!(report["passed"], output.status.success());
    assert_eq!(report["gateway"]["driver"], "igb");
    Ok(report)
}

#[test]
#[ignore = "scripts/vm runs it"]
fn accept_passes_in_zero_copy() -> Result<()> {
    let host = Namespace::new()?;
    NicPair::IgbToIgb.move_nic(0, &host, "nic", 1500)?;
    NicPair::IgbToIgb.move_nic(1, &host, "peer", 1500)?;
    let report = accept(&host, &["--zero-copy"])?;
    assert!(report["passed"] == true, "{report:#}");
    assert!(report["mode"]["zero_copy"] == true && report["mode"]["workers"] == 2, "{report:#}");
    Ok(())
}

#[test]
#[ignore = "scripts/vm runs it"]
fn accept_fails_behind_a_switch_that_loses_long_frames() -> Result<()> {
    let host = Namespace::new()?;
    let switch = Namespace::new()?;
    switch.ip("link add name switch up type bridge mcast_snooping 0")?;
    for (pair, name) in [(NicPair::Igb, "nic"), (NicPair::OtherIgb, "peer")] {
        pair.move_nic(0, &host, name, 1500)?;
        // It sends an Ethernet header and a VLAN tag beyond that, so 1,400 bytes.
        pair.move_nic(1, &switch, &format!("to-{name}"), 1382)?;
        switch.ip(&format!("link set to-{name} master switch up"))?;
    }
    let report = accept(&host, &[])?;
    let mut checks = report["checks"].as_array().context("no checks")?.iter();
    let sizes = checks.find(|check| check["name"] == "sizes").context("no such check")?;
    let lost = "lost requests of 1401 to 1514 bytes; lost replies of 1401 to 1514 bytes";
    assert!(report["passed"] == false && sizes["result"] == "fail", "{report:#}");
    assert!(sizes["figures"].as_str().is_some_and(|figures| figures.ends_with(lost)), "{report:#}");
    Ok(())
}
