//! All that one worker does between its rings: classify, hand off, admit, dequeue and complete.

mod blocked;
mod classify;
mod fragment_exchange;
mod fragments;
mod handoff;
mod layout;
mod long;
mod offer;
mod outbox;
mod replies;

pub use fragments::{FirstFragmentFate, UnsteeredDatagrams};
pub use layout::Layout;
pub use outbox::EarlyDrops;

use crate::account::{Reason, Snapshot};
use crate::class::Class;
use crate::direction::{Direction, PerDirection};
use crate::engine::Engine;
use crate::limits::{BATCH, MAX_WORKERS};
use crate::pool::{Frame, FrameCache, FrameMetaTable, Memory, Message, Pool};
use crate::queue::{Gate, PaidUntil, new_paid_until};
use crate::route::Router;
use crate::rules::Tables;
use crate::set::IndexSet;
use crate::settings::Settings;
use crate::sweep::batch::MAX_RECORD;
use classify::{ClassifiedBatch, Classifier};
use fragment_exchange::FragmentExchange;
use fragments::FragmentState;
use handoff::Inboxes;
use outbox::Outbox;
use replies::ReplyState;
use std::sync::Arc;
use std::vec::Drain;

/// The most handed-over messages that a worker admits before it looks at its own rings again.
const MAX_COLLECTED: u32 = 1024;

/// Where the engine is that gets this worker's messages for a backend.
enum EngineLocation {
    Local(Box<Engine>),
    /// On the worker with this index.
    Remote(usize),
}

/// One worker's classifier, engines and hand-off, with its access to the pool.
pub struct Pipeline<M> {
    pub frames: FrameCache<M>,
    metadata: FrameMetaTable,
    index: usize,
    classifier: Classifier,
    /// By backend.
    engines: Vec<EngineLocation>,
    /// By backend, how many it has.
    priorities: Vec<usize>,
    inboxes: Arc<Inboxes>,
    /// By channel: a backend and a direction.
    outboxes: Vec<Outbox>,
    /// The outboxes that have something to hand over.
    pending: IndexSet,
    hand_off_limit: u32,
    hand_off_spare: u32,
    workers: usize,
    fragments: FragmentState,
    replies: ReplyState,
    /// Room to put a long message in one piece.
    scratch: Vec<u8>,
    strays: u64,
    /// The last arrival time, if each must differ.
    last_arrival: Option<u64>,
}

impl<M: Memory> Pipeline<M> {
    /// Makes every worker's pipeline. `memory` gives each its view of the same [`Layout::frames`] frames.
    pub fn all(settings: &Settings, layout: &Layout, tables: &Arc<Tables>, mut memory: impl FnMut() -> M) -> Vec<Self> {
        let workers = layout.reserves.len();
        let priorities: Vec<usize> = settings.backends.iter().map(|backend| backend.priorities.len()).collect();
        assert!(workers <= MAX_WORKERS);
        let pool = Arc::new(Pool::new(layout.frames(settings)));
        let router = Arc::new(Router::new(settings));
        let inboxes = Arc::new(Inboxes::new(workers, priorities.iter().copied().max().unwrap_or(0)));
        let exchange = Arc::new(FragmentExchange::new(workers, settings.backends.len()));
        let backend_paces: Vec<PaidUntil> = settings.backends.iter().map(|_| new_paid_until()).collect();
        let terminals_pace = new_paid_until();
        let unique_arrival_times = settings.backends.iter().any(|backend| backend.features.unique_arrival_times);
        let locate = |backend: usize, index: usize| match layout.owner(backend, index) {
            owner if owner != index => EngineLocation::Remote(owner),
            _ => {
                let parts = layout.owners[backend].len() as u32;
                let paces = PerDirection { receive: backend_paces[backend].clone(), transmit: terminals_pace.clone() };
                EngineLocation::Local(Box::new(Engine::new(
                    settings,
                    backend,
                    parts,
                    paces,
                    pool.metadata.clone(),
                    router.clone(),
                )))
            }
        };
        let worker = |index: usize| Self {
            frames: FrameCache::new(pool.clone(), memory()),
            metadata: pool.metadata.clone(),
            index,
            classifier: Classifier::new(router.clone(), tables.clone()),
            engines: (0..settings.backends.len()).map(|backend| locate(backend, index)).collect(),
            inboxes: inboxes.clone(),
            outboxes: priorities.iter().flat_map(|&count| Direction::BOTH.map(|_| Outbox::new(count))).collect(),
            priorities: priorities.clone(),
            pending: IndexSet::EMPTY,
            hand_off_limit: layout.hand_off,
            hand_off_spare: layout.spare(index),
            workers,
            fragments: FragmentState::new(exchange.clone()),
            replies: ReplyState::new(),
            scratch: Vec::with_capacity(MAX_RECORD),
            strays: 0,
            last_arrival: unique_arrival_times.then_some(index as u64),
        };
        (0..workers).map(worker).collect()
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.classifier.router
    }

