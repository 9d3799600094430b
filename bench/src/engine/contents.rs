//! The message that each frame of the pool holds. Nothing overwrites it, so a frame brings it again each time round.

use std::net::Ipv4Addr;
use std::sync::Arc;

use etherparse::PacketBuilder;
use floodway::memory::Pipeline;
use floodway_engine::{Frame, HEADROOM, Memory};

use super::RulesAndPayloads;

const FIRST_TERMINAL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 0);
/// Ethernet, IPv4 and UDP.
const HEADERS: usize = 42;

/// Each list is by frame.
pub(super) struct FrameContents<'a> {
    work: &'a RulesAndPayloads,
    payloads: Vec<usize>,
    terminals: Vec<Ipv4Addr>,
    pub lengths: Arc<[u16]>,
}

impl<'a> FrameContents<'a> {
    pub(super) fn new(work: &'a RulesAndPayloads, terminals: u32, frames: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(2);
        let payloads: Vec<usize> = (0..frames).map(|_| random.usize(..work.payloads.len())).collect();
        let terminal = |_| Ipv4Addr::from_bits(FIRST_TERMINAL.to_bits() + random.u32(..terminals));
        let lengths = payloads.iter().map(|&payload| (HEADERS + work.payloads[payload].0.len()) as u16).collect();
        Self { work, payloads, terminals: (0..frames).map(terminal).collect(), lengths }
    }

    /// The priority that a frame's message must get.
    pub(super) fn priority(&self, frame: u32) -> usize {
        self.work.payloads[self.payloads[frame as usize]].1
    }

    /// Takes up to `most` idle frames, and writes their messages.
    pub(super) fn write(&self, pipeline: &mut Pipeline, most: usize) -> Vec<Frame> {
        let port = self.work.config.settings.backends[0].ports[0];
        let frames: Vec<Frame> = std::iter::from_fn(|| pipeline.frames.take()).take(most).collect();
        let write = |frame: Frame| {
            let index = frame.index() as usize;
            let (payload, _) = &self.work.payloads[self.payloads[index]];
            let ethernet = PacketBuilder::ethernet2([2; 6], [4; 6]);
            let headers = ethernet.ipv4(self.terminals[index].octets(), [192, 0, 2, 200], 64).udp(40_000, port);
            let mut bytes = Vec::new();
            headers.write(&mut bytes, payload).expect("the payload fits a datagram");
            pipeline.frames.memory.write(frame, &bytes).frame
        };
        frames.into_iter().map(write).collect()
    }
}

/// Gives a frame's message an id of its own, so that its reply can be told from others.
pub(super) fn number_dns_message(pipeline: &mut Pipeline, frame: &mut Frame) {
    let id = (frame.index() as u16).to_be_bytes();
    pipeline.frames.memory.frame_mut(frame)[HEADROOM + HEADERS..][..2].copy_from_slice(&id);
}

/// Swaps a message's addresses and ports, which makes a request its own reply, and back.
#[inline]
pub(super) fn turn_round(frame: &mut [u8]) {
    frame[HEADERS - 16..HEADERS - 8].rotate_left(4);
    frame[HEADERS - 8..HEADERS - 4].rotate_left(2);
}
