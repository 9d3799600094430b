//! The control protocol of a running gateway.

use crate::config::words;
use crate::mutate::fuzz;
use anyhow::Result;
use floodway_testbed::*;
use serde_json::Value;
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

fn start(rules: usize) -> Result<(Testbed, GatewayProcess)> {
    let mut config = format!(
        r#"terminals = {{ interface = "{TO_TERMINALS}", from = ["any"] }}
        backend = [{{ name = "collector", udp_ports = [514], interface = "{TO_BACKEND}", rate = "100000/s" }}]
        priority = [{{ name = "urgent" }}, {{ name = "bulk" }}]"#
    );
    for rule in 0..rules {
        config +=
            &format!("\n[[rule]]\nname = \"r{rule}\"\npriority = \"urgent\"\nmatch = [{{ offset = 0, u32 = {rule} }}]");
    }
    let testbed = Testbed::new()?;
    let gateway = GatewayProcess::start(env!("CARGO_BIN_EXE_floodway"), &testbed.gateway, &config)?;
    Ok((testbed, gateway))
}

fn connect(gateway: &GatewayProcess) -> Result<UnixStream> {
    let stream = UnixStream::connect(gateway.socket_path())?;
    stream.set_read_timeout(Some(Duration::from_secs(30)))?;
    Ok(stream)
}

fn answer(stream: UnixStream) -> Result<Result<Value, Value>> {
    let mut line = String::new();
    BufReader::new(stream).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

fn trickle_of_messages(testbed: &Testbed) -> Result<Task<SendReport>> {
    let load =
        Load { rate: Some(1000), duration: Duration::from_secs(86_400), ..Load::new([TrafficClass::new(0, "status")]) };
    load.start(&testbed.terminals)
}

#[test]
fn any_request_gets_one_answer_and_the_account_holds() -> Result<()> {
    let (testbed, gateway) = start(2)?;
    let load = trickle_of_messages(&testbed)?;
    let seeds = [
        r#""stats""#,
        r#""rules""#,
        r#""reload""#,
        r#"{"edit_rule":{"edit":{"add":{"name":"a","priority":"urgent","conditions":["offset = 0, text = 'A'","vlan = 7"],"after":"r0"}},"save":false}}"#,
        r#"{"edit_rule":{"edit":{"set":{"name":"r1","priority":"bulk","conditions":["{ offset = 1, u16 = '2..=9', mask = 255 }"]}},"save":true}}"#,
        r#"{"edit_rule":{"edit":{"remove":{"name":"a"}},"save":false}}"#,
        r#"{"discard":{"backend":"collector","priority":"bulk"}}"#,
        r#"{"pause":{"backend":null,"paused":true}}"#,
        r#"{"rate":{"rate":"5000/s"}}"#,
        r#"{"rate":{"rate":"400 Mbit/s"}}"#,
    ];
    fuzz(seeds.map(Vec::from).into(), &words(), |request| {
        let mut stream = connect(&gateway)?;
        stream.write_all(request)?;
        stream.shutdown(Shutdown::Write)?;
        Ok(answer(stream)?.is_ok())
    })?;
    let sent = load.stop()?.total();
    gateway.run(&["reload"])?;
    gateway.run(&["resume"])?;
    gateway.account_at_rest(sent).map(drop)
}

#[test]
fn clients_that_trickle_flood_or_never_read_hold_up_no_message_and_lock_no_one_out() -> Result<()> {
    // So many that their list does not fit in a socket's buffer.
    let (testbed, gateway) = start(5000)?;
    let sink = Sink::start(&testbed.backend)?;
    let load = trickle_of_messages(&testbed)?;
    let connect_many = || (0..5).map(|_| connect(&gateway)).collect::<Result<Vec<_>>>();

    let mut slow = connect_many()?;
    let mut deaf = connect_many()?;
    deaf.iter_mut().try_for_each(|stream| stream.write_all(b"\"rules\"\n"))?;
    let tricklers = Task::spawn(None, move |stop| {
        while !slow.is_empty() && !stop.load(Relaxed) {
            slow.retain_mut(|stream| stream.write_all(b" ").is_ok());
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    });
    let mut endless = connect(&gateway)?;
    gateway.account()?;
    wait_until("the tricklers to be cut off", || tricklers.is_finished())?;
    assert!(endless.write_all(&vec![b'['; 16 << 20]).is_err(), "a request has no limit");
    assert!(answer(endless)?.is_err());

    let sent = load.stop()?.total();
    // Had a worker stalled for a second, XDP would have passed its messages to the bridge.
    assert_eq!(gateway.account_at_rest(sent)?.sum(|flow| flow.delivered), sent);
    sink.wait_for(sent)
}
