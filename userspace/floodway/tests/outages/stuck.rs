//! One stuck part holds up no other.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::Stdio;

#[test]
fn a_stalled_owner_costs_only_its_own_backend_s_bulk() -> Result<()> {
    let link = LinkOptions { queues: 2, ..LinkOptions::default() };
    let neighbour = format!("[[backend]]\nname = 'neighbour'\nudp_ports = [1812]\n{}", bridged("100000/s"));
    let more = format!("[pool]\nframes = 32768\n[workers]\ncpus = [0, 1]\n{neighbour}");
    let rig = Rig::start(Testbed::with_links(link, link)?, |_| config(&bridged("100000/s"), None, &more))?;
    let Testbed { terminals, backend, .. } = &rig.testbed;
    assert_eq!(rig.gateway.stats()?["workers"][0]["backends"], serde_json::json!(["collector"]));
    let sink = Sink::start(terminals)?;
    // All arrives at the second worker, which hands the collector's messages to the first.
    let start = |class: TrafficClass, from: &Endpoint, rate, count| {
        Load { rate: Some(rate), count, queue: Some(1), ..Load::new([class]) }.start(from)
    };
    let flood = start(class(1), terminals, 100_000, 2_000_000)?;
    let neighbour_s = TrafficClass { port: 1812, ..TrafficClass::new(2, "ALARM") };
    let replies = Load { rate: Some(8000), count: 12_000, queue: Some(1), ..Load::new([class(URGENT), neighbour_s]) };
    let replies = replies.start(backend)?;
    rig.gateway.process.with_thread_stalled("worker-0", || pause(800))?;
    replies.wait()?;
    flood.stop()?;
    sink.wait_for(12_000)?;
    assert!(rig.gateway.account()?.dropped("bulk", "shed") > 0);
    Ok(())
}

/// Sends into a link that is down, mends it, and checks that the messages arrive.
fn assert_link_recovers(testbed: &Testbed, service: &UdpService) -> Result<()> {
    let Testbed { terminals, backend, .. } = testbed;
    backend.namespace.ip(&format!("link set {} down", backend.interface))?;
    load([class(1)], BACKEND, 5000, 1000).run(terminals)?;
    pause(300);
    backend.namespace.ip(&format!("link set {} up", backend.interface))?;
    // Those that show the link to be down are lost, and counted.
    service.wait_for(1, 1000 - floodway_engine::BATCH as u64)
}

#[test]
fn a_log_that_nobody_reads_holds_up_neither_messages_nor_commands() -> Result<()> {
    let testbed = Testbed::new()?;
    let folder = tempfile::tempdir()?;
    let service = UdpService::default();
    let _listener =
        service.listen(&testbed.backend.namespace, ([0; 4], 514).into(), LARGE_BUFFER, ReadPattern::Prompt)?;
    let path = folder.path().join("floodway.toml");
    let socket = folder.path().join("socket");
    std::fs::write(&path, config(&bridged("50000/s"), None, &format!("[control]\nsocket = {socket:?}")))?;
    let (_unread, mut stderr) = std::io::pipe()?;
    let mut command = testbed.gateway.command(FLOODWAY);
    let mut gateway = command.arg("run").arg(path).stdout(Stdio::null()).stderr(stderr.try_clone()?).spawn()?;
    let stats =
        || output_of(std::process::Command::new("timeout").args(["10", FLOODWAY, "stats", "--socket"]).arg(&socket));
    wait_until("the gateway", || stats().is_ok())?;
    // It ends when the pipe does.
    std::thread::spawn(move || stderr.write_all(&vec![b'\n'; 4 << 20]));
    pause(200);
    assert_link_recovers(&testbed, &service)?;
    stats()?;
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(gateway.id().cast_signed()), nix::sys::signal::SIGTERM)?;
    wait_until("it to stop", || gateway.try_wait().is_ok_and(|status| status.is_some()))?;
    assert!(gateway.wait()?.success());
    Ok(())
}

#[test]
fn a_rule_that_is_being_saved_to_a_frozen_disk_holds_up_no_link() -> Result<()> {
    with_disk(|disk| {
        let rig = Rig::bridged("50000/s")?;
        let _listener = rig.listen(514)?;
        std::fs::copy(rig.gateway.config_path(), disk.join("floodway.toml"))?;
        std::fs::remove_file(rig.gateway.config_path())?;
        std::os::unix::fs::symlink(disk.join("floodway.toml"), rig.gateway.config_path())?;
        let frozen = Frozen::new(disk)?;
        let mut saving =
            Process::spawn(rig.gateway.command().args(["rule", "add", "extra", "bulk", "dscp = 46", "--save"]))?;
        pause(300);
        assert_link_recovers(&rig.testbed, &rig.service)?;
        rig.gateway.account()?;
        saving.ensure_running()?;
        drop(frozen);
        assert!(saving.wait()?.success(), "{}", saving.log());
        Ok(())
    })
}

#[test]
fn idle_control_clients_hold_up_no_command() -> Result<()> {
    let rig = Rig::bridged("50000/s")?;
    // Served a few at a time, these would take minutes.
    let _idle = (0..400).map(|_| UnixStream::connect(rig.gateway.socket_path())).collect::<Result<Vec<_>, _>>()?;
    rig.gateway.account().map(drop)
}
