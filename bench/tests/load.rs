//! The load tests on each kind of route, and their reports. Speeds are not judged here.

use std::collections::VecDeque;
use std::net::UdpSocket;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use floodway_testbed::{BRIDGE, Namespace, TO_BACKEND, TO_TERMINALS, Task, Testbed, output_of};
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::Value;
use tempfile::TempDir;

const BENCH: &str = env!("CARGO_BIN_EXE_floodway-bench");

fn series(command: &mut Command, arguments: &str) -> Result<Value> {
    let printed = output_of(command.args(arguments.split(' ')).arg("--json"))?;
    Ok(serde_json::from_str::<Value>(&printed)?["series"][0].take())
}

fn count(value: &Value) -> u64 {
    value.as_u64().expect("a count")
}

/// Each class's count, if all were delivered whole and in order.
fn lossless(run: &Value) -> Vec<u64> {
    let sent = |class: &Value| {
        let faults = ["lost", "out_of_order", "duplicates", "damaged"].map(|name| count(&class[name]));
        assert_eq!((faults, &class["delivered"]), ([0; 4], &class["sent"]), "{class}");
        count(&class["sent"])
    };
    run["classes"].as_array().unwrap().iter().map(sent).collect()
}

#[test]
fn an_overload_sweep_ranks_a_chosen_mix_and_leaves_a_whole_report() -> Result<()> {
    let folder = TempDir::new()?;
    std::fs::write(folder.path().join("line"), "<14>a line from a file")?;
    let mix =
        "--mix top:1:text=<script>alert(1)</script> --mix next:2:dscp=46:hex=0x80:01 --mix rest:97:port=515:file=line";
    let test =
        format!("overload --pace 50k --steps 0.1,4 --duration 1s --drain 3s --size imix --burst 50 --report out {mix}");
    let series = series(Command::new(BENCH).current_dir(&folder), &test)?;
    let light = lossless(&series["runs"][0]);
    let heavy = &series["runs"][1];
    assert!(light[2] > 40 * light[1] && light[1] > light[0] && light[0] > 0, "{light:?}");
    let lost = [0, 1, 2].map(|class| count(&heavy["classes"][class]["lost"]));
    assert!(lost[0] + lost[1] <= count(&heavy["link_dropped"]) && lost[2] > 0, "{lost:?}");
    let pool = &heavy["pools"][0];
    let least_idle = pool["idle"].as_array().unwrap().iter().map(|sample| count(&sample[1])).min().unwrap();
    assert!(least_idle < count(&pool["thresholds"][2]["release"]), "{pool}");

    let read = |name: &str| std::fs::read_to_string(folder.path().join("out").join(name));
    let page = read("report.html")?;
    assert_eq!(page.matches("<svg").count(), 4);
    assert!(
        page.contains("&lt;script&gt;") && !["<script", "src=", "href=", "url("].iter().any(|it| page.contains(it))
    );
    assert_eq!(serde_json::from_str::<Value>(&read("report.json")?)?["series"][0], series);
    let delivered = count(&heavy["classes"][0]["delivered"]);
    let percentiles = read("top.hgrm")?;
    let last: Vec<_> = percentiles.lines().rfind(|line| !line.starts_with('#')).unwrap().split_whitespace().collect();
    assert_eq!(last[1..], ["1.000000000000", &delivered.to_string()]);
    let log = read("latency.hlog")?;
    let mut logged = 0;
    for entry in IntervalLogIterator::new(log.as_bytes()) {
        if let LogEntry::Interval(interval) = entry.unwrap()
            && interval.tag().unwrap().as_str() == "top"
        {
            let bytes = data_encoding::BASE64.decode(interval.encoded_histogram().as_bytes())?;
            logged += hdrhistogram::serialization::Deserializer::new().deserialize::<u64, _>(&mut &bytes[..])?.len();
        }
    }
    assert_eq!(logged, light[0] + delivered);
    Ok(())
}

#[test]
fn a_search_features_its_fastest_trial_without_loss() -> Result<()> {
    let test = "search --pace 2000 --max-rate 20k --duration 500ms --drain 100ms --trials 3";
    let series = series(&mut Command::new(BENCH), test)?;
    let runs = series["runs"].as_array().unwrap();
    let highest = series["highest_rate_without_loss"].as_f64().unwrap();
    lossless(&runs[count(&series["featured"]) as usize]);
    for run in runs.iter().filter(|run| run["offered_per_second"].as_f64() > Some(highest)) {
        assert!(count(&run["classes"][1]["lost"]) > 0, "{run}");
    }
    assert!(highest < 19_000.0, "{highest}");
    Ok(())
}

