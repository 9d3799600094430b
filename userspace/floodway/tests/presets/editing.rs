//! Editing one backend's rules in a running gateway, and saving that.

use anyhow::Result;
use floodway::{Config, RuleHits};
use floodway_testbed::{GatewayProcess, LinkOptions, Load, Sink, TO_BACKEND, TO_TERMINALS, Testbed, TrafficClass};

const FLOODWAY: &str = env!("CARGO_BIN_EXE_floodway");

fn backend(keys: &str) -> String {
    format!("[[backend]] # keep this\ninterface = '{TO_BACKEND}'\nrate = '100k/s'\n{keys}\n")
}

fn start(testbed: &Testbed, tables: &[String]) -> Result<GatewayProcess> {
    let terminals = format!("terminals = {{ interface = '{TO_TERMINALS}', from = ['any'] }}\n");
    GatewayProcess::start(FLOODWAY, &testbed.gateway, &(terminals + &tables.concat()))
}

fn edit(gateway: &GatewayProcess, words: &str) -> Result<String> {
    gateway.run(&Vec::from_iter(["rule"].into_iter().chain(words.split(' '))))
}

/// The first two rules in force for each backend, which must be those in the file too.
fn first_rules(gateway: &GatewayProcess) -> Result<Vec<String>> {
    let saved = Config::load(gateway.config_path())?;
    let mut all = Vec::new();
    for (at, backend) in saved.settings.backends.iter().enumerate() {
        let rules: Vec<RuleHits> =
            serde_json::from_str(&edit(gateway, &format!("list --json --backend {}", backend.name))?)?;
        let names: Vec<String> = rules.into_iter().filter_map(|rule| rule.name).collect();
        assert!(saved.rules.of(at).list().iter().map(|rule| &rule.name).eq(&names), "{names:?}");
        all.push(names[..names.len().min(2)].join(" "));
    }
    Ok(all)
}

#[test]
fn an_edit_reaches_only_its_backend_and_is_saved_under_it() -> Result<()> {
    let testbed = Testbed::new()?;
    let tables = [
        backend("preset = 'dns'"),
        backend("name = 'a'\nudp_ports = [1]"),
        backend("name = 'b'\nudp_ports = [2]"),
        backend("name = 'c'\nudp_ports = [3]\n[[backend.priority]]\nname = 'p'"),
        backend("preset = 'radius'"),
        "[[priority]]\nname = 'top'\n".into(),
    ];
    let gateway = start(&testbed, &tables)?;
    for words in [
        "add zone drop dns_zone='victim.example' --backend dns",
        "add any junk dns_type='ANY' --after zone --backend radius",
        "add txt junk dns_type='TXT' --after zone --backend dns",
        "set zone junk dns_zone='victim.example' --backend dns",
        "add stop drop radius_attribute=40,u32=2 --backend radius",
        "add own p port=3 --backend c",
        "add mine top port=2 --backend b",
        "add shared top dscp=46",
    ] {
        assert_eq!(edit(&gateway, &format!("{words} --save")).is_err(), words.starts_with("add any"), "{words}");
    }
    assert_eq!(first_rules(&gateway)?, ["zone txt", "shared", "mine", "own", "stop status-server"]);
    let listed = edit(&gateway, "list")?;
    assert!(
        listed.contains("radius:\n")
            && listed.contains("(drop)")
            && listed.contains("{ radius_attribute = 40, u32 = 2 }")
    );

    for words in ["remove mine --backend b", "remove stop --backend radius", "remove own --backend c"] {
        edit(&gateway, &format!("{words} --save"))?;
    }
    gateway.run(&["reload"])?;
    assert_eq!(first_rules(&gateway)?, ["zone txt", "shared", "", "", "status-server accept-reject"]);
    assert_eq!(std::fs::read_to_string(gateway.config_path())?.matches("# keep this").count(), 5);

    let refusal = edit(&gateway, "remove query --backend dns --save").unwrap_err().to_string();
    assert!(refusal.contains("is in the preset"), "{refusal}");
    edit(&gateway, "remove query --backend dns")?;
    assert!(gateway.run(&["discard", "junk", "--backend", "radius"]).unwrap_err().to_string().contains("heartbeat"));
    Ok(())
}

