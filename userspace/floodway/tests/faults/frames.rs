//! Every size, fragments, tags, and what only passes: all with every offload at its default.

use crate::rig::*;
use anyhow::{Context, Result};
use etherparse::PacketBuilder;
use floodway_engine::{MAX_JUMBO, MAX_MESSAGE};
use floodway_testbed::*;
use std::io::{Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

const PATIENCE: Option<Duration> = Some(Duration::from_secs(20));
/// Where no interface takes it further.
pub const NOBODY: [u8; 6] = [2, 0, 0, 0, 1, 200];

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// A request, with tags of these types and ids.
pub fn frame(tags: &[(u16, u16)], payload: &[u8]) -> Vec<u8> {
    let mut frame = Vec::new();
    // Nobody answers ARP there, so a message that has waited keeps its MAC address.
    let to = BACKEND.sink().v4;
    let builder = PacketBuilder::ethernet2(TERMINAL.mac, NOBODY).ipv4(TERMINAL.v4.octets(), to.octets(), 64);
    builder.udp(40_000, 514).write(&mut frame, payload).expect("it fits");
    frame.splice(12..12, tags.iter().flat_map(|&(kind, id)| [kind, id]).flat_map(u16::to_be_bytes));
    frame
}

/// Sends a datagram of each size to the backend's address and back, between the kernel's own sockets.
pub fn echo(testbed: &Testbed, to: IpAddr, sizes: impl IntoIterator<Item = usize>) -> Result<()> {
    let server = testbed.backend.namespace.enter(|| UdpSocket::bind((to, 514)))?;
    let client = testbed.terminals.namespace.enter(|| UdpSocket::bind("[::]:0"))?;
    [&server, &client].iter().try_for_each(|socket| socket.set_read_timeout(PATIENCE))?;
    let mut buffer = vec![0; 1 << 16];
    for size in sizes {
        let payload = noise(size);
        client.send_to(&payload, (to, 514))?;
        let (len, from) = server.recv_from(&mut buffer).with_context(|| format!("{size} bytes to {to}"))?;
        server.send_to(&buffer[..len], from)?;
        let len = client.recv(&mut buffer).with_context(|| format!("{size} bytes from {to}"))?;
        assert!(buffer[..len] == payload, "{size} bytes came back changed from {to}");
    }
    Ok(())
}

/// Ping, and TCP to the very port whose UDP is steered.
pub fn assert_others_pass(testbed: &Testbed) -> Result<()> {
    for to in [IpAddr::from(BACKEND.v4), BACKEND.v6.into()] {
        run(&testbed.terminals.namespace, &format!("ping -c 1 -w 20 -s 3000 {to}"))?;
        let listener = testbed.backend.namespace.enter(|| TcpListener::bind((to, 514)))?;
        let mut client = testbed.terminals.namespace.enter(|| TcpStream::connect((to, 514)))?;
        let mut server = listener.accept()?.0;
        let mut arrived = Vec::new();
        server.set_read_timeout(PATIENCE)?;
        let writer = std::thread::spawn(move || client.write_all(&noise(300_000)));
        server.read_to_end(&mut arrived)?;
        writer.join().expect("it does not panic")?;
        assert!(arrived == noise(300_000));
    }
    Ok(())
}

/// Every `step`th size up to 9,000 bytes, and the largest there is, over both families. Frames of up to `always_ranked`
/// bytes must be ranked, and so must datagrams in such fragments. Longer ones may pass.
pub fn assert_sizes_arrive(rig: &Rig, step: usize, always_ranked: usize) -> Result<()> {
    let before = rig.at_rest()?;
    let mut least = 0;
    let mut most = 0;
    let longest = 14 + rig.testbed.backend.link.mtu as usize;
    for (to, headers) in [(IpAddr::from(BACKEND.v4), 42), (BACKEND.v6.into(), 62)] {
        let edges = [MAX_MESSAGE, longest].into_iter().flat_map(|len| [len - headers, len - headers + 1]);
        let sizes = (0..=9000).step_by(step).chain(edges).chain([65_507]);
        echo(&rig.testbed, to, sizes.clone())?;
        least += 2 * sizes.clone().filter(|size| longest.min(size + headers) <= always_ranked).count() as u64;
        most += 2 * sizes.count() as u64;
    }
    let after = rig.at_rest()?;
    let ranked = after.sum(|flow| flow.delivered) - before.sum(|flow| flow.delivered);
    assert!(ranked >= least, "{ranked} were ranked, not {least}");
    assert_eq!(ranked + after.passed("oversize") - before.passed("oversize"), most);
    Ok(())
}

fn jumbo() -> Result<Testbed> {
    let link = LinkOptions { mtu: 9000, ..LinkOptions::default() };
    Testbed::with_links(link, link)
}

#[test]
fn every_size_arrives_at_either_mtu_in_either_mode() -> Result<()> {
    for xdp_mode in ["native", "generic"] {
        for testbed in [Testbed::new()?, jumbo()?] {
            let rig = Setup { xdp_mode, ..Setup::default() }.start(testbed)?;
            assert_sizes_arrive(&rig, 1, MAX_JUMBO)?;
            assert_others_pass(&rig.testbed)?;
        }
    }
    Ok(())
}

/// Puts a switch before the terminals' end, and gives a tap on its far side. The switch takes each frame's outer tag
/// out, and the veth carries it beside the frame, as it does for a VLAN device.
fn behind_a_switch(end: &Endpoint) -> Result<RawSocket> {
    let mtu = end.link.mtu;
    end.namespace.ip("link add name switch up type bridge")?;
    end.namespace.ip(&format!("link add name inner up mtu {mtu} master switch type veth peer name outer mtu {mtu}"))?;
    end.namespace.ip(&format!("link set {} master switch", end.interface))?;
    end.namespace.ip("link set outer up")?;
    wait_until("the switch", || {
        end.namespace.ip("-details link show inner").is_ok_and(|it| it.contains("state forwarding"))
    })?;
    RawSocket::open(&end.namespace, "outer")
}

#[test]
fn tagged_frames_of_every_size_arrive_byte_for_byte() -> Result<()> {
    for switched in [false, true] {
        let rig = Setup::default().start(jumbo()?)?;
        let Testbed { terminals, backend, .. } = &rig.testbed;
        let sender = if switched {
            behind_a_switch(terminals)?
        } else {
            RawSocket::open(&terminals.namespace, terminals.interface)?
        };
        let mut receiver = RawSocket::open(&backend.namespace, backend.interface)?;
        // VLAN 9 is urgent. 0xa000 is a priority code, which is part of the tag but not of the id.
        for (tags, priority) in [(&[(0x8100, 7)][..], "bulk"), (&[(0x88a8, 0xa009), (0x8100, 7)], "urgent")] {
            let headers = frame(tags, b"").len();
            let frames: Vec<_> = (0..=9014 - headers).map(|size| frame(tags, &noise(size))).collect();
            for batch in frames.chunks(200) {
                batch.iter().try_for_each(|frame| sender.send(frame))?;
                let arrived = receiver.receive(batch.len(), |frame| frame.starts_with(&NOBODY))?;
                assert!(arrived == batch, "frames of about {} bytes have changed", batch[0].len());
            }
            assert_eq!(rig.at_rest()?.receive(priority).delivered, frames.len() as u64);
        }
    }
    Ok(())
}

#[test]
fn what_is_too_long_for_the_way_out_is_left_to_the_bridge() -> Result<()> {
    let rig =
        Setup::default().start(Testbed::with_links(LinkOptions { mtu: 9000, queues: 1 }, LinkOptions::default())?)?;
    let Testbed { terminals, .. } = &rig.testbed;
    let sender = RawSocket::open(&terminals.namespace, terminals.interface)?;
    for (tags, size) in [(0, 1472), (0, 1473), (1, 1472), (1, 1473), (2, 1468), (2, 1469)] {
        sender.send(&frame(&vec![(0x8100, 7); tags], &noise(size)))?;
    }
    rig.gateway
        .account_when(|account| account.passed("oversize") == 3 && account.receive("bulk").delivered == 3)
        .map(drop)
}
