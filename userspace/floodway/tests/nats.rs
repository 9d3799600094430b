//! The NATS backend, on real servers in the gateway's namespace.
#![cfg(feature = "nats")]

mod broker;

use anyhow::{Context, Result};
use async_nats::jetstream::stream;
use broker::*;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::collections::HashSet;
use std::net::UdpSocket;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};
use tempfile::TempDir;

const FLOODWAY: &str = env!("CARGO_BIN_EXE_floodway");

fn config(terminals: &str, backend: &str, spool: &Path) -> String {
    format!(
        r#"terminals = {{ {terminals} }}
        pool = {{ frames = 8192 }}
        sweep = {{ directory = {spool:?} }}
        priority = [{{ name = "urgent", sweep = true }}, {{ name = "bulk", sweep = true }}]
        rule = [{{ name = "alarm", priority = "urgent", match = [{{ offset = 0, text = "!" }}] }}]
        [[backend]]
        name = "stream"
        udp_ports = [514]
        in_flight = 64
        {backend}"#
    )
}

/// A gateway on the terminals' interface.
fn gateway(testbed: &Testbed, urls: &str, spool: &Path) -> Result<GatewayProcess> {
    let terminals = format!(r#"interface = "{TO_TERMINALS}", from = "any""#);
    GatewayProcess::start(FLOODWAY, &testbed.gateway, &config(&terminals, &format!("nats = {urls:?}"), spool))
}

/// Every payload differs, by its stamp. One in ten is urgent.
fn load(first_class: u8, rate: u64, seconds: u64) -> Load {
    let mix = [
        TrafficClass::new(first_class, "!"),
        TrafficClass { weight: 9, ..TrafficClass::new(first_class + 1, "status") },
    ];
    Load { rate: Some(rate), count: rate * seconds, to: Some(GATEWAY), ..Load::new(mix) }
}

fn account(gateway: &GatewayProcess) -> StatsSnapshot {
    StatsSnapshot::new(gateway.stats().unwrap()).unwrap()
}

fn wait_for_delivery(gateway: &GatewayProcess, count: u64) -> Result<()> {
    patiently(|| wait_until("delivery", || account(gateway).sum(|flow| flow.delivered) == count))
        .with_context(|| gateway.process.log())
}

fn assert_each_once(messages: &[async_nats::Message], sent: u64) {
    let distinct: HashSet<_> = messages.iter().map(|message| &message.payload).collect();
    assert_eq!((messages.len() as u64, distinct.len() as u64), (sent, sent));
}

#[test]
fn each_message_is_stored_once_though_the_server_is_killed_for_ten_seconds() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let first = server(&testbed.gateway, directory.path(), 0, "")?;
    create_stream(&testbed.gateway, URL, Default::default())?;
    let gateway = gateway(&testbed, URL, &directory.path().join("spool"))?;
    let load = load(0, 2000, 13).start(&testbed.terminals)?;
    wait_until("the first messages", || account(&gateway).receive("bulk").delivered > 2000)?;
    drop(first);
    std::thread::sleep(Duration::from_secs(10));
    let down = account(&gateway);
    assert!(down.receive("urgent").swept > 1000 && down.receive("bulk").swept > 9000);

    let _second = server(&testbed.gateway, directory.path(), 0, "")?;
    let sent = load.wait()?.total();
    wait_for_delivery(&gateway, sent)?;
    let messages = read_stream(&testbed.gateway, URL)?;
    assert_each_once(&messages, sent);
    let urgent = messages.iter().enumerate().filter(|(_, message)| message.subject.as_str() == "floodway.urgent");
    let (last, _) = urgent.take(down.receive("urgent").offered as usize).last().expect("urgent messages");
    let overtaking = (last as u64 + 1 - down.receive("urgent").offered) - down.receive("bulk").delivered;
    println!(
        "{overtaking} of {} waiting bulk messages went before the urgent backlog's end",
        down.receive("bulk").swept
    );
    assert!(overtaking <= 64, "only those that were in flight");
    Ok(())
}

#[test]
fn a_priority_that_the_broker_refuses_holds_up_no_other() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let _server = server(&testbed.gateway, directory.path(), 0, "")?;
    let create = |priority: &str| {
        let config = stream::Config {
            name: priority.into(),
            subjects: vec![format!("floodway.{priority}")],
            ..Default::default()
        };
        with_jetstream(&testbed.gateway, URL, async |js| Ok(js.create_stream(config).await.map(drop)?))
    };
    create("urgent")?;
    let gateway = gateway(&testbed, URL, &directory.path().join("spool"))?;
    load(0, 2000, 1).run(&testbed.terminals)?;
    wait_for_delivery(&gateway, 200)?;
    create("bulk")?;
    wait_for_delivery(&gateway, 2000)
}

