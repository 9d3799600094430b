//! The peers do their work, and comparisons report it. Speeds are not judged here.

use std::process::Command;

use anyhow::Result;
use floodway_bench::cpus::Cpus;
use floodway_bench::peers::acl_sched::AclSched;
use floodway_bench::peers::floodway::RuleSource;
use floodway_bench::peers::{ForwarderConfig, Peer};
use floodway_testbed::{Load, Sink, TO_BACKEND, Testbed, TrafficClass, output_of};
use serde_json::Value;

fn bench(arguments: &str) -> Result<String> {
    output_of(Command::new(env!("CARGO_BIN_EXE_floodway-bench")).args(arguments.split(' ')))
}

#[test]
fn peers_forward_without_the_bridge() -> Result<()> {
    let setting = ForwarderConfig::new(Cpus::choose()?.forwarder, RuleSource::Preset("syslog"));
    for peer in [Peer::Bare, Peer::Testpmd] {
        let testbed = Testbed::new()?;
        testbed.gateway.ip(&format!("link set {TO_BACKEND} nomaster"))?;
        let sink = Sink::start(&testbed.backend)?;
        let forwarder = peer.start(&testbed, &setting)?;
        // Each wave fits in the rings, and together they go round them more than once.
        for wave in 1..=6 {
            Load { count: 1000, ..Load::new([TrafficClass::new(0, "status")]) }.run(&testbed.terminals)?;
            sink.wait_for(wave * 1000)?;
        }
        forwarder.stop()?;
        assert_eq!(sink.finish()?.all().faults(), 0, "{peer}");
    }
    Ok(())
}

#[test]
fn the_dpdk_harness_passes_its_own_check() -> Result<()> {
    let dpdk = AclSched::build()?;
    let cpu = Cpus::choose()?.load;
    for (priorities, backlog) in [(8, 0), (1, 4096)] {
        let result: Value = serde_json::from_str(&dpdk.run(cpu, 100, 5, priorities, backlog)?)?;
        assert!(result["messages_per_second"].as_f64() > Some(0.0), "{result}");
    }
    Ok(())
}

#[test]
fn a_light_load_is_reported_without_loss() -> Result<()> {
    let report = bench("compare wire --peers bare --preset sip --rate 2000 --duration 500ms --runs 1 --json")?;
    let bare = &serde_json::from_str::<Value>(&report)?["peers"][0];
    assert_eq!((&bare["name"], &bare["urgent_lost"]), (&"bare".into(), &0.into()), "{report}");
    assert!(bare["urgent_p50_us"]["median"].as_f64() > Some(0.0), "{report}");
    Ok(())
}

#[test]
fn bad_options_are_refused_by_name() {
    for option in ["--size 63", "--duration 1ms", "--cpus 0", "--cpus 0,99999", "--runs 0"] {
        let error = bench(&format!("compare wire {option}")).unwrap_err().to_string();
        let (_command, complaint) = error.split_once(" failed ").unwrap();
        assert!(complaint.contains(option.split(' ').next().unwrap()), "{error}");
    }
}

#[test]
fn every_comparison_runs_with_every_peer() -> Result<()> {
    let report: Value = serde_json::from_str(&bench("compare all --quick --runs 1 --json")?)?;
    let peers = report["wire --size=1518"]["peers"].as_array().expect("a row for each peer");
    assert_eq!(peers.len(), 5);
    assert!(peers.iter().all(|peer| peer["delivered_per_second"]["median"].as_f64() > Some(0.0)), "{report}");
    let pairs = report["engine"]["pairs"].as_array().expect("a row for each kind of work");
    assert_eq!(pairs.len(), 3);
    assert!(pairs.iter().all(|pair| pair["ratio"]["median"].as_f64() > Some(0.0)), "{report}");
    let kinds = report["long"]["kinds"].as_array().expect("a row for each kind of message");
    assert!(kinds.len() == 5 && kinds.iter().all(|kind| kind["ratio"]["median"].as_f64() > Some(0.0)), "{report}");
    for comparison in ["dns", "relay"] {
        let peers = report[comparison]["peers"].as_array().expect("a row for each peer");
        assert!(
            peers.len() == 2 && peers.iter().all(|peer| peer["per_second"]["median"].as_f64() > Some(0.0)),
            "{report}"
        );
    }
    check_storm(&report["storm dns"], 4, "answers_per_second");
    check_storm(&report["storm radius"], 2, "accounting_per_second");
    check_storm(&report["storm sip"], 2, "registrations_per_second");
    assert!(report["sweep"].is_object(), "{report}");
    Ok(())
}

/// Checks that floodway has its row, and that the server's answers reached the clients in each.
fn check_storm(report: &Value, rows: usize, answers: &str) {
    let peers = report["peers"].as_array().expect("a row for each peer");
    assert!(
        peers.len() == rows && peers[0]["name"] == "no gateway" && peers[1]["name"] == "floodway, auto",
        "{report}"
    );
    for peer in peers {
        assert!(peer["whole"][answers]["median"].as_f64() > Some(0.0), "{report}");
        assert!(peer["settled"][answers]["median"].is_f64(), "{report}");
    }
}

#[test]
fn every_feature_is_timed() -> Result<()> {
    let report: Value = serde_json::from_str(&bench("time --runs 1 --duration 100ms --pools 2 --json")?)?;
    let figures = report["figures"].as_array().expect("a row for each figure");
    assert!(figures.len() > 20 && figures.iter().all(|figure| figure["median"].is_f64()), "{report}");
    Ok(())
}

#[test]
fn the_engine_benchmark_passes_its_own_checks() -> Result<()> {
    for work in [
        "--rules 8192 --sources 4096",
        "--priorities 1 --backlog 4096",
        "--workers 2",
        "--rings",
        "--rings --backlog 1024 --workers 2",
        "--preset sip",
        "--preset dns --replies --auto",
    ] {
        let report: Value = serde_json::from_str(&bench(&format!("engine --duration 10ms --json {work}"))?)?;
        assert!(report["messages_per_second"].as_u64() > Some(0), "{report}");
    }
    Ok(())
}
