//! Several workers, sources and backends.

use crate::*;

const TWO_WORKERS: &str = "[workers]\ncpus = [0, 1]\n";

fn on_queue(queue: u32, load: Load) -> Load {
    Load { queue: Some(queue), ..load }
}

#[test]
fn priority_holds_across_workers_whatever_the_queue_counts() -> Result<()> {
    for (rate, queues, urgent_queue) in
        [("20000/s", (2, 2), 0), ("20000/s", (4, 1), 3), ("unlimited", (2, 2), 1), ("unlimited", (3, 1), 1)]
    {
        let rig = Rig::with_queues(&config(rate, &format!("{TWO_WORKERS}[pool]\nframes = 8192")), queues.0, queues.1)?;
        let flood = on_queue((urgent_queue + 1) % 2, load([bulk()], 150_000, 150_000)).start(&rig.testbed.terminals)?;
        rig.send(on_queue(urgent_queue, load([urgent()], 2000, 2000)))?;
        let flooded = flood.wait()?.total();
        let (account, received) = rig.reconcile(flooded + 2000)?;
        assert_eq!(received.class(URGENT).received, 2000);
        let workers = &account.0["workers"];
        assert_eq!(workers[urgent_queue as usize % 2]["received"], 2000);
        // Nothing crosses cores when each worker has an engine.
        assert_eq!(workers[0]["collected"] == 0, (rate, queues.1) == ("unlimited", 2), "{workers}");
    }
    Ok(())
}

#[test]
fn backlogged_sources_on_different_workers_share_by_weight() -> Result<()> {
    let branches = "[[source]]\nname = 'branches'\nfrom = ['198.18.0.0/16']\nweight = 3\n";
    let rig = Rig::with_queues(&config("10000/s", &format!("{branches}{TWO_WORKERS}")), 2, 2)?;
    rig.gateway.run(&["pause"])?;
    rig.send(on_queue(0, load([bulk()], 200_000, 12_000)))?;
    let branch = TrafficClass { first_terminal: [198, 18, 0, 1].into(), terminals: 5, ..TrafficClass::new(2, "quiet") };
    rig.send(on_queue(1, load([branch], 200_000, 18_000)))?;
    rig.gateway.account_when(|account| account.receive("bulk").queued == 30_000)?;
    rig.gateway.run(&["resume"])?;
    let account = rig.gateway.account_when(|account| account.receive("bulk").delivered > 4000)?;
    let [unnamed, named] = [0, 1].map(|at| &account.0["backends"][0]["sources"][at]);
    assert_eq!(named["indicator"], serde_json::json!({"priority": "bulk", "waiting": named["waiting"]}));
    let ratio = named["served"].as_f64().unwrap() / unnamed["served"].as_f64().unwrap();
    assert!((2.94..=3.06).contains(&ratio), "{named} against {unnamed}");
    rig.gateway.run(&["rate", "200k/s"])?;
    rig.reconcile(30_000).map(drop)
}

#[test]
fn one_terminal_s_urgent_flood_costs_the_quiet_ones_nothing() -> Result<()> {
    let text = config("10000/s", "[pool]\nframes = 8192");
    let router = floodway_engine::Router::new(&floodway::Config::parse(&text)?.settings);
    assert!((0..100).all(|host| router.bucket([198, 18, 0, host].into()) != router.bucket([192, 0, 2, 1].into())));
    let rig = Rig::new(&text)?;
    let flood = load([urgent()], 100_000, 200_000).start(&rig.testbed.terminals)?;
    let quiet =
        TrafficClass { first_terminal: [198, 18, 0, 0].into(), terminals: 100, ..TrafficClass::new(2, "ALARM") };
    rig.send(Load { batch: 1, ..load([quiet], 2000, 4000) })?;
    let flooded = flood.wait()?.total();
    let (account, received) = rig.reconcile(flooded + 4000)?;
    assert_eq!((received.class(2).received, received.class(2).terminals.len()), (4000, 100));
    assert!(account.dropped("urgent", "inhibited") > 0);
    Ok(())
}

#[test]
fn a_paused_and_flooded_backend_costs_its_neighbour_nothing() -> Result<()> {
    let neighbour =
        format!("[[backend]]\nname = 'neighbour'\nudp_ports = [1812]\ninterface = '{TO_BACKEND}'\nrate = '50k/s'");
    // The ring is shared, so it is made deep enough for any stall of this machine.
    let rig = Rig::new(&config("20000/s", &format!("{neighbour}\n[pool]\nring = 131072")))?;
    assert!(rig.gateway.run(&["pause"]).unwrap_err().to_string().contains("--backend"));
    rig.gateway.run(&["pause", "--backend", "collector"])?;
    let flood = load([urgent()], 150_000, 150_000).start(&rig.testbed.terminals)?;
    rig.send(load([TrafficClass { port: 1812, ..bulk() }], 10_000, 10_000))?;
    let flooded = flood.wait()?.total();
    rig.sink.wait_for(10_000)?;
    rig.gateway.account_when(|account| account.receive("urgent").offered == flooded)?;
    rig.gateway.run(&["discard", "urgent", "--backend", "collector"])?;
    let (account, received) = rig.reconcile(flooded + 10_000)?;
    assert_eq!((received.class(URGENT).received, received.class(BULK).received), (0, 10_000));
    assert_eq!(account.receive_of(1, "bulk").delivered, 10_000);
    Ok(())
}
