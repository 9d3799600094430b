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

    /// Appends up to `room` messages that may leave now. Each must come back through `Pipeline::complete`.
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
    ) {
        if direction == Direction::Receive && (gate.is_some() || self.gate_holds.is_set) {
            self.reset_gate_holds(gate.is_some());
        }
        let mut waiting = self.waiting(direction);
        let first = out.len();
        let end = first + room;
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
                && chains.all_fit(arbiter.pace.messages_within(budget.max(0)).min(room));
            let competing = |waiting: PrioritySet| if all_leave { waiting.only_most_urgent() } else { waiting };
            while out.len() < end
                && !(self.needs_gate && direction == Direction::Receive)
                && let Some(grant) =
                    self.directions[direction].arbiter.choose(competing(waiting - stuck), budget - spent)
            {
                let priority = grant.priority;
                if direction == Direction::Receive && self.spool.returnable().contains(priority) {
                    self.load_returned(priority, frames);
                }
                let used = match &mut gate {
                    None => {
                        stuck.insert_if(priority, !self.directions[direction].chains.ready().contains(priority));
                        self.serve(direction, grant, end, now, frames, out)
                    }
                    Some(gate) => {
                        let used = self.serve_through(*gate, priority, now, frames, out);
                        stuck.insert_if(priority, used.is_none());
                        used.unwrap_or(0)
                    }
                };
                self.directions[direction].arbiter.served(priority, used, competing(waiting));
                spent += used;
                waiting = self.waiting(direction);
            }
            self.directions[direction].arbiter.pace.spend(spent, out.len() - first, now);
        }
        // A wait for the disk is a stall, which the pace makes up for.
        if waiting.is_empty() && (direction == Direction::Transmit || self.paused || self.spool.swept().is_empty()) {
            self.directions[direction].arbiter.pace.note_idle();
        }
    }

    /// Sends what the grant allows, until `out` is `end` long. Says how many units it spent.
    #[inline(always)]
    fn serve<M: Memory>(
        &mut self,
        direction: Direction,
        SendGrant { priority, units }: SendGrant,
        end: usize,
        now: u64,
        frames: &mut FrameCache<M>,
        out: &mut Vec<Message>,
    ) -> i64 {
        let DirectionState { chains, arbiter, .. } = &mut self.directions[direction];
        let first = out.len();
        chains.serve(priority, arbiter.pace.messages_within(units).min(end - first), out);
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
        self.directions[direction].arbiter.pace.cost(&out[first..])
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
