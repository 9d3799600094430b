//! The frame parser, and all that reads a frame after it.

use crate::config::EVERY_KEY;
use crate::mutate::fuzz;
use anyhow::Result;
use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use floodway::Config;
use floodway_engine::rules::Action;
use floodway_engine::{Direction, Fragment, Packet, Router, SteerDecision, finish_checksum};

/// IPv4 and IPv6, bare and with options or extension headers, under no, one and two tags.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    for payload in [&b""[..], b"ALARM", b"<13>1 status\r\nResource-Priority: wps.0 \x80\x00\x20"] {
        let ethernet = || PacketBuilder::ethernet2([2; 6], [4; 6]);
        let mut v4 = Vec::new();
        let mut v6 = Vec::new();
        ethernet().ipv4([192, 0, 2, 1], [192, 0, 2, 200], 64).udp(514, 514).write(&mut v4, payload).expect("it fits");
        ethernet().ipv6([0x20; 16], [0x21; 16], 64).udp(514, 514).write(&mut v6, payload).expect("it fits");
        let mut options = v4.clone();
        let mut extended = v6.clone();
        options.splice(34..34, [1; 4]);
        (options[14], options[17]) = (0x46, options[17] + 4);
        extended.splice(54..54, [60, 0, 1, 4, 0, 0, 0, 0, 17, 0, 1, 4, 0, 0, 0, 0]);
        (extended[20], extended[19]) = (0, extended[19] + 16);
        for frame in [v4, v6, options, extended] {
            for tags in [&[][..], &[0x81, 0, 0, 7], &[0x88, 0xa8, 0, 9, 0x81, 0, 0, 7]] {
                frames.push([&frame[..12], tags, &frame[12..]].concat());
            }
        }
    }
    frames
}

#[test]
fn any_frame_is_read_as_another_parser_reads_it() -> Result<()> {
    let config = Config::parse(EVERY_KEY)?;
    let router = Router::new(&config.settings);
    let table = config.rules.of(0).compile();
    let words: [&[u8]; 12] = [
        &[0],
        &[8],
        &[17],
        &[43],
        &[44],
        &[51],
        &[0x4f],
        &[0xff, 0xff],
        &[8, 0],
        &[0x86, 0xdd],
        &[0x81, 0, 0, 7],
        &[0; 64],
    ];
    fuzz(seeds(), &words, |frame| {
        let steered = Direction::BOTH.map(|direction| router.steer(frame, direction));
        let mut finished = frame.to_vec();
        finish_checksum(&mut finished);
        let changed: Vec<_> = (0..frame.len()).filter(|&at| frame[at] != finished[at]).collect();
        let theirs = SlicedPacket::from_ethernet(frame).ok().and_then(|sliced| sliced.transport);
        let Ok(packet) = Packet::parse(frame) else {
            let is_taken = steered.iter().any(|steer| matches!(steer, SteerDecision::Take { .. }));
            assert!(changed.is_empty() && (!is_taken || Fragment::parse(frame).is_some_and(|it| it.is_first())));
            return Ok(false);
        };
        let start = packet.payload().as_ptr().addr() - frame.as_ptr().addr();
        assert!(changed.iter().all(|at| (start - 2..start).contains(at)), "only the checksum may change");
        if let Some(TransportSlice::Udp(udp)) = theirs {
            assert_eq!(
                (packet.source_port(), packet.destination_port(), packet.payload()),
                (udp.source_port(), udp.destination_port(), udp.payload())
            );
        }
        for direction in Direction::BOTH {
            assert!(matches!(table.action(table.first_match(&packet, direction), direction), Action::Rank(0 | 1)));
        }
        Ok(true)
    })
}
