//! A panic on any of a gateway's threads ends it in order. The panics come from this program's logger, which is why
//! the test has a program to itself.

use anyhow::Result;
use floodway::{Config, Gateway};
use floodway_testbed::*;
use std::sync::Mutex;

/// The thread that panics when it next logs.
static VICTIM: Mutex<Option<&str>> = Mutex::new(None);

fn logger() -> std::io::Sink {
    let is_victim = VICTIM.lock().unwrap().take_if(|victim| std::thread::current().name() == Some(victim)).is_some();
    assert!(!is_victim, "the logger is broken");
    std::io::sink()
}

#[test]
fn a_panic_of_a_watching_or_spool_thread_ends_the_gateway_and_loses_nothing() -> Result<()> {
    tracing_subscriber::fmt().with_writer(logger).init();
    for victim in ["links", "reporter", "spool-write"] {
        let testbed = Testbed::new()?;
        let folder = tempfile::tempdir()?;
        let spool = folder.path().join("spool");
        let config = Config::parse(&format!(
            "terminals = {{ interface = '{TO_TERMINALS}', from = 'any' }}\nsweep = {{ directory = {spool:?}, max_size = '1 MiB' }}\n\
             backend = [{{ name = 'sink', udp_ports = [514], interface = '{TO_BACKEND}', rate = '2000/s' }}]\n\
             priority = [{{ name = 'all', sweep = true }}]"
        ))?;
        let start = || testbed.gateway.enter(|| Gateway::start(Config { socket: None, ..config.clone() }));
        let gateway = start()?;
        let sink = Sink::start(&testbed.backend)?;
        gateway.control().set_paused(None, true)?;
        // Twice what the spool holds, which makes its writer log.
        let count = if victim == "spool-write" { 2000 } else { 200 };
        Load { rate: Some(10_000), count, ..Load::new([TrafficClass { size: 1000, ..TrafficClass::new(0, "line") }]) }
            .run(&testbed.terminals)?;
        *VICTIM.lock().unwrap() = Some(victim);
        let control = gateway.control();
        let waiting = Task::spawn(None, move |_| Ok(gateway.wait()));
        if victim == "spool-write" {
            wait_until("the panic", || VICTIM.lock().unwrap().is_none())?;
            control.set_paused(None, false)?;
        } else {
            testbed.gateway.ip(&format!("link set {TO_BACKEND} down"))?;
        }
        let ended = wait_until("the gateway to end", || waiting.is_finished());
        control.stop();
        ended?;
        assert!(waiting.wait()?.is_err_and(|error| error.to_string().contains("panicked")));

        testbed.gateway.ip(&format!("link set {TO_BACKEND} up"))?;
        let _second = start()?;
        sink.wait_for(count)?;
    }
    Ok(())
}
