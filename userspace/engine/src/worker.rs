//! All that one worker does between its rings: classify, hand off, admit, dequeue and complete.

mod ended;
mod outgoing;

use crate::account::{Reason, Snapshot};
use crate::class::{Class, Direction};
use crate::classify::Classifier;
use crate::engine::Engine;
use crate::frame::{Frame, Links, Memory, Message};
use crate::gate::Gate;
use crate::handoff::Exchange;
use crate::pace::PaidUntil;
use crate::pool::{CACHE, Frames, Pool};
use crate::route::Router;
use crate::rules::Table;
use crate::settings::Settings;
use outgoing::Outgoing;
use std::sync::Arc;
use std::vec::Drain;

pub const MAX_WORKERS: usize = 64;
/// The most handed-over messages that a worker admits before it looks at its own rings again.
const COLLECT: u32 = 1024;

/// Which workers there are, and which of them own engines.
#[derive(Clone, Debug)]
pub struct Layout {
    /// For each worker, the most frames that it keeps outside the engines, as in its RX rings.
    pub reserves: Vec<u32>,
    /// The frames that a worker may always have on their way to the owner of one backend, in each direction. Beyond
    /// those, all backends together may have as many again as its reserve.
    pub hand_off: u32,
    /// For each backend, the workers that have an engine for it.
    pub owners: Vec<Vec<usize>>,
}

impl Layout {
    /// One worker that owns every engine.
    pub fn single(settings: &Settings, reserve: u32) -> Self {
        Self { reserves: vec![reserve], hand_off: 0, owners: vec![vec![0]; settings.backends.len()] }
    }

    /// The worker whose engine gets what `worker` receives for `backend`.
    pub fn owner(&self, backend: usize, worker: usize) -> usize {
        let owners = &self.owners[backend];
        if owners.contains(&worker) { worker } else { owners[worker % owners.len()] }
    }

    /// The frames that a worker's hand-offs share beyond their own.
    fn spare(&self, worker: usize) -> u32 {
        if self.owners.iter().all(|owners| owners.contains(&worker)) { 0 } else { self.reserves[worker] }
    }

    /// How many frames it takes for every engine, ring and cache to be full at once.
    pub fn frames(&self, settings: &Settings) -> u32 {
        let engines =
            self.owners.iter().enumerate().map(|(backend, owners)| {
                owners.len() as u32 * Engine::most_held(settings, backend, owners.len() as u32)
            });
        let handed_off =
            self.owners.iter().map(|owners| 2 * self.hand_off * (self.reserves.len() - owners.len()) as u32);
        let own = self.reserves.iter().enumerate().map(|(worker, reserve)| reserve + self.spare(worker) + CACHE);
        engines.chain(handed_off).chain(own).sum()
    }
}

/// Where a worker sends a backend's messages.
enum Way {
    Own(Box<Engine>),
    HandTo(usize),
}

pub struct Worker<M> {
    pub frames: Frames<M>,
    links: Links,
    index: usize,
    classifier: Classifier,
    /// By backend.
    ways: Vec<Way>,
    exchange: Arc<Exchange>,
    /// By route, and the routes that have something to hand over.
    outgoing: Vec<Outgoing>,
    pending: u64,
    hand_off_limit: u32,
    hand_off_spare: u32,
    workers: usize,
    strays: u64,
    /// The last arrival time, if each must differ.
    last_stamp: Option<u64>,
}

