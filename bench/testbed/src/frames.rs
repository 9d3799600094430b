//! How a sink reads a frame: as a load's message, or as one of pktgen's.

use std::net::{IpAddr, SocketAddr};

use etherparse::{NetSlice, SlicedPacket, TransportSlice};

use crate::stamp::Stamp;
use crate::tally::Tally;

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
        let (from, to, dscp, checksum): (IpAddr, IpAddr, _, _) = match packet.net? {
            NetSlice::Ipv4(ip) => {
                let from = ip.header().source();
                let to = ip.header().destination();
                (from.into(), to.into(), ip.header().dcp().value(), header.calc_checksum_ipv4_raw(from, to, payload))
            }
            NetSlice::Ipv6(ip) => {
                let from = ip.header().source();
                let to = ip.header().destination();
                let class = ip.header().traffic_class();
                (from.into(), to.into(), class >> 2, header.calc_checksum_ipv6_raw(from, to, payload))
            }
            NetSlice::Arp(_) => return None,
        };
        let from = (from, header.source_port).into();
        let to = (to, header.destination_port).into();
        Some(Self { from, to, dscp, payload, intact: (header.checksum != 0).then(|| checksum == Ok(header.checksum)) })
    }
}

/// Counts a frame that is known to be a load's, as `datagram` if it still parses.
pub fn record_message(tally: &mut Tally, frame: &[u8], datagram: Option<Datagram<'_>>, at_backend: bool, time: u64) {
    let intact = datagram.filter(|datagram| datagram.intact == Some(true));
    match intact.and_then(|datagram| Some((Stamp::read(datagram.payload)?, datagram))) {
        Some((stamp, Datagram { from, to, payload, .. })) => {
            let (terminal, backend) = if at_backend { (from, to) } else { (to, from) };
            tally.record(&stamp, (terminal, backend.port(), payload.len()), time);
        }
        None => tally.record_damaged(Stamp::read(frame).map_or(0, |stamp| stamp.class)),
    }
}

/// Each pktgen device numbers its own frames. They are told apart by source port, and a class is those whose first
/// frame had the same destination port and DSCP.
#[derive(Default)]
pub struct Pktgen {
    /// Each one's source port and class.
    devices: Vec<(u16, u8)>,
}

impl Pktgen {
    const MAX_DEVICES: usize = 256;

    pub fn record(&mut self, tally: &mut Tally, frame: &[u8], time: u64) -> anyhow::Result<()> {
        let Some(Datagram { from, to, dscp, payload, intact }) = Datagram::parse(frame) else { return Ok(()) };
        let header = payload.as_chunks().0.first_chunk().map(|words| words.map(u32::from_be_bytes));
        let Some([PKTGEN_MAGIC, number, seconds, micros]) = header else { return Ok(()) };
        let class = match self.devices.iter().find(|(port, _)| *port == from.port()) {
            Some(&(_, class)) => class,
            None => {
                anyhow::ensure!(
                    self.devices.len() < Self::MAX_DEVICES,
                    "frames come from over {} source ports; give each pktgen device one of its own, and only one",
                    Self::MAX_DEVICES
                );
                let class = tally.class_named(format!("port-{}-dscp-{dscp}", to.port()));
                self.devices.push((from.port(), class));
                class
            }
        };
        // It counts from 1.
        let sequence = u64::from(from.port()) << 32 | u64::from(number.wrapping_sub(1));
        let scheduled = u64::from(seconds) * 1_000_000_000 + u64::from(micros) * 1000;
        match intact {
            Some(false) => tally.record_damaged(class),
            _ => tally.record(&Stamp { class, sequence, scheduled }, (from, to.port(), payload.len()), time),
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
        let mut tally = Tally::default();
        let mut record = |frame: &[u8]| record_message(&mut tally, frame, Datagram::parse(frame), true, 0);
        record(&frame);
        let datagram = frame.len() - payload.len() - 8..frame.len();
        for index in datagram.clone() {
            let mut damaged = frame.clone();
            damaged[index] ^= 1;
            record(&damaged);
        }
        let all = tally.report().all();
        assert_eq!((all.received, all.damaged), (1, datagram.len() as u64));
    }

    #[test]
    fn pktgen_s_gaps_are_counted_for_each_device_and_its_times_are_microseconds() -> anyhow::Result<()> {
        let mut pktgen = Pktgen::default();
        let mut tally = Tally::default();
        for (device, port, number) in [(9, 514, 1), (10, 514, 1), (9, 514, 70), (10, 514, 2), (11, 515, 5)] {
            let header = [PKTGEN_MAGIC, number, 1_800_000_000, 100].map(u32::to_be_bytes);
            pktgen.record(&mut tally, &frame(device, port, header.as_flattened()), 1_800_000_000_000_101_500)?;
        }
        pktgen.record(&mut tally, &frame(12, 516, b"somebody else's traffic"), 0)?;
        let received = tally.report();
        assert_eq!(received.names, ["port-514-dscp-0", "port-515-dscp-0"]);
        let counts = [0, 1].map(|class| (received.class(class).received, received.class(class).numbered));
        assert_eq!((counts, received.all().latency.max()), ([(4, 72), (1, 5)], 1500));
        Ok(())
    }
}
