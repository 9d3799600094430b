//! The workers' threads, and how other threads give them orders.

use super::Ending;
use super::worker::{Context, Worker};
use crate::memory::Core;
use crate::{Error, Result};
use crossbeam_queue::SegQueue;
use nix::sys::eventfd::{EfdFlags, EventFd};
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long a worker may take to answer before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(10);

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

    /// Starts a pinned thread for each worker. One that panics ends the gateway.
    pub(super) fn start(
        &self,
        cpus: &[usize],
        cores: Vec<Core>,
        posts: Vec<Post>,
        context: &Context,
        ending: &Ending,
    ) -> Result<()> {
        for (index, ((core, post), &cpu)) in cores.into_iter().zip(posts).zip(cpus).enumerate() {
            let (worker, ending) = (Worker::new(index, core, post, context.clone()), ending.clone());
            let thread = std::thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                crate::host::keep_no_capabilities();
                if !core_affinity::set_for_current(core_affinity::CoreId { id: cpu }) {
                    tracing::warn!("worker {index} could not be pinned to CPU {cpu}");
                }
                if catch_unwind(AssertUnwindSafe(|| worker.run())).is_err() {
                    let _ = ending.set(Err(Error::Failure(format!("worker {index} failed"))));
                }
            });
            let thread = thread.map_err(Error::cannot("start a worker")).inspect_err(|_| self.dismiss())?;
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

    /// Puts one question to each worker.
    pub(super) fn ask_each<T: Send + 'static>(
        &self,
        questions: impl Iterator<Item = impl FnOnce(&mut Worker) -> T + Send + 'static>,
    ) -> Result<Vec<T>> {
        let mut answers = Vec::new();
        for (index, question) in questions.enumerate() {
            if self.threads().get(index).is_none_or(JoinHandle::is_finished) {
                return Err(Error::Failure(format!("worker {index} has stopped")));
            }
            let (answer, receiver) = mpsc::sync_channel(1);
            self.tell(index, move |worker| drop(answer.send(question(worker))));
            answers.push(receiver);
        }
        let deadline = Instant::now() + PATIENCE;
        let wait = |(index, answer): (usize, mpsc::Receiver<T>)| {
            let answer = answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            answer.map_err(|_| {
                Error::Failure(format!("worker {index} has not answered for {} seconds", PATIENCE.as_secs()))
            })
        };
        answers.into_iter().enumerate().map(wait).collect()
    }

    /// Ends the threads, and waits for them.
    pub(super) fn dismiss(&self) {
        (0..self.mailboxes.len()).for_each(|worker| self.tell(worker, |worker| worker.dismissed = true));
        let threads = std::mem::take(&mut *self.threads());
        // A panic has been reported already.
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}
