//! The scripts for the kernel's pktgen. Those that need the module run in a guest, under `scripts/vm`.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use floodway_testbed::{GatewayProcess, NicPair, Process, TO_BACKEND, TO_TERMINALS, Testbed, output_of};
use serde_json::Value;

const BENCH: &str = env!("CARGO_BIN_EXE_floodway-bench");
const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/pktgen");
const TARGET: &str = "-i terminals0 -m 02:00:00:00:01:c8";

fn refusal(script: &str, options: &str) -> Result<String> {
    let output = Command::new(format!("{SCRIPTS}/{script}")).args(options.split_whitespace()).output()?;
    assert!(!output.status.success(), "{script} {options}");
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
fn no_script_has_a_default_target_or_takes_a_wrong_one() -> Result<()> {
    for script in ["one-flow", "many-terminals", "priority-mix", "bursts"] {
        for options in ["", TARGET, "-i terminals0 -d 192.0.2.200", "-d 192.0.2.200 -m 02:00:00:00:01:c8"] {
            assert!(refusal(script, options)?.contains("have no defaults"), "{script} {options}");
        }
    }
    for wrong in ["-d 192.0.2.256", "-d 2001:db8::1", "-m 02:00", "-n 0", "-r 1e6", "-p 9-8", "-p x", "-B tos", "-S me"]
    {
        let message = refusal("one-flow", &format!("{TARGET} -d 192.0.2.200 {wrong}"))?;
        assert!(message.starts_with(&format!("error: {} takes", &wrong[..2])), "{wrong}: {message}");
    }
    Ok(())
}

#[test]
#[ignore = "needs the pktgen module"]
fn what_each_script_sends_is_ranked_and_counted_and_without_the_module_they_say_so() -> Result<()> {
    let testbed = Testbed::on_nic_pairs([NicPair::Virtio, NicPair::OtherVirtio], 1500)?;
    let config = std::fs::read_to_string(format!("{SCRIPTS}/floodway.toml"))?;
    let config =
        config.replace("eth1", TO_TERMINALS).replace("eth2", TO_BACKEND) + "[pool]\nframes = 1024\nring = 1024";
    let gateway = GatewayProcess::start(Path::new(BENCH).with_file_name("floodway"), &testbed.gateway, &config)?;
    let send = |script: &str, options: &str| {
        let mut command = testbed.terminals.namespace.command(format!("{SCRIPTS}/{script}"));
        output_of(command.args(TARGET.split(' ')).args(options.split(' ')))
    };
    // For each class that the sink saw: its name, and how many were sent and delivered.
    let counted = |work: &dyn Fn() -> Result<u64>| {
        let mut sink = testbed.backend.namespace.command(BENCH);
        let mut sink = Process::spawn(sink.args(["sink", "--json", "--silence=3s", "-i", testbed.backend.interface]))?;
        sink.wait_until_ready(|sink| sink.log().contains("waiting"))?;
        gateway.account_at_rest(work()?)?;
        assert!(sink.wait()?.success(), "{}", sink.log());
        let report: Value = serde_json::from_str(sink.log().lines().last().unwrap())?;
        let mut classes = report["series"][0]["runs"][0]["classes"].as_array().unwrap().clone();
        classes.sort_by_key(|class| class["name"].to_string());
        for class in &classes {
            assert_eq!((&class["damaged"], &class["out_of_order"]), (&0.into(), &0.into()), "{report}");
            assert!((1.0..6e7).contains(&class["latency_us"]["p50"].as_f64().unwrap()), "{report}");
        }
        let row =
            |class: &Value| format!("{} {} {}", class["name"].as_str().unwrap(), class["sent"], class["delivered"]);
        anyhow::Ok(classes.iter().map(row).collect::<Vec<_>>())
    };

    // Appended, so that they start together and have source ports of their own.
    let all = counted(&|| {
        send("one-flow", "-a -d 192.0.2.200 -n 100 -w 5000000 -s 1514 -k")?;
        send("bursts", "-a -d 192.0.2.200 -n 96 -r 200")?;
        send("priority-mix", "-a -d 192.0.2.200 -n 200 -r 400 -B port")?;
        send("priority-mix", "-a -6 -d 2001:db8::c8 -n 300 -r 400")?;
        testbed.terminals.namespace.enter(|| std::fs::write("/proc/thread-self/net/pktgen/pgctrl", "start\n"))?;
        Ok(696)
    })?;
    let by_dscp = ["port-514-dscp-0 646 646", "port-514-dscp-26 27 27", "port-514-dscp-46 3 3"];
    assert_eq!(all, [&by_dscp[..], &["port-515-dscp-0 18 18", "port-516-dscp-0 2 2"]].concat());
    let account = gateway.account()?;
    assert_eq!(["urgent", "normal", "bulk"].map(|priority| account.receive(priority).delivered), [5, 45, 646]);

    gateway.run(&["pause"])?;
    let printed = send("many-terminals", "-d 192.0.2.200 -n 200 -r 1000 -T 4 -S 198.18.0.254")?;
    assert!(printed.starts_with("terminals: sent 200, "), "{printed}");
    let account = gateway.account_when(|account| account.receive("bulk").queued == 200)?;
    let terminals = account.0["backends"][0]["top_terminals"].as_array().unwrap();
    let among = ["198.18.0.254", "198.18.0.255", "198.18.1.0", "198.18.1.1"];
    assert!(terminals.len() > 1 && terminals.iter().all(|it| among.contains(&it["address"].as_str().unwrap())));

    // More than the pool holds.
    let overloaded = counted(&|| {
        gateway.run(&["discard", "bulk"])?;
        send("priority-mix", "-d 192.0.2.200 -n 1000 -r 1000")?;
        gateway.account_when(|account| account.sum(|flow| flow.offered) == 1896)?;
        gateway.run(&["resume"]).map(|_| 1896)
    })?;
    let bulk = gateway.account()?.receive("bulk").delivered - 646;
    assert!(bulk < 900 && overloaded[0].ends_with(&format!(" {bulk}")), "{overloaded:?}");
    assert_eq!(overloaded[1..], ["port-514-dscp-26 90 90", "port-514-dscp-46 10 10"]);

    output_of(Command::new("/run/busybox").args(["rmmod", "pktgen"]))?;
    let message = refusal("one-flow", &format!("{TARGET} -d 192.0.2.200"))?;
    assert!(message.contains("module is not loaded") && message.contains("floodway-bench"), "{message}");
    Ok(())
}
