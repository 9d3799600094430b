//! A pinned worker's loop.

use super::bridged::{BridgeGate, Requests};
use super::clock::Clock;
use super::crew::Post;
use super::destinations::Condition;
use super::line::{Line, Need, Tally};
use super::spool::Desk;
use crate::memory::Core;
use floodway_engine::settings::Settings;
use floodway_engine::{BATCH, Direction, Engine, Memory, Message, NO_LINK, members};
use floodway_xdp::Gauges;
use nix::poll::{PollFd, PollFlags, ppoll};
use std::sync::Arc;
use std::time::Duration;

/// Nanoseconds between ticks, and so the longest sleep.
const TICK: u64 = 10_000_000;
/// Each message earns this much spinning, up to the most: a steady stream finds the worker awake, a trickle costs little.
const SPIN_EACH: u64 = 100_000;
const SPIN_MOST: u64 = 2_000_000;
/// The shortest sleep, which is also how long messages that only wait for the pace are left to gather.
const NAP: u64 = 200_000;

/// What all workers have in common.
#[derive(Clone)]
pub(super) struct Context {
    pub clock: Clock,
    pub gauges: Option<Gauges>,
    pub spool: Option<Desk>,
    pub backends: usize,
    /// The set of backends behind a bridge, and the way to the thread that watches it.
    pub bridged: u64,
    pub requests: Arc<Requests>,
}

/// The line by which one engine's messages leave in one direction.
#[derive(Clone, Copy)]
struct Exit {
    backend: usize,
    direction: Direction,
    line: usize,
    /// Beside a wire, the line for what has no link address.
    detour: Option<usize>,
}

impl Exit {
    fn room(self, lines: &mut [Box<dyn Line>], now: u64) -> usize {
        lines[self.line].room(now).min(self.detour.map_or(usize::MAX, |detour| lines[detour].room(now)))
    }
}

pub(super) struct Worker {
    pub core: Core,
    pub stats: crate::stats::Worker,
    pub dismissed: bool,
    /// It has panicked twice, and only answers orders.
    pub is_broken: bool,
    index: usize,
    context: Context,
    post: Post,
    lines: Vec<Box<dyn Line>>,
    exits: Vec<Exit>,
    /// By backend. They outlast the lines of a port.
    bridge_gates: Vec<Option<BridgeGate>>,
    leaving: Vec<Message>,
    aside: Vec<Message>,
    next_tick: u64,
    spin_until: u64,
    /// What the kernel dropped on lines that have been replaced.
    dropped_before: u64,
}

impl Worker {
    pub(super) fn new(index: usize, mut core: Core, post: Post, context: Context) -> Self {
        let lines = Vec::new();
        let exits = Vec::new();
        let leaving = Vec::with_capacity(BATCH);
        let stats = crate::stats::Worker::default();
        let gate = |backend: usize| {
            let is_own = context.bridged >> backend & 1 != 0 && core.engine(backend).is_some();
            is_own.then(|| BridgeGate::new(index, backend, context.requests.clone()))
        };
        let bridge_gates = (0..context.backends).map(gate).collect();
        Self {
            core,
            stats,
            dismissed: false,
            is_broken: false,
            bridge_gates,
            index,
            context,
            post,
            lines,
            exits,
            leaving,
            aside: Vec::with_capacity(BATCH),
            next_tick: 0,
            spin_until: 0,
            dropped_before: 0,
        }
    }

    pub(super) fn now(&self) -> u64 {
        self.context.clock.now()
    }

    pub(super) fn bridge_gate(&mut self, backend: usize) -> Option<&mut BridgeGate> {
        self.bridge_gates[backend].as_mut()
    }

    pub(super) fn run(&mut self) {
        // What a panic left half sent stays in the account as queued.
        self.leaving.clear();
        self.aside.clear();
        let mut now = self.context.clock.now();
        while !self.dismissed {
            let arrived = self.receive(now);
            let sent = if arrived > 0 { self.send_as_long_as_received(now) } else { self.send(now) };
            let sweeping = self.sweep();
            if now >= self.next_tick {
                self.tick(now);
            }
            let obeyed = self.obey();

            let began = std::mem::replace(&mut now, self.context.clock.now());
            if arrived > 0 || sent > 0 || sweeping || obeyed {
                self.stats.busy_seconds += (now - began) as f64 / 1e9;
                self.spin_until = (self.spin_until.max(now) + u64::from(arrived) * SPIN_EACH).min(now + SPIN_MOST);
            } else if now >= self.spin_until {
                self.sleep(now);
                now = self.context.clock.now();
            } else if self.lines.iter().any(|line| line.is_held_up()) {
                std::thread::yield_now();
                now = self.context.clock.now();
            }
        }
    }

