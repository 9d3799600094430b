//! All that one worker does between its rings: classify, hand off, admit, dequeue and complete.

use crate::account::{Reason, Snapshot};
use crate::class::{Class, Direction, members};
use crate::engine::Engine;
use crate::frame::{Chain, Frame, Memory, Message};
use crate::handoff::Exchange;
use crate::pace::PaidUntil;
use crate::packet::Packet;
use crate::pool::{CACHE, Frames, Pool};
use crate::route::Router;
use crate::rules::Table;
use crate::settings::Settings;
use std::sync::Arc;

pub const MAX_WORKERS: usize = 64;
/// The most handed-over messages that a worker admits before it looks at its own rings again.
const COLLECT: u32 = 1024;

/// Which workers there are, and which of them own engines.
#[derive(Clone, Debug)]
pub struct Layout {
    /// For each worker, the most frames that it keeps outside the engines: in its RX rings and handed off.
    pub reserves: Vec<u32>,
    /// For each backend, the workers that have an engine for it.
    pub owners: Vec<Vec<usize>>,
}

impl Layout {
    /// One worker that owns every engine.
    pub fn single(settings: &Settings, reserve: u32) -> Self {
        Self { reserves: vec![reserve], owners: vec![vec![0]; settings.backends.len()] }
    }

    /// The worker whose engine gets what `worker` receives for `backend`.
    pub fn owner(&self, backend: usize, worker: usize) -> usize {
        let owners = &self.owners[backend];
        if owners.contains(&worker) { worker } else { owners[worker % owners.len()] }
    }

    /// How many frames it takes for every engine, ring and cache to be full at once.
    pub fn frames(&self, settings: &Settings) -> u32 {
        let engines =
            self.owners.iter().enumerate().map(|(backend, owners)| {
                owners.len() as u32 * Engine::most_held(settings, backend, owners.len() as u32)
            });
        engines.chain(self.reserves.iter().map(|reserve| reserve + CACHE)).sum()
    }
}

/// Where a worker sends a backend's messages.
enum Way {
    Own(Box<Engine>),
    HandTo(usize),
}

pub struct Worker<M> {
    pub frames: Frames<M>,
    index: usize,
    router: Arc<Router>,
    table: Arc<Table>,
    /// For each rule and then for no rule, the messages that it ranked.
    hits: Vec<u64>,
    /// By backend.
    ways: Vec<Way>,
    classes: Vec<Option<Class>>,
    exchange: Arc<Exchange>,
    /// By owner: the priorities with something to hand over, and a chain for each priority.
    outgoing: Vec<(u64, Vec<Chain>)>,
    /// The owners with something in `outgoing`, and how many frames that is.
    pending: u64,
    unsent: u32,
    strays: u64,
}

impl<M: Memory> Worker<M> {
    /// Makes every worker of a layout. `memory` gives each its view of the same [`Layout::frames`] frames.
    pub fn all(settings: &Settings, layout: &Layout, table: &Arc<Table>, mut memory: impl FnMut() -> M) -> Vec<Self> {
        let (workers, priorities) = (layout.reserves.len(), settings.priorities.len());
        assert!(workers <= MAX_WORKERS);
        let (pool, router) = (Arc::new(Pool::new(layout.frames(settings))), Arc::new(Router::new(settings)));
        let exchange = Arc::new(Exchange::new(workers, priorities));
        let backend_paces: Vec<PaidUntil> = settings.backends.iter().map(|_| PaidUntil::default()).collect();
        let terminals_pace = PaidUntil::default();
        let way = |backend: usize, index: usize| match layout.owner(backend, index) {
            owner if owner != index => Way::HandTo(owner),
            _ => {
                let (parts, paces) =
                    (layout.owners[backend].len() as u32, [backend_paces[backend].clone(), terminals_pace.clone()]);
                Way::Own(Box::new(Engine::new(settings, backend, parts, paces, pool.links.clone())))
            }
        };
        let worker = |index: usize| Self {
            frames: Frames::new(pool.clone(), memory()),
            index,
            router: router.clone(),
            table: table.clone(),
            hits: vec![0; table.rules() + 1],
            ways: (0..settings.backends.len()).map(|backend| way(backend, index)).collect(),
            classes: Vec::with_capacity(crate::BATCH),
            exchange: exchange.clone(),
            outgoing: (0..workers).map(|_| (0, (0..priorities).map(|_| Chain::default()).collect())).collect(),
            pending: 0,
            unsent: 0,
            strays: 0,
        };
        (0..workers).map(worker).collect()
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.router
    }

