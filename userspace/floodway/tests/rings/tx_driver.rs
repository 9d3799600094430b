//! A zero-copy driver with a hardware TX queue that takes all it is given, and the link behind it.

use crate::rig::read;
use floodway::offline::SimulatedNic;
use std::collections::VecDeque;

/// igb and igc report this many sent frames at once, or fewer after a timer, in nanoseconds.
const GROUP: usize = 16;
const GROUP_TIMER: u64 = 250_000;

/// When a NIC lets its driver know that frames have been sent.
#[derive(Clone, Copy, Debug)]
pub enum Completion {
    EachFrame,
    /// igb and igc.
    InGroups,
    /// ice.
    WhenEmpty,
}

/// When a message is on the link.
#[derive(Clone, Copy)]
pub struct Departure {
    pub kind: u8,
    pub start: u64,
    pub end: u64,
}

pub struct TxDriver {
    completion: Completion,
    megabits: u32,
    /// When each frame that is not completed has left, or will have.
    queue: VecDeque<u64>,
    /// Of all frames that it has taken, in order.
    pub departures: Vec<Departure>,
}

/// In nanoseconds, with Ethernet's padding, preamble, checksum and gap.
pub fn time_on_link(len: usize, megabits: u32) -> u64 {
    (len.max(60) as u64 + 24) * 8000 / u64::from(megabits)
}

impl TxDriver {
    pub fn new(completion: Completion, megabits: u32, nic: &mut SimulatedNic) -> Self {
        nic.set_needs_kick(true);
        Self { completion, megabits, queue: VecDeque::new(), departures: Vec::new() }
    }

    /// The driver completes and takes frames only in a NAPI poll, and only a kick brings one about.
    pub fn run(&mut self, nic: &mut SimulatedNic, now: u64) {
        if nic.take_calls().sendto == 0 {
            return;
        }
        let reported = self.reported(now);
        let mut oldest = self.queue.drain(..reported);
        nic.complete_some(|| oldest.next().is_some());
        drop(oldest);
        nic.transmit(u32::MAX, |_, frame| {
            let start = self.departures.last().map_or(now, |last| last.end.max(now));
            let end = start + time_on_link(frame.len(), self.megabits);
            self.queue.push_back(end);
            self.departures.push(Departure { kind: read(frame).0, start, end });
        });
    }

    /// How many frames of the queue the NIC has reported as sent.
    fn reported(&self, now: u64) -> usize {
        let sent = self.queue.partition_point(|&end| end <= now);
        match self.completion {
            Completion::EachFrame => sent,
            Completion::InGroups if sent > 0 && now - self.queue[sent - 1] >= GROUP_TIMER => sent,
            Completion::InGroups => sent / GROUP * GROUP,
            Completion::WhenEmpty if sent == self.queue.len() => sent,
            Completion::WhenEmpty => 0,
        }
    }
}
