//! Where a worker and a backend's own thread pass buffers of messages to each other.
//!
//! The worker only ever tries the locks, so the other side cannot hold it up. Buffers are swapped, not dropped, so it
//! frees nothing and allocates only while they first grow.

use crate::thread::{FdWaker, lock};
use floodway_engine::{Loss, MessageBuffer, PrioritySet, Reason};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Waker};

/// What goes with a copy of a message. The original keeps its frames until the id comes back.
#[derive(Clone, Copy)]
pub(crate) struct MessageInfo {
    pub id: u32,
    pub priority: usize,
    pub arrived: u64,
}

/// The buffers hold whole Ethernet frames, whose checksums are yet to be verified.
#[derive(Default)]
pub(crate) struct ToBackend {
    pub messages: MessageBuffer<MessageInfo>,
    pub losses: MessageBuffer<Loss>,
    pub(super) waker: Option<Waker>,
}

#[derive(Default)]
pub(crate) struct ToWorker {
    /// Messages' ids, each with its outcome.
    pub outcomes: Vec<(u32, Result<(), Reason>)>,
    /// Frames for terminals, each with the priority that it has if no rule matches.
    pub to_terminals: MessageBuffer<usize>,
    /// The worker may be asleep.
    pub(super) must_wake: bool,
}

/// The backend's thread calls [`set_ready`](Self::set_ready), and then [`poll_take`](Self::poll_take) in a loop. It
/// checks each frame with `Packet::verified`, and [`post`](Self::post)s an outcome for each id.
pub(crate) struct BackendChannel {
    pub(super) to_backend: Mutex<ToBackend>,
    pub(super) to_worker: Mutex<ToWorker>,
    /// `to_worker` may have something. It spares a spinning worker the lock.
    pub(super) has_posted: AtomicBool,
    /// The backend can take messages.
    pub(super) is_ready: AtomicBool,
    is_closed: AtomicBool,
    stuck: AtomicU64,
    down_reason: Mutex<Option<String>>,
    worker: FdWaker,
}

impl BackendChannel {
    pub(crate) fn new(worker: FdWaker) -> Self {
        Self {
            to_backend: Mutex::default(),
            to_worker: Mutex::default(),
            has_posted: false.into(),
            is_ready: false.into(),
            is_closed: false.into(),
            stuck: 0.into(),
            down_reason: Mutex::default(),
            worker,
        }
    }

    /// Says whether the worker is to pass on messages. At first it does not.
    pub(crate) fn set_ready(&self, is_ready: bool) {
        if self.is_ready.swap(is_ready, Relaxed) != is_ready {
            self.worker.wake();
        }
    }

    /// The priorities that the backend is stuck on. They get no more, and what they have does not count as in flight.
    pub(crate) fn stuck(&self) -> PrioritySet {
        PrioritySet::from_bits(self.stuck.load(Relaxed))
    }

    #[cfg_attr(not(feature = "nats"), expect(dead_code))]
    pub(crate) fn set_stuck(&self, priorities: PrioritySet) {
        self.stuck.store(priorities.bits(), Relaxed);
    }

    /// Says why the backend is down, or that it is not.
    pub(crate) fn set_down_reason(&self, reason: Option<String>) {
        *lock(&self.down_reason) = reason;
    }

    pub(super) fn down_reason(&self) -> Option<String> {
        let reason = self.down_reason.try_lock().ok().and_then(|reason| reason.clone());
        reason.or_else(|| (!self.is_ready.load(Relaxed)).then(|| "it is not ready yet".into()))
    }

    /// The worker is done with this channel for good.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, Relaxed);
        if let Some(waker) = lock(&self.to_backend).waker.take() {
            waker.wake();
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Replaces `taken` with what has come since. False once the channel is closed.
    pub(crate) fn poll_take(&self, context: &Context<'_>, taken: &mut ToBackend) -> Poll<bool> {
        taken.messages.clear();
        taken.losses.clear();
        let waiting = &mut *lock(&self.to_backend);
        if waiting.messages.is_empty() && waiting.losses.is_empty() && !self.is_closed() {
            waiting.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        std::mem::swap(waiting, taken);
        Poll::Ready(!self.is_closed())
    }

    /// Replaces `messages` with any that have come since.
    pub(crate) fn take_messages(&self, messages: &mut MessageBuffer<MessageInfo>) {
        messages.clear();
        messages.take_from(&mut lock(&self.to_backend).messages);
    }

    /// Adds to what goes to the worker, from any thread.
    pub(crate) fn post<T>(&self, add: impl FnOnce(&mut ToWorker) -> T) -> T {
        let mut to_worker = lock(&self.to_worker);
        let added = add(&mut to_worker);
        let must_wake = std::mem::take(&mut to_worker.must_wake);
        self.has_posted.store(true, Relaxed);
        drop(to_worker);
        if must_wake {
            self.worker.wake();
        }
        added
    }
}
