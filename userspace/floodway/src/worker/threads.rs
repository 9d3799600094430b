//! The workers' pinned threads, and the commands that other threads send them.

use super::{RunState, Worker};
use crate::clock::Clock;
use crate::thread::{FdWaker, Shutdown, lock, wait_for_threads};
use crate::{Error, Result};
use crossbeam_queue::SegQueue;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a worker may take to answer before it counts as hung, and how long to end.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
/// Each message earns this many nanoseconds of spinning, up to the most. So a steady stream finds the worker awake,
/// and a trickle costs little.
const SPIN_EACH: u64 = 100_000;
const SPIN_MOST: u64 = 2_000_000;

type WorkerCommand = Box<dyn FnOnce(&mut Worker) + Send>;

/// One worker's commands. It carries out one between two rounds of its loop.
struct Mailbox {
    commands: SegQueue<WorkerCommand>,
    waker: FdWaker,
}

impl Mailbox {
    /// Says whether a command waited.
    #[inline]
    fn run_command(&self, worker: &mut Worker, clock: Clock) -> bool {
        if self.commands.is_empty() {
            return false;
        }
        worker.now = clock.now();
        self.commands.pop().map(|command| command(worker)).is_some()
    }
}

/// Polls until it is told to exit, and spins or sleeps when there is nothing to do.
fn run(worker: &mut Worker, mailbox: &Mailbox, clock: Clock) {
    worker.transports.forget_batches();
    let mut now = clock.now();
    let mut spin_until = 0;
    while worker.state == RunState::Running {
        let progress = worker.poll(now, || clock.now());
        let had_command = mailbox.run_command(worker, clock);

        let began = std::mem::replace(&mut now, clock.now());
        if had_command || !progress.is_idle() {
            worker.counters.busy += now - began;
            spin_until = (spin_until.max(now) + u64::from(progress.received) * SPIN_EACH).min(now + SPIN_MOST);
        } else if now >= spin_until {
            worker.sleep(&mailbox.waker, now);
            now = clock.now();
        } else if worker.waits_for_process() {
            std::thread::yield_now();
            now = clock.now();
        }
    }
}

/// All that a broken worker does, so that the final account has what it holds.
fn run_commands_only(worker: &mut Worker, mailbox: &Mailbox, clock: Clock) {
    while worker.state != RunState::Exiting {
        if !mailbox.run_command(worker, clock) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// A handle on all workers, for any thread.
pub(crate) struct Workers {
    mailboxes: Vec<Arc<Mailbox>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Workers {
    /// Commands wait until the workers are [started](Self::start).
    pub(crate) fn new(count: usize) -> Result<Self> {
        let mailbox = |_| Ok(Arc::new(Mailbox { commands: SegQueue::new(), waker: FdWaker::new()? }));
        Ok(Self { mailboxes: (0..count).map(mailbox).collect::<Result<_>>()?, threads: Mutex::default() })
    }

    /// Starts a pinned thread for each worker. One that panics ends the gateway, and tries to stop with the others.
    pub(crate) fn start(&self, workers: Vec<Worker>, cpus: &[usize], clock: Clock, shutdown: &Shutdown) -> Result<()> {
        for (index, mut worker) in workers.into_iter().enumerate() {
            let cpu = cpus[index];
            let mailbox = self.mailboxes[index].clone();
            let guard = shutdown.clone();
            let thread = shutdown.spawn(&format!("worker-{index}"), move || {
                crate::host::keep_no_capabilities();
                if !core_affinity::set_for_current(core_affinity::CoreId { id: cpu }) {
                    tracing::warn!("worker {index} could not be pinned to CPU {cpu}");
                }
                let name = format!("worker {index}");
                // Most of its backlog is sound after a panic, and a second try is what gets that to the disk.
                if !(0..2).any(|_| guard.catch_panic(&name, || run(&mut worker, &mailbox, clock))) {
                    worker.state = RunState::Broken;
                }
                while !guard.catch_panic(&name, || run_commands_only(&mut worker, &mailbox, clock)) {}
            });
            let thread = thread.inspect_err(|_| self.join())?;
            lock(&self.threads).push(thread);
        }
        tracing::info!("workers on CPUs {cpus:?}");
        Ok(())
    }

    pub(crate) fn waker(&self, worker: usize) -> FdWaker {
        self.mailboxes[worker].waker.clone()
    }

    /// Has a worker do something, and does not wait for it.
    pub(crate) fn send(&self, worker: usize, command: impl FnOnce(&mut Worker) + Send + 'static) {
        self.mailboxes[worker].commands.push(Box::new(command));
        self.mailboxes[worker].waker.wake();
    }

    /// Has a worker do something, and gives its answer.
    pub(crate) fn ask<T: Send + 'static>(
        &self,
        worker: usize,
        query: impl FnOnce(&mut Worker) -> T + Send + 'static,
    ) -> Result<T> {
        self.try_each(ANSWER_TIMEOUT, [(worker, query)].into_iter()).remove(0)
    }

    /// Has every worker do the same, and gives their answers in order.
    pub(crate) fn ask_all<T: Send + 'static>(
        &self,
        query: impl FnOnce(&mut Worker) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        self.try_all(ANSWER_TIMEOUT, query).into_iter().collect()
    }

    /// The same, where one that fails to answer must not keep the others' answers from being used.
    pub(crate) fn try_all<T: Send + 'static>(
        &self,
        timeout: Duration,
        query: impl FnOnce(&mut Worker) -> T + Clone + Send + 'static,
    ) -> Vec<Result<T>> {
        self.try_each(timeout, std::iter::repeat_n(query, self.mailboxes.len()).enumerate())
    }

    /// Takes each query with the worker that it is for.
    fn try_each<T: Send + 'static>(
        &self,
        timeout: Duration,
        queries: impl Iterator<Item = (usize, impl FnOnce(&mut Worker) -> T + Send + 'static)>,
    ) -> Vec<Result<T>> {
        let mut answers = Vec::new();
        for (index, query) in queries {
            let (answer, receiver) = mpsc::sync_channel(1);
            if lock(&self.threads).get(index).is_some_and(|thread| !thread.is_finished()) {
                self.send(index, move |worker| drop(answer.send(query(worker))));
            }
            answers.push((index, receiver));
        }
        let deadline = Instant::now() + timeout;
        let wait = |(index, answer): (usize, mpsc::Receiver<T>)| {
            answer.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|error| {
                Error::Failure(match error {
                    RecvTimeoutError::Timeout => format!("worker {index} has not answered for {timeout:?}"),
                    RecvTimeoutError::Disconnected => format!("worker {index} has stopped"),
                })
            })
        };
        answers.into_iter().map(wait).collect()
    }

    /// Ends the threads, and waits for them.
    pub(crate) fn join(&self) {
        for worker in 0..self.mailboxes.len() {
            self.send(worker, |worker| worker.state = RunState::Exiting);
        }
        let threads = std::mem::take(&mut *lock(&self.threads));
        wait_for_threads(&threads, EXIT_TIMEOUT);
    }
}
