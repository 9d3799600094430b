//! Which replies belong to which requests.

use fastrand::Rng;
use floodway_engine::Direction::{self, Receive, Transmit};
use floodway_engine::Packet;

fn frame(direction: Direction, port: u16, payload: &[u8]) -> Vec<u8> {
    let mut ends = [([10, 0, 0, 1], 40_000), ([192, 0, 2, 1], port)];
    ends.rotate_left(direction as usize);
    let mut frame = Vec::new();
    let ip = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4(ends[0].0, ends[1].0, 64);
    ip.udp(ends[0].1, ends[1].1).write(&mut frame, payload).unwrap();
    frame
}

fn matches(port: u16, request: &[u8], reply: &[u8]) -> bool {
    let (request, reply) = (frame(Receive, port, request), frame(Transmit, port, reply));
    let request = Packet::parse(&request).unwrap().transaction(Receive);
    request.is_some() && request == Packet::parse(&reply).unwrap().transaction(Transmit)
}

fn dns(id: u16, flags: u16) -> Vec<u8> {
    [&id.to_be_bytes()[..], &flags.to_be_bytes(), &[0, 1, 0, 0, 0, 0, 0, 0], b"\x07example\0\0\x01\0\x01"].concat()
}

fn radius(code: u8, id: u8) -> Vec<u8> {
    [&[code, id, 0, 20][..], &[code; 16]].concat()
}

fn sip(start: &str, id: u8) -> Vec<u8> {
    format!(
        "{start}\r\nv: SIP/2.0/UDP a.test;branch=z9hG4bK-{id};rport\r\nVia: SIP/2.0/UDP b.test;branch=z9hG4bKx\r\n\r\n"
    )
    .into()
}

#[test]
fn each_protocols_reply_matches_its_own_request_only() {
    type Message = fn(u8) -> Vec<u8>;
    let protocols: [(u16, Message, Message); 12] = [
        (67, |id| vec![1, 1, 6, 1, 9, 9, 9, id], |id| vec![2, 1, 6, 0, 9, 9, 9, id]),
        (547, |id| [&[12, 0][..], &[1; 31], &[id]].concat(), |id| [&[13, 0][..], &[1; 31], &[id, 7]].concat()),
        (547, |id| vec![5, 0, 0, id], |id| vec![7, 0, 0, id, 1]),
        (53, |id| dns(id.into(), 0x0100), |id| dns(id.into(), 0x8180)),
        (1812, |id| radius(1, id), |id| radius(2, id)),
        (5060, |id| sip("INVITE sip:a@b.test SIP/2.0", id), |id| sip("SIP/2.0 100 Trying", id)),
        (2123, |id| vec![0x40, 1, 0, 4, 0, 0, id, 0], |id| vec![0x40, 2, 0, 4, 0, 0, id, 0]),
        // The answer has a second message behind it.
        (
            2123,
            |id| vec![0x48, 32, 0, 8, 0, 0, 0, 0, 0, 0, id, 0],
            |id| vec![0x58, 33, 0, 8, 0, 1, 2, 3, 0, 0, id, 0, 0x48, 95, 0, 0],
        ),
        (8805, |id| vec![0x20, 1, 0, 4, 0, 0, id, 0], |id| vec![0x20, 2, 0, 4, 0, 0, id, 0]),
        (
            8805,
            |id| [&[0x21, 50, 0, 12][..], &[0; 10], &[id, 0]].concat(),
            |id| [&[0x21, 51, 0, 12][..], &[9; 8], &[0, 0, id, 0]].concat(),
        ),
        (5683, |id| vec![0x41, 1, 0, id, 7], |id| vec![0x60, 0, 0, id]),
        (5683, |id| vec![0x51, 1, 0, 1, id], |id| vec![0x51, 0x45, 9, 9, id]),
    ];
    for (at, (port, request, reply)) in protocols.into_iter().enumerate() {
        assert!(matches(port, &request(1), &reply(1)) && !matches(port, &request(1), &reply(2)), "{at}");
    }
    assert!(matches(7, b"any request", b"any reply"));
}

#[test]
fn no_dns_id_passes_for_another_protocol() {
    for id in 0..=u16::MAX {
        assert!([0, 0x0010, 0x0120].iter().all(|&flags| matches(53, &dns(id, flags), &dns(id, 0x8400))), "{id}");
    }
}

#[test]
fn what_nobody_answers_expects_no_reply() {
    let finals = [
        dns(1, 0x8180),
        radius(5, 1),
        sip("ACK sip:a@b.test SIP/2.0", 1),
        sip("SIP/2.0 200 OK", 1),
        vec![0x60, 0, 0, 1],
        vec![0x40, 2, 0, 4, 0, 0, 1, 0],
        vec![0x20, 2, 0, 4, 0, 0, 1, 0],
    ];
    for payload in finals {
        assert_eq!(Packet::parse(&frame(Receive, 5683, &payload)).unwrap().transaction(Receive), None);
    }
}

#[test]
fn any_payload_has_a_transaction_as_a_reply_however_it_is_cut() {
    let mut random = Rng::with_seed(1);
    for _ in 0..100_000 {
        let len = random.u8(..40);
        let mut payload =
            Vec::from_iter((0..len).map(|_| [0, 1, len, len.wrapping_sub(4), random.u8(..)][random.usize(..5)]));
        payload.iter_mut().take(1).for_each(|first| *first = random.u8(..));
        let frame = frame(Transmit, 5683, &payload);
        let start = &frame[..random.usize(42..=frame.len())];
        assert!(Packet::parse_start(start).unwrap().transaction(Transmit).is_some());
    }
}

#[test]
fn a_sip_response_may_go_to_another_port_than_its_request_came_from() {
    let request = frame(Receive, 5060, &sip("OPTIONS sip:b.test SIP/2.0", 1));
    let mut response = frame(Transmit, 5060, &sip("SIP/2.0 200 OK", 1));
    response[36..38].copy_from_slice(&5060_u16.to_be_bytes());
    let [request, response] = [&request, &response].map(|frame| Packet::parse(frame).unwrap());
    assert_eq!(request.transaction(Receive), response.transaction(Transmit));
}