#[test]
fn what_is_in_flight_at_a_stop_is_kept_and_stored_once() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let mut server = server(&testbed.gateway, directory.path(), 0, "")?;
    let spool = directory.path().join("spool");
    create_stream(&testbed.gateway, URL, Default::default())?;
    let mut first = gateway(&testbed, URL, &spool)?;
    load(0, 100, 1).run(&testbed.terminals)?;
    wait_for_delivery(&first, 100)?;
    // It stores what is in its socket when it goes on, and nobody hears of that.
    server.signal(Signal::SIGSTOP)?;
    load(0, 900, 1).run(&testbed.terminals)?;
    first.process.signal(Signal::SIGTERM)?;
    first.process.wait()?;
    assert!(first.process.log().contains("100 delivered, 900 in the spool"), "{}", first.process.log());
    server.signal(Signal::SIGCONT)?;
    wait_for_delivery(&gateway(&testbed, URL, &spool)?, 900)?;
    assert_each_once(&read_stream(&testbed.gateway, URL)?, 1000);
    Ok(())
}

#[test]
fn two_gateways_feed_a_stream_of_three_nodes_through_the_loss_of_its_leader() -> Result<()> {
    let sites = [Testbed::new()?, Testbed::new()?];
    let brokers = Namespace::new()?;
    let directory = TempDir::new()?;
    brokers.ip("address add 10.0.0.1/32 dev lo")?;
    for (at, site) in sites.iter().enumerate() {
        let near = 10 + at;
        site.gateway
            .ip(&format!("link add up0 up type veth peer name site{at} index 10{near} netns {}", brokers.path()))?;
        site.gateway.ip(&format!("address add 10.0.0.{near} peer 10.0.0.1 dev up0"))?;
        brokers.ip(&format!("link set site{at} up"))?;
        brokers.ip(&format!("route add 10.0.0.{near} dev site{at}"))?;
    }
    let node = |number: u16| {
        let routes = "routes: [\"nats://127.0.0.1:6220\", \"nats://127.0.0.1:6221\", \"nats://127.0.0.1:6222\"]";
        let cluster = format!("cluster {{ name: c, listen: 127.0.0.1:622{number}, no_advertise: true, {routes} }}");
        server(&brokers, directory.path(), number, &cluster)
    };
    let mut nodes = vec![node(0)?, node(1)?, node(2)?];
    let info = create_stream(&brokers, URL, stream::Config { num_replicas: 3, ..Default::default() })?;
    let leader: usize = info.cluster.and_then(|cluster| cluster.leader).context("a leader")?[1..].parse()?;
    let urls = [4222, 4223, 4224].map(|port| format!("nats://10.0.0.1:{port}"));
    let start = |at: usize| gateway(&sites[at], &urls.join(","), &directory.path().join(format!("spool{at}")));
    let gateways = [start(0)?, start(1)?];
    let loads = [load(0, 1000, 5).start(&sites[0].terminals)?, load(2, 1000, 5).start(&sites[1].terminals)?];
    wait_until("the first messages", || {
        gateways.iter().all(|gateway| account(gateway).receive("bulk").delivered > 500)
    })?;
    drop(nodes.remove(leader));
    for (load, gateway) in loads.into_iter().zip(&gateways) {
        wait_for_delivery(gateway, load.wait()?.total())?;
    }
    // The cluster may put the reader's consumer on any node, a dead one too.
    nodes.push(node(leader as u16)?);
    assert_each_once(&read_stream(&brokers, &urls[(leader + 1) % 3])?, 10_000);
    Ok(())
}

#[test]
fn messages_wait_for_their_stream_and_carry_their_terminal_and_time() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let began = SystemTime::now();
    let _server = server(&testbed.gateway, directory.path(), 0, "")?;
    let mut gateway = gateway(&testbed, URL, &directory.path().join("spool"))?;
    let client = testbed.terminals.namespace.enter(|| UdpSocket::bind((TERMINAL.v6, 0)))?;
    // Equal payloads are separate messages. The last is more than the stream takes.
    for len in [5; 100].into_iter().chain([8192, 20_000]) {
        client.send_to(&vec![b'x'; len], (GATEWAY.v6, 514))?;
    }
    gateway.process.wait_until_ready(|process| process.log().contains("has no stream"))?;
    create_stream(&testbed.gateway, URL, stream::Config { max_message_size: 10_000, ..Default::default() })?;
    wait_for_delivery(&gateway, 101)?;
    wait_until("the refusal", || account(&gateway).dropped("bulk", "send_failed") == 1)?;
    let messages = read_stream(&testbed.gateway, URL)?;
    assert_eq!(messages.iter().map(|message| message.payload.len()).sum::<usize>(), 500 + 8192);
    for message in messages {
        let header = |name| message.headers.as_ref().and_then(|headers| headers.get(name)).context(name);
        assert_eq!(header("Floodway-Terminal")?.as_str(), client.local_addr()?.to_string());
        assert!((began..SystemTime::now()).contains(&humantime::parse_rfc3339(header("Floodway-Arrived")?.as_str())?));
    }
    Ok(())
}

