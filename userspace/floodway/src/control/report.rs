//! Gathers the account and the backends' states from the workers and from XDP, for `stats` and for the log.

use super::drop_log::{DropLog, EngineDrops, LogLine};
use super::{Control, ControlState};
use crate::Result;
use crate::config::Config;
use crate::stats::{self, Stats, Unranked, WorkerStats};
use crate::transport::{BackendStatus, ReceiveCounters};
use crate::worker::{Worker, WorkerCounters};
use crate::xdp::Steering;
use floodway_engine::{Direction, EarlyDrops, IdleFrames, PassReason, PerDirection, Reason, Snapshot};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// How often the log is brought up to date.
const LOG_INTERVAL: Duration = Duration::from_millis(250);

/// What is cheap to ask a worker.
struct WorkerSummary {
    /// By backend, what it dropped of the messages for other workers' engines.
    drops: Vec<PerDirection<EarlyDrops>>,
    /// By backend.
    statuses: Vec<Option<BackendStatus>>,
}

impl WorkerSummary {
    fn of(worker: &mut Worker) -> Self {
        Self { drops: worker.pipeline.early_drops(), statuses: worker.statuses() }
    }
}

/// One worker's part of the account.
struct WorkerReport {
    summary: WorkerSummary,
    engines: Vec<Snapshot>,
    sockets: ReceiveCounters,
    idle: IdleFrames,
    incomplete_frames: u32,
    ignored_fragments: u64,
    counters: WorkerCounters,
}

impl WorkerReport {
    fn of(worker: &mut Worker) -> Self {
        Self {
            engines: worker.pipeline.snapshots(),
            summary: WorkerSummary::of(worker),
            sockets: worker.receive_counters(),
            idle: worker.pipeline.frames.idle(),
            incomplete_frames: worker.pipeline.incomplete_frames(),
            ignored_fragments: worker.pipeline.ignored_fragments(),
            counters: worker.counters,
        }
    }

    fn stats(&self, cpu: usize, config: &Config) -> WorkerStats {
        let WorkerCounters { received, collected, sent, busy } = self.counters;
        let name = |engine: &Snapshot| config.settings.backends[engine.backend].name.clone();
        let backends = self.engines.iter().map(name).collect();
        WorkerStats { cpu, backends, received, collected, sent, busy_seconds: busy as f64 / 1e9 }
    }
}

/// Everywhere that messages can be dropped before an engine sees them: in XDP, and on the way from one worker to another.
struct EarlyDropCounts<'a> {
    steering: Option<&'a Steering>,
    workers: &'a [WorkerSummary],
}

impl EarlyDropCounts<'_> {
    fn shed(&self, backend: usize, direction: Direction, priority: usize) -> u64 {
        let by_workers: u64 = self.workers.iter().map(|worker| worker.drops[backend][direction].shed[priority]).sum();
        by_workers + self.steering.map_or(0, |steering| steering.shed(backend, direction, priority))
    }

    fn blocked(&self, backend: usize, direction: Direction) -> u64 {
        let by_workers: u64 = self.workers.iter().map(|worker| worker.drops[backend][direction].blocked).sum();
        by_workers + self.steering.map_or(0, |steering| steering.blocked(backend, direction))
    }

    /// No engine has seen these messages, so each backend's first one takes them into its account.
    fn add_to(&self, snapshots: &mut [Snapshot], backends: usize) {
        for backend in 0..backends {
            let Some(engine) = snapshots.iter_mut().find(|engine| engine.backend == backend) else { continue };
            for (priority, accounts) in engine.accounts.iter_mut().enumerate() {
                for direction in Direction::BOTH {
                    accounts[direction].add_lost(Reason::Shed, self.shed(backend, direction, priority));
                }
            }
            let least_urgent = engine.accounts.last_mut().expect("a backend has priorities");
            for direction in Direction::BOTH {
                least_urgent[direction].add_lost(Reason::Blocked, self.blocked(backend, direction));
            }
        }
    }
}

/// A bridged backend is down while its link is.
fn link_status(config: &Config, steering: Option<&Steering>, backend: usize) -> Option<BackendStatus> {
    let name = config.kinds.0[backend].interface()?;
    let fault = steering?.fault_of(name)?;
    Some(BackendStatus { down: Some(format!("{name:?} {fault}")), ..BackendStatus::default() })
}

impl ControlState {
    fn update_backends(&mut self, steering: Option<&Steering>, workers: &[WorkerSummary]) {
        for backend in 0..self.config.settings.backends.len() {
            let of_link = link_status(&self.config, steering, backend);
            let of_workers = workers.iter().filter_map(|worker| worker.statuses[backend].clone());
            self.backends.update(backend, of_link.into_iter().chain(of_workers));
        }
    }
}