    /// Empties the RX rings and the hand-off, so that whatever is most urgent is there to be chosen.
    fn receive(&mut self, now: u64) -> u32 {
        let received: u32 = self.lines.iter_mut().map(|line| line.receive(&mut self.core, now)).sum();
        members(self.core.hand_off()).for_each(|owner| self.post.wake(owner));
        let collected = self.core.collect();
        self.stats.received += u64::from(received);
        self.stats.collected += u64::from(collected);
        received + collected
    }

    /// After a reception that `began` at that time, sends for as long as it took. So a flood that the worker cannot
    /// keep up with leaves it half its time to send, and is shed in XDP.
    fn send_as_long_as_received(&mut self, began: u64) -> usize {
        let mut now = self.now();
        let until = now + (now - began);
        let mut sent = 0;
        loop {
            let batch = self.send(now);
            sent += batch;
            if batch < BATCH {
                return sent;
            }
            now = self.now();
            if now >= until {
                return sent;
            }
        }
    }

    /// Sends at most one batch on each line.
    fn send(&mut self, now: u64) -> usize {
        let mut sent = 0;
        let mut first = None;
        for (at, &exit) in self.exits.iter().enumerate() {
            let room = exit.room(&mut self.lines, now);
            let bridge_gate = self.bridge_gates[exit.backend].as_mut().filter(|_| exit.direction == Direction::Receive);
            let gate = match (bridge_gate, self.core.engine(exit.backend)) {
                (Some(gate), Some((engine, _))) => gate.begin(engine, now),
                _ => self.lines[exit.line].gate(now),
            };
            match gate {
                Some(gate) => self.core.dequeue_through(gate, exit.backend, room, now, &mut self.leaving),
                None => self.core.dequeue(exit.backend, exit.direction, room, now, &mut self.leaving),
            }
            if self.leaving.is_empty() {
                continue;
            }
            sent = sent + self.leaving.len();
            first = first.or(Some(at));
            if let Some(detour) = exit.detour {
                let memory = &self.core.frames.memory;
                self.aside.extend(self.leaving.extract_if(.., |message| NO_LINK.starts(memory.message(message))));
                self.lines[detour].send(&mut self.core, &mut self.aside);
            }
            self.lines[exit.line].send(&mut self.core, &mut self.leaving);
        }
        // Engines that share a line or a pace take turns at going first.
        self.exits.rotate_left(first.map_or(0, |first| first + 1));
        self.lines.iter_mut().for_each(|line| line.flush(&mut self.core));
        self.stats.sent += sent as u64;
        sent
    }

    fn sweep(&mut self) -> bool {
        let mut more = false;
        self.core.each_engine(|engine, frames| {
            more |= engine.sweep(frames);
            self.context.spool.iter().for_each(|desk| desk.submit(engine));
        });
        more
    }

    fn tick(&mut self, now: u64) {
        self.next_tick = now + TICK;
        self.context.gauges.iter().for_each(|gauges| gauges.pulse(self.index, self.context.clock.monotonic(now)));
        self.core.tick(now);
        self.core.each_engine(|engine, _| {
            self.bridge_gates[engine.backend()].iter_mut().for_each(|it| it.tend(engine, now))
        });
        self.tally();
        self.sweep();
    }

    /// Carries out one order, if one waits.
    fn obey(&mut self) -> bool {
        self.post.next_order().map(|order| order(self)).is_some()
    }

