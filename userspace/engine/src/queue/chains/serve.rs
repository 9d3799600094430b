//! Taking messages out in bulk, by weighted round-robin over groups and then over their queues.

use super::{Chains, QUANTUM};
use crate::class::{RETURNED, UNNAMED};
use crate::pool::Message;
use crate::queue::gate::MAIN_LANE;
use crate::queue::round_robin::Turn;

impl Chains {
    /// Appends up to `most` messages of a priority, in their sources' turns.
    #[inline]
    pub(crate) fn serve(&mut self, priority: usize, most: usize, out: &mut Vec<Message>) {
        let mut left = most as u32;
        if self.unsorted[priority].len() > left {
            self.sort_priority(priority);
        } else if !self.unsorted[priority].is_empty() {
            return self.serve_unsorted(priority, out);
        }
        while left > 0 && self.ready[MAIN_LANE].contains(priority) {
            let groups = &mut self.rings[priority].groups;
            let weight = |group: u32| self.groups[group as usize].value.weight * QUANTUM;
            // Alone, a group need not break off to give itself the next turn.
            let alone = groups.len() == 1;
            let Turn { node: group, left: turn } = groups.turn(&mut self.picker, weight);
            if !alone && turn == QUANTUM && self.skips_turn(priority, group) {
                self.rings[priority].groups.charge(&self.groups, turn);
                continue;
            }
            let most = if alone { left } else { turn.min(left) };
            let served = if self.has_long {
                self.serve_group::<true>(group, most, out)
            } else {
                self.serve_group::<false>(group, most, out)
            };
            left -= served;
            if self.groups[group as usize].value.ready.is_empty() {
                self.deactivate_group(group, MAIN_LANE, priority);
            } else if !alone {
                self.rings[priority].groups.charge(&self.groups, served);
            }
        }
    }

    /// Whether `group` is the returned messages, and skips this turn. They get as many as one unnamed source, or
    /// a loud terminal's backlog would take half the pace from any number of quiet ones.
    pub(super) fn skips_turn(&mut self, priority: usize, group: u32) -> bool {
        if group as usize != priority * self.group_count + RETURNED {
            return false;
        }
        let unnamed_queues = self.groups[priority * self.group_count + UNNAMED].value.ready.len();
        let skipped = &mut self.rings[priority].skipped;
        *skipped = if *skipped + 1 < unnamed_queues { *skipped + 1 } else { 0 };
        *skipped > 0
    }

    #[inline]
    fn serve_unsorted(&mut self, priority: usize, out: &mut Vec<Message>) {
        let chain = std::mem::take(&mut self.unsorted[priority]);
        let metadata = self.metadata.view();
        let first = out.len();
        self.any_unsorted.remove(priority);
        out.extend(chain.into_messages(metadata));
        match &mut self.groups[priority * self.group_count..][..self.group_count] {
            [_, unnamed] => unnamed.value.served += (out.len() - first) as u64,
            groups => {
                for message in &out[first..] {
                    let group = metadata.of(&message.frame).class().group();
                    groups[group].value.served += 1;
                }
            }
        }
    }

    #[inline(never)]
    fn serve_group<const HAS_LONG: bool>(&mut self, group: u32, most: u32, out: &mut Vec<Message>) -> u32 {
        let queues = &mut self.queues[..];
        let metadata = self.metadata.view();
        let state = &mut self.groups[group as usize].value;
        let mut ring = state.ready;
        let first = out.len();
        let mut next = || {
            if ring.is_empty() {
                return None;
            }
            let queue = ring.turn(&mut self.picker, |_| QUANTUM).node;
            let chain = &mut queues[queue as usize].value.chain;
            let (frame, meta) = chain.pop(metadata)?;
            if HAS_LONG && let Some(size) = metadata.long_size(meta) {
                self.continuations[queue as usize] -= size.frames - 1;
                state.continuations -= size.frames - 1;
            }
            if chain.is_empty() {
                ring.leave(queues, queue, &mut self.picker);
                self.index.remove(queues, queue);
            } else {
                chain.prefetch(metadata);
                ring.charge(queues, 1);
            }
            Some(meta.message(frame))
        };
        for _ in 0..most {
            let Some(message) = next() else { break };
            out.push(message);
        }
        let served = (out.len() - first) as u32;
        state.ready = ring;
        state.waiting -= served;
        state.served += u64::from(served);
        served
    }
}
