//! Dequeuing requests through a [`Gate`], which sends each, holds it or diverts it to a lane.

use super::Engine;
use crate::account::Reason;
use crate::class::RETURNED;
use crate::pool::{Frame, FrameCache, Memory, Message};
use crate::queue::{Gate, GateCandidate, GateVerdict, LANES, Origin};
use crate::set::{LaneSet, PrioritySet};
use crate::sweep::batch::Record;

/// The most frames that one dequeue looks at.
const MAX_CHECKS: u32 = 512;
const MAC_LEN: usize = 6;

/// What the gate has held back since the last dequeue began.
#[derive(Default)]
pub(super) struct GateHolds {
    /// The last dequeue had a gate.
    pub is_set: bool,
    /// By lane.
    pub lanes: [PrioritySet; LANES],
    /// The priorities whose next message from the disk is held.
    pub returns: PrioritySet,
    /// The lanes of those messages.
    return_lanes: LaneSet,
    checks: u32,
    /// The lane that was served last. It outlasts a dequeue.
    last_lane: usize,
}

impl Engine {
    /// The lanes that have messages in memory or on disk. A gate must keep sending a destination to such a lane.
    pub fn lanes_in_use(&self) -> LaneSet {
        self.directions.receive.chains.occupied() | self.spool.lanes() | self.gate_holds.return_lanes
    }

    /// From now on a dequeue without a gate stops at a request that arrived before `time`. Says whether the last one did.
    /// Do not rely on it while anything is swept.
    #[inline]
    pub fn require_gate_before(&mut self, time: u64) -> bool {
        self.gate_before = time;
        std::mem::take(&mut self.needs_gate)
    }

    /// Takes back the messages from `first` on, if any is too old to leave without a gate. Says whether it did.
    #[inline]
    pub(super) fn keep_for_gate(&mut self, first: usize, out: &mut Vec<Message>) -> bool {
        let metadata = self.metadata.view();
        self.needs_gate = out[first..].iter().any(|message| metadata.of(&message.frame).arrived() < self.gate_before);
        if self.needs_gate {
            std::hint::cold_path();
            let chains = &mut self.directions.receive.chains;
            for message in out.drain(first..).rev() {
                let class = metadata.of(&message.frame).class();
                chains.count_served(class.priority(), class.group(), -1);
                chains.push_front(message.frame, class);
            }
        }
        self.needs_gate
    }

    /// Lets the gate be asked again about all that it held.
    #[inline(never)]
    pub(super) fn reset_gate_holds(&mut self, is_gated: bool) {
        for priority in self.gate_holds.returns.iter() {
            self.set_returns_held(priority, false);
        }
        self.gate_holds = GateHolds { is_set: is_gated, last_lane: self.gate_holds.last_lane, ..GateHolds::default() };
        self.directions.receive.chains.sort();
    }

    fn set_returns_held(&mut self, priority: usize, held: bool) {
        let class = self.returned_class(priority);
        let chains = &mut self.directions.receive.chains;
        if let Some(queue) = chains.find(class) {
            chains.set_tail(queue, held);
        }
    }

    /// The priorities that have a diverted message to send.
    #[inline]
    pub(super) fn waiting_in_lanes(&self) -> PrioritySet {
        let chains = &self.directions.receive.chains;
        let mut waiting = PrioritySet::EMPTY;
        for lane in chains.occupied().iter() {
            waiting |= chains.ready_in(lane) - self.gate_holds.lanes[lane];
        }
        waiting
    }

    /// The next lane, in turn, in which a priority may send.
    fn next_lane(&mut self, priority: usize) -> Option<usize> {
        let chains = &self.directions.receive.chains;
        let holds = &self.gate_holds;
        let open = || chains.lanes().filter(|&lane| (chains.ready_in(lane) - holds.lanes[lane]).contains(priority));
        let lane = open().find(|&lane| lane > holds.last_lane).or_else(|| open().next())?;
        self.gate_holds.last_lane = lane;
        Some(lane)
    }