#[test]
fn an_edit_that_could_mean_two_things_is_refused() -> Result<()> {
    let testbed = Testbed::new()?;
    let gateway = start(&testbed, &[backend("preset = 'dns'"), backend("preset = 'sip'")])?;
    assert!(edit(&gateway, "add r drop port=1").unwrap_err().to_string().contains("with --backend"));
    drop(gateway);

    let shared = "[[priority]]\nname = 'p'\n[[rule]]\nname = 's'\npriority = 'p'\nmatch = [{ dscp = 1 }]\n".into();
    let gateway =
        start(&testbed, &[backend("name = 'a'\nudp_ports = [1]"), backend("name = 'b'\nudp_ports = [2]"), shared])?;
    assert!(
        edit(&gateway, "add r drop port=1 --backend a").unwrap_err().to_string().contains("shares the top-level rules")
    );
    Ok(())
}

#[test]
fn a_saved_edit_reaches_no_other_backend_than_it_does_in_the_gateway() -> Result<()> {
    let testbed = Testbed::new()?;
    let [a, b] = [backend("name = 'a'\nudp_ports = [1]"), backend("name = 'b'\nudp_ports = [2]")];
    let gateway = start(&testbed, &[a, b, "[[backend.priority]]\nname = 'own'\n[[priority]]\nname = 'p'\n".into()])?;
    edit(&gateway, "add x drop port=1 --backend a")?;
    assert!(edit(&gateway, "add y drop port=2 --save").unwrap_err().to_string().contains("other backends"));
    edit(&gateway, "set x drop port=1 --backend a --save")?;
    assert_eq!(first_rules(&gateway)?, ["x", ""]);
    Ok(())
}

#[test]
fn blocked_messages_are_all_counted_whether_xdp_or_either_worker_drops_them() -> Result<()> {
    let link = LinkOptions { queues: 2, mtu: 1500 };
    let testbed = Testbed::with_links(link, link)?;
    let qdisc = ["qdisc", "add", "dev", testbed.terminals.interface, "root", "pfifo", "limit", "100000"];
    floodway_testbed::output_of(testbed.terminals.namespace.command("tc").args(qdisc))?;
    let keys = "preset = 'sip'\nudp_ports = [514]\n[workers]\ncpus = [0, 1]\n[pool]\nring = 1024";
    let gateway = start(&testbed, &[backend(keys)])?;
    edit(&gateway, "add noise drop offset=0,text='NOISE'")?;
    let sink = Sink::start(&testbed.backend)?;
    let send = |queue, text, count| {
        let load =
            Load { rate: Some(50_000), count, queue: Some(queue), ..Load::new([TrafficClass::new(queue as u8, text)]) };
        load.run(&testbed.terminals).map(drop)
    };
    for queue in [0, 1] {
        send(queue, "NOISE", 500)?;
        send(queue, "BYE ", 100)?;
    }
    gateway.account_at_rest(1200)?;
    // With the worker stopped its ring fills, so XDP must drop the rest.
    gateway.process.with_thread_stalled("worker-0", || send(0, "NOISE", 3000))??;
    let account = gateway.account_at_rest(4200)?;
    sink.wait_for(200)?;
    assert_eq!((account.dropped("background", "blocked"), sink.finish()?.all().received), (4000, 200));
    let received: u64 = (0..2).filter_map(|worker| account.0["workers"][worker]["received"].as_u64()).sum();
    assert!(received < 1200 + 1024, "{received}");
    assert!(edit(&gateway, "list")?.lines().any(|line| line.starts_with("noise") && line.contains(" 4000 ")));
    Ok(())
}
