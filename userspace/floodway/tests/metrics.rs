//! The metrics port, the alert rules and the dashboard, with a real Prometheus in the gateway's namespace.

mod appliance;

use anyhow::{Context, Result};
use appliance::{FLOODWAY, lines, syslog};
use floodway_testbed::*;
use serde_json::Value;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::Duration;
use tempfile::TempDir;

const ADDRESS: &str = "127.0.0.1:9464";
const SCRAPE: &[u8] = b"GET /metrics HTTP/1.1\r\nHost: floodway\r\n\r\n";
const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/prometheus/alerts.yml");
/// A backend's name that would end a label, if it were not kept as text.
const NAME: &str = r#"a"} 1 \n{é"#;

struct Rig {
    gateway: Process,
    testbed: Testbed,
    directory: TempDir,
}

impl Rig {
    fn spawn(testbed: Testbed, address: &str, more_backends: &str) -> Result<Self> {
        let directory = TempDir::new()?;
        let config = configure(&directory, address, more_backends)?;
        let gateway = Process::spawn(testbed.gateway.command(FLOODWAY).arg("run").arg(config))?;
        Ok(Self { gateway, testbed, directory })
    }

    fn start() -> Result<Self> {
        Self::with("")
    }

    fn with(more_backends: &str) -> Result<Self> {
        let mut rig = Self::spawn(Testbed::new()?, ADDRESS, more_backends)?;
        wait_until("the metrics", || rig.ask(SCRAPE).is_ok() || rig.gateway.ensure_running().is_err())?;
        rig.gateway.ensure_running()?;
        Ok(rig)
    }

    fn floodway(&self, arguments: &[&str]) -> Result<String> {
        output_of(Command::new(FLOODWAY).env("FLOODWAY_SOCKET", self.directory.path().join("socket")).args(arguments))
    }

    fn connect(&self) -> Result<TcpStream> {
        let stream = self.testbed.gateway.enter(|| TcpStream::connect(ADDRESS))?;
        stream.set_read_timeout(Some(Duration::from_secs(20)))?;
        Ok(stream)
    }

    fn ask(&self, request: &[u8]) -> Result<String> {
        let mut stream = self.connect()?;
        let mut response = String::new();
        stream.write_all(request)?;
        stream.read_to_string(&mut response)?;
        Ok(response)
    }

    /// The series that Prometheus finds.
    fn query(&self, query: &str) -> Result<Vec<Value>> {
        let arguments = ["query", "instant", "--format=json", "http://127.0.0.1:9090", query];
        Ok(serde_json::from_str(&output_of(self.testbed.gateway.command("promtool").args(arguments))?)?)
    }

    fn wait_for(&self, query: &str) -> Result<()> {
        wait_until(query, || self.query(query).is_ok_and(|found| !found.is_empty()))
    }
}

fn configure(directory: &TempDir, address: &str, more_backends: &str) -> Result<std::path::PathBuf> {
    let path = directory.path().join("floodway.toml");
    let socket = directory.path().join("socket");
    let config = syslog(FLOODWAY, directory.path(), "2000/s")?.replace("\"syslog\"", &format!("'{NAME}'"));
    let config = config.replace("name = \"critical\"\nsweep = true", "name = \"critical\"\nmax_age = \"1s\"");
    std::fs::write(&path, format!("{config}{more_backends}\n[control]\nsocket = {socket:?}\nmetrics = {address:?}\n"))?;
    Ok(path)
}

fn metrics_named_in(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').filter(|word| word.starts_with("floodway_"))
}

#[test]
fn prometheus_scrapes_an_overloaded_gateway_and_raises_the_alert() -> Result<()> {
    let rig = Rig::start()?;
    let settings = rig.directory.path().join("prometheus.yml");
    let data = rig.directory.path().join("data");
    let job = format!("{{ job_name: floodway, static_configs: [{{ targets: ['{ADDRESS}'] }}] }}");
    let global = "{ scrape_interval: 1s, evaluation_interval: 1s }";
    std::fs::write(&settings, format!("global: {global}\nrule_files: [{ALERTS:?}]\nscrape_configs: [{job}]\n"))?;
    let mut prometheus = rig.testbed.gateway.command("prometheus");
    prometheus.arg("--web.listen-address=127.0.0.1:9090").arg("--config.file").arg(settings);
    let _prometheus = Process::spawn(prometheus.arg("--storage.tsdb.path").arg(data))?;

    let load = lines(10_000, 300_000).start(&rig.testbed.terminals)?;
    rig.wait_for("rate(floodway_messages_swept{priority='debug'}[1m]) > 0 and on () floodway_spool_size_bytes > 0")?;
    // Paused, the critical messages outlive their `max_age`.
    rig.floodway(&["pause"])?;
    rig.wait_for("ALERTS{alertname='FloodwayDropsMostUrgent', alertstate='firing', priority='critical'}")?;
    rig.wait_for("ALERTS{alertname='FloodwayPaused'}")?;
    let sent = load.stop()?.total();

    // Prometheus has the whole account, it balances, and it agrees with the sender and with `stats`.
    rig.wait_for(&format!(
        "sum(floodway_messages_offered_total) + sum(floodway_kernel_dropped_messages_total) == {sent}"
    ))?;
    let rest = "floodway_messages_delivered_total + floodway_messages_queued + floodway_messages_swept";
    let balance =
        format!("floodway_messages_offered_total == {rest} + sum without (reason) (floodway_messages_dropped_total)");
    let balanced = rig.query(&balance)?;
    assert_eq!(balanced.len(), 10);
    assert!(balanced.iter().all(|series| series["metric"]["backend"] == NAME), "{balanced:?}");
    let delivered =
        StatsSnapshot::new(serde_json::from_str(&rig.floodway(&["stats", "--json"])?)?)?.sum(|flow| flow.delivered);
    rig.wait_for(&format!("sum(floodway_wait_seconds_bucket{{le='+Inf'}}) == {delivered}"))?;
    let median = |of| {
        format!("sum(histogram_quantile(0.5, floodway_wait_seconds_bucket{{priority='{of}', direction='receive'}}))")
    };
    rig.wait_for(&format!("{} < {}", median("critical"), median("debug")))?;

    rig.floodway(&["rate", "auto"])?;
    rig.wait_for("floodway_pace_limited == 0 and floodway_pace_unanswered == 0")?;

    let dashboard = include_str!("../../../packaging/grafana/dashboard.json");
    for panel in serde_json::from_str::<Value>(dashboard)?["panels"].as_array().context("no panels")? {
        for target in panel["targets"].as_array().context("no targets")? {
            let variables =
                [("$instance", ".*"), ("$backend", ".*"), ("$direction", "receive"), ("$__rate_interval", "1m")];
            let query = target["expr"].as_str().context("no query")?.to_owned();
            rig.wait_for(&variables.iter().fold(query, |query, (name, value)| query.replace(name, value)))?;
        }
    }
    Ok(())
}

