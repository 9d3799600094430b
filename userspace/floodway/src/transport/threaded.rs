//! The transport to a backend that runs on a thread of its own, like the NATS client or an application's handler.

mod channel;

pub(crate) use channel::{BackendChannel, MessageInfo, ToBackend};

use super::{BackendStatus, Egress, Transport, Wakeup};
use crate::memory::Pipeline;
use channel::ToWorker;
use floodway_engine::{
    BATCH, Direction, Engine, Frame, MAIN_LANE, MAX_PRIORITIES, Message, MessageBuffer, PrioritySet,
};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// With this many bytes of lost messages that the handler has yet to hear of, it may send no more.
const MAX_UNREPORTED_LOSSES: usize = 8 << 20;
/// A backlog is passed on so many messages at a time, as waking the other thread costs as much as a batch.
const COALESCE: usize = 4 * BATCH;

pub(crate) struct ThreadedTransport {
    backend: usize,
    channel: Arc<BackendChannel>,
    /// By id, the messages that the other thread has a copy of, each with a number that counts them.
    unconfirmed: Vec<Option<(u64, Frame)>>,
    sent: u64,
    free_ids: Vec<u32>,
    unconfirmed_by_priority: [u32; MAX_PRIORITIES],
    max_in_flight: u32,
    /// The priorities that the engine knows to be stuck.
    stuck: PrioritySet,
    /// Copies that are not in the channel yet.
    staged: MessageBuffer<MessageInfo>,
    /// They are part of a backlog, and the next batch can join them.
    is_coalescing: bool,
    /// Bytes of lost messages that are not in the channel yet.
    unreported_losses: usize,
    received: ToWorker,
}

impl ThreadedTransport {
    pub(crate) fn new(backend: usize, max_in_flight: u32, channel: Arc<BackendChannel>) -> Self {
        Self {
            backend,
            channel,
            unconfirmed: Vec::new(),
            sent: 0,
            free_ids: Vec::new(),
            unconfirmed_by_priority: [0; MAX_PRIORITIES],
            max_in_flight,
            stuck: PrioritySet::EMPTY,
            staged: MessageBuffer::default(),
            is_coalescing: false,
            unreported_losses: 0,
            received: ToWorker::default(),
        }
    }

    /// Puts all that is unconfirmed back at the head of its chains, in order, to be sent another way.
    pub(crate) fn take_back(mut self, pipeline: &mut Pipeline) {
        self.take_unconfirmed(pipeline).into_iter().rev().for_each(|frame| pipeline.retry(frame, MAIN_LANE));
    }

    /// Oldest first.
    fn take_unconfirmed(&mut self, pipeline: &Pipeline) -> Vec<Frame> {
        let mut frames: Vec<(u64, Frame)> = self.unconfirmed.iter_mut().filter_map(Option::take).collect();
        frames.sort_by_key(|(number, frame)| (pipeline.arrival_of(frame), *number));
        frames.into_iter().map(|(_, frame)| frame).collect()
    }

    fn unconfirmed_count(&self) -> u32 {
        (self.unconfirmed.len() - self.free_ids.len()) as u32
    }

    fn engine<'a>(&self, pipeline: &'a mut Pipeline) -> &'a mut Engine {
        pipeline.engine(self.backend).expect("only an owner has an egress").0
    }
}

impl Transport for ThreadedTransport {
    /// What comes back is no sign of more traffic, so it counts as nothing.
    fn receive(&mut self, pipeline: &mut Pipeline, now: u64) -> u32 {
        if self.channel.has_posted.load(Relaxed)
            && let Ok(mut posted) = self.channel.to_worker.try_lock()
        {
            std::mem::swap(&mut posted.outcomes, &mut self.received.outcomes);
            if self.unreported_losses < MAX_UNREPORTED_LOSSES {
                std::mem::swap(&mut posted.to_terminals, &mut self.received.to_terminals);
                self.channel.has_posted.store(false, Relaxed);
            }
        }
        for (id, outcome) in self.received.outcomes.drain(..) {
            if let Some((_, frame)) = self.unconfirmed[id as usize].take() {
                self.unconfirmed_by_priority[pipeline.priority_of(&frame)] -= 1;
                pipeline.complete(frame, outcome);
                self.free_ids.push(id);
            }
        }
        for (&priority, frame) in self.received.to_terminals.iter() {
            pipeline.offer(self.backend, Direction::Transmit, frame, Some(priority), now);
        }
        self.received.to_terminals.clear();
        self.stuck = self.channel.stuck();
        self.engine(pipeline).hold_back(self.stuck);
        0
    }

