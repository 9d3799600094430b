//! Changing a running gateway.

use crate::*;
use floodway_testbed::wait_until;
use nix::sys::signal::Signal;
use serde_json::Value;
use std::os::unix::fs::PermissionsExt;

fn rule_names(gateway: &GatewayProcess) -> Result<Vec<String>> {
    let rules: Vec<Value> = serde_json::from_str(&gateway.run(&["rule", "list", "--json"])?)?;
    Ok(rules.iter().filter_map(|rule| Some(rule["name"].as_str()?.to_owned())).collect())
}

/// The exit status and the message of a command that must fail.
fn refusal(gateway: &GatewayProcess, arguments: &[&str]) -> Result<(i32, String)> {
    let output = gateway.command().args(arguments).output()?;
    assert!(!output.status.success() && output.stdout.is_empty(), "{arguments:?} was not refused");
    Ok((output.status.code().unwrap(), String::from_utf8(output.stderr)?))
}

#[test]
fn a_thousand_edits_under_load_lose_nothing_and_none_is_seen_by_half() -> Result<()> {
    // Each version of the rule gives "urgent", by a key of another shape, and
    // a message that met one version's shapes with the other's keys or priorities would get neither.
    let rig = Rig::new(&config("unlimited", "[[priority]]\nname = 'torn'"))?;
    let versions = [
        ["{ offset = 0, text = 'ALARM' }", "{ port = 514 }"],
        ["{ contains = 'LARM', within = 5 }", "{ offset = 0, u8 = '65..=66' }"],
    ];
    rig.gateway.run(&["rule", "add", "rest", "bulk", "offset = 0, text = 'quiet'"])?;
    let endless = Load { duration: Duration::from_secs(300), ..load([urgent(), bulk()], 10_000, 3_000_000) };
    let background = endless.start(&rig.testbed.terminals)?;
    for edit in 0..1000 {
        rig.gateway.run(&[&["rule", "set", "alarm", "urgent"], &versions[edit % 2][..]].concat())?;
    }
    let sent = background.stop()?;
    rig.gateway.account_at_rest(sent.total())?;
    assert!(
        rig.gateway
            .run(&["rule", "list"])?
            .lines()
            .any(|line| line.starts_with("alarm") && line.contains(&sent.class(URGENT).to_string()))
    );
    let (account, received) = rig.reconcile(sent.total())?;
    assert_eq!((account.receive("urgent").offered, account.receive("torn").offered), (sent.class(URGENT), 0));
    assert_eq!(received.all().received, sent.total());
    Ok(())
}

#[test]
fn edits_take_their_place_and_are_saved_with_the_file_s_comments() -> Result<()> {
    let rig = Rig::new(&config("1000/s", ""))?;
    let gateway = &rig.gateway;
    let path = rig.gateway.config_path();
    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o640))?;
    gateway.run(&["rule", "add", "first", "urgent", "{ offset = 0, text = 'quiet' }", "--save"])?;
    gateway.run(&[
        "rule",
        "add",
        "a \"third\"",
        "bulk",
        "dscp = 46",
        "{ vlan = 7, not = true }",
        "--after",
        "alarm",
        "--save",
    ])?;
    gateway.run(&["rule", "add", "unsaved", "bulk", "port = 1"])?;
    assert_eq!(rule_names(gateway)?, ["unsaved", "first", "alarm", "a \"third\""]);
    rig.send(load([bulk()], 10_000, 5))?;
    assert_eq!(gateway.account_at_rest(5)?.receive("urgent").delivered, 5);

    gateway.run(&["rule", "set", "alarm", "bulk", "offset = 0, hex = '41 4c'", "--save"])?;
    gateway.run(&["rule", "remove", "first", "--save"])?;
    gateway.run(&["reload"])?;
    assert_eq!(rule_names(gateway)?, ["alarm", "a \"third\""]);
    rig.send(load([urgent()], 10_000, 5))?;
    assert_eq!(gateway.account_at_rest(10)?.receive("bulk").delivered, 5);
    assert!(
        std::fs::read_to_string(&path)?.contains("[[rule]] # raised by hand\nname = \"alarm\"\npriority = \"bulk\"")
    );
    assert_eq!(path.metadata()?.permissions().mode() & 0o777, 0o640);
    assert_eq!(path.with_file_name("control.sock").metadata()?.permissions().mode() & 0o777, 0o600);
    Ok(())
}

