//! Drivers that size their receive buffers in whole KiB, and so use only 1,024 bytes of a frame in zero-copy.

use crate::rig::{REPLY_RING, Rig, SHORTEST, URGENT};
use floodway::offline::{NicOptions, SimulatedNic};
use floodway_engine::{MAX_MESSAGE, Packet};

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

/// Whether floodway binds to this driver in zero-copy.
fn uses_zero_copy(_driver: &str) -> bool {
    false
}

fn receive(nic: &mut SimulatedNic, frame: &[u8], buffer: usize, overflow: Overflow) -> bool {
    match overflow {
        Overflow::Drops => frame.len() <= buffer && nic.receive(frame),
        // XDP sees each piece as a frame, and steers only a whole datagram.
        Overflow::Splits => frame.chunks(buffer).any(|piece| Packet::parse(piece).is_ok() && nic.receive(piece)),
    }
}

/// Offers one frame of every length, and gives the lengths that reach the backend.
fn delivered_lengths(overflow: Overflow, zero_copy: bool) -> Vec<usize> {
    let buffer = if zero_copy { MAX_MESSAGE / KIB * KIB } else { OWN_BUFFER };
    let terminals = NicOptions { zero_copy, ..NicOptions::copy_mode(1024) };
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
        assert_eq!(delivered_lengths(overflow, uses_zero_copy(driver)), Vec::from_iter(SHORTEST..=LONGEST), "{driver}");
    }
}

#[test]
fn in_zero_copy_such_a_driver_would_lose_every_frame_over_one_kib() {
    for (driver, overflow) in DRIVERS {
        assert_eq!(delivered_lengths(overflow, true), Vec::from_iter(SHORTEST..=KIB), "{driver}");
    }
}
