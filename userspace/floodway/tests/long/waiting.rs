//! Long messages that have to wait: on disk, for a closed port, and for a worker that is held up.

use crate::rig::*;
use anyhow::Result;
use floodway_testbed::*;
use nix::sys::signal::Signal;
use std::net::{IpAddr, UdpSocket};

const COUNT: u32 = 300;

fn message(number: u32) -> Vec<u8> {
    payload(number, [100, 3000, 8900, 20_000, 65_000][number as usize % 5])
}

fn send_all(testbed: &Testbed, to: IpAddr, gateway: &GatewayProcess) -> Result<()> {
    let socket = testbed.terminals.namespace.enter(|| UdpSocket::bind("[::]:0"))?;
    let before = gateway.account()?.receive("bulk").offered;
    for number in 0..COUNT {
        socket.send_to(&message(number), (to, 514))?;
    }
    gateway.account_when(|account| account.receive("bulk").offered == before + u64::from(COUNT)).map(drop)
}

fn assert_all_arrive(socket: &UdpSocket) -> Result<()> {
    for number in 0..COUNT {
        assert!(receive(socket)? == message(number), "message {number} has changed, or is out of order");
    }
    Ok(())
}

#[test]
fn they_return_from_the_spool_whole_after_a_restart_and_are_exported_as_they_came() -> Result<()> {
    for (place, mtu) in [(Place::Bridged, 1500), (Place::Bridged, 9000), (Place::Local, 1500), (Place::Local, 9000)] {
        let testbed = testbed(LinkOptions { mtu, queues: 1 })?;
        let folder = tempfile::TempDir::new()?;
        let spool = folder.path().join("spool");
        let start = || start(&testbed, &place.keys("2000/s"), &format!("sweep = true\n[sweep]\ndirectory = {spool:?}"));
        let socket = listen(place.namespace(&testbed), 514)?;
        let mut gateway = start()?;
        gateway.run(&["pause"])?;
        let to = if mtu == 1500 { place.host().v4.into() } else { place.host().v6.into() };
        send_all(&testbed, to, &gateway)?;
        gateway.process.signal(Signal::SIGTERM)?;
        assert!(gateway.process.wait()?.success());

        let pcap = folder.path().join("exported.pcap");
        output_of(
            std::process::Command::new(env!("CARGO_BIN_EXE_floodway")).args(["spool", "export"]).args([&spool, &pcap]),
        )?;
        let lens = output_of(
            std::process::Command::new("tshark").args(["-Y", "udp", "-Tfields", "-eudp.length", "-r"]).arg(pcap),
        )?;
        assert!(lens.lines().eq((0..COUNT).map(|number| (message(number).len() + 8).to_string())), "{lens}");

        let _gateway = start()?;
        assert_all_arrive(&socket)?;
    }
    Ok(())
}

#[test]
fn a_long_probe_finds_that_a_bridged_port_has_opened_at_a_new_mac_address() -> Result<()> {
    let testbed = testbed(LinkOptions::default())?;
    let gateway = start(&testbed, &Place::Bridged.keys("2000/s"), "")?;
    let client = testbed.terminals.namespace.enter(|| UdpSocket::bind("0.0.0.0:0"))?;
    client.send_to(&message(1), (BACKEND.v4, 514))?;
    gateway.account_when(|account| account.0["backends"][0]["up"] == false)?;
    (1..4).try_for_each(|number| client.send_to(&message(number), (BACKEND.v4, 514)).map(drop))?;
    gateway.account_when(|account| account.receive("bulk").queued == 3)?;

    gateway.run(&["pause"])?;
    testbed.backend.namespace.ip(&format!("link set {} address 02:00:00:00:00:77", testbed.backend.interface))?;
    let socket = listen(&testbed.backend.namespace, 514)?;
    std::thread::sleep(std::time::Duration::from_millis(1200));
    gateway.run(&["resume"])?;
    for number in 1..4 {
        assert!(receive(&socket)? == message(number));
    }
    Ok(())
}

#[test]
fn xdp_sheds_long_messages_whole_and_by_priority_while_the_worker_is_held_up() -> Result<()> {
    for mtu in [1500, 9000] {
        let testbed = testbed(LinkOptions { mtu, queues: 1 })?;
        let socket = listen(&testbed.backend.namespace, 514)?;
        let gateway = start(&testbed, &Place::Bridged.keys("unlimited"), "")?;
        let sender = sender(&testbed)?;
        let frames = |number: u32| {
            let mut payload = payload(number, 8000);
            payload[..5].copy_from_slice(if number.is_multiple_of(100) { b"ALARM" } else { b"quiet" });
            let whole = TERMINAL.udp_frame(&BACKEND, number % 3 == 1, [9, 514], &payload);
            if mtu == 9000 { vec![whole] } else { Fragmenter::new(&whole, number).every(1448) }
        };
        let frames = Vec::from_iter((0..5000).flat_map(frames));
        // Twice, as a ring that had lost count of its room would show it the second time.
        for round in 1..=2 {
            gateway
                .process
                .with_thread_stalled("worker-0", || frames.iter().try_for_each(|frame| sender.send(frame)))??;
            let has_all = |account: &StatsSnapshot| {
                account.sum(|flow| flow.offered) + account.passed("no_worker") == round * 5000 && account.is_at_rest()
            };
            let account = gateway.account_when(has_all)?;
            assert!(account.dropped("bulk", "shed") > round * 1000 || account.passed("no_worker") > 0);
            assert_eq!((account.receive("urgent").dropped, account.kernel_dropped()), (0, 0));
            // A datagram that a stall of over a second cuts in two is the only one that can stay incomplete.
            assert!(account.dropped("bulk", "incomplete") <= account.passed("no_worker").min(round));
            let mut urgent = 0;
            while urgent < 50 {
                urgent += usize::from(receive(&socket)?.starts_with(b"ALARM"));
            }
        }
    }
    Ok(())
}
