//! Dequeuing requests through a [`Gate`], which sends each, holds it or diverts it to a lane.

use super::Engine;
use crate::account::Reason;
use crate::batch::Record;
use crate::class::{Direction, RETURNED, members};
use crate::frame::{Frame, Memory, Message};
use crate::gate::{Candidate, Gate, LANES, LaneSet, MAIN_LANE, Origin, Verdict};
use crate::pool::Frames;

const RECEIVE: usize = Direction::Receive as usize;
/// The most messages that one dequeue looks at.
const CHECKS: u32 = 512;

/// What the gate has held back since the last dequeue began.
#[derive(Default)]
pub(super) struct Held {
    pub is_set: bool,
    /// By lane, a set of priorities.
    pub lanes: [u64; LANES],
    /// The priorities whose next message from the disk is held, and the lanes of those messages.
    pub returns: u64,
    return_lanes: LaneSet,
    checks: u32,
    /// The lane that was served last. It outlasts a dequeue.
    last_lane: usize,
}

impl Engine {
    /// The lanes that have messages in memory or on disk. A gate must keep sending a destination to such a lane.
    pub fn lanes_in_use(&self) -> LaneSet {
        let sets = [self.sides[RECEIVE].chains.occupied(), self.spooled.lanes(), self.held.return_lanes];
        sets.into_iter().flat_map(LaneSet::iter).collect()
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
        let links = self.links.view();
        self.needs_gate = out[first..].iter().any(|message| links.of(&message.frame).arrived() < self.gate_before);
        if self.needs_gate {
            std::hint::cold_path();
            let chains = &mut self.sides[RECEIVE].chains;
            for message in out.drain(first..).rev() {
                let class = links.of(&message.frame).class();
                chains.count_served(class.priority(), class.group(), -1);
                chains.push_front(message.frame, class);
            }
        }
        self.needs_gate
    }

    /// Lets the gate be asked again about all that it held.
    #[inline(never)]
    pub(super) fn release_held(&mut self, is_gated: bool) {
        for priority in members(self.held.returns) {
            self.set_returns_held(priority, false);
        }
        self.held = Held { is_set: is_gated, last_lane: self.held.last_lane, ..Held::default() };
        self.sides[RECEIVE].chains.sort();
    }

    fn set_returns_held(&mut self, priority: usize, held: bool) {
        let class = self.returned_class(priority);
        let chains = &mut self.sides[RECEIVE].chains;
        chains.find(class).into_iter().for_each(|queue| chains.set_behind(queue, held));
    }

    /// The priorities that have a diverted message to send.
    #[inline]
    pub(super) fn waiting_in_lanes(&self) -> u64 {
        let chains = &self.sides[RECEIVE].chains;
        chains.occupied().iter().fold(0, |all, lane| all | chains.ready_in(lane) & !self.held.lanes[lane])
    }

    /// The next lane, in turn, in which a priority may send.
    fn next_lane(&mut self, priority: usize) -> Option<usize> {
        let chains = &self.sides[RECEIVE].chains;
        let held = &self.held;
        let open = || chains.lanes().filter(|&lane| (chains.ready_in(lane) & !held.lanes[lane]) >> priority & 1 != 0);
        let lane = open().find(|&lane| lane > held.last_lane).or_else(|| open().next())?;
        self.held.last_lane = lane;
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
        frames: &mut Frames<M>,
        out: &mut Vec<Message>,
    ) -> Option<i64> {
        self.held.checks += 1;
        let lane = self.next_lane(priority).filter(|_| self.held.checks <= CHECKS)?;
        let chains = &mut self.sides[RECEIVE].chains;
        let queue = chains.next_in_turn(lane, priority);
        let is_returned = chains.queue(queue).class.group() == RETURNED;
        let origin =
            if is_returned { Origin::Spool { moving: self.spooled.moving(priority) } } else { Origin::Lane(lane) };
        let oldest = now.saturating_sub(self.max_age[priority]);
        let verdict = chains.queue(queue).chain.peek(self.links.view(), |message, link| {
            let arrived = link.arrived();
            let frame = frames.memory.message_mut(message);
            (arrived >= oldest).then(|| gate.check(Candidate { frame, priority, arrived, origin }))
        });
        match verdict.expect("a queue in use holds a message") {
            None => {
                let frame = self.pop_in_turn(queue);
                self.drop_held(frame, Reason::Expired, frames);
            }
            Some(Verdict::Send) => {
                out.push(self.take_served(queue, now, frames));
                return Some(self.sides[RECEIVE].arbiter.pace.cost(&out[out.len() - 1..]));
            }
            Some(Verdict::Delivered) => {
                let frame = self.take_served(queue, now, frames).frame;
                self.complete(self.links.view().of(&frame).class(), 1, Ok(()));
                frames.free(frame);
            }
            Some(Verdict::Wait) => self.held.lanes[lane] |= 1 << priority,
            Some(Verdict::Skip) => {
                self.held.lanes[lane] |= 1 << priority;
                chains.skip_turn(queue);
            }
            Some(Verdict::Divert { lane, whole_destination }) if is_returned => {
                self.divert_returned(queue, lane, whole_destination, gate.stalled(), frames);
            }
            Some(Verdict::Divert { lane, .. }) => {
                let frame = self.pop_in_turn(queue);
                let key = self.links.view().of(&frame).class().in_lane(lane);
                self.sides[RECEIVE].chains.divert(frame, key, self.spooled.is_ahead_of(key));
            }
        }
        Some(0)
    }