    /// All that a broken worker does, so that the final account has what it holds.
    pub(super) fn obey_only(&mut self) {
        while !self.dismissed {
            if !self.obey() {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Sleeps until a frame or an order arrives, the pace allows a message, or a tick is due.
    fn sleep(&mut self, now: u64) {
        let mut until =
            self.bridge_gates.iter().flatten().filter_map(BridgeGate::next_look).fold(self.next_tick, u64::min);
        for line in &self.lines {
            match line.need() {
                Need::Now => return,
                Need::Soon => until = now,
                Need::At(time) => until = until.min(time),
                Need::Nothing => {}
            }
        }
        for &exit in &self.exits {
            let due = self.core.engine(exit.backend).and_then(|(engine, _)| engine.due(exit.direction));
            until = until.min(due.filter(|_| exit.room(&mut self.lines, now) > 0).unwrap_or(u64::MAX));
        }
        if self.core.has_unsent() {
            until = now;
        }
        if self.core.sleep() {
            let descriptors = self.lines.iter().filter_map(|line| line.descriptor()).chain([self.post.bell()]);
            let mut watched: smallvec::SmallVec<[_; 64]> =
                descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            // An interruption only cuts the sleep short.
            let _ = ppoll(&mut watched, Some(Duration::from_nanos(until.saturating_sub(now).max(NAP)).into()), None);
            if watched.last().is_some_and(|bell| bell.any() == Some(true)) {
                self.post.hush();
            }
        }
        self.core.woke();
    }

    /// The sum of what the lines count.
    pub(super) fn tally(&mut self) -> Tally {
        let start = Tally { kernel_dropped: self.dropped_before + self.core.strays(), lent: 0 };
        self.lines.iter_mut().map(|line| line.tick(&mut self.core)).fold(start, |sum, tally| Tally {
            kernel_dropped: sum.kernel_dropped + tally.kernel_dropped,
            lent: sum.lent + tally.lent,
        })
    }

    pub(super) fn retune(&mut self, settings: &Settings) {
        self.core.each_engine(|engine, _| engine.retune(settings));
        self.lines.iter_mut().for_each(|line| line.retune(settings));
    }

    /// By backend, what this worker knows of its state.
    pub(super) fn conditions(&mut self) -> Vec<Option<Condition>> {
        let now = self.now();
        let condition = |backend: usize| match &self.bridge_gates[backend] {
            Some(gate) => Some(gate.condition(now)),
            None => self.lines.iter_mut().find_map(|line| line.condition(backend)),
        };
        (0..self.context.backends).map(condition).collect()
    }

    /// Whether `holds` is true of every engine. A broken worker is not waited for.
    pub(super) fn all_engines(&mut self, holds: impl Fn(&Engine) -> bool) -> bool {
        let mut all = true;
        self.core.each_engine(|engine, _| all &= holds(engine));
        all || self.is_broken
    }

    /// For each engine that has not swept everything, whether its backend would take the rest.
    pub(super) fn could_deliver_unswept(&mut self) -> Vec<bool> {
        let now = self.now();
        let conditions = self.conditions();
        let mut answers = Vec::new();
        for exit in self.exits.iter().filter(|exit| exit.direction == Direction::Receive) {
            let Some((engine, _)) = self.core.engine(exit.backend) else { continue };
            if engine.is_refused() || !engine.has_swept() {
                let line = &mut self.lines[exit.line];
                let has_link = line.port().is_none() || line.room(now) > 0;
                let is_up =
                    conditions[exit.backend].as_ref().is_some_and(|it| it.down.is_none() && it.unreachable.is_empty());
                answers.push(has_link && is_up && !engine.is_paused());
            }
        }
        answers
    }

    /// Whether nothing is on its way to an engine.
    pub(super) fn is_quiet(&mut self) -> bool {
        self.is_broken || (self.receive(self.now()) == 0 && self.core.handed_off() == 0)
    }

    pub(super) fn has_delivered(&mut self) -> bool {
        let is_waiting = !self.is_broken && self.lines.iter().any(|line| line.is_waiting());
        self.is_quiet() && self.all_engines(Engine::has_delivered) && !is_waiting
    }

    pub(super) fn recall(&mut self) {
        let now = self.now();
        self.lines.iter_mut().for_each(|line| line.recall(&mut self.core, now));
    }

    /// Closes a port's lines, which XDP no longer steers to, after taking what they have received.
    pub(super) fn unplug(&mut self, port: usize) {
        for line in self.lines.iter_mut().filter(|line| line.port() == Some(port)) {
            while line.receive(&mut self.core, self.context.clock.now()) > 0 {}
            line.flush(&mut self.core);
            line.tick(&mut self.core);
            line.close();
        }
        self.find_exits();
    }

    /// Takes on new lines. A port's new sockets prove that the kernel has let go of its old ones.
    pub(super) fn plug(&mut self, port: Option<usize>, lines: Vec<Box<dyn Line>>) {
        for mut old in self.lines.extract_if(.., |line| port.is_some() && line.port() == port) {
            self.dropped_before += old.tick(&mut self.core).kernel_dropped;
            old.reclaim(&mut self.core);
        }
        self.lines.extend(lines);
        self.find_exits();
        self.tick(self.context.clock.now());
    }

    fn find_exits(&mut self) {
        self.exits.clear();
        for backend in (0..self.context.backends).filter(|&backend| self.core.engine(backend).is_some()) {
            for direction in Direction::BOTH {
                let [wire, other] = [true, false].map(|wired| {
                    self.lines
                        .iter()
                        .position(|line| line.port().is_some() == wired && line.carries(backend, direction))
                });
                self.exits.extend(wire.or(other).map(|line| Exit {
                    backend,
                    direction,
                    line,
                    detour: wire.and(other),
                }));
            }
        }
    }
}