    fn room(&self) -> usize {
        let stuck: u32 = self.stuck.iter().map(|priority| self.unconfirmed_by_priority[priority]).sum();
        let in_flight = self.unconfirmed_count() - stuck;
        let room = BATCH.min(self.max_in_flight.saturating_sub(in_flight) as usize);
        if self.channel.is_ready.load(Relaxed) { room } else { 0 }
    }

    fn send(&mut self, pipeline: &mut Pipeline, messages: &mut Vec<Message>) {
        messages.iter().for_each(|message| pipeline.frames.memory.prefetch(message));
        let priority_at = |at: usize| messages.get(at).map(|message| pipeline.priority_of(&message.frame));
        let is_backlog = priority_at(0) == priority_at(BATCH - 1);
        for message in messages.drain(..) {
            let id = self.free_ids.pop().unwrap_or_else(|| {
                self.unconfirmed.push(None);
                self.unconfirmed.len() as u32 - 1
            });
            let priority = pipeline.priority_of(&message.frame);
            let arrived = pipeline.arrival_of(&message.frame);
            self.unconfirmed_by_priority[priority] += 1;
            self.staged
                .push(MessageInfo { id, priority, arrived }, |bytes| pipeline.frames.copy_datagram(&message, bytes));
            self.unconfirmed[id as usize] = Some((self.sent, message.frame));
            self.sent += 1;
        }
        self.is_coalescing = is_backlog && self.staged.len() < COALESCE && self.room() == BATCH;
    }

    fn flush(&mut self, pipeline: &mut Pipeline) {
        let losses = self.engine(pipeline).losses();
        if !std::mem::take(&mut self.is_coalescing)
            && (!losses.is_empty() || !self.staged.is_empty())
            && let Ok(mut to_backend) = self.channel.to_backend.try_lock()
        {
            to_backend.messages.take_from(&mut self.staged);
            if to_backend.losses.is_empty() {
                to_backend.losses.take_from(losses);
            }
            let waker = to_backend.waker.take();
            drop(to_backend);
            if let Some(waker) = waker {
                waker.wake();
            }
        }
        self.unreported_losses = losses.size();
    }

    fn wakeup(&self) -> Wakeup {
        let Ok(mut posted) = self.channel.to_worker.try_lock() else { return Wakeup::Soon };
        let takes_sends = self.unreported_losses < MAX_UNREPORTED_LOSSES;
        if !posted.outcomes.is_empty() || (!posted.to_terminals.is_empty() && takes_sends) {
            return Wakeup::Now;
        }
        posted.must_wake = true;
        if self.unreported_losses > 0 || !self.staged.is_empty() { Wakeup::Soon } else { Wakeup::OnEvent }
    }
}

impl Egress for ThreadedTransport {
    fn transport(&mut self) -> Option<&mut dyn Transport> {
        Some(self)
    }

    fn status(&mut self, _: u64) -> BackendStatus {
        BackendStatus { down: self.channel.down_reason(), ..BackendStatus::default() }
    }

    fn has_unconfirmed(&self) -> bool {
        self.channel.is_ready.load(Relaxed) && (self.unconfirmed_count() > 0 || self.channel.has_posted.load(Relaxed))
    }

    fn recall(&mut self, pipeline: &mut Pipeline) {
        self.channel.close();
        self.max_in_flight = 0;
        self.take_unconfirmed(pipeline).into_iter().for_each(|frame| pipeline.put_back(frame));
    }
}

impl Drop for ThreadedTransport {
    fn drop(&mut self) {
        self.channel.close();
    }
}