    /// Puts one message of a priority to the gate. Gives the units of the pace that it spent, or `None` if this dequeue
    /// can do no more for the priority.
    #[inline(never)]
    pub(super) fn serve_through<M: Memory>(
        &mut self,
        gate: &mut dyn Gate,
        priority: usize,
        now: u64,
        frames: &mut FrameCache<M>,
        out: &mut Vec<Message>,
    ) -> Option<i64> {
        self.gate_holds.checks += 1;
        let lane = self.next_lane(priority).filter(|_| self.gate_holds.checks <= MAX_CHECKS)?;
        let chains = &mut self.directions.receive.chains;
        let queue = chains.next_in_turn(lane, priority);
        let is_returned = chains.queue(queue).class.group() == RETURNED;
        let origin =
            if is_returned { Origin::Spool { moving: self.spool.moving(priority) } } else { Origin::Lane(lane) };
        let oldest = now.saturating_sub(self.max_age[priority]);
        chains.queue(queue).chain.prefetch_second(self.metadata.view(), &frames.memory);
        let verdict = chains.queue(queue).chain.peek(self.metadata.view(), |message, meta| {
            let arrived = meta.arrived();
            if arrived < oldest {
                return None;
            }
            let frame = frames.contiguous(message, &mut self.scratch);
            let verdict = gate.check(GateCandidate { frame, priority, arrived, origin });
            if let Some(size) = self.metadata.view().long_size(meta) {
                frames.memory.message_mut(message)[..MAC_LEN].copy_from_slice(&self.scratch[..MAC_LEN]);
                self.gate_holds.checks += size.frames - 1;
            }
            Some(verdict)
        });
        match verdict.expect("a queue in use holds a message") {
            None => {
                let frame = self.pop_in_turn(queue);
                self.drop_held(frame, Reason::Expired, frames);
            }
            Some(GateVerdict::Send) => {
                out.push(self.take_served(queue, now, frames));
                return Some(self.directions.receive.arbiter.pace.cost(&out[out.len() - 1..], self.metadata.view()));
            }
            Some(GateVerdict::Delivered) => {
                let frame = self.take_served(queue, now, frames).frame;
                self.release_continuations(&frame, frames);
                self.complete(self.metadata.view().of(&frame).class(), 1, Ok(()));
                frames.free(frame);
            }
            Some(GateVerdict::Wait) => self.gate_holds.lanes[lane].insert(priority),
            Some(GateVerdict::Skip) => {
                self.gate_holds.lanes[lane].insert(priority);
                chains.skip_turn(queue);
            }
            Some(GateVerdict::Divert { lane, whole_destination }) if is_returned => {
                self.divert_returned(queue, lane, whole_destination, gate.stalled(), frames);
            }
            Some(GateVerdict::Divert { lane, .. }) => {
                let frame = self.pop_in_turn(queue);
                let key = self.metadata.view().of(&frame).class().in_lane(lane);
                self.directions.receive.chains.push_to(frame, key, self.spool.has_earlier(key));
            }
        }
        Some(0)
    }

    fn pop_in_turn(&mut self, queue: u32) -> Frame {
        let chains = &mut self.directions.receive.chains;
        let key = chains.queue(queue).class;
        if key.group() == RETURNED {
            self.spool.note_dequeued(key.priority());
        }
        chains.pop_in_turn(queue)
    }

    fn take_served<M: Memory>(&mut self, queue: u32, now: u64, frames: &FrameCache<M>) -> Message {
        let frame = self.pop_in_turn(queue);
        let meta = self.metadata.view().of(&frame);
        let message = meta.message(frame);
        let source = self.source_of(&message, frames);
        let state = &mut self.directions.receive;
        state.chains.count_served(source.priority(), source.group(), 1);
        state.accounts[source.priority()].waited.saturating_record(now.saturating_sub(meta.arrived()));
        self.spool.note_served(source.priority(), 1);
        message
    }

    /// A message from the disk cannot wait in a lane, as its batch has to finish first. It goes back to the disk, or
    /// the backlog waits.
    fn divert_returned<M: Memory>(
        &mut self,
        queue: u32,
        lane: usize,
        whole_destination: bool,
        stalled: LaneSet,
        frames: &mut FrameCache<M>,
    ) {
        let returned = self.directions.receive.chains.queue(queue);
        let priority = returned.class.priority();
        let divert_all = |message: &mut Message, _: &_| {
            whole_destination && self.spool.divert_all(priority, frames.memory.message(message), lane)
        };
        if returned.chain.peek(self.metadata.view(), divert_all) == Some(true) {
            self.release_tails(priority);
        }
        if !self.spool.should_move(priority, lane, stalled) {
            self.gate_holds.returns.insert(priority);
            self.gate_holds.return_lanes.insert(lane);
            return self.set_returns_held(priority, true);
        }
        let frame = self.pop_in_turn(queue);
        let meta = self.metadata.view().of(&frame);
        let mut message = meta.message(frame);
        let key = self.source_of(&message, frames).in_lane(lane);
        let bytes = frames.contiguous(&mut message, &mut self.scratch);
        self.spool.move_to_end(key, Record { arrived: meta.arrived(), bytes });
        // It is older than what its source has in the lane.
        let chains = &mut self.directions.receive.chains;
        if let Some(queue) = chains.find(key) {
            chains.set_tail(queue, true);
        }
        self.directions.receive.counts[priority].held -= 1;
        self.release_continuations(&message.frame, frames);
        self.thresholds.release(1);
        frames.free(message.frame);
        self.complete_returned(priority);
    }
}