#[test]
fn a_rate_beyond_the_generator_is_said_to_be() -> Result<()> {
    let printed = output_of(Command::new(BENCH).args("load --through bridge --rate 900M --duration 100ms".split(' ')))?;
    assert!(printed.contains("The generator was the limit"), "{printed}");
    Ok(())
}

#[test]
fn frames_cross_a_user_s_own_interfaces_which_are_left_as_they_were() -> Result<()> {
    let testbed = Testbed::new()?;
    let tester = Namespace::new()?;
    for (name, port) in [("out0", TO_TERMINALS), ("back0", TO_BACKEND)] {
        testbed.gateway.ip(&format!("link delete {port}"))?;
        testbed
            .gateway
            .ip(&format!("link add {port} up master {BRIDGE} type veth peer {name} netns {}", tester.path()))?;
        tester.ip(&format!("link set {name} up"))?;
    }
    let forwards = |state: String| state.matches("state forwarding").count() == 2;
    floodway_testbed::wait_until("the bridge", || testbed.gateway.ip("-details link show").is_ok_and(forwards))?;
    let test = |to: &str| {
        let test = format!("load --send-on out0 --receive-on back0 --to {to} --rate 5k --duration 200ms --size imix");
        series(&mut tester.command(BENCH), &test)
    };
    let refusal = test("192.0.2.200:514").unwrap_err().to_string();
    let (_, remedy) = refusal.split_once("first run: ethtool ").expect(&refusal);
    output_of(tester.command("ethtool").args(remedy.split(' ')))?;

    let state = || {
        Ok::<_, anyhow::Error>(
            output_of(tester.command("ethtool").args(["-k", "out0"]))? + &tester.ip("-d link show back0")?,
        )
    };
    let before = state()?;
    for to in ["192.0.2.200:514", "[2001:db8::c8]:5060"] {
        assert!(lossless(&test(to)?["runs"][0])[1] > 0);
    }
    assert_eq!(state()?, before);
    Ok(())
}

#[test]
fn an_address_is_measured_by_its_answers_or_by_standing_in_for_it() -> Result<()> {
    let host = Namespace::new()?;
    let server = host.enter(|| UdpSocket::bind("[::]:7"))?;
    server.set_read_timeout(Some(Duration::from_millis(50)))?;
    let echo = Task::spawn(None, move |stop| {
        let mut buffer = [0; 2048];
        let mut senders = std::collections::HashSet::new();
        while !stop.load(Relaxed) {
            if let Ok((size, from)) = server.recv_from(&mut buffer) {
                server.send_to(&buffer[..size], from)?;
                senders.insert(from.ip().to_canonical().to_string());
            }
        }
        Ok(senders)
    });
    let test =
        |route: &str| series(&mut host.command(BENCH), &format!("load --rate 500 --burst 4 --duration 300ms {route}"));
    for route in
        ["--to [::1]:7", "--to 127.0.0.1:7 --from 127.1.0.1 --terminals 2", "--to 127.0.0.1:8 --listen 127.0.0.1:8"]
    {
        assert!(lossless(&test(route)?["runs"][0])[1] > 0, "{route}");
    }
    assert_eq!(echo.stop()?, ["::1", "127.1.0.1", "127.1.0.2"].map(String::from).into());
    assert!(test("--to 127.0.0.1:9").unwrap_err().to_string().contains("stand in for it behind the gateway"));
    Ok(())
}

struct ReceivedRequest {
    message: Vec<u8>,
    /// How many others waited when it came.
    queued: usize,
}