#[test]
fn the_doctor_finds_what_would_stop_the_gateway_or_its_messages() -> Result<()> {
    let namespace = Namespace::new()?;
    let directory = TempDir::new()?;
    let [path, socket, spool] = ["floodway.toml", "socket", "spool"].map(|name| directory.path().join(name));
    let finds = |more: &str, status, topic: &str, words: &str| -> Result<()> {
        let control = format!("[control]\nsocket = {socket:?}\nmetrics = '127.0.0.1:9464'");
        std::fs::write(
            &path,
            config("listen = '127.0.0.1:514'", &format!("nats = {URL:?}\n{more}\n{control}"), &spool),
        )?;
        let output = namespace.command(FLOODWAY).arg("doctor").arg(&path).output()?;
        let found = |line: &str| line.starts_with(topic) && line.contains(words);
        assert!(
            output.status.code() == Some(status) && str::from_utf8(&output.stdout)?.lines().any(found),
            "{output:?}"
        );
        Ok(())
    };
    finds("", 0, "stream broker", "cannot be reached")?;
    let _server = server(&namespace, directory.path(), 0, "")?;
    finds("", 0, "stream broker", "nats stream add --subjects 'floodway.bulk,floodway.urgent'")?;
    create_stream(&namespace, URL, stream::Config::default())?;
    finds("", 0, "stream broker", "stores every subject, in [\"log\"]")?;
    finds("credentials = '/dev/null/log.creds'", 1, "stream broker", "cannot read /dev/null/log.creds")?;
    let _daemon = namespace.enter(|| UdpSocket::bind("0.0.0.0:514"))?;
    finds("", 1, "UDP ports", "in use")?;
    let _exporter = namespace.enter(|| std::net::TcpListener::bind("127.0.0.1:9464"))?;
    finds("", 1, "metrics", "in use")?;
    assert!(read_stream(&namespace, URL)?.is_empty());
    Ok(())
}

#[test]
fn logins_and_tls_work_and_secrets_are_never_shown() -> Result<()> {
    let namespace = Namespace::new()?;
    let directory = TempDir::new()?;
    let user = nkeys::KeyPair::new_user();
    let [certificate, key, seed] = ["cert.pem", "key.pem", "user.nk"].map(|name| directory.path().join(name));
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    output_of(Command::new("openssl").args(request.split(' ')).arg("-out").arg(&certificate).arg("-keyout").arg(&key))?;
    std::fs::write(&seed, user.seed()?)?;
    let tls =
        format!("tls {{ cert_file: {certificate:?}, key_file: {key:?}, ca_file: {certificate:?}, verify: true }}");
    let users = format!("users: [{{ user: ann, password: \"hunter2@x\" }}, {{ nkey: {} }}]", user.public_key());
    let _tls = server(&namespace, directory.path(), 0, &format!("{tls}\nauthorization {{ {users} }}"))?;
    let _plain = server(&namespace, directory.path(), 1, "authorization { token: hunter2 }")?;
    let identity = format!("tls_cert = {certificate:?}\ntls_key = {key:?}");
    let trust = format!("{identity}\ntls_ca = {certificate:?}");
    for (backend, outcome) in [
        (format!("nats = 'tls://ann:hunter2%40x@127.0.0.1'\n{trust}"), "connected to NATS"),
        (format!("nats = 'tls://127.0.0.1'\ncredentials = {seed:?}\n{trust}"), "connected to NATS"),
        ("nats = 'nats://hunter2@127.0.0.1:4223'".into(), "connected to NATS"),
        (format!("nats = 'tls://ann:hunter2@127.0.0.1'\n{trust}"), "authorization violation"),
        (format!("nats = 'tls://ann:hunter2%40x@127.0.0.1'\n{identity}"), "certificate"),
    ] {
        let config = config("listen = '127.0.0.1:514'", &backend, &directory.path().join("spool"));
        let mut gateway = GatewayProcess::start(FLOODWAY, &namespace, &config)?;
        gateway.process.wait_until_ready(|process| process.log().contains(outcome))?;
        let checked = output_of(gateway.command().arg("check").arg(gateway.config_path()))?;
        let shown =
            format!("{checked} {} {} {:?}", gateway.process.log(), gateway.stats()?, floodway::Config::parse(&config)?);
        assert!(!shown.contains("hunter2") && !shown.contains(&user.seed()?), "{shown}");
    }
    for mistake in [
        "nats = 'http://a:hunter2@b'",
        "nats = 'a:hunter2@b'",
        "nats = nats://a:hunter2@b",
        "local = 'nats://hunter2@b'",
    ] {
        let error =
            floodway::Config::parse(&config("listen = '127.0.0.1:514'", mistake, Path::new("spool"))).unwrap_err();
        assert!(!error.to_string().contains("hunter2"), "{error}");
    }
    Ok(())
}