#[test]
fn promtool_accepts_the_metrics_and_rules_and_the_manual_lists_them() -> Result<()> {
    let servers = "servers = ['udp://192.0.2.200']\nsource = 'terminal'\nrate = 'auto'";
    let rig = Rig::with(&format!("[[backend]]\nname = 'siem'\npreset = 'syslog'\nudp_ports = [601]\n{servers}"))?;
    let response = rig.ask(SCRAPE)?;
    let path = rig.directory.path().join("page");
    let page = response.split_once("\r\n\r\n").context("no body")?.1;
    std::fs::write(&path, page)?;
    output_of(Command::new("promtool").args(["check", "metrics"]).stdin(std::fs::File::open(path)?))?;
    output_of(Command::new("promtool").args(["check", "rules", ALERTS]))?;

    let manual = include_str!("../../../docs/monitoring.md");
    let alerts = std::fs::read_to_string(ALERTS)?;
    for name in metrics_named_in(&alerts).chain(metrics_named_in(manual)) {
        assert!(metrics_named_in(page).any(|served| served == name), "{name} is not served");
    }
    for name in page.lines().filter(|line| line.starts_with("# TYPE")).flat_map(metrics_named_in) {
        assert!(metrics_named_in(manual).any(|listed| listed == name), "{name} is not in the manual");
    }
    Ok(())
}

#[test]
fn bad_and_slow_clients_are_sent_away_while_traffic_flows() -> Result<()> {
    let rig = Rig::start()?;
    let mut endless = b"GET /metrics HTTP/1.1\r\nCookie: ".to_vec();
    endless.resize(8 << 10, b'a');
    let post = b"POST /metrics HTTP/1.1\r\n\r\n";
    let elsewhere = b"GET / HTTP/1.1\r\n\r\n";
    for (request, status) in [(&endless[..], 431), (post, 405), (elsewhere, 404), (b"\x16\x03\x01\0", 400)] {
        assert!(rig.ask(request)?.starts_with(&format!("HTTP/1.1 {status} ")), "{status}");
    }

    let mut slow = rig.connect()?;
    slow.write_all(b"GET /metrics?")?;
    let silent = (0..10).map(|_| rig.connect()).collect::<Result<Vec<_>>>()?;
    let sink = Sink::start(&rig.testbed.backend)?;
    sink.wait_for(lines(1_000, 200).run(&rig.testbed.terminals)?.total())?;
    wait_until("a trickle to be cut off", || slow.write_all(b"a").is_err())?;
    assert!(rig.ask(SCRAPE)?.starts_with("HTTP/1.1 200 "));
    assert_eq!((&silent[0]).read(&mut [0])?, 0);

    configure(&rig.directory, "127.0.0.1:9465", "")?;
    let refusal = rig.floodway(&["reload"]).unwrap_err().to_string();
    assert!(refusal.contains("control.metrics has changed, which takes a restart"), "{refusal}");
    Ok(())
}

#[test]
fn a_port_that_is_taken_or_misspelt_fails_before_anything_starts() -> Result<()> {
    for (address, status, advice) in [(ADDRESS, 1, "choose another `control.metrics`"), ("9464", 78, ADDRESS)] {
        let testbed = Testbed::new()?;
        let _taken = testbed.gateway.enter(|| TcpListener::bind(ADDRESS))?;
        let mut rig = Rig::spawn(testbed, address, "")?;
        assert_eq!(rig.gateway.wait()?.code(), Some(status));
        let log = rig.gateway.log();
        assert!(log.starts_with("error: ") && log.contains(advice), "{log}");
        assert!(!rig.directory.path().join("spool").exists());
    }
    Ok(())
}