impl<M: Memory> Worker<M> {
    /// Makes every worker of a layout. `memory` gives each its view of the same [`Layout::frames`] frames.
    pub fn all(settings: &Settings, layout: &Layout, table: &Arc<Table>, mut memory: impl FnMut() -> M) -> Vec<Self> {
        let workers = layout.reserves.len();
        let priorities = settings.priorities.len();
        assert!(workers <= MAX_WORKERS);
        let pool = Arc::new(Pool::new(layout.frames(settings)));
        let router = Arc::new(Router::new(settings));
        let exchange = Arc::new(Exchange::new(workers, priorities));
        let backend_paces: Vec<PaidUntil> = settings.backends.iter().map(|_| PaidUntil::default()).collect();
        let terminals_pace = PaidUntil::default();
        let way = |backend: usize, index: usize| match layout.owner(backend, index) {
            owner if owner != index => Way::HandTo(owner),
            _ => {
                let parts = layout.owners[backend].len() as u32;
                let paces = [backend_paces[backend].clone(), terminals_pace.clone()];
                Way::Own(Box::new(Engine::new(settings, backend, parts, paces, pool.links.clone(), router.clone())))
            }
        };
        let worker = |index: usize| Self {
            frames: Frames::new(pool.clone(), memory()),
            links: pool.links.clone(),
            index,
            classifier: Classifier::new(router.clone(), table.clone()),
            ways: (0..settings.backends.len()).map(|backend| way(backend, index)).collect(),
            exchange: exchange.clone(),
            outgoing: (0..2 * settings.backends.len()).map(|_| Outgoing::new(priorities)).collect(),
            pending: 0,
            hand_off_limit: layout.hand_off,
            hand_off_spare: layout.spare(index),
            workers,
            strays: 0,
            last_stamp: None,
        };
        (0..workers).map(worker).collect()
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.classifier.router
    }

    /// Ranks by another table from the next batch on. Gives back the old one's hits.
    pub fn set_table(&mut self, table: Arc<Table>) -> Vec<u64> {
        let classifier = Classifier::new(self.router().clone(), table);
        std::mem::replace(&mut self.classifier, classifier).hits
    }

    pub fn hits(&self) -> &[u64] {
        &self.classifier.hits
    }

    /// Frames that were given to [`receive`](Self::receive) but held no message for any backend. Steering lets none by.
    pub fn strays(&self) -> u64 {
        self.strays
    }

    /// Classifies a batch that arrived at `now`, and admits each message or sets it aside for its engine's owner.
    pub fn receive(&mut self, direction: Direction, batch: &mut Vec<Message>, now: u64) {
        let links = self.links.view();
        batch.iter().for_each(|message| links.prefetch(&message.frame));
        let mut classes = [Class::default(); crate::BATCH];
        let mut rest = batch.drain(..);
        while rest.len() > 0 {
            let count = self.classifier.classify(&self.frames.memory, direction, rest.as_slice(), &mut classes);
            if count == 0 {
                self.strays += 1;
                rest.by_ref().take(1).for_each(|stray| self.frames.free(stray.frame));
            } else if self.last_stamp.is_some() {
                for class in classes[..count].chunks(1) {
                    let now = self.stamp(now);
                    self.place(direction, &mut rest, class, now);
                }
            } else if self.ways.len() == 1 {
                self.place(direction, &mut rest, &classes[..count], now);
            } else {
                classes[..count]
                    .chunk_by(|a, b| a.backend() == b.backend())
                    .for_each(|run| self.place(direction, &mut rest, run, now));
            }
        }
    }

    /// Gives the next messages, which are all for one backend, to its engine or sets them aside for that engine's owner.
    #[inline(never)]
    fn place(&mut self, direction: Direction, messages: &mut Drain<'_, Message>, classes: &[Class], now: u64) {
        let Way::Own(engine) = &mut self.ways[classes[0].backend()] else {
            return self.set_aside(direction, messages, classes, now);
        };
        let links = self.links.view();
        let arrivals =
            classes.iter().zip(messages).map(move |(&class, message)| (links.label(message, class, now), class));
        engine.admit(direction, arrivals, &mut self.frames);
    }

    /// Admits what other workers have handed over, most urgent first. Says how many messages that was.
    #[inline]
    pub fn collect(&mut self) -> u32 {
        self.exchange.collect(self.index, COLLECT, |mut chain| {
            while let Some((frame, link)) = chain.pop(self.links.view()) {
                let class = link.class();
                let Way::Own(engine) = &mut self.ways[class.backend()] else {
                    unreachable!("only owners are handed to")
                };
                engine.admit(class.direction(), [(frame, class)].into_iter(), &mut self.frames);
            }
        })
    }