#[test]
fn one_socket_s_messages_are_all_stored_though_two_workers_receive_them() -> Result<()> {
    let testbed = Testbed::with_links(LinkOptions { queues: 2, ..LinkOptions::default() }, LinkOptions::default())?;
    let directory = TempDir::new()?;
    let qdisc = ["qdisc", "add", "dev", testbed.terminals.interface, "root", "pfifo", "limit", "1000000"];
    output_of(testbed.terminals.namespace.command("tc").args(qdisc))?;
    let _server = server(&testbed.gateway, directory.path(), 0, "")?;
    create_stream(&testbed.gateway, URL, Default::default())?;
    let terminals = format!(r#"interface = "{TO_TERMINALS}", from = "any""#);
    let backend = format!("nats = {URL:?}\n[workers]\ncpus = [0, 1]");
    let text = config(&terminals, &backend, &directory.path().join("spool"))
        .replace("frames = 8192", "frames = 65536, ring = 65536");
    let mut gateway =
        GatewayProcess::start(FLOODWAY, &testbed.gateway, &text.replace("in_flight = 64", "in_flight = 4096"))?;
    // The broker would take the cores from the workers.
    gateway.run(&["pause"])?;
    let mut sent = 0;
    // Both workers then work through a full ring at the same time.
    for _ in 0..10 {
        gateway.process.signal(Signal::SIGSTOP)?;
        for queue in 0..2 {
            sent += Load { queue: Some(queue), count: 30_000, ..load(0, 500_000, 1) }.run(&testbed.terminals)?.total();
        }
        gateway.process.signal(Signal::SIGCONT)?;
        gateway.account_when(|account| account.sum(|flow| flow.offered) == sent)?;
    }
    let account = gateway.account()?;
    gateway.run(&["resume"])?;
    let kept = sent - account.sum(|flow| flow.dropped);
    wait_for_delivery(&gateway, kept)?;
    let stored =
        with_jetstream(&testbed.gateway, URL, async |js| Ok(js.get_stream("log").await?.cached_info().state.messages))?;
    assert_eq!(stored, kept);
    Ok(())
}

#[test]
fn what_arrives_during_a_stop_is_kept() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let mut server = server(&testbed.gateway, directory.path(), 0, "")?;
    let spool = directory.path().join("spool");
    create_stream(&testbed.gateway, URL, Default::default())?;
    let mut first = gateway(&testbed, URL, &spool)?;
    load(0, 100, 1).run(&testbed.terminals)?;
    wait_for_delivery(&first, 100)?;
    // Messages in flight make the stop take its three seconds.
    server.signal(Signal::SIGSTOP)?;
    Load { count: 100, ..load(0, 10_000, 1) }.run(&testbed.terminals)?;
    first.account_when(|account| account.sum(|flow| flow.offered) == 200)?;
    first.process.signal(Signal::SIGTERM)?;
    first.process.wait_until_ready(|process| process.log().contains("stopping"))?;
    std::thread::sleep(Duration::from_millis(200));
    Load { count: 2000, ..load(0, 10_000, 1) }.run(&testbed.terminals)?;
    first.process.wait()?;
    server.signal(Signal::SIGCONT)?;
    let second = gateway(&testbed, URL, &spool)?;
    second.account_when(|account| account.is_at_rest() && account.sum(|flow| flow.swept) == 0)?;
    assert_each_once(&read_stream(&testbed.gateway, URL)?, 2200);
    Ok(())
}

#[test]
fn the_backend_is_down_while_the_broker_is_away_or_has_no_stream() -> Result<()> {
    let testbed = Testbed::new()?;
    let directory = TempDir::new()?;
    let gateway = gateway(&testbed, URL, &directory.path().join("spool"))?;
    let is_down = |words: &'static str| {
        gateway.account_when(move |account| {
            account.0["backends"][0]["down_reason"].as_str().is_some_and(|it| it.contains(words))
        })
    };
    is_down("cannot be reached")?;
    let _server = server(&testbed.gateway, directory.path(), 0, "")?;
    Load { count: 10, ..load(0, 1000, 1) }.run(&testbed.terminals)?;
    is_down("no stream")?;
    create_stream(&testbed.gateway, URL, Default::default())?;
    gateway.account_when(|account| account.0["backends"][0]["up"] == true).map(drop)
}