    fn least_urgent(&self, backend: usize) -> usize {
        self.priorities[backend] - 1
    }

    /// Ranks by other tables from the next batch on. Gives back the old ones' hits.
    pub fn set_tables(&mut self, tables: Arc<Tables>) -> Vec<u64> {
        let classifier = Classifier::new(self.router().clone(), tables);
        std::mem::replace(&mut self.classifier, classifier).hits
    }

    pub fn hits(&self) -> &[u64] {
        &self.classifier.hits
    }

    /// Frames that were given to [`receive`](Self::receive) but held no message for any backend. Steering lets none by.
    pub fn strays(&self) -> u64 {
        self.strays
    }

    /// Classifies a batch that arrived at `now`, and admits each message or puts it in an outbox for its engine's owner.
    #[inline]
    pub fn receive(&mut self, direction: Direction, batch: &mut Vec<Message>, now: u64) {
        if self.replies.are_expected() {
            self.receive_replies(batch, now);
        }
        self.rank_batch(direction, batch, now);
    }

    fn rank_batch(&mut self, direction: Direction, batch: &mut Vec<Message>, now: u64) {
        let metadata = self.metadata.view();
        for message in batch.iter() {
            metadata.prefetch(&message.frame);
        }
        let mut classes = [Class::default(); BATCH];
        let mut rest = batch.drain(..);
        while rest.len() > 0 {
            let ClassifiedBatch { count, blocked } =
                self.classifier.classify(&self.frames.memory, direction, rest.as_slice(), &mut classes);
            if count == 0 {
                self.receive_unusual_run(direction, &mut rest, now);
            } else if blocked.is_empty() {
                self.dispatch_all(direction, &mut rest, &classes[..count], now);
            } else {
                self.dispatch_unblocked(direction, &mut rest, &classes[..count], blocked, now);
            }
        }
    }

    /// Takes the next messages, of which there is at least one.
    #[inline(always)]
    fn dispatch_all(&mut self, direction: Direction, messages: &mut Drain<'_, Message>, classes: &[Class], now: u64) {
        if self.last_arrival.is_some() {
            for class in classes.chunks(1) {
                let now = self.arrival_time(now);
                self.dispatch(direction, messages, class, now);
            }
        } else if self.engines.len() == 1 {
            self.dispatch(direction, messages, classes, now);
        } else {
            for run in classes.chunk_by(|a, b| a.backend() == b.backend()) {
                self.dispatch(direction, messages, run, now);
            }
        }
    }

    /// Takes the message that the classifier has stopped at, and those after it that it would stop at too.
    #[cold]
    fn receive_unusual_run(&mut self, direction: Direction, messages: &mut Drain<'_, Message>, now: u64) {
        while let Some(message) = messages.next() {
            self.receive_unusual(direction, message, now);
            if !messages.as_slice().first().is_some_and(|next| self.is_fragment_or_jumbo(next)) {
                break;
            }
        }
    }

    /// The next arrival time. Unique ones differ across workers too, as each uses only every nth nanosecond.
    fn arrival_time(&mut self, now: u64) -> u64 {
        let Some(last) = self.last_arrival else { return now };
        let index = self.index as u64;
        let earliest = now.max(last + 1);
        let unique = (earliest - index).next_multiple_of(self.workers as u64) + index;
        self.last_arrival = Some(unique);
        unique
    }

    /// Gives the next messages, which are all for one backend, to its engine or to the outbox for it.
    #[inline(never)]
    fn dispatch(&mut self, direction: Direction, messages: &mut Drain<'_, Message>, classes: &[Class], now: u64) {
        let EngineLocation::Local(engine) = &mut self.engines[classes[0].backend()] else {
            return self.put_in_outbox(direction, messages, classes, 1, now);
        };
        if direction == Direction::Transmit {
            engine.note_replies(messages.as_slice(), classes, &self.frames.memory, now);
        }
        let metadata = self.metadata.view();
        let arrivals =
            classes.iter().zip(messages).map(move |(&class, message)| (metadata.label(message, class, now), class));
        engine.admit(direction, arrivals, &mut self.frames);
    }