    /// Asks other workers for a wake-up. False if one has handed something over already.
    pub fn sleep(&self) -> bool {
        self.exchange.sleep(self.index)
    }

    pub fn woke(&self) {
        self.exchange.woke(self.index);
    }

    /// This worker's engine for a backend, if it has one, with the frames that its methods take.
    #[inline]
    pub fn engine(&mut self, backend: usize) -> Option<(&mut Engine, &mut Frames<M>)> {
        match &mut self.ways[backend] {
            Way::Own(engine) => Some((engine, &mut self.frames)),
            Way::HandTo(_) => None,
        }
    }

    #[inline]
    pub fn each_engine(&mut self, mut visit: impl FnMut(&mut Engine, &mut Frames<M>)) {
        for way in &mut self.ways {
            if let Way::Own(engine) = way {
                visit(engine, &mut self.frames);
            }
        }
    }

    /// Appends up to `room` messages of a backend that may leave now.
    #[inline]
    pub fn dequeue(&mut self, backend: usize, direction: Direction, room: usize, now: u64, out: &mut Vec<Message>) {
        if let Some((engine, frames)) = self.engine(backend) {
            engine.dequeue(direction, room, None, now, frames, out);
        }
    }

    /// Appends up to `room` requests that may leave now, and that `gate` lets through.
    pub fn dequeue_through(
        &mut self,
        gate: &mut dyn Gate,
        backend: usize,
        room: usize,
        now: u64,
        out: &mut Vec<Message>,
    ) {
        if let Some((engine, frames)) = self.engine(backend) {
            engine.dequeue(Direction::Receive, room, Some(gate), now, frames, out);
        }
    }

    /// Takes back a request that was dequeued and did not arrive. It is the next of its source in `lane`.
    pub fn retry(&mut self, frame: Frame, lane: usize) {
        let backend = self.links.view().of(&frame).class().backend();
        let (engine, frames) = self.engine(backend).expect("only owners dequeue");
        engine.retry(frame, lane, frames);
    }

    /// Ends the account of a dequeued message, delivered or dropped, and frees its frame.
    pub fn complete(&mut self, mut frame: Frame, outcome: Result<(), Reason>) {
        let class = self.links.view().of(&frame).class();
        let (engine, frames) = self.engine(class.backend()).expect("only owners dequeue");
        if let (Err(reason), Direction::Transmit) = (outcome, class.direction()) {
            frame = engine.note_loss(frame, reason, frames);
        }
        engine.release_further(&frame, frames);
        self.complete_all([frame], outcome);
    }

    /// The same for many that were sent on a wire, and so have one frame each. They mostly come in runs of one priority.
    #[inline]
    pub fn complete_all(&mut self, frames: impl IntoIterator<Item = Frame>, outcome: Result<(), Reason>) {
        let links = self.links.view();
        self.frames.free_all(frames, |mut rest| {
            while let Some(first) = rest.first() {
                let class = links.of(first).class();
                let run = rest.iter().position(|frame| !links.of(frame).class().is_like(class)).unwrap_or(rest.len());
                let Way::Own(engine) = &mut self.ways[class.backend()] else { unreachable!("only owners dequeue") };
                engine.complete(class, run as u32, outcome);
                rest = &rest[run..];
            }
        });
    }

    /// The work that time makes due. Call it every few milliseconds.
    pub fn tick(&mut self, now: u64) {
        self.exchange.refresh(self.index);
        self.each_engine(|engine, frames| engine.tick(now, frames));
    }

    pub fn snapshots(&mut self) -> Vec<Snapshot> {
        let mut snapshots = Vec::new();
        self.each_engine(|engine, frames| snapshots.push(engine.snapshot(frames)));
        snapshots
    }
}