/// Echoes after `delay`, one message every `gap`, and queues all others.
fn slow_echo(host: &Namespace, delay: Duration, gap: Duration) -> Result<Task<Vec<ReceivedRequest>>> {
    let server = host.enter(|| UdpSocket::bind("127.0.0.1:7"))?;
    server.set_nonblocking(true)?;
    Ok(Task::spawn(None, move |stop| {
        let mut buffer = [0; 2048];
        let mut queue = VecDeque::new();
        let mut seen = Vec::new();
        while !stop.load(Relaxed) {
            while let Ok((size, from)) = server.recv_from(&mut buffer) {
                seen.push(ReceivedRequest { message: buffer[..size].to_vec(), queued: queue.len() });
                queue.push_back((Instant::now() + delay, buffer[..size].to_vec(), from));
            }
            if let Some((_, message, from)) = queue.pop_front_if(|(due, ..)| *due <= Instant::now()) {
                server.send_to(&message, from)?;
            }
            std::thread::sleep(gap);
        }
        Ok(seen)
    }))
}

#[test]
fn a_late_answer_counts_and_a_byte_order_mark_is_not_sent() -> Result<()> {
    let host = Namespace::new()?;
    let folder = TempDir::new()?;
    std::fs::write(folder.path().join("line"), "\u{feff}<2>fire")?;
    let echo = slow_echo(&host, Duration::from_millis(2500), Duration::from_millis(1))?;
    let test = "load --to 127.0.0.1:7 --rate 100 --duration 100ms --drain 20s --mix all:1:file=line";
    assert!(lossless(&series(host.command(BENCH).current_dir(&folder), test)?["runs"][0])[0] > 0);
    assert!(echo.stop()?.iter().all(|request| request.message.starts_with(b"<2>fire")));
    Ok(())
}

#[test]
fn a_load_does_not_start_behind_the_backlog_of_the_last() -> Result<()> {
    let host = Namespace::new()?;
    let echo = slow_echo(&host, Duration::ZERO, Duration::from_millis(20))?;
    let test = "overload --to 127.0.0.1:7 --capacity 100 --steps 1,1 --duration 2s --drain 100ms";
    let first = &series(&mut host.command(BENCH), test)?["runs"][0];
    let [sent, lost] =
        ["sent", "lost"].map(|name| [0, 1].map(|at| count(&first["classes"][at][name])).iter().sum::<u64>());
    assert!(lost > 0, "{first}");
    assert_eq!(echo.stop()?[sent as usize].queued, 0, "messages waited when the second load began");
    Ok(())
}

#[test]
fn the_demo_ends_with_a_report_on_both_ways() -> Result<()> {
    let folder = TempDir::new()?;
    output_of(
        Command::new(BENCH).args("demo --backend-rate 500 --duration 100ms --report".split(' ')).arg(folder.path()),
    )?;
    for name in ["report.html", "comparison.svg", "bridge-urgent.hgrm", "floodway-latency.hlog"] {
        assert!(folder.path().join(name).metadata()?.len() > 0, "{name}");
    }
    Ok(())
}

#[test]
fn bad_options_are_refused_with_their_cause() {
    for (options, cause) in [
        ("--mix ../up:1:text=x", "a name is up to 64 letters"),
        ("--mix a:0:text=x", "a weight is"),
        ("--mix a:1:ALARM", "write NAME:WEIGHT:PAYLOAD"),
        ("--mix a:1:hex=8", "pairs of hex digits"),
        ("--mix a:1:file=/dev/zero", "has over 65535 bytes"),
        ("--mix a:1:file=/proc/none", "No such file"),
        ("--to localhost:9", "give an IP address and a port"),
        ("--to 127.0.0.1:9 --listen 127.0.0.1:9 --mix a:1:port=8:text=a --mix b:1:text=b", "a mix with one port"),
        ("--to 127.0.0.1:9 --send-on none0 --receive-on none1", "there is no interface \"none0\""),
        ("--rate 10 --burst 500", "one burst is the whole load"),
        ("--size 1519", "64 to 1518, or imix"),
        ("--duration 2h", "100ms to 1h"),
        ("--rate 400Mbit/s", "give messages a second"),
        ("--to 127.0.0.1:9 --terminals 2", "give the first with --from"),
        ("--to 127.0.0.1:9 --from ::1", "one IP version"),
        ("--send-on out0 --receive-on back0", "--to <ADDRESS:PORT>"),
        ("--report /proc/none", "cannot write a report"),
    ] {
        let error = output_of(Command::new(BENCH).arg("load").args(options.split(' '))).unwrap_err().to_string();
        assert!(error.split_once(" failed ").unwrap().1.contains(cause), "{error}");
    }
}