#[test]
fn a_bad_change_is_refused_and_the_old_rules_stay() -> Result<()> {
    let mut rig = Rig::new(&config("1000/s", ""))?;
    let saved = std::fs::read(rig.gateway.config_path())?;
    for (arguments, cause) in [
        (&["rule", "add", "x", "soon", "port = 1", "--save"][..], "no priority named \"soon\""),
        (&["rule", "add", "x", "bulk", "{ text = 'A' }"], "needs an `offset`"),
        (&["rule", "add", "x", "bulk", "nonsense"], "write a condition like"),
        (&["rule", "add", "alarm", "bulk", "port = 1"], "rule set"),
        (&["rule", "add", "x", "bulk", "port = 1", "--after", "y"], "no rule named \"y\""),
        (&["rule", "remove", "y"], "no rule named \"y\""),
        (&["rate", "5000"], "has no unit"),
        (&["pause", "--backend", "other"], "no backend named \"other\""),
        (&["discard", "all"], "no priority named \"all\""),
    ] {
        let (status, message) = refusal(&rig.gateway, arguments)?;
        assert!(status == 1 && message.contains(cause), "{arguments:?}: {status} {message}");
    }
    assert_eq!(std::fs::read(rig.gateway.config_path())?, saved);

    let more = "[[rule]]\nname = 'new'\npriority = 'urgent'\nmatch = [{ dscp = 46 }]\n";
    rig.gateway.rewrite_config(&config("fast", more))?;
    assert!(matches!(refusal(&rig.gateway, &["reload"])?, (78, message) if message.contains("floodway.toml:10:")));
    rig.gateway.rewrite_config(&config("1000/s", more).replace("[514]", "[515]"))?;
    assert!(matches!(refusal(&rig.gateway, &["reload"])?, (1, message) if message.contains("backend.udp_ports")));
    assert_eq!(rule_names(&rig.gateway)?, ["alarm"]);

    rig.gateway.rewrite_config(&config("7/s", more))?;
    rig.gateway.process.signal(Signal::SIGHUP)?;
    wait_until("the reload", || rig.gateway.stats().unwrap()["backends"][0]["rate"] == "7/s")?;
    assert_eq!(rule_names(&rig.gateway)?, ["alarm", "new"]);
    Ok(())
}

#[test]
fn pause_discard_rate_and_resume() -> Result<()> {
    let rig = Rig::new(&config("1/s", ""))?;
    rig.gateway.run(&["pause"])?;
    rig.send(load([urgent(), bulk()], 100_000, 2000))?;
    let held = rig.gateway.account_when(|account| account.sum(|flow| flow.queued) == 2000)?;
    assert_eq!(
        held.0["backends"][0]["top_terminals"][0],
        serde_json::json!({"address": "192.0.2.1", "priority": "urgent", "waiting": 1000})
    );
    assert!(rig.gateway.run(&["stats"])?.contains("paused"));
    assert_eq!(rig.gateway.run(&["discard", "bulk"])?, "1000 messages discarded\n");
    rig.gateway.run(&["rate", "10 Mbit/s"])?;
    assert_eq!(rig.sink.total(), 0);
    rig.gateway.run(&["resume"])?;
    let (account, received) = rig.reconcile(2000)?;
    assert_eq!((received.class(URGENT).received, account.dropped("bulk", "discarded")), (1000, 1000));
    Ok(())
}
