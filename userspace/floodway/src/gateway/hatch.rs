//! Where a worker and a backend's own thread pass trays of messages to each other.
//!
//! The worker only ever tries the locks, so the other side cannot hold it up. Trays are swapped, not dropped, so it
//! frees nothing and allocates only while they first grow.

use super::crew::Bell;
use floodway_engine::{Loss, Reason, Tray};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

/// What goes with a copy of a message. The original keeps its frames until the ticket comes back.
#[derive(Clone, Copy)]
pub(crate) struct Label {
    pub ticket: u32,
    pub priority: usize,
    pub arrived: u64,
}

/// From the worker. The trays hold whole Ethernet frames, whose checksums are yet to be verified.
#[derive(Default)]
pub(crate) struct Inbox {
    pub messages: Tray<Label>,
    pub losses: Tray<Loss>,
    pub(super) waker: Option<Waker>,
}

/// To the worker.
#[derive(Default)]
pub(crate) struct Outbox {
    pub done: Vec<(u32, Result<(), Reason>)>,
    /// Frames for terminals, each with the priority that it has if no rule matches.
    pub sends: Tray<usize>,
    /// The worker may be asleep.
    pub(super) ring: bool,
}

pub(crate) struct Hatch {
    pub(super) inbox: Mutex<Inbox>,
    pub(super) outbox: Mutex<Outbox>,
    /// The outbox may have something. It spares a spinning worker the lock.
    pub(super) posted: AtomicBool,
    /// The other side can take messages.
    pub(super) open: AtomicBool,
    /// The set of priorities that it is stuck on. They get no more, and what they have does not count as in flight.
    pub(crate) stuck: AtomicU64,
    closed: AtomicBool,
    /// Why it takes nothing, if it has said.
    trouble: Mutex<Option<String>>,
    bell: Bell,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hatch {
    pub(super) fn new(bell: Bell) -> Self {
        let (inbox, outbox, posted, open, stuck, closed, trouble) = Default::default();
        Self { inbox, outbox, posted, open, stuck, closed, trouble, bell }
    }

    /// Says whether the worker is to hand over messages. At first it does not.
    pub(crate) fn set_open(&self, open: bool) {
        if self.open.swap(open, Relaxed) != open {
            self.bell.ring();
        }
    }

    /// Says why the backend is down, or that it is not.
    pub(crate) fn set_trouble(&self, trouble: Option<String>) {
        *lock(&self.trouble) = trouble;
    }

    /// Why the backend is down, if it is.
    pub(super) fn down(&self) -> Option<String> {
        let trouble = self.trouble.try_lock().ok().and_then(|trouble| trouble.clone());
        trouble.or_else(|| (!self.open.load(Relaxed)).then(|| "it is not ready yet".into()))
    }

    /// The worker is done with this hatch for good.
    pub(super) fn close(&self) {
        self.closed.store(true, Relaxed);
        lock(&self.inbox).waker.take().into_iter().for_each(Waker::wake);
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }

    /// Replaces `taken` with what has come since. False once the hatch is closed.
    pub(crate) fn poll_take(&self, context: &Context<'_>, taken: &mut Inbox) -> Poll<bool> {
        taken.messages.clear();
        taken.losses.clear();
        let inbox = &mut *lock(&self.inbox);
        if inbox.messages.is_empty() && inbox.losses.is_empty() && !self.is_closed() {
            inbox.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        std::mem::swap(inbox, taken);
        Poll::Ready(!self.is_closed())
    }

    /// Replaces `messages` with any that have come since.
    pub(crate) fn take_messages(&self, messages: &mut Tray<Label>) {
        messages.clear();
        messages.take_from(&mut lock(&self.inbox).messages);
    }

    /// Adds to the outbox, from any thread.
    pub(crate) fn post<T>(&self, add: impl FnOnce(&mut Outbox) -> T) -> T {
        let mut outbox = lock(&self.outbox);
        let added = add(&mut outbox);
        let ring = std::mem::take(&mut outbox.ring);
        self.posted.store(true, Relaxed);
        drop(outbox);
        if ring {
            self.bell.ring();
        }
        added
    }
}
