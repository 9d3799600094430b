//! Frames of every make, sound and broken.

use crate::ram::arrive;
use crate::rig::{Rig, backend, settings};
use crate::wire::{Datagram, octets, pick};
use fastrand::Rng;
use floodway_engine::{Direction, Fragment, MAX_MESSAGE, Memory, Packet, Rate, finish_checksum};

/// A damaged frame, and the datagram that the parser and a plain reading agree it has.
fn damaged(random: &mut Rng) -> (Vec<u8>, Option<Datagram>) {
    let datagram = Datagram::random(random, &[9, 1000, 1001]);
    assert_eq!(Datagram::read(&datagram.frame(random).0).as_ref(), Some(&datagram));
    let mut bytes = datagram.damaged_frame(random);
    finish_checksum(&mut bytes);
    let parsed = Packet::parse(&bytes).ok().map(|packet| Datagram {
        addresses: [packet.source(), packet.destination()],
        ports: [packet.source_port(), packet.destination_port()],
        dscp: packet.dscp(),
        vlan: packet.vlan(),
        payload: packet.payload().into(),
    });
    assert_eq!(parsed, Datagram::read(&bytes), "{bytes:02x?}");
    (bytes, parsed)
}

#[test]
fn any_frame_is_read_rightly_or_counted_as_a_stray_and_none_leaks() {
    let mut settings = settings(2, 256, Rate::Unlimited);
    settings.backends.push(backend(1, 2, 256, Rate::Unlimited));
    let mut rig = Rig::new(settings);
    let random = &mut Rng::with_seed(1);
    let mut strays = 0;
    for _ in 0..1200 {
        let direction = pick(random, &Direction::BOTH);
        let mut batch = Vec::new();
        let mut expected = [vec![], vec![]];
        for _ in 0..random.usize(..100) {
            let (bytes, datagram) = damaged(random);
            if Fragment::parse(&bytes).is_some() {
                continue;
            }
            // The pool's frames still have earlier messages' bytes beyond this one's end.
            batch.push(arrive(&mut rig.workers[0], &bytes));
            match datagram.map(|it| it.ports[1 - direction as usize]) {
                Some(port @ (1000 | 1001)) => expected[usize::from(port - 1000)].push(bytes),
                _ => strays += 1,
            }
        }
        rig.workers[0].receive(direction, &mut batch, rig.now);
        for (backend, mut expected) in expected.into_iter().enumerate() {
            rig.workers[0].dequeue(backend, direction, 100, rig.now, &mut batch);
            let mut left = Vec::from_iter(batch.iter().map(|it| rig.workers[0].frames.memory.message(it)));
            left.sort_unstable();
            expected.sort_unstable();
            assert_eq!(left, expected);
            rig.offered += expected.len() as u64;
            rig.complete(0, batch.drain(..).map(|message| message.frame), Ok(()));
        }
    }
    assert!(rig.workers[0].strays() == strays && rig.offered > 10_000);
    rig.finish();
}

/// The ones'-complement sum of RFC 1071.
fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum, pair| {
        let (sum, carry) = sum.overflowing_add(u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]));
        sum + u16::from(carry)
    })
}

#[test]
fn exactly_the_unfinished_checksums_are_finished() {
    let random = &mut Rng::with_seed(1);
    for (len, sums_to_zero) in (0..=MAX_MESSAGE).chain([9000, 65_000]).flat_map(|len| [(len, false), (len, true)]) {
        let datagram =
            Datagram { payload: (0..len).map(|_| random.u8(..)).collect(), ..Datagram::random(random, &[0]) };
        let (mut frame, udp) = datagram.frame(random);
        let pseudo = [datagram.addresses.map(octets).concat(), vec![0, 17, frame[udp + 4], frame[udp + 5]]].concat();
        let checksum = |frame: &[u8]| !sum(&[&pseudo, &frame[udp..][..8 + len]].concat());
        if sums_to_zero {
            let port = checksum(&frame);
            frame[udp..][..2].copy_from_slice(&port.to_be_bytes());
        }
        let unfinished = sum(&pseudo);
        let finished = if sums_to_zero { 0xffff } else { checksum(&frame) };
        let with = |stored: u16| [&frame[..udp + 6], &stored.to_be_bytes(), &frame[udp + 8..]].concat();
        for stored in [unfinished, finished, 0, unfinished ^ 1, !unfinished] {
            let mut frame = with(stored);
            finish_checksum(&mut frame);
            assert_eq!(frame, with(if stored == unfinished { finished } else { stored }), "{len} bytes, {stored:#x}");
        }
    }
}
