//! Choosing the messages that leave now.

use super::{DirectionState, Engine};
use crate::account::Reason;
use crate::direction::Direction;
use crate::pool::{FrameCache, Memory, Message};
use crate::queue::{Gate, MAIN_LANE, SendGrant};
use crate::set::PrioritySet;

impl Engine {
    /// The priorities that have a message to send.
    #[inline]
    fn waiting(&self, direction: Direction) -> PrioritySet {
        let ready = self.directions[direction].chains.ready();
        match direction {
            Direction::Receive if self.paused => PrioritySet::EMPTY,
            Direction::Receive => {
                let holds = &self.gate_holds;
                let returnable = self.spool.returnable() - holds.returns;
                let in_main_lane = (ready | returnable) - holds.lanes[MAIN_LANE];
                let waiting = (in_main_lane | self.waiting_in_lanes()) - self.held_back - self.spool.closing();
                // Without a pace, any number of lesser messages would fit between two batches of a backlog.
                if self.bridged { waiting } else { waiting - self.spool.deferred(waiting | holds.returns) }
            }
            Direction::Transmit => ready,
        }
    }

    /// When [`dequeue`](Self::dequeue) will next have something, if anything waits. The time may have passed.
    pub fn due(&self, direction: Direction) -> Option<u64> {
        self.directions[direction].arbiter.due(self.waiting(direction))
    }

    /// Appends messages that may leave now, until they fill `room` frames, and says how many frames they have. The last
    /// may go beyond. Each must come back through `Pipeline::complete`.
    ///
    /// A `gate` is asked about each request. Go on giving it while any [lane is in use](Self::lanes_in_use).
    pub fn dequeue<M: Memory>(
        &mut self,
        direction: Direction,
        room: usize,
        mut gate: Option<&mut dyn Gate>,
        now: u64,
        frames: &mut FrameCache<M>,
        out: &mut Vec<Message>,
    ) -> usize {
        if direction == Direction::Receive && (gate.is_some() || self.gate_holds.is_set) {
            self.reset_gate_holds(gate.is_some());
        }
        if direction == Direction::Receive {
            self.learn_from_replies();
        }
        let mut waiting = self.waiting(direction);
        let first = out.len();
        let mut filled = 0;
        if !waiting.is_empty() {
            let budget = self.directions[direction].arbiter.pace.budget(now);
            let mut spent = 0;
            // The priorities for which this call can do no more.
            let mut stuck = PrioritySet::EMPTY;
            // Shares, like turns, matter only when some messages must stay behind.
            let DirectionState { chains, arbiter, .. } = &self.directions[direction];
            let all_leave = arbiter.has_shares()
                && gate.is_none()
                && self.spool.swept().is_empty()
                && chains.all_fit(self.messages_within(direction, budget.max(0), room));
            let competing = |waiting: PrioritySet| if all_leave { waiting.only_most_urgent() } else { waiting };
            while filled < room
                && !(self.needs_gate && direction == Direction::Receive)
                && let Some(grant) =
                    self.directions[direction].arbiter.choose(competing(waiting - stuck), budget - spent)
            {
                let priority = grant.priority;
                if direction == Direction::Receive && self.spool.returnable().contains(priority) {
                    self.load_returned(priority, frames);
                }
                let before = out.len();
                let used = match &mut gate {
                    None => {
                        stuck.insert_if(priority, !self.directions[direction].chains.ready().contains(priority));
                        self.serve(direction, grant, room - filled, now, frames, out)
                    }
                    Some(gate) => {
                        let used = self.serve_through(*gate, priority, now, frames, out);
                        stuck.insert_if(priority, used.is_none());
                        used.unwrap_or(0)
                    }
                };
                self.directions[direction].arbiter.served(priority, used, competing(waiting));
                spent += used;
                filled += self.frames_of(&out[before..]);
                waiting = self.waiting(direction);
            }
            self.directions[direction].arbiter.pace.spend(spent, out.len() - first, now);
            if direction == Direction::Receive {
                self.time_requests(&out[first..], &frames.memory, now);
            }
        }
        // A wait for the disk is a stall, which the pace makes up for.
        if waiting.is_empty() && (direction == Direction::Transmit || self.paused || self.spool.swept().is_empty()) {
            self.directions[direction].arbiter.pace.note_idle();
        }
        filled
    }

    /// How many messages can be started on `units` of the pace, and on `room` frames.
    #[inline(always)]
    fn messages_within(&self, direction: Direction, units: i64, room: usize) -> usize {
        let parts = self.most_parts as usize;
        let by_room = if self.holds_long() { room.div_ceil(parts) } else { room };
        self.directions[direction].arbiter.pace.messages_within(units, parts).min(by_room)
    }

    #[inline(always)]
    fn frames_of(&self, messages: &[Message]) -> usize {
        if !self.holds_long() {
            return messages.len();
        }
        std::hint::cold_path();
        messages.iter().map(|message| self.metadata.view().size(message).frames as usize).sum()
    }

    /// Sends what the grant and `room` frames allow. Says how many units it spent.
    #[inline(always)]
    fn serve<M: Memory>(
        &mut self,
        direction: Direction,
        SendGrant { priority, units }: SendGrant,
        room: usize,
        now: u64,
        frames: &mut FrameCache<M>,
        out: &mut Vec<Message>,
    ) -> i64 {
        let first = out.len();
        let most = self.messages_within(direction, units, room);
        self.directions[direction].chains.serve(priority, most, out);
        if direction == Direction::Receive && self.gate_before > 0 && self.keep_for_gate(first, out) {
            return 0;
        }
        let accounts = &mut self.directions[direction].accounts;
        let metadata = self.metadata.view();
        let oldest = now.saturating_sub(self.max_age[priority]);
        let mut rest = &out[first..];
        let mut any_expired = false;
        while let Some(message) = rest.first() {
            // Messages of one RX batch have waited equally long, so they are recorded together.
            let arrived = metadata.of(&message.frame).arrived();
            let run =
                rest.iter().position(|message| metadata.of(&message.frame).arrived() != arrived).unwrap_or(rest.len());
            if arrived < oldest {
                any_expired = true;
            } else {
                accounts[priority].waited.saturating_record_n(now.saturating_sub(arrived), run as u64);
            }
            rest = &rest[run..];
        }
        if any_expired {
            self.drop_expired(oldest, first, frames, out);
        }
        if direction == Direction::Receive {
            self.spool.note_served(priority, out.len() - first);
            if self.spool.in_frames(priority) > 0 {
                self.count_returned(priority, frames, &out[first..]);
            }
        }
        self.directions[direction].arbiter.pace.cost(&out[first..], self.metadata.view())
    }

    #[cold]
    fn drop_expired<M: Memory>(
        &mut self,
        oldest: u64,
        first: usize,
        frames: &mut FrameCache<M>,
        out: &mut Vec<Message>,
    ) {
        let metadata = self.metadata.clone();
        let expired = out.extract_if(first.., |message| metadata.view().of(&message.frame).arrived() < oldest);
        for message in expired {
            let class = metadata.view().of(&message.frame).class();
            self.directions[class.direction()].chains.count_served(class.priority(), class.group(), -1);
            self.drop_held(message.frame, Reason::Expired, frames);
        }
    }
}
