//! A backend on a thread of its own, as a worker's line: NATS, or a handler.

use super::destinations::Condition;
use super::hatch::{Hatch, Label, Outbox};
use super::line::{Line, Need};
use crate::memory::Core;
use floodway_engine::{BATCH, Direction, Frame, MAX_PRIORITIES, Message, Tray, members};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// With this many bytes of lost messages that the handler has yet to hear of, it may send no more.
const UNHEARD: usize = 8 << 20;
/// A backlog goes through the hatch so many messages at a time, as waking the other thread costs as much as a batch.
const GATHER: usize = 4 * BATCH;

pub(super) struct Handover {
    backend: usize,
    hatch: Arc<Hatch>,
    /// By ticket, the messages that the other thread has a copy of.
    lent: Vec<Option<Frame>>,
    tickets: Vec<u32>,
    in_flight: u32,
    /// By priority, how many are lent, and the priorities that the engine knows to be stuck.
    out: [u32; MAX_PRIORITIES],
    stuck: u64,
    /// Copies that are not through the hatch yet.
    staged: Tray<Label>,
    /// They are part of a backlog, and the next batch can join them.
    gathering: bool,
    /// Bytes of lost messages that are not through it either.
    unheard: usize,
    taken: Outbox,
}

impl Handover {
    pub(super) fn new(backend: usize, in_flight: u32, hatch: Arc<Hatch>) -> Self {
        let (lent, tickets, staged, gathering, unheard, taken, stuck) = Default::default();
        let out = [0; MAX_PRIORITIES];
        Self { backend, hatch, lent, tickets, in_flight, out, stuck, staged, gathering, unheard, taken }
    }

    fn lent_out(&self) -> u32 {
        (self.lent.len() - self.tickets.len()) as u32
    }
}

impl Line for Handover {
    /// What comes back is no sign of more traffic, so it counts as nothing.
    fn receive(&mut self, core: &mut Core, now: u64) -> u32 {
        if self.hatch.posted.load(Relaxed)
            && let Ok(mut outbox) = self.hatch.outbox.try_lock()
        {
            std::mem::swap(&mut outbox.done, &mut self.taken.done);
            if self.unheard < UNHEARD {
                std::mem::swap(&mut outbox.sends, &mut self.taken.sends);
                self.hatch.posted.store(false, Relaxed);
            }
        }
        for (ticket, outcome) in self.taken.done.drain(..) {
            if let Some(frame) = self.lent[ticket as usize].take() {
                self.out[core.label(&frame).0] -= 1;
                core.complete(frame, outcome);
                self.tickets.push(ticket);
            }
        }
        for (&priority, frame) in self.taken.sends.iter() {
            core.offer(self.backend, Direction::Transmit, frame, Some(priority), now);
        }
        self.taken.sends.clear();
        self.stuck = self.hatch.stuck.load(Relaxed);
        core.engine(self.backend).expect("the line is its owner's").0.hold_back(self.stuck);
        0
    }

    fn carries(&self, backend: usize, direction: Direction) -> bool {
        (backend, direction) == (self.backend, Direction::Receive)
    }

    fn room(&mut self, _: u64) -> usize {
        let moving = self.lent_out() - members(self.stuck).map(|priority| self.out[priority]).sum::<u32>();
        if self.hatch.open.load(Relaxed) { BATCH.min(self.in_flight.saturating_sub(moving) as usize) } else { 0 }
    }

    fn send(&mut self, core: &mut Core, messages: &mut Vec<Message>) {
        messages.iter().for_each(|message| core.frames.memory.prefetch(message));
        let priority = |at: usize| messages.get(at).map(|message| core.label(&message.frame).0);
        let is_backlog = priority(0) == priority(BATCH - 1);
        for message in messages.drain(..) {
            let ticket = self.tickets.pop().unwrap_or_else(|| {
                self.lent.push(None);
                self.lent.len() as u32 - 1
            });
            let (priority, arrived) = core.label(&message.frame);
            self.out[priority] += 1;
            self.staged.push(Label { ticket, priority, arrived }, |bytes| core.frames.copy(&message, bytes));
            self.lent[ticket as usize] = Some(message.frame);
        }
        self.gathering = is_backlog && self.staged.len() < GATHER && self.room(0) == BATCH;
    }

    fn flush(&mut self, core: &mut Core) {
        let losses = core.engine(self.backend).expect("the line is its owner's").0.losses();
        if !std::mem::take(&mut self.gathering)
            && (!losses.is_empty() || !self.staged.is_empty())
            && let Ok(mut inbox) = self.hatch.inbox.try_lock()
        {
            inbox.messages.take_from(&mut self.staged);
            if inbox.losses.is_empty() {
                inbox.losses.take_from(losses);
            }
            let waker = inbox.waker.take();
            drop(inbox);
            waker.into_iter().for_each(std::task::Waker::wake);
        }
        self.unheard = losses.size();
    }

    fn need(&self) -> Need {
        let Ok(mut outbox) = self.hatch.outbox.try_lock() else { return Need::Soon };
        if !outbox.done.is_empty() || (!outbox.sends.is_empty() && self.unheard < UNHEARD) {
            return Need::Now;
        }
        outbox.ring = true;
        if self.unheard > 0 || !self.staged.is_empty() { Need::Soon } else { Need::Nothing }
    }

    fn condition(&mut self, backend: usize) -> Option<Condition> {
        (backend == self.backend).then(|| Condition { down: self.hatch.down(), ..Condition::default() })
    }

    fn is_waiting(&self) -> bool {
        self.hatch.open.load(Relaxed) && (self.lent_out() > 0 || self.hatch.posted.load(Relaxed))
    }

    fn recall(&mut self, core: &mut Core, _: u64) {
        self.hatch.close();
        self.in_flight = 0;
        let mut lent: Vec<Frame> = self.lent.iter_mut().filter_map(Option::take).collect();
        lent.sort_by_key(|frame| core.label(frame).1);
        lent.into_iter().for_each(|frame| core.put_back(frame));
    }
}

impl Drop for Handover {
    fn drop(&mut self) {
        self.hatch.close();
    }
}
