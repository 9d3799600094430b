//! Gathers the account and the backends' states from the workers and from XDP.

use super::news::{Drops, News};
use super::{Control, State};
use crate::Result;
use crate::config::Config;
use crate::gateway::destinations::Condition;
use crate::gateway::line::Tally;
use crate::gateway::port::Port;
use crate::gateway::steering::Steering;
use crate::gateway::worker::Worker;
use crate::stats::{self, Stats};
use floodway_engine::{Direction, Passed, Reason, Snapshot};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How often the log is brought up to date, and how long that waits for a worker.
const NEWS: Duration = Duration::from_millis(250);

/// By backend, direction and priority, what a worker shed because an owner was behind.
type Shed = Vec<[Vec<u64>; 2]>;

/// One worker's part of the account.
struct Part {
    engines: Vec<Snapshot>,
    shed: Shed,
    conditions: Vec<Option<Condition>>,
    tally: Tally,
    /// The idle frames in its cache, and those that no worker has cached.
    idle: (u32, u32),
    stats: stats::Worker,
}

impl Part {
    fn of(worker: &mut Worker) -> Self {
        Self {
            engines: worker.core.snapshots(),
            shed: worker.core.shed(),
            conditions: worker.conditions(),
            tally: worker.tally(),
            idle: worker.core.frames.idle(),
            stats: worker.stats.clone(),
        }
    }
}

/// What was shed in XDP, and on the way from one worker to another.
fn shed<'a>(
    steering: Option<&Steering>,
    workers: impl Iterator<Item = &'a Shed>,
    (backend, direction, priority): (usize, Direction, usize),
) -> u64 {
    let by_workers: u64 = workers.map(|shed| shed[backend][direction as usize][priority]).sum();
    by_workers + steering.map_or(0, |steering| steering.shed(backend, direction, priority))
}

/// The state of a bridged backend's link.
fn link_condition(config: &Config, steering: Option<&Steering>, backend: usize) -> Option<Condition> {
    let name = config.outlets[backend].interface()?;
    let port = steering?.ports.iter().find(|port| port.plan.name == name)?;
    let fault = if port.attachment.is_none() { "is gone, or cannot be served" } else { "has no carrier" };
    (!port.link.carrier).then(|| Condition { down: Some(format!("{name:?} {fault}")), ..Condition::default() })
}

impl State {
    fn update_backends<'a>(
        &mut self,
        steering: Option<&Steering>,
        workers: impl Iterator<Item = &'a Vec<Option<Condition>>> + Clone,
    ) {
        for backend in 0..self.config.outlets.len() {
            let of_workers = workers.clone().filter_map(|conditions| conditions[backend].clone());
            self.backends
                .update(backend, link_condition(&self.config, steering, backend).into_iter().chain(of_workers));
        }
    }
}

impl Control {
    pub fn stats(&self) -> Result<Stats> {
        Ok(self.add_up(self.crew.ask_all(Part::of)?.into_iter().map(Some).collect()))
    }

    /// The account of the workers that answer in time, and the failure of one that does not.
    pub(in crate::gateway) fn final_stats(&self, patience: Duration) -> (Stats, Result<()>) {
        let parts = self.crew.try_all(patience, Part::of);
        let failure = parts.iter().find_map(|part| part.as_ref().err().cloned());
        (self.add_up(parts.into_iter().map(Result::ok).collect()), failure.map_or(Ok(()), Err))
    }

    /// `parts` is by worker.
    fn add_up(&self, parts: Vec<Option<Part>>) -> Stats {
        let state = &mut *self.state();
        let steering = self.steering();
        let steering = steering.as_ref();
        let cpus = state.plan.cpus.clone();
        let mut parts: Vec<(Part, usize)> =
            parts.into_iter().zip(cpus).filter_map(|(part, cpu)| Some((part?, cpu))).collect();
        state.update_backends(steering, parts.iter().map(|(part, _)| &part.conditions));
        let State { config, plan, strangers, backends, .. } = &*state;

        let mut pool = stats::Pool { frames: plan.layout.frames(&config.settings), ..Default::default() };
        let mut snapshots = Vec::<Snapshot>::new();
        let mut workers = Vec::new();
        let mut kernel_dropped = 0;
        for (Part { engines, tally, idle: (cached, shared), stats, .. }, cpu) in &mut parts {
            pool.idle += *cached + if workers.is_empty() { *shared } else { 0 };
            pool.in_rings += tally.lent;
            pool.holding_messages += engines.iter().map(|engine| engine.held).sum::<u32>();
            kernel_dropped += tally.kernel_dropped;
            let backends = engines.iter().map(|engine| config.settings.backends[engine.backend].name.clone()).collect();
            workers.push(stats::Worker { cpu: *cpu, backends, ..*stats });
            snapshots.append(engines);
        }
        for backend in 0..config.settings.backends.len() {
            let Some(engine) = snapshots.iter_mut().find(|engine| engine.backend == backend) else { continue };
            for (priority, accounts) in engine.accounts.iter_mut().enumerate() {
                for direction in Direction::BOTH {
                    let shed = shed(steering, parts.iter().map(|(part, _)| &part.shed), (backend, direction, priority));
                    accounts[direction as usize].add_lost(Reason::Shed, shed);
                }
            }
        }
        let interfaces = steering.iter().flat_map(|steering| &steering.ports).map(Port::stats).collect();
        let passed = |why| match steering {
            Some(steering) => steering.gauges().passed(why),
            None if why == Passed::Stranger => strangers.load(Relaxed),
            None => 0,
        };
        let mut stats = Stats::new(&config.settings, &snapshots, passed, self.clock.now());
        stats.backends.iter_mut().enumerate().for_each(|(index, backend)| backends.fill_in(index, backend));
        let is_steering = !self.ending.has_come() && steering.is_none_or(Steering::is_steering);
        Stats { steering: is_steering, kernel_dropped, workers, interfaces, pool, ..stats }
    }

    /// Logs what has begun or ended since the last time, and says when to look again.
    pub(in crate::gateway) fn report(&self, news: &mut News) -> Duration {
        // Asked before anything is locked, so that a hung worker holds up no command.
        let Ok(answers) = self.crew.ask_all(|worker| {
            let mut engines = Vec::new();
            worker.core.each_engine(|engine, _| engines.push(Drops::of(engine)));
            (engines, worker.core.shed(), worker.conditions())
        }) else {
            return NEWS;
        };
        let mut lines = Vec::new();
        {
            let state = &mut *self.state();
            let steering = self.steering();
            state.update_backends(steering.as_ref(), answers.iter().map(|(.., conditions)| conditions));
            for (index, backend) in state.config.settings.backends.iter().enumerate() {
                lines.extend(state.backends.changes(index, &backend.name));
            }
            let engines: Vec<&Drops> = answers.iter().flat_map(|(engines, ..)| engines).collect();
            let shed = |flow| shed(steering.as_ref(), answers.iter().map(|(_, shed, _)| shed), flow);
            lines.extend(news.review(&state.config.settings, &engines, shed));
        }
        // With nothing locked, as an application's logger may block.
        for (is_warning, line) in lines {
            if is_warning { tracing::warn!("{line}") } else { tracing::info!("{line}") }
        }
        NEWS
    }
}
