//! What keeps the gateway from starting: one message with cause and remedy, and the host as it was.

use crate::*;
use floodway_testbed::BRIDGE;

/// Runs the gateway, behind `wrapper`, and checks how it refuses.
fn refuses(testbed: &Testbed, wrapper: &[&str], config: &str, status: i32, words: [&str; 2]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("floodway.toml");
    let made = folder.path().join("made");
    std::fs::write(
        &path,
        format!("{config}\nsweep = true\n[control]\nsocket = {:?}\n[sweep]\ndirectory = {made:?}", made.join("socket")),
    )?;
    let before = testbed.gateway.ip("-brief link show")?;
    let output =
        testbed.gateway.command("timeout").arg("20").args(wrapper).args([FLOODWAY, "run"]).arg(path).output()?;
    let message = String::from_utf8(output.stderr)?;
    assert!(message.starts_with("error: ") && words.iter().all(|word| message.contains(word)), "{message}");
    assert_eq!((output.status.code(), message.matches("error: ").count()), (Some(status), 1));
    assert!(!is_attached(testbed)? && !made.exists());
    assert_eq!(testbed.gateway.ip("-brief link show")?.lines().count(), before.lines().count());
    Ok(())
}

#[test]
fn a_wrong_config_or_missing_privileges() -> Result<()> {
    let testbed = Testbed::new()?;
    let good = config("1000/s", "");
    refuses(&testbed, &[], &config("1000", ""), 78, ["floodway.toml:10:8", "\"50000/s\""])?;
    refuses(&testbed, &[], &good.replace(TO_BACKEND, "eth9"), 1, ["no interface named \"eth9\"", TO_BACKEND])?;
    refuses(
        &testbed,
        &[],
        &good.replace("[[backend]]", "[workers]\ncpus = [900]\n[[backend]]"),
        1,
        ["CPU 900", "workers.cpus"],
    )?;
    refuses(&testbed, &["setpriv", "--bounding-set=-net_raw"], &good, 1, ["CAP_NET_RAW", "as root"])?;
    refuses(
        &testbed,
        &["prlimit", "--memlock=65536", "setpriv", "--bounding-set=-ipc_lock"],
        &good,
        1,
        ["limit is 64 KiB", "ulimit -l"],
    )
}

#[test]
fn a_bridge_that_is_not_plain() -> Result<()> {
    let testbed = Testbed::new()?;
    let good = config("1000/s", "");
    let ip = |arguments: &str| testbed.gateway.ip(arguments);
    ip(&format!("link set {BRIDGE} type bridge stp_state 1"))?;
    refuses(&testbed, &[], &good, 1, ["has STP on", "stp_state 0"])?;
    ip(&format!("link add third master {BRIDGE} type veth"))?;
    refuses(&testbed, &[], &good, 1, ["also has the port \"third\"", "ip link set third nomaster"])?;
    ip(&format!("link set {TO_BACKEND} nomaster"))?;
    refuses(
        &testbed,
        &[],
        &good,
        1,
        ["is not a port of the bridge", &format!("ip link set {TO_BACKEND} master {BRIDGE}")],
    )?;
    ip(&format!("link del {BRIDGE}"))?;
    refuses(&testbed, &[], &good, 1, ["not ports of a bridge", "ip link add br0"])
}