    fn pop_in_turn(&mut self, queue: u32) -> Frame {
        let chains = &mut self.sides[RECEIVE].chains;
        let key = chains.queue(queue).class;
        if key.group() == RETURNED {
            self.spooled.note_dequeued(key.priority());
        }
        chains.pop_in_turn(queue)
    }

    fn take_served<M: Memory>(&mut self, queue: u32, now: u64, frames: &Frames<M>) -> Message {
        let frame = self.pop_in_turn(queue);
        let link = self.links.view().of(&frame);
        let message = link.message(frame);
        let source = self.source_of(&message, frames);
        let side = &mut self.sides[RECEIVE];
        side.chains.count_served(source.priority(), source.group(), 1);
        side.accounts[source.priority()].waited.saturating_record(now.saturating_sub(link.arrived()));
        self.spooled.note_taken(source.priority(), 1);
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
        frames: &mut Frames<M>,
    ) {
        let returned = self.sides[RECEIVE].chains.queue(queue);
        let priority = returned.class.priority();
        let divert_all = |message: &mut Message, _: &_| {
            whole_destination && self.spooled.divert_all(priority, frames.memory.message(message), lane)
        };
        if returned.chain.peek(self.links.view(), divert_all) == Some(true) {
            self.release_tails(priority);
        }
        if !self.spooled.should_move(priority, lane, stalled) {
            self.held.returns |= 1 << priority;
            self.held.return_lanes.insert(lane);
            return self.set_returns_held(priority, true);
        }
        let frame = self.pop_in_turn(queue);
        let link = self.links.view().of(&frame);
        let message = link.message(frame);
        let key = self.source_of(&message, frames).in_lane(lane);
        self.spooled.move_to_end(key, Record { arrived: link.arrived(), bytes: frames.memory.message(&message) });
        // It is older than what its source has in the lane.
        let chains = &mut self.sides[RECEIVE].chains;
        chains.find(key).into_iter().for_each(|queue| chains.set_behind(queue, true));
        self.sides[RECEIVE].counts[priority].held -= 1;
        self.thresholds.release(1);
        frames.free(message.frame);
        self.returned_left(priority);
    }

    /// Takes back a request that did not arrive, ahead of all that its source has waiting in `lane`.
    pub(crate) fn retry<M: Memory>(&mut self, frame: Frame, lane: usize, frames: &Frames<M>) {
        let link = self.links.view().of(&frame);
        let class = link.class();
        let message = link.message(frame);
        let source = self.source_of(&message, frames);
        let is_returned = class.group() == RETURNED;
        if is_returned {
            let record = Record { arrived: link.arrived(), bytes: frames.memory.message(&message) };
            self.spooled.note_unfinished(class.priority(), record);
            self.spooled.note_put_back(class.priority());
        }
        let chains = &mut self.sides[RECEIVE].chains;
        chains.sort();
        chains.count_served(class.priority(), source.group(), -1);
        chains.push_front(message.frame, class.in_lane(if is_returned { MAIN_LANE } else { lane }));
    }
}