    /// Admits what other workers have handed over, most urgent first. Says how many messages that was.
    #[inline]
    pub fn collect(&mut self) -> u32 {
        self.inboxes.collect(self.index, MAX_COLLECTED, |mut chain| {
            while let Some((frame, meta)) = chain.pop(self.metadata.view()) {
                let EngineLocation::Local(engine) = &mut self.engines[meta.class().backend()] else {
                    unreachable!("only owners are handed to")
                };
                engine.admit_any(frame, &mut self.frames);
            }
        })
    }

    /// Asks other workers for a wake-up. False if one has handed something over already.
    pub fn sleep(&self) -> bool {
        self.inboxes.sleep(self.index)
    }

    pub fn woke(&self) {
        self.inboxes.woke(self.index);
    }

    /// This worker's engine for a backend, if it has one, with the frames that its methods take.
    #[inline]
    pub fn engine(&mut self, backend: usize) -> Option<(&mut Engine, &mut FrameCache<M>)> {
        match &mut self.engines[backend] {
            EngineLocation::Local(engine) => Some((engine, &mut self.frames)),
            EngineLocation::Remote(_) => None,
        }
    }

    #[inline]
    pub fn each_engine(&mut self, mut visit: impl FnMut(&mut Engine, &mut FrameCache<M>)) {
        for location in &mut self.engines {
            if let EngineLocation::Local(engine) = location {
                visit(engine, &mut self.frames);
            }
        }
    }

    /// Whether a dequeued message may have more than one frame.
    #[inline]
    pub fn holds_long(&self) -> bool {
        self.engines.iter().any(|location| matches!(location, EngineLocation::Local(engine) if engine.holds_long()))
    }

    /// Appends a backend's messages that may leave now, as [`Engine::dequeue`] does.
    #[inline]
    pub fn dequeue(
        &mut self,
        backend: usize,
        direction: Direction,
        room: usize,
        now: u64,
        out: &mut Vec<Message>,
    ) -> usize {
        self.engine(backend).map_or(0, |(engine, frames)| engine.dequeue(direction, room, None, now, frames, out))
    }

    /// The same for requests that `gate` lets through.
    pub fn dequeue_through(
        &mut self,
        gate: &mut dyn Gate,
        backend: usize,
        room: usize,
        now: u64,
        out: &mut Vec<Message>,
    ) -> usize {
        let Some((engine, frames)) = self.engine(backend) else { return 0 };
        engine.dequeue(Direction::Receive, room, Some(gate), now, frames, out)
    }

    /// Takes back a request that was dequeued and did not arrive. It is the next of its source in `lane`.
    pub fn retry(&mut self, frame: Frame, lane: usize) {
        let backend = self.metadata.view().of(&frame).class().backend();
        let (engine, frames) = self.engine(backend).expect("only owners dequeue");
        engine.retry(frame, lane, frames);
    }

    /// Ends the account of a dequeued message, delivered or dropped, and frees its frame.
    pub fn complete(&mut self, mut frame: Frame, outcome: Result<(), Reason>) {
        let class = self.metadata.view().of(&frame).class();
        let (engine, frames) = self.engine(class.backend()).expect("only owners dequeue");
        if let (Err(reason), Direction::Transmit) = (outcome, class.direction()) {
            frame = engine.note_loss(frame, reason, frames);
        }
        engine.release_continuations(&frame, frames);
        self.complete_all([frame], outcome);
    }

    /// The same for many that have one frame each. They mostly come in runs of one priority.
    #[inline]
    pub fn complete_all(&mut self, frames: impl IntoIterator<Item = Frame>, outcome: Result<(), Reason>) {
        let metadata = self.metadata.view();
        self.frames.free_all(frames, |mut rest| {
            while let Some(first) = rest.first() {
                let class = metadata.of(first).class();
                let run = rest
                    .iter()
                    .position(|frame| !metadata.of(frame).class().differs_only_in_bucket(class))
                    .unwrap_or(rest.len());
                let EngineLocation::Local(engine) = &mut self.engines[class.backend()] else {
                    unreachable!("only owners dequeue")
                };
                engine.complete(class, run as u32, outcome);
                rest = &rest[run..];
            }
        });
    }

    /// The work that time makes due. Call it every few milliseconds.
    pub fn tick(&mut self, now: u64) {
        self.inboxes.refresh(self.index);
        self.review_fragments(now);
        self.account_for_incomplete();
        self.each_engine(|engine, frames| engine.tick(now, frames));
    }

    pub fn snapshots(&mut self) -> Vec<Snapshot> {
        self.account_for_incomplete();
        let mut snapshots = Vec::new();
        self.each_engine(|engine, frames| snapshots.push(engine.snapshot(frames)));
        snapshots
    }
}