    /// Ranks by another table from the next batch on. Gives back the old one's hits.
    pub fn set_table(&mut self, table: Arc<Table>) -> Vec<u64> {
        self.table = table;
        std::mem::replace(&mut self.hits, vec![0; self.table.rules() + 1])
    }

    pub fn hits(&self) -> &[u64] {
        &self.hits
    }

    /// Frames that were given to [`receive`](Self::receive) but held no message for any backend. Steering lets none by.
    pub fn strays(&self) -> u64 {
        self.strays
    }

    /// Classifies a batch that arrived at `now`, and admits each message or sets it aside for its engine's owner.
    pub fn receive(&mut self, direction: Direction, batch: &mut Vec<Message>, now: u64) {
        // Two passes: the first has no branch that depends on the chains, so its cache misses overlap.
        let (router, table, hits, memory) = (&*self.router, &*self.table, &mut self.hits[..], &self.frames.memory);
        self.classes.clear();
        self.classes.extend(batch.iter().map(|message| {
            let bytes = memory.frame(&message.frame).get(message.start.into()..)?;
            let packet = Packet::parse_within(bytes, message.len.into()).ok()?;
            let (backend, terminal) = (router.backend(&packet, direction)?, packet.terminal(direction));
            let (group, bucket) = (router.group(terminal), router.bucket(terminal));
            let rule = table.first_match(&packet, direction);
            hits[rule] += 1;
            Some(Class::new(backend, direction, table.priority(rule, direction), group, bucket))
        }));
        for (message, &class) in batch.drain(..).zip(&self.classes) {
            let Some(class) = class else {
                self.strays += 1;
                self.frames.free(message.frame);
                continue;
            };
            let frame = self.frames.links.label(message, class, now);
            match &mut self.ways[class.backend()] {
                Way::Own(engine) => drop(engine.admit(frame, class, &mut self.frames)),
                Way::HandTo(owner) => {
                    let (priorities, chains) = &mut self.outgoing[*owner];
                    chains[class.priority()].push(frame, &self.frames.links);
                    *priorities |= 1 << class.priority();
                    self.pending |= 1 << *owner;
                    self.unsent += 1;
                }
            }
        }
    }

    /// Hands over what is set aside. Returns the set of workers that are asleep and must be woken.
    #[inline]
    pub fn hand_off(&mut self) -> u64 {
        let mut asleep = 0;
        for owner in members(std::mem::take(&mut self.pending)) {
            let (priorities, chains) = &mut self.outgoing[owner];
            for priority in members(std::mem::take(priorities)) {
                let len = chains[priority].len();
                asleep |= u64::from(self.exchange.send(self.index, owner, priority, &mut chains[priority])) << owner;
                if chains[priority].len() == 0 {
                    self.unsent -= len;
                } else {
                    *priorities |= 1 << priority;
                    self.pending |= 1 << owner;
                }
            }
        }
        asleep
    }

    /// Frames on their way to other workers. They count against this one's reserve, so that behind a stalled owner
    /// the RX rings run low and XDP sheds by priority.
    #[inline]
    pub fn handed_off(&self) -> u32 {
        self.unsent + self.exchange.uncollected(self.index)
    }

    /// Admits what other workers have handed over, most urgent first. Says how many messages that was.
    #[inline]
    pub fn collect(&mut self) -> u32 {
        self.exchange.collect(self.index, COLLECT, |mut chain| {
            while let Some((frame, link)) = chain.pop(&self.frames.links) {
                let class = link.class();
                let Way::Own(engine) = &mut self.ways[class.backend()] else {
                    unreachable!("only owners are handed to")
                };
                engine.admit(frame, class, &mut self.frames);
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
            engine.dequeue(direction, room, now, frames, out);
        }
    }

    /// Ends the account of a dequeued message, delivered or dropped, and frees its frame.
    #[inline(always)]
    pub fn complete(&mut self, frame: Frame, outcome: Result<(), Reason>) {
        let backend = self.frames.links.of(&frame).class().backend();
        let Way::Own(engine) = &mut self.ways[backend] else { unreachable!("only owners dequeue") };
        engine.complete(&frame, outcome);
        self.frames.free(frame);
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
