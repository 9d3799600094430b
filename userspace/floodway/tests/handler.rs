//! Handlers and the two examples, with clients on ordinary sockets.

use anyhow::Result;
use floodway::config::Builder;
use floodway::handler::{Direction, Lost, Reason, SendError, Sender};
use floodway::{Config, Control, Gateway, Handler, Message, RuleEdit};
use floodway_testbed::{
    GATEWAY, Load, Namespace, Process, StatsSnapshot, TERMINAL, TO_TERMINALS, Testbed, TrafficClass, output_of,
    wait_until,
};
use nix::sys::signal::Signal;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::path::Path;
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use tempfile::TempDir;

const PORT: u16 = 8583;
const PATIENCE: Duration = Duration::from_secs(10);

fn client(namespace: &Namespace, from: impl Into<IpAddr>, to: impl Into<IpAddr>) -> Result<UdpSocket> {
    let from = from.into();
    let to = to.into();
    let socket = namespace.enter(|| UdpSocket::bind((from, 0)))?;
    socket.connect((to, PORT))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn receive(socket: &UdpSocket) -> Result<Vec<u8>> {
    let mut buffer = vec![0; 1 << 16];
    let len = socket.recv(&mut buffer)?;
    Ok(buffer[..len].to_vec())
}

fn ask(socket: &UdpSocket, request: &[u8]) -> Result<Vec<u8>> {
    socket.send(request)?;
    receive(socket)
}

/// Starts an example, as root or as nobody.
fn example(namespace: &Namespace, name: &str, privileged: bool, arguments: &[&str]) -> Result<Process> {
    // Nobody may not be allowed into the build directory.
    let built = Path::new(env!("CARGO_BIN_EXE_floodway")).with_file_name("examples");
    let directory = TempDir::new()?;
    output_of(Command::new("install").arg(built.join(name)).arg(directory.path()))?;
    output_of(Command::new("chmod").arg("755").arg(directory.path()))?;
    let mut command = namespace.command("setpriv");
    command.args(["--pdeathsig=keep", "--clear-groups", if privileged { "--reuid=0" } else { "--reuid=65534" }]);
    let mut process = Process::spawn(command.arg(directory.path().join(name)).args(arguments))?;
    process.wait_until_ready(|process| process.log().contains("ing on "))?;
    Ok(process)
}

fn authorise(socket: &UdpSocket) -> Result<()> {
    assert_eq!(ask(socket, b"0800 ping")?, b"0810 ping 00");
    for len in [10, 1400, 8192, 65_000] {
        let card: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        assert!(ask(socket, &[b"0100", &card[..]].concat())? == [b"0110", &card[..], b" 00"].concat(), "{len} bytes");
    }
    let requests = ["0200 a", "0400 a", "0100 b", "0420 b"];
    requests.iter().try_for_each(|request| socket.send(request.as_bytes()).map(drop))?;
    for answer in ["0210 a 00", "0410 a 00", "0110 b 00", "0430 b 00"] {
        assert_eq!(receive(socket)?, answer.as_bytes());
    }
    Ok(())
}

#[test]
fn the_authoriser_answers_over_both_families_by_xdp_and_without_privileges() -> Result<()> {
    for (privileged, arguments) in [(true, &[TO_TERMINALS, "any"][..]), (false, &["[::]:8583"])] {
        let testbed = Testbed::new()?;
        let _authoriser = example(&testbed.gateway, "authoriser", privileged, arguments)?;
        authorise(&client(&testbed.terminals.namespace, TERMINAL.v4, GATEWAY.v4)?)?;
        authorise(&client(&testbed.terminals.namespace, TERMINAL.v6, GATEWAY.v6)?)?;
    }
    Ok(())
}

#[test]
fn a_hang_passes_nothing_to_the_kernel() -> Result<()> {
    let testbed = Testbed::new()?;
    let mut authoriser = example(&testbed.gateway, "authoriser", true, &[TO_TERMINALS, "any"])?;
    let socket = client(&testbed.terminals.namespace, TERMINAL.v4, GATEWAY.v4)?;
    authoriser.signal(Signal::SIGSTOP)?;
    std::thread::sleep(Duration::from_millis(1500));
    socket.send(b"0800")?;
    authoriser.signal(Signal::SIGCONT)?;
    assert_eq!(receive(&socket)?, b"0810 00");
    let counters = testbed.gateway.enter(|| std::fs::read_to_string("/proc/thread-self/net/snmp"))?;
    assert!(counters.contains("\nUdp: 0 0 0 0 "), "{counters}");
    Ok(())
}

#[test]
fn the_switch_passes_messages_between_terminals_without_privileges() -> Result<()> {
    let namespace = Namespace::new()?;
    let local = [127, 0, 0, 1];
    let _switch = example(&namespace, "switch", false, &["127.0.0.1:8583"])?;
    let ann = client(&namespace, local, local)?;
    let bob = client(&namespace, local, local)?;
    assert_eq!(ask(&bob, b"ann: hello")?, b"WHO?\n");
    assert_eq!(ask(&ann, b"HELLO ann")?, b"OK\n");
    bob.send(b"!ann: hello")?;
    assert_eq!(receive(&ann)?, b"!ann: hello");
    Ok(())
}

/// A handler that gives the test all that it gets.
struct Relay {
    started: mpsc::Sender<(Control, Sender)>,
    messages: mpsc::Sender<Message>,
    lost: mpsc::Sender<(Direction, Reason, Vec<u8>)>,
}

impl Handler for Relay {
    fn start(&mut self, control: Control, sender: Sender) {
        drop(self.started.send((control, sender)));
    }

    fn handle(&mut self, message: Message) {
        drop(self.messages.send(message));
    }

    fn lost(&mut self, lost: Lost<'_>) {
        drop(self.lost.send((lost.direction, lost.reason, lost.payload.to_vec())));
    }
}

struct Rig {
    gateway: Gateway,
    control: Control,
    sender: Sender,
    messages: mpsc::Receiver<Message>,
    lost: mpsc::Receiver<(Direction, Reason, Vec<u8>)>,
    client: UdpSocket,
}

/// `bulk` is the priority that further keys are set in.
fn config() -> Builder {
    let builder = Config::builder().interface(TO_TERMINALS, ["192.0.2.0/25"]).set("pool.frames", 2048);
    let builder = builder.handler("test").udp_ports([PORT]).set("backend.in_flight", 4);
    builder.priority("urgent").priority("bulk").rule("alarm", "urgent", ["offset = 0, text = '!'"])
}

impl Rig {
    fn start(testbed: &Testbed, config: Builder) -> Result<Self> {
        let started = mpsc::channel();
        let messages = mpsc::channel();
        let lost = mpsc::channel();
        let config = config.build()?;
        let relay = Relay { started: started.0, messages: messages.0, lost: lost.0 };
        let gateway = testbed.gateway.enter(|| Gateway::with_handler(config, relay))?;
        let (control, sender) = started.1.recv_timeout(PATIENCE)?;
        let client = client(&testbed.terminals.namespace, TERMINAL.v4, GATEWAY.v4)?;
        Ok(Self { gateway, control, sender, messages: messages.1, lost: lost.1, client })
    }

    fn next(&self) -> Message {
        self.messages.recv_timeout(PATIENCE).expect("a message")
    }

    fn account(&self) -> StatsSnapshot {
        StatsSnapshot::new(serde_json::to_value(self.control.stats().unwrap()).unwrap()).unwrap()
    }

    /// Sends a request, and waits until the gateway has it.
    fn send(&self, request: &[u8]) -> Result<()> {
        let offered = || self.account().receive("urgent").offered + self.account().receive("bulk").offered;
        let before = offered();
        self.client.send(request)?;
        wait_until("the request", || offered() > before)
    }
}

#[test]
fn a_handler_gets_a_few_messages_at_a_time_by_priority_and_can_edit_rules_and_discard() -> Result<()> {
    let testbed = Testbed::new()?;
    let rig = Rig::start(&testbed, config())?;
    ["1", "2", "3", "4"].iter().try_for_each(|request| rig.send(request.as_bytes()))?;
    let mut held = Vec::from([(); 4].map(|()| rig.next()));
    let name = "vip".into();
    let priority = "urgent".into();
    let conditions = vec!["offset = 0, text = 'V'".into()];
    rig.control.edit_rule(&RuleEdit::Add { name, priority, conditions, after: None }, false)?;
    ["5", "V"].iter().try_for_each(|request| rig.send(request.as_bytes()))?;
    assert!(rig.messages.try_recv().is_err());

    // A reply that no rule matches has its request's priority.
    let first = held.remove(0);
    assert_eq!(
        (first.terminal(), first.destination()),
        (rig.client.local_addr()?, SocketAddr::from((GATEWAY.v4, PORT)))
    );
    std::thread::spawn(move || first.reply(b"plain")).join().unwrap()?;
    assert_eq!(receive(&rig.client)?, b"plain");
    let next = rig.next();
    assert_eq!((next.payload(), next.priority()), (&b"V"[..], "urgent"));
    held[0].reply(b"!ranked")?;
    assert_eq!(receive(&rig.client)?, b"!ranked");
    assert_eq!(["urgent", "bulk"].map(|priority| rig.account().transmit(priority).offered), [1, 1]);
    rig.sender.send_to(rig.client.local_addr()?, b"unasked")?;
    assert_eq!(receive(&rig.client)?, b"unasked");

    assert_eq!(rig.control.discard(None, "bulk")?, 1);
    assert_eq!(rig.lost.recv_timeout(PATIENCE)?, (Direction::Receive, Reason::Discarded, b"5".to_vec()));
    assert_eq!(next.reply(&[0; 65_508]), Err(SendError::TooLong));
    drop(held);
    let account = StatsSnapshot::new(serde_json::to_value(rig.gateway.stop()?)?)?;
    assert_eq!((account.dropped("urgent", "shutdown"), next.reply(b"late")), (1, Err(SendError::Stopped)));
    Ok(())
}

#[test]
fn under_overload_requests_are_refused_while_replies_go_out() -> Result<()> {
    for (prefix, priority) in [("flood", "bulk"), ("!flood", "urgent")] {
        let testbed = Testbed::new()?;
        let rig = Rig::start(&testbed, config())?;
        rig.send(prefix.as_bytes())?;
        let request = rig.next();
        let flood = Load::new([TrafficClass { port: PORT, ..TrafficClass::new(0, prefix) }]);
        let flood = Load { rate: Some(20_000), to: Some(GATEWAY), ..flood }.start(&testbed.terminals)?;
        wait_until("refusals", || rig.account().dropped(priority, "inhibited") > 1000)?;
        for len in (0..200).map(|count| count * 40) {
            request.reply(&vec![b'r'; len])?;
            assert_eq!(receive(&rig.client)?.len(), len);
        }
        assert_eq!(rig.account().priority(0, priority)["receive"]["inhibited"], true);
        assert_eq!(rig.account().transmit(priority).dropped, 0);
        flood.stop()?;
        rig.control.discard(None, "urgent")?;
        drop((request, rig.messages));
    }
    Ok(())
}

#[test]
fn a_handler_hears_of_refused_replies_and_of_expired_and_displaced_requests() -> Result<()> {
    let testbed = Testbed::new()?;
    let rig = Rig::start(&testbed, config().set("terminals.rate", "1/s"))?;
    rig.send(b"request")?;
    let request = rig.next();
    (0..3000).try_for_each(|count| request.reply(&vec![0; if count % 100 == 0 { 9000 } else { 9 }]))?;
    wait_until("the replies", || rig.account().transmit("bulk").offered == 3000)?;
    assert!(rig.account().transmit("bulk").dropped > 1000);
    for _ in 0..rig.account().transmit("bulk").dropped {
        assert!(matches!(rig.lost.recv_timeout(PATIENCE)?, (Direction::Transmit, Reason::Inhibited, _)));
    }
    rig.control.discard(None, "urgent")?;
    drop(request);
    wait_until("every frame to be back", || rig.account().is_at_rest())?;
    drop(rig);

    let rig = Rig::start(&testbed, config().set("priority.max_age", "3s"))?;
    rig.control.set_paused(None, true)?;
    for (prefix, count) in [("bulk", 1000), ("!urgent", 1000)] {
        let load = Load::new([TrafficClass { port: PORT, ..TrafficClass::new(0, prefix) }]);
        Load { count, to: Some(GATEWAY), ..load }.run(&testbed.terminals)?;
    }
    let lost = (0..1000).map(|_| rig.lost.recv_timeout(PATIENCE)).collect::<Result<Vec<_>, _>>()?;
    assert!(
        lost.iter().all(|(direction, _, payload)| *direction == Direction::Receive && payload.starts_with(b"bulk"))
    );
    for reason in [Reason::Displaced, Reason::Expired] {
        let heard = lost.iter().filter(|lost| lost.1 == reason).count() as u64;
        assert!(heard > 0 && heard == rig.account().dropped("bulk", reason.name()), "{heard} {reason:?}");
    }
    Ok(())
}

#[test]
fn long_messages_are_charged_swept_and_returned_in_order_across_a_restart() -> Result<()> {
    let testbed = Testbed::new()?;
    let spool = TempDir::new()?;
    let config = config().set("priority.sweep", true).set("sweep.directory", spool.path().to_str().unwrap());
    let mut random = fastrand::Rng::with_seed(6);
    let requests: Vec<Vec<u8>> = (0..150).map(|at| vec![at + b'a'; random.usize(1..=65_507)]).collect();
    let rig = Rig::start(&testbed, config.clone())?;
    rig.control.set_paused(None, true)?;
    rig.send(&[b'!'; 8192])?;
    assert_eq!(rig.account().0["backends"][0]["idle"], 2048 - 6, "a frame for each fragment");
    requests.iter().try_for_each(|request| rig.send(request))?;
    assert_eq!(rig.gateway.stop()?.backends[0].priorities[1].receive.swept, 150);

    let rig = Rig::start(&testbed, config)?;
    requests.iter().for_each(|request| assert!(rig.next().payload() == request));
    wait_until("every frame to be back", || rig.account().is_at_rest())
}

#[test]
fn a_returned_message_that_is_unfinished_at_a_stop_comes_again() -> Result<()> {
    let testbed = Testbed::new()?;
    let spool = TempDir::new()?;
    let config = config().set("priority.sweep", true).set("sweep.directory", spool.path().to_str().unwrap());
    let rig = Rig::start(&testbed, config.clone())?;
    rig.control.set_paused(None, true)?;
    [b"0", b"1", b"2", b"3"].into_iter().try_for_each(|request| rig.send(request))?;
    rig.gateway.stop()?;

    let rig = Rig::start(&testbed, config.clone())?;
    let [_, unfinished, ..] = [(); 4].map(|()| Some(rig.next()).filter(|message| message.payload() == b"1"));
    rig.gateway.stop()?;
    assert!(unfinished.is_some());
    assert_eq!(Rig::start(&testbed, config)?.next().payload(), b"1");
    Ok(())
}

#[test]
fn an_ipv6_datagram_from_an_ipv4_mapped_sender_is_a_stranger_s() -> Result<()> {
    let testbed = Testbed::new()?;
    let rig = Rig::start(&testbed, config())?;
    let mut frame = Vec::new();
    let headers = etherparse::PacketBuilder::ethernet2(TERMINAL.mac, GATEWAY.mac);
    headers
        .ipv6(TERMINAL.v4.to_ipv6_mapped().octets(), GATEWAY.v6.octets(), 64)
        .udp(9, PORT)
        .write(&mut frame, b"mapped")?;
    floodway_testbed::RawSocket::open(&testbed.terminals.namespace, testbed.terminals.interface)?.send(&frame)?;
    wait_until("the frame", || rig.account().passed("outside_from") > 0)?;
    rig.send(&[1; 8192])?;
    assert_eq!(rig.next().payload().len(), 8192);
    Ok(())
}

#[test]
fn neither_damaged_messages_nor_strangers_reach_a_handler() -> Result<()> {
    let testbed = Testbed::new()?;
    let rig = Rig::start(&testbed, config())?;
    let terminals = &testbed.terminals.namespace;
    terminals.ip(&format!("address add 192.0.2.129/24 dev {}", testbed.terminals.interface))?;
    let stranger = client(terminals, [192, 0, 2, 129], GATEWAY.v4)?;
    stranger.send(b"short")?;
    stranger.send(&[0; 8192])?;
    let rule =
        "table ip damage { chain out { type filter hook output priority 0; udp length 15 udp checksum set 1; }; }";
    output_of(terminals.command("ethtool").args(["--features", testbed.terminals.interface, "tx", "off"]))?;
    output_of(terminals.command("nft").arg(rule))?;
    rig.send(b"damaged")?;
    rig.send(b"sound")?;
    rig.send(&[1; 8192])?;
    assert_eq!([rig.next().payload().len(), rig.next().payload().len()], [5, 8192]);
    wait_until("the account", || rig.account().dropped("bulk", "bad_checksum") == 1)?;
    assert_eq!(rig.account().receive("bulk").offered, 3);
    Ok(())
}

#[test]
fn a_handler_that_panics_ends_the_gateway_cleanly() -> Result<()> {
    let testbed = Testbed::new()?;
    let config = config().build()?;
    let gateway = testbed.gateway.enter(|| Gateway::with_handler(config, |_: Message| panic!("on purpose")))?;
    client(&testbed.terminals.namespace, TERMINAL.v4, GATEWAY.v4)?.send(b"boom")?;
    assert!(gateway.wait().unwrap_err().to_string().contains("\"test\" panicked"));
    assert!(!testbed.gateway.ip("link")?.contains("xdp"));
    testbed.gateway.enter(|| UdpSocket::bind(("0.0.0.0", PORT)))?;
    Ok(())
}

#[test]
fn mistakes_in_setting_up_are_named() -> Result<()> {
    let listening = || Config::builder().listen(([127, 0, 0, 1], PORT).into()).priority("all");
    for (builder, advice) in [
        (listening().backend("b").set("backend.local", true), "needs `terminals.interface`"),
        (listening().handler("h").udp_ports([1]), "no backend has this port"),
        (listening().handler("h").set("backend.subject", "s"), "for a backend with `nats`"),
        (listening().handler("h").set("backend.local", true), "with one of"),
        (listening().handler("h").rule("r", "all", ["ofset = 0"]), "in the rule \"r\""),
        (listening().set("backend.in_flight", 1).handler("h"), "add a backend before"),
    ] {
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(advice), "{error}");
    }
    let error = Gateway::start(listening().handler("h").build()?).err().expect("there is no handler");
    assert!(error.to_string().contains("gives it a Handler"), "{error}");
    Ok(())
}
