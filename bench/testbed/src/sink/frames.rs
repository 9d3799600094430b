//! How a sink reads a frame: as a load's message, or as one of pktgen's.

use std::net::SocketAddr;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use super::counter::{ArrivalCounter, FlowKey};
use crate::stamp::Stamp;

/// pktgen's payloads start with this, a sequence number, seconds and microseconds, each in 32 big-endian bits.
const PKTGEN_MAGIC: u32 = 0xbe9b_e955;

pub struct Datagram<'a> {
    pub from: SocketAddr,
    pub to: SocketAddr,
    dscp: u8,
    payload: &'a [u8],
    /// None if it has no checksum.
    intact: Option<bool>,
}

impl<'a> Datagram<'a> {
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let packet = SlicedPacket::from_ethernet(frame).ok()?;
        let TransportSlice::Udp(udp) = packet.transport? else { return None };
        let header = udp.to_header();
        let payload = udp.payload();
        let from: SocketAddr;
        let to: SocketAddr;
        let dscp;
        let checksum;
        match packet.net? {
            NetSlice::Ipv4(ip) => {
                let ip = ip.header();
                from = (ip.source(), header.source_port).into();
                to = (ip.destination(), header.destination_port).into();
                dscp = ip.dcp().value();
                checksum = header.calc_checksum_ipv4_raw(ip.source(), ip.destination(), payload);
            }
            NetSlice::Ipv6(ip) => {
                let ip = ip.header();
                from = (ip.source(), header.source_port).into();
                to = (ip.destination(), header.destination_port).into();
                dscp = ip.traffic_class() >> 2;
                checksum = header.calc_checksum_ipv6_raw(ip.source(), ip.destination(), payload);
            }
            NetSlice::Arp(_) => return None,
        }
        let intact = (header.checksum != 0).then(|| checksum == Ok(header.checksum));
        Some(Self { from, to, dscp, payload, intact })
    }
}

/// Whether a frame is a ping or an empty datagram over IPv4, which a gateway sends to its servers.
pub fn is_health_probe(frame: &[u8]) -> bool {
    const EMPTY_DATAGRAM: usize = 42;
    const ICMP: u8 = 1;
    frame.get(12..14) == Some(&[0x08, 0x00]) && (frame.len() == EMPTY_DATAGRAM || frame.get(23) == Some(&ICMP))
}

/// Counts a frame that is known to be a load's, as `datagram` if it still parses.
pub fn record_message(
    counter: &mut ArrivalCounter,
    frame: &[u8],
    datagram: Option<Datagram<'_>>,
    at_backend: bool,
    time: u64,
) {
    let intact = datagram.filter(|datagram| datagram.intact == Some(true));
    match intact.and_then(|datagram| Some((Stamp::read(datagram.payload)?, datagram))) {
        Some((stamp, Datagram { from, to, payload, .. })) => {
            let (terminal, backend) = if at_backend { (from, to) } else { (to, from) };
            let flow = FlowKey { terminal, backend_port: backend.port(), size: payload.len() };
            counter.record(&stamp, flow, time);
        }
        None => counter.record_damaged(Stamp::read(frame).map_or(0, |stamp| stamp.class)),
    }
}

/// Each pktgen device numbers its own frames. They are told apart by source port, and a class is those whose first
/// frame had the same destination port and DSCP.
#[derive(Default)]
pub struct PktgenDecoder {
    devices: Vec<PktgenDevice>,
}

struct PktgenDevice {
    source_port: u16,
    class: u8,
}

impl PktgenDecoder {
    const MAX_DEVICES: usize = 256;

    pub fn record(&mut self, counter: &mut ArrivalCounter, frame: &[u8], time: u64) -> anyhow::Result<()> {
        let Some(Datagram { from, to, dscp, payload, intact }) = Datagram::parse(frame) else { return Ok(()) };
        let header = payload.as_chunks().0.first_chunk().map(|words| words.map(u32::from_be_bytes));
        let Some([PKTGEN_MAGIC, number, seconds, micros]) = header else { return Ok(()) };
        let class = match self.devices.iter().find(|device| device.source_port == from.port()) {
            Some(device) => device.class,
            None => {
                anyhow::ensure!(
                    self.devices.len() < Self::MAX_DEVICES,
                    "frames come from over {} source ports; give each pktgen device one of its own, and only one",
                    Self::MAX_DEVICES
                );
                let class = counter.class_named(format!("port-{}-dscp-{dscp}", to.port()));
                self.devices.push(PktgenDevice { source_port: from.port(), class });
                class
            }
        };
        // It counts from 1.
        let sequence = u64::from(from.port()) << 32 | u64::from(number.wrapping_sub(1));
        let scheduled = u64::from(seconds) * 1_000_000_000 + u64::from(micros) * 1000;
        let flow = FlowKey { terminal: from, backend_port: to.port(), size: payload.len() };
        match intact {
            Some(false) => counter.record_damaged(class),
            _ => counter.record(&Stamp { class, sequence, scheduled }, flow, time),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(source_port: u16, port: u16, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        let builder = etherparse::PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([192, 0, 2, 1], [192, 0, 2, 200], 64);
        builder.udp(source_port, port).write(&mut frame, payload).unwrap();
        frame
    }

    #[test]
    fn a_flipped_bit_anywhere_in_the_datagram_is_damage() {
        let payload = [b"ALARM".as_slice(), &Stamp { class: 2, sequence: 9, scheduled: 0 }.to_bytes()].concat();
        let frame = frame(40_000, 514, &payload);
        let mut counter = ArrivalCounter::default();
        let mut record = |frame: &[u8]| record_message(&mut counter, frame, Datagram::parse(frame), true, 0);
        record(&frame);
        let datagram = frame.len() - payload.len() - 8..frame.len();
        for index in datagram.clone() {
            let mut damaged = frame.clone();
            damaged[index] ^= 1;
            record(&damaged);
        }
        let all = counter.report().all();
        assert_eq!((all.received, all.damaged), (1, datagram.len() as u64));
    }

    #[test]
    fn pktgen_s_gaps_are_counted_for_each_device_and_its_times_are_microseconds() -> anyhow::Result<()> {
        let mut pktgen = PktgenDecoder::default();
        let mut counter = ArrivalCounter::default();
        for (device, port, number) in [(9, 514, 1), (10, 514, 1), (9, 514, 70), (10, 514, 2), (11, 515, 5)] {
            let header = [PKTGEN_MAGIC, number, 1_800_000_000, 100].map(u32::to_be_bytes);
            pktgen.record(&mut counter, &frame(device, port, header.as_flattened()), 1_800_000_000_000_101_500)?;
        }
        pktgen.record(&mut counter, &frame(12, 516, b"somebody else's traffic"), 0)?;
        let received = counter.report();
        assert_eq!(received.names, ["port-514-dscp-0", "port-515-dscp-0"]);
        let counts = [0, 1].map(|class| (received.class(class).received, received.class(class).numbered));
        assert_eq!((counts, received.all().latency.max()), ([(4, 72), (1, 5)], 1500));
        Ok(())
    }
}
