//! The least that a transport can do, which is what DPDK's harness does too.
//!
//! Frames go round through a queue that stands in for the RX and fill rings, so they are as cold as there.
#![allow(unsafe_code)]

use std::sync::Arc;

use af_xdp::Descriptor;
use floodway::memory::Pipeline;
use floodway::offline::{BackendStatus, Egress, Transport};
use floodway_engine::{BATCH, Direction, FRAME_SIZE, Frame, HEADROOM, Memory, Message};

use super::FRAMES;
use super::contents::turn_round;

/// In each round it brings one batch, and takes one.
pub(super) struct Loopback {
    ring: Vec<u32>,
    received: usize,
    refilled: usize,
    /// By frame.
    lengths: Arc<[u16]>,
    has_replies: bool,
    batch: Vec<Message>,
    room: usize,
    /// While it is there, it gets the frames that leave.
    pub sent: Option<Vec<u32>>,
}

impl Loopback {
    pub(super) fn new(frames: Vec<Frame>, lengths: Arc<[u16]>, has_replies: bool) -> Self {
        assert_eq!(frames.len(), FRAMES);
        let ring = frames.into_iter().map(Frame::lend).collect();
        let batch = Vec::with_capacity(BATCH);
        Self { ring, received: 0, refilled: 0, lengths, has_replies, batch, room: 0, sent: None }
    }

    /// Fills the batch from the next place in the ring.
    #[inline(always)]
    fn take_batch(&mut self, pipeline: &Pipeline) {
        let view = &pipeline.frames.memory;
        let lengths = &self.lengths[..];
        self.batch.extend(self.ring[self.received % FRAMES..][..BATCH].iter().map(|&index| {
            let address = index as usize * FRAME_SIZE + HEADROOM;
            // SAFETY: the ring has each lent frame once.
            unsafe {
                view.received(Descriptor {
                    address: address as u64,
                    len: lengths[index as usize].into(),
                    is_continued: false,
                })
            }
        }));
    }

    /// The idle frames that refill the ring are the ones just freed, so each still holds its message.
    #[inline(always)]
    fn refill(&mut self, pipeline: &mut Pipeline, place: usize) {
        for slot in self.ring[place % FRAMES..][..BATCH].iter_mut().rev() {
            *slot = pipeline.frames.take().expect("a batch was just freed").lend();
        }
    }

    /// Passes the next frames through as the replies to what they last held, a turn of the ring ago.
    fn answer(&mut self, pipeline: &mut Pipeline, now: u64) {
        let turn_all = |batch: &mut [Message], pipeline: &mut Pipeline| {
            batch.iter_mut().for_each(|message| turn_round(pipeline.frames.memory.message_mut(message)));
        };
        self.take_batch(pipeline);
        turn_all(&mut self.batch, pipeline);
        pipeline.receive(Direction::Transmit, &mut self.batch, now);
        assert_eq!(pipeline.dequeue(0, Direction::Transmit, BATCH, now, &mut self.batch), BATCH);
        turn_all(&mut self.batch, pipeline);
        pipeline.complete_all(self.batch.drain(..).map(|message| message.frame), Ok(()));
        self.refill(pipeline, self.received);
    }
}

impl Transport for Loopback {
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        assert!(self.received - self.refilled < FRAMES, "the ring is never empty");
        if self.has_replies {
            self.answer(pipeline, now);
        }
        self.take_batch(pipeline);
        self.received += BATCH;
        self.room = BATCH;
        pipeline.receive(Direction::Receive, &mut self.batch, now);
        BATCH as u32
    }

    fn room(&self) -> usize {
        self.room
    }

    fn send(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>) {
        assert_eq!(messages.len(), BATCH, "a whole batch waited, and nothing holds it back");
        if let Some(sent) = &mut self.sent {
            sent.extend(messages.iter().map(|message| message.frame.index()));
        }
        pipeline.complete_all(messages.drain(..).map(|message| message.frame), Ok(()));
        self.refill(pipeline, self.refilled);
        self.refilled += BATCH;
        self.room = 0;
    }

    fn flush(&mut self, _: &mut Pipeline) {}
}

impl Egress for Loopback {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        Some(self)
    }

    fn status(&mut self, _: u64) -> BackendStatus {
        BackendStatus::default()
    }
}