impl Control {
    pub fn stats(&self) -> Result<Stats> {
        Ok(self.add_up(self.workers.ask_all(WorkerReport::of)?.into_iter().map(Some).collect()))
    }

    /// The account of the workers that answer in time, and the failure of one that does not.
    pub(crate) fn final_stats(&self, timeout: Duration) -> (Stats, Result<()>) {
        let reports = self.workers.try_all(timeout, WorkerReport::of);
        let failure = reports.iter().find_map(|report| report.as_ref().err().cloned());
        (self.add_up(reports.into_iter().map(Result::ok).collect()), failure.map_or(Ok(()), Err))
    }

    /// `reports` is by worker.
    fn add_up(&self, reports: Vec<Option<WorkerReport>>) -> Stats {
        let state = &mut *self.state();
        let steering = self.steering();
        let steering = steering.as_ref();

        let frames = state.plan.frames;
        let idle = reports.iter().flatten().next().map_or(0, |report| report.idle.shared);
        let mut pool = stats::Pool { frames, idle, ..Default::default() };
        let mut kernel_dropped = steering.map_or(0, |steering| steering.shared_state().dropped_for_lack_of_room());
        let mut ignored_fragments = 0;
        let mut workers = Vec::new();
        let mut snapshots = Vec::new();
        let mut summaries = Vec::new();
        for (report, &cpu) in reports.into_iter().zip(&state.plan.cpus) {
            let Some(report) = report else { continue };
            pool.idle += report.idle.cached;
            pool.in_rings += report.sockets.frames_lent;
            pool.holding_messages += report.engines.iter().map(|engine| engine.held).sum::<u32>();
            pool.holding_messages += report.incomplete_frames;
            ignored_fragments += report.ignored_fragments;
            kernel_dropped += report.sockets.kernel_dropped;
            workers.push(report.stats(cpu, &state.config));
            snapshots.extend(report.engines);
            summaries.push(report.summary);
        }
        state.update_backends(steering, &summaries);
        EarlyDropCounts { steering, workers: &summaries }.add_to(&mut snapshots, state.config.settings.backends.len());

        let unranked = |why| match steering.map(Steering::shared_state) {
            Some(xdp) => Unranked { passed: xdp.passed(why), policed: xdp.policed(why) },
            None if why == PassReason::Stranger => {
                Unranked { passed: state.handles.strangers.load(Relaxed), policed: 0 }
            }
            None => Unranked::default(),
        };
        let mut stats = Stats::new(&state.config.settings, &snapshots, unranked, self.clock.now());
        for (index, backend) in stats.backends.iter_mut().enumerate() {
            state.backends.fill_in(index, backend);
        }
        let ports = steering.iter().flat_map(|steering| steering.devices());
        let interfaces = ports.map(|port| self.watch.fill_in(port.link.index, port.stats())).collect();
        let is_steering = !self.shutdown.is_requested() && steering.is_none_or(Steering::is_steering);
        Stats { steering: is_steering, ignored_fragments, kernel_dropped, workers, interfaces, pool, ..stats }
    }

    /// Logs what has begun or ended since the last time, and says when to call it again.
    pub(crate) fn log_changes(&self, drop_log: &mut DropLog) -> Duration {
        // Asked before anything is locked, so that a hung worker holds up no command.
        let answers = self.workers.ask_all(|worker| {
            let mut drops = Vec::new();
            worker.pipeline.each_engine(|engine, _| drops.push(EngineDrops::of(engine)));
            (WorkerSummary::of(worker), drops)
        });
        let Ok(answers) = answers else { return LOG_INTERVAL };
        let (summaries, drops): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
        for line in self.changes(drop_log, &summaries, &Vec::from_iter(drops.iter().flatten())) {
            match line {
                LogLine::Warning(line) => tracing::warn!("{line}"),
                LogLine::Info(line) => tracing::info!("{line}"),
            }
        }
        LOG_INTERVAL
    }

    fn changes(&self, drop_log: &mut DropLog, summaries: &[WorkerSummary], engines: &[&EngineDrops]) -> Vec<LogLine> {
        let state = &mut *self.state();
        let steering = self.steering();
        state.update_backends(steering.as_ref(), summaries);
        let mut lines = Vec::new();
        for (index, backend) in state.config.settings.backends.iter().enumerate() {
            lines.extend(state.backends.changes(index, &backend.name));
        }
        let early_drops = EarlyDropCounts { steering: steering.as_ref(), workers: summaries };
        let shed = |backend, direction, priority| early_drops.shed(backend, direction, priority);
        lines.extend(drop_log.review(&state.config.settings, engines, shed));
        lines
    }
}
