//! The workers' threads, and how other threads give them orders.

use super::threads::Ending;
use super::worker::{Context, Worker};
use crate::memory::Core;
use crate::{Error, Result};
use crossbeam_queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a worker may take to answer before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long it may take to end.
const LAST_PATIENCE: Duration = Duration::from_secs(3);

type Order = Box<dyn FnOnce(&mut Worker) + Send>;

struct Mailbox {
    orders: SegQueue<Order>,
    bell: EventFd,
}

impl Mailbox {
    fn ring(&self) {
        // It fails only when it has been rung 2^64 times already.
        let _ = self.bell.write(1);
    }
}

/// Wakes one worker, from any thread.
pub(super) struct Bell {
    worker: usize,
    all: Arc<[Mailbox]>,
}

impl Bell {
    pub(super) fn ring(&self) {
        self.all[self.worker].ring();
    }
}

/// One worker's end of the mailboxes.
pub(super) struct Post {
    own: usize,
    all: Arc<[Mailbox]>,
}

impl Post {
    #[inline]
    pub(super) fn next_order(&self) -> Option<Order> {
        let orders = &self.all[self.own].orders;
        if orders.is_empty() { None } else { orders.pop() }
    }

    pub(super) fn wake(&self, worker: usize) {
        self.all[worker].ring();
    }

    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.all[self.own].bell.as_fd()
    }

    pub(super) fn hush(&self) {
        // It fails only when it is silent already.
        let _ = self.all[self.own].bell.read();
    }
}

pub(super) struct Crew {
    mailboxes: Arc<[Mailbox]>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Crew {
    pub(super) fn new(workers: usize) -> Result<(Self, Vec<Post>)> {
        let mailbox = |_| {
            Ok(Mailbox {
                orders: SegQueue::new(),
                bell: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            })
        };
        let mailboxes: Arc<[Mailbox]> =
            (0..workers).map(mailbox).collect::<nix::Result<_>>().map_err(Error::cannot("make an eventfd"))?;
        let posts = (0..workers).map(|own| Post { own, all: mailboxes.clone() }).collect();
        Ok((Self { mailboxes, threads: Mutex::default() }, posts))
    }

    /// Starts a pinned thread for each worker. One that panics ends the gateway, and tries to stop with the others.
    pub(super) fn start(
        &self,
        cpus: &[usize],
        cores: Vec<Core>,
        posts: Vec<Post>,
        context: &Context,
        ending: &Ending,
    ) -> Result<()> {
        for (index, ((core, post), &cpu)) in cores.into_iter().zip(posts).zip(cpus).enumerate() {
            let mut worker = Worker::new(index, core, post, context.clone());
            let guard = ending.clone();
            let thread = ending.spawn(&format!("worker-{index}"), move || {
                crate::host::keep_no_capabilities();
                if !core_affinity::set_for_current(core_affinity::CoreId { id: cpu }) {
                    tracing::warn!("worker {index} could not be pinned to CPU {cpu}");
                }
                let name = format!("worker {index}");
                // Most of its backlog is sound after a panic, and a second try is what gets that to the disk.
                worker.is_broken = !(0..2).any(|_| guard.guard(&name, || worker.run()));
                while !guard.guard(&name, || worker.obey_only()) {}
            });
            let thread = thread.inspect_err(|_| self.dismiss())?;
            self.threads().push(thread);
        }
        tracing::info!("workers on CPUs {cpus:?}");
        Ok(())
    }

    fn threads(&self) -> std::sync::MutexGuard<'_, Vec<JoinHandle<()>>> {
        self.threads.lock().expect("nothing panics under this lock")
    }

    pub(super) fn bell(&self, worker: usize) -> Bell {
        Bell { worker, all: self.mailboxes.clone() }
    }

    /// Has a worker do something between two rounds of its loop.
    pub(super) fn tell(&self, worker: usize, order: impl FnOnce(&mut Worker) + Send + 'static) {
        self.mailboxes[worker].orders.push(Box::new(order));
        self.mailboxes[worker].ring();
    }

    /// Has every worker do the same, and gives their answers in order.
    pub(super) fn ask_all<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Worker) -> T + Clone + Send + 'static,
    ) -> Result<Vec<T>> {
        self.ask_each(std::iter::repeat_n(question, self.mailboxes.len()))
    }

    /// The same, where one that fails to answer must not keep the others' answers from being used.
    pub(super) fn try_all<T: Send + 'static>(
        &self,
        patience: Duration,
        question: impl FnOnce(&mut Worker) -> T + Clone + Send + 'static,
    ) -> Vec<Result<T>> {
        self.try_each(patience, std::iter::repeat_n(question, self.mailboxes.len()))
    }

    /// Puts one question to each worker.
    pub(super) fn ask_each<T: Send + 'static>(
        &self,
        questions: impl Iterator<Item = impl FnOnce(&mut Worker) -> T + Send + 'static>,
    ) -> Result<Vec<T>> {
        self.try_each(PATIENCE, questions).into_iter().collect()
    }

    fn try_each<T: Send + 'static>(
        &self,
        patience: Duration,
        questions: impl Iterator<Item = impl FnOnce(&mut Worker) -> T + Send + 'static>,
    ) -> Vec<Result<T>> {
        let mut answers = Vec::new();
        for (index, question) in questions.enumerate() {
            let (answer, receiver) = mpsc::sync_channel(1);
            if self.threads().get(index).is_some_and(|thread| !thread.is_finished()) {
                self.tell(index, move |worker| drop(answer.send(question(worker))));
            }
            answers.push(receiver);
        }
        let deadline = Instant::now() + patience;
        let wait = |(index, answer): (usize, mpsc::Receiver<T>)| {
            answer.recv_timeout(deadline.saturating_duration_since(Instant::now())).map_err(|error| {
                Error::Failure(match error {
                    RecvTimeoutError::Timeout => format!("worker {index} has not answered for {patience:?}"),
                    RecvTimeoutError::Disconnected => format!("worker {index} has stopped"),
                })
            })
        };
        answers.into_iter().enumerate().map(wait).collect()
    }

    /// Ends the threads, and waits for them.
    pub(super) fn dismiss(&self) {
        (0..self.mailboxes.len()).for_each(|worker| self.tell(worker, |worker| worker.dismissed = true));
        let threads = std::mem::take(&mut *self.threads());
        // One that hangs is left behind, and a panic has been reported already.
        let deadline = Instant::now() + LAST_PATIENCE;
        while !threads.iter().all(JoinHandle::is_finished) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
        threads.into_iter().filter(JoinHandle::is_finished).for_each(|thread| drop(thread.join()));
    }
}
