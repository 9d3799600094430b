//! Drivers that size their receive buffers in whole KiB, and so use only 1,024 bytes of a small chunk in zero-copy.

use crate::rig::{REPLY_RING, Rig, SHORTEST, URGENT};
use af_xdp::ChunkSize;
use floodway::offline::{Driver, NicOptions, SimulatedNic};
use floodway_engine::{HEADROOM, Packet};

const KIB: usize = 1024;
/// A full frame at an MTU of 1500.
const LONGEST: usize = 1514;
/// In copy mode a driver receives into buffers of its own.
const OWN_BUFFER: usize = 2 * KIB;

/// What a NIC does with a frame that is longer than a buffer.
#[derive(Clone, Copy)]
enum Overflow {
    Drops,
    Splits,
}

const DRIVERS: [(&str, Overflow); 3] =
    [("ixgbe", Overflow::Drops), ("igb", Overflow::Splits), ("igc", Overflow::Splits)];

fn receive(nic: &mut SimulatedNic, frame: &[u8], buffer: usize, overflow: Overflow) -> bool {
    match overflow {
        Overflow::Drops => frame.len() <= buffer && nic.receive(frame),
        // XDP sees each piece as a frame, and steers only a whole datagram.
        Overflow::Splits => frame.chunks(buffer).any(|piece| Packet::parse(piece).is_ok() && nic.receive(piece)),
    }
}

/// Offers one frame of every length, and gives the lengths that reach the backend. `chunks` is None in copy mode.
fn delivered_lengths(overflow: Overflow, chunks: Option<ChunkSize>) -> Vec<usize> {
    let buffer = chunks.map_or(OWN_BUFFER, |chunks| (chunks.bytes() - HEADROOM) / KIB * KIB);
    let terminals = NicOptions { zero_copy: chunks.is_some(), ..NicOptions::copy_mode(1024) };
    let mut rig = Rig::with_nics(terminals, NicOptions::copy_mode(REPLY_RING), 4096);
    let mut lengths = Vec::new();
    for len in SHORTEST..=LONGEST {
        rig.offer_by(|nic, frame| receive(nic, frame, buffer, overflow), URGENT, len);
        rig.poll();
        rig.gateway.backends.transmit(u32::MAX, |_, frame| lengths.push(frame.len()));
        rig.gateway.backends.complete();
    }
    lengths
}

#[test]
fn every_length_crosses_a_driver_with_whole_kib_buffers() {
    for (driver, overflow) in DRIVERS {
        for chosen in [None, Some(true), Some(false)] {
            let chunks = Driver::named(driver).zero_copy_chunks(chosen).ok();
            assert!(chosen.is_none_or(|chosen| chosen == chunks.is_some()), "{driver} ignores {chosen:?}");
            assert_eq!(delivered_lengths(overflow, chunks), Vec::from_iter(SHORTEST..=LONGEST), "{driver} {chosen:?}");
        }
    }
}

#[test]
fn with_small_chunks_such_a_driver_would_lose_every_frame_over_one_kib() {
    for (driver, overflow) in DRIVERS {
        assert_eq!(delivered_lengths(overflow, Some(ChunkSize::Small)), Vec::from_iter(SHORTEST..=KIB), "{driver}");
    }
}
